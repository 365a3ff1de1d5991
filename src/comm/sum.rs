//! The weighted sum of all workers' buffers, in a fixed order of addition.

use burn::tensor::Element;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_traits::Float;
use pulp::Arch;
use rayon::prelude::*;

use super::{spread::Spread, world::Link};
use crate::params::{Buffer, all_finite};

/// The elements that one thread handles at a time.
const STRIP: usize = 1 << 13;
/// The elements that go between two processes at a time. Small tensors share a piece; large ones
/// stay in cache between the steps. More ranks take longer pieces, so that messages stay long.
const PIECE: usize = 1 << 17;
const MAX_PIECE: usize = 1 << 23;

pub(crate) trait Summand: Float + Element + Pod {}

impl Summand for f32 {}
impl Summand for f64 {}

/// One worker's side of a sum.
pub(super) struct Contribution {
    pub weight: f64,
    pub buffers: Vec<Buffer>,
    pub fault: Option<Fault>,
}

/// Where a value is not finite.
#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub seat: usize,
    pub buffer: usize,
}

pub(super) struct Sum<'a, 'b> {
    pub workers: &'a mut [&'b mut Contribution],
    pub companions: &'a mut [Vec<Buffer>],
    pub link: Link,
    pub checks: bool,
}

/// The same stretch of one buffer for each local worker, and of its companions.
struct Strip<'a, E> {
    buffer: usize,
    workers: Vec<&'a mut [E]>,
    companions: Vec<&'a mut [E]>,
}

impl Sum<'_, '_> {
    /// For buffers that are all on the host.
    pub fn on_host(&mut self, spread: &(impl Spread<[f32]> + Spread<[f64]>)) -> Result<(), Fault> {
        self.run::<f32>(spread).and_then(|()| self.run::<f64>(spread))
    }

    /// Sums the buffers of type `E`.
    fn run<E: Summand>(&mut self, spread: &impl Spread<[E]>) -> Result<(), Fault> {
        let (link, checks) = (self.link, self.checks);
        let weights: Vec<_> = self.workers.iter().map(|worker| worker.weight).collect();
        let check = |strip: &Strip<E>, values: &[E]| {
            let culprit =
                || strip.workers.iter().position(|values| !all_finite(values)).unwrap_or(0);
            if checks && !all_finite(values) {
                Err(Fault { seat: culprit(), buffer: strip.buffer })
            } else {
                Ok(())
            }
        };
        let add = |strip: &Strip<E>, total: &mut [E]| {
            tree_sum(
                &weights
                    .iter()
                    .zip(&strip.workers)
                    .map(|(&weight, values)| (E::from_elem(weight), &**values))
                    .collect::<Vec<_>>(),
                total,
            );
            check(strip, total)
        };
        let finish = |strip: &mut Strip<E>, total: &mut [E]| {
            spread.spread(total, &mut strip.companions, &mut strip.workers, &weights);
            if strip.companions.is_empty() { Ok(()) } else { check(strip, total) }
        };

        let mut strips = self.strips::<E>();
        if link.ranks() == 1 {
            return strips.par_iter_mut().with_min_len(8).try_for_each_init(
                || vec![E::zero(); STRIP],
                |total, strip| {
                    let total = &mut total[..strip.len()];
                    add(strip, total).and_then(|()| finish(strip, total))
                },
            );
        }
        let (mut rest, longest) = (&mut strips[..], (PIECE * (link.ranks() / 2)).min(MAX_PIECE));
        let (mut totals, mut scratch) = (Vec::new(), Vec::new());
        while !rest.is_empty() {
            let (mut count, mut len) = (0, 0);
            while let Some(strip) = rest.get(count).filter(|strip| len + strip.len() <= longest) {
                (count, len) = (count + 1, len + strip.len());
            }
            let piece = rest.split_off_mut(..count).expect("the strips were just counted");
            totals.resize(len, E::zero());
            paired(piece, &mut totals).try_for_each(|(strip, total)| add(strip, total))?;
            sum_over_ranks(link, &mut totals, &mut scratch);
            paired(piece, &mut totals).try_for_each(|(strip, total)| finish(strip, total))?;
        }
        Ok(())
    }

    fn strips<E: Summand>(&mut self) -> Vec<Strip<'_, E>> {
        fn cut<E: Summand>(buffer: &mut Buffer) -> std::slice::ChunksMut<'_, E> {
            let buffer = buffer.on_host();
            let is_wanted = buffer.dtype() == E::dtype() && buffer.num_elements() > 0;
            if is_wanted {
                buffer.as_mut_slice().expect("the type was checked")
            } else {
                &mut [][..]
            }
            .chunks_mut(STRIP)
        }
        let mut workers: Vec<_> =
            self.workers.iter_mut().map(|worker| worker.buffers.iter_mut()).collect();
        let (mut companions, mut strips) = (self.companions.iter_mut(), Vec::new());
        for buffer in 0..workers[0].len() {
            let mut workers: Vec<_> =
                workers.iter_mut().filter_map(Iterator::next).map(cut).collect();
            let mut companions: Vec<_> = companions.next().into_iter().flatten().map(cut).collect();
            while let Some(workers) = workers.iter_mut().map(Iterator::next).collect() {
                strips.push(Strip {
                    buffer,
                    workers,
                    companions: companions.iter_mut().filter_map(Iterator::next).collect(),
                });
            }
        }
        strips
    }
}

impl<E> Strip<'_, E> {
    fn len(&self) -> usize {
        self.workers[0].len()
    }
}

/// Each strip of a piece with its part of `totals`.
fn paired<'a, 'b, E: Summand>(
    piece: &'a mut [Strip<'b, E>],
    mut totals: &'a mut [E],
) -> impl ParallelIterator<Item = (&'a mut Strip<'b, E>, &'a mut [E])> {
    let totals: Vec<_> =
        piece.iter().filter_map(|strip| totals.split_off_mut(..strip.len())).collect();
    piece.par_iter_mut().zip(totals).with_min_len(4)
}

/// Each rank adds one stripe for all. Unlike MPI's own reduction, this fixes the order of addition,
/// so the result is the same on every library and network, and on threads.
fn sum_over_ranks<E: Summand>(link: Link, values: &mut [E], scratch: &mut Vec<E>) {
    let (me, stride) = (link.rank(), values.len().div_ceil(link.ranks()));
    let mut stripes: Vec<&mut [E]> = values.chunks_mut(stride).collect();
    stripes.resize_with(link.ranks(), Default::default);
    let len = stripes[me].len();
    scratch.resize(link.ranks() * stride, E::zero());
    // This rank's own place among the terms takes their sum.
    let mut terms: Vec<&mut [E]> =
        scratch.chunks_mut(stride).map(|term| &mut term[..len]).collect();
    let total = std::mem::take(&mut terms[me]);

    fn of_others<T>(me: usize, parts: impl Iterator<Item = T>) -> Vec<(usize, T)> {
        parts.enumerate().filter(|(rank, _)| *rank != me).collect()
    }
    let outgoing: Vec<(_, &[u8])> = of_others(me, stripes.iter().map(|stripe| cast_slice(stripe)));
    link.exchange(&outgoing, of_others(me, terms.iter_mut().map(|term| cast_slice_mut(term))));
    let term = |rank: usize| (E::one(), if rank == me { &*stripes[me] } else { &*terms[rank] });
    tree_sum(&(0..link.ranks()).map(term).collect::<Vec<_>>(), total);

    stripes[me].copy_from_slice(total);
    let outgoing = of_others(me, std::iter::repeat_n(cast_slice::<E, u8>(total), link.ranks()));
    link.exchange(&outgoing, of_others(me, stripes.into_iter().map(cast_slice_mut)));
}

/// Writes the sum of `weight * values` over `terms` to `total`.
///
/// Terms are added in a binary tree cut at powers of two. Summing aligned runs of 2, 4 or 8 terms
/// first and then those sums walks the same tree, so threads, ranks and such mixes agree to the bit.
fn tree_sum<E: Summand>(terms: &[(E, &[E])], total: &mut [E]) {
    if terms.len() > 2 {
        let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
        let mut right_total = vec![E::zero(); total.len()];
        tree_sum(left, total);
        tree_sum(right, &mut right_total);
        return total
            .iter_mut()
            .zip(right_total)
            .for_each(|(total, right)| *total = *total + right);
    }
    // Negative zero changes nothing that it is added to, whatever a worker without weight holds.
    let scaled =
        |weight: E, value: E| if weight.is_zero() { E::neg_zero() } else { weight * value };
    let (left_weight, left) = terms[0];
    let (right_weight, right) = terms.get(1).copied().unwrap_or((E::zero(), left));
    Arch::new().dispatch(
        #[inline(always)]
        move || {
            for ((total, &left), &right) in total.iter_mut().zip(left).zip(right) {
                *total = scaled(left_weight, left) + scaled(right_weight, right);
            }
        },
    );
}
