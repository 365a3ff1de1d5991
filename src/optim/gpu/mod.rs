//! The kernels for CUDA and wgpu.
//!
//! A step's formula is run once on [`Symbol`]s, which records it as a [`Program`](program::Program).
//! A kernel unrolls that when it is compiled, and gets the rate and all other numbers at each launch.

mod interpreter;

mod program;
pub(super) mod rows;

mod update;

pub(super) use program::{Recording, Symbol};

pub(super) use update::update;
