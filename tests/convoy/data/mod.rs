//! Tests of `burn_convoy::data`, and the sources and helpers that they share.

mod batch;
mod csv;
mod ctf;
mod damage;
mod dataset;
mod idx;
#[cfg(feature = "image")]
mod image;
mod lengths;
mod npy;
mod order;
#[cfg(feature = "parquet")]
mod parquet;
mod resume;
mod window;

use std::{
    fs,
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use burn::{
    data::dataloader::{DataLoader, batcher::Batcher},
    tensor::Device,
};
use burn_convoy::data::*;
use flate2::{Compression, write::GzEncoder};
use proptest::test_runner::{Config, RngSeed};
use tempfile::{TempDir, tempdir};

const CHUNK_BYTES: usize = 64 << 10;
const CHUNK_RECORDS: usize = 8;

/// Ids with eight to a chunk, whose reading a test supplies.
pub struct Scripted<F> {
    pub records: usize,
    pub read: F,
}

impl<F> ChunkSource for Scripted<F>
where
    F: Fn(Range<usize>) -> Result<Records<usize>, DataError> + Send + Sync + 'static,
{
    type Item = usize;

    fn extent(&self) -> Extent {
        Extent::Uniform { records: self.records, record_bytes: CHUNK_BYTES / CHUNK_RECORDS }
    }

    fn read(&self, records: Range<usize>) -> Result<Records<usize>, DataError> {
        (self.read)(records)
    }
}

/// Ids in chunks of the given sizes. Id `i` is `length(i)` samples long.
struct Blocks(Vec<usize>);

fn length(id: usize) -> usize {
    1 + id * id % 11
}

impl ChunkSource for Blocks {
    type Item = usize;

    fn extent(&self) -> Extent {
        Extent::Blocks(
            self.0.iter().map(|&records| Block { records, bytes: CHUNK_BYTES }).collect(),
        )
    }

    fn read(&self, records: Range<usize>) -> Result<Records<usize>, DataError> {
        Ok(records.collect())
    }

    fn lengths(&self) -> Result<Option<Vec<u32>>, DataError> {
        Ok(Some((0..self.0.iter().sum()).map(|id| length(id) as u32).collect()))
    }
}

struct AsIs;

impl<T> Batcher<T, Vec<T>> for AsIs {
    fn batch(&self, items: Vec<T>, _device: &Device) -> Vec<T> {
        items
    }
}

type Loader = Arc<BlockLoader<Vec<usize>>>;

fn config(seed: u64, window_chunks: usize) -> BlockRandomizerConfig {
    BlockRandomizerConfig::new(seed).with_window(Window::Bytes(window_chunks * CHUNK_BYTES))
}

fn counting(records: usize) -> impl ChunkSource<Item = usize> {
    Scripted { records, read: |ids: Range<usize>| Ok(ids.collect()) }
}

fn ids(
    seed: u64,
    records: usize,
    window: usize,
) -> BlockRandomizer<impl ChunkSource<Item = usize>> {
    config(seed, window).init(counting(records)).unwrap()
}

fn epoch<T>(loader: &dyn DataLoader<Vec<T>>) -> Vec<Vec<T>> {
    loader.iter().map(Result::unwrap).collect()
}

/// The batches of each step of the next epoch, by worker.
fn steps(loader: &Loader, workers: usize) -> Vec<Vec<Vec<usize>>> {
    let mut steps = Vec::new();
    for worker in 0..workers {
        for (step, batch) in epoch(&*loader.share(worker, workers).unwrap()).into_iter().enumerate()
        {
            steps.resize(steps.len().max(step + 1), Vec::new());
            steps[step].push(batch);
        }
    }
    steps
}

/// The ids of each step, whoever gets them.
fn step_ids(loader: &Loader, workers: usize) -> Vec<Vec<usize>> {
    steps(loader, workers).iter().map(|step| sorted(step.concat())).collect()
}

fn sorted(mut ids: Vec<usize>) -> Vec<usize> {
    ids.sort_unstable();
    ids
}

fn all(records: usize) -> Vec<usize> {
    (0..records).collect()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }
}

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

fn read_with(config: BlockRandomizerConfig, source: FileSource) -> Outcome<Vec<Sequence>> {
    let loader = config.init(source)?.loader(AsIs, 64)?;
    Ok(loader.iter().collect::<Result<Vec<_>, _>>()?.concat())
}

/// All sequences, in stored order.
fn read(source: FileSource) -> Outcome<Vec<Sequence>> {
    read_with(BlockRandomizerConfig::unshuffled().with_prefetch_threads(Some(0)), source)
}

fn column(sequences: &[Sequence], stream: &str) -> Vec<Vec<f64>> {
    sequences.iter().map(|sequence| sequence.values(stream).unwrap()).collect()
}
