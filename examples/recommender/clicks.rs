//! Made-up clicks: a few users and items account for most, and users click on items of their taste.

use burn::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const TASTES: i32 = 2;

pub struct Clicks {
    pub users: Tensor<2, Int>,
    pub items: Tensor<2, Int>,
    pub clicked: Tensor<1, Int>,
}

impl Clicks {
    /// The same step always gives the same batch.
    pub fn generate(step: usize, size: usize, rows: usize, device: &Device) -> Self {
        // An id's chance falls as its inverse, as in Zipf's law.
        let id = |which: u64, index: usize| {
            let uniform = xxh3_64_with_seed(&(step * size + index).to_le_bytes(), which) as f64
                / u64::MAX as f64;
            (rows as f64).powf(uniform) as i32 - 1
        };
        let [users, items] =
            [0, 1].map(|which| (0..size).map(|index| id(which, index)).collect::<Vec<_>>());
        let clicked: Vec<_> = users
            .iter()
            .zip(&items)
            .map(|(user, item)| i32::from(user % TASTES == item % TASTES))
            .collect();
        let column = |ids: Vec<i32>| Tensor::from_data(TensorData::new(ids, [size, 1]), device);
        Self {
            users: column(users),
            items: column(items),
            clicked: Tensor::from_data(&clicked[..], device),
        }
    }
}
