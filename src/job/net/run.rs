//! Jobs whose model is the net in their file.

use std::{fs, path::Path};

use burn::{module::Module, train::InferenceStep};

use super::{Net, NetConfig, SampleConfig, build::build};
use crate::{
    data::{SequenceBatch, one_record},
    job::{Data, Job, JobError, Metrics, Outcome, Scored, driver::Extras, export::replace},
    panics::catch_panic,
    params::{device, replica},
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
        let record = one_record(&*data.train, &device.clone().inner()).iter().next();
        let record = record
            .map_or(Err("there is none".into()), |record| record.map_err(|error| error.to_string()))
            .map_err(|error| {
                self.invalid(
                    &["data", "train"],
                    format!("cannot read the first training record: {error}"),
                )
            })?;
        device.seed(self.config.seed);
        let net =
            build(config, &self.registry, &record, &device).map_err(
                |(layer, error)| match layer {
                    Some(layer) => {
                        self.faulty(&["net", layer], format!("layer {layer:?}: {error}"))
                    }
                    None => self.faulty(&["net", "algorithm"], error),
                },
            )?;

        // What only a whole step shows is found now too, on a copy.
        let trial = || {
            let (copy, batch) =
                (replica(&net), SequenceBatch::new(record.sequences().to_vec(), &device));
            net.graph.algorithm.train(&copy, &batch)?;
            net.graph.algorithm.test(&copy.valid(), &record)?;
            if self.config.predictions && copy.valid().step(record.clone()).predictions().is_empty()
            {
                return Err("`predictions` are what `output` layers write: add one".into());
            }
            config.sample.iter().try_for_each(|sample| {
                net.generate(&SampleConfig { length: 1, ..sample.clone() }, 0).map(drop)
            })
        };
        catch_panic(trial)
            .unwrap_or_else(|message| Err(message.into()))
            .map_err(|error| self.faulty(&["net"], error))?;
        Ok(net)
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
            description: Some(identity(config, &net)),
            draw: Some(&draw),
        };
        let outcome = self.train_with(net, &data, extras)?;
        if let Some(sample) = config.sample.as_ref().filter(|_| {
            outcome.is_finished && crate::Process::current().is_ok_and(|process| process.rank == 0)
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

/// What a resumed net must have in common with the saved one, besides its parameters.
fn identity(config: &NetConfig, net: &Net) -> serde_json::Value {
    let layers = net.graph.nodes.iter().map(|node| {
        let sources: Vec<_> =
            node.sources.iter().map(|&source| &net.graph.nodes[source].name).collect();
        (node.name.clone(), format!("{} of {sources:?}", node.kind).into())
    });
    serde_json::json!({ "algorithm": config.algorithm.name, "layer": serde_json::Map::from_iter(layers) })
}
