//! The state that recurrent layers carry from one batch to the next.
//!
//! It belongs to a strip of the data, not to a worker, so it is never averaged, and follows its
//! strip when a run resumes on other workers.

use std::{collections::BTreeMap, sync::Arc};

use burn::tensor::{Device, Tensor, TensorData};
use parking_lot::Mutex;

use crate::{
    comm::Failure,
    data::SequenceBatch,
    params::{Buffer, Pack, Stored, exact_tensor},
};

#[derive(Clone, Debug, Default)]
pub(super) struct Carry(Arc<Mutex<States>>);

/// By layer and strip: the window that the state leads into, and the state.
type States = BTreeMap<(String, u64), (u64, Tensor<2>)>;

/// The strip and the window of each record.
fn places(batch: &SequenceBatch) -> Result<Vec<[u64; 2]>, Failure> {
    let place = |sequence: &crate::data::Sequence| {
        let number = |stream| Some(*sequence.values(stream).ok()?.first()? as u64);
        let both = number("strip").zip(number("window"));
        Ok(both
            .ok_or("`carry` needs the streams `strip` and `window`, as the `text` source has them")?
            .into())
    };
    batch.sequences().iter().map(place).collect()
}

impl Carry {
    /// Zeros for a record that does not follow on the last one of its strip.
    pub fn take(
        &self,
        layer: &str,
        batch: &SequenceBatch,
        width: usize,
        device: &Device,
    ) -> Result<Tensor<2>, Failure> {
        let (states, device) = (self.0.lock(), device.clone().inner());
        let row = |[strip, window]: [u64; 2]| match states.get(&(layer.into(), strip)) {
            Some((next, state)) if *next == window => state.clone(),
            _ => Tensor::zeros([1, width], &device),
        };
        Ok(Tensor::cat(places(batch)?.into_iter().map(row).collect(), 0))
    }

    pub fn put(&self, layer: &str, batch: &SequenceBatch, state: Tensor<2>) -> Result<(), Failure> {
        let (rows, mut states) =
            (places(batch)?.into_iter().zip(state.without_autodiff().iter_dim(0)), self.0.lock());
        // A resumed worker is given the strips of all, and keeps only its own.
        states.retain(|(other, _), _| other != layer);
        states
            .extend(rows.map(|([strip, window], row)| ((layer.into(), strip), (window + 1, row))));
        Ok(())
    }

    /// Tensors are named `layer.strip`, and have the window as their id.
    pub fn save(&self) -> Pack {
        let stored = |window, data: TensorData| Stored { id: Some(window), data };
        let states = self.0.lock();
        let tensors = states.iter().map(|((layer, strip), (window, row))| {
            // `to_data` would read a GPU only later.
            let data = Buffer::of(row.clone()).into_data().convert_dtype(row.dtype());
            (format!("{layer}.{strip}"), stored(*window, data))
        });
        Pack { tensors: tensors.collect(), ..Pack::default() }
    }

    pub fn load(&self, packs: Vec<Pack>, device: &Device) {
        for (name, Stored { id, data }) in packs.into_iter().flat_map(|pack| pack.tensors) {
            let key = name
                .rsplit_once('.')
                .and_then(|(layer, strip)| Some((layer.to_owned(), strip.parse().ok()?)));
            self.0.lock().extend(key.zip(id.map(|window| (window, exact_tensor(data, device)))));
        }
    }
}
