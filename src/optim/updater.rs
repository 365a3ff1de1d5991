use burn::{
    module::{Module, ModuleVisitor, Param, ParamGroup},
    optim::{
        GradientsParams, ModuleOptimizer, OptimizerRecord,
        lr_scheduler::module_lr_scheduler::ModuleLearningRate,
    },
    tensor::Tensor,
};

use super::{
    UpdaterConfig, UpdaterError, WeightAverage, magnitude::Scale, request::Request, statistics,
};
use crate::params::with_stand_ins;

/// Updates a model, one pass over memory for each parameter.
///
/// Call [`step`](Self::step) in a loop of your own, or make a Burn `Learner` with
/// [`learner`](Self::learner). A clone has its own state. Any Burn optimizer converts into one,
/// which then only passes steps on.
#[derive(Clone)]
pub struct Updater {
    pub(crate) optimizer: ModuleOptimizer,
    pub(crate) whole: WholeModel,
    /// Its own config and those of its groups. One of Burn's optimizers has none.
    pub(crate) configs: Vec<UpdaterConfig>,
}

impl Updater {
    /// Gives a group of parameters their own rule, clipping by value and regularisers. The last
    /// group that matches wins. Their own rate comes from Burn's `ModuleLrScheduler::with_group`.
    ///
    /// # Errors
    /// If a setting is out of range, or `config` has its own `clip_norm` or `average`.
    pub fn with_group(
        mut self,
        group: ParamGroup,
        config: &UpdaterConfig,
    ) -> Result<Self, UpdaterError> {
        let mut optimizer = config.build()?;
        optimizer.config.average = self.whole.average;
        self.optimizer = self.optimizer.with_group(group, optimizer, None);
        if self.is_fused() {
            self.configs.push(config.clone());
        }
        Ok(self)
    }

    /// Returns `model` with every parameter that has a gradient updated.
    #[must_use]
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: M,
        grads: GradientsParams,
    ) -> M {
        self.whole.step(&mut self.optimizer, model, grads, |model, optimizer, grads| {
            optimizer.step(lr, model, grads)
        })
    }

    /// A copy of `model`, in inference mode, with the averages of its weights and batch-norm
    /// statistics. It shares nothing with training. Gives `None` if no `average` was configured.
    pub fn averaged<M: Module>(&self, model: &M) -> Option<M> {
        self.whole.average?;
        let mut optimizer = self.optimizer.clone();
        Request::ReadAverage.during(|| {
            let averages = visit_all(&mut optimizer, statistics::read(model));
            Some(statistics::write(
                visit_all(&mut optimizer, model.valid().train()).valid(),
                averages,
            ))
        })
    }

    /// False for one of Burn's optimizers, whose state we cannot interpret.
    pub(crate) fn is_fused(&self) -> bool {
        !self.configs.is_empty()
    }

    pub(crate) fn reset_momentum<M: Module>(&mut self, model: M) -> M {
        Request::ResetMomentum.during(|| visit_all(&mut self.optimizer, model))
    }

    /// The state of all parameters, with their averages, as a Burn record.
    pub fn to_record(&self) -> OptimizerRecord {
        self.optimizer.to_record()
    }

    /// Continues from a state that [`to_record`](Self::to_record) gave.
    #[must_use]
    pub fn load_record(self, record: OptimizerRecord) -> Self {
        Self { optimizer: self.optimizer.load_record(record), ..self }
    }
}

impl From<ModuleOptimizer> for Updater {
    fn from(optimizer: ModuleOptimizer) -> Self {
        Self { optimizer, whole: WholeModel::default(), configs: Vec::new() }
    }
}

/// Fails if `clip_norm` or `average` is set: Burn's optimizer sees one parameter at a time.
impl TryFrom<Updater> for ModuleOptimizer {
    type Error = UpdaterError;

    fn try_from(updater: Updater) -> Result<Self, UpdaterError> {
        updater.whole.check_unused().map(|()| updater.optimizer)
    }
}

/// The parts of a step that span parameters.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WholeModel {
    pub clip_norm: Option<f64>,
    pub average: Option<WeightAverage>,
}

impl WholeModel {
    pub(super) fn check_unused(self) -> Result<(), UpdaterError> {
        let used = self.clip_norm.map(|_| "clip_norm").or(self.average.map(|_| "average"));
        used.map_or(Ok(()), |setting| Err(UpdaterError::WholeModel(setting)))
    }

    /// Surrounds `update`, which has `optimizer` take its step.
    pub fn step<M: Module>(
        self,
        optimizer: &mut ModuleOptimizer,
        model: M,
        mut grads: GradientsParams,
        update: impl FnOnce(M, &mut ModuleOptimizer, GradientsParams) -> M,
    ) -> M {
        let scale = self
            .clip_norm
            .map_or(Scale::Known(1.0), |limit| Scale::to_norm(limit, &model, &mut grads));
        let idle = self.average.map(|_| mirror(&model, &grads));
        let mut model = Request::Train { scale }.during(|| update(model, optimizer, grads));
        if let Some(idle) = idle {
            if !idle.is_empty() {
                model = Request::Idle.during(|| optimizer.step(0.0, model, idle));
            }
            Request::Track.during(|| visit_all(optimizer, statistics::read(&model)));
        }
        model
    }
}

/// Takes a step that reaches every parameter.
pub(super) fn visit_all<M: Module>(optimizer: &mut ModuleOptimizer, model: M) -> M {
    let grads = mirror(&model, &GradientsParams::new());
    optimizer.step(0.0, model, grads)
}

/// Each parameter that `grads` lacks as its own gradient, because Burn passes over those without one.
fn mirror(model: &impl Module, grads: &GradientsParams) -> GradientsParams {
    struct Mirror<'a> {
        given: &'a GradientsParams,
        mirrored: GradientsParams,
        at_statistic: bool,
    }
    impl ModuleVisitor for Mirror<'_> {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.at_statistic = statistics::is_one(name, container);
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if !self.at_statistic
                && self.given.get::<D>(param.id).is_none()
                && param.dtype().is_float()
                && param.is_autodiff()
            {
                self.mirrored.register(param.id, param.val().without_autodiff());
            }
        }
    }
    let mut mirror = Mirror { given: grads, mirrored: GradientsParams::new(), at_statistic: false };
    with_stand_ins(|| model.visit(&mut mirror));
    mirror.mirrored
}
