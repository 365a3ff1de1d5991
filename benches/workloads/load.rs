//! Epochs of `f32` batches of 256 images with no training, from the files that `load_peer.py` wrote.

use std::{
    error::Error,
    fs::{self, File},
    hint::black_box,
    io::Write,
    ops::Range,
    path::Path,
    time::Instant,
};

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    prelude::*,
};
use burn_convoy::data::*;

use crate::{Outcome, median};

const BATCH: usize = 256;
const PIXELS: usize = 784;
const EPOCHS: usize = 3;

type Batch = (Tensor<2>, Tensor<1, Int>);

fn batch(images: Vec<Sequence>, device: &Device) -> Result<Batch, DataError> {
    let images = SequenceBatch::new(images, device);
    Ok((images.rows("features")?, images.labels("label")?))
}

/// An item as Burn's own MNIST has it: its pixels inline.
type Image = ([u8; PIXELS], u8);

struct Stack;

impl Batcher<Image, Batch> for Stack {
    fn batch(&self, images: Vec<Image>, device: &Device) -> Batch {
        let mut pixels = Vec::with_capacity(images.len() * PIXELS);
        images
            .iter()
            .for_each(|(image, _)| pixels.extend(image.iter().map(|&pixel| f32::from(pixel))));
        let labels: Vec<_> = images.iter().map(|&(_, label)| i32::from(label)).collect();
        let pixels = TensorData::new(pixels, [images.len(), PIXELS]);
        (Tensor::from_data(pixels, device), Tensor::from_data(&labels[..], device))
    }
}

fn arrays(folder: &Path) -> Result<FileSource, DataError> {
    FileSource::npy(["features", "label"].map(|name| (name, folder.join(format!("{name}.npy")))))
}

fn streams() -> Vec<StreamConfig> {
    vec![StreamConfig::dense("features", PIXELS), StreamConfig::dense("label", 1)]
}

fn ctf(folder: &Path, name: &str) -> Result<FileSource, DataError> {
    CtfConfig::new(streams()).with_index_folder(Some(folder.into())).open([folder.join(name)])
}

fn in_memory(source: &FileSource) -> Result<InMemDataset<Image>, Box<dyn Error>> {
    let mut images = Vec::new();
    for image in source.read(0..source.extent().records())?.iter().flatten() {
        images.push((image.bytes("features")?.try_into()?, image.bytes("label")?[0]));
    }
    Ok(InMemDataset::new(images))
}

/// The window is a quarter of the data.
pub fn samples_per_second(case: &str, contestant: &str, folder: &Path) -> Outcome {
    let config = |extent: Extent| {
        let order = BlockRandomizerConfig::new(0).with_shuffle(contestant != "unshuffled");
        order.with_window(Window::Bytes(extent.bytes() / 4))
    };
    let source = match case {
        "load-ctf" => ctf(folder, "images.ctf")?,
        "load-csv" => CsvConfig::new()
            .with_index_folder(Some(folder.into()))
            .open([folder.join("images.csv")])?,
        "load-parquet" => {
            ParquetConfig::new().with_streams(streams()).open([folder.join("images.parquet")])?
        }
        _ => arrays(folder)?,
    };
    if contestant == "burn" {
        epochs(
            &*DataLoaderBuilder::new(Stack).batch_size(BATCH).shuffle(0).build(in_memory(&source)?),
        )
    } else if case == "load-dataset" {
        let source = DatasetSource::new(in_memory(&source)?, size_of::<Image>());
        epochs(&*config(source.extent()).init(source)?.loader(Stack, BATCH)?)
    } else {
        epochs(&*config(source.extent()).init(source)?.loader_with(BATCH, batch)?)
    }
}

fn epochs(loader: &dyn DataLoader<Batch>) -> Outcome {
    let mut rates = Vec::new();
    for _ in 0..EPOCHS {
        let start = Instant::now();
        loader.iter().try_for_each(|batch| black_box(batch).map(drop))?;
        rates.push(loader.num_items() as f64 / start.elapsed().as_secs_f64());
    }
    Ok(median(rates))
}

/// Reading and parsing on one thread, with the index at hand.
pub fn ctf_megabytes_per_second(contestant: &str, folder: &Path) -> Outcome {
    let name = if contestant == "convoy decimals" { "decimals.ctf" } else { "images.ctf" };
    let config = BlockRandomizerConfig::unshuffled()
        .with_window(Window::Chunks(2))
        .with_prefetch_threads(Some(0));
    let loader = config.init(ctf(folder, name)?)?.loader_with(BATCH, |images, _| Ok(images))?;
    let start = Instant::now();
    loader.iter().try_for_each(|batch| batch.map(drop))?;
    Ok(fs::metadata(folder.join(name))?.len() as f64 / 1e6 / start.elapsed().as_secs_f64())
}

struct TenBillion;

impl ChunkSource for TenBillion {
    type Item = usize;

    fn extent(&self) -> Extent {
        Extent::Uniform { records: 10_000_000_000, record_bytes: 64 }
    }

    fn read(&self, records: Range<usize>) -> Result<Records<usize>, DataError> {
        Ok(records.collect())
    }
}

/// From the config to the first batch, with the reading of its chunks.
pub fn seek_milliseconds(contestant: &str) -> Outcome {
    let start = Instant::now();
    let loader =
        BlockRandomizerConfig::new(0).init(TenBillion)?.loader_with(BATCH, |ids, _| Ok(ids))?;
    if contestant == "convoy resume" {
        let mut state = serde_json::to_value(loader.state())?;
        state["offset"] = 9_000_000_000_u64.into();
        loader.load_state(&serde_json::from_value(state)?)?;
    }
    loader.iter().next().ok_or("no batch")??;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// The process's peak resident memory, over a file of black images and a window of 64 MB.
pub fn peak_megabytes(contestant: &str) -> Outcome {
    const WINDOW: usize = 64_000_000;
    let (windows, epochs) = match contestant {
        "convoy one epoch" => (10, 1),
        "convoy 100x" => (100, EPOCHS),
        _ => (10, 10),
    };
    let (folder, records) = (tempfile::tempdir()?, windows * WINDOW / PIXELS);
    let path = folder.path().join("black.idx");
    let mut file = File::create(&path)?;
    file.write_all([0x0802, records as u32, PIXELS as u32].map(u32::to_be_bytes).as_flattened())?;
    file.set_len((12 + records * PIXELS) as u64)?;

    let config = BlockRandomizerConfig::new(0).with_window(Window::Bytes(WINDOW));
    let rows = |images, device: &Device| SequenceBatch::new(images, device).rows("features");
    let loader = config.init(FileSource::idx([("features", path)])?)?.loader_with(BATCH, rows)?;
    (0..epochs).flat_map(|_| loader.iter()).try_for_each(|batch| batch.map(drop))?;

    crate::peak_megabytes()
}
