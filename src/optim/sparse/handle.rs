//! How an optimizer, or a sync, gets from a stand-in to its table.
//!
//! Burn's visitors and mappers pass on only tensors, so the table waits on the thread meanwhile.

use std::cell::Cell;

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Device, Tensor, TensorData},
};

use super::{
    Version,
    distinct::Distinct,
    gradient::{Queue, RowGradients},
    table::Table,
};
use crate::{
    optim::{
        FusedOptimizer, WeightAverage, dense::Dense, fused::Kept, magnitude::Scale,
        request::Request,
    },
    params::{Buffer, precision, set_during, with_stand_ins},
};

/// The table of one [`SparseEmbedding`](super::SparseEmbedding), and its waiting gradients.
pub(crate) struct TableHandle {
    pub id: ParamId,
    pub(super) version: Version,
    pub(super) queue: Queue,
}

#[derive(Default)]
enum Offer {
    #[default]
    None,
    Open(TableHandle),
    Served(Version),
}

thread_local! {
    static OFFER: Cell<Offer> = const { Cell::new(Offer::None) };
}

/// The table whose stand-in is being visited or mapped, if it is one.
pub(crate) fn offered() -> Option<TableHandle> {
    if let Offer::Open(handle) = OFFER.take() { Some(handle) } else { None }
}

/// The sparse tables of a model, in the order of traversal. Writing to them changes the model.
pub(crate) fn tables(model: &impl Module) -> Vec<TableHandle> {
    struct Collect(Vec<TableHandle>);
    impl ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, _param: &Param<Tensor<D>>) {
            self.0.extend(offered());
        }
    }
    let mut collect = Collect(Vec::new());
    with_stand_ins(|| model.visit(&mut collect));
    collect.0
}

impl TableHandle {
    /// Offers the table during `work`. Gives its next version if an optimizer made one.
    pub(super) fn offer<T>(self, work: impl FnOnce() -> T) -> (T, Option<Version>) {
        match set_during(&OFFER, Offer::Open(self), work) {
            (result, Offer::Served(version)) => (result, Some(version)),
            (result, _) => (result, None),
        }
    }

    /// Does an optimizer's work, given what it kept from its last step.
    pub(in crate::optim) fn serve(
        self,
        optimizer: &FusedOptimizer,
        request: Request,
        rate: f64,
        device: &Device,
        ticket: TensorData,
        kept: Kept,
    ) -> Version {
        let (FusedOptimizer { config, slots }, mut table) =
            (optimizer, self.with_state(optimizer, device, kept));
        let next = match request {
            Request::Train { scale } => {
                let gradients = self.queue.take(&ticket);
                self.queue.note_step();
                let patch = table.step(config, rate, scale, Some(gradients));
                Version::new(table, Some(patch))
            }
            Request::ResetMomentum if config.rule.has_momentum() => {
                table.write(&table.all_rows(), 1, table.storage.zeros(table.rows));
                Version::new(table, None)
            }
            Request::ResetMomentum | Request::Attach | Request::Densify => {
                Version::new(table, None)
            }
            Request::Idle | Request::Track => {
                let patch = table.step(config, rate, Scale::Known(1.0), None);
                Version::new(table, Some(patch))
            }
            Request::ReadAverage => {
                let buffers: Vec<_> = table
                    .tally
                    .weights()
                    .map(|(buffer, share)| (1 + slots + buffer, share))
                    .collect();
                let average = table.read(
                    &table.all_rows(),
                    if buffers.is_empty() { &[(0, 1.0)] } else { &buffers },
                );
                Version::new(Table::new(table.as_shown(average), table.dtype, 0), None)
            }
        };
        OFFER.set(Offer::Served(next.alias()));
        next
    }

    /// The module's weights with the optimizer's state. They are one table unless either of the two
    /// has been loaded or changed since the last step.
    fn with_state(&self, optimizer: &FusedOptimizer, device: &Device, kept: Kept) -> Table {
        let (FusedOptimizer { config, slots }, shown) = (optimizer, self.version.snapshot());
        let averages = config.average.map_or(0, WeightAverage::buffers);
        let suits = |kept: &Table| {
            let outline = |table: &Table| (table.rows, table.width, precision(table.dtype));
            (outline(kept), kept.buffers, kept.tally.averages)
                == (outline(&shown), 1 + slots + averages, averages)
        };
        let converted = |mut state: Dense| {
            let weights = shown.as_shown(shown.weights());
            state.fit(
                &weights.clone().into_tensor::<2>(device, shown.dtype),
                *slots,
                config.average,
            );
            Table::from_dense(weights, shown.dtype, state)
        };
        let mut kept = match kept {
            Kept::Sparse(version) if suits(&version.snapshot()) => version.snapshot().on(device),
            Kept::Sparse(version) => return converted(version.to_dense(optimizer, device)),
            Kept::Dense(state) if state.tally.ticks == 0 => {
                return Table::new(shown.as_shown(shown.weights()), shown.dtype, slots + averages);
            }
            Kept::Dense(state) => return converted(state),
        };
        if kept.stamp != shown.stamp {
            kept.dtype = shown.dtype;
            kept.rebuild_history(config);
            let weights = shown.as_shown(shown.weights());
            let bytes = |weights: Buffer| weights.into_data().into_bytes();
            if bytes(kept.as_shown(kept.weights()))[..] != bytes(weights.clone())[..] {
                kept.write(&kept.all_rows(), 0, weights);
            }
        }
        kept
    }

    /// The sums that [`take_gradient`](Self::take_gradient) would give.
    pub(in crate::optim) fn peek_gradient(&self, ticket: &TensorData) -> Buffer {
        self.queue.peek(ticket, |gradients| self.summed(gradients).1)
    }

    /// Redeems a ticket, for the distinct rows of its gradient in rising order and the sum for each.
    pub fn take_gradient(&self, ticket: &TensorData) -> (Vec<usize>, Buffer) {
        self.summed(&self.queue.take(ticket))
    }

    /// Gives the ticket.
    pub fn put_gradient(&self, rows: Vec<usize>, values: Buffer) -> TensorData {
        self.queue.push(RowGradients { ids: rows, values, caught_up: None })
    }

    /// What `take_gradient` gave, if anything, with zeros for the other rows of a wider set.
    pub fn spread_gradient(&self, given: Option<(Vec<usize>, Buffer)>, wider: &[usize]) -> Buffer {
        let storage = self.version.snapshot().storage;
        match given.filter(|(rows, _)| !rows.is_empty()) {
            Some((rows, sums)) => storage.sum(&Distinct::among(wider.into(), &rows), &sums),
            None => storage.zeros(wider.len()),
        }
    }

    fn summed(&self, RowGradients { ids, values, .. }: &RowGradients) -> (Vec<usize>, Buffer) {
        let distinct = Distinct::new(ids, |_| 0);
        let sums = self.version.snapshot().storage.sum(&distinct, values);
        (distinct.rows, sums)
    }

    /// The rows that the table's steps after `since` may have moved away from another replica's.
    pub fn drift(&self, since: usize) -> Drift {
        let Table { rows, clocks, tally, history, .. } = self.version.snapshot();
        let moved = |reach| {
            (0..rows).filter(|&row| clocks[row][1] as usize > since.saturating_sub(reach)).collect()
        };
        let moved =
            if tally.steps == since { Some(Vec::new()) } else { history.plan.reach.map(moved) };
        Drift {
            steps: tally.steps,
            rows: moved,
            decays: history.plan.decays,
            coasts: history.plan.reach.is_some_and(|reach| reach > 0),
        }
    }

    pub fn all_rows(&self) -> Vec<usize> {
        self.version.snapshot().all_rows()
    }

    /// The current weights of distinct rows, in `f32` or `f64`, to be given back before the next step.
    pub fn lend(&self, rows: &[usize]) -> Buffer {
        self.version.with(|table| {
            table.settle(rows);
            table.storage.copy_out(rows)
        })
    }

    pub fn take_back(&self, rows: &[usize], weights: Buffer) {
        self.version.with(|table| table.put(rows, 0, weights));
    }
}

/// How a table has moved since a sync.
pub(crate) struct Drift {
    pub steps: usize,
    /// In rising order, or `None` for any.
    pub rows: Option<Vec<usize>>,
    /// The other rows moved too, but alike on replicas that took the same steps.
    pub decays: bool,
    /// The other rows may still creep, by less than their rounding.
    pub coasts: bool,
}
