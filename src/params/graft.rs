//! A step of the backward pass that runs on the host.

#![allow(deprecated, reason = "Burn 0.22 still ships NdArray")]

use std::{fmt, sync::Arc};

#[cfg(any(feature = "cuda", feature = "wgpu"))]
use burn::backend::Cube;
#[cfg(feature = "flex")]
use burn::backend::Flex;
#[cfg(feature = "ndarray")]
use burn::backend::NdArray;
use burn::{
    backend::{
        Autodiff, Backend, Dispatch, TensorMetadata,
        autodiff::{
            checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
            grads::Gradients,
            ops::{Backward, Ops, OpsKind},
        },
        backend_extension, read_sync,
        tensor::FloatTensor,
    },
    tensor::{Tensor, TensorData},
};

/// Makes `value` depend on `parent`, in autodiff's eyes. `backward` turns the gradient of the one
/// into that of the other, on the thread that runs the backward pass.
pub(crate) fn graft<const P: usize, const D: usize>(
    parent: Tensor<P>,
    value: Tensor<D>,
    backward: impl Fn(TensorData) -> TensorData + Send + Sync + 'static,
) -> Tensor<D> {
    Tensor::from_dispatch(Dispatch::graft(
        parent.into_dispatch(),
        value.into_dispatch(),
        Derivative(Arc::new(backward)),
    ))
}

#[derive(Clone)]
struct Derivative(Arc<dyn Fn(TensorData) -> TensorData + Send + Sync>);

impl fmt::Debug for Derivative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a derivative on the host")
    }
}

#[backend_extension(
    Autodiff,
    Flex: cfg(feature = "flex"),
    NdArray: cfg(feature = "ndarray"),
    Cube: cfg(any(feature = "cuda", feature = "wgpu"))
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
#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl Graft for Cube {}

impl<B: Backend, C: CheckpointStrategy> Graft for Autodiff<B, C> {
    fn graft(
        parent: FloatTensor<Self>,
        value: FloatTensor<Self>,
        derivative: Derivative,
    ) -> FloatTensor<Self> {
        match OnHost.prepare::<C>([parent.node()]).compute_bound().stateful() {
            OpsKind::Tracked(op) => op.finish(derivative, value.into_primitive()),
            OpsKind::UnTracked(op) => op.finish(value.into_primitive()),
        }
    }
}

#[derive(Debug)]
struct OnHost;

impl<B: Backend> Backward<B, 1> for OnHost {
    type State = Derivative;

    fn backward(
        self,
        ops: Ops<Derivative, 1>,
        grads: &mut Gradients,
        _checkpointer: &mut Checkpointer,
    ) {
        let grad = grads.consume::<B>(&ops.node);
        let ([Some(parent)], device) = (ops.parents, grad.device()) else { return };
        let grad = read_sync(B::float_into_data(grad)).expect("the device gives a gradient back");
        grads.register::<B>(parent.id, B::float_from_data(ops.state.0(grad), &device));
    }
}
