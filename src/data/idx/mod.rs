//! IDX, the format of MNIST and its relatives.

mod batch;
mod element;
mod file;
mod source;

pub use batch::{IdxBatch, IdxBatcher};
pub use source::{IdxRecord, IdxSource};
