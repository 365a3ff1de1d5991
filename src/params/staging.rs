//! Moves many buffers between GPUs and the host in a few flat transfers, because each has a fixed
//! cost far above that of a small tensor.

use burn::tensor::{DType, Device, Tensor, TensorData};

use super::Buffer;

/// The elements of a transfer, unless one buffer has more. It bounds the memory that staging takes.
const TRANSFER: usize = 1 << 24;

/// Buffers of one GPU and type that travel together.
struct Transfer {
    gpu: (Device, DType),
    members: Vec<usize>,
    len: usize,
}

fn plan(buffers: &[Buffer]) -> Vec<Transfer> {
    let mut transfers = Vec::<Transfer>::new();
    for (index, buffer) in buffers.iter().enumerate() {
        let len = buffer.shape().num_elements();
        let Some(gpu) = buffer.gpu().filter(|_| len > 0) else { continue };
        let has_room = |open: &&mut Transfer| open.gpu == gpu && open.len + len <= TRANSFER;
        match transfers.iter_mut().find(has_room) {
            Some(open) => {
                open.members.push(index);
                open.len += len;
            }
            None => transfers.push(Transfer { gpu, members: vec![index], len }),
        }
    }
    transfers
}

pub(crate) fn download(mut buffers: Vec<Buffer>) -> Vec<TensorData> {
    for Transfer { gpu: (device, stored), members, .. } in plan(&buffers) {
        let parts = members.iter().map(|&index| buffers[index].clone().into_flat(&device, stored));
        let joined = Tensor::cat(parts.collect(), 0).into_data();
        let mut rest = joined.as_bytes();
        for index in members {
            let (shape, dtype) = (buffers[index].shape().clone(), buffers[index].dtype());
            let bytes;
            (bytes, rest) = rest.split_at(shape.num_elements() * stored.size());
            let data = TensorData::from_bytes_vec(bytes.to_vec(), shape, stored);
            buffers[index] = Buffer::Host(data.convert_dtype(dtype));
        }
    }
    let into_data = |buffer| match buffer {
        Buffer::Host(data) => data,
        Buffer::Gpu { shape, dtype, .. } => TensorData::full_dtype(shape, 0, dtype),
    };
    buffers.into_iter().map(into_data).collect()
}

/// Lets `change` work on the buffers on the host, and puts them back where they were.
pub(crate) fn staged<E>(
    buffers: Vec<Buffer>,
    change: impl FnOnce(Vec<TensorData>) -> Result<Vec<TensorData>, E>,
) -> Result<Vec<Buffer>, E> {
    let transfers = plan(&buffers);
    let mut buffers: Vec<_> = change(download(buffers))?.into_iter().map(Buffer::Host).collect();
    for Transfer { gpu: (device, stored), members, len } in transfers {
        let mut bytes = Vec::with_capacity(len * stored.size());
        for &index in &members {
            match buffers[index].on_host() {
                data if data.dtype() == stored => bytes.extend_from_slice(data.as_bytes()),
                data => bytes.extend_from_slice(data.clone().convert_dtype(stored).as_bytes()),
            }
        }
        let joined = TensorData::from_bytes_vec(bytes, [len], stored);
        let (joined, mut start) = (Tensor::<1>::from_data(joined, (&device, stored)), 0);
        for index in members {
            let (shape, dtype) = (buffers[index].shape().clone(), buffers[index].dtype());
            let values = joined.clone().narrow(0, start, shape.num_elements());
            start += shape.num_elements();
            buffers[index] = Buffer::Gpu { values, shape, dtype };
        }
    }
    Ok(buffers)
}
