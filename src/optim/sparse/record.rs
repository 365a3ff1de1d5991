//! A table in an optimizer's record, and as the state of a dense parameter.
//!
//! A record holds the rows as they are, not caught up, so that a resumed run repeats every rounding.

use std::sync::Arc;

use burn::{
    optim::{StateSink, StateSource},
    tensor::{DType, Device, TensorData},
};

use super::{
    Version,
    history::{Entry, History, Note},
    host::HostRows,
    storage::Storage,
    table::{Table, new_stamp},
};
use crate::optim::{FusedOptimizer, UpdaterConfig, average::Tally, dense::Dense};
use crate::params::{Buffer, cast, precision};

impl Version {
    pub(in crate::optim) fn save(&self, prefix: &str, out: &mut StateSink) -> Tally {
        let Table { rows, storage, clocks, tally, history, notes, .. } = self.snapshot();
        out.push_tensor(prefix, "rows", storage.into_host().into_data());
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
                TensorData::new(
                    notes.as_flattened().to_vec(),
                    [notes.len(), Note::default().len()],
                ),
            );
        }
        tally
    }

    /// The caught-up state as that of a dense parameter, or none if it is another rule's.
    pub(in crate::optim) fn to_dense(&self, optimizer: &FusedOptimizer, device: &Device) -> Dense {
        let mut table = self.snapshot().on(device);
        if table.buffers != 1 + optimizer.slots + table.tally.averages {
            return Dense::default();
        }
        table.rebuild_history(&optimizer.config);
        let read = |buffer| {
            table
                .read(&table.all_rows(), &[(buffer, 1.0)])
                .into_flat(device, precision(table.dtype))
        };
        Dense {
            tally: table.tally,
            buffers: (1..table.buffers).map(read).collect(),
            residual: None,
        }
    }

    pub(in crate::optim) fn load(
        prefix: &str,
        src: &mut StateSource,
        tally: Tally,
    ) -> Option<Self> {
        let values = src.take_tensor(prefix, "rows")?;
        let (&[rows, buffers @ (1..), width @ (1..)], dtype @ (DType::F32 | DType::F64)) =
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
            && notes.len() <= tally.ticks
            && clocks.iter().all(|&step| step as usize <= tally.ticks);
        let clocks = Arc::new(clocks.as_chunks().0.to_vec());
        let (storage, history, notes) =
            (Storage::Host(HostRows::from_data(&values)), Arc::default(), Some(notes));
        is_whole.then(|| {
            Self::new(
                Table {
                    rows,
                    width,
                    dtype,
                    buffers,
                    storage,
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
        let mut history = History { first: self.tally.ticks - notes.len(), ..History::default() };
        notes.iter().for_each(|&note| {
            history.push(Entry::new(config, note, self.tally.averages, precision(self.dtype)))
        });
        self.history = Arc::new(history);
    }

    /// A table of the given weights, with the state that was kept for them as a dense parameter.
    pub(super) fn from_dense(
        weights: Buffer,
        dtype: DType,
        Dense { tally, buffers, .. }: Dense,
    ) -> Self {
        let history = Arc::new(History { first: tally.ticks, ..History::default() });
        let mut table = Self { tally, history, ..Self::new(weights, dtype, buffers.len()) };
        for (buffer, values) in (1..).zip(buffers) {
            table.write(&table.all_rows(), buffer, Buffer::of(cast(values, precision(dtype))));
        }
        Arc::make_mut(&mut table.clocks).fill([tally.ticks as u64, tally.steps as u64]);
        table
    }
}
