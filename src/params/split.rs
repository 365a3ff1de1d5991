//! Parameters of which each worker holds some output units.

use std::{cell::Cell, collections::BTreeMap};

use burn::tensor::{Shape, TensorData};
use serde::{Deserialize, Serialize};

use super::{concatenated, set_during};

thread_local! {
    static IS_SPLITTABLE: Cell<bool> = const { Cell::new(false) };
}

/// Marks the parameters that `walk` visits or maps. Burn's visitors pass on nothing of the kind.
pub(crate) fn as_splittable<T>(walk: impl FnOnce() -> T) -> T {
    set_during(&IS_SPLITTABLE, true, walk).0
}

pub(crate) fn is_splittable() -> bool {
    IS_SPLITTABLE.get()
}

/// The split parameters of a model, by path.
pub(crate) type Splits = BTreeMap<String, Units>;

/// A whole parameter, seen as `[outer, units, inner]`. It fits flat optimizer state too.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Units {
    outer: usize,
    pub units: usize,
    inner: usize,
}

/// Burn's `Linear` has its units last, and its convolutions and biases have them first.
fn axis(shape: &Shape) -> usize {
    usize::from(shape.len() == 2)
}

impl Units {
    pub fn of(shape: &Shape) -> Self {
        let (before, after) = shape.split_at(axis(shape));
        Self { outer: before.iter().product(), units: after[0], inner: after[1..].iter().product() }
    }

    /// The units of one of so many workers.
    pub fn share(self, worker: usize, workers: usize) -> std::ops::Range<usize> {
        worker * self.units / workers..(worker + 1) * self.units / workers
    }

    pub fn cut(self, whole: &TensorData, worker: usize, workers: usize) -> TensorData {
        let (share, unit) = (self.share(worker, workers), self.inner * whole.dtype().size());
        let rows = whole
            .as_bytes()
            .chunks(self.units * unit)
            .map(|row| &row[share.start * unit..share.end * unit]);
        self.like(whole, rows, share.len())
    }

    pub fn join(self, shares: &[TensorData]) -> TensorData {
        let row = |row: usize| {
            shares.iter().flat_map(move |share| {
                share.as_bytes().chunks(share.as_bytes().len() / self.outer).nth(row)
            })
        };
        self.like(&shares[0], (0..self.outer).flat_map(row), self.units)
    }

    /// Whether `elements` can be one value for each weight of some of the units.
    pub fn fits(self, elements: usize) -> bool {
        elements > 0 && elements.is_multiple_of(self.outer * self.inner)
    }

    fn like<'a>(
        self,
        model: &TensorData,
        parts: impl Iterator<Item = &'a [u8]>,
        units: usize,
    ) -> TensorData {
        let mut shape = model.shape().to_vec();
        shape[axis(model.shape())] =
            if model.rank() == 1 { self.outer * units * self.inner } else { units };
        concatenated(parts, shape, model.dtype())
    }
}
