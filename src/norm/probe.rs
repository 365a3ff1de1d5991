//! Reads a batch's statistics out of Burn's layers.
//!
//! Burn shows neither those nor the momentum `m`, only `running ← (1 − m)·running + m·batch`.
//! Starting from zero, a forward pass leaves `m·batch`. A second one from a huge mean gives `m`.

use burn::module::Module;

use super::layers::{self, Layer, Statistics};
use crate::params::replica;

pub(super) struct Probe<'a, M> {
    model: M,
    layers: &'a [Layer],
    /// Known for each layer from the first batch that reaches it.
    momenta: Vec<Option<f64>>,
}

impl<'a, M: Module> Probe<'a, M> {
    pub fn new(model: &M, layers: &'a [Layer]) -> Self {
        let model = layers::silence_the_rest(replica(model).no_grad());
        Self { model, layers, momenta: vec![None; layers.len()] }
    }

    /// The statistics of one batch at each layer. `None` where the layer is frozen, has momentum
    /// 0, or was not reached.
    pub fn measure(&mut self, forward: impl Fn(&M)) -> Vec<Option<Statistics>> {
        let scaled = self.forward_from(|_| 0.0, &forward);

        if scaled
            .iter()
            .zip(&self.momenta)
            .any(|(scaled, momentum)| scaled.is_some() && momentum.is_none())
        {
            let from_huge = self.forward_from(huge, &forward);
            for (index, layer) in self.layers.iter().enumerate() {
                if let (Some(low), Some(high)) = (&scaled[index], &from_huge[index]) {
                    let kept = (high.mean[0] - low.mean[0]) / huge(layer);
                    self.momenta[index].get_or_insert(shortest_decimal(1.0 - kept, layer));
                }
            }
        }

        let unscale = |(scaled, momentum): (Option<Statistics>, &Option<f64>)| {
            let (mut batch, momentum) = (scaled?, momentum.filter(|&momentum| momentum != 0.0)?);
            batch.mean.iter_mut().chain(&mut batch.variance).for_each(|value| *value /= momentum);
            Some(batch)
        };
        scaled.into_iter().zip(&self.momenta).map(unscale).collect()
    }

    /// Runs `forward` from the given running mean, and returns the statistics that it changed.
    fn forward_from(
        &mut self,
        mean: impl Fn(&Layer) -> f64,
        forward: impl Fn(&M),
    ) -> Vec<Option<Statistics>> {
        // An update never leaves a variance of −0, so one that is still there marks an idle layer.
        let start = |layer: &Layer| {
            let channels = layer.statistics.mean.len();
            layer.training.then(|| Statistics {
                mean: vec![mean(layer); channels],
                variance: vec![-0.0; channels],
            })
        };
        let starts: Vec<_> = self.layers.iter().map(start).collect();
        self.model = layers::write(self.model.clone(), &starts);
        forward(&self.model);

        let changed = |Layer { training, statistics, .. }| {
            (training && statistics.variance[0].to_bits() != (-0.0_f64).to_bits())
                .then_some(statistics)
        };
        layers::read(&self.model).into_iter().map(changed).collect()
    }
}

/// A power of two that dwarfs any mean, and that the layer's type holds.
fn huge(layer: &Layer) -> f64 {
    let largest = layer.dtype.finfo().map_or(f64::MAX, |info| info.max);
    largest.log2().floor().min(100.0).exp2()
}

/// The momentum that the user most likely typed. Measured as `1 − (1 − m)`, a small one has lost
/// digits, and that error would scale every mean.
fn shortest_decimal(measured: f64, layer: &Layer) -> f64 {
    let tolerance = layer.dtype.finfo().map_or(0.0, |info| info.epsilon) / 2.0;
    (0..16)
        .map(|digits| 10_f64.powi(digits))
        .map(|scale| (measured * scale).round() / scale)
        .find(|rounded| (rounded - measured).abs() <= tolerance)
        .unwrap_or(measured)
}
