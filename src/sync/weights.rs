//! A replica's weights as the buffers of a sum: its dense tensors, and then its sparse tables.

use std::collections::HashMap;

use burn::module::{Module, ParamId};

use crate::{
    comm::{Comm, Companions, Overwrite, WorkerError},
    optim::{TableHandle, UpdaterError, tables},
    params::{Buffer, Listing, Role, Splits, listings, with_buffers},
};

pub(super) const CHANGING: &[Role] = &[Role::Trained, Role::Statistic];

/// What a replica is made of.
#[derive(Clone)]
pub(super) struct Inventory {
    /// The stand-ins of tables are opaque here.
    pub dense: Vec<Listing>,
    pub tables: Vec<Listing>,
    /// The parameters of which this worker holds a share. They are opaque too.
    pub splits: Splits,
    /// The steps that each table had taken at the last sync.
    pub synced_steps: Vec<usize>,
}

/// Which rows of the tables a sync needs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Needed {
    All,
    /// Those that differ between replicas by more than rounding.
    Moved,
    /// Those that differ in any bit.
    Unequal,
}

impl Inventory {
    pub fn new(replica: &impl Module) -> Self {
        let (mut dense, mut sparse) = (listings(replica), Vec::new());
        let ids: Vec<ParamId> = tables(replica).iter().map(|table| table.id).collect();
        for listing in dense.iter_mut().filter(|listing| ids.contains(&listing.id)) {
            sparse.push(listing.clone());
            listing.role = Role::Opaque;
        }
        Self { dense, synced_steps: vec![0; sparse.len()], tables: sparse, splits: Splits::new() }
    }

    /// Burn steps only the first of the parameters with one id, on the gradient of the last.
    pub fn check_untied(&self) -> Result<(), UpdaterError> {
        let mut paths = HashMap::new();
        for Listing { id, path, .. } in self.listed(&[Role::Trained]) {
            if let Some(first) = paths.insert(id, path) {
                let remedy = format!(
                    "{first:?} and {path:?} are clones of one parameter, of which Burn would train only one: \
                     keep one field and use it twice, or initialize each"
                );
                return Err(UpdaterError::Unsuited { setting: "model", remedy });
            }
        }
        Ok(())
    }

    /// Takes stock again, because parameters may have been frozen or thawed.
    pub fn refresh(&mut self, replica: &impl Module) {
        let Self { synced_steps, splits, .. } = std::mem::replace(self, Self::new(replica));
        for listing in self.dense.iter_mut().filter(|listing| splits.contains_key(&listing.path)) {
            listing.role = Role::Opaque;
        }
        self.splits = splits;
        self.synced_steps.iter_mut().zip(synced_steps).for_each(|(new, old)| *new = old);
    }

    /// The buffers of the given roles, in order.
    pub fn listed<'a>(&'a self, roles: &'a [Role]) -> impl Iterator<Item = &'a Listing> {
        self.dense.iter().chain(&self.tables).filter(|listing| roles.contains(&listing.role))
    }

    /// The paths of the buffers that training changes.
    pub fn names(&self) -> Vec<&str> {
        self.listed(CHANGING).map(|listing| &*listing.path).collect()
    }

    /// Gives every replica the sum of all, each times its worker's `weight`.
    pub fn mean<M: Module>(
        &mut self,
        comm: &Comm,
        replica: M,
        weight: f64,
    ) -> Result<M, WorkerError> {
        self.with_buffers(comm, replica, CHANGING, Needed::All, |inventory, buffers| {
            comm.weighted_sum(
                weight,
                buffers,
                Some(&inventory.names()),
                &Companions::default(),
                &Overwrite,
            )
        })
    }

    /// Gives every replica the values of worker 0.
    pub fn broadcast<M: Module>(&mut self, comm: &Comm, replica: M) -> Result<M, WorkerError> {
        let weight = f64::from(comm.worker() == 0);
        self.with_buffers(
            comm,
            replica,
            &[Role::Trained, Role::Statistic, Role::Frozen],
            Needed::All,
            |_, buffers| {
                comm.weighted_sum(weight, buffers, None, &Companions::default(), &Overwrite)
            },
        )
    }

    /// Lets `change` work on a replica's buffers of the given roles. All workers get the same shapes.
    pub fn with_buffers<M: Module>(
        &mut self,
        comm: &Comm,
        replica: M,
        roles: &[Role],
        needed: Needed,
        change: impl FnOnce(&Self, Vec<Buffer>) -> Result<Vec<Buffer>, WorkerError>,
    ) -> Result<M, WorkerError> {
        let mut parts = Vec::new();
        let handles = if self.tables.is_empty() { Vec::new() } else { tables(&replica) };
        for ((table, listing), since) in
            handles.into_iter().zip(&self.tables).zip(&mut self.synced_steps)
        {
            if roles.contains(&listing.role) {
                parts.push((rows(comm, &table, since, needed)?, table));
            }
        }
        with_buffers(replica, &self.dense, roles, |mut buffers| {
            let dense = buffers.len();
            buffers.extend(parts.iter().map(|(rows, table)| table.lend(rows)));
            let mut buffers = change(self, buffers)?;
            buffers
                .drain(dense..)
                .zip(&parts)
                .for_each(|(weights, (rows, table))| table.take_back(rows, weights));
            Ok(buffers)
        })
    }
}

/// The rows of a table that all workers send, given its steps at the last sync.
fn rows(
    comm: &Comm,
    table: &TableHandle,
    since: &mut usize,
    needed: Needed,
) -> Result<Vec<usize>, WorkerError> {
    let drift = table.drift(*since);
    let mine = [
        *since as u64,
        drift.steps as u64,
        drift.rows.is_none().into(),
        drift.decays.into(),
        drift.coasts.into(),
    ];
    *since = drift.steps;
    let reports = comm.all_gather(&mine)?;
    let any = |flag: usize| reports.chunks(mine.len()).any(|report| report[flag] != 0);
    let (is_unbounded, decays, coasts) = (any(2), any(3), any(4));
    let is_in_step = reports.chunks(mine.len()).all(|report| report[..2] == mine[..2]);
    match needed {
        Needed::Moved if !is_unbounded && (is_in_step || !decays) => {
            comm.union(&drift.rows.unwrap_or_default())
        }
        Needed::Unequal if !is_unbounded && !decays && !coasts => {
            comm.union(&drift.rows.unwrap_or_default())
        }
        _ => Ok(table.all_rows()),
    }
}
