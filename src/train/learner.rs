//! An [`Updater`] under Burn's own `Learner`.

use std::{fmt, ops::Deref, sync::Arc};

use burn::{
    module::{Devices, Module, ModuleMapper, ModuleVisitor, Param},
    optim::{
        GradientsParams, ModuleOptimizer, MultiGradientsParams,
        lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler},
    },
    tensor::{Device, Tensor},
    train::{InferenceStep, Learner, LearnerModel, TrainOutput, TrainStep},
};
use parking_lot::Mutex;

use crate::{
    optim::{Updater, WholeModel},
    params::with_stand_ins,
};

impl Updater {
    /// A Burn `Learner` of `model`, with everything that this updater was configured to do.
    pub fn learner<M: LearnerModel>(
        self,
        model: M,
        lr: impl Into<ModuleLrScheduler>,
    ) -> Learner<Managed<M>> {
        Learner::new(
            Managed { model, whole: self.whole, latest: Arc::default() },
            self.optimizer,
            lr,
        )
    }
}

/// A model under [`Updater::learner`]. Its records are those of the model inside.
///
/// Burn lets only the model see a whole step, which clipping by norm and the weight average need.
#[derive(Clone)]
pub struct Managed<M> {
    model: M,
    whole: WholeModel,
    /// The optimizer after the step that made this model, because the `Learner` never gives it back.
    latest: Arc<Mutex<Option<ModuleOptimizer>>>,
}

impl<M: Module> Managed<M> {
    /// The model itself.
    pub fn into_inner(self) -> M {
        self.model
    }

    /// As [`Updater::averaged`], as of this model's step. Gives `None` until the learner has taken one.
    pub fn averaged(&self) -> Option<M> {
        let optimizer = self.latest.lock().clone()?;
        Updater { optimizer, whole: self.whole, configs: Vec::new() }.averaged(&self.model)
    }

    fn with(self, change: impl FnOnce(M) -> M) -> Self {
        Self { model: change(self.model), ..self }
    }
}

impl<M> Deref for Managed<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.model
    }
}

impl<M: LearnerModel> TrainStep for Managed<M> {
    type Input = <M as TrainStep>::Input;
    type Output = <M as TrainStep>::Output;

    fn step(&self, batch: Self::Input) -> TrainOutput<Self::Output> {
        TrainStep::step(&self.model, batch)
    }

    fn optimize(
        mut self,
        optimizer: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        // State that is still shared is copied. That is due only if a copy besides the learner's is kept.
        if Arc::strong_count(&self.latest) <= 2 {
            *self.latest.lock() = None;
        }
        self.model = self.whole.step(optimizer, self.model, grads, |model, optimizer, grads| {
            model.optimize(optimizer, lr, grads)
        });
        self.latest = Arc::new(Mutex::new(self.whole.average.map(|_| optimizer.clone())));
        self
    }

    fn optimize_multi(
        self,
        optimizer: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: MultiGradientsParams,
    ) -> Self {
        struct Summing(MultiGradientsParams, GradientsParams);
        impl ModuleVisitor for Summing {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0
                    .remove::<D>(param.id)
                    .into_iter()
                    .for_each(|(sum, _)| self.1.register(param.id, sum));
            }
        }
        let mut summing = Summing(grads, GradientsParams::new());
        with_stand_ins(|| self.model.visit(&mut summing));
        self.optimize(optimizer, lr, summing.1)
    }
}

impl<M: InferenceStep> InferenceStep for Managed<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, batch: M::Input) -> M::Output {
        self.model.step(batch)
    }
}

impl<M: Module> Module for Managed<M> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.model.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with(|model| model.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with(|model| model.to_device(device))
    }

    fn train(self) -> Self {
        self.with(M::train)
    }

    fn valid(&self) -> Self {
        Self { model: self.model.valid(), whole: self.whole, latest: self.latest.clone() }
    }

    fn materialize(self) -> Self {
        self.with(M::materialize)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.model.visit(visitor);
    }

    fn map<V: ModuleMapper>(self, mapper: &mut V) -> Self {
        self.with(|model| model.map(mapper))
    }
}

impl<M: fmt::Debug> fmt::Debug for Managed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.model.fmt(f)
    }
}

impl<M: fmt::Display> fmt::Display for Managed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.model.fmt(f)
    }
}
