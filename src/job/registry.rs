//! What the names in a job file stand for.

use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

use burn::{
    optim::lr_scheduler::{
        DynLrScheduler, LrScheduler, LrSchedulerRecord, cosine::CosineAnnealingLrSchedulerConfig,
        module_lr_scheduler::ModuleLrScheduler, noam::NoamLrSchedulerConfig,
    },
    tensor::{Device, Tensor},
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Algorithm, Layer, NetConfig, Site,
    net::{algorithm, initializers, layers},
    source::AnySource,
};
use crate::{
    comm::Failure,
    data::{ChunkSource, Sequence},
    optim::Rule,
    settings::Choice,
};

type Made<T> = Result<T, Failure>;

/// Maps names to layers, update rules, schedules, initializers, data sources and step algorithms.
///
/// Each entry is a function from its settings, a type of yours that Serde reads from the file. Give
/// that type `#[serde(deny_unknown_fields)]`, so that typing errors are refused. An entry replaces
/// any of its name, except the rules, curves and sources that [`JobConfig`](super::JobConfig) has as variants.
///
/// ```
/// use burn_convoy::job::{Layer, Registry};
///
/// #[derive(serde::Deserialize)]
/// #[serde(deny_unknown_fields)]
/// struct Power {
///     exponent: f64,
/// }
///
/// let registry = Registry::new().layer("power", |Power { exponent }, site| {
///     let [_] = site.inputs()?;
///     Ok(Layer::stateless(move |inputs, _| Ok(inputs[0].rows()?.powf_scalar(exponent).into())))
/// });
/// ```
#[derive(Clone)]
pub struct Registry {
    pub(super) layers: Shelf<MakeLayer>,
    pub(super) rules: Shelf<MakeRule>,
    pub(super) schedules: Shelf<MakeSchedule>,
    pub(super) initializers: Shelf<MakeValues>,
    pub(super) sources: Shelf<MakeSource>,
    pub(super) algorithms: Shelf<MakeAlgorithm>,
}

type MakeLayer = dyn Fn(&Choice, &Site) -> Made<Layer> + Send + Sync;
type MakeRule = dyn Fn(&Choice) -> Made<Rule> + Send + Sync;
type MakeSchedule = dyn Fn(&Choice, f64) -> Made<DynLrScheduler> + Send + Sync;
type MakeSource = dyn Fn(&Choice, &Path) -> Made<AnySource> + Send + Sync;
type MakeValues = dyn Fn(&Choice, &[usize], &Device) -> Made<Tensor<1>> + Send + Sync;
type MakeAlgorithm = dyn Fn(&Choice, &NetConfig) -> Made<Arc<dyn Algorithm>> + Send + Sync;

pub(super) struct Shelf<F: ?Sized>(&'static str, BTreeMap<String, Arc<F>>);

impl<F: ?Sized> Shelf<F> {
    fn of(kind: &'static str) -> Self {
        Self(kind, BTreeMap::new())
    }

    /// `built_in` are the other names that would have done.
    pub fn get(&self, choice: &Choice, built_in: &[&str]) -> Made<&F> {
        self.1.get(&choice.name).map(Arc::as_ref).ok_or_else(|| {
            let names: Vec<_> =
                built_in.iter().copied().chain(self.1.keys().map(String::as_str)).collect();
            format!(
                "unknown {} `{}`, expected one of `{}`",
                self.0,
                choice.name.escape_debug(),
                names.join("`, `")
            )
            .into()
        })
    }
}

impl<F: ?Sized> Clone for Shelf<F> {
    fn clone(&self) -> Self {
        Self(self.0, self.1.clone())
    }
}

fn settings<C: DeserializeOwned>(choice: &Choice) -> Made<C> {
    // The key, where there is one, comes on a line of its own.
    let reworded = |error: toml::de::Error| {
        error
            .to_string()
            .trim_end()
            .replace('\n', " ")
            .replace("there are no fields", "and it has no settings of its own")
    };
    Ok(choice.read().map_err(reworded)?)
}

impl Registry {
    /// With all that is built in.
    pub fn new() -> Self {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Cosine {
            end: usize,
            #[serde(default)]
            final_rate: f64,
        }
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Noam {
            warm_up: usize,
            model_size: usize,
        }
        let empty = Self {
            layers: Shelf::of("layer type"),
            rules: Shelf::of("rule"),
            schedules: Shelf::of("curve"),
            initializers: Shelf::of("initializer"),
            sources: Shelf::of("source"),
            algorithms: Shelf::of("algorithm"),
        };
        algorithm::register(initializers::register(layers::register(empty)))
            .schedule("cosine", |Cosine { end, final_rate }, rate| {
                Ok(Base(
                    CosineAnnealingLrSchedulerConfig::new(rate, end)
                        .with_min_lr(final_rate)
                        .init()?,
                ))
            })
            .schedule("noam", |Noam { warm_up, model_size }, rate| {
                Ok(Base(
                    NoamLrSchedulerConfig::new(rate)
                        .with_warmup_steps(warm_up)
                        .with_model_size(model_size)
                        .init()?,
                ))
            })
    }

    /// Adds a layer type. An error of `make` is reported with the layer's name and line.
    #[must_use]
    pub fn layer<C: DeserializeOwned>(
        mut self,
        name: &str,
        make: impl Fn(C, &Site) -> Made<Layer> + Send + Sync + 'static,
    ) -> Self {
        self.layers
            .1
            .insert(name.into(), Arc::new(move |choice, site| make(settings(choice)?, site)));
        self
    }

    /// Adds an update rule, which [`Rule::custom`] makes.
    #[must_use]
    pub fn rule<C: DeserializeOwned>(
        mut self,
        name: &str,
        make: impl Fn(C) -> Made<Rule> + Send + Sync + 'static,
    ) -> Self {
        self.rules.1.insert(name.into(), Arc::new(move |choice| make(settings(choice)?)));
        self
    }

    /// Adds a curve of the schedule, by steps. `make` also gets the job's rate.
    #[must_use]
    pub fn schedule<C: DeserializeOwned, S: LrScheduler + 'static>(
        mut self,
        name: &str,
        make: impl Fn(C, f64) -> Made<S> + Send + Sync + 'static,
    ) -> Self {
        self.schedules.1.insert(
            name.into(),
            Arc::new(move |choice, rate| Ok(make(settings(choice)?, rate)?.into())),
        );
        self
    }

    /// Adds an initializer. `make` gets a parameter's shape, and gives its values in row-major order.
    #[must_use]
    pub fn initializer<C: DeserializeOwned>(
        mut self,
        name: &str,
        make: impl Fn(C, &[usize], &Device) -> Made<Tensor<1>> + Send + Sync + 'static,
    ) -> Self {
        self.initializers.1.insert(
            name.into(),
            Arc::new(move |choice, shape, device| make(settings(choice)?, shape, device)),
        );
        self
    }

    /// Adds a data source, whose records a [`SequenceBuilder`](crate::data::SequenceBuilder) makes.
    /// `open` also gets the job's data folder.
    #[must_use]
    pub fn source<C: DeserializeOwned, S: ChunkSource<Item = Sequence>>(
        mut self,
        name: &str,
        open: impl Fn(C, &Path) -> Made<S> + Send + Sync + 'static,
    ) -> Self {
        self.sources.1.insert(
            name.into(),
            Arc::new(move |choice, folder| Ok(AnySource::new(open(settings(choice)?, folder)?))),
        );
        self
    }

    /// Adds a step algorithm.
    #[must_use]
    pub fn algorithm<C: DeserializeOwned, A: Algorithm>(
        mut self,
        name: &str,
        make: impl Fn(C, &NetConfig) -> Made<A> + Send + Sync + 'static,
    ) -> Self {
        self.algorithms.1.insert(
            name.into(),
            Arc::new(move |choice, net| Ok(Arc::new(make(settings(choice)?, net)?))),
        );
        self
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}

/// Burn's configs give a schedule for a whole module, even if it has no groups.
#[derive(Clone)]
struct Base(ModuleLrScheduler);

impl LrScheduler for Base {
    fn step(&mut self) -> f64 {
        self.0.step().base()
    }

    fn to_record(&self) -> LrSchedulerRecord {
        self.0.to_record()
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        self.0 = self.0.clone().load_record(record);
    }
}
