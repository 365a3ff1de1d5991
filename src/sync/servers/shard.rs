//! One server group's copy of one shard. Nothing here waits or sends: a method that cannot answer
//! yet gives `None`, and is tried again when the copy has changed.

use std::{collections::BTreeMap, mem, ops::Range, sync::Arc};

use burn::tensor::TensorData;

use super::{
    message::{Clock, News, Push, Request},
    placement::Placement,
    store::{Store, Weights},
};
use crate::params::{Role, blend, bytes_mut};

pub(super) struct Shard {
    placement: Arc<Placement>,
    pub store: Store,
    pub news: News,
    /// The worker groups that use this copy.
    served: Range<usize>,
    seats: BTreeMap<usize, Seat>,
    /// `None` for the master.
    follower: Option<Follower>,
}

#[derive(Clone)]
pub(super) struct Answer {
    pub weights: Weights,
    pub news: News,
}

/// Where a worker is in its step.
enum Seat {
    Computing,
    Pushed(Push, Vec<TensorData>),
    Applied,
    /// A group's workers all get the same weights, whatever other groups do meanwhile.
    Answered(Answer),
    Left,
}

#[derive(Default)]
struct Follower {
    /// The weights without the changes that the master has yet to get.
    anchor: Weights,
    unsent: usize,
    is_asking: bool,
    /// The slowest group, as the master last told it.
    master_clock: Clock,
    /// How far the slowest group must be for this copy's workers to step on, and to pause.
    wanted: Clock,
    resting: Clock,
}

impl Shard {
    pub fn new(placement: Arc<Placement>, server_group: usize, shard: usize, store: Store) -> Self {
        let (served, size) = (placement.served(server_group), placement.group_size());
        Self {
            store,
            news: News {
                clocks: vec![Clock::default(); placement.worker_groups],
                halt: Clock::NEVER,
            },
            seats: (served.start * size..served.end * size)
                .map(|worker| (worker, Seat::Computing))
                .collect(),
            served,
            follower: (placement.master(shard) != server_group).then(Follower::default),
            placement,
        }
    }

    /// Starts from these weights, with all groups at `clock`.
    pub fn open(&mut self, slices: &[&[u8]], clock: Clock) {
        let mut weights = self.store.blanks();
        weights
            .iter_mut()
            .zip(slices)
            .for_each(|(into, from)| bytes_mut(into).copy_from_slice(from));
        self.store.weights = Arc::new(weights);
        self.news.clocks.fill(clock);
        if let Some(follower) = &mut self.follower {
            (follower.anchor, follower.master_clock) = (self.store.weights.clone(), clock);
        }
    }

    pub fn accept(&mut self, request: &Request, buffers: Vec<TensorData>) {
        match request {
            Request::Push(push) => {
                self.news.halt = self.news.halt.min(push.halt);
                self.seats.insert(push.worker, Seat::Pushed(push.clone(), buffers));
            }
            Request::Rest { leaving, until } => {
                if let Some(worker) = leaving {
                    self.leave(*worker);
                }
                if let Some(follower) = &mut self.follower {
                    follower.resting = follower.resting.max(*until);
                }
            }
            Request::Average => {}
            Request::Reconcile { news, has_changes, .. } => {
                self.news.merge(news);
                if *has_changes {
                    let weights = Arc::make_mut(&mut self.store.weights).iter_mut();
                    for ((weight, brought), slice) in weights.zip(&buffers).zip(&self.store.slices)
                    {
                        // Statistics come as values: a sum of changes could make a variance negative.
                        let share = if slice.listing.role == Role::Statistic { 0.5 } else { 1.0 };
                        blend(weight, share, brought, share);
                    }
                    self.store.recycle(buffers);
                }
            }
        }
    }

    /// Takes the step of a worker's group once all its workers have pushed.
    pub fn settle(&mut self, worker: usize) -> Option<()> {
        if !matches!(self.seats[&worker], Seat::Pushed(..)) {
            return Some(());
        }
        if !self.mates(worker).all(|seat| matches!(seat, Seat::Pushed(..) | Seat::Left)) {
            return None;
        }
        let mut pushes = Vec::new();
        for seat in self.mates(worker).filter(|seat| !matches!(seat, Seat::Left)) {
            if let Seat::Pushed(push, buffers) = mem::replace(seat, Seat::Applied) {
                pushes.push((push, buffers));
            }
        }
        let clock = pushes[0].0.clock;
        self.store.update(pushes);
        self.advance(worker, clock, 1);
        Some(())
    }

    pub fn answer(&mut self, request: &Request) -> Option<Answer> {
        let slowest = self.news.slowest();
        match request {
            Request::Push(Push { worker, clock, .. }) => {
                if let Seat::Applied = self.seats[worker] {
                    let wanted = clock.earlier_by(self.placement.max_staleness);
                    if let Some(follower) = &mut self.follower {
                        follower.wanted = follower.wanted.max(wanted);
                    }
                    let answer = (slowest >= wanted).then(|| self.current())?;
                    let waiting = self.mates(*worker).filter(|seat| matches!(seat, Seat::Applied));
                    waiting.for_each(|seat| *seat = Seat::Answered(answer.clone()));
                }
                match self.seats.insert(*worker, Seat::Computing) {
                    Some(Seat::Answered(answer)) => Some(answer),
                    _ => unreachable!("a push is settled before it is answered"),
                }
            }
            Request::Rest { until, .. } => {
                let everywhere =
                    self.follower.as_ref().map_or(slowest, |follower| follower.master_clock);
                (everywhere >= self.news.halt.min(*until)).then(|| self.current())
            }
            Request::Average => Some(Answer { weights: self.store.averaged(), ..self.current() }),
            Request::Reconcile { wanted, .. } => {
                (slowest >= self.news.halt.min(*wanted)).then(|| self.current())
            }
        }
    }

    pub fn current(&self) -> Answer {
        Answer { weights: self.store.weights.clone(), news: self.news.clone() }
    }

    /// If it is time to reconcile: what to wait for at the master, and whether patiently.
    fn errand(&self) -> Option<(Clock, bool)> {
        let (follower, news) = (self.follower.as_ref()?, &self.news);
        let pause = follower.resting.min(news.halt);
        let is_held_up = news.slowest() < follower.wanted;
        let all_rest = news.clocks[self.served.clone()].iter().all(|&clock| clock >= pause);
        if all_rest && !is_held_up && follower.master_clock < pause {
            return Some((pause, true));
        }
        (is_held_up || follower.unsent >= self.placement.reconcile_every)
            .then_some((follower.wanted, false))
    }

    pub fn is_quiet(&self) -> bool {
        self.errand().is_none() && self.follower.as_ref().is_none_or(|follower| !follower.is_asking)
    }

    /// What to send to the master, if it is time to.
    pub fn begin_reconciling(&mut self) -> Option<(Request, Vec<TensorData>)> {
        let (wanted, is_patient) = self.errand()?;
        let Self { follower: Some(follower), news, store, .. } = self else { return None };
        follower.is_asking = true;
        let has_changes = mem::take(&mut follower.unsent) > 0;
        let anchor = mem::replace(&mut follower.anchor, store.weights.clone());
        let mut changes = if has_changes { Arc::unwrap_or_clone(anchor) } else { Vec::new() };
        for ((change, weight), slice) in changes.iter_mut().zip(&*store.weights).zip(&store.slices)
        {
            blend(
                change,
                if slice.listing.role == Role::Statistic { 0.0 } else { -1.0 },
                weight,
                1.0,
            );
        }

        Some((Request::Reconcile { news: news.clone(), has_changes, wanted, is_patient }, changes))
    }

    /// Takes the master's weights, with the changes that were made here while they were on their way.
    pub fn end_reconciling(&mut self, masters: Vec<TensorData>, news: &News) {
        let Self { follower: Some(follower), store, .. } = self else { return };
        let masters = Arc::new(masters);
        let sent = mem::replace(&mut follower.anchor, masters.clone());
        if Arc::ptr_eq(&sent, &store.weights) {
            store.weights = masters;
        } else {
            let each = Arc::make_mut(&mut store.weights).iter_mut().zip(&store.slices);
            for ((weight, slice), (sent, masters)) in each.zip(sent.iter().zip(&*masters)) {
                if slice.listing.role == Role::Trained {
                    blend(weight, 1.0, sent, -1.0);
                    blend(weight, 1.0, masters, 1.0);
                }
            }
        }
        (follower.master_clock, follower.is_asking) = (news.slowest(), false);
        self.news.merge(news);
    }

    /// The workers that others are waiting for.
    pub fn slowest_workers(&self) -> Vec<usize> {
        let is_slowest = |worker: &usize| {
            self.news.clocks[worker / self.placement.group_size()] == self.news.slowest()
        };
        let is_awaited = |worker: &usize| {
            self.seats.get(worker).is_none_or(|seat| matches!(seat, Seat::Computing))
        };
        (0..self.placement.trainers).filter(is_slowest).filter(is_awaited).collect()
    }

    fn leave(&mut self, worker: usize) {
        self.seats.insert(worker, Seat::Left);
        if self.mates(worker).all(|seat| matches!(seat, Seat::Left)) {
            self.mates(worker).for_each(|seat| *seat = Seat::Computing);
            let clock = self.news.clocks[worker / self.placement.group_size()].next_epoch();
            // Others may be waiting for just this.
            self.advance(worker, clock, self.placement.reconcile_every);
        }
    }

    fn advance(&mut self, worker: usize, clock: Clock, updates: usize) {
        self.news.clocks[worker / self.placement.group_size()] = clock;
        if let Some(follower) = &mut self.follower {
            follower.unsent += updates;
        }
    }

    fn mates(&mut self, worker: usize) -> impl Iterator<Item = &mut Seat> {
        let size = self.placement.group_size();
        let first = worker / size * size;
        self.seats.range_mut(first..first + size).map(|(_, seat)| seat)
    }
}
