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
use crate::params::{Buffer, detached, download, exact_tensor, host_or};

/// An [`UpdaterConfig`] as a Burn [`Optimizer`], made by [`UpdaterConfig::build`].
///
/// On Flex, CUDA and wgpu it reads and writes each element once. On other backends it runs the same
/// formula as tensor operations.
#[derive(Clone, Debug)]
pub struct FusedOptimizer {
    pub(super) config: UpdaterConfig,
    /// The buffers of state that the rule has.
    pub(super) slots: usize,
}

/// What a [`FusedOptimizer`] keeps for one parameter.
#[derive(Clone)]
pub struct FusedState(Kept);

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "nearly all parameters are dense")]
pub(super) enum Kept {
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
        let mut kept = state.map_or_else(|| Kept::Dense(Dense::default()), |state| state.0);
        match (&mut kept, &request) {
            (_, Request::Train { .. } | Request::Track) => {}
            (Kept::Sparse(version), Request::Densify) => {
                let state = version.to_dense(self, &weight.device());
                return (weight, Some(FusedState(Kept::Dense(state))));
            }
            (_, Request::Densify) => return (weight, Some(FusedState(kept))),
            (Kept::Dense(state), request) if state.is_untouched() => {
                if let Request::Idle = request {
                    state.tally.advance(config.average, false);
                }
                return (weight, Some(FusedState(kept)));
            }
            _ => {}
        }
        if let Some(table) = sparse::offered() {
            let version = table.serve(self, request, lr, &weight.device(), grad.into_data(), kept);
            return (weight, Some(FusedState(Kept::Sparse(version))));
        }

        let mut state = match kept {
            Kept::Dense(state) => state,
            Kept::Sparse(version) => version.to_dense(self, &weight.device()),
        };
        state.fit(&weight, self.slots, config.average);
        let mut next_step = |trains| {
            let shares = state.tally.advance(config.average, trains);
            Step { trains, ..Step::new(config, state.tally.steps.max(1), lr, shares) }
        };
        let weight = match request {
            Request::Train { scale } => {
                let step = next_step(true).scaled(scale);
                state.update(&step, weight, grad)
            }
            Request::Idle | Request::Track => {
                let step = next_step(false);
                drop(state.update(&step, weight.clone(), grad));
                weight
            }
            Request::ReadAverage => state.average(self.slots, weight),
            Request::Attach | Request::Densify => weight,
            Request::ResetMomentum => {
                if config.rule.has_momentum() {
                    state.buffers[0] = state.buffers[0].zeros_like();
                }
                weight
            }
        };
        (weight, Some(FusedState(Kept::Dense(state))))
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

const COUNTS: [&str; 6] = ["steps", "ticks", "averages", "recent", "merged", "previous"];

// By hand, because Burn's derive needs its internal crates in scope.
impl RecordState for FusedState {
    fn state_flatten(&self, prefix: &str, out: &mut StateSink) {
        let tally = match &self.0 {
            Kept::Sparse(version) => version.save(prefix, out),
            Kept::Dense(Dense { tally, buffers, residual }) => {
                let names = (0..buffers.len()).map(|index| format!("buffers.{index}"));
                // `to_data` would read a GPU's buffer only later, when steps have changed it.
                let values =
                    download(buffers.iter().chain(residual).map(Buffer::borrowing).collect());
                for (name, values) in names.chain(["residual".into()]).zip(values) {
                    out.push_tensor(prefix, &name, values);
                }
                *tally
            }
        };
        let Tally { steps, ticks, averages, held: [recent, merged, previous] } = tally;
        for (name, count) in
            COUNTS.into_iter().zip([steps, ticks, averages, recent, merged, previous])
        {
            out.push_scalar(prefix, name, count.into());
        }
    }

    fn state_unflatten(prefix: &str, src: &mut StateSource, device: &Device) -> Option<Self> {
        let [steps, ticks, averages, recent, merged, previous] =
            COUNTS.map(|name| src.take_scalar(prefix, name)?.try_into().ok());
        let tally = Tally {
            steps: steps?,
            ticks: ticks?,
            averages: averages?,
            held: [recent?, merged?, previous?],
        };
        if let Some(version) = Version::load(prefix, src, tally) {
            return Some(Self(Kept::Sparse(version)));
        }
        let mut tensor = |name: &str| {
            let data = src.take_tensor(prefix, name).filter(|data| data.rank() == 1)?;
            // Burn offers its default device, which may be a GPU that this worker does not use.
            Some(exact_tensor(detached(&data), &host_or(device)))
        };
        let buffers = (0..).map_while(|index| tensor(&format!("buffers.{index}"))).collect();
        Some(Self(Kept::Dense(Dense { tally, buffers, residual: tensor("residual") })))
    }
}
