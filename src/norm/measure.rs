//! One worker's side of the pass.

use burn::{data::dataset::DatasetError, module::Module};
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    BatchNormError, BatchNormPassConfig, LayerReport, Passes,
    layers::{Layer, Statistics},
    moments::Moments,
    probe::{self, Probe},
};
use crate::comm::{Comm, Failure};

/// The statistics that may wait on the device, each of one layer and batch.
const UNREAD: usize = 1 << 10;

/// One reading of this worker's batches, each with its weight.
pub(super) type Reading<'a, B> = &'a mut dyn Iterator<Item = Result<(B, usize), DatasetError>>;
/// Starts a reading, and lends it to a function.
type Read<'a, B> = &'a dyn Fn(&mut dyn FnMut(Reading<B>) -> Result<(), Stop>) -> Result<(), Stop>;

/// The statistics of all layers, and the reports of those that are not frozen.
pub(super) type Findings = (Vec<Statistics>, Vec<LayerReport>);

/// Errors in the pass's own terms are the same on every worker. Others end the workers.
pub(super) enum Stop {
    Verdict(BatchNormError),
    Failure(Failure),
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failure(error.into())
    }
}

pub(super) struct Measurement<'a, M, B> {
    pub comm: &'a Comm<'a>,
    pub config: &'a BatchNormPassConfig,
    pub layers: &'a [Layer],
    pub probe: Probe<'a, M>,
    pub read: Read<'a, B>,
    pub forward: &'a dyn Fn(&M, B),
    /// The records that one reading is expected to have.
    pub records: usize,
}

impl<M: Module, B> Measurement<'_, M, B> {
    pub fn run(mut self) -> Result<Findings, Stop> {
        let live: Vec<_> =
            (0..self.layers.len()).filter(|&layer| self.layers[layer].training).collect();
        let old: Vec<_> = self.layers.iter().map(|layer| layer.statistics.clone()).collect();
        self.probe.prepare(&live, &old);
        self.learn_momenta(|_, batches| batches == 0)?;
        self.share_order()?;

        let (mut new, mut samples) = (old.clone(), vec![0; old.len()]);
        let measured = loop {
            let stages = match self.config.passes {
                Passes::Single => vec![live.clone()],
                Passes::LayerByLayer => {
                    let order = self
                        .probe
                        .order
                        .sorted()
                        .map_err(|layer| self.verdict(BatchNormError::Unordered, layer))?;
                    if order.is_empty() {
                        vec![Vec::new()]
                    } else {
                        order.into_iter().map(|layer| vec![layer]).collect()
                    }
                }
            };
            let bar = self.progress_bar(stages.len());
            for (number, active) in (1..).zip(&stages) {
                // Layer by layer, the last stage runs to the end, to find layers that few batches reach.
                let stop_early = self.config.stop_early
                    && (number < stages.len() || self.config.passes == Passes::Single);
                self.probe.prepare(active, &new);
                for (&layer, moments) in active.iter().zip(self.stage(active, stop_early, &bar)?) {
                    samples[layer] = moments.weight as usize;
                    new[layer] = if moments.weight > 0.0 {
                        moments.statistics(self.config.variance)
                    } else {
                        old[layer].clone()
                    };
                    if !new[layer]
                        .mean
                        .iter()
                        .chain(&new[layer].variance)
                        .all(|value| value.abs() <= self.layers[layer].largest())
                    {
                        return Err(self.verdict(BatchNormError::NotFinite, layer));
                    }
                }
            }
            self.share_order()?;
            if self.config.passes == Passes::Single || self.probe.order.allows(&stages.concat()) {
                break self
                    .probe
                    .order
                    .sorted()
                    .unwrap_or_else(|_| self.probe.order.reached().into_iter().collect());
            }
        };

        self.probe.sweep();
        if measured.is_empty() {
            return Err(Stop::Verdict(BatchNormError::NotReached));
        }
        if let Some(&layer) = measured.iter().find(|&&layer| samples[layer] == 0) {
            return Err(self.verdict(BatchNormError::Unmeasurable, layer));
        }
        let listed = measured.iter().chain(live.iter().filter(|layer| !measured.contains(layer)));
        let reports = listed
            .map(|&layer| {
                LayerReport::new(&self.layers[layer].path, samples[layer], &old[layer], &new[layer])
            })
            .collect();
        Ok((new, reports))
    }

    /// The moments of the active layers over all workers' batches.
    fn stage(
        &mut self,
        active: &[usize],
        stop_early: bool,
        bar: &ProgressBar,
    ) -> Result<Vec<Moments>, Stop> {
        let layers = self.layers;
        let channels = |layer: usize| layers[layer].statistics.mean.len();
        let mut moments: Vec<_> =
            (0..self.layers.len()).map(|layer| Moments::new(channels(layer))).collect();
        let stage_end = bar.position() + self.records as u64;
        let (mut unread, mut add) = (Vec::new(), |unread| {
            for ((layer, weight), scaled) in probe::read::<(usize, usize)>(unread) {
                moments[layer].add_batch(weight as f64, &scaled);
            }
        });
        (self.read)(&mut |reading| {
            for batch in reading {
                self.comm.check()?;
                let (batch, weight) = batch?;
                let measured = self.probe.measure(stop_early, |model| (self.forward)(model, batch));
                unread
                    .extend(measured.into_iter().map(|(layer, scaled)| ((layer, weight), scaled)));
                if unread.len() >= UNREAD {
                    add(std::mem::take(&mut unread));
                }
                bar.set_position(stage_end.min(bar.position() + weight as u64));
            }
            Ok(())
        })?;
        add(unread);
        bar.set_position(stage_end);

        // A layer that the first batch did not reach has no momentum yet.
        self.learn_momenta(|probe, _| {
            active.iter().any(|&layer| moments[layer].weight > 0.0 && !probe.knows_momentum(layer))
        })?;
        let pool = |&layer: &usize| {
            let mine =
                moments[layer].to_words(self.probe.momentum(layer, moments[layer].first_mean()));
            Ok(Moments::from_words(channels(layer), &self.comm.all_gather(&mine)?))
        };
        active.iter().map(pool).collect()
    }

    /// Runs whole passes while `goes_on` says so, given the probe and the number of passes so far.
    fn learn_momenta(&mut self, goes_on: impl Fn(&Probe<M>, usize) -> bool) -> Result<(), Stop> {
        if !goes_on(&self.probe, 0) {
            return Ok(());
        }
        (self.read)(&mut |reading| {
            for (passes, batch) in (1..).zip(reading) {
                let (batch, _) = batch?;
                self.probe.learn_momenta(|model| (self.forward)(model, batch));
                if !goes_on(&self.probe, passes) {
                    break;
                }
            }
            Ok(())
        })
    }

    fn share_order(&mut self) -> Result<(), Stop> {
        self.probe.order.share(self.comm)?;
        self.probe
            .order
            .used_twice()
            .map_or(Ok(()), |layer| Err(self.verdict(BatchNormError::UsedTwice, layer)))
    }

    fn verdict(&self, error: fn(String) -> BatchNormError, layer: usize) -> Stop {
        Stop::Verdict(error(self.layers[layer].path.clone()))
    }

    /// Worker 0's progress stands for all. Only a terminal shows it.
    fn progress_bar(&self, stages: usize) -> ProgressBar {
        if !self.config.progress || self.comm.worker() != 0 {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("batch norm {bar:24} {percent}% {eta}")
            .expect("the template is valid");
        ProgressBar::new((stages * self.records) as u64)
            .with_style(style)
            .with_finish(indicatif::ProgressFinish::AndClear)
    }
}
