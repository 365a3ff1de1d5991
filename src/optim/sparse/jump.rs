#[cfg(feature = "gpu")]
use crate::optim::{Value, gpu::Recording};
use crate::optim::{
    kernel::Lane,
    step::{Step, combine, shrunk},
};

/// Some idle steps in closed form: a matrix on a weight and its state, and then L1's shrinking.
#[derive(Clone, PartialEq)]
pub(super) struct Jump {
    /// Row after row, for the weight and then each buffer of state.
    matrix: Vec<f64>,
    size: usize,
    shrink: f64,
}

impl Jump {
    pub fn identity(size: usize) -> Self {
        Self {
            matrix: (0..size * size).map(|at| f64::from(at / size == at % size)).collect(),
            size,
            shrink: 0.0,
        }
    }

    /// Finds the matrix by running the step on unit vectors, so that no formula is written twice.
    /// If `faded`, the first buffer of state counts as zero.
    pub fn of(step: &Step, size: usize, faded: bool) -> Self {
        // Large enough to drown what is not linear, such as an epsilon.
        const UNIT: f64 = (1_u128 << 100) as f64;
        let mut jump = Self::identity(size);
        if faded {
            jump.matrix[size + 1] = 0.0;
        }
        jump.matrix.iter_mut().for_each(|entry| *entry *= UNIT);
        let (weight, state) = jump.matrix.split_at_mut(size);
        step.run(
            weight,
            &vec![0.0; size],
            true,
            &mut state.chunks_mut(size).collect::<Vec<_>>(),
            0,
        );
        jump.matrix.iter_mut().for_each(|entry| *entry /= UNIT);
        Self { shrink: if step.trains { step.shrink } else { 0.0 }, ..jump }
    }

    /// Shrinking composes only where the weight depends on nothing but itself.
    pub fn then(&self, later: &Self) -> Self {
        let size = self.size;
        let mut matrix = vec![0.0; size * size];
        for (row, factors) in matrix.chunks_mut(size).zip(later.matrix.chunks(size)) {
            for (factor, earlier) in
                factors.iter().zip(self.matrix.chunks(size)).filter(|(factor, _)| **factor != 0.0)
            {
                row.iter_mut().zip(earlier).for_each(|(entry, earlier)| *entry += factor * earlier);
            }
        }
        matrix.iter_mut().for_each(|entry| *entry = entry.flushed());
        Self { matrix, size, shrink: self.shrink * later.matrix[0].abs() + later.shrink }
    }

    /// As [`apply`](Self::apply). All jumps of a table differ only in their [`numbers`](Self::numbers).
    #[cfg(feature = "gpu")]
    pub fn recording(&self) -> Recording {
        Recording::of(self.size, |old| {
            let sum = |factors: &[f64]| {
                old.iter()
                    .zip(factors)
                    .map(|(old, &factor)| old.clone().times(factor))
                    .reduce(|sum, term| sum + term)
            };
            let mut new: Vec<_> = self.matrix.chunks(self.size).filter_map(sum).collect();
            new[0] = shrunk(new[0].clone(), self.shrink);
            new
        })
    }

    #[cfg(feature = "gpu")]
    pub fn numbers(&self) -> impl Iterator<Item = f64> {
        self.matrix.iter().copied().chain([self.shrink, -self.shrink])
    }

    /// From one row's weights and state, end to end in `old`, to their place `at` in `buffers`.
    pub fn apply<E: Lane>(&self, old: &[E], buffers: &mut [&mut [E]], at: usize) {
        let width = old.len() / self.size;
        for (buffer, factors) in buffers.iter_mut().zip(self.matrix.chunks(self.size)) {
            let new = &mut buffer[at..][..width];
            new.fill(E::zero());
            for (&factor, old) in
                factors.iter().zip(old.chunks(width)).filter(|(factor, _)| **factor != 0.0)
            {
                combine(new, old, |sum, old| (sum + old.times(factor)).flushed());
            }
        }
        if self.shrink != 0.0 {
            combine(&mut buffers[0][at..][..width], old, |weight, _| shrunk(weight, self.shrink));
        }
    }
}
