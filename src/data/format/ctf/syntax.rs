//! The parts of a line, on which indexing and parsing must agree.

use crate::data::StreamConfig;

/// What stands before a line's first `|`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Prefix<'a> {
    Nothing,
    Id(u64),
    Junk(&'a [u8]),
}

/// `|name values`
pub(super) struct Sample<'a> {
    pub name: &'a [u8],
    pub values: &'a [u8],
    /// Where `values` starts in the line, from 0.
    pub at: usize,
}

impl Sample<'_> {
    pub fn stream(&self, declared: &[StreamConfig]) -> Option<usize> {
        declared.iter().position(|stream| stream.name_in_file().as_bytes() == self.name)
    }
}

pub(super) fn prefix(line: &[u8]) -> Prefix<'_> {
    let text = line[..memchr::memchr(b'|', line).unwrap_or(line.len())].trim_ascii();
    let digits = str::from_utf8(text).ok().filter(|_| text.iter().all(u8::is_ascii_digit));
    match digits.map(str::parse) {
        _ if text.is_empty() => Prefix::Nothing,
        Some(Ok(id)) => Prefix::Id(id),
        _ => Prefix::Junk(text),
    }
}

/// The samples of a line. A comment ends at the next `|`, so its escaped `|#` is one more comment.
pub(super) fn samples(line: &[u8]) -> impl Iterator<Item = Sample<'_>> {
    let mut pipes = memchr::memchr_iter(b'|', line).peekable();
    let parts =
        std::iter::from_fn(move || Some(pipes.next()? + 1..*pipes.peek().unwrap_or(&line.len())));
    parts.filter(|part| line.get(part.start) != Some(&b'#')).map(|part| {
        let text = &line[part.clone()];
        let (name, values) =
            text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()));
        Sample { name, values, at: part.start + name.len() }
    })
}

/// Tells where sequences begin.
pub(super) struct Borders {
    /// If not, each line is a sequence.
    pub by_id: bool,
    current: Option<u64>,
}

pub(super) enum Role {
    Nothing,
    Begins,
    Continues,
}

impl Borders {
    pub fn new(by_id: bool) -> Self {
        Self { by_id, current: None }
    }

    pub fn role(&mut self, line: &[u8], prefix: Prefix) -> Role {
        match prefix {
            Prefix::Id(id) if self.by_id && self.current.replace(id) != Some(id) => Role::Begins,
            Prefix::Nothing | Prefix::Id(_) if samples(line).next().is_none() => Role::Nothing,
            _ if self.by_id => Role::Continues,
            _ => Role::Begins,
        }
    }
}
