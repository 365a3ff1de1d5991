//! Finds a checkpoint, checks it and reads its files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{
    CheckpointError,
    manifest::{Envelope, FORMAT, MANIFEST, Manifest, checksum, file_checksum, weights_file},
    workspace,
};
use crate::{
    params::{Pack, read_file},
    sync::SyncMethod,
};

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
        check(&path, &checksum(content.get().as_bytes()), Some(&expected))?;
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
        for (name, expected) in self.manifest.files.iter().skip(part).step_by(parts) {
            let path = self.folder.join(name);
            check(
                &path,
                &file_checksum(&path).map_err(CheckpointError::at(&path))?,
                Some(expected),
            )?;
        }
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.manifest.files.contains_key(name)
    }

    pub(super) fn pack(&self, name: &str) -> Result<Pack, CheckpointError> {
        let path = self.folder.join(name);
        let bytes = read_file(&path).map_err(CheckpointError::at(&path))?;
        check(&path, &checksum(&bytes), self.manifest.files.get(name))?;
        Pack::from_bytes(bytes).map_err(CheckpointError::at(&path))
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
        // Elastic replicas differ even between two rounds.
        let weighs_alike = header.identity.get("sync method") == SyncMethod::elastic().name()
            && self.manifest.epoch_steps > 0
            && workers.iter().all(|worker| worker.round.samples == 0);
        let samples =
            workers.iter().map(|worker| worker.round.samples.max(weighs_alike.into()) as f64);
        let files = samples.enumerate().map(|(worker, samples)| (weights_file(worker), samples));
        let wanted = files
            .enumerate()
            .filter(|(worker, (name, samples))| *worker == 0 || (*samples > 0.0 && self.has(name)));
        Pack::mean(wanted.map(|(_, (name, samples))| Ok((samples, self.pack(&name)?))))
    }
}

fn check(path: &Path, found: &String, expected: Option<&String>) -> Result<(), CheckpointError> {
    let is_intact = expected == Some(found);
    is_intact.then_some(()).ok_or("its checksum is wrong").map_err(CheckpointError::at(path))
}
