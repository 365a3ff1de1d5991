//! How replicas agree.

mod average;

pub(crate) use average::{Averaging, Work};
