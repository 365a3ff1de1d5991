use std::{fmt, sync::Arc};

use burn::{
    module::{
        Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
        Param,
    },
    nn::Embedding,
    tensor::{DType, Device, Int, Tensor},
};
use parking_lot::Mutex;

use super::{
    TableHandle, Version,
    gradient::{Lookup, Queue, SLOTS},
    table::Table,
};
use crate::params::{Buffer, is_burns_optimizer, wants_stand_in};

/// The names under which Burn's `Embedding` shows its weight, so that records fit both.
const FIELD: &str = "weight";
const CONTAINER: &str = "Struct:Embedding";

/// Burn's [`Embedding`], with a backward pass and an update that cost only the rows looked up.
///
/// It trains with an [`Updater`](crate::optim::Updater), to the result of dense training unless
/// [`IdleRows::Lazy`](crate::optim::IdleRows::Lazy) is set. Its records are those of an `Embedding`.
/// On a GPU, the rows and their state live there.
///
/// ```
/// use burn::{nn::EmbeddingConfig, tensor::Device};
/// use burn_convoy::optim::SparseEmbedding;
///
/// let items: SparseEmbedding = EmbeddingConfig::new(10_000, 64).init(&Device::default()).into();
/// ```
///
/// # Panics
/// A step of another optimizer panics, and says what to change. So does one whose gradients were
/// clipped or scaled outside the updater.
#[derive(Clone)]
pub struct SparseEmbedding {
    /// Carries the table's id, device, mode and whether it trains.
    stand_in: Param<Tensor<2>>,
    version: Version,
    queue: Queue,
}

impl From<Embedding> for SparseEmbedding {
    fn from(Embedding { weight }: Embedding) -> Self {
        let weight = weight.materialize();
        let weights = weight.val().without_autodiff().dequantize();
        let (dtype, weights) = (weights.dtype(), Buffer::of(weights));
        assert!(weights.shape()[1] > 0, "the rows of an embedding need at least one value");
        let zeros = |weight: Tensor<2>| {
            Tensor::zeros([1, SLOTS], (&weight.device(), DType::F32))
                .set_require_grad(weight.is_require_grad())
        };
        Self {
            stand_in: weight.map(zeros),
            version: Version::new(Table::new(weights, dtype, 0), None),
            queue: Queue::default(),
        }
    }
}

impl From<SparseEmbedding> for Embedding {
    fn from(sparse: SparseEmbedding) -> Self {
        let table = sparse.version.snapshot();
        Self {
            weight: sparse
                .stand_in
                .map(|stand_in| weights(&table, &stand_in.device(), stand_in.is_require_grad())),
        }
    }
}

fn weights(table: &Table, device: &Device, tracked: bool) -> Tensor<2> {
    table.weights().into_tensor(device, table.dtype).set_require_grad(tracked)
}

impl SparseEmbedding {
    /// From `[batch, length]` ids to their `[batch, length, width]` rows.
    ///
    /// # Panics
    /// If an id is not a row of the table.
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let (table, [batch, length]) = (self.version.snapshot(), ids.dims());
        let row = |id: i64| {
            let row = usize::try_from(id).ok().filter(|&row| row < table.rows);
            row.unwrap_or_else(|| {
                panic!("the id {id} is outside an embedding of {} rows", table.rows)
            })
        };
        self.queue.note_forward();
        let ids: Vec<_> = ids.into_data().iter().map(row).collect();
        let ((rows, block), stand_in) = (table.look_up(&ids), self.stand_in.val());
        let rows = rows
            .reshaped([batch, length, table.width])
            .into_tensor(&stand_in.device(), table.dtype);
        if !stand_in.is_require_grad() {
            return rows;
        }
        let caught_up = Arc::new(Mutex::new(block.map(|block| (table.stamp, block))));
        Lookup { queue: self.queue.clone(), ids, caught_up }.track(stand_in, rows)
    }

    fn handle(&self) -> TableHandle {
        TableHandle {
            id: self.stand_in.id,
            version: self.version.alias(),
            queue: self.queue.clone(),
        }
    }
}

impl Module for SparseEmbedding {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.enter_module(FIELD, CONTAINER);
        if wants_stand_in::<V>() {
            self.queue.claim();
            self.handle().offer(|| visitor.visit_float(&self.stand_in));
        } else {
            // Made only if the visitor looks at it. A loss that it goes into trains all rows.
            let (this, table, stand_in) = (self.clone(), self.version.snapshot(), &self.stand_in);
            let shape = [table.rows, table.width].into();
            let make = move |device: &Device, tracked| {
                let rows = weights(&table, device, false);
                let lookup = || Lookup {
                    queue: this.queue,
                    ids: table.all_rows(),
                    caught_up: Arc::default(),
                };
                if tracked { lookup().track(this.stand_in.val(), rows) } else { rows }
            };
            visitor.visit_float(&Param::uninitialized(
                stand_in.id,
                make,
                stand_in.device(),
                stand_in.is_require_grad(),
                shape,
            ));
        }
        visitor.exit_module(FIELD, CONTAINER);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        if !wants_stand_in::<M>() {
            return Self { queue: self.queue.clone(), ..Embedding::from(self).map(mapper).into() };
        }
        mapper.enter_module(FIELD, CONTAINER);
        let (stand_in, next) = self.handle().offer(|| mapper.map_float(self.stand_in));
        mapper.exit_module(FIELD, CONTAINER);
        assert!(
            next.is_some()
                || !is_burns_optimizer::<M>()
                || stand_in.to_data().iter::<f32>().all(|value| value == 0.0),
            "a `SparseEmbedding` needs burn-convoy's `Updater`: train with that, or use Burn's `Embedding`"
        );
        Self { stand_in, version: next.unwrap_or(self.version), queue: self.queue }
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.stand_in.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self { stand_in: self.stand_in.fork(device), version: self.version.on(device), ..self }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { stand_in: self.stand_in.to_device(device), version: self.version.on(device), ..self }
    }

    fn train(self) -> Self {
        Self { stand_in: self.stand_in.train(), ..self }
    }

    fn valid(&self) -> Self {
        // A clone applies the patch, which copies the table if the last version is still held.
        let version =
            if wants_stand_in::<()>() { self.version.alias() } else { self.version.clone() };
        Self { stand_in: self.stand_in.valid(), version, queue: Queue::default() }
    }

    fn materialize(self) -> Self {
        self
    }
}

impl ModuleDisplayDefault for SparseEmbedding {
    fn content(&self, content: Content) -> Option<Content> {
        let Table { rows, width, .. } = self.version.snapshot();
        content
            .set_top_level_type("SparseEmbedding")
            .add("n_embedding", &rows)
            .add("d_model", &width)
            .optional()
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for SparseEmbedding {}

impl fmt::Display for SparseEmbedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(Default::default()))
    }
}

impl fmt::Debug for SparseEmbedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
