//! Matrix factorization. The same code runs on both kinds of embedding.

use burn::{
    nn::{Embedding, EmbeddingConfig, Initializer, loss::BinaryCrossEntropyLossConfig},
    prelude::*,
};
use burn_convoy::optim::SparseEmbedding;

use crate::clicks::Clicks;

pub trait Table: Module + burn::module::ModuleDisplay + From<Embedding> {
    fn rows(&self, ids: Tensor<2, Int>) -> Tensor<3>;
}

impl Table for Embedding {
    fn rows(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        self.forward(ids)
    }
}

impl Table for SparseEmbedding {
    fn rows(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        self.forward(ids)
    }
}

#[derive(Module, Debug)]
pub struct Recommender<T: Module> {
    users: T,
    items: T,
}

impl<T: Table> Recommender<T> {
    pub fn new(rows: usize, width: usize, device: &Device) -> Self {
        let config = EmbeddingConfig::new(rows, width)
            .with_initializer(Initializer::Uniform { min: -0.1, max: 0.1 });
        // `.into()` is all that makes a table sparse.
        let table = || config.init(device).valid().train().into();
        Self { users: table(), items: table() }
    }

    pub fn loss(&self, clicks: Clicks) -> Tensor<1> {
        let scores = (self.users.rows(clicks.users) * self.items.rows(clicks.items))
            .sum_dim(2)
            .reshape([-1]);
        BinaryCrossEntropyLossConfig::new()
            .with_logits(true)
            .init(&scores.device())
            .forward(scores, clicks.clicked)
    }
}
