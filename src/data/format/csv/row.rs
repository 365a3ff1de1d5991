use super::dialect::Dialect;
use crate::data::format::text::{leading_number, number, quoted};

/// Cuts lines into fields, without their quotes and the spaces around them.
pub(super) struct Splitter {
    reader: csv_core::Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
}

impl Splitter {
    pub fn new(delimiter: u8) -> Self {
        Self {
            reader: csv_core::ReaderBuilder::new().delimiter(delimiter).build(),
            text: Vec::new(),
            ends: Vec::new(),
        }
    }

    /// Empty fields at the end are left out: spreadsheets add them for columns that were once used.
    pub fn split(&mut self, line: &[u8]) -> impl Iterator<Item = &[u8]> + use<'_> {
        self.text.resize(line.len() + 1, 0);
        self.ends.resize(line.len() + 2, 0);
        self.reader.reset();
        let (_, _, written, ended) = self.reader.read_record(line, &mut self.text, &mut self.ends);
        let (_, _, _, last) =
            self.reader.read_record(&[], &mut self.text[written..], &mut self.ends[ended..]);

        let field = |index: usize| {
            let field = self.text
                [index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
                .trim_ascii();
            // A quote after a space is not one to the reader.
            field.strip_prefix(b"\"").and_then(|field| field.strip_suffix(b"\"")).unwrap_or(field)
        };
        let count =
            (0..ended + last).rfind(|&index| !field(index).is_empty()).map_or(0, |index| index + 1);
        (0..count).map(field)
    }
}

pub(super) struct RowParser<'a> {
    dialect: &'a Dialect,
    /// Made when a row first needs it.
    splitter: Option<Splitter>,
}

impl<'a> RowParser<'a> {
    pub fn new(dialect: &'a Dialect) -> Self {
        Self { dialect, splitter: None }
    }

    /// Appends a row's features and gives its label. After an error, any number may have been appended.
    pub fn parse(&mut self, line: &[u8], features: &mut Vec<f32>) -> Result<f64, String> {
        let start = features.len();
        if let Some(label) = self.parse_bare(line, features) {
            return Ok(label);
        }
        features.truncate(start);

        let Dialect { delimiter, decimal_comma, features: width, .. } = *self.dialect;
        let fields: Vec<_> =
            self.splitter.get_or_insert_with(|| Splitter::new(delimiter)).split(line).collect();
        if fields.len() != width + 1 {
            return Err(format!(
                "it has {} values, but the first row has {}",
                fields.len(),
                width + 1
            ));
        }
        let mut label = 0.0;
        for (column, field) in fields.into_iter().enumerate() {
            let bad = |problem| format!("column {}: {} {problem}", column + 1, quoted(field));
            let text = with_decimal_point(field, decimal_comma).map_err(bad)?;
            let (value, _) = leading_number(&text)
                .filter(|&(_, len)| len == text.len())
                .ok_or_else(|| bad("is not a finite number"))?;
            match column {
                0 => label = number(&text).unwrap_or(value.into()),
                _ => features.push(value),
            }
        }
        Ok(label)
    }

    /// The usual row, of nothing but numbers and delimiters, in one pass.
    fn parse_bare(&self, line: &[u8], features: &mut Vec<f32>) -> Option<f64> {
        let Dialect { delimiter, decimal_comma, features: width, .. } = *self.dialect;
        let mut at = memchr::memchr(delimiter, line).filter(|_| decimal_comma != Some(true))?;
        let label = number(&line[..at])?;
        for _ in 0..width {
            let (value, len) = leading_number(line[at..].strip_prefix(&[delimiter])?)?;
            features.push(value);
            at += 1 + len;
        }
        (at == line.len()).then_some(label)
    }
}

fn with_decimal_point(
    field: &[u8],
    decimal_comma: Option<bool>,
) -> Result<std::borrow::Cow<'_, [u8]>, &'static str> {
    if decimal_comma == Some(true) && field.contains(&b'.') {
        return Err("has a point, but `decimal_comma` is set");
    }
    let Some(comma) = memchr::memchr(b',', field).filter(|_| decimal_comma != Some(false)) else {
        return Ok(field.into());
    };
    let whole = field[..comma].strip_prefix(b"-").unwrap_or(&field[..comma]);
    let could_be_thousands =
        matches!(whole, [b'1'..=b'9', ..]) && whole.len() <= 3 && field.len() == comma + 4;
    if could_be_thousands && decimal_comma.is_none() {
        return Err(
            "has a decimal comma or a thousands separator: set `decimal_comma`, or save it without separators",
        );
    }
    Ok([&field[..comma], b".", &field[comma + 1..]].concat().into())
}
