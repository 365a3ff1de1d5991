//! What an [`Updater`](super::Updater) asks of its optimizers. Burn's `ModuleOptimizer` stands
//! between them and passes on only a rate, so the request waits on the thread.

use std::cell::Cell;

use super::magnitude::Scale;
use crate::params::set_during;

#[derive(Clone)]
pub(super) enum Request {
    /// Train, with the gradient multiplied by `scale`.
    Train { scale: Scale },
    /// Add a parameter that has no gradient to its average.
    Idle,
    /// Add a statistic, which changes by itself, to its average.
    Track,
    /// Return the average in place of the tensor.
    ReadAverage,
    /// Only zero the momentum, if the rule has any.
    ResetMomentum,
    /// Only give a sparse table the state that was loaded for it.
    Attach,
    /// Only turn a sparse table's state into that of a dense parameter.
    Densify,
}

thread_local! {
    static REQUEST: Cell<Request> = const { Cell::new(Request::PLAIN) };
}

impl Request {
    const PLAIN: Self = Self::Train { scale: Scale::Known(1.0) };

    pub fn current() -> Self {
        let request = REQUEST.replace(Self::PLAIN);
        REQUEST.set(request.clone());
        request
    }

    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        set_during(&REQUEST, self, work).0
    }
}
