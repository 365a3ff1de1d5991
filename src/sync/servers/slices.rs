//! Cuts a model's buffers, laid end to end, into even shards.

use std::ops::Range;

use burn::tensor::TensorData;

use crate::params::{Listing, bytes_mut};

/// The part of one buffer that lies in one shard.
#[derive(Clone)]
pub(super) struct Slice {
    pub buffer: usize,
    pub elements: Range<usize>,
    pub listing: Listing,
}

impl Slice {
    pub fn zeros(&self) -> TensorData {
        TensorData::full_dtype([self.elements.len()], 0, self.listing.host_dtype())
    }

    fn bytes(&self) -> Range<usize> {
        let size = self.listing.host_dtype().size();
        self.elements.start * size..self.elements.end * size
    }
}

/// The slices of each shard.
pub(super) struct Cut(pub Vec<Vec<Slice>>);

impl Cut {
    pub fn new(listings: &[&Listing], shards: usize) -> Self {
        let total: usize = listings.iter().map(|listing| listing.elements).sum();
        let border = |shard: usize| (shard as u128 * total as u128 / shards as u128) as usize;
        let (mut cut, mut shard, mut start) = (vec![Vec::new(); shards], 0, 0);
        for (buffer, &listing) in listings.iter().enumerate() {
            let mut taken = 0;
            while taken < listing.elements {
                while border(shard + 1) <= start + taken {
                    shard += 1;
                }
                let end = listing.elements.min(border(shard + 1) - start);
                cut[shard].push(Slice { buffer, elements: taken..end, listing: listing.clone() });
                taken = end;
            }
            start += listing.elements;
        }
        Self(cut)
    }

    /// The bytes of each slice of each shard.
    pub fn read<'a>(&self, buffers: &'a [TensorData]) -> Vec<Vec<&'a [u8]>> {
        let bytes = |slice: &Slice| &buffers[slice.buffer].as_bytes()[slice.bytes()];
        self.0.iter().map(|slices| slices.iter().map(bytes).collect()).collect()
    }

    pub fn write<'a>(&self, buffers: &'a mut [TensorData]) -> Vec<Vec<&'a mut [u8]>> {
        let mut rests: Vec<_> = buffers.iter_mut().map(bytes_mut).collect();
        let mut bytes = |slice: &Slice| {
            rests[slice.buffer]
                .split_off_mut(..slice.bytes().len())
                .expect("slices follow each other")
        };
        self.0.iter().map(|slices| slices.iter().map(&mut bytes).collect()).collect()
    }
}
