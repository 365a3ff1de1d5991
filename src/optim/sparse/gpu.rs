//! The rows of a table on a GPU. Each of its buffers is a flat tensor.

use std::{collections::HashMap, sync::Arc};

use burn::tensor::{DType, Device, Tensor};

use super::{
    distinct::Distinct,
    host::HostRows,
    table::{Missed, ROWS_PER_BLOCK, Table},
};
use crate::{
    optim::{
        Step, Value,
        gpu::rows::{self, Errand, Script},
    },
    params::{Buffer, concatenated, exact_tensor, zeros},
};

#[derive(Clone)]
pub(super) struct GpuRows {
    buffers: Vec<Tensor<1>>,
    width: usize,
}

#[derive(Clone)]
pub(super) struct GpuBlock {
    pub distinct: Distinct,
    rows: GpuRows,
}

impl GpuRows {
    pub fn new(weights: Tensor<1>, width: usize, state: usize) -> Self {
        let blank = |_| zeros(weights.dims()[0], &weights.device(), weights.dtype());
        let state: Vec<_> = (0..state).map(blank).collect();
        Self { buffers: [weights].into_iter().chain(state).collect(), width }
    }

    pub fn upload(HostRows(stored): &HostRows, device: &Device) -> Self {
        let ([rows, buffers, width], dtype) = (stored.shape().dims(), stored.dtype());
        let buffer = |index| {
            let parts = stored.as_bytes().chunks(width * dtype.size()).skip(index).step_by(buffers);
            exact_tensor(concatenated(parts, [rows * width], dtype), &device.clone().inner())
        };
        Self { buffers: (0..buffers).map(buffer).collect(), width }
    }

    pub fn download(&self) -> HostRows {
        let buffers: Vec<_> = self.buffers.iter().map(Tensor::to_data).collect();
        let (rows, len) =
            (buffers[0].num_elements() / self.width, self.width * self.dtype().size());
        let row =
            |row: usize| buffers.iter().map(move |buffer| &buffer.as_bytes()[row * len..][..len]);
        let shape = [rows, buffers.len(), self.width];
        HostRows(Arc::new(concatenated((0..rows).flat_map(row), shape, self.dtype())))
    }

    pub fn device(&self) -> Device {
        self.buffers[0].device()
    }

    fn dtype(&self) -> DType {
        self.buffers[0].dtype()
    }

    fn as_rows(&self, values: Tensor<1>) -> Buffer {
        let shape = [values.dims()[0] / self.width, self.width].into();
        Buffer::Gpu { values, shape, dtype: self.dtype() }
    }

    pub fn zeros(&self, rows: usize) -> Buffer {
        self.as_rows(zeros(rows * self.width, &self.device(), self.dtype()))
    }

    pub fn sum(&self, distinct: &Distinct, values: Buffer) -> Buffer {
        self.as_rows(self.summed(distinct, values))
    }

    fn summed(&self, Distinct { uses, starts, .. }: &Distinct, values: Buffer) -> Tensor<1> {
        rows::sum(values.into_flat(&self.device(), self.dtype()), self.width, uses, starts)
    }

    pub fn copy_out(&self, ids: &[usize]) -> Buffer {
        self.as_rows(rows::select(self.buffers[0].clone(), self.width, ids))
    }

    pub fn catch_up(&self, table: &Table, ids: &[usize]) -> GpuBlock {
        let Missed { distinct, replay, jumps } = table.missed(ids);
        let mut script = Script::default();
        let replayed = replay.iter().filter(|places| !places.is_empty());
        let first = replayed.clone().map(|places| places.start).min().unwrap_or(0);
        for place in first..replayed.map(|places| places.end).max().unwrap_or(0) {
            script.push(table.history.recording(place));
        }
        let mut jump_steps = HashMap::new();
        let mut errand = |(index, &row): (usize, &usize)| {
            let Some(places) = replay.get(index) else { return Errand::copy(row) };
            let steps =
                if places.is_empty() { 0..0 } else { places.start - first..places.end - first };
            let jump = jumps.get(&places.end).map_or(0..0, |jump| {
                let is_first = jump_steps.is_empty();
                let step = *jump_steps.entry(places.end).or_insert_with(|| {
                    if is_first {
                        script.push(&jump.recording())
                    } else {
                        script.repeat(jump.numbers())
                    }
                });
                step..step + 1
            });
            Errand { row, runs: [steps, jump] }
        };
        let errands = distinct.rows.iter().enumerate().map(&mut errand).collect();
        let buffers = rows::gather(self.buffers.clone(), self.width, errands, script);
        GpuBlock { distinct, rows: Self { buffers, width: self.width } }
    }

    /// Takes a step on the sum of each row's gradients.
    pub fn descend(&self, mut block: GpuBlock, step: &Step, grads: Buffer) -> GpuBlock {
        let (grad, buffers) = (self.summed(&block.distinct, grads), &mut block.rows.buffers);
        let weights = step.run_whole(buffers.remove(0), grad, buffers);
        buffers.insert(0, weights);
        block
    }

    pub fn read(&self, table: &Table, ids: &[usize], proportions: &[(usize, f64)]) -> Buffer {
        let blocks =
            ids.chunks(ROWS_PER_BLOCK).map(|ids| self.catch_up(table, ids).mix(proportions));
        let blocks: Vec<_> = blocks.chain([self.zeros(0)]).collect();
        Buffer::joined(&Vec::from_iter(&blocks)).reshaped([ids.len(), self.width])
    }

    pub fn put(&mut self, ids: &[usize], buffer: usize, values: Buffer) {
        let values = values.into_flat(&self.device(), self.dtype());
        let stored = vec![self.buffers.remove(buffer)];
        self.buffers.insert(buffer, rows::scatter(stored, self.width, ids, &[values]).remove(0));
    }

    pub fn store(&mut self, GpuBlock { distinct, rows }: &GpuBlock) {
        let buffers = std::mem::take(&mut self.buffers);
        self.buffers = rows::scatter(buffers, self.width, &distinct.rows, &rows.buffers);
    }
}

impl GpuBlock {
    /// A row for each id: its buffers in the given proportions.
    pub fn mix(&self, proportions: &[(usize, f64)]) -> Buffer {
        let Self { distinct, rows } = self;
        let terms =
            proportions.iter().map(|&(buffer, share)| rows.buffers[buffer].clone().times(share));
        let mut sources = vec![0; distinct.uses.len()];
        (0..distinct.rows.len())
            .for_each(|row| distinct.uses(row).iter().for_each(|&id| sources[id] = row));
        let mixed = terms.reduce(Tensor::add).expect("there is a buffer to read");
        rows.as_rows(rows::select(mixed, rows.width, &sources))
    }
}
