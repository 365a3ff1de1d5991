//! Reads and checks a job, and finds the line that a fault is on.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
};

use burn::tensor::Device;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{JobConfig, JobError, Length, Registry};
use crate::{
    Process,
    comm::Team,
    open_device,
    optim::{Limit, UpdaterError},
    train::SyncMethod,
};

/// Far above any job that a person writes.
const MAX_BYTES: u64 = 16 << 20;

/// A checked [`JobConfig`], ready to [`train`](Self::train) and [`test`](Self::test).
#[derive(Clone, Debug)]
pub struct Job {
    /// It may be changed, and is checked again before any work.
    pub config: JobConfig,
    pub(super) registry: Registry,
    /// The file and its text.
    source: Option<(PathBuf, String)>,
}

impl JobConfig {
    /// Checks the job.
    ///
    /// # Errors
    /// If a setting is out of range, or the topology cannot be laid out over the ranks at hand.
    pub fn init(&self) -> Result<Job, JobError> {
        self.init_with(Registry::new())
    }

    /// As [`init`](Self::init), with your own names.
    ///
    /// # Errors
    /// As that.
    pub fn init_with(&self, registry: Registry) -> Result<Job, JobError> {
        let job = Job { config: self.clone(), registry, source: None };
        job.check().map(|()| job)
    }
}

impl Job {
    /// Reads a TOML file of up to 16 MiB. Its relative paths start at its own folder.
    ///
    /// # Errors
    /// As [`JobConfig::init`], or if a key is unknown. The error has the line.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, JobError> {
        Self::load_with(path, Registry::new())
    }

    /// As [`load`](Self::load), with your own names.
    ///
    /// # Errors
    /// As that.
    pub fn load_with(path: impl AsRef<Path>, registry: Registry) -> Result<Self, JobError> {
        let path = path.as_ref();
        if fs::metadata(path).map_err(JobError::at(path))?.len() > MAX_BYTES {
            return Err(JobError::at(path)("a job file has at most 16 MiB"));
        }
        let text = fs::read_to_string(path).map_err(JobError::at(path))?;
        let mut config: JobConfig = toml::from_str(&text).map_err(|error| JobError::Invalid {
            place: Some((path.into(), line(&text, error.span().map_or(0, |span| span.start)))),
            problem: error.message().into(),
        })?;
        let folder = std::path::absolute(path).map_err(JobError::at(path))?.with_file_name("");
        let paths =
            config.pretrained.iter_mut().chain(config.data.as_mut().map(|data| &mut data.folder));
        paths.chain([&mut config.workspace]).for_each(|path| *path = folder.join(&*path));
        let job = Self { config, registry, source: Some((path.into(), text)) };
        job.check().map(|()| job)
    }

    /// The first of the job's devices, or else Burn's default one. Create the model on it.
    ///
    /// # Errors
    /// If one of them is absent.
    pub fn device(&self) -> Result<Device, JobError> {
        let default = || open_device("default").map_err(|error| self.invalid(&["devices"], error));
        self.devices()?.into_iter().next().map_or_else(default, Ok)
    }

    pub(super) fn devices(&self) -> Result<Vec<Device>, JobError> {
        let open =
            |name: &String| open_device(name).map_err(|error| self.invalid(&["devices"], error));
        self.config.devices.iter().map(open).collect()
    }

    pub(super) fn check(&self) -> Result<(), JobError> {
        let config = &self.config;
        let (Length::Steps(length) | Length::Epochs(length)) = config.length;
        for (key, value) in
            [("length", length), ("accumulate", config.accumulate), ("keep", config.keep)]
        {
            Limit::Positive.check(key, value as f64).map_err(self.refused(key))?;
        }
        let events = [config.display, config.validate, config.test, config.checkpoint];
        for (key, every) in ["display", "validate", "test", "checkpoint"].into_iter().zip(events) {
            every.check().map_err(self.refused(key))?;
        }
        for group in &config.groups {
            let rate = Limit::NotNegative.check("rate_scale", group.rate_scale);
            rate.and(Limit::NotNegative.check("decay_scale", group.decay_scale))
                .map_err(self.refused("groups"))?;
        }
        let updater = self.updater()?.init().map_err(self.refused("updater"))?;
        self.schedule::<()>(None, true)?;
        config.sync.check(&updater).map_err(self.refused("sync"))?;
        Team::check_size(config.sync.workers)
            .map_err(|error| self.invalid(&["sync", "workers"], error))?;
        if let SyncMethod::Servers(topology) = &config.sync.method {
            topology
                .check(Process::current()?.ranks, config.sync.workers)
                .map_err(self.refused("sync"))?;
        }
        self.devices().map(drop)
    }

    /// Points at the setting that the error names, within the top-level `key`.
    pub(super) fn refused(&self, key: &str) -> impl FnOnce(UpdaterError) -> JobError {
        move |error| self.invalid(&[key, error.setting()], error)
    }

    /// As [`invalid`](Self::invalid), and then at the first key that the problem has in backticks.
    pub(super) fn faulty(&self, keys: &[&str], problem: impl Display) -> JobError {
        let problem = problem.to_string();
        let named = problem.split('`').nth(1).into_iter().flat_map(|path| path.split('.'));
        self.invalid(&keys.iter().copied().chain(named).collect::<Vec<_>>(), &problem)
    }

    /// Points at the last of `keys` that the file has. Each lies at any depth within the one before.
    pub(super) fn invalid(&self, keys: &[&str], problem: impl Display) -> JobError {
        let place = self.source.as_ref().and_then(|(path, text)| {
            let root = DeTable::parse(text).ok()?;
            let (key, mut value) =
                root.get_ref().iter().find(|(key, _)| key.get_ref() == keys[0])?;
            let mut offset = key.span().start;
            for found in &keys[1..] {
                (offset, value) = find(value, found).unwrap_or((offset, value));
            }
            Some((path.clone(), line(text, offset)))
        });
        JobError::Invalid { place, problem: problem.to_string() }
    }
}

type Found<'a, 'b> = Option<(usize, &'a Spanned<DeValue<'b>>)>;

/// The last layer of that name, or else the first such key.
fn find<'a, 'b>(within: &'a Spanned<DeValue<'b>>, wanted: &str) -> Found<'a, 'b> {
    let layers = within.get_ref().get("layers").and_then(|layers| layers.get_ref().as_array());
    let named = layers.into_iter().flatten().rev().find_map(|layer| {
        let name = layer.get_ref().get("name")?;
        (name.get_ref().as_str() == Some(wanted)).then(|| (name.span().start, layer))
    });
    named.or_else(|| match within.get_ref() {
        DeValue::Table(table) => {
            let here = table
                .iter()
                .find(|(key, _)| key.get_ref() == wanted)
                .map(|(key, value)| (key.span().start, value));
            here.or_else(|| table.values().find_map(|value| find(value, wanted)))
        }
        DeValue::Array(values) => values.iter().find_map(|value| find(value, wanted)),
        _ => None,
    })
}

fn line(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
