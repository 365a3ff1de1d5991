//! A [`SequenceBatch`] makes a tensor when it is asked for one. For a GPU, its loader makes those
//! that the batches before were asked for, so that they are uploaded while the last one trains.

use std::{any::Any, sync::Arc};

use parking_lot::Mutex;

use super::{ImageTransform, SequenceBatch};
use crate::data::DataError;

/// The most tensors of a batch that are made early.
const MAX_HABITS: usize = 16;
/// One that has not been asked for in so many batches is no longer made.
const PATIENCE: usize = 64;

/// A tensor of a stream.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Form {
    Floats,
    Rows,
    Ids,
    Labels,
    PaddingMask,
    Sparse,
    Images(ImageTransform),
}

type Request = (String, Form);
type Made = Arc<dyn Any + Send + Sync>;

/// What a loader's batches are asked for, each with the batches since it last was.
#[derive(Clone, Debug, Default)]
pub(in crate::data) struct Habits(Arc<Mutex<Vec<(Request, usize)>>>);

#[derive(Clone, Debug)]
pub(super) struct Ahead {
    habits: Habits,
    made: Vec<(Request, Made)>,
}

impl Habits {
    /// Leaves any other type of batch as it is.
    pub fn anticipate(&self, batch: &mut dyn Any) {
        let Some(batch) = batch.downcast_mut::<SequenceBatch>() else { return };
        let mut habits = self.0.lock();
        habits.retain_mut(|(_, idle)| {
            *idle += 1;
            *idle < PATIENCE
        });
        let requests: Vec<_> = habits.iter().map(|(request, _)| request.clone()).collect();
        drop(habits);
        // An error comes again when the tensor is asked for.
        let make = |request: Request| Some((request.clone(), batch.make(&request).ok()?));
        let made = requests.into_iter().filter_map(make).collect();
        batch.ahead = Some(Ahead { habits: self.clone(), made });
    }

    fn note(&self, request: &Request) {
        let habits = &mut *self.0.lock();
        match habits.iter().position(|(known, _)| known == request) {
            Some(index) => habits[index].1 = 0,
            None if habits.len() < MAX_HABITS => habits.push((request.clone(), 0)),
            None => {}
        }
    }
}

impl SequenceBatch {
    /// The tensor, if it has been made already.
    pub(super) fn recall<T: Clone + 'static>(
        &self,
        stream: &str,
        form: impl FnOnce() -> Form,
    ) -> Option<T> {
        let (Ahead { habits, made }, request) = (self.ahead.as_ref()?, (stream.to_owned(), form()));
        habits.note(&request);
        made.iter().find(|(known, _)| *known == request)?.1.downcast_ref().cloned()
    }

    fn make(&self, (stream, form): &Request) -> Result<Made, DataError> {
        Ok(match form {
            Form::Floats => Arc::new(self.floats(stream)?),
            Form::Rows => Arc::new(self.rows(stream)?),
            Form::Ids => Arc::new(self.ids(stream)?),
            Form::Labels => Arc::new(self.labels(stream)?),
            Form::PaddingMask => Arc::new(self.padding_mask(stream)?),
            Form::Sparse => Arc::new(self.sparse(stream)?),
            Form::Images(transform) => Arc::new(self.images(stream, transform)?),
        })
    }
}
