use cubecl::prelude::*;

use super::program::{Binary, Node, Program, Unary};

/// The outputs of a program. All choices are made while the kernel is compiled, so only the
/// arithmetic is left. `W` is the type that weights are stored in.
#[cube]
pub(super) fn evaluate<F: Float, W: Float, N: Size>(
    inputs: &Sequence<Vector<F, N>>,
    numbers: &Sequence<F>,
    #[comptime] program: Program,
) -> Sequence<Vector<F, N>> {
    let mut values = Sequence::<Vector<F, N>>::new();
    #[unroll]
    for index in 0..comptime![program.nodes.len()] {
        let value = match comptime![program.nodes[index]] {
            Node::Input(input) => inputs[input],
            Node::Number(number) => Vector::new(numbers[number]),
            Node::Unary(operation, operand) => unary::<F, W, N>(values[operand], operation),
            Node::Binary(operation, left, right) => {
                binary::<F, N>(values[left], values[right], operation)
            }
        };
        values.push(value);
    }
    let mut outputs = Sequence::<Vector<F, N>>::new();
    #[unroll]
    for index in 0..comptime![program.outputs.len()] {
        outputs.push(values[comptime![program.outputs[index]]]);
    }
    outputs
}

#[cube]
fn unary<F: Float, W: Float, N: Size>(
    value: Vector<F, N>,
    #[comptime] operation: Unary,
) -> Vector<F, N> {
    match operation {
        Unary::Root => value.sqrt(),
        Unary::Magnitude => value.abs(),
        Unary::SignedUnit => {
            let (zero, one) = (Vector::new(F::from_int(0)), Vector::new(F::from_int(1)));
            select_many(
                value.greater_than(&zero),
                one,
                select_many(value.less_than(&zero), -one, value),
            )
        }
        Unary::Round => Vector::cast_from(Vector::<W, N>::cast_from(value)),
    }
}

// Comparisons keep a NaN, which `min` and `max` would hide from the checks of a sync.
#[cube]
fn binary<F: Float, N: Size>(
    left: Vector<F, N>,
    right: Vector<F, N>,
    #[comptime] operation: Binary,
) -> Vector<F, N> {
    match operation {
        Binary::Add => left + right,
        Binary::Sub => left - right,
        Binary::Mul => left * right,
        Binary::Div => left / right,
        Binary::AtLeast => select_many(left.less_than(&right), right, left),
        Binary::AtMost => select_many(left.greater_than(&right), right, left),
    }
}
