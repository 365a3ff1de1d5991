//! What workers need from a loader, ours or Burn's.

use std::{hash::Hash, ops::Range, sync::Arc};

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderIterator, Progress},
        dataset::DatasetError,
    },
    tensor::Device,
};
use xxhash_rust::xxh3::Xxh3;

use super::{BlockLoader, DataError, order::even_part};

/// The shares of the workers in `wanted`, out of `workers`; those of others are empty. Reading them
/// leaves `loader` where it is.
pub(crate) fn shares<O: 'static>(
    loader: &dyn DataLoader<O>,
    wanted: Range<usize>,
    workers: usize,
    device: &Device,
) -> Result<Vec<Arc<dyn DataLoader<O>>>, DataError> {
    if wanted.start >= workers {
        return Ok(wanted.map(|_| loader.slice(0, 0)).collect());
    }
    if let Some(ours) = BlockLoader::recognise(loader) {
        return wanted.map(|worker| Ok(ours.share(worker, workers)?.to_device(device))).collect();
    }
    // Burn's loaders seed each slice from the one before, so every rank cuts all of them.
    let slices: Vec<_> = (0..workers)
        .map(|worker| even_part(loader.num_items(), worker, workers))
        .map(|part| loader.slice(part.start, part.end))
        .collect();
    Ok(slices[wanted].iter().map(|slice| slice.to_device(device)).collect())
}

/// As [`shares`], but of a whole epoch even where `loader` has been resumed in the middle of one.
pub(crate) fn whole_shares<O: 'static>(
    loader: &dyn DataLoader<O>,
    wanted: Range<usize>,
    workers: usize,
    device: &Device,
) -> Result<Vec<Arc<dyn DataLoader<O>>>, DataError> {
    let shares = shares(loader, wanted, workers, device)?;
    for ours in shares.iter().filter_map(|share| BlockLoader::recognise(&**share)) {
        ours.set_epoch(ours.epoch());
    }
    Ok(shares)
}

/// A loader of one batch with some record. Reading it moves neither `loader` nor a schedule.
pub(crate) fn one_record<O: 'static>(
    loader: &dyn DataLoader<O>,
    device: &Device,
) -> Arc<dyn DataLoader<O>> {
    let slice = BlockLoader::recognise(loader)
        .map_or_else(|| loader.slice(0, 1), |ours| ours.unmetered().slice(0, 1));
    slice.to_device(device)
}

/// A hash that ranks have in common if their shares of `loader` will be disjoint.
pub(crate) fn fingerprint<O: 'static>(loader: &dyn DataLoader<O>) -> u64 {
    let mut hasher = Xxh3::new();
    loader.num_items().hash(&mut hasher);
    if let Some(ours) = BlockLoader::recognise(loader) {
        ours.hash_order(&mut hasher);
    }
    hasher.digest()
}

/// One epoch of a loader, as batches with the number of records in each.
pub(crate) struct Batches<'a, O> {
    /// `None` once it has ended.
    epoch: Option<Box<dyn DataLoaderIterator<O> + 'a>>,
    pub taken: usize,
}

impl<'a, O> Batches<'a, O> {
    pub fn new(loader: &'a dyn DataLoader<O>) -> Self {
        Self { epoch: Some(loader.iter()), taken: 0 }
    }

    pub fn none() -> Self {
        Self { epoch: None, taken: 0 }
    }

    /// Whether it is known, without reading on, that no batch is left.
    pub fn is_spent(&self) -> bool {
        let progress = self.epoch.as_ref().map(|epoch| epoch.progress());
        progress.is_none_or(|progress| progress.items_total > 0 && progress.is_completed())
    }
}

impl<O> Iterator for Batches<'_, O> {
    type Item = Result<(O, usize), DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        let epoch = self.epoch.as_mut()?;
        let before = epoch.progress().items_processed;
        let batch = epoch.next();
        let Progress { items_processed: delivered, items_total: promised, .. } = epoch.progress();
        let Some(batch) = batch else {
            self.epoch = None;
            // When a thread of Burn's loader panics, the epoch just ends.
            let cut_short = DataError::ShortEpoch { delivered, promised };
            return (delivered < promised).then(|| Err(DatasetError::new(cut_short)));
        };
        self.taken += 1;
        // A batch holds something even where a loader of the user's own reports no progress.
        Some(batch.map(|batch| (batch, delivered.saturating_sub(before).max(1))))
    }
}
