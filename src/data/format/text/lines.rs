use std::ops::ControlFlow;

use crate::data::{DataError, format::file::DataFile};

const READ_BYTES: u64 = 1 << 20;
/// A longer line is far more likely a file of another kind than a record.
const MAX_LINE_BYTES: u64 = 256 << 20;

/// A line that is not blank, without its ending.
#[derive(Clone, Copy)]
pub(in crate::data::format) struct Line<'a> {
    pub text: &'a [u8],
    /// From 1.
    pub number: u64,
    pub offset: u64,
}

/// The lines of a piece of a file that starts at a line. They end in LF, CRLF or CR.
pub(super) struct Lines<'a> {
    pub rest: &'a [u8],
    pub number: u64,
    pub offset: u64,
}

impl<'a> Iterator for Lines<'a> {
    type Item = Line<'a>;

    fn next(&mut self) -> Option<Line<'a>> {
        while !self.rest.is_empty() {
            let len = memchr::memchr2(b'\n', b'\r', self.rest).unwrap_or(self.rest.len());
            let ending = if self.rest[len..].starts_with(b"\r\n") { 2 } else { 1 };
            let (line, rest) = self.rest.split_at(self.rest.len().min(len + ending));
            let found = Line { text: &line[..len], number: self.number, offset: self.offset };
            *self = Self { rest, number: self.number + 1, offset: self.offset + line.len() as u64 };
            if !found.text.trim_ascii_start().is_empty() {
                return Some(found);
            }
        }
        None
    }
}

/// Shows `visit` the lines of a file, until it breaks, in memory that follows the longest line.
pub(in crate::data::format) fn for_each_line(
    file: &DataFile,
    mut visit: impl FnMut(Line) -> Result<ControlFlow<()>, DataError>,
) -> Result<(), DataError> {
    let mut offset = match file.head(3)?[..] {
        [0xef, 0xbb, 0xbf] => 3,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..] => {
            return Err(file.invalid("it is UTF-16 or not text: save it as UTF-8"));
        }
        _ => 0,
    };
    let (mut number, mut wanted) = (1, READ_BYTES);
    while offset < file.len {
        let end = file.len.min(offset + wanted);
        let piece = file.read(offset..end)?;
        // A CR at the very end may be half of a CRLF.
        let settled = piece.strip_suffix(b"\r").unwrap_or(&piece);
        let whole_lines = if end == file.len {
            Some(piece.len())
        } else {
            memchr::memrchr2(b'\n', b'\r', settled).map(|at| at + 1)
        };
        let Some(len) = whole_lines else {
            if wanted >= MAX_LINE_BYTES {
                return Err(DataError::line(
                    &file.path,
                    number,
                    "the line is longer than the limit of 256 MiB",
                ));
            }
            wanted *= 2;
            continue;
        };
        let mut lines = Lines { rest: &piece[..len], number, offset };
        for line in &mut lines {
            if visit(line)?.is_break() {
                return Ok(());
            }
        }
        (number, offset, wanted) = (lines.number, lines.offset, READ_BYTES);
    }
    Ok(())
}
