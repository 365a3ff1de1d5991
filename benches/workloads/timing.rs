use std::{error::Error, time::Instant};

use burn::tensor::Device;

pub type Outcome = Result<f64, Box<dyn Error>>;

/// Where a case runs.
pub struct Stage {
    pub device: Device,
    /// What the size of the case is divided by. Above 1, it only shows that the case runs.
    pub shrink: usize,
}

impl Stage {
    pub fn cpu() -> Self {
        Self { device: Device::flex().autodiff(), shrink: 1 }
    }

    /// The median milliseconds of `step`, without those of preparing its input.
    pub fn timed<T, I>(
        &self,
        repeats: usize,
        mut subject: T,
        prepare: impl Fn(&T) -> I,
        mut step: impl FnMut(T, I) -> T,
    ) -> f64 {
        let wait = || self.device.sync().expect("the device finishes its work");
        let mut times = Vec::new();
        for _ in 0..repeats {
            let input = prepare(&subject);
            wait();
            let start = Instant::now();
            subject = step(subject, input);
            wait();
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
        median(times)
    }
}

/// [`Stage::timed`] on the CPU.
pub fn timed<T, I>(
    repeats: usize,
    subject: T,
    prepare: impl Fn(&T) -> I,
    step: impl FnMut(T, I) -> T,
) -> f64 {
    Stage::cpu().timed(repeats, subject, prepare, step)
}

pub fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
