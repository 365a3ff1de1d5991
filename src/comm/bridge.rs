use std::{ops::Range, sync::Arc};

use burn::tensor::TensorData;

use super::{WorkerError, meeting::Meeting, world::Link};
use crate::params::{Buffer, download};

/// A worker's line to the others that borrows nothing, for use inside a model's passes.
#[derive(Clone)]
pub(crate) struct Bridge {
    pub(super) meeting: Arc<Meeting>,
    pub(super) link: Link,
    pub(super) local: Range<usize>,
    pub worker: usize,
}

/// A piece, or none, for or from each worker.
type Pieces = Vec<Option<Buffer>>;

impl Bridge {
    pub fn workers(&self) -> usize {
        self.link.ranks() * self.local.len()
    }

    /// Gives each worker the piece that is meant for it, and gets one from each.
    pub fn all_to_all(&self, pieces: Pieces) -> Result<Pieces, WorkerError> {
        let pieces = pieces.into_iter().map(|piece| piece.map(Buffer::handed_over)).collect();
        self.meeting.attend(self.worker - self.local.start, 0, pieces, |mut seats| {
            let (link, threads) = (self.link, self.local.len());
            let mut parcel = |rank: usize| -> Vec<Pieces> {
                let for_rank = |pieces: &mut &mut Pieces| {
                    pieces[rank * threads..][..threads].iter_mut().map(Option::take).collect()
                };
                seats.iter_mut().map(for_rank).collect()
            };
            let parcels = trade(link, (0..link.ranks()).map(&mut parcel).collect());
            for (sender, pieces) in parcels.into_iter().flatten().enumerate() {
                seats.iter_mut().zip(pieces).for_each(|(seat, piece)| seat[sender] = piece);
            }
        })
    }
}

/// From a parcel for each rank to one from each.
fn trade(link: Link, mut parcels: Vec<Vec<Pieces>>) -> Vec<Vec<Pieces>> {
    const PLAIN: &str = "tensors are plain data";
    let (me, ranks, threads) = (link.rank(), link.ranks(), parcels[0].len());
    let mut pack = |rank: usize| {
        if rank == me {
            return Vec::new();
        }
        let pieces = std::mem::take(&mut parcels[rank]).into_iter().flatten();
        let (places, pieces): (Vec<_>, _) =
            pieces.enumerate().filter_map(|(place, piece)| Some((place, piece?))).unzip();
        rmp_serde::to_vec(&(places, download(pieces))).expect(PLAIN)
    };
    let outgoing: Vec<_> = (0..ranks).map(&mut pack).collect();
    let lengths =
        link.all_gather(&outgoing.iter().map(|bytes| bytes.len() as u64).collect::<Vec<_>>());
    let mut incoming: Vec<_> =
        lengths.chunks(ranks).map(|from| vec![0; from[me] as usize]).collect();
    link.exchange(
        &outgoing.iter().map(Vec::as_slice).enumerate().collect::<Vec<_>>(),
        incoming.iter_mut().map(Vec::as_mut_slice).enumerate().collect(),
    );
    for rank in (0..ranks).filter(|&rank| rank != me) {
        let (places, pieces): (Vec<usize>, Vec<TensorData>) =
            rmp_serde::from_slice(&incoming[rank]).expect(PLAIN);
        parcels[rank] = vec![vec![None; threads]; threads];
        for (place, piece) in places.into_iter().zip(pieces) {
            parcels[rank][place / threads][place % threads] = Some(Buffer::Host(piece));
        }
    }
    parcels
}
