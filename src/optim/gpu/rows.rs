//! The kernels of a sparse table. Its buffers are flat tensors of whole rows, and a unit takes one
//! vector of one row.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::{Recording, interpreter::evaluate, program::Program};
use crate::params::gpu::{
    from_handle, into_handle,
    launch::{CubeTensor, addresses, element, empty, grid, owned, upload_indices, upload_numbers},
    queue,
};

/// Steps that take the buffers of a row to new ones, in a form that kernels can read.
#[derive(Default)]
pub(in crate::optim) struct Script {
    programs: Vec<Program>,
    /// For each step, its program and where its numbers start.
    steps: Vec<u32>,
    numbers: Vec<f64>,
}

impl Script {
    /// Gives the index of the step.
    pub fn push(&mut self, Recording { program, numbers }: &Recording) -> usize {
        let known = self.programs.iter().position(|known| known == program);
        let index = known.unwrap_or_else(|| {
            self.programs.push(program.clone());
            self.programs.len() - 1
        });
        self.steps.extend([index, self.numbers.len()].map(narrow));
        self.numbers.extend(numbers);
        self.steps.len() / 2 - 1
    }

    /// As [`push`](Self::push), for the last step's program with other numbers.
    pub fn repeat(&mut self, numbers: impl Iterator<Item = f64>) -> usize {
        self.steps.extend([self.steps[self.steps.len() - 2], narrow(self.numbers.len())]);
        self.numbers.extend(numbers);
        self.steps.len() / 2 - 1
    }

    /// Puts the programs in an order that does not depend on which came first, so that a kernel is
    /// compiled once for each set of them.
    fn sort(&mut self) {
        let came = self.programs.clone();
        self.programs.sort();
        let places: Vec<_> =
            came.iter().filter_map(|program| self.programs.binary_search(program).ok()).collect();
        self.steps
            .iter_mut()
            .step_by(2)
            .for_each(|program| *program = narrow(places[*program as usize]));
    }
}

/// A row to copy out, and two runs of a [`Script`]'s steps that it goes through.
pub(in crate::optim) struct Errand {
    pub row: usize,
    pub runs: [std::ops::Range<usize>; 2],
}

impl Errand {
    pub fn copy(row: usize) -> Self {
        Self { row, runs: [0..0, 0..0] }
    }
}

fn narrow(index: usize) -> u32 {
    index.try_into().expect("a table on a GPU has fewer than 2^32 rows")
}

fn indices(indices: &[usize]) -> Vec<u32> {
    indices.iter().copied().map(narrow).collect()
}

/// Queues a launch over `rows` rows. It gets the tensors, the grid and the size of a vector, and
/// gives `outputs` tensors of `len` elements.
fn over_rows(
    name: &'static str,
    inputs: Vec<Tensor<1>>,
    [rows, width]: [usize; 2],
    [outputs, len]: [usize; 2],
    launch: impl FnOnce(Vec<CubeTensor>, (CubeCount, CubeDim), usize) -> Vec<CubeTensor>
    + Send
    + 'static,
) -> Vec<Tensor<1>> {
    if rows == 0 {
        let empty = Tensor::empty([0], (&inputs[0].device(), inputs[0].dtype()));
        return vec![empty; outputs];
    }
    let outputs = vec![([len].into(), inputs[0].dtype()); outputs];
    let outputs =
        queue(name, inputs.into_iter().map(into_handle).collect(), outputs, move |inputs| {
            let CubeTensor { client, dtype, .. } = &inputs[0];
            let vector = client
                .io_optimized_vector_sizes(dtype.size())
                .find(|size| width.is_multiple_of(*size))
                .unwrap_or(1);
            let grid = grid(client, rows * width / vector);
            launch(
                inputs.into_iter().map(burn_cubecl::kernel::into_contiguous).collect(),
                grid,
                vector,
            )
        });
    outputs.into_iter().map(from_handle).collect()
}

fn buffers<E: CubePrimitive>(tensors: &[CubeTensor]) -> SequenceArg<Box<[E]>> {
    tensors.iter().cloned().map(CubeTensor::into_buffer_arg).collect()
}

pub(in crate::optim) fn select(values: Tensor<1>, width: usize, rows: &[usize]) -> Tensor<1> {
    gather(vec![values], width, rows.iter().copied().map(Errand::copy).collect(), Script::default())
        .remove(0)
}

/// A row of each buffer for each errand.
pub(in crate::optim) fn gather(
    table: Vec<Tensor<1>>,
    width: usize,
    errands: Vec<Errand>,
    mut script: Script,
) -> Vec<Tensor<1>> {
    let words = |Errand { row, runs: [first, second] }| {
        [row, first.start, first.end, second.start, second.end]
    };
    let errands: Vec<_> = errands.into_iter().flat_map(words).map(narrow).collect();
    let (rows, count) = (errands.len() / 5, table.len());
    script.sort();
    over_rows(
        "gather_rows",
        table,
        [rows, width],
        [count, rows * width],
        move |table, (count, dim), vector| {
            let first = &table[0];
            let block: Vec<_> =
                table.iter().map(|_| empty(first, [rows * width].into(), first.dtype)).collect();
            gather_kernel::launch(
                &first.client,
                count,
                dim,
                addresses([first, &block[0]]),
                vector,
                buffers(&table),
                buffers(&block),
                upload_indices(first, errands),
                upload_indices(first, script.steps),
                upload_numbers(first, script.numbers),
                rows,
                width / vector,
                script.programs,
                element(first),
            );
            block
        },
    )
}

#[cube(launch, address_type = "dynamic")]
#[allow(clippy::needless_range_loop, reason = "CubeCL unrolls only ranges")]
fn gather_kernel<F: Float, N: Size>(
    table: &Sequence<Box<[Vector<F, N>]>>,
    block: &mut Sequence<Box<[Vector<F, N>]>>,
    errands: &[u32],
    steps: &[u32],
    numbers: &[F],
    rows: usize,
    vectors: usize,
    #[comptime] programs: Vec<Program>,
    #[define(F)] _type: ElemType,
) {
    let errand = ABSOLUTE_POS / vectors;
    if errand >= rows {
        terminate!();
    }
    let source = errands[errand * 5] as usize * vectors + ABSOLUTE_POS % vectors;
    let mut values = Array::<Vector<F, N>>::new(table.len());
    #[unroll]
    for buffer in 0..table.len() {
        values[buffer] = table[buffer][source];
    }
    for run in 0..2usize {
        let bounds = errand * 5 + 1 + 2 * run;
        for step in errands[bounds] as usize..errands[bounds + 1] as usize {
            #[unroll]
            for index in 0..comptime![programs.len()] {
                if steps[2 * step] as usize == index {
                    let program = comptime![programs[index].clone()];
                    replay::<F, N>(&mut values, numbers, steps[2 * step + 1] as usize, program);
                }
            }
        }
    }
    #[unroll]
    for buffer in 0..table.len() {
        let target = block.index_mut(buffer);
        target[ABSOLUTE_POS] = values[buffer];
    }
}

/// Takes one step of a [`Script`], whose numbers begin at `first`.
#[cube]
fn replay<F: Float, N: Size>(
    values: &mut Array<Vector<F, N>>,
    numbers: &[F],
    first: usize,
    #[comptime] program: Program,
) {
    let (mut inputs, mut own) = (Sequence::<Vector<F, N>>::new(), Sequence::<F>::new());
    #[unroll]
    for buffer in 0..comptime![program.outputs.len()] {
        inputs.push(values[buffer]);
    }
    #[unroll]
    for number in 0..comptime![program.numbers()] {
        own.push(numbers[first + number]);
    }
    let outputs = evaluate::<F, F, N>(&inputs, &own, program.clone());
    #[unroll]
    for buffer in 0..comptime![program.outputs.len()] {
        values[buffer] = outputs[buffer];
    }
}

/// Writes the rows of `block` over distinct rows of `table`, in place unless someone else holds that.
pub(in crate::optim) fn scatter(
    mut table: Vec<Tensor<1>>,
    width: usize,
    rows: &[usize],
    block: &[Tensor<1>],
) -> Vec<Tensor<1>> {
    if rows.is_empty() {
        return table;
    }
    let (outputs, rows) = ([table.len(), table[0].dims()[0]], indices(rows));
    table.extend_from_slice(block);
    over_rows(
        "scatter_rows",
        table,
        [rows.len(), width],
        outputs,
        move |mut table, (count, dim), vector| {
            let block = table.split_off(table.len() / 2);
            let (table, len): (Vec<_>, _) = (table.into_iter().map(owned).collect(), rows.len());
            scatter_kernel::launch(
                &table[0].client,
                count,
                dim,
                addresses(&table),
                vector,
                buffers(&table),
                buffers(&block),
                upload_indices(&table[0], rows),
                len,
                width / vector,
                element(&table[0]),
            );
            table
        },
    )
}

#[cube(launch, address_type = "dynamic")]
fn scatter_kernel<F: Float, N: Size>(
    table: &mut Sequence<Box<[Vector<F, N>]>>,
    block: &Sequence<Box<[Vector<F, N>]>>,
    targets: &[u32],
    rows: usize,
    vectors: usize,
    #[define(F)] _type: ElemType,
) {
    let row = ABSOLUTE_POS / vectors;
    if row >= rows {
        terminate!();
    }
    let target = targets[row] as usize * vectors + ABSOLUTE_POS % vectors;
    #[unroll]
    for buffer in 0..block.len() {
        let stored = table.index_mut(buffer);
        stored[target] = block[buffer][ABSOLUTE_POS];
    }
}

/// Row `i` is the sum of the rows of `values` at `uses[starts[i]..starts[i + 1]]`, in that order.
pub(in crate::optim) fn sum(
    values: Tensor<1>,
    width: usize,
    uses: &[usize],
    starts: &[usize],
) -> Tensor<1> {
    let (rows, uses, starts) = (starts.len() - 1, indices(uses), indices(starts));
    let mut sums = over_rows(
        "sum_rows",
        vec![values],
        [rows, width],
        [1, rows * width],
        move |values, (count, dim), vector| {
            let (values, sums) =
                (&values[0], empty(&values[0], [rows * width].into(), values[0].dtype));
            sum_kernel::launch(
                &sums.client,
                count,
                dim,
                addresses([values, &sums]),
                vector,
                values.clone().into_buffer_arg(),
                sums.clone().into_buffer_arg(),
                upload_indices(values, uses),
                upload_indices(values, starts),
                rows,
                width / vector,
                element(values),
            );
            vec![sums]
        },
    );
    sums.remove(0)
}

#[cube(launch, address_type = "dynamic")]
fn sum_kernel<F: Float, N: Size>(
    values: &[Vector<F, N>],
    sums: &mut [Vector<F, N>],
    uses: &[u32],
    starts: &[u32],
    rows: usize,
    vectors: usize,
    #[define(F)] _type: ElemType,
) {
    let row = ABSOLUTE_POS / vectors;
    if row >= rows {
        terminate!();
    }
    let mut sum = Vector::<F, N>::new(F::from_int(0));
    for index in starts[row] as usize..starts[row + 1] as usize {
        sum += values[uses[index] as usize * vectors + ABSOLUTE_POS % vectors];
    }
    sums[ABSOLUTE_POS] = sum;
}
