use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom},
    ops::Range,
    path::{Path, PathBuf},
};

use flate2::bufread::MultiGzDecoder;
use parking_lot::Mutex;

use super::element::Element;
use crate::data::DataError;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// One IDX file, checked against its header and open for reading by record.
#[derive(Debug)]
pub(super) struct IdxFile {
    pub path: PathBuf,
    pub header: Header,
    payload: Mutex<File>,
    payload_start: u64,
}

#[derive(Debug)]
pub(super) struct Header {
    pub element: Element,
    pub records: usize,
    /// The dimensions after the first.
    pub shape: Vec<usize>,
    pub record_bytes: usize,
    payload_bytes: u64,
}

/// A failure that does not know its file's name yet.
enum Fault {
    Io(io::Error),
    Invalid(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof => Self::Invalid("the file is truncated".into()),
            _ => Self::Io(error),
        }
    }
}

impl Fault {
    fn at(self, path: &Path) -> DataError {
        match self {
            Self::Io(cause) => DataError::Io { path: path.into(), cause },
            Self::Invalid(problem) => DataError::Invalid { path: path.into(), problem },
        }
    }
}

impl IdxFile {
    pub fn open(path: &Path) -> Result<Self, DataError> {
        Self::open_checked(path).map_err(|fault| fault.at(path))
    }

    fn open_checked(path: &Path) -> Result<Self, Fault> {
        let mut input = BufReader::with_capacity(1 << 16, File::open(path)?);
        // By content, because browsers unpack downloads and keep the `.gz`.
        let (header, payload_start, payload) = if input.fill_buf()?.starts_with(&GZIP_MAGIC) {
            let mut input = MultiGzDecoder::new(input);
            let header = Header::read(&mut input)?;
            // One byte more than promised shows a longer file without unpacking all of it.
            let payload = unpack(input.take(header.payload_bytes.saturating_add(1)))?;
            (header, 0, payload)
        } else {
            (Header::read(&mut input)?, input.stream_position()?, input.into_inner())
        };

        let (found, promised) =
            (payload.metadata()?.len().saturating_sub(payload_start), header.payload_bytes);
        let promise = format!("its header promises {} records in {promised} bytes", header.records);
        if found < promised {
            return Err(Fault::Invalid(format!(
                "the file is truncated: {promise}, but {found} follow"
            )));
        }
        if found > promised {
            return Err(Fault::Invalid(format!(
                "the file is too long: {promise}, but more follow"
            )));
        }
        Ok(Self { path: path.into(), header, payload: Mutex::new(payload), payload_start })
    }

    pub fn read(&self, records: Range<usize>) -> Result<Vec<u8>, DataError> {
        if records.end > self.header.records {
            return Err(self
                .invalid(format!("it has {} records, not {}", self.header.records, records.end)));
        }
        let start = self.payload_start + records.start as u64 * self.header.record_bytes as u64;
        let mut bytes = vec![0; records.len() * self.header.record_bytes];
        let mut payload = self.payload.lock();
        payload
            .seek(SeekFrom::Start(start))
            .and_then(|_| payload.read_exact(&mut bytes))
            .map_err(|error| Fault::from(error).at(&self.path))?;
        Ok(bytes)
    }

    pub fn invalid(&self, problem: String) -> DataError {
        Fault::Invalid(problem).at(&self.path)
    }
}

/// Gzip cannot be read from the middle, so it is unpacked once, into a file that has no name and
/// vanishes with the process.
fn unpack(mut input: impl Read) -> io::Result<File> {
    let mut copy = || {
        let mut output = BufWriter::with_capacity(1 << 18, tempfile::tempfile()?);
        io::copy(&mut input, &mut output)?;
        output.into_inner().map_err(io::Error::from)
    };
    copy().map_err(|error| {
        let folder = std::env::temp_dir();
        io::Error::new(
            error.kind(),
            format!("{error}, while unpacking it into {}", folder.display()),
        )
    })
}

impl Header {
    fn read(input: &mut impl Read) -> Result<Self, Fault> {
        let mut word = || {
            let mut bytes = [0; 4];
            input.read_exact(&mut bytes).map(|()| bytes)
        };
        let magic = word()?;
        let ([0, 0, _, dimensions @ 1..=255], Some(element)) =
            (magic, Element::from_code(magic[2]))
        else {
            return Err(Fault::Invalid(format!(
                "not an IDX file: it starts with \"{}\"",
                magic.escape_ascii()
            )));
        };
        let mut size = || word().map(|bytes| u32::from_be_bytes(bytes) as usize);
        let records = size()?;
        let shape = (1..dimensions).map(|_| size()).collect::<io::Result<Vec<_>>>()?;

        let record_bytes =
            shape.iter().try_fold(element.size(), |bytes, &size| bytes.checked_mul(size));
        let sizes = record_bytes
            .filter(|&bytes| bytes > 0)
            .and_then(|bytes| Some((bytes, (bytes as u64).checked_mul(records as u64)?)));
        let Some((record_bytes, payload_bytes)) = sizes else {
            return Err(Fault::Invalid(format!(
                "its header is damaged: {records} records of shape {shape:?}"
            )));
        };
        Ok(Self { element, records, shape, record_bytes, payload_bytes })
    }
}
