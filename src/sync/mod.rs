//! How replicas agree.
//!
//! Every exchange opens with a report from each worker: what it has done since the last one, and
//! whether it has run out of data. So all take the same decisions, and one that has run out goes on
//! attending, with no weight, until all have. Then comes one weighted sum, of gradients or of
//! weights. The methods differ only in what becomes of that sum.

mod config;
mod gradients;
mod optimizer;
mod outer;
mod protocol;
mod report;
mod statistics;
mod weights;

pub use config::{BlockMomentumConfig, LocalSgdConfig, MomentumForm, Period, SyncMethod};
pub use optimizer::SyncedOptimizer;
pub(crate) use protocol::Synced;
pub use statistics::SyncStatistics;
