//! The sum of the squares of many tensors, several to a launch.

use burn::tensor::{DType, Device, Tensor};
use cubecl::{prelude::*, std::tensor::layout::linear::LinearView};

use super::{
    launch::{CubeTensor, addresses, element, empty, grid, vector_size},
    queue::{Handle, from_handle, into_handle, queue},
};
use crate::params::{carried, cast, precision};

/// Each is a binding, and WebGPU promises no more than eight with those for the sums.
const TENSORS_PER_LAUNCH: usize = 6;
/// Enough reads in flight to keep the memory of the largest GPUs busy.
const MAX_UNITS: usize = 1 << 18;
/// Burn sums along a dimension on one unit, so the units' sums are added so many at a time.
const FAN_IN: usize = 64;

/// The tensors so far, by device and type.
#[derive(Default)]
pub(crate) struct Squares(Vec<((Device, DType), Vec<Handle>)>);

impl Squares {
    pub fn add<const D: usize>(&mut self, tensor: Tensor<D>) {
        let kind = (tensor.device(), tensor.dtype());
        match self.0.iter_mut().find(|(other, _)| *other == kind) {
            _ if tensor.shape().num_elements() == 0 => {}
            Some((_, tensors)) => tensors.push(into_handle(tensor)),
            None => self.0.push((kind, vec![into_handle(tensor)])),
        }
    }

    /// Of each value times `factor`, on the first of the devices.
    pub fn sum(self, factor: f64) -> Option<Tensor<1>> {
        let sums =
            self.0.into_iter().map(|((_, dtype), tensors)| sum_of_squares(tensors, dtype, factor));
        sums.reduce(|total, sum| cast(carried(sum, &total.device()), total.dtype()) + total)
    }
}

fn sum_of_squares(tensors: Vec<Handle>, stored: DType, factor: f64) -> Tensor<1> {
    let longest = tensors.iter().map(|tensor| tensor.shape.num_elements()).max().unwrap_or(0);
    let (units, dtype) =
        (longest.div_ceil(16).next_power_of_two().min(MAX_UNITS), precision(stored));
    let mut sums =
        queue("sum_of_squares", tensors, vec![([units].into(), dtype)], move |mut tensors| {
            let sums = empty(&tensors[0], [units].into(), dtype);
            tensors.sort_by_key(vector_size);
            let alike = tensors.chunk_by(|tensor, next| vector_size(tensor) == vector_size(next));
            for (index, group) in
                alike.flat_map(|alike| alike.chunks(TENSORS_PER_LAUNCH)).enumerate()
            {
                let (count, dim) = grid(&sums.client, units);
                squares_kernel::launch(
                    &sums.client,
                    count,
                    dim,
                    addresses(group),
                    vector_size(&group[0]),
                    group.iter().cloned().map(CubeTensor::into_linear_view).collect(),
                    sums.clone().into_buffer_arg(),
                    InputScalar::new(factor, element(&sums)),
                    units,
                    index > 0,
                    [element(&sums), element(&group[0])],
                );
            }
            vec![sums]
        });
    // `sum` adds in the order of arrival, which would part replicas that take their steps together.
    let mut sums = from_handle::<1>(sums.remove(0));
    while let len @ 2.. = sums.dims()[0] {
        sums = sums.reshape([len.min(FAN_IN), len.div_ceil(FAN_IN)]).sum_dim(0).flatten(0, 1);
    }
    sums
}

/// Each unit keeps a sum of its own, so the order of addition is fixed.
#[cube(launch, address_type = "dynamic")]
fn squares_kernel<F: Float, G: Float, N: Size>(
    tensors: &Sequence<LinearView<'static, Vector<G, N>>>,
    sums: &mut [F],
    factor: InputScalar,
    units: usize,
    #[comptime] adds: bool,
    #[define(F, G)] _types: [ElemType; 2],
) {
    if ABSOLUTE_POS >= units {
        terminate!();
    }
    let mut sum = Vector::<F, N>::new(F::from_int(0));
    #[unroll]
    for index in 0..tensors.len() {
        for at in range_stepped(ABSOLUTE_POS, tensors[index].shape(), units) {
            let value =
                Vector::<F, N>::cast_from(tensors[index].read(at)) * Vector::new(factor.get::<F>());
            sum += value * value;
        }
    }
    if adds {
        sums[ABSOLUTE_POS] += sum.vector_sum();
    } else {
        sums[ABSOLUTE_POS] = sum.vector_sum();
    }
}
