//! Some rows of a table, copied out with their state and caught up.

use std::{collections::HashMap, ops::Range};

use burn::tensor::TensorData;

use super::{history::History, table::Table};
use crate::{
    cache::{LOOKAHEAD, fetch},
    optim::{kernel::Lane, parallel, step::TILE},
};

/// The groups that a thread takes at a time.
const GROUPS_PER_PIECE: usize = 8;

pub(super) fn lanes<E: Lane>(data: &TensorData) -> &[E] {
    if data.as_bytes().is_empty() { &[] } else { bytemuck::cast_slice(data.as_bytes()) }
}

/// Not through `as_mut_slice`, which visits every element in a debug build.
pub(super) fn with_lanes_mut<E: Lane>(data: &mut TensorData, change: impl FnOnce(&mut [E])) {
    if data.num_elements() > 0 {
        TensorData::with_bytes_mut([data], |mut bytes| {
            change(bytemuck::cast_slice_mut(&mut bytes[0][..]))
        });
    }
}

/// The distinct rows among some ids.
#[derive(Clone)]
pub(super) struct Distinct {
    pub rows: Vec<usize>,
    /// The indices of the ids, row after row, and where those of each row start.
    uses: Vec<usize>,
    starts: Vec<usize>,
}

impl Distinct {
    /// Rows are in the order of their `key`, and a row's uses in the order of the ids.
    pub fn new(ids: &[usize], key: impl Fn(usize) -> usize) -> Self {
        let bits = |largest: usize| usize::BITS - largest.leading_zeros();
        let (use_bits, row_bits) = (bits(ids.len()), bits(ids.iter().copied().max().unwrap_or(0)));
        // One integer sorts several times faster than a tuple.
        let pack = |(index, &id): (usize, &usize)| {
            ((key(id) as u128) << row_bits | id as u128) << use_bits | index as u128
        };
        let mut order: Vec<_> = ids.iter().enumerate().map(pack).collect();
        order.sort_unstable();
        let uses: Vec<_> =
            order.iter().map(|packed| (packed & ((1 << use_bits) - 1)) as usize).collect();
        let (mut rows, mut starts) =
            (Vec::with_capacity(ids.len()), Vec::with_capacity(ids.len() + 1));
        for (start, &index) in uses.iter().enumerate() {
            if rows.last() != Some(&ids[index]) {
                rows.push(ids[index]);
                starts.push(start);
            }
        }
        starts.push(uses.len());
        Self { rows, uses, starts }
    }

    pub fn uses(&self, row: usize) -> &[usize] {
        &self.uses[self.starts[row]..self.starts[row + 1]]
    }

    /// Writes the sum of the values of each id's uses, for the rows from `first` on.
    pub fn sum<E: Lane>(&self, first: usize, values: &[E], width: usize, sums: &mut [E]) {
        for (row, sum) in (first..self.rows.len()).zip(sums.chunks_mut(width)) {
            let mut terms = self.uses(row).iter().map(|index| &values[index * width..][..width]);
            sum.copy_from_slice(terms.next().expect("a row is there because it is used"));
            terms.for_each(|term| {
                sum.iter_mut().zip(term).for_each(|(sum, &term)| *sum = *sum + term)
            });
        }
    }
}

/// The rows lie in groups of about a [`TILE`]: their weights, and then each buffer of their state.
#[derive(Clone)]
pub(super) struct Block {
    pub distinct: Distinct,
    values: TensorData,
    width: usize,
    buffers: usize,
}

impl Block {
    /// Copies rows out of a table, and takes them through the steps that they have missed. Then
    /// `finish` gets each group while it is in the cache, with the index of its first row.
    pub fn catch_up<E: Lane>(
        table: &Table,
        ids: &[usize],
        finish: impl Fn(&Distinct, usize, &mut [&mut [E]]) + Sync,
    ) -> Self {
        let (width, history) = (table.width, &*table.history);
        let has_missed = !history.entries.is_empty();
        // Neighbours then replay the same steps.
        let replays = has_missed && history.plan.replayed > 0;
        let distinct = Distinct::new(ids, |id| if replays { table.replay(id).start } else { 0 });
        let replay: Vec<_> =
            distinct.rows.iter().filter(|_| has_missed).map(|&row| table.replay(row)).collect();
        let mut jumps = HashMap::new();
        replay.iter().for_each(|steps| history.add_jump(steps.end, &mut jumps));

        let (buffers, group_rows) = (table.buffers(), group_rows(width));
        let len = distinct.rows.len().div_ceil(group_rows) * group_rows * buffers * width;
        let mut block =
            Self { distinct, values: TensorData::new(vec![E::zero(); len], [len]), width, buffers };
        let row = table.reader::<E>();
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
            if has_missed {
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

    pub fn for_each_group<E: Lane>(
        &mut self,
        work: impl Fn(&Distinct, usize, &mut [&mut [E]]) + Sync,
    ) {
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
    pub fn reader<'a, E: Lane>(&'a self) -> impl Fn(usize, usize) -> &'a [E] {
        let (values, rows) = (lanes(&self.values), group_rows(self.width));
        move |index, buffer| {
            &values[((index / rows * self.buffers + buffer) * rows + index % rows) * self.width..]
                [..self.width]
        }
    }

    /// Writes a row of `out` for each id: its buffers in the given proportions.
    pub fn mix<E: Lane>(&self, proportions: &[(usize, f64)], out: &mut [E]) {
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
