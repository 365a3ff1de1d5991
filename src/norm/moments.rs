use super::layers::Statistics;

/// The mean and variance of everything that a layer has seen, pooled in `f64`.
#[derive(Clone)]
pub(super) struct Moments {
    weight: f64,
    pooled: Statistics,
}

impl Moments {
    pub fn new(channels: usize) -> Self {
        Self {
            weight: 0.0,
            pooled: Statistics { mean: vec![0.0; channels], variance: vec![0.0; channels] },
        }
    }

    /// Adds a part, such as a batch, by Chan's formula. The distance between the means counts
    /// too: an average of variances alone is too low.
    pub fn add(&mut self, weight: f64, part: &Statistics) {
        if weight == 0.0 {
            return;
        }
        self.weight += weight;
        let new = weight / self.weight;
        let old = 1.0 - new;
        let Statistics { mean, variance } = &mut self.pooled;
        for (channel, (mean, variance)) in mean.iter_mut().zip(variance).enumerate() {
            let distance = part.mean[channel] - *mean;
            *mean += new * distance;
            *variance =
                old * *variance + new * part.variance[channel] + old * new * distance * distance;
        }
    }

    /// The form in which moments go to other workers.
    pub fn to_words(&self) -> Vec<u64> {
        let Statistics { mean, variance } = &self.pooled;
        [self.weight].iter().chain(mean).chain(variance).map(|value| value.to_bits()).collect()
    }

    /// Pools what [`to_words`](Self::to_words) gave on each worker, in worker order.
    pub fn from_words(channels: usize, words: &[u64]) -> Self {
        let mut all = Self::new(channels);
        for worker in bytemuck::cast_slice::<_, f64>(words).chunks(1 + 2 * channels) {
            let (mean, variance) = worker[1..].split_at(channels);
            all.add(worker[0], &Statistics { mean: mean.into(), variance: variance.into() });
        }
        all
    }

    /// `None` if nothing was seen.
    pub fn finish(self) -> Option<Statistics> {
        (self.weight > 0.0).then_some(self.pooled)
    }
}
