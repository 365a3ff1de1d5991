//! A net that a job file describes as a graph of named layers.

pub(super) mod algorithm;
mod build;
mod carry;
mod config;
mod drawing;
pub(super) mod initializers;
mod layer;
pub(super) mod layers;
mod module;
mod params;
mod pass;
mod run;
mod sample;
mod settings;
mod value;

pub use algorithm::Algorithm;
pub use build::Site;
pub use config::{LayerConfig, NetConfig, ParamConfig, Partition, Phase};
pub use layer::Layer;
pub use module::Net;
pub use pass::{NetOutput, Pass};
pub use sample::SampleConfig;
pub use value::Features;
