use burn::{
    optim::{LearningRate, Optimizer, RecordState, StateSink, StateSource},
    tensor::{Device, Tensor},
};

use super::{
    UpdaterConfig,
    average::Tally,
    dense::Dense,
    request::Request,
    sparse::{self, Version},
    step::Step,
};

/// An [`UpdaterConfig`] as a Burn [`Optimizer`], made by [`UpdaterConfig::build`].
///
/// On Flex it reads and writes each element once. On other backends it runs the same formula as
/// tensor operations.
#[derive(Clone, Debug)]
pub struct FusedOptimizer {
    pub(super) config: UpdaterConfig,
}

/// What a [`FusedOptimizer`] keeps for one parameter.
#[derive(Clone)]
pub struct FusedState(Kept);

#[derive(Clone)]
enum Kept {
    Dense(Dense),
    Sparse(Version),
}

impl Optimizer for FusedOptimizer {
    type State<const D: usize> = FusedState;

    fn step<const D: usize>(
        &self,
        lr: LearningRate,
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: Option<FusedState>,
    ) -> (Tensor<D>, Option<FusedState>) {
        let (config, request) = (&self.config, Request::current());
        let (dense, version) = match state {
            Some(FusedState(Kept::Dense(dense))) => (Some(dense), None),
            Some(FusedState(Kept::Sparse(version))) => (None, Some(version)),
            None => (None, None),
        };
        if let Some(table) = sparse::offered() {
            let version = table.serve(config, request, lr, grad.into_data(), version);
            return (weight, Some(FusedState(Kept::Sparse(version))));
        }

        let step_from = |mut tally: Tally| {
            let shares = tally.advance(config.average);
            (Step::new(config, tally.steps, lr, shares), tally)
        };
        let mut dense = dense.unwrap_or_default();
        let (mut step, mut tally) = step_from(dense.tally);
        // State of another rule or shape starts afresh, as in Burn's optimizers.
        if !dense.suits(&weight, step.slots()) {
            if let Request::ReadAverage | Request::ResetMomentum = request {
                return (weight, None);
            }
            dense = Dense::zeros(&weight, step.slots());
            (step, tally) = step_from(dense.tally);
        }
        match request {
            Request::Train { scale } => step.scale = scale,
            Request::Track => step.trains = false,
            Request::ResetMomentum => {
                dense
                    .buffers
                    .first_mut()
                    .filter(|_| config.rule.has_momentum())
                    .into_iter()
                    .for_each(|momentum| *momentum = momentum.zeros_like());
                return (weight, Some(FusedState(Kept::Dense(dense))));
            }
            Request::ReadAverage => return (dense.average(step.kernel.slots(), weight), None),
        }
        dense.tally = tally;
        (dense.update(&step, weight, grad), Some(FusedState(Kept::Dense(dense))))
    }

    fn to_device<const D: usize>(mut state: FusedState, device: &Device) -> FusedState {
        // Burn calls this before every step, and asking a tensor for its device is not free.
        if let Kept::Dense(Dense { buffers, residual, .. }) = &mut state.0
            && buffers
                .first()
                .or(residual.as_ref())
                .is_some_and(|buffer| buffer.device() != *device)
        {
            buffers
                .iter_mut()
                .chain(residual)
                .for_each(|buffer| *buffer = buffer.clone().to_device(device));
        }
        state
    }
}

// By hand, because Burn's derive needs its internal crates in scope.
impl RecordState for FusedState {
    fn state_flatten(&self, prefix: &str, out: &mut StateSink) {
        let tally = match &self.0 {
            Kept::Sparse(version) => version.save(prefix, out),
            Kept::Dense(Dense { tally, buffers, residual }) => {
                for (index, buffer) in buffers.iter().enumerate() {
                    out.push_tensor(prefix, &format!("buffers.{index}"), buffer.to_data());
                }
                residual
                    .iter()
                    .for_each(|residual| out.push_tensor(prefix, "residual", residual.to_data()));
                *tally
            }
        };
        out.push_scalar(prefix, "steps", tally.steps.into());
        for (index, &held) in tally.held.iter().enumerate() {
            out.push_scalar(prefix, &format!("averaged.{index}"), held.into());
        }
    }

    fn state_unflatten(prefix: &str, src: &mut StateSource, device: &Device) -> Option<Self> {
        let mut count = |name: &str| src.take_scalar(prefix, name)?.try_into().ok();
        let held = [count("averaged.0")?, count("averaged.1")?, count("averaged.2")?];
        let tally = Tally { steps: count("steps")?, held };
        if let Some(version) = Version::load(prefix, src, tally) {
            return Some(Self(Kept::Sparse(version)));
        }
        let mut tensor = |name: &str| {
            let data = src.take_tensor(prefix, name).filter(|data| data.rank() == 1)?;
            let dtype = data.dtype();
            Some(Tensor::from_data(data, (device, dtype)))
        };
        let buffers = (0..).map_while(|index| tensor(&format!("buffers.{index}"))).collect();
        Some(Self(Kept::Dense(Dense { tally, buffers, residual: tensor("residual") })))
    }
}
