use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek, SeekFrom},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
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
    /// Gzip cannot be read from the middle, so it is unpacked once, and starts here in a spool. A
    /// plain file is opened for each read.
    unpacked: Option<(Spool, u64)>,
}

/// A file that has no name and vanishes with the process. The files of a source share one, because
/// there may be more of them than a process can have open.
type Spool = Arc<Mutex<File>>;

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
        Self::open_into(path, &mut None)
    }

    pub fn open_each(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> impl Iterator<Item = Result<Self, DataError>> {
        let mut spool = None;
        paths.into_iter().map(move |path| Self::open_into(path.as_ref(), &mut spool))
    }

    fn open_into(path: &Path, spool: &mut Option<Spool>) -> Result<Self, DataError> {
        let mut file = Self::open_packed(path).map_err(|error| DataError::io(path, error))?;
        // By content, because browsers unpack downloads and keep the `.gz`.
        if file.head(GZIP_MAGIC.len())? == GZIP_MAGIC {
            let (spool, place) =
                unpack(file.reopen()?, spool).map_err(|error| DataError::io(path, error))?;
            (file.unpacked, file.len) = (Some((spool, place.start)), place.end - place.start);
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
        let read = |file: &mut File, offset: u64| {
            let mut bytes = Vec::new();
            for Range { start, end } in ranges {
                if end > self.len {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                bytes.reserve((end - start) as usize);
                file.seek(SeekFrom::Start(offset + start))?;
                if (file.take(end - start).read_to_end(&mut bytes)? as u64) < end - start {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(bytes)
        };
        match &self.unpacked {
            Some((spool, offset)) => read(&mut spool.lock(), *offset),
            None => read(&mut self.reopen()?, 0),
        }
        .map_err(|error| DataError::io(&self.path, error))
    }

    pub fn invalid(&self, problem: impl ToString) -> DataError {
        DataError::invalid(&self.path, problem)
    }
}

fn unpack(packed: File, spool: &mut Option<Spool>) -> io::Result<(Spool, Range<u64>)> {
    let mut input = MultiGzDecoder::new(BufReader::with_capacity(1 << 16, packed));
    let mut copy = || {
        let spool = match spool {
            Some(spool) => spool,
            None => spool.insert(Arc::new(tempfile::tempfile()?.into())),
        };
        let file = &mut *spool.lock();
        let start = file.seek(SeekFrom::End(0))?;
        let mut output = BufWriter::with_capacity(1 << 18, file);
        let len = io::copy(&mut input, &mut output)?;
        output.into_inner()?;
        Ok((spool.clone(), start..start + len))
    };
    copy().map_err(|error: io::Error| {
        let folder = std::env::temp_dir();
        io::Error::new(
            error.kind(),
            format!("{error}, while unpacking it into {}", folder.display()),
        )
    })
}

/// What a folder holds, in the order of the names, without hidden files.
pub(super) fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>, DataError> {
    let list =
        || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut paths = list().map_err(|error| DataError::io(folder, error))?;
    // The second is what unpacking a Mac's zip file leaves behind.
    paths.retain(|path| {
        path.file_name()
            .is_some_and(|name| !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX")
    });
    paths.sort();
    Ok(paths)
}
