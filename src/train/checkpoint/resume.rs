//! Takes a checkpoint to the workers at hand, who may be more or fewer than those who wrote it.

use std::{collections::BTreeMap, fmt, sync::Arc};

use burn::{module::Module, optim::lr_scheduler::LrSchedulerRecord};

use super::{
    Checkpoint, CheckpointError, Header, Place, WorkerState,
    manifest::{Manifest, OUTER, memory_file, optimizer_file, weights_file},
    writer::outer_buffers,
};
use crate::{
    comm::{Comm, Failure},
    data::{BatchSize, BlockLoader},
    optim::SavedState,
    params::{Listing, Pack, listings},
    sync::{Holder, Restored, Round},
    train::worker::Worker,
};

/// How a run has started, given what was in its workspace. It displays as a line for each fact.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resumed {
    /// That of the checkpoint, or 0 for a fresh run.
    pub step: usize,
    /// Why newer checkpoints were passed over.
    pub skipped: Vec<String>,
    /// The settings that have changed, and what follows from another number of workers.
    pub changes: Vec<String>,
}

impl fmt::Display for Resumed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.skipped.iter().try_for_each(|reason| writeln!(f, "skipped a checkpoint: {reason}"))?;
        match self.step {
            0 => write!(f, "starting afresh")?,
            step => write!(f, "resuming from step {step}")?,
        }
        self.changes.iter().try_for_each(|change| write!(f, "\n{change}"))
    }
}

/// A checkpoint that has been found to be of this run.
pub(crate) struct Resumption {
    pub checkpoint: Checkpoint,
    /// Each worker's state. For other workers than the saved ones, it is that of a closed round.
    pub workers: Vec<WorkerState>,
    keeps_workers: bool,
    pub changes: Vec<String>,
}

impl Resumption {
    /// Changes `header` where the run keeps what it had.
    pub fn new<B: 'static>(
        checkpoint: Checkpoint,
        header: &mut Header,
        workers: usize,
        loader: Option<&BlockLoader<B>>,
    ) -> Result<Self, CheckpointError> {
        let (saved, states) = (&checkpoint.manifest.header, &checkpoint.manifest.workers);
        let (mut differences, mut changes) =
            (header.identity.differences(&saved.identity), header.free.differences(&saved.free));
        if let Some((old, new)) =
            outer_rule(saved).zip(outer_rule(header)).filter(|(old, new)| old != new)
        {
            differences.push(format!("the outer rule was {old}, and is {new}"));
        }
        let keeps_workers = (header.trainers, workers) == (saved.trainers, states.len())
            && header.splits.keys().eq(saved.splits.keys());
        let mut reading = states[..saved.trainers].iter().filter(|state| !state.place.is_spent);
        let leader = reading.next().unwrap_or(&states[0]);
        if let Some((loader, state)) = loader.zip(leader.place.loader) {
            differences.extend(
                loader
                    .resized(loader.batch_size())
                    .load_state(&state)
                    .err()
                    .map(|error| error.to_string()),
            );
        }
        if let Some(((size, global), (saved_size, saved_global))) =
            header.batch.as_mut().zip(saved.batch)
        {
            if *size != saved_size && (size.unit, *global) != (saved_size.unit, saved_global) {
                differences.push(format!(
                    "the batch size was {}, and is {}",
                    shown(saved_size),
                    shown(*size)
                ));
            }
            *global = saved_global;
        }
        if !keeps_workers {
            let (old, new) = (saved.trainers, header.trainers);
            let offset = |state: &WorkerState| {
                state.place.loader.map(|place| (place.epoch(), place.offset()))
            };
            match header.batch {
                None => differences.push(format!(
                    "there were {old} workers, and only a `BlockLoader` can be dealt out to {new}"
                )),
                Some(_) if reading.any(|state| offset(state) != offset(leader)) => {
                    differences.push(format!("its {old} workers stand at different records, so they must finish the epoch"));
                }
                Some(_) if old == new => {}
                Some((_, global)) => changes.push(format!(
                    "{new} workers in place of {old} share the global batch of {global}"
                )),
            }
            if let Some((old, new)) =
                saved.block_momentum.zip(header.block_momentum).filter(|(old, new)| old != new)
            {
                changes.push(format!("block momentum is {new} in place of {old}"));
            }
        }
        if !differences.is_empty() {
            return Err(CheckpointError::Mismatch { path: checkpoint.folder, differences });
        }

        header.seed = saved.seed;
        let samples: u64 = states.iter().map(|state| state.samples).sum();
        let newcomer = |worker: usize| {
            let (worker, trainers, epoch_steps) =
                (worker as u64, header.trainers as u64, checkpoint.manifest.epoch_steps);
            WorkerState {
                round: Round {
                    samples: 0,
                    steps: 0,
                    epoch_steps,
                    is_open: false,
                    table_steps: Vec::new(),
                    ..leader.round
                },
                samples: if worker < trainers { (samples + worker) / trainers } else { 0 },
                schedule: leader.schedule.clone(),
                place: Place { is_spent: worker >= trainers, ..leader.place },
            }
        };
        let workers =
            if keeps_workers { states.clone() } else { (0..workers).map(newcomer).collect() };
        Ok(Self { checkpoint, workers, keeps_workers, changes })
    }

    /// Gives a worker that has just started all that it had.
    pub fn restore<M: Module>(
        &self,
        comm: &Comm,
        mut worker: Worker<M>,
    ) -> Result<Worker<M>, Failure> {
        let (Self { checkpoint, keeps_workers, .. }, state) = (self, &self.workers[comm.worker()]);
        let listings = listings(&worker.model);
        let (weights, optimizer) = if *keeps_workers {
            let source =
                if checkpoint.has(&weights_file(comm.worker())) { comm.worker() } else { 0 };
            (
                checkpoint.pack(&weights_file(source))?,
                self.optimizer(Holder::Worker(source), &listings)?,
            )
        } else {
            let local = comm.team.local_workers().len();
            let whole = || {
                let whole = Arc::new((
                    checkpoint.common_weights()?,
                    self.common_optimizer(&worker, &listings)?,
                ));
                Ok(vec![whole; local])
            };
            let cut = |whole: &Pack| {
                whole.clone().cut(worker.synced.splits(), comm.worker(), comm.team.workers())
            };
            let (weights, optimizer) = &*comm.dealt(whole)?;
            (cut(weights), Some(SavedState(cut(optimizer))))
        };
        let has_outer = comm.leads_process() && checkpoint.has(OUTER);
        let restored = Restored {
            round: state.round.clone(),
            paused_at: checkpoint.manifest.epoch_steps,
            optimizer,
            outer: if has_outer { outer_buffers(checkpoint.pack(OUTER)?) } else { Vec::new() },
            server_groups: self.server_groups(worker.synced.server_groups(comm), &listings)?,
        };
        worker.model = worker.synced.restore(weights.load_into(worker.model, false)?, restored)?;

        if let Some(memory) = worker.memory {
            let files = (0..checkpoint.manifest.workers.len())
                .map(memory_file)
                .filter(|name| checkpoint.has(name));
            (memory.load)(
                &worker.model,
                files.map(|name| checkpoint.pack(&name)).collect::<Result<_, _>>()?,
            );
        }
        let schedule = Pack { scalars: state.schedule.clone(), ..Pack::default() };
        worker.schedule =
            worker.schedule.load_record(LrSchedulerRecord::from_bytes(schedule.into_bytes()?)?);
        worker.step = checkpoint.manifest.step;
        worker.first_step = worker.step - checkpoint.manifest.epoch_steps as usize;
        (worker.samples, worker.place) = (state.samples, state.place);
        // The process's outer state is in place before anybody uses it.
        comm.barrier()?;
        Ok(worker)
    }

    fn optimizer(
        &self,
        holder: Holder,
        listings: &[Listing],
    ) -> Result<Option<SavedState>, CheckpointError> {
        let name = Some(optimizer_file(holder)).filter(|name| self.checkpoint.has(name));
        name.map(|name| Ok(SavedState::open(self.checkpoint.pack(&name)?, listings))).transpose()
    }

    /// The mean of the workers' optimizers. With split layers they differ only in their shares.
    fn common_optimizer<M: Module>(
        &self,
        worker: &Worker<M>,
        listings: &[Listing],
    ) -> Result<Pack, Failure> {
        let Manifest { header, workers, .. } = &self.checkpoint.manifest;
        let dense = |(index, state): (usize, &WorkerState)| -> Result<_, Failure> {
            let Some(saved) = self.optimizer(Holder::Worker(index), listings)? else {
                return Ok(None);
            };
            Ok(Some((
                state.samples as f64,
                worker.synced.updater().densified(saved, &worker.model)?.0,
            )))
        };
        let packs = workers.iter().enumerate().map(dense).filter_map(Result::transpose);
        if header.splits.is_empty() {
            Pack::mean(packs)
        } else {
            Pack::joined(packs.map(|pack| Ok(pack?.1)), &header.splits)
        }
    }

    /// The whole state of each wanted group, or the mean of all if there were more or fewer.
    fn server_groups(
        &self,
        (wanted, groups): (Vec<usize>, usize),
        listings: &[Listing],
    ) -> Result<BTreeMap<usize, SavedState>, CheckpointError> {
        let joined = |group| {
            let shards = (0..).map_while(|shard| {
                self.optimizer(Holder::Server { group, shard }, listings).transpose()
            });
            { shards }.try_fold(SavedState::default(), |whole, shard| Ok(whole.joined(shard?)))
        };
        let has = |&group: &usize| {
            self.checkpoint.has(&optimizer_file(Holder::Server { group, shard: 0 }))
        };
        let saved_groups = (0..).take_while(has).count();
        let state = |group| {
            let sources = if saved_groups == groups { group..group + 1 } else { 0..saved_groups };
            Ok((group, SavedState(Pack::mean(sources.map(|group| Ok((1.0, joined(group)?.0))))?)))
        };
        wanted.into_iter().map(state).collect()
    }
}

/// The name of a `SyncMethod::Outer`'s rule. Its state means nothing to another.
fn outer_rule(header: &Header) -> Option<&str> {
    let rule = &header.free.get("sync method")["outer"]["rule"];
    rule.as_str().or_else(|| Some(rule.as_object()?.keys().next()?))
}

fn shown(size: BatchSize) -> String {
    let caps = [
        size.per_worker.map(|cap| format!("{cap} per worker")),
        size.global.map(|cap| format!("{cap} in all")),
    ];
    format!("{} ({:?})", caps.into_iter().flatten().collect::<Vec<_>>().join(" and "), size.unit)
        .to_lowercase()
}
