use burn::{
    data::dataloader::batcher::Batcher,
    tensor::{Bool, DType, Device, Int, Tensor, TensorData},
};

use super::{
    Sequence, StreamKind,
    ahead::{Ahead, Form},
    table::View,
};
use crate::{cache::LOOKAHEAD, data::DataError};

/// Some sequences, from which a tensor is made for each stream that you ask for.
///
/// In the shapes, `B` counts the sequences and `T` the samples of the longest in that stream. Shorter
/// ones are padded with zeros. Each method fails if there is no such stream.
#[derive(Clone, Debug)]
pub struct SequenceBatch {
    pub(super) sequences: Vec<Sequence>,
    pub(super) device: Device,
    pub(super) ahead: Option<Ahead>,
}

/// A sparse stream of a batch. Samples with fewer than `K` entries are padded with index 0, value 0.
#[derive(Clone, Debug)]
pub struct SparseBatch {
    /// `[B, T, K]`. For one-hot samples, `K` is 1 and these are the ids.
    pub indices: Tensor<3, Int>,
    /// `[B, T, K]`
    pub values: Tensor<3>,
}

/// The Burn [`Batcher`] that makes [`SequenceBatch`]es.
#[derive(Clone, Copy, Debug, Default)]
pub struct SequenceBatcher;

impl Batcher<Sequence, SequenceBatch> for SequenceBatcher {
    fn batch(&self, sequences: Vec<Sequence>, device: &Device) -> SequenceBatch {
        SequenceBatch::new(sequences, device)
    }
}

impl SequenceBatch {
    /// A batch whose tensors go to `device`.
    pub fn new(sequences: Vec<Sequence>, device: &Device) -> Self {
        Self { sequences, device: device.clone(), ahead: None }
    }

    /// The sequences, in the order of the tensors' rows.
    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// The samples of a stream without the padding, such as the tokens that a loss is a mean over.
    pub fn samples(&self, stream: &str) -> Result<usize, DataError> {
        self.sequences.iter().map(|sequence| sequence.samples(stream)).sum()
    }

    /// `[B, T, dim]`, with the zeros of a sparse stream filled in.
    pub fn floats(&self, stream: &str) -> Result<Tensor<3>, DataError> {
        if let Some(made) = self.recall(stream, || Form::Floats) {
            return Ok(made);
        }
        let (views, shape) = self.views(stream)?;
        Ok(Tensor::from_data(TensorData::new(floats(&views, shape), shape), &self.device))
    }

    /// `[B, T·dim]`: one row for each sequence. Fails if their lengths differ.
    pub fn rows(&self, stream: &str) -> Result<Tensor<2>, DataError> {
        if let Some(made) = self.recall(stream, || Form::Rows) {
            return Ok(made);
        }
        let (views, shape @ [rows, steps, dim]) = self.even_views(stream)?;
        Ok(Tensor::from_data(
            TensorData::new(floats(&views, shape), [rows, steps * dim]),
            &self.device,
        ))
    }

    /// `[B, T]`: one integer for each sample, such as a token id. That is its only number, or the
    /// index of the 1 in a one-hot sample. Fails on any other sample.
    pub fn ids(&self, stream: &str) -> Result<Tensor<2, Int>, DataError> {
        if let Some(made) = self.recall(stream, || Form::Ids) {
            return Ok(made);
        }
        let (views, [rows, steps, _]) = self.views(stream)?;
        let mut ids = Vec::with_capacity(rows * steps);
        for (row, view) in views.iter().enumerate() {
            append_ids(view, &mut ids)?;
            ids.resize((row + 1) * steps, 0);
        }
        self.integers(stream, ids, [rows, steps])
    }

    /// `[B]`: as [`ids`](Self::ids), for a stream with one sample in each sequence.
    pub fn labels(&self, stream: &str) -> Result<Tensor<1, Int>, DataError> {
        if let Some(made) = self.recall(stream, || Form::Labels) {
            return Ok(made);
        }
        let (views, [rows, ..]) = self.views(stream)?;
        let mut labels = Vec::with_capacity(rows);
        for view in &views {
            if view.samples.len() != 1 {
                return Err(DataError::stream(
                    stream,
                    "has not one sample in each sequence: use `ids`",
                ));
            }
            append_ids(view, &mut labels)?;
        }
        self.integers(stream, labels, [rows])
    }

    /// `[B, T]`: true at the padding, as Burn's attention layers take it.
    pub fn padding_mask(&self, stream: &str) -> Result<Tensor<2, Bool>, DataError> {
        if let Some(made) = self.recall(stream, || Form::PaddingMask) {
            return Ok(made);
        }
        let (views, [rows, steps, _]) = self.views(stream)?;
        let mask = views.iter().flat_map(|view| (0..steps).map(|step| step >= view.samples.len()));
        Ok(Tensor::from_data(TensorData::new(mask.collect(), [rows, steps]), &self.device))
    }

    /// The entries of a sparse stream, without its zeros. Fails on any other stream.
    pub fn sparse(&self, stream: &str) -> Result<SparseBatch, DataError> {
        if let Some(made) = self.recall(stream, || Form::Sparse) {
            return Ok(made);
        }
        let (views, [rows, steps, _]) = self.views(stream)?;
        if views.iter().any(|view| view.stream.kind != StreamKind::Sparse) {
            return Err(DataError::stream(stream, "is not sparse"));
        }
        let entries =
            views.iter().flat_map(View::spans).map(|span| span.len()).max().unwrap_or(0).max(1);
        let (mut indices, mut values) = (Vec::new(), Vec::<f32>::new());
        for (row, view) in views.iter().enumerate() {
            let mut pad_to = |samples: usize, span: std::ops::Range<usize>| {
                indices.extend(
                    view.column.indices[span.clone()].iter().map(|&index| i64::from(index)),
                );
                view.column.numbers.append(span, &mut values);
                indices.resize((row * steps + samples) * entries, 0);
                values.resize(indices.len(), 0.0);
            };
            view.spans().enumerate().for_each(|(step, span)| pad_to(step + 1, span));
            pad_to(steps, 0..0);
        }
        let shape = [rows, steps, entries];
        let values = Tensor::from_data(TensorData::new(values, shape), &self.device);
        Ok(SparseBatch { indices: self.integers(stream, indices, shape)?, values })
    }

    /// A stream of each sequence, and the padded shape of all.
    fn views(&self, stream: &str) -> Result<(Vec<View<'_>>, [usize; 3]), DataError> {
        let mut views = Vec::with_capacity(self.sequences.len());
        for sequence in &self.sequences {
            views.push(sequence.view(stream)?);
        }
        let dim = views.first().map_or(0, |view| view.stream.dim());
        if views.iter().any(|view| view.stream.dim() != dim) {
            return Err(DataError::stream(stream, "has samples of different sizes in this batch"));
        }
        let steps = views.iter().map(|view| view.samples.len()).max().unwrap_or(0);
        let shape = [views.len(), steps, dim];
        Ok((views, shape))
    }

    pub(super) fn even_views(
        &self,
        stream: &str,
    ) -> Result<(Vec<View<'_>>, [usize; 3]), DataError> {
        let (views, shape) = self.views(stream)?;
        match views.iter().find(|view| view.samples.len() != shape[1]) {
            None => Ok((views, shape)),
            Some(short) => Err(DataError::stream(
                stream,
                format!(
                    "has lengths {} and {}: use `floats` and `padding_mask`",
                    short.samples.len(),
                    shape[1]
                ),
            )),
        }
    }

    fn integers<const D: usize>(
        &self,
        stream: &str,
        values: Vec<i64>,
        shape: [usize; D],
    ) -> Result<Tensor<D, Int>, DataError> {
        let dtype = DType::from(self.device.settings().int_dtype);
        let data = TensorData::new(values, shape).try_cast(dtype);
        let too_large = |_| {
            DataError::stream(
                stream,
                format!("has an integer that the device's {dtype:?} cannot hold"),
            )
        };
        Ok(Tensor::from_data(data.map_err(too_large)?, &self.device))
    }
}

fn floats(views: &[View], [rows, steps, dim]: [usize; 3]) -> Vec<f32> {
    let mut floats = Vec::with_capacity(rows * steps * dim);
    let mut entries = Vec::<f32>::new();
    for (row, view) in views.iter().enumerate() {
        if let Some(later) = views.get(row + LOOKAHEAD) {
            later.column.numbers.fetch(later.span(&later.samples));
        }
        let is_sparse = view.stream.kind == StreamKind::Sparse;
        if !is_sparse {
            view.column.numbers.append(view.span(&view.samples), &mut floats);
        }
        floats.resize((row + 1) * steps * dim, 0.0);
        for (step, span) in view.spans().enumerate().take_while(|_| is_sparse) {
            entries.clear();
            view.column.numbers.append(span.clone(), &mut entries);
            for (&index, value) in view.column.indices[span].iter().zip(&entries) {
                floats[(row * steps + step) * dim + index as usize] += value;
            }
        }
    }
    floats
}

fn append_ids(view: &View, ids: &mut Vec<i64>) -> Result<(), DataError> {
    let (numbers, is_sparse) = (&view.column.numbers, view.stream.kind == StreamKind::Sparse);
    if view.stream.dim() == 1 && !is_sparse {
        let span = view.span(&view.samples);
        if let Some(fraction) = numbers.first_fraction(span.clone()) {
            return Err(DataError::stream(
                &view.stream.name,
                format!("holds {fraction}, which is no integer"),
            ));
        }
        numbers.append(span, ids);
        return Ok(());
    }
    let mut sample = Vec::<f32>::new();
    for span in view.spans() {
        sample.clear();
        numbers.append(span.clone(), &mut sample);
        let mut set = sample.iter().enumerate().filter(|(_, value)| **value != 0.0);
        let (Some((at, 1.0)), None) = (set.next(), set.next()) else {
            return Err(DataError::stream(&view.stream.name, "has a sample that is not one-hot"));
        };
        ids.push(if is_sparse { view.column.indices[span.start + at].into() } else { at as i64 });
    }
    Ok(())
}
