//! Where the rows of a table are: in host memory, or on a GPU.

use burn::tensor::{Device, TensorData};

#[cfg(feature = "gpu")]
use super::gpu::{GpuBlock, GpuRows};
use super::{
    distinct::Distinct,
    host::{HostBlock, HostRows, lanes},
    table::Table,
};
use crate::{
    backend::is_gpu,
    optim::{Step, kernel::with_lane},
    params::Buffer,
};

/// A clone shares the rows until one of the two writes to them.
#[derive(Clone)]
pub(super) enum Storage {
    Host(HostRows),
    #[cfg(feature = "gpu")]
    Gpu(GpuRows),
}

/// Some rows, copied out with their state and caught up.
#[derive(Clone)]
pub(super) enum Block {
    Host(HostBlock),
    #[cfg(feature = "gpu")]
    Gpu(GpuBlock),
}

impl Storage {
    /// Where `weights` are, with `state` buffers of zeros.
    pub fn new(weights: Buffer, state: usize) -> Self {
        match weights {
            #[cfg(feature = "gpu")]
            Buffer::Gpu { values, shape, .. } => Self::Gpu(GpuRows::new(values, shape[1], state)),
            weights => Self::Host(HostRows::new(&weights.into_data(), state)),
        }
    }

    pub fn is_on(&self, device: &Device) -> bool {
        match self {
            Self::Host(_) => !is_gpu(device),
            #[cfg(feature = "gpu")]
            Self::Gpu(rows) => rows.device() == *device,
        }
    }

    pub fn on(self, device: &Device) -> Self {
        match self {
            here if here.is_on(device) => here,
            #[cfg(feature = "gpu")]
            there if is_gpu(device) => Self::Gpu(GpuRows::upload(&there.into_host(), device)),
            there => Self::Host(there.into_host()),
        }
    }

    pub fn into_host(self) -> HostRows {
        match self {
            Self::Host(rows) => rows,
            #[cfg(feature = "gpu")]
            Self::Gpu(rows) => rows.download(),
        }
    }

    pub fn zeros(&self, rows: usize) -> Buffer {
        match self {
            Self::Host(HostRows(values)) => {
                Buffer::Host(TensorData::full_dtype([rows, values.shape()[2]], 0, values.dtype()))
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(stored) => stored.zeros(rows),
        }
    }

    /// For each distinct row, the sum of the rows of `values` at its uses.
    pub fn sum(&self, distinct: &Distinct, values: &Buffer) -> Buffer {
        match (self, values) {
            (Self::Host(HostRows(stored)), Buffer::Host(values)) => {
                with_lane!(values.dtype(), E => {
                    let shape = [distinct.rows.len(), stored.shape()[2]];
                    let mut sums = vec![0.0; shape.iter().product()];
                    distinct.sum::<E>(0, lanes(values), shape[1], &mut sums);
                    Buffer::Host(TensorData::new(sums, shape))
                })
            }
            (Self::Host(_), _) => self.sum(distinct, &Buffer::Host(values.clone().into_data())),
            #[cfg(feature = "gpu")]
            (Self::Gpu(rows), _) => rows.sum(distinct, values.clone()),
        }
    }

    /// The weights as they are stored.
    pub fn copy_out(&self, ids: &[usize]) -> Buffer {
        match self {
            Self::Host(rows) => rows.copy_out(ids),
            #[cfg(feature = "gpu")]
            Self::Gpu(rows) => rows.copy_out(ids),
        }
    }

    pub fn catch_up(&self, table: &Table, ids: &[usize]) -> Block {
        match self {
            Self::Host(rows) => Block::Host(rows.catch_up(table, ids, None)),
            #[cfg(feature = "gpu")]
            Self::Gpu(rows) => Block::Gpu(rows.catch_up(table, ids)),
        }
    }

    /// The rows of `ids` after a step on their gradients. They may have been `caught_up` already.
    pub fn stepped(
        &self,
        table: &Table,
        ids: &[usize],
        caught_up: Option<Block>,
        step: &Step,
        grads: Buffer,
    ) -> Block {
        match (self, caught_up) {
            (Self::Host(_), Some(Block::Host(mut block))) => {
                block.descend(step, &grads.into_data());
                Block::Host(block)
            }
            (Self::Host(rows), _) => {
                Block::Host(rows.catch_up(table, ids, Some((step, &grads.into_data()))))
            }
            #[cfg(feature = "gpu")]
            (Self::Gpu(rows), Some(Block::Gpu(block))) => {
                Block::Gpu(rows.descend(block, step, grads))
            }
            #[cfg(feature = "gpu")]
            (Self::Gpu(rows), _) => {
                Block::Gpu(rows.descend(rows.catch_up(table, ids), step, grads))
            }
        }
    }

    /// For each of many rows, its caught-up buffers in the given proportions.
    pub fn read(&self, table: &Table, ids: &[usize], proportions: &[(usize, f64)]) -> Buffer {
        match self {
            Self::Host(rows) => rows.read(table, ids, proportions),
            #[cfg(feature = "gpu")]
            Self::Gpu(rows) => rows.read(table, ids, proportions),
        }
    }

    /// Overwrites one buffer of distinct rows.
    pub fn put(&mut self, ids: &[usize], buffer: usize, values: Buffer) {
        match self {
            Self::Host(rows) => rows.put(ids, buffer, &values.into_data()),
            #[cfg(feature = "gpu")]
            Self::Gpu(rows) => rows.put(ids, buffer, values),
        }
    }

    pub fn store(&mut self, block: &Block) {
        match (self, block) {
            (Self::Host(rows), Block::Host(block)) => rows.store(block),
            #[cfg(feature = "gpu")]
            (Self::Gpu(rows), Block::Gpu(block)) => rows.store(block),
            #[cfg(feature = "gpu")]
            _ => unreachable!("a block goes back to the storage that made it"),
        }
    }
}

impl Block {
    pub fn rows(&self) -> &[usize] {
        match self {
            Self::Host(block) => &block.distinct.rows,
            #[cfg(feature = "gpu")]
            Self::Gpu(block) => &block.distinct.rows,
        }
    }

    /// A row for each of the ids that it was made for.
    pub fn weights(&self) -> Buffer {
        match self {
            Self::Host(block) => block.weights(),
            #[cfg(feature = "gpu")]
            Self::Gpu(block) => block.mix(&[(0, 1.0)]),
        }
    }
}
