//! The folders of a run's checkpoints, and the lock on them.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use burn::module::ParamId;

use super::{Checkpoint, CheckpointConfig, CheckpointError};
use crate::{comm::Team, train::TrainError};

const PARTIAL: &str = "partial";
/// The ranks of a job whose launcher was killed hold the lock for a moment longer.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// A workspace that this run has to itself.
pub(crate) struct Workspace {
    pub config: CheckpointConfig,
    /// Rank 0's. The system releases it however the process ends.
    _lock: Option<File>,
}

impl Workspace {
    /// All ranks call it together.
    pub fn open(team: &Team, config: &CheckpointConfig) -> Result<Self, TrainError> {
        config.check()?;
        let (root, token) = (&config.workspace, team.first(ParamId::new().val()).to_string());
        let lock = (team.rank() == 0).then(|| lock(root, &token)).transpose();
        let lock = lock.inspect_err(|error| team.fail(error))?;
        // Rank 0 has written its token by the time that all have answered.
        team.any(false);
        let sees_token = fs::read_to_string(root.join("lock")).is_ok_and(|text| text == token);
        if team.any(team.rank() > 0 && !sees_token) {
            return Err(CheckpointError::NotShared(root.clone()).into());
        }
        Ok(Self { config: config.clone(), _lock: lock })
    }

    /// The newest whole checkpoint, and why any newer ones were passed over. Those are cleared
    /// away by [`tidy`](Self::tidy), once it is known that the run goes ahead.
    pub fn newest(
        &self,
        team: &Team,
    ) -> Result<(Option<Checkpoint>, Vec<String>), CheckpointError> {
        let (ranks, rank) = (team.ranks(), team.rank());
        Checkpoint::newest(&self.config.workspace, |checkpoint| {
            // Each rank reads a part. All must learn the reason, so on a fault they read the whole.
            let is_faulty =
                checkpoint.is_none_or(|checkpoint| checkpoint.verify(rank, ranks).is_err());
            !team.any(is_faulty)
        })
    }

    /// Makes room for the checkpoints after `step`. Damaged ones are kept under another name.
    pub fn tidy(&self, step: usize) -> Result<(), CheckpointError> {
        let root = &self.config.workspace;
        remove_partial(root)?;
        for (_, folder) in complete(root)?.into_iter().filter(|(other, _)| *other > step) {
            let names = (1..).map(|number| folder.with_extension(format!("damaged-{number}")));
            let aside = { names }.find(|name| !name.exists()).expect("the names have no end");
            fs::rename(&folder, aside).map_err(CheckpointError::at(&folder))?;
        }
        Ok(())
    }
}

fn lock(root: &Path, token: &str) -> Result<File, CheckpointError> {
    fs::create_dir_all(checkpoints(root)).map_err(CheckpointError::at(root))?;
    let (path, start) = (root.join("lock"), Instant::now());
    let file = File::options().write(true).create(true).truncate(false).open(&path);
    let mut file = file.map_err(CheckpointError::at(&path))?;
    while let Err(refusal) = file.try_lock() {
        match refusal {
            TryLockError::Error(error) => return Err(CheckpointError::at(&path)(error)),
            _ if start.elapsed() > LOCK_PATIENCE => {
                return Err(CheckpointError::InUse(root.into()));
            }
            _ => thread::sleep(LOCK_PATIENCE / 100),
        }
    }
    let written = file.set_len(0).and_then(|()| file.write_all(token.as_bytes()));
    written.and_then(|()| file.sync_all()).map_err(CheckpointError::at(&path))?;
    Ok(file)
}

fn checkpoints(root: &Path) -> PathBuf {
    root.join("checkpoints")
}

/// Where a checkpoint is until it is complete.
pub(super) fn partial(root: &Path, step: usize) -> PathBuf {
    checkpoints(root).join(format!("step-{step}.{PARTIAL}"))
}

/// The folders `step-N` with the given ending, newest first.
fn list(root: &Path, ending: &str) -> Result<Vec<(usize, PathBuf)>, CheckpointError> {
    let folder = checkpoints(root);
    let entries = fs::read_dir(&folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let step = |entry: fs::DirEntry| {
        let step = entry
            .file_name()
            .to_str()?
            .strip_prefix("step-")?
            .strip_suffix(ending)?
            .parse()
            .ok()?;
        Some((step, entry.path()))
    };
    let mut found: Vec<_> =
        entries.map_err(CheckpointError::at(&folder))?.into_iter().filter_map(step).collect();
    found.sort_by(|one, other| other.cmp(one));
    Ok(found)
}

pub(super) fn complete(root: &Path) -> Result<Vec<(usize, PathBuf)>, CheckpointError> {
    list(root, "")
}

pub(super) fn incomplete(root: &Path) -> Result<Vec<(usize, PathBuf)>, CheckpointError> {
    list(root, &format!(".{PARTIAL}"))
}

pub(super) fn remove_partial(root: &Path) -> Result<(), CheckpointError> {
    incomplete(root)?
        .iter()
        .try_for_each(|(_, folder)| fs::remove_dir_all(folder).map_err(CheckpointError::at(folder)))
}

/// Writes a file through to the disk.
pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<(), CheckpointError> {
    let written = File::create(path)
        .and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    written.map_err(CheckpointError::at(path))
}

/// Makes a checkpoint count, and only then removes those beyond the newest `keep`.
pub(super) fn commit(root: &Path, step: usize, keep: usize) -> Result<(), CheckpointError> {
    // Only Unix can open a folder.
    let sync = |folder: &Path| if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) };
    let folder = partial(root, step);
    let renamed = sync(&folder).and_then(|()| fs::rename(&folder, folder.with_extension("")));
    renamed.and_then(|()| sync(&checkpoints(root))).map_err(CheckpointError::at(&folder))?;
    for (step, old) in complete(root)?.into_iter().skip(keep) {
        // Half removed under its own name, it would look damaged.
        let doomed = partial(root, step);
        fs::rename(&old, &doomed)
            .and_then(|()| fs::remove_dir_all(doomed))
            .map_err(CheckpointError::at(&old))?;
    }
    Ok(())
}
