use std::sync::Arc;

use burn::{
    data::{dataloader::DataLoader, dataset::DatasetError},
    tensor::Device,
};

use super::{Batches, BlockLoader, DataError, order::even_part, whole_shares};

/// The places that a sample is taken from, where the data may be sorted.
const STRATA: usize = 128;

/// One worker's part of a limited number of records from across a loader.
pub(crate) struct Sample<O> {
    parts: Vec<Arc<dyn DataLoader<O>>>,
    /// The share of the parts' records that is kept, in whole batches.
    kept: f64,
}

impl<O: 'static> Sample<O> {
    /// A shuffled [`BlockLoader`] gives its first records. Any other loader gives evenly spread
    /// slices. Those of sorted data would make batches of one class, so with `own_batches` it is read
    /// to its end instead, and every so many of its batches are kept.
    pub fn new(
        loader: &dyn DataLoader<O>,
        limit: usize,
        own_batches: bool,
        worker: usize,
        workers: usize,
        device: &Device,
    ) -> Result<Self, DataError> {
        let (items, share) = (loader.num_items(), |loader| {
            whole_shares(loader, worker..worker + 1, workers, device)
        });
        if items <= limit {
            return Ok(Self { parts: share(loader)?, kept: 1.0 });
        }
        if BlockLoader::recognise(loader).is_some_and(|ours| ours.is_shuffled()) {
            return Ok(Self {
                parts: whole_shares(&*loader.slice(0, limit), worker..worker + 1, workers, device)?,
                kept: 1.0,
            });
        }
        if own_batches {
            return Ok(Self { parts: share(loader)?, kept: limit as f64 / items as f64 });
        }
        let strata = STRATA.min(limit);
        let middle = |stratum| {
            let (whole, len) =
                (even_part(items, stratum, strata), even_part(limit, stratum, strata).len());
            let start = whole.start + (whole.len() - len) / 2;
            loader.slice(start, start + len).to_device(device)
        };
        Ok(Self { parts: (worker..strata).step_by(workers).map(middle).collect(), kept: 1.0 })
    }

    /// The batches, each with its number of records.
    pub fn batches(&self) -> impl Iterator<Item = Result<(O, usize), DatasetError>> {
        let mut owed = 0.0;
        self.parts.iter().flat_map(|part| Batches::new(&**part)).filter(move |batch| {
            let Ok((_, records)) = batch else { return true };
            let is_kept = owed >= 0.0;
            owed += *records as f64 * (self.kept - f64::from(is_kept));
            is_kept
        })
    }
}
