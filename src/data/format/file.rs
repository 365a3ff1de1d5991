use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek, SeekFrom},
    ops::Range,
    path::{Path, PathBuf},
    time::SystemTime,
};

use flate2::bufread::MultiGzDecoder;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use crate::data::DataError;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// A file's identity is its length and this many evenly spread probes of this many bytes.
const PROBES: u64 = 64;
const PROBE_BYTES: u64 = 4 << 10;

/// A file, plain or gzip, that is read in pieces by any thread.
pub(super) struct DataFile {
    pub path: PathBuf,
    /// The length after unpacking.
    pub len: u64,
    pub identity: u64,
    pub stamp: Stamp,
    /// Gzip cannot be read from the middle, so it is unpacked once, into a file that has no name
    /// and vanishes with the process. A plain file is opened for each read: there may be thousands.
    unpacked: Option<Mutex<File>>,
}

/// What changes when a file is written or replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    created: Option<SystemTime>,
}

impl Stamp {
    fn of(metadata: &fs::Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            created: metadata.created().ok(),
        }
    }
}

impl DataFile {
    pub fn open(path: &Path) -> Result<Self, DataError> {
        let mut file = Self::open_packed(path).map_err(|error| DataError::io(path, error))?;
        // By content, because browsers unpack downloads and keep the `.gz`.
        if file.head(GZIP_MAGIC.len())? == GZIP_MAGIC {
            let (unpacked, len) =
                unpack(file.reopen()?).map_err(|error| DataError::io(path, error))?;
            (file.unpacked, file.len) = (Some(Mutex::new(unpacked)), len);
        }
        let mut hasher = Xxh3::with_seed(file.len);
        let stride = (file.len.saturating_sub(PROBE_BYTES)).div_ceil(PROBES - 1).max(PROBE_BYTES);
        for start in (0..PROBES).map(|probe| probe * stride).take_while(|&start| start < file.len) {
            let end = file.len.min(start + PROBE_BYTES);
            hasher.update(&file.read(end.saturating_sub(PROBE_BYTES)..end)?);
        }
        file.identity = hasher.digest();
        Ok(file)
    }

    fn open_packed(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let (path, stamp) = (std::path::absolute(path)?, Stamp::of(&metadata));
        Ok(Self { path, len: metadata.len(), identity: 0, stamp, unpacked: None })
    }

    /// The file as it is stored, if it is still the one that was opened.
    pub fn reopen(&self) -> Result<File, DataError> {
        let open =
            || File::open(&self.path).and_then(|file| Ok((Stamp::of(&file.metadata()?), file)));
        let (stamp, file) = open().map_err(|error| DataError::io(&self.path, error))?;
        if stamp != self.stamp {
            return Err(self.invalid("the file has changed since it was opened"));
        }
        Ok(file)
    }

    /// The first `len` bytes, or all if there are fewer.
    pub fn head(&self, len: usize) -> Result<Vec<u8>, DataError> {
        self.read(0..self.len.min(len as u64))
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>, DataError> {
        self.read_all([range])
    }

    /// The given ranges, end to end.
    pub fn read_all(
        &self,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<Vec<u8>, DataError> {
        let read = |file: &mut File| {
            let mut bytes = Vec::new();
            for Range { start, end } in ranges {
                if end > self.len {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                bytes.reserve((end - start) as usize);
                file.seek(SeekFrom::Start(start))?;
                if (file.take(end - start).read_to_end(&mut bytes)? as u64) < end - start {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(bytes)
        };
        match &self.unpacked {
            Some(file) => read(&mut file.lock()),
            None => read(&mut self.reopen()?),
        }
        .map_err(|error| DataError::io(&self.path, error))
    }

    pub fn invalid(&self, problem: impl ToString) -> DataError {
        DataError::invalid(&self.path, problem)
    }
}

fn unpack(packed: File) -> io::Result<(File, u64)> {
    let mut input = MultiGzDecoder::new(BufReader::with_capacity(1 << 16, packed));
    let mut copy = || {
        let mut output = BufWriter::with_capacity(1 << 18, tempfile::tempfile()?);
        let len = io::copy(&mut input, &mut output)?;
        Ok((output.into_inner()?, len))
    };
    copy().map_err(|error: io::Error| {
        let folder = std::env::temp_dir();
        io::Error::new(
            error.kind(),
            format!("{error}, while unpacking it into {}", folder.display()),
        )
    })
}
