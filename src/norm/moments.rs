use super::{Variance, layers::Statistics};

/// The mean and variance of everything that a layer has seen, pooled in `f64`.
#[derive(Clone)]
pub(super) struct Moments {
    pub weight: f64,
    channels: Vec<Channel>,
}

#[derive(Clone, Copy, Default)]
struct Channel {
    mean: f64,
    /// The mean variance of the batches, and the variance of their means.
    within: f64,
    between: f64,
}

impl Moments {
    pub fn new(channels: usize) -> Self {
        Self { weight: 0.0, channels: vec![Channel::default(); channels] }
    }

    pub fn add_batch(&mut self, weight: f64, Statistics { mean, variance }: &Statistics) {
        self.add(
            weight,
            mean.iter().zip(variance).map(|(&mean, &within)| Channel {
                mean,
                within,
                between: 0.0,
            }),
        );
    }

    /// Chan's formula.
    fn add(&mut self, weight: f64, part: impl Iterator<Item = Channel>) {
        if weight == 0.0 {
            return;
        }
        self.weight += weight;
        let new = weight / self.weight;
        let old = 1.0 - new;
        for (all, part) in self.channels.iter_mut().zip(part) {
            let distance = part.mean - all.mean;
            all.mean += new * distance;
            all.within = old * all.within + new * part.within;
            all.between = old * all.between + new * part.between + old * new * distance * distance;
        }
    }

    pub fn first_mean(&self) -> f64 {
        self.channels.first().map_or(0.0, |channel| channel.mean)
    }

    /// The form in which moments go to other workers, given that each batch's mean and variance
    /// came multiplied by `scale`. Without one, nothing was seen.
    pub fn to_words(&self, scale: Option<f64>) -> Vec<u64> {
        let (weight, scale) = scale.map_or((0.0, 1.0), |scale| (self.weight, scale));
        let unscaled = |channel: &Channel| {
            [channel.mean, channel.within, channel.between / scale].map(|value| value / scale)
        };
        [weight]
            .into_iter()
            .chain(self.channels.iter().flat_map(unscaled))
            .map(f64::to_bits)
            .collect()
    }

    /// Pools what [`to_words`](Self::to_words) gave on each worker, in worker order.
    pub fn from_words(channels: usize, words: &[u64]) -> Self {
        let mut all = Self::new(channels);
        for worker in bytemuck::cast_slice::<_, f64>(words).chunks(1 + 3 * channels) {
            all.add(
                worker[0],
                worker[1..].as_chunks().0.iter().map(|&[mean, within, between]| Channel {
                    mean,
                    within,
                    between,
                }),
            );
        }
        all
    }

    pub fn statistics(&self, variance: Variance) -> Statistics {
        let of = |channel: &Channel| match variance {
            Variance::Pooled => (channel.mean, channel.within + channel.between),
            Variance::BatchAverage => (channel.mean, channel.within),
        };
        let (mean, variance) = self.channels.iter().map(of).unzip();
        Statistics { mean, variance }
    }
}
