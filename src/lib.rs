#![doc = include_str!("../README.md")]

pub mod data;
pub mod norm;
pub mod optim;
pub mod train;

mod comm;
mod params;
mod sync;

pub use comm::{Process, WorkerError};
pub use params::weights_hash;
