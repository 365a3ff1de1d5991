//! A loader's place, and the iterator that moves it.

use std::ops::Range;

use burn::{
    data::{
        dataloader::{DataLoaderIterator, Progress},
        dataset::DatasetError,
    },
    tensor::Device,
};
use parking_lot::Mutex;

use super::{
    maker::{Made, Maker},
    odometer::{Distance, Odometers},
    order::Stepper,
    reader::Skipped,
};
use crate::backend::is_gpu;

#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub epoch: usize,
    pub offset: usize,
    pub skipped: Skipped,
}

impl Position {
    pub fn start_of(epoch: usize) -> Self {
        Self { epoch, ..Self::default() }
    }

    fn start_of_next(self) -> Self {
        Self { epoch: self.epoch.saturating_add(1), offset: 0, ..self }
    }
}

pub(super) struct Cursor<O> {
    pub position: Position,
    /// The iterator that has begun this epoch and not finished it.
    open: Option<u64>,
    iterators: u64,
    /// The reader of the last epoch, which has prefetched the start of the next.
    parked: Option<Maker<O>>,
}

impl<O> Cursor<O> {
    pub fn new(position: Position) -> Self {
        Self { position, open: None, iterators: 0, parked: None }
    }

    pub fn seek(&mut self, position: Position) {
        (self.position, self.open) = (position, None);
    }

    /// Where a new iterator starts. It gets a whole epoch even if the last one was abandoned.
    pub fn upcoming(&self) -> Position {
        if self.open.is_some() { self.position.start_of_next() } else { self.position }
    }

    /// Starts an iterator, and gives its number and any reader that is at hand.
    pub fn begin(&mut self) -> (u64, Option<Maker<O>>) {
        self.position = self.upcoming();
        self.iterators += 1;
        self.open = Some(self.iterators);
        (self.iterators, self.parked.take())
    }
}

pub(super) struct Epoch<'a, O> {
    pub cursor: &'a Mutex<Cursor<O>>,
    pub odometers: &'a Odometers,
    /// Whether the next step is the first of the whole loader's epoch.
    pub begins: bool,
    /// False for a slice.
    pub is_whole: bool,
    pub number: u64,
    pub stepper: Stepper<'a>,
    /// `None` once the epoch has ended, well or badly.
    pub read: Option<Maker<O>>,
    pub device: Device,
    pub position: Position,
    /// The positions still to come.
    pub rest: Range<usize>,
    /// Those that come after the batch that is being made, if one is.
    pub after_next: Option<Range<usize>>,
    pub delivered: usize,
    pub expected: usize,
}

impl<O> Epoch<'_, O> {
    /// Has the next batch made, unless that is under way, and gives the positions after it.
    fn begin_batch(&mut self) -> Option<Range<usize>> {
        if self.after_next.is_none() {
            let mut rest = self.rest.clone();
            let positions = if rest.is_empty() { Vec::new() } else { self.stepper.take(&mut rest) };
            self.read.as_mut()?.begin(positions, self.position.skipped, &self.device);
            self.after_next = Some(rest);
        }
        self.after_next.clone()
    }

    /// Publishes the position, unless the loader has been moved since this iterator began.
    fn publish(&mut self, failed: bool) {
        let ended = failed || self.rest.is_empty();
        let reader = self.read.take_if(|_| ended);
        let mut cursor = self.cursor.lock();
        if cursor.open != Some(self.number) {
            return;
        }
        cursor.position = self.position;
        if ended {
            // After a failure, the next iterator tries the same batch again.
            cursor.seek(if failed { self.position } else { self.position.start_of_next() });
            // A slice has not read ahead for its own next epoch, and many may be kept at once.
            cursor.parked = reader.filter(|_| self.is_whole);
        }
    }
}

impl<O> Iterator for Epoch<'_, O> {
    type Item = Result<O, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let rest = self.begin_batch()?;
            self.after_next = None;
            let Made { batch, skipped } = self.read.as_mut()?.finish();
            let made = match batch {
                Ok(made) => made,
                Err(error) => {
                    self.publish(true);
                    return Some(Err(DatasetError::new(error)));
                }
            };
            let records = rest.start - self.rest.start;
            self.odometers.advance(Distance {
                epochs_begun: std::mem::take(&mut self.begins).into(),
                records,
            });
            self.position.offset += records;
            (self.position.skipped, self.rest) = (skipped, rest);
            self.publish(false);
            if let Some((batch, records)) = made {
                self.delivered += records;
                if is_gpu(&self.device) && self.read.is_some() {
                    self.begin_batch();
                }
                return Some(Ok(batch));
            }
        }
    }
}

impl<O> DataLoaderIterator<O> for Epoch<'_, O> {
    fn progress(&self) -> Progress {
        // Burn flushes accumulated gradients when the two are equal, and skipped records or uneven
        // lengths make the total an estimate.
        let total = if self.rest.is_empty() {
            self.delivered
        } else {
            self.expected.max(self.delivered + 1)
        };
        Progress::new(self.delivered, total, Some("items".into()))
    }
}
