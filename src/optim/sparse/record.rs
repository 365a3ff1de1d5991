//! A table in an optimizer's record.
//!
//! It holds the rows as they are, not caught up, so that a resumed run repeats every rounding.

use std::sync::Arc;

use burn::{
    optim::{StateSink, StateSource},
    tensor::{DType, TensorData},
};

use super::{
    Version,
    history::{Entry, History},
    table::{Table, new_stamp},
};
use crate::optim::{UpdaterConfig, average::Tally, dense::precision};

impl Version {
    pub(in crate::optim) fn save(&self, prefix: &str, out: &mut StateSink) -> Tally {
        let Table { rows, values, clocks, tally, history, notes, .. } = self.snapshot();
        out.push_tensor(prefix, "rows", Arc::unwrap_or_clone(values));
        out.push_tensor(
            prefix,
            "clocks",
            TensorData::new(clocks.as_flattened().to_vec(), [rows, 2]),
        );
        let notes = notes.map_or_else(
            || history.entries.iter().map(|entry| entry.note).collect(),
            |notes| notes.to_vec(),
        );
        if !notes.is_empty() {
            out.push_tensor(
                prefix,
                "history",
                TensorData::new(notes.as_flattened().to_vec(), [notes.len(), 4]),
            );
        }
        tally
    }

    pub(in crate::optim) fn load(
        prefix: &str,
        src: &mut StateSource,
        tally: Tally,
    ) -> Option<Self> {
        let values = src.take_tensor(prefix, "rows")?;
        let (&[rows, (1..), width @ (1..)], dtype @ (DType::F32 | DType::F64)) =
            (&values.shape()[..], values.dtype())
        else {
            return None;
        };
        let clocks: Vec<u64> = src.take_tensor(prefix, "clocks")?.iter().collect();
        let notes: Vec<f64> = src
            .take_tensor(prefix, "history")
            .map_or_else(Vec::new, |notes| notes.iter().collect());
        let notes: Arc<[_]> = notes.as_chunks().0.into();
        let is_whole = clocks.len() == 2 * rows
            && notes.len() <= tally.steps
            && clocks.iter().all(|&step| step as usize <= tally.steps);
        let clocks = Arc::new(clocks.as_chunks().0.to_vec());
        let (values, history, notes) = (Arc::new(values), Arc::default(), Some(notes));
        is_whole.then(|| {
            Self::new(
                Table {
                    rows,
                    width,
                    dtype,
                    values,
                    clocks,
                    tally,
                    history,
                    notes,
                    stamp: new_stamp(),
                },
                None,
            )
        })
    }
}

impl Table {
    /// Turns the notes of a table that was loaded back into steps.
    pub(super) fn rebuild_history(&mut self, config: &UpdaterConfig) {
        let Some(notes) = self.notes.take() else { return };
        let mut history = History { first: self.tally.steps - notes.len(), ..History::default() };
        for (number, &note) in (history.first + 1..).zip(&*notes) {
            history.push(Entry::new(config, number, note, precision(self.dtype)));
        }
        self.history = Arc::new(history);
    }
}
