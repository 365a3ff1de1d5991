//! Finds a checkpoint, checks it and reads its files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use burn::tensor::Bytes;

use super::{
    CheckpointError,
    manifest::{Envelope, FORMAT, MANIFEST, Manifest, checksum, weights_file},
    workspace,
};
use crate::params::Pack;

pub(crate) struct Checkpoint {
    pub folder: PathBuf,
    pub manifest: Manifest,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, CheckpointError> {
        let path = folder.join(MANIFEST);
        let text = fs::read_to_string(&path).map_err(CheckpointError::at(&path))?;
        let Envelope { format, checksum: expected, content } =
            serde_json::from_str(&text).map_err(CheckpointError::at(&path))?;
        if format > FORMAT {
            return Err(CheckpointError::Format {
                path: folder.into(),
                found: format,
                known: FORMAT,
            });
        }
        check(&path, content.get().as_bytes(), Some(&expected))?;
        let manifest = serde_json::from_str(content.get()).map_err(CheckpointError::at(&path))?;
        Ok(Self { folder: folder.into(), manifest })
    }

    /// Whether a workspace has any, whole or not.
    pub fn any_in(root: &Path) -> bool {
        workspace::complete(root).is_ok_and(|found| !found.is_empty())
    }

    /// The newest whole checkpoint of a workspace, and why any newer ones were passed over.
    /// `vouch` sees each that is tried, if its manifest can be read, and may spare it the check.
    pub fn newest(
        root: &Path,
        vouch: impl Fn(Option<&Self>) -> bool,
    ) -> Result<(Option<Self>, Vec<String>), CheckpointError> {
        let (mut newest, mut damaged) = (None, Vec::new());
        for (_, folder) in workspace::complete(root)? {
            let opened = Self::open(&folder);
            let is_whole = vouch(opened.as_ref().ok());
            match opened.and_then(|found| {
                if is_whole { Ok(found) } else { found.verify(0, 1).map(|()| found) }
            }) {
                Ok(found) => newest = Some(found),
                Err(error @ CheckpointError::Format { .. }) => return Err(error),
                Err(error) => damaged.push(error.to_string()),
            }
            if newest.is_some() {
                break;
            }
        }
        if newest.is_none() && !damaged.is_empty() {
            return Err(CheckpointError::AllDamaged(damaged));
        }
        let step = newest.as_ref().map_or(0, |newest| newest.manifest.step);
        let unfinished =
            workspace::incomplete(root)?.into_iter().filter(|(other, _)| *other > step);
        damaged.extend(
            unfinished.map(|(_, folder)| format!("{} was never finished", folder.display())),
        );
        Ok((newest, damaged))
    }

    /// Checks one of so many parts of the files.
    pub(super) fn verify(&self, part: usize, parts: usize) -> Result<(), CheckpointError> {
        self.manifest
            .files
            .keys()
            .skip(part)
            .step_by(parts)
            .try_for_each(|name| self.bytes(name).map(drop))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.manifest.files.contains_key(name)
    }

    pub(super) fn pack(&self, name: &str) -> Result<Pack, CheckpointError> {
        Pack::from_bytes(Bytes::from_bytes_vec(self.bytes(name)?))
            .map_err(CheckpointError::at(self.folder.join(name)))
    }

    /// The weights that a sync would give if it closed the round with a plain mean.
    pub fn common_weights(&self) -> Result<Pack, CheckpointError> {
        let Manifest { header, workers, .. } = &self.manifest;
        if !header.splits.is_empty() {
            return Pack::joined(
                (0..workers.len()).map(|worker| self.pack(&weights_file(worker))),
                &header.splits,
            );
        }
        let samples = self.manifest.workers.iter().map(|worker| worker.round.samples as f64);
        let files = samples.enumerate().map(|(worker, samples)| (weights_file(worker), samples));
        let wanted = files
            .enumerate()
            .filter(|(worker, (name, samples))| *worker == 0 || (*samples > 0.0 && self.has(name)));
        Pack::mean(wanted.map(|(_, (name, samples))| Ok((samples, self.pack(&name)?))))
    }

    fn bytes(&self, name: &str) -> Result<Vec<u8>, CheckpointError> {
        let path = self.folder.join(name);
        let bytes = fs::read(&path).map_err(CheckpointError::at(&path))?;
        check(&path, &bytes, self.manifest.files.get(name)).map(|()| bytes)
    }
}

fn check(path: &Path, bytes: &[u8], expected: Option<&String>) -> Result<(), CheckpointError> {
    let is_intact = expected == Some(&checksum(bytes));
    is_intact.then_some(()).ok_or("its checksum is wrong").map_err(CheckpointError::at(path))
}
