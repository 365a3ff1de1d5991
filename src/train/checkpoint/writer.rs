//! Writes checkpoints behind the training.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
};

use burn::{module::Module, store::RecordError};
use parking_lot::Mutex;

use super::{
    CheckpointConfig, CheckpointError, Header, Place, WorkerState, Workspace,
    manifest::{
        Envelope, FORMAT, MANIFEST, Manifest, OUTER, checksum, file_checksum, memory_file,
        optimizer_file, weights_file,
    },
    workspace,
};
use crate::{
    comm::{Comm, Failure, Line, Post, WorkerError},
    panics::catch_panic,
    params::{Buffer, Pack, Stored, Stream, detached, download, for_other_threads},
    sync::Snapshot,
    train::{Moment, TrainError, worker::Worker},
};

pub(crate) struct Writer {
    pub config: CheckpointConfig,
    header: Header,
    /// The step of the last checkpoint, and the thread that may still be writing it.
    last: Mutex<(usize, Option<JoinHandle<()>>)>,
    failure: Arc<Mutex<Option<TrainError>>>,
}

/// What one worker hands over.
struct Share {
    worker: usize,
    state: WorkerState,
    files: Vec<(String, Save)>,
}

/// Writes a file through to the disk.
type Save = Box<dyn FnOnce(&Path) -> Result<(), RecordError> + Send>;
/// A rank's workers, and the checksums of its files.
type Receipt = (Vec<WorkerState>, BTreeMap<String, String>);

impl Writer {
    /// For a run that is at `step`.
    pub fn new(workspace: &Workspace, header: Header, step: usize) -> Self {
        Self {
            config: workspace.config.clone(),
            header,
            last: Mutex::new((step, None)),
            failure: Arc::default(),
        }
    }

    /// If so, [`finish`](Self::finish) has the error.
    pub fn has_failed(&self) -> bool {
        self.failure.lock().is_some()
    }

    /// All workers call it in a pause. It waits only for the checkpoint before this one.
    pub fn save<M: Module + 'static>(
        &self,
        comm: &Comm,
        worker: &Worker<M>,
        place: Place,
        at: Moment,
        owes_review: bool,
    ) -> Result<(), Failure> {
        let Snapshot { round, has_weights, optimizers, outer } =
            for_other_threads(|| worker.synced.snapshot(comm));
        let mut files: Vec<(_, Save)> = Vec::new();
        if has_weights {
            // The first copy applies the statistics that Burn has parked, on the worker's own stream.
            let model = worker.model.valid();
            let model = for_other_threads(|| model.valid());
            // A record reads a GPU only when it is written, and `model` keeps steps off its memory until then.
            let save = move |path: &Path| model.clone().into_record().save(path);
            files.push((weights_file(comm.worker()), Box::new(save)));
        }
        if let Some(memory) = worker.memory.map(|memory| (memory.save)(&worker.model)) {
            files.push((memory_file(comm.worker()), Box::new(|path| memory.save(path))));
        }
        for (holder, updater) in optimizers {
            files.push((
                optimizer_file(holder),
                Box::new(move |path| updater.to_record().save(path)),
            ));
        }
        if outer.iter().any(|buffers| !buffers.is_empty()) {
            files.push((OUTER.into(), Box::new(|path| outer_pack(outer).save(path))));
        }
        let schedule = Pack::from_bytes(worker.schedule.to_record().into_bytes()?)?.scalars;
        let state = WorkerState { round, samples: worker.samples, schedule, place };

        let (post, epoch_steps) = (comm.team.post(), (at.step - worker.first_step) as u64);
        comm.hand_in(Share { worker: comm.worker(), state, files }, |shares| {
            let (step, thread) = &mut *self.last.lock();
            thread.take().map(JoinHandle::join);
            if self.has_failed() || std::mem::replace(step, at.step) == at.step {
                return;
            }
            let (header, workers, files) = (self.header.clone(), Vec::new(), BTreeMap::new());
            let manifest = Manifest {
                step: at.step,
                epochs: at.epochs,
                epoch_steps,
                owes_review,
                header,
                workers,
                files,
            };
            let (config, failure) = (self.config.clone(), self.failure.clone());
            let stream = Stream::lease();
            *thread = Some(thread::spawn(move || {
                let written = catch_panic(|| stream.run(|| write(post, &config, manifest, shares)));
                let panicked =
                    |message| Err(CheckpointError::at(&config.workspace)(message).into());
                if let Err(error) = written.unwrap_or_else(panicked) {
                    post.fail(&error);
                    // A full disk gets its space back.
                    drop(workspace::remove_partial(&config.workspace));
                    *failure.lock() = Some(error);
                }
            }));
        })?;
        // No server may take a step before its state has been handed over.
        Ok(comm.barrier()?)
    }

    /// Waits until the last checkpoint is safe.
    pub fn finish(&self) -> Result<(), TrainError> {
        self.last.lock().1.take().map(JoinHandle::join);
        self.failure.lock().take().map_or(Ok(()), Err)
    }
}

impl Drop for Writer {
    /// A run that fails still gets the checkpoint that it has taken.
    fn drop(&mut self) {
        drop(self.finish());
    }
}

fn write(
    post: Post,
    config: &CheckpointConfig,
    mut manifest: Manifest,
    shares: Vec<Share>,
) -> Result<(), TrainError> {
    let folder = workspace::partial(&config.workspace, manifest.step);
    fs::create_dir_all(&folder).map_err(CheckpointError::at(&folder))?;
    for Share { worker, state, files } in shares {
        manifest.workers.push(state);
        for (name, save) in files {
            let checksum = write_finite(&folder.join(&name), save, worker)?;
            manifest.files.insert(name, checksum);
        }
    }
    if post.rank() > 0 {
        post.write(Line::Receipts, 0, &(manifest.workers, manifest.files));
        return Ok(());
    }
    for rank in 1..post.ranks() {
        let (workers, files): Receipt = post.read(Line::Receipts, rank);
        manifest.workers.extend(workers);
        manifest.files.extend(files);
    }
    let path = folder.join(MANIFEST);
    let text = serde_json::value::to_raw_value(&manifest).and_then(|content| {
        serde_json::to_vec_pretty(&Envelope {
            format: FORMAT,
            checksum: checksum(content.get().as_bytes()),
            content,
        })
    });
    workspace::write(&path, &text.map_err(CheckpointError::at(&path))?)?;
    Ok(workspace::commit(&config.workspace, manifest.step, config.keep)?)
}

/// Gives the file's checksum.
fn write_finite(path: &Path, save: Save, worker: usize) -> Result<String, TrainError> {
    // A record shows its tensors only in its file, and reading that back takes no memory.
    let pack = save(path).and_then(|()| Pack::open(path)).map_err(CheckpointError::at(path))?;
    if let Some(parameter) = pack.first_not_finite() {
        return Err(WorkerError::NotFinite { worker, parameter: parameter.into() }.into());
    }
    Ok(file_checksum(path).map_err(CheckpointError::at(path))?)
}

fn outer_pack(outer: Vec<Vec<Buffer>>) -> Pack {
    let mut pack = Pack::default();
    pack.scalars.insert("buffers".into(), outer.len().into());
    for (buffer, slots) in outer.into_iter().enumerate() {
        let named = download(slots)
            .into_iter()
            .enumerate()
            .map(|(slot, data)| (format!("{buffer}.{slot}"), Stored { id: None, data }));
        pack.tensors.extend(named);
    }
    pack
}

/// The inverse of [`outer_pack`].
pub(super) fn outer_buffers(mut pack: Pack) -> Vec<Vec<Buffer>> {
    let buffers =
        pack.scalars.get("buffers").and_then(|&count| count.try_into().ok()).unwrap_or(0_usize);
    let slots = |buffer| {
        (0..)
            .map_while(|slot| {
                Some(Buffer::Host(detached(
                    &pack.tensors.remove(&format!("{buffer}.{slot}"))?.data,
                )))
            })
            .collect()
    };
    (0..buffers).map(slots).collect()
}
