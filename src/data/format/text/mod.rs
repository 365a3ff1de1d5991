//! What the text formats have in common: lines, numbers, and an index of blocks.

mod cache;
mod index;
mod lines;
mod number;

pub(super) use index::{Indexer, TextFile};
pub(super) use lines::{Line, for_each_line};
pub(super) use number::{leading_number, number};

/// A value from a file, cut and escaped to go into a message.
pub(super) fn quoted(value: &[u8]) -> String {
    const LONGEST: usize = 40;
    let ellipsis = if value.len() > LONGEST { "..." } else { "" };
    format!("{:?}{ellipsis}", String::from_utf8_lossy(&value[..value.len().min(LONGEST)]))
}
