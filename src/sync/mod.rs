//! How replicas agree: among themselves (`peer`), or through parameter servers (`servers`).
//!
//! Among peers, every exchange opens with a report from each worker: what it has done since the
//! last one, and whether it has run out of data or wants to pause. So all take the same decisions,
//! and one that has run out goes on attending, with no weight, until all have. Then comes one
//! weighted sum, of gradients or of weights. The methods differ only in what becomes of that sum.

mod config;
mod gradients;
mod optimizer;
mod outer;
mod partition;
mod peer;
mod report;
mod servers;
mod state;
mod statistics;
mod synced;
mod weights;

pub use config::{BlockMomentumConfig, LocalSgdConfig, MomentumForm, Period, SyncMethod};
pub use optimizer::SyncedOptimizer;
pub use servers::Topology;
pub(crate) use state::{Holder, Restored, Round, Snapshot};
pub use statistics::SyncStatistics;
pub(crate) use synced::{Rest, Synced};
