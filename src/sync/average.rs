use burn::module::Module;

use crate::{
    comm::{Comm, Failure},
    params::{Role, roles, with_host_tensors},
};

/// What was done since the last sync, by one worker or by all.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub samples: u64,
    /// Optimizer steps; for all workers, the most that any of them took.
    pub steps: u64,
    /// The run was asked to stop.
    pub interrupted: bool,
}

/// Model averaging: each replica becomes the mean of all, weighted by the samples that they saw.
///
/// Running statistics are averaged with the weights. Frozen weights and optimizer state are not.
#[derive(Clone)]
pub(crate) struct Averaging {
    roles: Vec<Role>,
}

impl Averaging {
    pub fn new(replica: &impl Module) -> Self {
        Self { roles: roles(replica) }
    }

    /// Gives every replica the values of worker 0, because ranks initialize their models apart.
    pub fn broadcast<M: Module>(&self, comm: &Comm, replica: M) -> Result<M, Failure> {
        let weight = if comm.worker() == 0 { 1.0 } else { 0.0 };
        Ok(with_host_tensors(
            replica,
            &self.roles,
            |_| true,
            |buffers| comm.weighted_sum(weight, buffers),
        )?)
    }

    /// Averages the replicas, and tells what all workers did. One that has run out of data takes
    /// part with no weight, so that the others go on syncing.
    pub fn sync<M: Module>(
        &self,
        comm: &Comm,
        replica: M,
        mine: Work,
    ) -> Result<(M, Work), Failure> {
        let reports = comm.all_gather(&[mine.samples, mine.steps, mine.interrupted.into()])?;
        let reports = reports.as_chunks().0;
        let all =
            reports.iter().fold(Work::default(), |all, &[samples, steps, interrupted]| Work {
                samples: all.samples + samples,
                steps: all.steps.max(steps),
                interrupted: all.interrupted || interrupted != 0,
            });
        if all.samples == 0 || reports.len() == 1 {
            return Ok((replica, all));
        }
        let weight = mine.samples as f64 / all.samples as f64;
        let changes = |role| role != Role::Frozen;
        Ok((
            with_host_tensors(replica, &self.roles, changes, |buffers| {
                comm.weighted_sum(weight, buffers)
            })?,
            all,
        ))
    }
}
