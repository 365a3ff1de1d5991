use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::SampleConfig;
use crate::{job::config::one, settings::Choice};

/// A net, as a graph of named layers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NetConfig {
    /// How a step finds its gradients: `bp` by default, `bptt`, `cd`, or one that you register.
    #[serde(default = "back_propagation")]
    pub algorithm: Choice,
    /// For the linear and convolution layers that do not say; by batch by default.
    #[serde(default)]
    pub partition: Partition,
    /// Text to generate after training.
    pub sample: Option<SampleConfig>,
    /// In any order, and at most 4,096.
    pub layers: Vec<LayerConfig>,
}

/// One layer of a [`NetConfig`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerConfig {
    /// Its parameters have paths like `name.weight`, so it holds no dot.
    pub name: String,
    /// Its name in the registry.
    #[serde(rename = "type")]
    pub kind: String,
    /// The layers that it reads. By default that is the one listed before it, and none for a type
    /// that ends in `input`.
    pub sources: Option<Vec<String>>,
    /// Limits it to one phase. In the other, its first source takes its place.
    pub only: Option<Phase>,
    /// In place of the net's.
    pub partition: Option<Partition>,
    /// By a parameter's path in the layer, or by its last part, such as `bias`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, ParamConfig>,
    /// Those of its type. In a file they stand beside the keys above.
    #[serde(flatten)]
    pub settings: toml::Table,
}

/// What is special about a parameter.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ParamConfig {
    /// A registered initializer, in place of the layer's own.
    pub init: Option<Choice>,
    /// As [`GroupConfig::rate_scale`](crate::job::GroupConfig::rate_scale).
    pub rate_scale: f64,
    /// As [`GroupConfig::decay_scale`](crate::job::GroupConfig::decay_scale).
    pub decay_scale: f64,
    /// The path of a parameter to use instead, such as `encoder.weight`. It gets the sum of the
    /// gradients of all its uses.
    pub share: Option<String>,
    /// Whether the shared matrix is used transposed.
    pub transposed: bool,
}

/// What a pass over the net is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// Finding gradients.
    Train,
    /// Validation, testing and prediction.
    Test,
}

/// How the workers divide a layer's work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Partition {
    /// Each has all weights, and its own records.
    #[default]
    Batch,
    /// Each has some output units with their weights, as in [`ByUnits`](crate::nn::ByUnits).
    Units,
}

fn back_propagation() -> Choice {
    Choice::new("bp")
}

impl NetConfig {
    /// A net that trains by back-propagation.
    pub fn new(layers: Vec<LayerConfig>) -> Self {
        Self { algorithm: back_propagation(), partition: Partition::Batch, sample: None, layers }
    }
}

impl LayerConfig {
    /// A layer of the chosen type and settings.
    pub fn new(name: impl Into<String>, Choice { name: kind, settings }: Choice) -> Self {
        Self {
            name: name.into(),
            kind,
            sources: None,
            only: None,
            partition: None,
            params: BTreeMap::new(),
            settings,
        }
    }
}

impl Default for ParamConfig {
    fn default() -> Self {
        Self { init: None, rate_scale: one(), decay_scale: one(), share: None, transposed: false }
    }
}
