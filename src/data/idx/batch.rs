use burn::{
    data::dataloader::batcher::Batcher,
    tensor::{Device, Int, Tensor, TensorData},
};

use super::IdxRecord;

/// A batch of IDX records.
#[derive(Clone, Debug)]
pub struct IdxBatch {
    /// One flattened record in each row.
    pub features: Tensor<2>,
    /// The label of each row.
    pub labels: Tensor<1, Int>,
}

/// Turns [`IdxRecord`]s into an [`IdxBatch`].
#[derive(Clone, Copy, Debug)]
pub struct IdxBatcher {
    scale: f32,
}

impl IdxBatcher {
    /// A batcher that multiplies the stored numbers by `scale`: `1.0 / 255.0` takes pixels to 0..=1.
    pub fn scaled(scale: f32) -> Self {
        Self { scale }
    }
}

impl Default for IdxBatcher {
    fn default() -> Self {
        Self::scaled(1.0)
    }
}

impl Batcher<IdxRecord, IdxBatch> for IdxBatcher {
    fn batch(&self, records: Vec<IdxRecord>, device: &Device) -> IdxBatch {
        let (rows, width) = (records.len(), records.first().map_or(0, IdxRecord::width));
        let mut features = Vec::with_capacity(rows * width);
        for record in &records {
            record.append_features(&mut features, self.scale);
        }
        let labels = records.iter().map(IdxRecord::label).collect();
        IdxBatch {
            features: Tensor::from_data(TensorData::new(features, [rows, width]), device),
            labels: Tensor::from_data(TensorData::new(labels, [rows]), device),
        }
    }
}
