//! A worker's side of validation under Burn's metrics.

use burn::{
    data::dataloader::DataLoader,
    train::{InferenceStep, LearnerModel},
};

use super::{
    courier::{Courier, Parcel},
    worker::Observer,
};
use crate::{
    comm::{Comm, Failure},
    data::Batches,
    params::device,
};

/// The batches that a worker sends to rank 0 at a time.
const BATCHES_PER_DELIVERY: usize = 8;

/// Runs a model that is in inference mode over a share of the validation data. With a `courier`,
/// all ranks take part, and only rank 0's observer hears of the batches.
pub(super) fn validate<M: LearnerModel>(
    comm: &Comm,
    model: &M,
    share: &dyn DataLoader<<M as InferenceStep>::Input>,
    courier: Option<&Courier<<M as InferenceStep>::Output>>,
    observer: &impl Observer<<M as InferenceStep>::Output>,
) -> Result<(), Failure> {
    let mut batches = Batches::new(share).take_while(|_| !observer.interrupted()).fuse();
    loop {
        let (mut outgoing, mut count) = (Vec::new(), 0);
        for batch in batches.by_ref().take(BATCHES_PER_DELIVERY) {
            comm.check()?;
            let (batch, records) = batch?;
            let output = InferenceStep::step(model, batch);
            match courier.filter(|_| comm.team.rank() > 0) {
                Some(courier) => {
                    rmp_serde::encode::write(&mut outgoing, &(records, (courier.pack)(output)))?
                }
                None => observer.batch(output, records, None)?,
            }
            count += 1;
        }
        if let Some(courier) = courier {
            count = comm.all_gather(&[count])?.iter().sum();
            let mut incoming = &comm.send_to_first(outgoing)?[..];
            while !incoming.is_empty() {
                let (records, parcel): (usize, Parcel) = rmp_serde::from_read(&mut incoming)?;
                observer.batch(
                    (courier.unpack)(parcel, &device(model)).ok_or("an output came incomplete")?,
                    records,
                    None,
                )?;
            }
        }
        if count == 0 {
            // Without a meeting, a worker that stalls would have no deadline.
            return Ok(comm.shared(|| ()).map(drop)?);
        }
    }
}
