use std::{ops::Range, sync::Arc};

use burn::{
    data::{dataloader::DataLoader, dataset::DatasetError},
    tensor::Device,
};

use super::{Batches, BlockLoader, DataError, order::even_part, whole_shares};

/// The places that a sample is taken from, where the data may be sorted.
const STRATA: usize = 128;
/// Fewer and longer ones, where batches must keep their size.
const STRATA_OF_BATCHES: usize = 32;

/// One worker's part of a limited number of records from across a loader.
pub(crate) struct Sample<O> {
    parts: Vec<Arc<dyn DataLoader<O>>>,
    /// The share of the parts' records that is kept, in whole batches.
    kept: f64,
    /// The epoch of a [`BlockLoader`] that it is from.
    epoch: usize,
}

impl<O: 'static> Sample<O> {
    /// The parts of the workers in `wanted`, out of `workers`.
    ///
    /// A [`BlockLoader`] that shuffles all its data at once gives its first records. Any other loader
    /// gives evenly spread slices. Those of sorted data would make batches of one class, so with
    /// `own_batches` it is read to its end instead, and every so many of its batches are kept.
    pub fn deal(
        loader: &dyn DataLoader<O>,
        limit: usize,
        own_batches: bool,
        wanted: Range<usize>,
        workers: usize,
        device: &Device,
    ) -> Result<Vec<Self>, DataError> {
        let (items, ours) = (loader.num_items(), BlockLoader::recognise(loader));
        let epoch = ours.as_ref().map_or(0, |ours| ours.epoch());
        let shared = |loader: &dyn DataLoader<O>, kept| {
            let shares = whole_shares(loader, wanted.clone(), workers, device)?;
            Ok(shares.into_iter().map(|share| Self { parts: vec![share], kept, epoch }).collect())
        };
        let strata = match ours.filter(|ours| ours.is_shuffled()) {
            _ if items <= limit => return shared(loader, 1.0),
            Some(ours) if ours.fits_window() => return shared(&*loader.slice(0, limit), 1.0),
            None if own_batches => return shared(loader, limit as f64 / items as f64),
            Some(_) if own_batches => STRATA_OF_BATCHES.min(limit),
            _ => STRATA.min(limit),
        };
        let middle = |stratum| {
            let (whole, len) =
                (even_part(items, stratum, strata), even_part(limit, stratum, strata).len());
            let start = whole.start + (whole.len() - len) / 2;
            loader.slice(start, start + len).to_device(device)
        };
        let part = |worker| Self {
            parts: (worker..strata).step_by(workers).map(middle).collect(),
            kept: 1.0,
            epoch,
        };
        Ok(wanted.map(part).collect())
    }

    pub fn on(self, device: &Device) -> Self {
        Self { parts: self.parts.iter().map(|part| part.to_device(device)).collect(), ..self }
    }

    /// The batches, each with its number of records.
    pub fn batches(&self) -> impl Iterator<Item = Result<(O, usize), DatasetError>> {
        let mut owed = 0.0;
        let from_start = |part: &Arc<dyn DataLoader<O>>| {
            BlockLoader::recognise(&**part).map_or((), |ours| ours.set_epoch(self.epoch))
        };
        self.parts
            .iter()
            .inspect(move |part| from_start(part))
            .flat_map(|part| Batches::new(&**part))
            .filter(move |batch| {
                let Ok((_, records)) = batch else { return true };
                let is_kept = owed >= 0.0;
                owed += *records as f64 * (self.kept - f64::from(is_kept));
                is_kept
            })
    }
}
