//! A [`Topology`] laid out over the ranks and threads at hand.

use std::ops::Range;

use super::{Topology, topology::Preset};
use crate::optim::{Limit, UpdaterError};

/// Each copy of a shard may need a thread and a line of its own.
pub(super) const MAX_SHARDS_PER_RANK: usize = 4096;

#[derive(Debug)]
pub(super) struct Placement {
    pub trainers: usize,
    pub worker_groups: usize,
    pub server_groups: usize,
    servers_per_group: usize,
    /// The ranks that hold servers.
    hosts: Range<usize>,
    pub max_staleness: u64,
    pub reconcile_every: usize,
}

fn ensure(holds: bool, setting: &'static str, remedy: String) -> Result<(), UpdaterError> {
    holds.then_some(()).ok_or(UpdaterError::Unsuited { setting, remedy })
}

impl Topology {
    /// Refuses what cannot be laid out over so many ranks with so many threads.
    pub(crate) fn check(&self, ranks: usize, threads: usize) -> Result<(), UpdaterError> {
        self.place(ranks, threads).map(drop)
    }

    pub(super) fn place(&self, ranks: usize, threads: usize) -> Result<Placement, UpdaterError> {
        let is_apart = matches!(self.preset, Preset::Sandblaster | Preset::Downpour) && ranks > 1;
        let is_asynchronous = matches!(self.preset, Preset::Downpour | Preset::Hogwild);
        let server_ranks =
            self.server_ranks.unwrap_or(if is_apart { (ranks / 4).max(1) } else { 0 });
        ensure(
            server_ranks < ranks,
            "server_ranks",
            format!(
                "it leaves none of the {ranks} rank(s) to train; start more with mpirun, or lower it"
            ),
        )?;
        let worker_ranks = ranks - server_ranks;
        let (trainers, hosts) =
            (worker_ranks * threads, if server_ranks > 0 { worker_ranks } else { 0 }..ranks);

        let worker_groups =
            self.worker_groups.unwrap_or(if is_asynchronous { trainers } else { 1 });
        ensure(
            worker_groups > 0 && trainers.is_multiple_of(worker_groups),
            "worker_groups",
            format!("choose a number that divides the {trainers} worker(s), not {worker_groups}"),
        )?;
        let most = if self.preset == Preset::Hogwild { worker_ranks } else { 1 };
        let divides = |groups: &usize| worker_groups.is_multiple_of(*groups);
        let server_groups = self.server_groups.or_else(|| (1..=most).rfind(divides)).unwrap_or(1);
        ensure(
            divides(&server_groups),
            "server_groups",
            format!(
                "choose a number that divides the {worker_groups} worker group(s), not {server_groups}"
            ),
        )?;
        let servers_per_group = self.servers_per_group.unwrap_or(match self.preset {
            Preset::AllReduce if server_ranks == 0 => trainers.div_ceil(server_groups),
            _ => hosts.len().div_ceil(server_groups),
        });
        let servers = server_groups.saturating_mul(servers_per_group);
        ensure(
            servers >= server_ranks.max(1),
            "servers_per_group",
            format!("at least {} server(s) are needed, so raise it", server_ranks.max(1)),
        )?;
        ensure(
            servers.div_ceil(hosts.len()).saturating_mul(server_groups) <= MAX_SHARDS_PER_RANK,
            "servers_per_group",
            format!(
                "a rank's servers times `server_groups` is at most {MAX_SHARDS_PER_RANK}, so lower either"
            ),
        )?;

        let max_staleness = self.max_staleness.unwrap_or(1).min(u32::MAX as usize);
        let reconcile_every = self.reconcile_every.unwrap_or(max_staleness.div_ceil(2).max(1));
        Limit::Positive.check("reconcile_every", reconcile_every as f64)?;
        ensure(
            reconcile_every <= max_staleness + 1,
            "reconcile_every",
            format!(
                "weights would be staler than {max_staleness} steps; lower it, or raise `max_staleness`"
            ),
        )?;
        Ok(Placement {
            trainers,
            worker_groups,
            server_groups,
            servers_per_group,
            hosts,
            max_staleness: if worker_groups > 1 { max_staleness as u64 } else { 0 },
            reconcile_every,
        })
    }
}

impl Placement {
    /// Those of one server group. A server has one for each group, so that all are masters alike.
    pub fn shards(&self) -> usize {
        self.server_groups * self.servers_per_group
    }

    /// The server group in whose copy of a shard the changes of all others are added up.
    pub fn master(&self, shard: usize) -> usize {
        shard % self.server_groups
    }

    /// The rank that holds a server group's copy of a shard.
    pub fn host(&self, server_group: usize, shard: usize) -> usize {
        let server = server_group * self.servers_per_group + shard / self.server_groups;
        self.hosts.start + server * self.hosts.len() / self.shards()
    }

    /// The server groups and shards on a rank.
    pub fn hosted(&self, rank: usize) -> impl Iterator<Item = (usize, usize)> {
        let all = (0..self.server_groups)
            .flat_map(|group| (0..self.shards()).map(move |shard| (group, shard)));
        all.filter(move |&(group, shard)| self.host(group, shard) == rank)
    }

    pub fn group_size(&self) -> usize {
        self.trainers / self.worker_groups
    }

    /// The worker groups that a server group serves.
    pub fn served(&self, server_group: usize) -> Range<usize> {
        let each = self.worker_groups / self.server_groups;
        server_group * each..(server_group + 1) * each
    }

    /// That of a worker. One on a rank of servers uses a group at hand.
    pub fn server_group(&self, worker: usize, rank: usize) -> usize {
        match self.hosted(rank).next() {
            Some((group, _)) if worker >= self.trainers => group,
            _ => worker * self.server_groups / self.trainers,
        }
    }
}
