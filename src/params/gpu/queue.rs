//! Runs kernels of our own on GPU tensors, in their turn among the operations that Burn's fusion
//! has queued.

use burn::{
    backend::{
        Cube, ExecutionError, TensorMetadata,
        fusion::{
            FusionRuntime,
            custom::{CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr},
        },
    },
    tensor::{DType, Shape, Tensor},
};
use burn_cubecl::{CubeBackend, fusion::FusionCubeRuntime, tensor::CubeTensor};
use parking_lot::Mutex;

/// A tensor of any rank, whose values may be yet to come.
pub(crate) type Handle = burn::backend::tensor::FloatTensor<Cube>;

pub(crate) fn into_handle<const D: usize>(tensor: Tensor<D>) -> Handle {
    tensor.try_into_primitive::<Cube>().expect("the caller checked the device")
}

pub(crate) fn from_handle<const D: usize>(handle: Handle) -> Tensor<D> {
    Tensor::from_primitive::<Cube>(handle)
}

/// Queues `launch`, which makes tensors of the given shapes and types from `inputs`. It does not wait.
pub(crate) fn queue(
    name: &'static str,
    inputs: Vec<Handle>,
    outputs: Vec<(Shape, DType)>,
    launch: impl FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + 'static,
) -> Vec<Handle> {
    let client = inputs[0].client.clone();
    // Until the operation is queued, lest another thread drop the last clone of an input.
    let _shared: Vec<_> = inputs.iter().filter(|input| !input.can_mut()).cloned().collect();
    let inputs: Vec<_> = inputs.into_iter().map(Handle::into_ir).collect();
    let empty = |(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype);
    let outputs: Vec<_> = outputs.into_iter().map(empty).collect();
    let description = OperationIr::Custom(CustomOpIr::new(name, &inputs, &outputs));
    let queued = Queued { inputs, outputs, launch: Mutex::new(Some(Box::new(launch))) };
    client.register(StreamId::current(), description, queued)
}

type Launch = Box<dyn FnOnce(Vec<CubeTensor>) -> Vec<CubeTensor> + Send>;

struct Queued {
    inputs: Vec<TensorIr>,
    outputs: Vec<TensorIr>,
    launch: Mutex<Option<Launch>>,
}

impl std::fmt::Debug for Queued {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a kernel of burn-convoy")
    }
}

impl Operation<FusionCubeRuntime> for Queued {
    fn execute(
        &self,
        handles: &mut HandleContainer<<FusionCubeRuntime as FusionRuntime>::FusionHandle>,
    ) -> Result<(), ExecutionError> {
        let launch = self.launch.lock().take().expect("an operation runs once");
        let inputs = self.inputs.iter().map(|input| handles.get_float_tensor::<CubeBackend>(input));
        for (made, output) in launch(inputs.collect()).into_iter().zip(&self.outputs) {
            handles.register_float_tensor::<CubeBackend>(&output.id, made);
        }
        Ok(())
    }
}
