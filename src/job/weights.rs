//! Weights from model files and checkpoints.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::Path,
};

use burn::module::Module;
use serde::{Deserialize, Serialize};

use super::{Job, JobError, Metrics, export::replace};
use crate::{
    params::{Pack, outline, read_file},
    train::Checkpoint,
};

pub(super) const MODEL: &str = "model.bpk";
const RESULTS: &str = "results.json";

/// Which saved tensors have found a place in a model, by their paths. It displays as a few lines.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Matching {
    /// Those that were loaded.
    pub loaded: Vec<String>,
    /// The model's that no file has. They keep their values.
    pub missing: Vec<String>,
    /// The model's that a file has only in another shape. They keep their values too.
    pub misshapen: Vec<String>,
    /// The files' that the model does not have.
    pub unused: Vec<String>,
}

impl fmt::Display for Matching {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loaded {} pre-trained tensors", self.loaded.len())?;
        let lists = [
            ("not in the files", &self.missing),
            ("of another shape", &self.misshapen),
            ("not in the model", &self.unused),
        ];
        lists
            .iter()
            .filter(|(_, paths)| !paths.is_empty())
            .try_for_each(|(what, paths)| write!(f, "\n{what}: {paths:?}"))
    }
}

/// Loads the tensors that have the same path and shape in `model` and in one of Burn's model files
/// or a checkpoint folder. Later ones win.
///
/// # Errors
/// If one of them cannot be read, or has nothing for this model.
pub fn load_matching<M: Module>(
    model: M,
    sources: &[impl AsRef<Path>],
) -> Result<(M, Matching), JobError> {
    let (outline, mut found, mut passed_over) = (outline(&model), Pack::default(), BTreeSet::new());
    for source in sources {
        let (fitting, others): (BTreeMap<_, _>, BTreeMap<_, _>) =
            read(source.as_ref())?.tensors.into_iter().partition(|(path, stored)| {
                outline.get(path).is_some_and(|(_, shape)| shape == stored.data.shape())
            });
        if fitting.is_empty() {
            let (theirs, ours) = (others.keys().next(), outline.keys().next());
            let [theirs, ours] = [theirs, ours].map(|path| path.cloned().unwrap_or_default());
            return Err(JobError::at(source)(format!(
                "none of its tensors fits: it has paths like {theirs:?}, and the model like {ours:?}"
            )));
        }
        found.tensors.extend(fitting);
        passed_over.extend(others.into_keys());
    }
    let mut matching = Matching::default();
    for path in outline.into_keys() {
        match (found.tensors.contains_key(&path), passed_over.remove(&path)) {
            (true, _) => matching.loaded.push(path),
            (false, true) => matching.misshapen.push(path),
            (false, false) => matching.missing.push(path),
        }
    }
    matching.unused = passed_over.into_iter().collect();
    let last = sources.last().map_or(Path::new(""), AsRef::as_ref);
    Ok((found.load_into(model, true).map_err(JobError::at(last))?, matching))
}

fn read(source: &Path) -> Result<Pack, JobError> {
    if source.is_dir() {
        return Ok(Checkpoint::open(source)?.common_weights()?);
    }
    Pack::from_bytes(read_file(source).map_err(JobError::at(source))?).map_err(JobError::at(source))
}

/// What says that the workspace's model is final, and of which step.
#[derive(Serialize, Deserialize)]
struct Results<T> {
    step: usize,
    metrics: T,
}

impl Job {
    /// Gives `model` the weights of a model file or a checkpoint folder, and puts it in inference
    /// mode. By default they are the workspace's final model or, if the run is not finished, its
    /// newest checkpoint's.
    ///
    /// # Errors
    /// Unless they are exactly the model's tensors.
    pub fn restore<M: Module>(&self, model: M, from: Option<&Path>) -> Result<M, JobError> {
        let workspace = &self.config.workspace;
        let source = match from {
            Some(source) => source.into(),
            None => {
                let newest = if Checkpoint::any_in(workspace) {
                    Checkpoint::newest(workspace, |_| false)?
                } else {
                    Default::default()
                };
                newest.1.iter().for_each(|reason| eprintln!("skipped a checkpoint: {reason}"));
                let results = fs::read(workspace.join(RESULTS)).ok();
                let results = results.and_then(|bytes| {
                    serde_json::from_slice::<Results<serde::de::IgnoredAny>>(&bytes).ok()
                });
                let is_later = |newest: &Checkpoint| {
                    results.is_none_or(|results| results.step < newest.manifest.step)
                };
                newest
                    .0
                    .filter(is_later)
                    .map_or_else(|| workspace.join(MODEL), |newest| newest.folder)
            }
        };
        read(&source)?.load_into(model.valid(), false).map_err(JobError::at(source))
    }

    pub(super) fn save_results(&self, step: usize, metrics: &Metrics) -> Result<(), JobError> {
        let write = |path: &Path| {
            Ok(fs::write(path, serde_json::to_vec_pretty(&Results { step, metrics })?)?)
        };
        replace(&self.config.workspace.join(RESULTS), write)
    }
}
