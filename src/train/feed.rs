//! A worker's batches for an epoch.

use burn::data::dataloader::DataLoader;

use super::checkpoint::Place;
use crate::{
    comm::{Comm, Failure},
    data::Batches,
    nn::Group,
};

/// Gives the samples of a batch.
pub(crate) type Counter<B> = Box<dyn Fn(&B) -> usize + Send + Sync>;

pub(super) struct Feed<'a, B> {
    share: &'a dyn DataLoader<B>,
    batches: Batches<'a, B>,
    counter: Option<&'a Counter<B>>,
    /// With split layers all workers run every batch, and one that has none runs this, with no weight.
    filler: Option<&'a dyn DataLoader<B>>,
}

pub(super) struct Fed<B> {
    pub batch: B,
    /// Both are 0 for a filler.
    pub records: usize,
    pub samples: usize,
    pub group: Option<Group>,
}

impl<'a, B: 'static> Feed<'a, B> {
    /// What is left after `place`. A `BlockLoader` is there already; others are read up to it.
    pub fn new(
        share: &'a dyn DataLoader<B>,
        place: Place,
        counter: Option<&'a Counter<B>>,
        filler: Option<&'a dyn DataLoader<B>>,
    ) -> Result<Self, Failure> {
        let mut batches = if place.loader.is_some() && place.is_spent {
            Batches::none()
        } else {
            Batches::new(share)
        };
        if place.loader.is_none() {
            batches.by_ref().take(place.batches).try_for_each(|batch| batch.map(drop))?;
        }
        Ok(Self { share, batches, counter, filler })
    }

    pub fn place(&self) -> Place {
        Place { batches: self.batches.taken, is_spent: self.batches.is_spent(), loader: None }
            .in_share(self.share)
    }

    /// Whether it is known that no batch is left.
    pub fn is_spent(&self, comm: &Comm) -> Result<bool, Failure> {
        let is_spent = self.batches.is_spent();
        Ok(if self.filler.is_some() {
            !comm.all_gather(&[is_spent.into()])?.contains(&0)
        } else {
            is_spent
        })
    }

    pub fn next(&mut self, comm: &Comm) -> Result<Option<Fed<B>>, Failure> {
        let fed = self.batches.next().transpose()?.map(|(batch, records)| {
            let samples = self.counter.map_or(records, |count| count(&batch));
            Fed { batch, records, samples, group: None }
        });
        let Some(filler) = self.filler else { return Ok(fed) };
        let (records, samples) = fed.as_ref().map_or((0, 0), |fed| (fed.records, fed.samples));
        let all = comm.all_gather(&[records as u64, samples as u64])?;
        let total = |word: usize| all.iter().skip(word).step_by(2).sum::<u64>();
        if total(0) == 0 {
            return Ok(None);
        }
        let batch = match fed {
            Some(fed) => fed.batch,
            None => filler
                .iter()
                .next()
                .ok_or("there is no valid record for an idle worker to run")??,
        };
        let group =
            Group { bridge: comm.bridge(), weight: samples as f64 / total(1).max(1) as f64 };
        Ok(Some(Fed { batch, records, samples, group: Some(group) }))
    }
}
