use burn::{
    optim::{LearningRate, Optimizer, RecordState, StateSink, StateSource},
    tensor::{DType, Device, Tensor},
};

use super::{
    Rule,
    formula::{AdamW, Descent, Formula, Momentum},
};

/// A [`Rule`] as a Burn [`Optimizer`], made by [`UpdaterConfig::build`](super::UpdaterConfig::build).
///
/// On Flex it reads and writes each element once. On other backends it runs the same formula as
/// tensor operations.
#[derive(Clone, Debug)]
pub struct FusedOptimizer {
    pub(super) rule: Rule,
}

/// What a [`FusedOptimizer`] keeps for one parameter.
#[derive(Clone)]
pub struct FusedState<const D: usize> {
    steps: usize,
    /// The velocity of SGD with momentum, or the two moments of AdamW.
    buffers: Vec<Tensor<D>>,
}

// By hand, because Burn's derive needs its internal crates in scope.
impl<const D: usize> RecordState for FusedState<D> {
    fn state_flatten(&self, prefix: &str, out: &mut StateSink) {
        out.push_scalar(prefix, "steps", self.steps.into());
        for (index, buffer) in self.buffers.iter().enumerate() {
            out.push_tensor(prefix, &format!("buffers.{index}"), buffer.to_data());
        }
    }

    fn state_unflatten(prefix: &str, src: &mut StateSource, device: &Device) -> Option<Self> {
        let steps = src.take_scalar(prefix, "steps")?.try_into().ok()?;
        let buffers = (0..).map_while(|index| {
            let data = src.take_tensor(prefix, &format!("buffers.{index}"))?;
            let dtype = data.dtype();
            Some(Tensor::from_data(data, (device, dtype)))
        });
        Some(Self { steps, buffers: buffers.collect() })
    }
}

impl Optimizer for FusedOptimizer {
    type State<const D: usize> = FusedState<D>;

    fn step<const D: usize>(
        &self,
        lr: LearningRate,
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: Option<FusedState<D>>,
    ) -> (Tensor<D>, Option<FusedState<D>>) {
        let (weight, state) = match &self.rule {
            Rule::Sgd(rule) => {
                let descent = Descent::new(rule, lr);
                match &rule.momentum {
                    None => advance(|_| descent, weight, grad, state),
                    Some(config) => {
                        advance(|step| Momentum::new(descent, config, step), weight, grad, state)
                    }
                }
            }
            Rule::AdamW(rule) => advance(|step| AdamW::new(rule, lr, step), weight, grad, state),
        };
        (weight, Some(state))
    }

    fn to_device<const D: usize>(mut state: FusedState<D>, device: &Device) -> FusedState<D> {
        // Burn calls this before every step, and asking a tensor for its device is not free.
        if state.buffers.first().is_some_and(|buffer| buffer.device() != *device) {
            state.buffers =
                state.buffers.into_iter().map(|buffer| buffer.to_device(device)).collect();
        }
        state
    }
}

fn advance<F: Formula<N>, const N: usize, const D: usize>(
    formula_at_step: impl FnOnce(usize) -> F,
    weight: Tensor<D>,
    grad: Tensor<D>,
    state: Option<FusedState<D>>,
) -> (Tensor<D>, FusedState<D>) {
    let (shape, stored) = (weight.dims(), weight.dtype());
    assert_eq!(grad.dims(), shape, "a gradient has the shape of its parameter");
    // Squared gradients underflow in 16 bits.
    let precision = if stored == DType::F64 { DType::F64 } else { DType::F32 };

    // State recorded by another rule or for another shape starts afresh, as in Burn's optimizers.
    let usable = state
        .and_then(|state| Some((state.steps, <[Tensor<D>; N]>::try_from(state.buffers).ok()?)));
    let (steps, buffers) = usable
        .filter(|(_, buffers)| buffers.iter().all(|buffer| buffer.dims() == shape))
        .unwrap_or_else(|| {
            (0, std::array::from_fn(|_| Tensor::zeros(shape, (&weight.device(), precision))))
        });

    let (weight, buffers) = apply(
        formula_at_step(steps + 1),
        cast(weight, precision),
        cast(grad, precision),
        buffers.map(|buffer| cast(buffer, precision)),
    );
    (cast(weight, stored), FusedState { steps: steps + 1, buffers: buffers.into() })
}

fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype { tensor } else { tensor.cast(dtype) }
}

/// Takes the tuned path where the backend has one. All tensors are `f32`, or all are `f64`.
fn apply<F: Formula<N>, const N: usize, const D: usize>(
    formula: F,
    weight: Tensor<D>,
    grad: Tensor<D>,
    state: [Tensor<D>; N],
) -> (Tensor<D>, [Tensor<D>; N]) {
    #[cfg(feature = "flex")]
    {
        use super::kernel::update;
        use crate::params::flex::{from_storage, holds, into_storage};

        if holds(&weight.device()) {
            let update = if weight.dtype() == DType::F64 {
                update::<f64, F, N>
            } else {
                update::<f32, F, N>
            };
            let (weight, state) =
                update(formula, into_storage(weight), into_storage(grad), state.map(into_storage));
            return (from_storage(weight), state.map(from_storage));
        }
    }
    formula.apply(weight, grad, state)
}
