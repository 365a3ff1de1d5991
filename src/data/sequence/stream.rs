use burn::config::Config;
use serde::{Deserialize, Serialize};

use crate::data::DataError;

/// How a stream stores a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum StreamKind {
    /// Every number.
    Dense,
    /// Pairs of index and value; all else is zero.
    Sparse,
    /// A string of bytes of any length, such as text or an encoded image. A sequence has one.
    Bytes,
}

/// One named input of a source, such as its features or its labels.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stream {
    /// The name that batches know it by.
    pub name: String,
    /// How it stores a sample.
    pub kind: StreamKind,
    /// The shape of one sample, such as `[28, 28]`. Empty for a single number, and for bytes.
    pub shape: Vec<usize>,
}

impl Stream {
    /// A stream with samples of the given shape.
    pub fn new(name: impl Into<String>, kind: StreamKind, shape: impl Into<Vec<usize>>) -> Self {
        Self { name: name.into(), kind, shape: shape.into() }
    }

    /// The numbers in one sample, with its zeros.
    pub fn dim(&self) -> usize {
        self.shape.iter().product()
    }

    pub(in crate::data) fn find(streams: &[Self], name: &str) -> Result<usize, DataError> {
        streams.iter().position(|stream| stream.name == name).ok_or_else(|| {
            let names: Vec<_> = streams.iter().map(|stream| &stream.name).collect();
            DataError::stream(name, format!("is not among {names:?}"))
        })
    }
}

/// Declares a stream to read, for formats whose files do not say all about theirs.
#[derive(Config, Debug, PartialEq, Eq)]
pub struct StreamConfig {
    /// The name that batches know it by.
    pub name: String,
    /// How it stores a sample.
    pub kind: StreamKind,
    /// The numbers in one sample, with its zeros.
    pub dim: usize,
    /// Its name in the file, if that is another.
    pub alias: Option<String>,
    /// Whether this stream's samples are the length of a sequence. By default the longest's are.
    #[config(default = false)]
    pub defines_length: bool,
}

impl crate::settings::Defaults for StreamConfig {
    const REQUIRED: &[&str] = &["name", "dim"];

    fn defaults() -> Self {
        Self::dense("", 0)
    }
}

impl StreamConfig {
    /// A dense stream of `dim` numbers to a sample.
    pub fn dense(name: &str, dim: usize) -> Self {
        Self::new(name.into(), StreamKind::Dense, dim)
    }

    /// A sparse stream whose indices are below `dim`.
    pub fn sparse(name: &str, dim: usize) -> Self {
        Self::new(name.into(), StreamKind::Sparse, dim)
    }

    pub(in crate::data) fn name_in_file(&self) -> &str {
        self.alias.as_deref().unwrap_or(&self.name)
    }

    pub(in crate::data) fn check(streams: &[Self]) -> Result<(), DataError> {
        for (index, stream) in streams.iter().enumerate() {
            let clashes = |other: &Self| {
                other.name == stream.name || other.name_in_file() == stream.name_in_file()
            };
            let problem = if !(1..=i32::MAX as usize).contains(&stream.dim) {
                "needs a dim from 1 to 2^31 - 1"
            } else if streams[..index].iter().any(clashes) {
                "is declared twice"
            } else if stream.defines_length
                && streams[..index].iter().any(|other| other.defines_length)
            {
                "is the second that defines the length"
            } else {
                continue;
            };
            return Err(DataError::stream(&stream.name, problem));
        }
        Ok(())
    }
}
