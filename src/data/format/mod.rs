//! The file formats that are built in.

mod array;
mod characters;
mod csv;
mod ctf;
mod file;
mod headings;
mod idx;
#[cfg(feature = "image")]
mod image;
mod npy;
#[cfg(feature = "parquet")]
mod parquet;
mod source;
mod text;

pub use characters::{TextConfig, TextSource};
pub use csv::CsvConfig;
pub use ctf::CtfConfig;
pub(crate) use headings::Headings;
#[cfg(feature = "image")]
pub use image::ImageConfig;
#[cfg(feature = "parquet")]
pub use parquet::ParquetConfig;
pub use source::FileSource;
