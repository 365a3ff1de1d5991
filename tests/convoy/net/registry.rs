use std::ops::Range;

use burn::{module::Param, nn::Initializer, train::TrainOutput};
use burn_convoy::{
    Failure,
    data::{
        ChunkSource, DataError, Extent, Records, Sequence, SequenceBuilder, Stream, StreamKind,
    },
    job::{Algorithm, Layer, NetOutput, Phase, Registry},
    optim::{Formula, Rule, Value},
};
use serde::Deserialize;
use tempfile::tempdir;

use super::*;

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct Times {
    times: f64,
}

impl Formula<0> for Times {
    fn apply<V: Value>(self, weight: V, grad: V, state: [V; 0]) -> (V, [V; 0]) {
        (weight - grad.times(self.times), state)
    }
}

impl ChunkSource for Times {
    type Item = Sequence;

    fn extent(&self) -> Extent {
        Extent::Uniform { records: 1, record_bytes: 64 }
    }

    fn read(&self, _: Range<usize>) -> Result<Records<Sequence>, DataError> {
        let mut builder = SequenceBuilder::new([Stream::new("features", StreamKind::Dense, [1])]);
        builder.dense("features", &[self.times as f32])?;
        builder.end_sequence(None);
        Ok(builder.finish())
    }
}

impl Algorithm for Times {
    fn train(&self, net: &Net, batch: &SequenceBatch) -> Result<TrainOutput<NetOutput>, Failure> {
        let output = net.forward(batch, Phase::Train)?;
        Ok(TrainOutput::new(
            net,
            (output.objective.clone().ok_or("no loss")? * self.times).backward(),
            output,
        ))
    }
}

#[derive(Module, Debug)]
struct Gain {
    gain: Param<Tensor<2>>,
}

fn registry() -> Registry {
    Registry::new()
        .source("mine", |source: Times, _| Ok(source))
        .initializer("mine", |Times { times }, shape, device| {
            Ok(Tensor::full([shape.iter().product::<usize>()], times, device))
        })
        .algorithm("mine", |algorithm: Times, _| Ok(algorithm))
        .schedule("mine", |Times { times }, rate| Ok(rate * times))
        .rule("mine", |Times { times }| {
            Ok(Rule::custom("mine", move |_, rate| Times { times: rate * times }))
        })
        .layer("mine", |Times { times }, site| {
            Ok(Layer::new(
                Gain { gain: Initializer::Zeros.init([1, 1], site.device) },
                move |layer, inputs, pass| {
                    pass.loss((inputs[0].rows()? * layer.gain.val()).sum() * times);
                    Ok(inputs[0].clone())
                },
            ))
        })
}

const MINE: &str = "
workspace = 'run'
length.steps = 1
data.train.mine.times = 2
updater.rule.mine.times = 3
schedule = { rate = 1, curve.mine.times = 5 }
net.algorithm.mine.times = 7
net.layers = [{ name = 'x', type = 'input' }, { name = 'y', type = 'mine', times = 11, params.gain.init.mine.times = 10000 }]";

#[test]
fn users_add_an_entry_of_every_kind() {
    let folder = tempdir().unwrap();
    let load = |text: &str| {
        fs::write(folder.path().join("job.toml"), text).unwrap();
        Job::load_with(folder.path().join("job.toml"), registry())
    };
    let expected = [10_000.0 - 2.0 * 3.0 * 5.0 * 7.0 * 11.0];
    assert_eq!(weights(&load(MINE).unwrap().train_net().unwrap().model), expected);
    let resolved = Job::load_with(folder.path().join("run/resolved.toml"), registry()).unwrap();
    assert_eq!(weights(&resolved.train_net().unwrap().model), expected);

    assert_refused(
        load(&MINE.replace("times = 3", "times = 4")).unwrap().train_net(),
        &["rule mine times was 3, and is 4"],
    );
    assert_refused(
        load(&MINE.replace("times = 3", "tims = 3")),
        &["line 5", "unknown field `tims`"],
    );
    assert_refused(
        Job::load(folder.path().join("run/resolved.toml")),
        &["unknown rule `mine`, expected one of `sgd`"],
    );
}
