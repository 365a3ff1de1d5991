/// Derives a key from a key and a counter, with SplitMix64's mixing function.
///
/// Both are hashed, not added, so that seed 1, sweep 0 has nothing to do with seed 0, sweep 1.
pub(in crate::data) fn derive_key(key: u64, counter: u64) -> u64 {
    mix(mix(key) ^ counter)
}

fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// A keyed shuffle of `0..len` that maps any one index in constant time and memory.
///
/// It is a Feistel network over the next power of two, repeated until the result is in range.
pub(super) struct Permutation {
    len: u64,
    low_bits: u32,
    high_bits: u32,
    keys: [[u64; 2]; 3],
}

impl Permutation {
    /// A network over fewer bits favours some orders visibly.
    const MIN_BITS: u32 = 6;

    pub fn new(len: usize, key: u64) -> Self {
        let bits = (usize::BITS - len.saturating_sub(1).leading_zeros()).max(Self::MIN_BITS);
        Self {
            len: len as u64,
            low_bits: bits / 2,
            high_bits: bits - bits / 2,
            keys: [[0, 1], [2, 3], [4, 5]].map(|pair| pair.map(|round| derive_key(key, round))),
        }
    }

    pub fn apply(&self, index: usize) -> usize {
        debug_assert!((index as u64) < self.len);
        let (low_mask, high_mask) = ((1 << self.low_bits) - 1, (1 << self.high_bits) - 1);
        let (mut low, mut high) = (index as u64 & low_mask, index as u64 >> self.low_bits);
        loop {
            for [first, second] in self.keys {
                low = low.wrapping_add(mix(high ^ first)) & low_mask;
                high = high.wrapping_add(mix(low ^ second)) & high_mask;
            }
            let image = high << self.low_bits | low;
            if image < self.len {
                return image as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_order_of_four_is_equally_likely() {
        let mut counts = HashMap::new();
        for key in 0..24_000 {
            let shuffle = Permutation::new(4, key);
            *counts.entry([0, 1, 2, 3].map(|index| shuffle.apply(index))).or_insert(0.0) += 1.0;
        }
        let chi_squared: f64 =
            counts.values().map(|count: &f64| (count - 1000.0).powi(2) / 1000.0).sum();
        assert_eq!(counts.len(), 24);
        // The 99.9th percentile for 23 degrees of freedom.
        assert!(chi_squared < 49.7, "{chi_squared}");
    }
}
