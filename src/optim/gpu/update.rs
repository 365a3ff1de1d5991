//! A whole step of one parameter in one launch.

use burn::tensor::Tensor;
use cubecl::{
    prelude::*,
    std::tensor::layout::linear::{LinearView, LinearViewMut},
};

use super::{Recording, interpreter::evaluate, program::Program};
use crate::{
    optim::Step,
    params::{
        carried, cast,
        gpu::{
            from_handle, into_handle,
            launch::{CubeTensor, addresses, element, empty, grid, owned, vector_size},
            queue,
        },
        precision,
    },
};

/// Gives the new weight. For one of 16 bits, the last buffer of `state` is what rounding has taken off it.
pub(in crate::optim) fn update<const D: usize>(
    step: &Step,
    weight: Tensor<D>,
    grad: Tensor<D>,
    state: &mut Vec<Tensor<1>>,
) -> Tensor<D> {
    if weight.shape().num_elements() == 0 {
        return weight;
    }
    let (stored, slots) = (weight.dtype(), state.len());
    let factor = step
        .factor
        .as_deref()
        .cloned()
        .map(|factor| cast(carried(factor, &weight.device()), precision(stored)));
    let recording = record(step, slots, stored != precision(stored), factor.is_some());

    let mut inputs = vec![into_handle(weight), into_handle(grad)];
    inputs.extend(state.drain(..).chain(factor).map(into_handle));
    let outputs = inputs[..1].iter().chain(&inputs[2..][..slots]);
    let outputs = outputs.map(|input| (input.shape.clone(), input.dtype)).collect();
    let mut outputs =
        queue("update", inputs, outputs, move |inputs| launch(recording, inputs, slots));
    state.extend(outputs.drain(1..).map(from_handle));
    from_handle(outputs.remove(0))
}

/// From weight, state, gradient and factor to weight and state.
fn record(step: &Step, slots: usize, is_narrow: bool, has_factor: bool) -> Recording {
    Recording::of(2 + slots + usize::from(has_factor), |mut values| {
        let grad = values.drain(1 + slots..).reduce(|grad, factor| grad * factor);
        let (grad, weight) = (grad.expect("there is a gradient"), values.remove(0));
        let new = match values.pop_if(|_| is_narrow) {
            None => step.apply(weight, grad, &mut values),
            Some(residual) => {
                let master = step.apply(weight + residual, grad, &mut values);
                let rounded = master.rounded();
                values.push(master - rounded.clone());
                rounded
            }
        };
        values.insert(0, new);
        values
    })
}

fn launch(
    Recording { program, numbers }: Recording,
    mut inputs: Vec<CubeTensor>,
    slots: usize,
) -> Vec<CubeTensor> {
    let factors = inputs.split_off(2 + slots);
    let is_written = |slot: usize| program.outputs[slot] != slot;
    let state = (1..).zip(inputs.drain(2..));
    let state: Vec<_> =
        state.map(|(slot, buffer)| if is_written(slot) { owned(buffer) } else { buffer }).collect();
    let (grad, weight) = (inputs.remove(1), inputs.remove(0));

    // A new buffer costs no more traffic. A record that was taken of the old one reads it only later.
    let (new, new_view) = if !is_written(0) {
        (weight.clone(), weight.as_linear_view_alias(0))
    } else {
        let new = empty(&weight, weight.meta.shape().clone(), weight.dtype);
        (new.clone(), new.into_linear_view())
    };
    let vector = vector_size(&weight).min(vector_size(&grad));
    let (client, computed) = (weight.client.clone(), precision(weight.dtype));
    let computed = burn::backend::cubecl::dtype_to_elem_type(computed);
    let (count, dim) = grid(&client, weight.meta.num_elements() / vector);
    let types = [computed, element(&weight), element(&grad)];
    update_kernel::launch(
        &client,
        count,
        dim,
        addresses([&weight, &grad]),
        vector,
        weight.into_linear_view(),
        grad.into_linear_view(),
        new_view,
        state.iter().map(|buffer| buffer.clone().into_buffer_arg()).collect(),
        factors.into_iter().map(CubeTensor::into_buffer_arg).collect(),
        numbers.into_iter().map(|number| InputScalar::new(number, computed)).collect(),
        program,
        types,
    );
    [new].into_iter().chain(state).collect()
}

#[cube(launch, address_type = "dynamic")]
fn update_kernel<F: Float, W: Float, G: Float, N: Size>(
    weight: LinearView<'_, Vector<W, N>>,
    grad: LinearView<'_, Vector<G, N>>,
    mut new: LinearViewMut<'_, Vector<W, N>>,
    state: &mut Sequence<Box<[Vector<F, N>]>>,
    factors: &Sequence<Box<[F]>>,
    scalars: &Sequence<InputScalar>,
    #[comptime] program: Program,
    #[define(F, W, G)] _types: [ElemType; 3],
) {
    if !new.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let mut inputs = Sequence::<Vector<F, N>>::new();
    inputs.push(Vector::cast_from(weight.read(ABSOLUTE_POS)));
    #[unroll]
    for slot in 0..state.len() {
        inputs.push(state[slot][ABSOLUTE_POS]);
    }
    inputs.push(Vector::cast_from(grad.read(ABSOLUTE_POS)));
    #[unroll]
    for factor in 0..factors.len() {
        inputs.push(Vector::new(factors[factor][0]));
    }
    let mut numbers = Sequence::<F>::new();
    #[unroll]
    for number in 0..scalars.len() {
        numbers.push(scalars[number].get::<F>());
    }

    let outputs = evaluate::<F, W, N>(&inputs, &numbers, program.clone());
    if comptime![program.outputs[0] != 0] {
        new.write(ABSOLUTE_POS, Vector::cast_from(outputs[0]));
    }
    #[unroll]
    for slot in 0..state.len() {
        if comptime![program.outputs[slot + 1] != slot + 1] {
            let buffer = state.index_mut(slot);
            buffer[ABSOLUTE_POS] = outputs[comptime![slot + 1]];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::optim::{Rule, UpdaterConfig, WeightAverage, average::Tally};

    /// CubeCL compiles a kernel for each program, and never for its numbers.
    #[test]
    fn neither_the_rate_nor_the_step_changes_the_program() {
        let rules = [
            Rule::sgd_with_momentum(0.9),
            Rule::adagrad(),
            Rule::decayed_adagrad(),
            Rule::rmsprop(),
            Rule::adadelta(),
            Rule::adamw(),
            Rule::adamax(),
        ];
        for rule in rules {
            let config = UpdaterConfig::new(rule)
                .with_l1(0.1)
                .with_l2(0.1)
                .with_decoupled_decay(0.1)
                .with_clip_value(Some(1.0));
            let mut tally = Tally::default();
            let [first, second, third] = [0.0, 1.0, 1e-3].map(|rate| {
                let shares = tally.advance(Some(WeightAverage::ema(0.9)), true);
                let step = Step::new(&config, tally.steps, rate, shares);
                record(&step, step.slots(), false, true)
            });
            assert!(first.program == second.program && second.program == third.program);
            assert!(first.numbers != second.numbers && second.numbers != third.numbers);
        }
    }
}
