//! Checkpoints that hold a whole run, and survive a kill at any moment.
//!
//! Workers pause at one step and hand over references to their state. A thread of each rank writes
//! those into `step-N.partial`. Rank 0 adds the manifest, and then gives the folder its name.

mod config;
mod error;
mod identity;
mod manifest;
mod reader;
mod resume;
mod signals;
mod workspace;
mod writer;

pub use config::CheckpointConfig;
pub use error::CheckpointError;
pub(crate) use identity::Identity;
pub(crate) use manifest::{Header, Place, WorkerState};
pub(crate) use reader::Checkpoint;
pub use resume::Resumed;
pub(crate) use resume::Resumption;
pub(crate) use signals::Signals;
pub(crate) use workspace::Workspace;
pub(crate) use writer::Writer;
