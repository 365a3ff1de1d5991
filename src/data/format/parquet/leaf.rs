//! Which of a schema's leaf columns are streams.

use parquet::{
    basic::{ConvertedType, LogicalType, Repetition, Type as Physical},
    file::metadata::ColumnChunkMetaData,
    schema::types::{ColumnDescriptor, SchemaDescriptor},
};

use crate::data::{Stream, StreamConfig, StreamKind, sequence::Numbers};

/// What a column's values are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Value {
    /// Booleans, bytes, and each byte of a string.
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
}

#[derive(Clone)]
pub(super) struct Leaf {
    pub name: String,
    pub column: usize,
    pub kind: StreamKind,
    pub value: Value,
    /// The lists around a value: 0, 1 or 2.
    pub depth: i16,
    /// The definition level of an empty outermost list. Any other below the highest is a null.
    pub empty_level: Option<i16>,
    /// The numbers in a sample, or 0 while that is unknown.
    pub dim: usize,
    pub defines_length: bool,
}

impl Leaf {
    pub fn all(schema: &SchemaDescriptor) -> Vec<Self> {
        (0..schema.num_columns()).filter_map(|column| Self::at(schema, column)).collect()
    }

    fn at(schema: &SchemaDescriptor, column: usize) -> Option<Self> {
        let descriptor = schema.column(column);
        let (kind, value) = value(&descriptor)?;
        let depth = descriptor.max_rep_level();
        if depth > if kind == StreamKind::Bytes { 0 } else { 2 } {
            return None;
        }

        let (mut node, mut names, mut level, mut empty_level) =
            (schema.root_schema(), Vec::new(), 0, None);
        // A list is a group with a repeated group inside, and neither that nor its element has a name of the user's.
        let mut is_element = false;
        for part in descriptor.path().parts() {
            let siblings = node.get_fields();
            let child = siblings.iter().find(|field| field.name() == part)?;
            let repetition = child.get_basic_info().repetition();
            let is_wrapper = repetition == Repetition::REPEATED
                && node.get_basic_info().converted_type() == ConvertedType::LIST;
            let is_media = siblings.len() == 2
                && ["bytes", "path"]
                    .iter()
                    .all(|name| siblings.iter().any(|field| field.name() == *name));
            if is_media && !names.is_empty() {
                // Hugging Face's images and audio; the path is mostly null.
                (part == "bytes").then_some(())?;
            } else if !is_wrapper && !is_element {
                names.push(part.as_str());
            }
            if repetition == Repetition::REPEATED {
                empty_level.get_or_insert(level);
            }
            level += i16::from(repetition != Repetition::REQUIRED);
            (node, is_element) =
                (child, is_wrapper && child.is_group() && child.get_fields().len() == 1);
        }
        let dim = usize::from(depth < 2);
        Some(Self {
            name: names.join("."),
            column,
            kind,
            value,
            depth,
            empty_level,
            dim,
            defines_length: false,
        })
    }

    pub fn declared(found: &[Self], config: &StreamConfig) -> Result<Self, String> {
        let name = config.name_in_file();
        let leaf = found.iter().find(|leaf| leaf.name == name).ok_or_else(|| {
            let names: Vec<_> = found.iter().map(|leaf| &leaf.name).collect();
            format!("it has no column {name:?} that can be read; there are {names:?}")
        })?;
        if config.kind != leaf.kind || (leaf.depth == 0 && config.dim != 1) {
            let shape = if leaf.depth == 0 { " with dim 1" } else { "" };
            return Err(format!("its column {name:?} must be declared {:?}{shape}", leaf.kind));
        }
        Ok(Self {
            name: config.name.clone(),
            dim: config.dim,
            defines_length: config.defines_length,
            ..leaf.clone()
        })
    }

    pub fn stream(&self) -> Stream {
        Stream::new(&self.name, self.kind, if self.dim == 1 { Vec::new() } else { vec![self.dim] })
    }

    pub fn no_numbers(&self) -> Numbers {
        match self.value {
            Value::U8 => Numbers::U8(Vec::new()),
            Value::I32 => Numbers::I32(Vec::new()),
            Value::U32 | Value::I64 | Value::U64 => Numbers::I64(Vec::new()),
            Value::F16 | Value::F32 => Numbers::F32(Vec::new()),
            Value::F64 => Numbers::F64(Vec::new()),
        }
    }

    /// The memory that this column of a row group takes once it is read.
    pub fn bytes(&self, chunk: &ColumnChunkMetaData, rows: usize) -> usize {
        let (count, size) = match self.value {
            _ if self.kind == StreamKind::Bytes => {
                (chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size()), 1)
            }
            Value::U8 => (chunk.num_values(), 1),
            Value::I32 | Value::F16 | Value::F32 => (chunk.num_values(), 4),
            _ => (chunk.num_values(), 8),
        };
        usize::try_from(count)
            .unwrap_or(usize::MAX)
            .saturating_mul(size)
            .saturating_add(rows * size_of::<usize>())
    }
}

fn value(column: &ColumnDescriptor) -> Option<(StreamKind, Value)> {
    use ConvertedType::{DECIMAL, INTERVAL, UINT_8, UINT_32, UINT_64};
    let value = match (column.physical_type(), column.converted_type(), column.logical_type_ref()) {
        (Physical::INT96, ..) | (_, DECIMAL | INTERVAL, _) | (.., Some(LogicalType::Unknown)) => {
            return None;
        }
        (Physical::FIXED_LEN_BYTE_ARRAY, _, Some(LogicalType::Float16)) => Value::F16,
        (Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY, ..) => {
            return Some((StreamKind::Bytes, Value::U8));
        }
        (Physical::BOOLEAN, ..) | (Physical::INT32, UINT_8, _) => Value::U8,
        (Physical::INT32, UINT_32, _) => Value::U32,
        (Physical::INT32, ..) => Value::I32,
        (Physical::INT64, UINT_64, _) => Value::U64,
        (Physical::INT64, ..) => Value::I64,
        (Physical::FLOAT, ..) => Value::F32,
        (Physical::DOUBLE, ..) => Value::F64,
    };
    Some((StreamKind::Dense, value))
}
