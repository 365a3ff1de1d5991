use crate::comm::{Comm, WorkerError};

/// What one worker has done since the last exchange, or what all have.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Report {
    pub samples: u64,
    pub steps: u64,
    /// The most of these two that any worker has.
    pub most_samples: u64,
    pub most_steps: u64,
    /// The steps of the epoch so far; for all, the most.
    pub epoch_steps: u64,
    /// It has no more data in this epoch; for all, none has.
    pub finished: bool,
    /// It wants to pause; for all, any does.
    pub waiting: bool,
    /// For all: the fewest steps of the epoch that such a worker has taken.
    pub fewest_waiting: u64,
    /// For all: some worker has neither finished nor is waiting.
    pub working: bool,
    /// It has been asked to stop; for all, any has.
    pub stopped: bool,
}

impl Report {
    /// Everybody's report together, and the bitwise or of their `marks`.
    pub fn exchange(self, comm: &Comm, marks: &[u64]) -> Result<(Self, Vec<u64>), WorkerError> {
        let mine = [
            self.samples,
            self.steps,
            self.epoch_steps,
            self.finished.into(),
            self.waiting.into(),
            self.stopped.into(),
        ];
        let (mut all, mut any_marks) =
            (Self { finished: true, fewest_waiting: u64::MAX, ..Self::default() }, marks.to_vec());
        for words in comm.all_gather(&[&mine, marks].concat())?.chunks(mine.len() + marks.len()) {
            let (&[samples, steps, epoch_steps, finished, waiting, stopped], marks) =
                words.split_first_chunk().expect("all sent as much");
            all = Self {
                samples: all.samples + samples,
                steps: all.steps + steps,
                most_samples: all.most_samples.max(samples),
                most_steps: all.most_steps.max(steps),
                epoch_steps: all.epoch_steps.max(epoch_steps),
                finished: all.finished && finished != 0,
                waiting: all.waiting || waiting != 0,
                fewest_waiting: all.fewest_waiting.min(if waiting != 0 {
                    epoch_steps
                } else {
                    u64::MAX
                }),
                working: all.working || finished + waiting == 0,
                stopped: all.stopped || stopped != 0,
            };
            any_marks.iter_mut().zip(marks).for_each(|(any, marks)| *any |= marks);
        }
        Ok((all, any_marks))
    }

    /// This worker's weight in a mean. If nobody has taken a step, worker 0 has it all.
    pub fn weight(&self, all: &Self, worker: usize) -> f64 {
        match (all.samples, all.steps) {
            (0, 0) => f64::from(worker == 0),
            (0, steps) => self.steps as f64 / steps as f64,
            (samples, _) => self.samples as f64 / samples as f64,
        }
    }
}
