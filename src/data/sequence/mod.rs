//! The records of all built-in formats: sequences of samples in named streams, and their batches.

mod ahead;
mod batch;
mod builder;
mod numbers;
mod stream;
mod table;
mod transform;

pub(super) use ahead::Habits;
pub use batch::{SequenceBatch, SequenceBatcher, SparseBatch};
pub use builder::SequenceBuilder;
pub(super) use numbers::Numbers;
pub use stream::{Stream, StreamConfig, StreamKind};
pub use table::Sequence;
pub(super) use table::{Column, Table};
pub use transform::{Crop, ImageTransform};
