//! NumPy's `.npy`: a magic string, a version, and a Python dictionary that describes the array.

use std::path::Path;

use super::{
    FileSource,
    array::{Array, Element, Header, open_each},
    file::DataFile,
};
use crate::data::DataError;

/// NumPy writes about a hundred bytes for an array of numbers.
const MAX_HEADER_BYTES: u64 = 1 << 16;

impl FileSource {
    /// Opens NumPy `.npy` files of numbers or booleans, as pairs of a stream's name and its file.
    /// The first dimension counts the records, and the others are the shape of their one sample.
    ///
    /// # Errors
    /// If a file is missing, truncated or damaged, or has another number of records than the first.
    pub fn npy<'a, P: AsRef<Path>>(
        files: impl IntoIterator<Item = (&'a str, P)>,
    ) -> Result<Self, DataError> {
        open_each(files, open)
    }
}

fn open(path: &Path) -> Result<Array, DataError> {
    let file = DataFile::open(path)?;
    let (start, len): (u64, u64) = match file.read(0..12)?[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, low, high, ..] => {
            (10, u16::from_le_bytes([low, high]).into())
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', 2 | 3, _, a, b, c, d] => {
            (12, u32::from_le_bytes([a, b, c, d]).into())
        }
        [b'P', b'K', ..] => {
            return Err(file.invalid("it is a .npz archive: unzip it into its .npy files"));
        }
        _ => return Err(file.invalid("not a .npy file of version 1, 2 or 3")),
    };
    if len > MAX_HEADER_BYTES {
        return Err(file.invalid(format!(
            "its header of {len} bytes is above the limit of {MAX_HEADER_BYTES}"
        )));
    }
    let dictionary = file.read(start..start + len)?;
    let header = parse(&String::from_utf8_lossy(&dictionary), start + len)
        .map_err(|problem| file.invalid(problem))?;
    Array::new(file, header)
}

fn parse(dictionary: &str, payload_start: u64) -> Result<Header, String> {
    let dictionary: String = dictionary.replace('"', "'").split_whitespace().collect();
    let damaged = || "its header is damaged".to_string();
    let value = |key: &str| {
        dictionary.split_once(&format!("'{key}':")).map(|(_, rest)| rest).ok_or_else(damaged)
    };

    let descr = value("descr")?.strip_prefix('\'').and_then(|rest| rest.split('\'').next());
    let descr = descr.ok_or("it holds a structured array: save each field as a file of its own")?;
    let element = match descr.trim_start_matches(['<', '>', '|']) {
        "u1" | "b1" => Element::U8,
        "i1" => Element::I8,
        "u2" => Element::U16,
        "i2" => Element::I16,
        "u4" => Element::U32,
        "i4" => Element::I32,
        "u8" => Element::U64,
        "i8" => Element::I64,
        "f2" => Element::F16,
        "f4" => Element::F32,
        "f8" => Element::F64,
        _ => return Err(format!("it holds {descr:?} values, which are not plain numbers")),
    };
    let column_major = match value("fortran_order")? {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => return Err(damaged()),
    };

    let (sizes, _) = value("shape")?
        .strip_prefix('(')
        .and_then(|rest| rest.split_once(')'))
        .ok_or_else(damaged)?;
    // Python 2 wrote its long integers with an L.
    let sizes = sizes.split_terminator(',').map(|size| size.trim_end_matches('L').parse());
    let sizes: Vec<usize> = sizes.collect::<Result<_, _>>().map_err(|_| damaged())?;
    let (&records, shape) =
        sizes.split_first().ok_or("it holds a single number, not an array of records")?;
    Ok(Header {
        element,
        big_endian: descr.starts_with('>'),
        column_major,
        records,
        shape: shape.into(),
        payload_start,
    })
}
