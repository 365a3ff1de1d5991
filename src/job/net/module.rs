use std::{fmt, sync::Arc};

use burn::{
    module::{Devices, Module, ModuleMapper, ModuleVisitor},
    tensor::Device,
    train::{InferenceStep, TrainOutput, TrainStep},
};

use super::{
    Algorithm, Features, Layer, NetOutput, Pass, Phase,
    carry::Carry,
    params::{Hiding, Loan},
    pass::Mode,
};
use crate::{
    comm::Failure,
    data::SequenceBatch,
    job::GroupConfig,
    params::{is_burns_optimizer, with_stand_ins},
};

const CONTAINER: &str = "Struct:Net";

/// The Burn module that [`Job::net`](crate::job::Job::net) builds. Its parameters have paths like
/// `conv1.weight`, so its files load into a struct whose fields are named as its layers are.
#[derive(Clone)]
pub struct Net {
    pub(super) graph: Arc<Graph>,
    /// One for each node.
    pub(super) layers: Vec<Layer>,
    pub(super) carry: Carry,
}

pub(super) struct Graph {
    /// Each comes after its sources.
    pub nodes: Vec<Node>,
    pub algorithm: Arc<dyn Algorithm>,
    /// The stream whose steps are the samples of a batch, if its records are not.
    pub counted: Option<String>,
    pub groups: Vec<GroupConfig>,
}

pub(super) struct Node {
    pub name: String,
    pub kind: String,
    pub sources: Vec<usize>,
    pub only: Option<Phase>,
    pub loans: Vec<Loan>,
    /// The kind and shape of its output.
    pub output: String,
    /// Its output units, if workers divide them.
    pub units: Option<usize>,
}

/// What is wrong with one layer.
#[derive(Debug, thiserror::Error)]
#[error("layer {layer:?}: {cause}")]
pub(super) struct LayerError {
    pub layer: String,
    cause: Failure,
}

impl LayerError {
    pub fn of(layer: &str, cause: impl Into<Failure>) -> Failure {
        Box::new(Self { layer: layer.into(), cause: cause.into() })
    }
}

impl Graph {
    pub fn samples(&self, batch: &SequenceBatch) -> usize {
        let steps = |stream| batch.samples(stream).unwrap_or(0);
        self.counted.as_deref().map_or(batch.sequences().len(), steps)
    }
}

impl Net {
    /// Runs the layers of a phase, with nothing carried over from other batches.
    ///
    /// # Errors
    /// If the batch does not suit a layer.
    pub fn forward(&self, batch: &SequenceBatch, phase: Phase) -> Result<NetOutput, Failure> {
        self.run(batch, phase, &Mode::default())
    }

    pub(super) fn run(
        &self,
        batch: &SequenceBatch,
        phase: Phase,
        mode: &Mode,
    ) -> Result<NetOutput, Failure> {
        let mut pass = Pass::new(batch, phase, self.graph.samples(batch), mode, &self.carry);
        let (mut outputs, mut streams) =
            (Vec::<Option<Features>>::new(), Vec::<Option<String>>::new());
        for (node, layer) in self.graph.nodes.iter().zip(&self.layers) {
            let mut inputs = node.sources.iter().map(|&source| outputs[source].clone());
            pass.streams = node.sources.iter().map(|&source| streams[source].clone()).collect();
            pass.steps_per_step = 1;
            let output = if node.only.is_some_and(|only| only != phase) {
                inputs.next().flatten()
            } else {
                let lend = |layer, loan: &Loan| loan.apply(layer, &self.layers[loan.lender]);
                let borrowing =
                    (!node.loans.is_empty()).then(|| node.loans.iter().fold(layer.clone(), lend));
                (pass.layer, pass.is_limited) = (&node.name, node.only.is_some());
                let output = borrowing
                    .as_ref()
                    .unwrap_or(layer)
                    .forward(&inputs.flatten().collect::<Vec<_>>(), &mut pass);
                Some(output.map_err(|error| LayerError::of(&node.name, error))?)
            };
            let length = |features: &Option<Features>| features.as_ref().and_then(Features::length);
            let keeps_steps = node.sources.first().is_none_or(|&first| {
                length(&outputs[first]).map(|steps| steps * pass.steps_per_step) == length(&output)
            });
            streams.push(pass.streams.drain(..).next().flatten().filter(|_| keeps_steps));
            outputs.push(output);
        }
        let named = self
            .graph
            .nodes
            .iter()
            .zip(outputs)
            .filter_map(|(node, output)| Some((node.name.clone(), output?)));
        Ok(NetOutput { features: named.collect(), ..pass.finish() })
    }

    fn each(self, change: impl FnMut(Layer) -> Layer) -> Self {
        Self { layers: self.layers.into_iter().map(change).collect(), ..self }
    }
}

/// # Panics
/// If the batch does not suit a layer, because Burn's trait has no other way to say so.
impl TrainStep for Net {
    type Input = SequenceBatch;
    type Output = NetOutput;

    fn step(&self, batch: SequenceBatch) -> TrainOutput<NetOutput> {
        let mut output =
            self.graph.algorithm.train(self, &batch).unwrap_or_else(|error| panic!("{error}"));
        // They would keep the weights from being updated in place.
        (output.item.features, output.item.objective) = Default::default();
        output
    }
}

/// # Panics
/// As its `TrainStep`.
impl InferenceStep for Net {
    type Input = SequenceBatch;
    type Output = NetOutput;

    fn step(&self, batch: SequenceBatch) -> NetOutput {
        self.graph.algorithm.test(self, &batch).unwrap_or_else(|error| panic!("{error}"))
    }
}

impl Module for Net {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.layers.iter().fold(devices, |devices, layer| layer.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        Self { carry: Carry::default(), ..self.each(|layer| layer.fork(device)) }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { carry: Carry::default(), ..self.each(|layer| layer.to_device(device)) }
    }

    fn train(self) -> Self {
        self.each(Layer::train)
    }

    fn valid(&self) -> Self {
        Self {
            graph: self.graph.clone(),
            layers: self.layers.iter().map(Layer::valid).collect(),
            carry: Carry::default(),
        }
    }

    fn materialize(self) -> Self {
        self.each(Layer::materialize)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        for (node, layer) in self.graph.nodes.iter().zip(&self.layers) {
            visitor.enter_module(&node.name, CONTAINER);
            keeping_stand_ins::<V, _>(|| layer.visit(&mut Hiding::new(visitor, &node.loans)));
            visitor.exit_module(&node.name, CONTAINER);
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let graph = self.graph.clone();
        let mut nodes = graph.nodes.iter();
        self.each(|layer| {
            let node = nodes.next().expect("each layer has a node");
            mapper.enter_module(&node.name, CONTAINER);
            let layer =
                keeping_stand_ins::<M, _>(|| layer.map(&mut Hiding::new(mapper, &node.loans)));
            mapper.exit_module(&node.name, CONTAINER);
            layer
        })
    }
}

/// A sparse table knows Burn's optimizer by its type, which a layer does not get to see.
fn keeping_stand_ins<Walker, T>(walk: impl FnOnce() -> T) -> T {
    if is_burns_optimizer::<Walker>() { with_stand_ins(walk) } else { walk() }
}

/// A line for each layer.
impl fmt::Display for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.graph.nodes.iter().try_for_each(|Node { name, kind, output, .. }| {
            writeln!(f, "{name:?}: {kind}, {output}")
        })
    }
}

impl fmt::Debug for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
