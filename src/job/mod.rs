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

mod config;
mod data;
mod driver;
mod error;
mod evaluate;
mod export;
mod file;
mod journal;
mod optimizer;
mod plot;
mod review;
mod score;
mod weights;

pub use config::{GroupConfig, JobConfig, Length};
pub use data::{Data, DataConfig, SourceConfig};
pub use driver::Outcome;
pub use error::JobError;
pub use export::write_csv;
pub use file::Job;
pub use score::{JobModel, Metrics, Score, Scored};
pub use weights::{Matching, load_matching};
