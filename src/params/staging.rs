//! Moves many buffers between the host and GPUs in a few flat transfers, because each has a fixed
//! cost far above that of a small tensor.

use burn::tensor::{DType, Device, Tensor, TensorData};
use parking_lot::Mutex;

use super::Buffer;
use crate::backend::is_gpu;

/// The elements of a transfer, unless one buffer has more. It bounds the memory that staging takes.
const TRANSFER: usize = 1 << 24;

/// A GPU and the type that a buffer has there, or else the host.
pub(crate) type Place = Option<(Device, DType)>;

/// Buffers that travel together.
struct Transfer {
    route: (Place, Place, DType),
    members: Vec<usize>,
    len: usize,
}

/// Takes each buffer to its place.
pub(crate) fn moved(
    mut buffers: Vec<Buffer>,
    places: impl IntoIterator<Item = Place>,
) -> Vec<Buffer> {
    let mut transfers = Vec::<Transfer>::new();
    for (index, (buffer, place)) in buffers.iter_mut().zip(places).enumerate() {
        let (route, len) = ((buffer.gpu(), place, buffer.dtype()), buffer.shape().num_elements());
        let has_room = |open: &&mut Transfer| open.route == route && open.len + len <= TRANSFER;
        match transfers.iter_mut().find(has_room) {
            _ if route.0 == route.1 => {}
            _ if len == 0 => {
                *buffer = Buffer::Host(TensorData::full_dtype(buffer.shape().clone(), 0, route.2))
            }
            Some(open) => {
                open.members.push(index);
                open.len += len;
            }
            None => transfers.push(Transfer { route, members: vec![index], len }),
        }
    }
    for Transfer { route: (_, place, dtype), members, .. } in transfers {
        let joined =
            Buffer::joined(&members.iter().map(|&index| &buffers[index]).collect::<Vec<_>>());
        let arrived = match (place, joined) {
            (Some((gpu, stored)), joined) => Buffer::Gpu {
                shape: joined.shape().clone(),
                values: joined.into_flat(&gpu, stored),
                dtype,
            },
            (None, Buffer::Gpu { values, .. }) => {
                Buffer::Host(values.into_data().convert_dtype(dtype))
            }
            (None, on_host) => on_host,
        };
        let mut start = 0;
        for index in members {
            let shape = buffers[index].shape().clone();
            buffers[index] = arrived.part(start, shape);
            start += buffers[index].shape().num_elements();
        }
    }
    buffers
}

pub(crate) fn download(buffers: Vec<Buffer>) -> Vec<TensorData> {
    moved(buffers, std::iter::repeat(None)).into_iter().map(Buffer::into_data).collect()
}

/// Lets `change` work on the buffers on the host, and puts them back where they were.
pub(crate) fn staged<E>(
    buffers: Vec<Buffer>,
    change: impl FnOnce(Vec<TensorData>) -> Result<Vec<TensorData>, E>,
) -> Result<Vec<Buffer>, E> {
    let places: Vec<_> = buffers.iter().map(Buffer::gpu).collect();
    Ok(moved(change(download(buffers))?.into_iter().map(Buffer::Host).collect(), places))
}

/// Burn's `to_device`, made safe between two GPUs. CubeCL sends through NCCL with no tag, so two
/// transfers at once may swap or deadlock, and it orders neither end with the work on its memory.
pub(crate) fn carried<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let origin = tensor.device();
    if origin == *device || !is_gpu(&origin) || !is_gpu(device) {
        return tensor.to_device(device);
    }
    let wait = || [&origin, device].map(|gpu| gpu.sync().expect("a GPU finishes its work"));
    let _turn = ONE_AT_A_TIME.lock();
    wait();
    // The source stays alive until it has been sent.
    let arrived = tensor.clone().to_device(device);
    wait();
    arrived
}
