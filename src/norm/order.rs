use std::collections::BTreeSet;

use crate::comm::{Comm, WorkerError};

/// What forward passes have shown of the order of the layers. Batches may take different paths.
#[derive(Clone)]
pub(super) struct Order {
    layers: usize,
    /// Pairs of a layer and the next to run. A pass begins after `layers`, and a layer that ran
    /// twice follows itself.
    pairs: BTreeSet<(usize, usize)>,
}

impl Order {
    pub fn new(layers: usize) -> Self {
        Self { layers, pairs: BTreeSet::new() }
    }

    pub fn note(&mut self, pass: &[usize]) {
        let mut has_run = vec![false; self.layers];
        for (&before, &layer) in [self.layers].iter().chain(pass).zip(pass) {
            self.pairs.insert((
                if std::mem::replace(&mut has_run[layer], true) { layer } else { before },
                layer,
            ));
        }
    }

    /// Adds what all other workers have seen.
    pub fn share(&mut self, comm: &Comm) -> Result<(), WorkerError> {
        let mine: Vec<_> =
            self.pairs.iter().map(|(before, layer)| before * self.layers + layer).collect();
        self.pairs = comm
            .union(&mine)?
            .into_iter()
            .map(|pair| (pair / self.layers, pair % self.layers))
            .collect();
        Ok(())
    }

    pub fn used_twice(&self) -> Option<usize> {
        self.pairs.iter().find(|(before, layer)| before == layer).map(|pair| pair.0)
    }

    pub fn reached(&self) -> BTreeSet<usize> {
        self.pairs.iter().map(|pair| pair.1).collect()
    }

    /// The layers that ran, each after all that ever ran before it. If there is no such order, gives
    /// a layer that is caught up in the conflict.
    pub fn sorted(&self) -> Result<Vec<usize>, usize> {
        let (mut waiting, mut sorted) = (self.reached(), Vec::new());
        while let Some(&first) = waiting.first() {
            let blocked: BTreeSet<_> = self
                .pairs
                .iter()
                .filter(|(before, _)| waiting.contains(before))
                .map(|pair| pair.1)
                .collect();
            let next = *waiting.difference(&blocked).next().ok_or(first)?;
            waiting.remove(&next);
            sorted.push(next);
        }
        Ok(sorted)
    }

    /// Whether measuring in this sequence was right by all that is known now.
    pub fn allows(&self, sequence: &[usize]) -> bool {
        let place = |layer| sequence.iter().position(|other| other == layer);
        self.pairs.iter().all(|(before, layer)| place(before) < place(layer))
    }
}
