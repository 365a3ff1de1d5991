//! Records what a formula computes, apart from the numbers that it computes with.

use std::{
    cell::RefCell,
    ops::{Add, Div, Mul, Sub},
    rc::Rc,
};

use crate::optim::{Value, value::sealed::Sealed};

/// One value of a [`Program`]. Operands are the indices of earlier ones.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Node {
    Input(usize),
    Number(usize),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unary {
    Root,
    Magnitude,
    SignedUnit,
    /// To the type that the weights are stored in.
    Round,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    AtLeast,
    AtMost,
}

/// A kernel is compiled once for each of these.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Program {
    /// The inputs come first, in order.
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
}

impl Program {
    pub fn numbers(&self) -> usize {
        self.nodes.iter().filter(|node| matches!(node, Node::Number(_))).count()
    }
}

#[derive(Clone, Default)]
pub(in crate::optim) struct Recording {
    pub(super) program: Program,
    pub(super) numbers: Vec<f64>,
}

impl Recording {
    /// Runs `formula` on so many inputs.
    pub fn of(inputs: usize, formula: impl FnOnce(Vec<Symbol>) -> Vec<Symbol>) -> Self {
        let tape = Rc::new(RefCell::new(Self::default()));
        tape.borrow_mut().program.nodes.extend((0..inputs).map(Node::Input));
        let outputs =
            formula((0..inputs).map(|node| Symbol { tape: tape.clone(), node }).collect());
        let mut recording = tape.take();
        recording.program.outputs = outputs.iter().map(|output| output.node).collect();
        recording
    }
}

/// A [`Value`] that notes what is done to it.
#[derive(Clone)]
pub(crate) struct Symbol {
    tape: Rc<RefCell<Recording>>,
    node: usize,
}

impl Symbol {
    fn note(&self, node: Node) -> Self {
        let nodes = &mut self.tape.borrow_mut().program.nodes;
        nodes.push(node);
        Self { tape: self.tape.clone(), node: nodes.len() - 1 }
    }

    fn number(&self, number: f64) -> Self {
        let index = self.tape.borrow().numbers.len();
        self.tape.borrow_mut().numbers.push(number);
        self.note(Node::Number(index))
    }

    fn unary(&self, operation: Unary) -> Self {
        self.note(Node::Unary(operation, self.node))
    }

    fn binary(&self, operation: Binary, other: Self) -> Self {
        self.note(Node::Binary(operation, self.node, other.node))
    }

    pub(super) fn rounded(&self) -> Self {
        self.unary(Unary::Round)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Symbol {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$operator, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Sealed for Symbol {}

impl Value for Symbol {
    fn times(self, factor: f64) -> Self {
        self.binary(Binary::Mul, self.number(factor))
    }

    fn plus(self, term: f64) -> Self {
        self.binary(Binary::Add, self.number(term))
    }

    fn root(self) -> Self {
        self.unary(Unary::Root)
    }

    fn magnitude(self) -> Self {
        self.unary(Unary::Magnitude)
    }

    fn signed_unit(self) -> Self {
        self.unary(Unary::SignedUnit)
    }

    fn at_least(self, other: Self) -> Self {
        self.binary(Binary::AtLeast, other)
    }

    // WGSL does not promise infinities.
    fn within(self, low: f64, high: f64) -> Self {
        let limits = [(Binary::AtMost, high), (Binary::AtLeast, low)].into_iter();
        limits
            .filter(|(_, limit)| limit.is_finite())
            .fold(self, |value, (operation, limit)| value.binary(operation, value.number(limit)))
    }
}
