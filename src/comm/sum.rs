//! The weighted sum of all workers' buffers, in a fixed order of addition.

use burn::tensor::{Element, TensorData};
use num_traits::Float;
use rayon::prelude::*;

use super::world::World;

/// The elements that one thread handles at a time.
const STRIP: usize = 1 << 14;
/// The elements that go between processes at a time. Small tensors share a piece; large ones stay
/// in cache between the steps, and far below MPI's 32-bit counts.
const PIECE: usize = 1 << 18;

/// A buffer to be summed, in a form that a `dyn World` can take.
#[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "only MPI has anything to add"))]
pub(super) enum Floats<'a> {
    F32(&'a mut [f32]),
    F64(&'a mut [f64]),
}

pub(super) trait Summand: Float + Element {
    fn floats(values: &mut [Self]) -> Floats<'_>;
}

impl Summand for f32 {
    fn floats(values: &mut [Self]) -> Floats<'_> {
        Floats::F32(values)
    }
}

impl Summand for f64 {
    fn floats(values: &mut [Self]) -> Floats<'_> {
        Floats::F64(values)
    }
}

/// One worker's side of a sum.
pub(super) struct Contribution {
    pub weight: f64,
    pub buffers: Vec<TensorData>,
}

/// The same stretch of one buffer, for each local worker.
type Strip<'a, E> = Vec<&'a mut [E]>;

/// Replaces each worker's buffers of type `E` by the weighted sum over all workers of all ranks.
pub(super) fn weighted_sum<E: Summand>(workers: &mut [&mut Contribution], world: &dyn World) {
    let weights: Vec<E> = workers.iter().map(|worker| E::from_elem(worker.weight)).collect();
    let mut strips = strips::<E>(workers);
    let mut rest = &mut strips[..];
    let mut totals = Vec::new();

    while !rest.is_empty() {
        let (mut count, mut len) = (0, 0);
        while let Some(strip) = rest.get(count).filter(|strip| len + strip[0].len() <= PIECE) {
            (count, len) = (count + 1, len + strip[0].len());
        }
        let piece = rest.split_off_mut(..count).expect("the strips were just counted");
        totals.resize(len, E::zero());

        paired(piece, &mut totals).for_each(|(strip, total)| {
            let terms: Vec<_> = weights
                .iter()
                .zip(strip.iter())
                .map(|(&weight, values)| (weight, &**values))
                .collect();
            tree_sum(&terms, total);
        });
        world.sum(E::floats(&mut totals));
        paired(piece, &mut totals).for_each(|(strip, total)| {
            strip.iter_mut().for_each(|values| values.copy_from_slice(total));
        });
    }
}

fn strips<'a, E: Summand>(workers: &'a mut [&mut Contribution]) -> Vec<Strip<'a, E>> {
    let mut strips: Vec<Strip<E>> = Vec::new();
    for worker in workers {
        let buffers = worker.buffers.iter_mut().filter(|buffer| buffer.dtype() == E::dtype());
        let parts = buffers.filter(|buffer| buffer.num_elements() > 0).flat_map(|buffer| {
            buffer.as_mut_slice().expect("the type was checked").chunks_mut(STRIP)
        });
        for (index, part) in parts.enumerate() {
            if index == strips.len() {
                strips.push(Vec::new());
            }
            strips[index].push(part);
        }
    }
    strips
}

/// Each strip of a piece with its part of `totals`.
fn paired<'a, 'b, E: Summand>(
    piece: &'a mut [Strip<'b, E>],
    mut totals: &'a mut [E],
) -> impl ParallelIterator<Item = (&'a mut Strip<'b, E>, &'a mut [E])> {
    let cut =
        |strip: &Strip<E>| totals.split_off_mut(..strip[0].len()).expect("totals span the piece");
    let totals: Vec<_> = piece.iter().map(cut).collect();
    piece.par_iter_mut().zip(totals)
}

/// Writes the sum of `weight * values` over `terms` to `total`.
///
/// Terms are added in a binary tree cut at powers of two. Summing aligned runs of 2, 4 or 8 terms
/// first and then those sums walks the same tree, so threads, ranks and such mixes agree to the bit.
pub(super) fn tree_sum<E: Summand>(terms: &[(E, &[E])], total: &mut [E]) {
    // Negative zero changes nothing that it is added to, whatever a worker without weight holds.
    let scaled =
        |weight: E, value: E| if weight.is_zero() { E::neg_zero() } else { weight * value };
    match *terms {
        [(weight, values)] => {
            for (total, &value) in total.iter_mut().zip(values) {
                *total = scaled(weight, value);
            }
        }
        [(left_weight, left), (right_weight, right)] => {
            for ((total, &left), &right) in total.iter_mut().zip(left).zip(right) {
                *total = scaled(left_weight, left) + scaled(right_weight, right);
            }
        }
        _ => {
            let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
            let mut right_total = vec![E::zero(); total.len()];
            tree_sum(left, total);
            tree_sum(right, &mut right_total);
            for (total, right) in total.iter_mut().zip(right_total) {
                *total = *total + right;
            }
        }
    }
}
