//! Keeps the indexes of large text files. A cache that is stale, damaged or unwritable costs a scan.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::index::Index;
use crate::data::{Block, format::file::DataFile};

/// Smaller files are scanned in a few milliseconds.
const MIN_CACHED_BYTES: u64 = 16 << 20;

pub(super) struct Cache {
    path: PathBuf,
    /// Seeds the checksum, so that an index of another state of the file fails it.
    file_state: u64,
}

impl Cache {
    pub fn of(file: &DataFile, folder: Option<&Path>, settings: &str) -> Option<Self> {
        let usual = || {
            Some(dirs::cache_dir()?.join("burn-convoy")).filter(|_| file.len >= MIN_CACHED_BYTES)
        };
        let name = xxh3_64(format!("{:?} {settings}", file.path).as_bytes());
        let state = format!("{} {:?} {}", env!("CARGO_PKG_VERSION"), file.stamp, file.identity);
        let path = folder.map(PathBuf::from).or_else(usual)?.join(format!("{name:016x}.index"));
        Some(Self { path, file_state: xxh3_64(state.as_bytes()) })
    }

    pub fn load(&self) -> Option<Index> {
        let bytes = fs::read(&self.path).ok()?;
        let (mut body, checksum) = bytes.split_last_chunk()?;
        if xxh3_64_with_seed(body, self.file_state) != u64::from_le_bytes(*checksum) {
            return None;
        }
        let mut words = |count: u64| -> Option<Vec<u64>> {
            let words = body.split_off(..usize::try_from(count).ok()?.checked_mul(8)?)?;
            Some(words.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect())
        };
        let [content_hash, facts, blocks] = words(3)?.try_into().ok()?;
        let facts = words(facts)?;
        let unpack = |&[offset, line, records, bytes]: &[u64; 4]| {
            ([offset, line], Block { records: records as usize, bytes: bytes as usize })
        };
        let (entries, blocks) =
            words(blocks.checked_mul(4)?)?.as_chunks().0.iter().map(unpack).unzip();
        let lengths = body.as_chunks().0.iter().map(|&length| u32::from_le_bytes(length)).collect();
        Some(Index { entries, blocks, lengths, facts, content_hash })
    }

    pub fn save(&self, index: &Index) {
        let Index { entries, blocks, lengths, facts, content_hash } = index;
        let pack = |(&[offset, line], block): (&[u64; 2], &Block)| {
            [offset, line, block.records as u64, block.bytes as u64]
        };
        let head = [*content_hash, facts.len() as u64, blocks.len() as u64];
        let words = head
            .into_iter()
            .chain(facts.iter().copied())
            .chain(entries.iter().zip(blocks).flat_map(pack));
        let mut bytes: Vec<_> = words
            .flat_map(u64::to_le_bytes)
            .chain(lengths.iter().flat_map(|length| length.to_le_bytes()))
            .collect();
        bytes.extend(xxh3_64_with_seed(&bytes, self.file_state).to_le_bytes());

        // Renamed into place, because other ranks may be reading or writing the same index.
        let write = || -> io::Result<()> {
            let folder = self.path.parent().unwrap_or(Path::new("."));
            fs::create_dir_all(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(&bytes)?;
            draft.persist(&self.path)?;
            Ok(())
        };
        if let Err(error) = write() {
            tracing::warn!("cannot cache an index in {}: {error}", self.path.display());
        }
    }
}
