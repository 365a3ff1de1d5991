//! Configs as people write them in files.

mod choice;
mod filled;

pub use choice::Choice;
pub(crate) use choice::{ByName, Variants, variants_by_name};
pub(crate) use filled::{Defaults, defaults, filled, filled_list, filled_option};
