//! A job's updater and schedule, with its groups of parameters.

use std::collections::BTreeMap;

use burn::{
    module::{Module, ParamGroup},
    optim::lr_scheduler::{
        DynLrScheduler, LrScheduler, LrSchedulerRecord, module_lr_scheduler::ModuleLrScheduler,
    },
};

use super::{GroupConfig, Job, JobError};
use crate::{
    data::BlockLoader,
    optim::{Clock, Curve, Rule, Updater, UpdaterConfig},
    params::outline,
    settings::Variants,
};

impl Job {
    pub(super) fn optimizer<B: 'static>(
        &self,
        model: &impl Module,
        own_groups: &[GroupConfig],
        loader: Option<&BlockLoader<B>>,
    ) -> Result<(Updater, ModuleLrScheduler), JobError> {
        let schedule =
            |scale| Ok::<_, JobError>(Scaled(self.schedule(loader, loader.is_some())?, scale));
        let common = self.updater()?;
        let mut updater = common.init().map_err(self.refused("updater"))?;
        let mut rates = ModuleLrScheduler::new(schedule(1.0)?);
        for ([rate, decay], paths) in self.scales(model, own_groups)? {
            let own = UpdaterConfig {
                clip_norm: None,
                average: None,
                ..common.with_decay_times(f64::from_bits(decay))
            };
            let members = ParamGroup::from_paths(paths);
            updater = updater.with_group(members.clone(), &own).map_err(self.refused("groups"))?;
            rates = rates.with_group(members, schedule(f64::from_bits(rate))?);
        }
        Ok((updater, rates))
    }

    /// The paths of the parameters in any group, by the bits of their factors on rate and decay.
    fn scales(
        &self,
        model: &impl Module,
        own_groups: &[GroupConfig],
    ) -> Result<BTreeMap<[u64; 2], Vec<String>>, JobError> {
        let (groups, paths) = (
            || own_groups.iter().chain(&self.config.groups),
            Vec::from_iter(outline(model).into_keys()),
        );
        let holds = |module: &str, path: &str| {
            path.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        if let Some(wanted) = groups()
            .flat_map(|group| &group.paths)
            .find(|wanted| !paths.iter().any(|path| holds(wanted, path)))
        {
            let example = paths.first().cloned().unwrap_or_default();
            return Err(self.invalid(
                &["groups", "paths"],
                format!("the model has nothing at {wanted:?}: its paths are like {example:?}"),
            ));
        }
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for path in paths {
            let matching =
                groups().filter(|group| group.paths.iter().any(|module| holds(module, &path)));
            let scales = matching
                .map(|group| [group.rate_scale, group.decay_scale])
                .reduce(|one, other| [one[0] * other[0], one[1] * other[1]]);
            if let Some(scales) = scales {
                members.entry(scales.map(f64::to_bits)).or_default().push(path);
            }
        }
        Ok(members)
    }

    /// With its rule looked up.
    pub(super) fn updater(&self) -> Result<UpdaterConfig, JobError> {
        let rule = self
            .config
            .updater
            .rule
            .resolved(|choice| self.registry.rules.get(choice, Rule::names())?(choice));
        Ok(UpdaterConfig {
            rule: rule.map_err(|error| self.faulty(&["updater", "rule"], error))?,
            ..self.config.updater.clone()
        })
    }

    /// One that `follows` a loader need not be told the size of a step or of an epoch.
    pub(super) fn schedule<B: 'static>(
        &self,
        loader: Option<&BlockLoader<B>>,
        follows: bool,
    ) -> Result<DynLrScheduler, JobError> {
        let mut config = self.config.schedule.clone();
        if let Curve::Registered(choice) = &config.curve {
            if config.clock != Clock::Steps {
                return Err(self.invalid(
                    &["schedule", "clock"],
                    "a registered curve runs on steps: leave out `clock`",
                ));
            }
            let made = self
                .registry
                .schedules
                .get(choice, Curve::names())
                .and_then(|make| make(choice, config.rate));
            return made.map_err(|error| self.faulty(&["schedule", "curve"], error));
        }
        if let (Clock::Samples { per_step: size @ 0 } | Clock::Epochs { steps: size @ 0 }, true) =
            (&mut config.clock, follows)
        {
            *size = 1;
        }
        let schedule = config.init().map_err(self.refused("schedule"))?;
        Ok(loader.into_iter().fold(schedule, |schedule, loader| schedule.following(loader)).into())
    }
}

#[derive(Clone)]
struct Scaled(DynLrScheduler, f64);

impl LrScheduler for Scaled {
    fn step(&mut self) -> f64 {
        self.0.step() * self.1
    }

    fn to_record(&self) -> LrSchedulerRecord {
        self.0.to_record()
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        self.0 = self.0.clone().load_record(record);
    }
}
