//! JPEG and PNG images, from class folders or from a stream of bytes.

use std::{
    collections::BTreeMap,
    fs,
    io::Cursor,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use burn::config::Config;
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult, imageops::FilterType};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    FileSource,
    file::visible_entries,
    source::{HANDLE_BYTES, Shard},
};
use crate::data::{
    Block, DataError, Extent, Stream, StreamKind,
    sequence::{Column, Numbers, Table},
};

/// Formats that cannot be decoded are listed too, so that such images are reported and not lost.
const ENDINGS: [&str; 11] =
    ["jpg", "jpeg", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "heic", "avif"];
const MAX_SIDE: usize = 1 << 14;
/// Deeper folders are a loop of links.
const MAX_DEPTH: usize = 16;

/// Configuration to decode JPEG and PNG images into samples of `[height, width, channels]` bytes.
///
/// An image is turned upright as its Exif data says, cut to the proportions around its middle, and
/// scaled. One that cannot be decoded is an invalid record.
#[derive(Config, Debug)]
pub struct ImageConfig {
    /// The height of a sample in pixels.
    pub height: usize,
    /// The width of a sample in pixels.
    pub width: usize,
    /// One channel of brightness instead of red, green and blue.
    #[config(default = false)]
    pub grayscale: bool,
}

impl ImageConfig {
    /// Opens a folder with a subfolder of images for each class, as the streams `image` and `label`.
    /// A label is an index into the returned names, which are sorted. Hidden files are passed over.
    ///
    /// # Errors
    /// If a folder is unreadable, or there are no images in subfolders.
    pub fn open_folder(
        &self,
        root: impl AsRef<Path>,
    ) -> Result<(FileSource, Vec<String>), DataError> {
        let folders = class_folders(root.as_ref())?;
        let classes: Vec<_> = folders.into_iter().map(|(class, _)| class).collect();
        Ok((self.open_folder_as(root, &classes)?, classes))
    }

    /// As [`open_folder`](Self::open_folder), with labels that index the given `classes`. Held-out
    /// images then get the labels of the training data, even if they lack a class.
    ///
    /// # Errors
    /// As that, or if a subfolder with images is not among the classes.
    pub fn open_folder_as(
        &self,
        root: impl AsRef<Path>,
        classes: &[String],
    ) -> Result<FileSource, DataError> {
        let root = root.as_ref();
        let root = std::path::absolute(root).map_err(|error| DataError::io(root, error))?;
        let streams = [self.stream("image")?, Stream::new("label", StreamKind::Dense, [])].into();
        let (labels, mut images) =
            (classes.iter().zip(0..).collect::<BTreeMap<_, _>>(), Vec::new());
        for (class, folder) in class_folders(&root)? {
            let mut paths = Vec::new();
            list_images(&folder, MAX_DEPTH, &mut |path| paths.push(path))?;
            for path in paths {
                let unknown = || DataError::invalid(&folder, "the training data has no such class");
                images.push((path, *labels.get(&class).ok_or_else(unknown)?));
            }
        }
        if images.is_empty() {
            return Err(DataError::invalid(
                &root,
                "it has no subfolders with images, one for each class",
            ));
        }
        let names = images.iter().filter_map(|(path, _)| path.strip_prefix(&root).ok());
        let identity = names
            .fold(0, |hash, name| xxh3_64_with_seed(name.as_os_str().as_encoded_bytes(), hash));
        FileSource::new(vec![Box::new(Folder {
            config: self.clone(),
            root,
            streams,
            images,
            identity,
        })])
    }

    /// Replaces a stream of encoded images, such as a Parquet column, by their pixels.
    ///
    /// # Errors
    /// If `source` has no such stream of bytes.
    pub fn decode(&self, source: FileSource, stream: &str) -> Result<FileSource, DataError> {
        let index = Stream::find(source.streams(), stream)?;
        let mut streams = source.streams().to_vec();
        if streams[index].kind != StreamKind::Bytes {
            return Err(DataError::stream(stream, "does not hold bytes"));
        }
        streams[index] = self.stream(stream)?;
        let streams: Arc<[_]> = streams.into();
        let wrap = |inner| {
            Box::new(Decoded { config: self.clone(), inner, index, streams: streams.clone() }) as _
        };
        FileSource::new(source.shards.into_iter().map(wrap).collect())
    }

    fn stream(&self, name: &str) -> Result<Stream, DataError> {
        if ![self.height, self.width].iter().all(|side| (1..=MAX_SIDE).contains(side)) {
            return Err(DataError::Setting(format!(
                "an image's height and width must be from 1 to {MAX_SIDE}"
            )));
        }
        Ok(Stream::new(name, StreamKind::Dense, [self.height, self.width, self.channels()]))
    }

    fn channels(&self) -> usize {
        if self.grayscale { 1 } else { 3 }
    }

    fn sample_bytes(&self) -> usize {
        self.height * self.width * self.channels()
    }

    /// Appends one sample, which is black if the image is damaged.
    fn append(&self, encoded: &[u8], pixels: &mut Vec<u8>) -> ImageResult<()> {
        let end = pixels.len() + self.sample_bytes();
        let outcome = self.pixels(encoded).map(|decoded| pixels.extend(decoded));
        pixels.resize(end, 0);
        outcome
    }

    fn pixels(&self, encoded: &[u8]) -> ImageResult<Vec<u8>> {
        let mut decoder =
            ImageReader::new(Cursor::new(encoded)).with_guessed_format()?.into_decoder()?;
        image::Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);

        let [height, width] = [self.height, self.width].map(|side| side as u32);
        if (image.height(), image.width()) != (height, width) {
            // Cut first: scaling a long strip to cover the sample would take any amount of memory.
            let scale = (f64::from(image.height()) / f64::from(height))
                .min(f64::from(image.width()) / f64::from(width));
            let [rows, columns] =
                [height, width].map(|side| ((f64::from(side) * scale).round() as u32).max(1));
            let middle = image.crop_imm(
                image.width().saturating_sub(columns) / 2,
                image.height().saturating_sub(rows) / 2,
                columns,
                rows,
            );
            image = middle.resize_exact(width, height, FilterType::Triangle);
        }
        Ok(if self.grayscale {
            image.into_luma8().into_raw()
        } else {
            image.into_rgb8().into_raw()
        })
    }
}

/// Each with the name of its class.
fn class_folders(root: &Path) -> Result<Vec<(String, PathBuf)>, DataError> {
    let named =
        |path: PathBuf| (path.file_name().unwrap_or_default().to_string_lossy().into(), path);
    Ok(visible_entries(root)?.into_iter().filter(|path| path.is_dir()).map(named).collect())
}

fn list_images(
    folder: &Path,
    depth: usize,
    found: &mut impl FnMut(PathBuf),
) -> Result<(), DataError> {
    let deeper = depth
        .checked_sub(1)
        .ok_or_else(|| DataError::invalid(folder, "folders are nested too deeply"))?;
    for path in visible_entries(folder)? {
        if path
            .extension()
            .is_some_and(|ending| ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known)))
        {
            found(path);
        } else if path.is_dir() {
            list_images(&path, deeper, found)?;
        }
    }
    Ok(())
}

struct Folder {
    config: ImageConfig,
    root: PathBuf,
    streams: Arc<[Stream]>,
    images: Vec<(PathBuf, i32)>,
    identity: u64,
}

impl Shard for Folder {
    fn path(&self) -> &Path {
        &self.root
    }

    fn streams(&self) -> &Arc<[Stream]> {
        &self.streams
    }

    fn extent(&self) -> Extent {
        Extent::Uniform {
            records: self.images.len(),
            record_bytes: self.config.sample_bytes() + size_of::<i32>() + HANDLE_BYTES,
        }
    }

    fn read(&self, records: Range<usize>) -> Result<Table, DataError> {
        let images = &self.images[records.clone()];
        let (mut pixels, mut faults) =
            (Vec::with_capacity(images.len() * self.config.sample_bytes()), BTreeMap::new());
        for (row, (path, _)) in images.iter().enumerate() {
            let encoded = fs::read(path).map_err(|error| DataError::io(path, error))?;
            faults.extend(
                self.config
                    .append(&encoded, &mut pixels)
                    .err()
                    .map(|error| (row, DataError::invalid(path, error))),
            );
        }
        let labels = Numbers::I32(images.iter().map(|(_, label)| *label).collect());
        Ok(Table {
            streams: self.streams.clone(),
            columns: [Numbers::U8(pixels), labels].map(Column::plain).into(),
            records,
            faults,
        })
    }

    fn identity(&self) -> u64 {
        self.identity
    }
}

/// A shard with one stream decoded.
struct Decoded {
    config: ImageConfig,
    inner: Box<dyn Shard>,
    index: usize,
    streams: Arc<[Stream]>,
}

impl Shard for Decoded {
    fn path(&self) -> &Path {
        self.inner.path()
    }

    fn streams(&self) -> &Arc<[Stream]> {
        &self.streams
    }

    /// Both forms count, because both are in memory while a block is decoded.
    fn extent(&self) -> Extent {
        let size = self.config.sample_bytes();
        match self.inner.extent() {
            Extent::Uniform { records, record_bytes } => {
                Extent::Uniform { records, record_bytes: record_bytes + size }
            }
            Extent::Blocks(blocks) => {
                let grown = |Block { records, bytes }| Block {
                    records,
                    bytes: bytes.saturating_add(records * size),
                };
                Extent::Blocks(blocks.into_iter().map(grown).collect())
            }
        }
    }

    fn read(&self, records: Range<usize>) -> Result<Table, DataError> {
        let mut table = self.inner.read(records)?;
        let mut pixels = Vec::with_capacity(table.records.len() * self.config.sample_bytes());
        for (row, record) in table.records.clone().enumerate() {
            if let Err(error) =
                self.config.append(table.view(self.index, row).bytes()?, &mut pixels)
            {
                table.faults.entry(row).or_insert_with(|| {
                    DataError::invalid(self.path(), format!("row {record}: {error}"))
                });
            }
        }
        table.columns[self.index] = Column::plain(Numbers::U8(pixels));
        Ok(Table { streams: self.streams.clone(), ..table })
    }

    fn lengths(&self) -> Result<Option<Vec<u32>>, DataError> {
        self.inner.lengths()
    }

    fn identity(&self) -> u64 {
        self.inner.identity()
    }
}
