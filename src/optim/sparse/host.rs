//! The rows of a table in host memory, and blocks of them that are copied out and caught up.

use std::{ops::Range, sync::Arc};

use burn::tensor::TensorData;

use super::{
    distinct::Distinct,
    history::History,
    table::{Missed, ROWS_PER_BLOCK, Table},
};
use crate::{
    cache::{LOOKAHEAD, fetch},
    optim::{
        kernel::{Lane, with_lane},
        parallel,
        step::{Step, TILE},
    },
    params::{Buffer, borrowed, huge_capacity, huge_zeros},
};

/// The groups that a thread takes at a time.
const GROUPS_PER_PIECE: usize = 8;

pub(in crate::optim) fn lanes<E: Lane>(data: &TensorData) -> &[E] {
    if data.as_bytes().is_empty() { &[] } else { bytemuck::cast_slice(data.as_bytes()) }
}

/// Not through `as_mut_slice`, which visits every element in a debug build.
fn with_lanes_mut<E: Lane>(data: &mut TensorData, change: impl FnOnce(&mut [E])) {
    if data.num_elements() > 0 {
        TensorData::with_bytes_mut([data], |mut bytes| {
            change(bytemuck::cast_slice_mut(&mut bytes[0][..]))
        });
    }
}

/// The rows of a table, each beside its optimizer state: `[rows, buffers, width]`.
#[derive(Clone)]
pub(super) struct HostRows(pub Arc<TensorData>);

impl HostRows {
    /// With `state` buffers of zeros.
    pub fn new(weights: &TensorData, state: usize) -> Self {
        let [rows, width] = weights.shape().dims();
        let shape = [rows, 1 + state, width];
        Self(Arc::new(with_lane!(weights.dtype(), E => {
            let mut values = huge_zeros::<E>(shape.iter().product());
            let pairs = values.chunks_mut((1 + state) * width).zip(lanes::<E>(weights).chunks(width));
            pairs.for_each(|(row, weights)| row[..width].copy_from_slice(weights));
            TensorData::new(values, shape)
        })))
    }

    /// The inverse of [`into_data`](Self::into_data).
    pub fn from_data(saved: &TensorData) -> Self {
        Self(Arc::new(with_lane!(saved.dtype(), E => {
            let mut values = huge_capacity::<E>(saved.num_elements());
            values.extend_from_slice(lanes(saved));
            TensorData::new(values, saved.shape().clone())
        })))
    }

    /// It shares the rows, as a clone does.
    pub fn into_data(self) -> TensorData {
        let (shape, dtype) = (self.0.shape().clone(), self.0.dtype());
        TensorData::from_bytes(borrowed(self.0, TensorData::bytes), shape, dtype)
    }

    /// Gives the buffers of a row, end to end.
    fn reader<'a, E: Lane>(&'a self) -> impl Fn(usize) -> &'a [E] + Sync {
        let (values, len) = (lanes(&self.0), self.0.shape()[1] * self.0.shape()[2]);
        move |row| &values[row * len..][..len]
    }

    /// The weights as they are stored.
    pub fn copy_out(&self, ids: &[usize]) -> Buffer {
        let width = self.0.shape()[2];
        with_lane!(self.0.dtype(), E => {
            let (mut weights, row) = (huge_capacity(ids.len() * width), self.reader::<E>());
            for (index, &id) in ids.iter().enumerate() {
                ids.get(index + 2 * LOOKAHEAD).inspect(|&&later| fetch(&row(later)[..width]));
                weights.extend_from_slice(&row(id)[..width]);
            }
            Buffer::Host(TensorData::new(weights, [ids.len(), width]))
        })
    }

    /// Catches rows up, and takes a step on the sum of each one's gradients while it is in the cache.
    pub fn catch_up(
        &self,
        table: &Table,
        ids: &[usize],
        then: Option<(&Step, &TensorData)>,
    ) -> HostBlock {
        with_lane!(table.dtype, E => HostBlock::catch_up::<E>(self, table, ids, |distinct, first, group| {
            then.inspect(|(step, grads)| descend(step, grads, table.width, distinct, first, group));
        }))
    }

    pub fn read(&self, table: &Table, rows: &[usize], proportions: &[(usize, f64)]) -> Buffer {
        with_lane!(table.dtype, E => {
            let mut values = huge_zeros::<E>(rows.len() * table.width);
            for (rows, values) in rows.chunks(ROWS_PER_BLOCK).zip(values.chunks_mut(ROWS_PER_BLOCK * table.width)) {
                self.catch_up(table, rows, None).mix(proportions, values);
            }
            Buffer::Host(TensorData::new(values, [rows.len(), table.width]))
        })
    }

    pub fn put(&mut self, ids: &[usize], buffer: usize, given: &TensorData) {
        let [_, buffers, width] = self.0.shape().dims();
        let start = |row: usize| (row * buffers + buffer) * width;
        with_lane!(self.0.dtype(), E => with_lanes_mut::<E>(Arc::make_mut(&mut self.0), |values| {
            for (index, (&row, given)) in ids.iter().zip(lanes(given).chunks(width)).enumerate() {
                ids.get(index + 2 * LOOKAHEAD).inspect(|&&later| fetch(&values[start(later)..][..width]));
                values[start(row)..][..width].copy_from_slice(given);
            }
        }));
    }

    pub fn store(&mut self, block: &HostBlock) {
        let (rows, len) = (&block.distinct.rows, block.buffers * block.width);
        with_lane!(self.0.dtype(), E => with_lanes_mut::<E>(Arc::make_mut(&mut self.0), |values| {
            let part = block.reader();
            for (index, &row) in rows.iter().enumerate() {
                rows.get(index + LOOKAHEAD).inspect(|&&later| fetch(&values[later * len..][..len]));
                for (buffer, stored) in values[row * len..][..len].chunks_mut(block.width).enumerate() {
                    stored.copy_from_slice(part(index, buffer));
                }
            }
        }));
    }
}

fn descend<E: Lane>(
    step: &Step,
    grads: &TensorData,
    width: usize,
    distinct: &Distinct,
    first: usize,
    group: &mut [&mut [E]],
) {
    let (weights, state) = group.split_first_mut().expect("a group has weights");
    let mut grad = vec![E::zero(); weights.len()];
    distinct.sum(first, lanes(grads), width, &mut grad);
    step.run(weights, &grad, true, state, 0);
}

/// The rows lie in groups of about a [`TILE`]: their weights, and then each buffer of their state.
#[derive(Clone)]
pub(super) struct HostBlock {
    pub distinct: Distinct,
    values: TensorData,
    width: usize,
    buffers: usize,
}

impl HostBlock {
    /// Copies rows out of a table, and takes them through the steps that they have missed. Then
    /// `finish` gets each group while it is in the cache, with the index of its first row.
    fn catch_up<E: Lane>(
        stored: &HostRows,
        table: &Table,
        ids: &[usize],
        finish: impl Fn(&Distinct, usize, &mut [&mut [E]]) + Sync,
    ) -> Self {
        let (width, history) = (table.width, &*table.history);
        let Missed { distinct, replay, jumps } = table.missed(ids);
        let (buffers, group_rows) = (table.buffers, group_rows(width));
        let len = distinct.rows.len().div_ceil(group_rows) * group_rows * buffers * width;
        let mut block =
            Self { distinct, values: TensorData::new(vec![E::zero(); len], [len]), width, buffers };
        let row = stored.reader::<E>();
        block.for_each_group(|distinct, first, group| {
            let rows = first..distinct.rows.len().min(first + group_rows);
            for index in rows.clone() {
                distinct.rows.get(index + LOOKAHEAD).inspect(|&&later| fetch(row(later)));
                for (buffer, stored) in
                    group.iter_mut().zip(row(distinct.rows[index]).chunks(width))
                {
                    buffer[(index - first) * width..][..width].copy_from_slice(stored);
                }
            }
            if !replay.is_empty() {
                replay_steps(history, &replay[rows.clone()], width, group);
                let mut old = Vec::with_capacity(buffers * width);
                for (index, jump) in replay[rows]
                    .iter()
                    .enumerate()
                    .filter_map(|(index, steps)| Some((index, jumps.get(&steps.end)?)))
                {
                    old.clear();
                    group.iter().for_each(|buffer| {
                        old.extend_from_slice(&buffer[index * width..][..width])
                    });
                    jump.apply(&old, group, index * width);
                }
            }
            finish(distinct, first, group);
        });
        block
    }

    /// Takes a step on the sum of each row's gradients.
    pub fn descend(&mut self, step: &Step, grads: &TensorData) {
        let width = self.width;
        with_lane!(self.values.dtype(), E => self.for_each_group::<E>(|distinct, first, group| descend(step, grads, width, distinct, first, group)));
    }

    /// A row for each id.
    pub fn weights(&self) -> Buffer {
        let shape = [self.distinct.uses.len(), self.width];
        with_lane!(self.values.dtype(), E => {
            let mut weights = vec![0.0; shape.iter().product()];
            self.mix::<E>(&[(0, 1.0)], &mut weights);
            Buffer::Host(TensorData::new(weights, shape))
        })
    }

    fn for_each_group<E: Lane>(&mut self, work: impl Fn(&Distinct, usize, &mut [&mut [E]]) + Sync) {
        let (distinct, rows) = (&self.distinct, group_rows(self.width));
        let len = rows * self.width;
        let group_len = len * self.buffers;
        with_lanes_mut::<E>(&mut self.values, |values| {
            parallel::for_each(
                values.chunks_mut(GROUPS_PER_PIECE * group_len).enumerate(),
                |(piece, groups)| {
                    for (index, group) in
                        (piece * GROUPS_PER_PIECE..).zip(groups.chunks_mut(group_len))
                    {
                        work(
                            distinct,
                            index * rows,
                            &mut group.chunks_mut(len).collect::<Vec<_>>(),
                        );
                    }
                },
            );
        });
    }

    /// Gives one buffer of the row at an index in [`Distinct::rows`]. Buffer 0 is the weights.
    fn reader<'a, E: Lane>(&'a self) -> impl Fn(usize, usize) -> &'a [E] {
        let (values, rows) = (lanes(&self.values), group_rows(self.width));
        move |index, buffer| {
            &values[((index / rows * self.buffers + buffer) * rows + index % rows) * self.width..]
                [..self.width]
        }
    }

    /// Writes a row of `out` for each id: its buffers in the given proportions.
    fn mix<E: Lane>(&self, proportions: &[(usize, f64)], out: &mut [E]) {
        let part = self.reader::<E>();
        for row in 0..self.distinct.rows.len() {
            for index in self.distinct.uses(row) {
                let out = &mut out[index * self.width..][..self.width];
                match proportions {
                    [(buffer, 1.0)] => out.copy_from_slice(part(row, *buffer)),
                    _ => proportions.iter().for_each(|&(buffer, share)| {
                        out.iter_mut()
                            .zip(part(row, buffer))
                            .for_each(|(out, value)| *out = *out + value.times(share));
                    }),
                }
            }
        }
    }
}

fn group_rows(width: usize) -> usize {
    (TILE / width).max(1)
}

/// Runs each row's steps with a zero gradient, together with its neighbours' where they agree.
fn replay_steps<E: Lane>(
    history: &History,
    steps: &[Range<usize>],
    width: usize,
    group: &mut [&mut [E]],
) {
    let mut borders: Vec<_> = steps
        .iter()
        .filter(|steps| !steps.is_empty())
        .flat_map(|steps| [steps.start, steps.end])
        .collect();
    borders.sort_unstable();
    borders.dedup();
    let Some((weights, state)) = group.split_first_mut().filter(|_| !borders.is_empty()) else {
        return;
    };
    let zeros = vec![E::zero(); weights.len()];
    for &[from, to] in borders.array_windows() {
        let mut start = 0;
        for run in steps.chunk_by(|row, next| row.contains(&from) == next.contains(&from)) {
            let len = run.len() * width;
            for place in (from..to).take_while(|_| run[0].contains(&from)) {
                history.step(place).run(
                    &mut weights[start..][..len],
                    &zeros[..len],
                    true,
                    state,
                    start,
                );
            }
            start += len;
        }
    }
}
