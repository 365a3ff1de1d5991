//! Turns the lines of some blocks into sequences.

use std::ops::Range;

use super::{
    Ctf,
    syntax::{Borders, Prefix, Role, prefix, samples},
};
use crate::data::{
    DataError, SequenceBuilder, StreamKind,
    format::text::{Line, leading_number, quoted},
};

/// What is wrong, and how far into a sample's values.
type Fault = (usize, String);

/// The sequence that is being read.
struct Open {
    first_line: u64,
    /// Its lines with samples, unless it has a stream that is not read and may be the longest.
    lines: Option<usize>,
    fault: Option<DataError>,
}

pub(super) fn sequences(
    ctf: &Ctf,
    lines: &mut dyn Iterator<Item = Line>,
    records: &Range<usize>,
) -> SequenceBuilder {
    let mut builder = SequenceBuilder::new(ctf.streams.clone());
    for (column, stream) in builder.columns.iter_mut().zip(&ctf.declared) {
        column.values.reserve(if stream.kind == StreamKind::Dense {
            records.len() * stream.dim
        } else {
            0
        });
    }
    let (mut borders, mut open) = (Borders::new(ctf.facts.by_id), None);
    let mut on_this_line = vec![false; ctf.declared.len()];

    for line in lines {
        let prefix = prefix(line.text);
        match borders.role(line.text, prefix) {
            Role::Nothing => continue,
            Role::Begins => end(ctf, &mut builder, open.take()),
            Role::Continues => {}
        }
        let open =
            open.get_or_insert(Open { first_line: line.number, lines: Some(0), fault: None });
        let mut report = |at: usize, problem: String| {
            let problem = format!("column {}: {problem}", at + 1);
            open.fault
                .get_or_insert_with(|| DataError::line(&ctf.text.file.path, line.number, problem));
        };
        if let Prefix::Junk(text) = prefix {
            report(0, format!("{} is neither a sequence id nor a `|`", quoted(text)));
        }

        on_this_line.fill(false);
        for sample in samples(line.text) {
            let Some(index) = sample.stream(&ctf.declared) else {
                if sample.name.is_empty() {
                    report(sample.at - 1, "a stream's name must follow the `|`".into());
                }
                open.lines = None;
                continue;
            };
            let (stream, column) = (&ctf.declared[index], &mut builder.columns[index]);
            if std::mem::replace(&mut on_this_line[index], true) {
                report(
                    sample.at,
                    format!("the stream {} is on this line twice", quoted(sample.name)),
                );
            }
            let parsed = match stream.kind {
                StreamKind::Sparse => {
                    sparse(sample.values, stream.dim, &mut column.indices, &mut column.values)
                }
                _ => dense(sample.values, stream.dim, &mut column.values),
            };
            column.end_sample(stream.kind);
            if let Err((at, problem)) = parsed {
                report(sample.at + at, problem);
            }
        }
        open.lines = open.lines.map(|lines| lines + usize::from(on_this_line.contains(&true)));
    }
    end(ctf, &mut builder, open);
    builder
}

fn end(ctf: &Ctf, builder: &mut SequenceBuilder, open: Option<Open>) {
    let Some(Open { first_line, lines, fault }) = open else { return };
    let longest = builder.columns.iter().map(|column| column.open_samples()).max().unwrap_or(0);
    let ragged = || {
        let problem = "no stream has a sample on every line of the sequence that starts here";
        lines
            .filter(|&lines| longest < lines)
            .map(|_| DataError::line(&ctf.text.file.path, first_line, problem))
    };
    builder.end_sequence(fault.or_else(ragged));
}

/// Appends exactly `dim` values, even on an error. A short sample is padded with zeros.
fn dense(text: &[u8], dim: usize, values: &mut Vec<f32>) -> Result<(), Fault> {
    let start = values.len();
    values.resize(start + dim, 0.0);
    let mut at = skip_blanks(text, 0);
    for value in &mut values[start..] {
        if at == text.len() {
            break;
        }
        (*value, at) = number_and_blanks(text, at)?;
    }
    if at == text.len() {
        Ok(())
    } else {
        Err((at, format!("the sample has more than {dim} values")))
    }
}

fn sparse(
    text: &[u8],
    dim: usize,
    indices: &mut Vec<u32>,
    values: &mut Vec<f32>,
) -> Result<(), Fault> {
    let mut at = skip_blanks(text, 0);
    while at < text.len() {
        let (mut index, mut colon) = (0_usize, at);
        while let Some(digit @ b'0'..=b'9') = text.get(colon) {
            index = index.saturating_mul(10).saturating_add((digit - b'0').into());
            colon += 1;
        }
        if colon == at || text.get(colon) != Some(&b':') {
            return Err(bad_word(text, at, "is not `index:value`"));
        }
        if index >= dim {
            return Err(bad_word(
                text,
                at,
                &format!("has an index that is not below the declared {dim}"),
            ));
        }
        let value;
        (value, at) = number_and_blanks(text, colon + 1)?;
        indices.push(index as u32);
        values.push(value);
    }
    Ok(())
}

/// The number at `at`, and where the next word starts.
#[inline(always)]
fn number_and_blanks(text: &[u8], at: usize) -> Result<(f32, usize), Fault> {
    match leading_number(&text[at..]) {
        Some((value, len)) if at + len == text.len() => Ok((value, at + len)),
        Some((value, len)) if is_blank(text[at + len]) => {
            Ok((value, skip_blanks(text, at + len + 1)))
        }
        _ => Err(bad_word(text, at, "is not a finite number")),
    }
}

#[inline(always)]
fn skip_blanks(text: &[u8], mut at: usize) -> usize {
    while at < text.len() && is_blank(text[at]) {
        at += 1;
    }
    at
}

fn is_blank(byte: u8) -> bool {
    byte == b' ' || byte == b'\t'
}

#[cold]
fn bad_word(text: &[u8], at: usize, problem: &str) -> Fault {
    let word = text[at..].split(|&byte| is_blank(byte)).next().unwrap_or_default();
    (at, format!("{} {problem}", quoted(word)))
}
