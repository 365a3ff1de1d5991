//! Reads a batch's statistics out of Burn's layers.
//!
//! Burn shows neither those nor the momentum `m`, only `running ← (1 − m)·running + m·batch`.
//! Starting from zero, a forward pass leaves `m·batch`. One from a huge mean gives `m`.

use burn::{module::Module, tensor::Tensor};

use super::{
    layers::{self, Layer, Statistics, Unread},
    order::Order,
    trace::Trace,
};
use crate::params::{replica, training_device, with_stand_ins};

const PASSES_PER_SWEEP: usize = 16;

pub(super) struct Probe<'a, M> {
    model: M,
    layers: &'a [Layer],
    trace: Trace,
    /// The layers in training mode. Dropout and all others run as at inference.
    active: Vec<usize>,
    /// What a pass has left of a huge mean, in the first channel of each layer.
    remains: Vec<Option<f64>>,
    passes: usize,
    pub order: Order,
}

impl<'a, M: Module> Probe<'a, M> {
    pub fn new(model: &M, layers: &'a [Layer], has_gradients: bool) -> Self {
        let (model, trace) = (replica(&model.valid().materialize()), Trace::default());
        let model = trace
            .attach(if has_gradients { model } else { with_stand_ins(|| model.no_grad()) }, layers);
        Self {
            model,
            layers,
            trace,
            active: Vec::new(),
            remains: vec![None; layers.len()],
            passes: 0,
            order: Order::new(layers.len()),
        }
    }

    /// Chooses the layers to measure, and gives all others their statistics.
    pub fn prepare(&mut self, active: &[usize], statistics: &[Statistics]) {
        self.active = active.into();
        self.model = layers::write(layers::train_only(self.model.clone(), active), |layer| {
            Some(statistics[layer].clone())
        });
    }

    /// Runs one batch. A GPU is not waited for: [`read`] gives the outcome of many.
    pub fn measure(&mut self, stop_early: bool, forward: impl FnOnce(&M)) -> Vec<(usize, Unread)> {
        self.forward_from(|_| 0.0, stop_early, forward)
    }

    pub fn learn_momenta(&mut self, forward: impl FnOnce(&M)) {
        for (index, Statistics { mean, .. }) in read(self.forward_from(huge, false, forward)) {
            self.remains[index] = Some(mean[0]);
        }
    }

    pub fn knows_momentum(&self, layer: usize) -> bool {
        self.remains[layer].is_some()
    }

    /// A layer's momentum, given what a batch adds to its first mean. `None` if it is unknown, or too
    /// small to be told from its neighbours in the layer's type.
    pub fn momentum(&self, index: usize, added: f64) -> Option<f64> {
        let layer = &self.layers[index];
        let tolerance = layer.dtype.finfo().map_or(0.0, |info| info.epsilon) / 2.0;
        let measured = 1.0 - (self.remains[index]? - added) / huge(layer);
        // A mean that is not finite is reported as that.
        (measured.is_nan() || measured > 16.0 * tolerance)
            .then(|| shortest_decimal(measured, tolerance))
    }

    /// Autodiff keeps a node for every operation, also without gradients, until some backward pass.
    pub fn sweep(&self) {
        drop(
            Tensor::<1>::zeros([1], &training_device(&self.model)).require_grad().sum().backward(),
        );
    }

    fn forward_from(
        &mut self,
        mean: impl Fn(&Layer) -> f64,
        stop_early: bool,
        forward: impl FnOnce(&M),
    ) -> Vec<(usize, Unread)> {
        // An update never leaves a variance of −0, so one that is still there marks an idle layer.
        let start = |layer: &Layer| {
            let channels = layer.statistics.mean.len();
            Statistics { mean: vec![mean(layer); channels], variance: vec![-0.0; channels] }
        };
        self.model = layers::write(self.model.clone(), |layer| {
            self.active.contains(&layer).then(|| start(&self.layers[layer]))
        });
        self.order
            .note(&self.trace.follow(stop_early.then_some(&self.active), || forward(&self.model)));

        self.passes += 1;
        if self.passes.is_multiple_of(PASSES_PER_SWEEP) {
            self.sweep();
        }

        layers::statistics(&self.model, &self.active)
    }
}

/// For each layer that its batch has updated, the batch's statistics times the momentum.
pub(super) fn read<Key>(measured: Vec<(Key, Unread)>) -> impl Iterator<Item = (Key, Statistics)> {
    let (keys, unread): (Vec<_>, Vec<_>) = measured.into_iter().unzip();
    keys.into_iter().zip(Statistics::read(unread.into_iter())).filter(|(_, statistics)| {
        statistics.variance.first().is_some_and(|first| first.to_bits() != (-0.0_f64).to_bits())
    })
}

/// A power of two that dwarfs any mean, and that the layer's type holds.
fn huge(layer: &Layer) -> f64 {
    layer.largest().log2().floor().min(100.0).exp2()
}

/// The momentum that the user most likely typed. Measured as `1 − (1 − m)`, a small one has lost
/// digits, and that error would scale every mean.
fn shortest_decimal(measured: f64, tolerance: f64) -> f64 {
    (0..16)
        .map(|digits| 10_f64.powi(digits))
        .map(|scale| (measured * scale).round() / scale)
        .find(|rounded| (rounded - measured).abs() <= tolerance)
        .unwrap_or(measured)
}
