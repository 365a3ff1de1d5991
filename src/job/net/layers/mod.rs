//! The built-in layer types.

mod dense;
mod input;
mod loss;
mod pointwise;
mod sequence;
mod shape;
mod spatial;

use std::num::NonZero;

use serde::Deserialize;

use crate::{comm::Failure, job::Registry};

pub(in crate::job) fn register(registry: Registry) -> Registry {
    let kinds = [
        dense::register,
        input::register,
        loss::register,
        pointwise::register,
        sequence::register,
        shape::register,
        spatial::register,
    ];
    kinds.into_iter().fold(registry, |registry, register| register(registry))
}

/// The settings of what has none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

/// A number of units or classes, from 1 to 2^24.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "NonZero<usize>")]
struct Size(usize);

impl TryFrom<NonZero<usize>> for Size {
    type Error = Failure;

    fn try_from(size: NonZero<usize>) -> Result<Self, Failure> {
        if size.get() <= 1 << 24 {
            Ok(Self(size.get()))
        } else {
            Err("a size is at most 2^24".into())
        }
    }
}
