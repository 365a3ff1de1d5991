//! IDX, the format of MNIST and its relatives.

use std::path::{Path, PathBuf};

use super::{
    FileSource,
    array::{Array, Element, Header, open_each, side_by_side},
    file::DataFile,
};
use crate::data::DataError;

impl FileSource {
    /// Opens IDX files, plain or gzip, as pairs of a stream's name and its file.
    ///
    /// # Errors
    /// If a file is missing, truncated or damaged, or has another number of records than the first.
    pub fn idx<'a, P: AsRef<Path>>(
        files: impl IntoIterator<Item = (&'a str, P)>,
    ) -> Result<Self, DataError> {
        open_each(files, open)
    }

    /// Opens a split, such as `train` or `t10k`, of a data set laid out like MNIST: files such as
    /// `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, with or without `.gz`. The streams
    /// are `features` and `label`.
    ///
    /// # Errors
    /// As [`idx`](Self::idx), and unless there are images of `shape` with labels in `0..classes`.
    pub fn mnist(
        folder: impl AsRef<Path>,
        split: &str,
        shape: &[usize],
        classes: usize,
    ) -> Result<Self, DataError> {
        let find = |part: &str, format: &str| -> PathBuf {
            // Unpacking MNIST's own archives by their stored names gives the form with a dot.
            let spellings =
                [("-", ""), ("-", ".gz"), (".", ""), (".", ".gz")].map(|(joint, ending)| {
                    folder.as_ref().join(format!("{split}-{part}{joint}{format}-ubyte{ending}"))
                });
            spellings.iter().find(|path| path.is_file()).unwrap_or(&spellings[1]).clone()
        };
        let images = open(&find("images", "idx3"))?;
        let Header { records, shape: found, .. } = &images.header;
        if *records == 0 || found != shape {
            let problem = format!(
                "it has {records} records of shape {found:?}, but images of shape {shape:?} are needed"
            );
            return Err(images.file.invalid(problem));
        }
        let labels = open(&find("labels", "idx1"))?;
        check_labels(&labels, classes)?;
        side_by_side(vec![("features", images), ("label", labels)])
    }
}

fn check_labels(labels: &Array, classes: usize) -> Result<(), DataError> {
    const LABELS_PER_READ: usize = 1 << 16;
    let Header { element, records, ref shape, .. } = labels.header;
    if shape.iter().any(|&size| size != 1) || !element.is_integer() {
        return Err(labels.file.invalid(format!(
            "labels are one integer for each record, but it holds {element:?} records of shape {shape:?}"
        )));
    }
    for start in (0..records).step_by(LABELS_PER_READ) {
        let (count, mut found) = (LABELS_PER_READ.min(records - start), Vec::<i64>::new());
        labels.read(start..start + count)?.append(0..count, &mut found);
        let is_stray = |&label: &i64| usize::try_from(label).map_or(true, |label| label >= classes);
        if let Some(index) = found.iter().position(is_stray) {
            let problem = format!(
                "record {} has the label {}, outside 0..{classes}",
                start + index,
                found[index]
            );
            return Err(labels.file.invalid(problem));
        }
    }
    Ok(())
}

fn open(path: &Path) -> Result<Array, DataError> {
    let file = DataFile::open(path)?;
    let magic = file.read(0..4)?;
    let element = match magic[..] {
        [0, 0, 0x08, 1..=255] => Element::U8,
        [0, 0, 0x09, 1..=255] => Element::I8,
        [0, 0, 0x0b, 1..=255] => Element::I16,
        [0, 0, 0x0c, 1..=255] => Element::I32,
        [0, 0, 0x0d, 1..=255] => Element::F32,
        [0, 0, 0x0e, 1..=255] => Element::F64,
        _ => {
            return Err(file
                .invalid(format!("not an IDX file: it starts with \"{}\"", magic.escape_ascii())));
        }
    };
    let payload_start = 4 + 4 * u64::from(magic[3]);
    let sizes = file.read(4..payload_start)?;
    let mut shape: Vec<_> =
        sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    let records = shape.remove(0);
    Array::new(
        file,
        Header { element, big_endian: true, column_major: false, records, shape, payload_start },
    )
}
