//! Jobs whose model is the net in their file.

use std::{fs, path::Path};

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    optim::GradientsParams,
    tensor::Tensor,
};
use serde_json::{Map, Value, json};

use super::{LayerConfig, Net, NetConfig, SampleConfig, build::build, module::LayerError};
use crate::{
    Process,
    comm::Failure,
    data::{SequenceBatch, one_record, whole_shares},
    job::{Data, Job, JobError, Metrics, Outcome, Scored, driver::Extras, export::replace},
    panics::catch_panic,
    params::{Role, device, listings, replica, with_stand_ins},
    train::Memory,
};

impl Job {
    /// Builds the job's net on its [`device`](Self::device), with weights that follow from its seed.
    /// `data` shows the shapes of the inputs.
    ///
    /// # Errors
    /// On a cycle, an unknown name or a shape that does not fit. The error names the layer.
    pub fn net(&self, data: &Data<SequenceBatch>) -> Result<Net, JobError> {
        let (config, device) = (self.net_config()?, self.device()?.autodiff());
        let whole = whole_shares(&*data.train, 0..1, 1, &device)?;
        let first = whole[0]
            .iter()
            .next()
            .map_or(Err("there is none".into()), |batch| batch.map_err(|error| error.to_string()));
        let first = first.map_err(|error| {
            self.invalid(&["data", "train"], format!("cannot read the first batch: {error}"))
        })?;
        let record = SequenceBatch::new(
            first.sequences().iter().take(1).cloned().collect(),
            &device.clone().inner(),
        );
        let carries =
            config.algorithm.settings.get("carry").and_then(toml::Value::as_bool) == Some(true);
        if carries
            && self.config.data.as_ref().is_some_and(|data| data.resolved().shuffle == Some(true))
        {
            return Err(self.invalid(
                &["data", "shuffle"],
                "a carried state needs its windows in order: set `shuffle = false`",
            ));
        }
        device.seed(self.config.seed);
        let located = |error: Failure| match error.downcast_ref::<LayerError>() {
            Some(LayerError { layer, .. }) => self.faulty(&["net", layer], &error),
            None => self.faulty(&["net"], error),
        };
        let net = build(config, &self.registry, &record, &device).map_err(located)?;
        let trial = catch_panic(|| self.try_out(&net, &first, &record));
        trial.unwrap_or_else(|message| Err(message.into())).map_err(located)?;
        for (split, loader) in [("validation", &data.validation), ("test", &data.test)] {
            let Some(loader) = loader.as_ref().filter(|loader| loader.num_items() > 0) else {
                continue;
            };
            // A record that cannot be read is for its loader to skip or report.
            if let Some(Ok(record)) = one_record(&**loader, &device.clone().inner()).iter().next() {
                let trial = catch_panic(|| net.graph.algorithm.test(&net.valid(), &record));
                trial.unwrap_or_else(|message| Err(message.into())).map_err(|error| {
                    self.invalid(
                        &["data", split],
                        format!("the {split} data does not suit the net: {error}"),
                    )
                })?;
            }
        }
        Ok(net)
    }

    /// Finds what only a whole step shows, on a copy.
    fn try_out(
        &self,
        net: &Net,
        batch: &SequenceBatch,
        record: &SequenceBatch,
    ) -> Result<(), Failure> {
        let copy = replica(net);
        let idle = without_gradient(&copy, net.graph.algorithm.train(&copy, batch)?.grads);
        if !idle.is_empty() && Process::current()?.rank == 0 {
            eprintln!("note: no gradient reaches {idle:?}");
        }
        if net.graph.algorithm.test(&copy.valid(), record)?.predictions().is_empty()
            && self.config.predictions
        {
            return Err("`predictions` are what `output` layers write: add one".into());
        }
        for sample in self.config.net.iter().flat_map(|net| &net.sample) {
            let unsuited = |error| format!("the `sample` cannot be drawn from a text: {error}");
            net.generate(&SampleConfig { length: 1, ..sample.clone() }, 0).map_err(unsuited)?;
        }
        Ok(())
    }

    /// [Trains](Self::train) the job's net on the job's data. The workspace also gets the graph, as
    /// `net.json` and `net.dot`.
    ///
    /// # Errors
    /// As [`net`](Self::net) and [`train`](Self::train).
    pub fn train_net(&self) -> Result<Outcome<Net>, JobError> {
        let (data, workspace) = (self.net_data()?, &self.config.workspace);
        let net = self.net(&data)?;
        let (graph, counted) = (net.graph.clone(), net.graph.clone());
        let draw = |workers| {
            replace(&workspace.join("net.json"), |path| {
                Ok(fs::write(path, format!("{:#}\n", graph.json(workers)))?)
            })?;
            replace(&workspace.join("net.dot"), |path| Ok(fs::write(path, graph.dot(workers))?))
        };
        let config = self.net_config()?;
        let extras = Extras {
            groups: &graph.groups,
            counter: Some(Box::new(move |batch| counted.samples(batch))),
            memory: Some(Memory {
                save: |net: &Net| net.carry.save(),
                load: |net, packs| net.carry.load(packs, &device(net).inner()),
            }),
            description: Some(identity(config)),
            draw: Some(&draw),
        };
        let outcome = self.train_with(net, &data, extras)?;
        if let Some(sample) = config.sample.as_ref().filter(|_| {
            outcome.is_finished && Process::current().is_ok_and(|process| process.rank == 0)
        }) {
            let text = outcome
                .model
                .generate(sample, self.config.seed)
                .map_err(|error| self.invalid(&["net", "sample"], error))?;
            // A terminal would obey control characters.
            let text = text.replace(
                |character: char| character.is_control() && !character.is_whitespace(),
                "\u{fffd}",
            );
            println!("{text}");
            replace(&workspace.join("sample.txt"), |path| Ok(fs::write(path, &text)?))?;
        }
        Ok(outcome)
    }

    /// [Tests](Self::test) the job's net on the job's data.
    ///
    /// # Errors
    /// As [`net`](Self::net) and [`test`](Self::test).
    pub fn test_net(&self, from: Option<&Path>) -> Result<Metrics, JobError> {
        let data = self.net_data()?;
        self.test(self.net(&data)?, &data, from)
    }

    fn net_config(&self) -> Result<&NetConfig, JobError> {
        self.config.net.as_ref().ok_or_else(|| {
            self.invalid(&["net"], "the job has no `net`: add one, or give `train` a model")
        })
    }

    fn net_data(&self) -> Result<Data<SequenceBatch>, JobError> {
        self.net_config()?;
        self.data(|records, device| Ok(SequenceBatch::new(records, device)))
    }
}

/// The paths of the trained parameters that `grads` has nothing for.
fn without_gradient(net: &Net, grads: GradientsParams) -> Vec<String> {
    struct Reached(GradientsParams, Vec<ParamId>);
    impl ModuleVisitor for Reached {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.extend(self.0.remove::<D>(param.id).map(|_| param.id));
        }
    }
    let mut reached = Reached(grads, Vec::new());
    with_stand_ins(|| net.visit(&mut reached));
    let trained = listings(net).into_iter().filter(|listing| listing.role == Role::Trained);
    trained.filter(|listing| !reached.1.contains(&listing.id)).map(|listing| listing.path).collect()
}

/// What a resumed net must have in common with the saved one, besides its parameters.
fn identity(config: &NetConfig) -> Value {
    let layers = config.layers.iter().map(|layer| {
        let mut essence = LayerConfig { partition: None, ..layer.clone() };
        essence.params.values_mut().for_each(|param| param.init = None);
        (layer.name.clone(), json!(essence))
    });
    let order: Vec<_> = config.layers.iter().map(|layer| &layer.name).collect();
    json!({ "algorithm": config.algorithm, "layer": Map::from_iter(layers), "order": order })
}
