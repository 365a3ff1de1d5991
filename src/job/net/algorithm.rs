//! How a step finds its gradients.

use std::num::NonZero;

use burn::train::TrainOutput;

use super::{Net, NetOutput, Phase, layers::Nothing, pass::Mode, settings::settings};
use crate::{comm::Failure, data::SequenceBatch, job::Registry};

/// A step algorithm, for [`Registry::algorithm`].
pub trait Algorithm: Send + Sync + 'static {
    /// The gradients for a batch, as a mean over its samples, and what to report.
    ///
    /// # Errors
    /// Any error ends the job.
    fn train(&self, net: &Net, batch: &SequenceBatch) -> Result<TrainOutput<NetOutput>, Failure>;

    /// What to report of a batch of held-out data; by default, what a forward pass gives.
    ///
    /// # Errors
    /// Any error ends the job.
    fn test(&self, net: &Net, batch: &SequenceBatch) -> Result<NetOutput, Failure> {
        net.forward(batch, Phase::Test)
    }
}

/// All three built-in algorithms differentiate an objective, and differ in what the layers put into it.
impl Algorithm for Mode {
    fn train(&self, net: &Net, batch: &SequenceBatch) -> Result<TrainOutput<NetOutput>, Failure> {
        let output = net.run(batch, Phase::Train, self)?;
        let objective = output.objective.as_ref().filter(|objective| objective.is_tracked());
        let grads = objective
            .ok_or("nothing trains: add a loss layer or, for an rbm, choose the `algorithm` cd")?
            .backward();
        Ok(TrainOutput::new(net, grads, output))
    }

    fn test(&self, net: &Net, batch: &SequenceBatch) -> Result<NetOutput, Failure> {
        net.run(batch, Phase::Test, self)
    }
}

settings! {
    ThroughTime { unroll: NonZero<usize> = NonZero::<usize>::MAX, carry: bool = false }
    ContrastiveDivergence { k: NonZero<u16> = NonZero::<u16>::MIN, layer: Option<String> = None }
}

pub(in crate::job) fn register(registry: Registry) -> Registry {
    registry
        .algorithm("bp", |Nothing {}, _| Ok(Mode::default()))
        .algorithm("bptt", |ThroughTime { unroll, carry }, net| {
            net.layers
                .iter()
                .find(|layer| layer.kind == "gru")
                .ok_or("the `algorithm` bptt needs a gru layer")?;
            Ok(Mode { unroll: Some(unroll.get()), carries: carry, contrast: None })
        })
        .algorithm("cd", |ContrastiveDivergence { k, layer }, net| {
            let is_wanted = |name: &String| layer.as_ref().is_none_or(|wanted| wanted == name);
            let machine =
                net.layers.iter().rfind(|layer| layer.kind == "rbm" && is_wanted(&layer.name));
            let wanted = layer.as_ref().map(|name| format!(" named {name:?}")).unwrap_or_default();
            let name = machine
                .ok_or(format!("the `algorithm` cd needs an rbm layer{wanted}"))?
                .name
                .clone();
            Ok(Mode { contrast: Some((name, k.get().into())), ..Mode::default() })
        })
}
