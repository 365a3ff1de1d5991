//! Plain text as windows of characters, for language models.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use burn::config::Config;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::file::visible_entries;
use crate::data::{
    ChunkSource, DataError, Extent, Records, Sequence, SequenceBuilder, Stream, StreamKind,
};

/// The text is held in memory.
const MAX_BYTES: u64 = 1 << 31;
/// Streams hold `f32`.
const MAX_WINDOWS: usize = 1 << 24;

/// Configuration to open text as SINGA's character source does.
///
/// The text is cut into strips, and each strip into windows. Records are the first window of every
/// strip, then the second, and so on. So in stored order and with a global batch of `strips`, each
/// row of a batch goes on where it left off.
///
/// An id is a byte of UTF-8, so the vocabulary is 256 for any text. The streams are `text`, `next`
/// (the id after each), and the numbers of the `strip` and of the `window` in it.
#[derive(Config, Debug)]
pub struct TextConfig {
    /// The ids in a window.
    #[config(default = 50)]
    pub steps: usize,
    /// The number of strips. What is left at their ends is less than a window each, and is dropped.
    #[config(default = 32)]
    pub strips: usize,
    /// From where to where to read, as shares of the whole; all by default.
    #[config(default = "[0.0, 1.0]")]
    pub part: [f64; 2],
}

/// Windows of a text, made by [`TextConfig::open`].
pub struct TextSource {
    text: Vec<u8>,
    steps: usize,
    strips: usize,
    windows: usize,
}

impl TextConfig {
    /// Reads UTF-8 files one after another, up to 2 GiB in all. A folder stands for the visible `.txt` and
    /// `.md` files in it, in the order of their names. Line ends become `\n`, and a BOM is dropped.
    ///
    /// # Errors
    /// If a file cannot be read or is not UTF-8, or the text is too short for a window in each strip.
    pub fn open(
        &self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<TextSource, DataError> {
        let Self { steps, strips, part: [from, to] } = *self;
        if steps == 0 || strips == 0 || !(0.0 <= from && from < to && to <= 1.0) {
            return Err(DataError::Setting(
                "`steps` and `strips` are at least 1, and `part` rises within 0 to 1".into(),
            ));
        }
        let mut text = String::new();
        for path in paths {
            for file in files(path.as_ref())? {
                if fs::metadata(&file)
                    .is_ok_and(|about| about.len() + text.len() as u64 > MAX_BYTES)
                {
                    return Err(DataError::invalid(&file, "it takes the text past 2 GiB"));
                }
                let content =
                    fs::read_to_string(&file).map_err(|error| DataError::io(&file, error))?;
                let mut lines = content.trim_start_matches('\u{feff}').split('\r');
                text.extend(lines.next());
                text.extend(lines.flat_map(|line| ["\n", line.strip_prefix('\n').unwrap_or(line)]));
            }
        }
        let [start, end] = [from, to].map(|share| (share * text.len() as f64) as usize);
        let (mut text, len) = (text.into_bytes(), end - start);
        text.truncate(end);
        text.drain(..start);
        text.shrink_to_fit();
        match len.saturating_sub(1) / strips / steps {
            0 => Err(DataError::Setting(format!(
                "{len} bytes of text are too few for {strips} strips of {steps}: lower either"
            ))),
            MAX_WINDOWS.. => Err(DataError::Setting(format!(
                "a strip has fewer than {MAX_WINDOWS} windows: raise `strips`"
            ))),
            windows => Ok(TextSource { text, steps, strips, windows }),
        }
    }
}

fn files(path: &Path) -> Result<Vec<PathBuf>, DataError> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = visible_entries(path)?;
    files.retain(|file| {
        file.extension()
            .is_some_and(|kind| ["txt", "md"].iter().any(|text| kind.eq_ignore_ascii_case(text)))
    });

    if files.is_empty() {
        Err(DataError::invalid(path, "it holds no .txt or .md file"))
    } else {
        Ok(files)
    }
}

impl TextSource {
    pub(crate) fn builder() -> SequenceBuilder {
        let streams = ["text", "next", "strip", "window"]
            .map(|name| Stream::new(name, StreamKind::Dense, []));
        SequenceBuilder::new(Arc::from(streams))
    }

    /// Adds the record whose ids are `bytes` without the last.
    pub(crate) fn push(
        builder: &mut SequenceBuilder,
        bytes: &[u8],
        strip: usize,
        window: usize,
    ) -> Result<(), DataError> {
        let ids: Vec<_> = bytes.iter().copied().map(f32::from).collect();
        builder.dense("text", &ids[..ids.len() - 1])?;
        builder.dense("next", &ids[1..])?;
        builder.dense("strip", &[strip as f32])?;
        builder.dense("window", &[window as f32])?;
        builder.end_sequence(None);
        Ok(())
    }
}

impl ChunkSource for TextSource {
    type Item = Sequence;

    fn extent(&self) -> Extent {
        let record_bytes = (2 * self.steps + 2) * size_of::<f32>()
            + 4 * size_of::<usize>()
            + size_of::<Sequence>();
        Extent::Uniform { records: self.strips * self.windows, record_bytes }
    }

    fn read(&self, records: Range<usize>) -> Result<Records<Sequence>, DataError> {
        if records.end > self.strips * self.windows {
            return Err(DataError::Chunk { records, problem: "the text has fewer windows".into() });
        }
        let mut builder = Self::builder();
        for (window, strip) in records.map(|record| (record / self.strips, record % self.strips)) {
            let start = (strip * self.windows + window) * self.steps;
            Self::push(&mut builder, &self.text[start..=start + self.steps], strip, window)?;
        }
        Ok(builder.finish())
    }

    fn identity(&self) -> u64 {
        xxh3_64_with_seed(&self.text, ((self.steps as u64) << 32) ^ self.strips as u64)
    }

    fn stamp(sequence: &mut Sequence, key: u64) {
        super::FileSource::stamp(sequence, key);
    }
}
