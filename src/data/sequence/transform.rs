use burn::{
    config::Config,
    tensor::{Tensor, TensorData},
};
use serde::{Deserialize, Serialize};

use super::{SequenceBatch, StreamKind, ahead::Form};
use crate::data::{DataError, order::derive_key};

/// Images have at most this many channels, which tells `[H, W, C]` from `[C, H, W]`.
const MAX_CHANNELS: usize = 4;

/// Which part of an image to keep, as height and width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Crop {
    /// The middle.
    Center([usize; 2]),
    /// A part drawn anew for each image in each sweep.
    Random([usize; 2]),
}

/// The usual steps from stored images to a model's input: pad, crop, mirror, normalise.
///
/// What is random depends only on the seed and the image's position, so a resumed run repeats it.
#[derive(Config, Debug, PartialEq)]
pub struct ImageTransform {
    /// Black pixels added on each side before cropping.
    #[config(default = 0)]
    pub padding: usize,
    /// The part to keep; all by default.
    pub crop: Option<Crop>,
    /// Whether half of the images are flipped left to right.
    #[config(default = false)]
    pub mirror: bool,
    /// A value becomes `(value · scale − mean) / std`. The default takes bytes to 0..=1.
    #[config(default = "1.0 / 255.0")]
    pub scale: f32,
    /// One value for all channels, or one for each.
    #[config(default = "vec![0.0]")]
    pub mean: Vec<f32>,
    /// One value for all channels, or one for each.
    #[config(default = "vec![1.0]")]
    pub std: Vec<f32>,
}

impl ImageTransform {
    /// The same transform with nothing random: it crops the middle and mirrors nothing.
    #[must_use]
    pub fn for_evaluation(&self) -> Self {
        let crop = self.crop.map(|(Crop::Center(size) | Crop::Random(size))| Crop::Center(size));
        Self { crop, mirror: false, ..self.clone() }
    }

    /// The factor and the term that normalise each channel.
    fn normalisers(&self, channels: usize) -> Result<Vec<(f32, f32)>, DataError> {
        let suits = |values: &[f32]| values.len() == 1 || values.len() == channels;
        if !suits(&self.mean) || !suits(&self.std) || !self.std.iter().all(|&std| std > 0.0) {
            return Err(DataError::Setting(format!(
                "`mean` and `std` need 1 or {channels} values, and `std` positive ones"
            )));
        }
        let pairs = self.mean.iter().cycle().zip(self.std.iter().cycle()).take(channels);
        Ok(pairs.map(|(mean, std)| (self.scale / std, -mean / std)).collect())
    }
}

impl SequenceBatch {
    /// `[B, C, H, W]`: the images in a stream whose samples are `[H, W]`, `[H, W, C]` or `[C, H, W]`.
    ///
    /// # Errors
    /// If the stream does not hold one such image in each sequence, or `transform` does not suit them.
    pub fn images(&self, stream: &str, transform: &ImageTransform) -> Result<Tensor<4>, DataError> {
        if let Some(made) = self.recall(stream, || Form::Images(transform.clone())) {
            return Ok(made);
        }
        let (views, [rows, steps, _]) = self.even_views(stream)?;
        let stored =
            views.first().filter(|view| steps == 1 && view.stream.kind == StreamKind::Dense);
        // The size and the stride of the channels, rows and columns.
        let ([channels, height, width], [channel_step, row_step, column_step]) = match stored
            .map(|view| &view.stream.shape[..])
        {
            Some(&[height, width]) => ([1, height, width], [0, width, 1]),
            Some(&[height, width, channels @ ..=MAX_CHANNELS]) => {
                ([channels, height, width], [1, width * channels, channels])
            }
            Some(&[channels @ ..=MAX_CHANNELS, height, width]) => {
                ([channels, height, width], [height * width, width, 1])
            }
            _ => return Err(DataError::stream(stream, "does not hold an image in each sequence")),
        };
        let normalisers = transform.normalisers(channels)?;
        let padded =
            [height, width].map(|size| size.saturating_add(transform.padding.saturating_mul(2)));
        let (Crop::Center(size) | Crop::Random(size)) =
            transform.crop.unwrap_or(Crop::Center(padded));
        if transform.padding > height.max(width)
            || !(0..2).all(|axis| (1..=padded[axis]).contains(&size[axis]))
        {
            let padding = transform.padding;
            return Err(DataError::Setting(format!(
                "cannot pad a {height}x{width} image by {padding} and crop it to {size:?}"
            )));
        }

        let mut pixels = Vec::with_capacity(rows * channels * size[0] * size[1]);
        let mut image = Vec::<f32>::new();
        for (view, sequence) in views.iter().zip(&self.sequences) {
            image.clear();
            view.column.numbers.append(view.span(&view.samples), &mut image);
            let draw = |which: usize, choices: usize| {
                (derive_key(sequence.key(), which as u64) % choices as u64) as usize
            };
            let [top, left] = [0, 1].map(|axis| match transform.crop {
                Some(Crop::Random(_)) => draw(axis, padded[axis] - size[axis] + 1),
                _ => (padded[axis] - size[axis]) / 2,
            });
            let mirrored = transform.mirror && draw(2, 2) == 1;
            let unpad =
                |at: usize, size: usize| at.checked_sub(transform.padding).filter(|&at| at < size);

            for (channel, (factor, term)) in normalisers.iter().enumerate() {
                for row in (top..top + size[0]).map(|row| unpad(row, height)) {
                    let start = pixels.len();
                    pixels.extend((left..left + size[1]).map(|column| {
                        let at = row.zip(unpad(column, width));
                        at.map_or(0.0, |(row, column)| {
                            image[channel * channel_step + row * row_step + column * column_step]
                        }) * factor
                            + term
                    }));
                    if mirrored {
                        pixels[start..].reverse();
                    }
                }
            }
        }
        Ok(Tensor::from_data(
            TensorData::new(pixels, [rows, channels, size[0], size[1]]),
            &self.device,
        ))
    }
}
