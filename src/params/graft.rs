//! A step of the backward pass that runs code of ours.

#![allow(deprecated, reason = "Burn 0.22 still ships NdArray")]

use std::{fmt, sync::Arc};

#[cfg(feature = "gpu")]
use burn::backend::Cube;
#[cfg(feature = "flex")]
use burn::backend::Flex;
#[cfg(feature = "ndarray")]
use burn::backend::NdArray;
use burn::{
    backend::{
        Autodiff, Backend, BackendTensor, Dispatch, DispatchKindConversion, DispatchTensor,
        autodiff::{
            checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
            grads::Gradients,
            ops::{Backward, Ops, OpsKind},
        },
        backend_extension,
        tensor::FloatTensor,
    },
    tensor::Tensor,
};

/// Makes `value` depend on `parent`, in autodiff's eyes. `backward` turns the gradient of the one
/// into that of the other, on the thread that runs the backward pass.
pub(crate) fn graft<const P: usize, const D: usize>(
    parent: Tensor<P>,
    value: Tensor<D>,
    backward: impl Fn(Tensor<D>) -> Tensor<P> + Send + Sync + 'static,
) -> Tensor<D> {
    let backward = move |grad| backward(Tensor::from_dispatch(grad)).into_dispatch();
    Tensor::from_dispatch(Dispatch::graft(
        parent.into_dispatch(),
        value.into_dispatch(),
        Derivative(Arc::new(backward)),
    ))
}

#[derive(Clone)]
struct Derivative(Arc<dyn Fn(DispatchTensor) -> DispatchTensor + Send + Sync>);

impl fmt::Debug for Derivative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a derivative")
    }
}

#[backend_extension(
    Autodiff,
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(feature = "gpu")
)]
trait Graft: Backend {
    fn graft(
        _parent: FloatTensor<Self>,
        value: FloatTensor<Self>,
        _derivative: Derivative,
    ) -> FloatTensor<Self> {
        value
    }
}

#[cfg(feature = "flex")]
impl Graft for Flex {}
#[cfg(feature = "ndarray")]
impl Graft for NdArray {}
#[cfg(feature = "gpu")]
impl Graft for Cube {}

impl<B: Backend, C: CheckpointStrategy> Graft for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn graft(
        parent: FloatTensor<Self>,
        value: FloatTensor<Self>,
        derivative: Derivative,
    ) -> FloatTensor<Self> {
        match Grafted.prepare::<C>([parent.node()]).compute_bound().stateful() {
            OpsKind::Tracked(op) => op.finish(derivative, value.into_primitive()),
            OpsKind::UnTracked(op) => op.finish(value.into_primitive()),
        }
    }
}

#[derive(Debug)]
struct Grafted;

impl<B: Backend> Backward<B, 1> for Grafted
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = Derivative;

    fn backward(
        self,
        ops: Ops<Derivative, 1>,
        grads: &mut Gradients,
        _checkpointer: &mut Checkpointer,
    ) {
        let grad = grads.consume::<B>(&ops.node);
        let [Some(parent)] = ops.parents else { return };
        let grad = ops.state.0(DispatchTensor::from_backend(BackendTensor::Float(grad)));
        let grad = DispatchTensor::try_into_backend(grad).expect("it stays on its backend");
        grads.register::<B>(parent.id, grad.float());
    }
}
