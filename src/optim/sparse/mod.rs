//! Embedding tables whose steps cost the rows that they touch.
//!
//! - A table keeps each row as of the last step that touched it, beside its optimizer state. Reading
//!   catches a copy of the row up and changes nothing, so no save or evaluation can alter training.
//! - A step does not write to the table either. It gives a new version: the same rows, and a patch.
//!   By the time the patch is applied Burn's `Learner` has dropped its clone, so that happens in
//!   place. If a user has kept one, the table is copied once, as a dense weight would be.
//! - Autodiff and Burn's optimizer see a small stand-in for the table. Its gradient is a ticket,
//!   which names the lookups whose rows' gradients wait in a queue.
//! - On a GPU the rows stay there. The host keeps their clocks, and tells kernels what each has missed.

mod distinct;
mod embedding;
#[cfg(feature = "gpu")]
mod gpu;
mod gradient;
mod handle;
mod history;
mod host;
mod jump;
mod record;
mod storage;
mod table;
mod version;

pub use embedding::SparseEmbedding;
pub(crate) use handle::{TableHandle, offered, tables};
pub(super) use host::lanes;
pub(super) use version::Version;
