//! Works out from a file's first rows how it was written.

use std::ops::ControlFlow;

use super::{CsvConfig, row::Splitter};
use crate::data::{
    DataError,
    format::{
        Headings,
        file::DataFile,
        text::{Line, for_each_line, number},
    },
};

/// Commas come last, because files with the others may have commas in their numbers.
const DELIMITERS: [u8; 3] = [b';', b'\t', b','];

#[derive(Debug)]
pub(super) struct Dialect {
    pub delimiter: u8,
    pub decimal_comma: Option<bool>,
    /// The columns after the first.
    pub features: usize,
    /// The header's line, or 0.
    header_line: u64,
}

impl Dialect {
    pub fn detect(
        file: &DataFile,
        config: &CsvConfig,
    ) -> Result<(Self, Option<Headings>), DataError> {
        let given = config.delimiter.map(|delimiter| {
            let usable = delimiter.is_ascii()
                && !delimiter.is_ascii_alphanumeric()
                && !"\"\r\n.+-".contains(delimiter);
            usable
                .then_some(delimiter as u8)
                .ok_or_else(|| DataError::Setting(format!("{delimiter:?} cannot be a delimiter")))
        });
        let candidates =
            given.transpose()?.map_or(DELIMITERS.to_vec(), |delimiter| vec![delimiter]);

        let mut rows = Vec::new();
        for_each_line(file, |line| {
            if !is_empty_row(line.text, &candidates) {
                rows.push((line.number, line.text.to_vec()));
            }
            Ok(if rows.len() < 2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        let (Some((first_line, first)), Some((_, last))) = (rows.first(), rows.last()) else {
            return Err(file.invalid("it has no rows"));
        };
        let ambiguous = |problem: &str| DataError::line(&file.path, *first_line, problem);

        // The second row is numbers even under a header, so the right delimiter leaves the most of them.
        let numbers = |delimiter: &&u8| {
            let mut splitter = Splitter::new(**delimiter);
            let is_in_both = splitter.split(first).count() > 1 && splitter.split(last).count() > 1;
            is_in_both
                .then(|| splitter.split(last).filter(|field| numeric(field).is_some()).count())
        };
        let delimiter = *candidates.iter().rev().max_by_key(numbers).filter(|best| numbers(best).is_some()).ok_or_else(|| {
            ambiguous("this row and the next need a label and features, between the same commas, semicolons or tabs; remove any title above the table")
        })?;

        let mut splitter = Splitter::new(delimiter);
        let fields: Vec<_> = splitter.split(first).collect();
        let has_header = config.header.map_or_else(|| is_header(&fields), Ok).map_err(ambiguous)?;
        let is_label = |name: &&[u8]| name.eq_ignore_ascii_case(b"label");
        if let Some(column @ 1..) =
            fields.iter().position(is_label).filter(|_| config.header.is_none())
        {
            let problem = format!(
                "column {} is named label, but the first is read as that: move it there, or set `header`",
                column + 1
            );
            return Err(ambiguous(&problem));
        }
        let (features, header_line) = (fields.len() - 1, if has_header { *first_line } else { 0 });
        let names = fields.iter().map(|name| name.to_ascii_lowercase()).collect();
        let headings = has_header.then(|| Headings { path: file.path.clone(), names });
        Ok((
            Self { delimiter, decimal_comma: config.decimal_comma, features, header_line },
            headings,
        ))
    }

    pub fn is_record(&self, line: &Line) -> bool {
        line.number > self.header_line && !is_empty_row(line.text, &[self.delimiter])
    }
}

/// Spreadsheets write an empty row as its delimiters.
fn is_empty_row(text: &[u8], delimiters: &[u8]) -> bool {
    text.iter().all(|byte| delimiters.contains(byte) || matches!(byte, b' ' | b'\t' | b'"'))
}

fn numeric(field: &[u8]) -> Option<f64> {
    number(&field.iter().map(|&byte| if byte == b',' { b'.' } else { byte }).collect::<Vec<_>>())
}

fn is_header(fields: &[&[u8]]) -> Result<bool, &'static str> {
    let values: Vec<_> = fields.iter().map(|field| numeric(field)).collect();
    let counts_up = |values: &[Option<f64>]| {
        values
            .array_windows()
            .all(|[value, next]| value.is_some() && value.map(|value| value + 1.0) == *next)
    };
    // Spellings of a missing value, which belong to a damaged record.
    let is_name = |(field, value): (&&[u8], &Option<f64>)| {
        value.is_none()
            && !["", "na", "nan", "null"]
                .iter()
                .any(|gap| field.eq_ignore_ascii_case(gap.as_bytes()))
    };
    let names: Vec<_> = fields.iter().zip(&values).map(is_name).collect();

    if fields[0].is_empty() {
        Err(
            "the first column has no name or value, like an index that pandas wrote: remove it, or set `header`",
        )
    } else if values[0] == Some(0.0) && values.len() > 3 && counts_up(&values) {
        Err("the row counts 0, 1, 2..., like the column names that pandas writes: set `header`")
    } else if values[0].is_some() {
        Ok(false)
    } else if names[0]
        && (names[1..].contains(&true) || values.len() > 2 && counts_up(&values[1..]))
    {
        Ok(true)
    } else {
        Err("the row could be a header, or a record whose label is not a number: set `header`")
    }
}
