//! One file describes a run, after SINGA's job driver.
//!
//! ```no_run
//! # use burn::train::{ClassificationOutput, InferenceStep, LearnerModel, TrainStep};
//! use burn_convoy::{data::SequenceBatch, job::{Job, JobError}};
//!
//! # fn train<M>(model: M) -> Result<M, JobError> where M: LearnerModel
//! #     + TrainStep<Input = SequenceBatch, Output = ClassificationOutput>
//! #     + InferenceStep<Input = SequenceBatch, Output = ClassificationOutput> {
//! let job = Job::load("job.toml")?;
//! let data = job.data(|records, device| Ok(SequenceBatch::new(records, device)))?;
//! let outcome = job.train(model, &data)?;
//! # Ok(outcome.model) }
//! ```
//!
//! If the file describes the net too, this is the whole program:
//!
//! ```no_run
//! fn main() -> Result<(), burn_convoy::job::JobError> {
//!     burn_convoy::job::Job::load("job.toml")?.train_net().map(drop)
//! }
//! ```

mod config;
mod data;
mod driver;
mod error;
mod evaluate;
mod export;
mod file;
mod journal;
mod net;
mod optimizer;
mod plot;
mod registry;
mod review;
mod score;
mod source;
mod weights;

pub use config::{GroupConfig, JobConfig, Length};
pub use data::{Data, DataConfig};
pub use driver::Outcome;
pub use error::JobError;
pub use export::write_csv;
pub use file::Job;
pub use net::{
    Algorithm, Features, Layer, LayerConfig, Net, NetConfig, NetOutput, ParamConfig, Partition,
    Pass, Phase, SampleConfig, Site,
};
pub use registry::Registry;
pub use score::{JobModel, Metrics, Score, Scored};
pub use source::SourceConfig;
pub use weights::{Matching, load_matching};

pub use crate::settings::Choice;
