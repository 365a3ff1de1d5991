use std::sync::Arc;

use burn::{
    tensor::TensorReadError,
    train::metric::{
        Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes,
        NumericEntry, SerializedEntry,
        state::{FormatOptions, NumericMetricState},
    },
};
use parking_lot::Mutex;

use crate::sync::SyncStatistics;

/// What a [`SyncMetric`] shows, for worker 0 and the epoch so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncFigure {
    /// The mean wait for the other workers at a sync.
    Wait,
    /// The mean time of a sync, once all have come.
    Communication,
    /// The samples per second of all workers.
    Throughput,
    /// That, over the number of workers.
    ThroughputPerWorker,
}

/// A Burn metric of the syncs, made by [`LocalSgd::metric`](super::LocalSgd::metric).
#[derive(Clone)]
pub struct SyncMetric {
    figure: SyncFigure,
    latest: Arc<Mutex<SyncStatistics>>,
    at_epoch_start: SyncStatistics,
    state: NumericMetricState,
}

impl SyncMetric {
    pub(super) fn new(figure: SyncFigure, latest: Arc<Mutex<SyncStatistics>>) -> Self {
        Self {
            figure,
            latest,
            at_epoch_start: SyncStatistics::default(),
            state: NumericMetricState::new(),
        }
    }

    fn is_time(&self) -> bool {
        matches!(self.figure, SyncFigure::Wait | SyncFigure::Communication)
    }

    fn unit(&self) -> &'static str {
        if self.is_time() { "ms" } else { "samples/s" }
    }

    fn refresh(&mut self) -> FormatOptions {
        let epoch = self.latest.lock().since(&self.at_epoch_start);
        let per_sync =
            |time: std::time::Duration| 1e3 * time.as_secs_f64() / epoch.syncs.max(1) as f64;
        // The figure already spans the epoch, so it replaces the last one.
        self.state.reset();
        let value = match self.figure {
            SyncFigure::Wait => per_sync(epoch.waiting),
            SyncFigure::Communication => per_sync(epoch.communicating),
            SyncFigure::Throughput => epoch.samples_per_second(),
            SyncFigure::ThroughputPerWorker => epoch.samples_per_second_per_worker(),
        };
        self.state.update(value, 1);
        FormatOptions::new(self.name()).unit(self.unit()).precision(2)
    }
}

impl Metric for SyncMetric {
    type Input = ();

    fn update(
        &mut self,
        (): &(),
        _metadata: &MetricMetadata,
    ) -> Result<SerializedEntry, TensorReadError> {
        let format = self.refresh();
        Ok(self.state.compute_update(format))
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        let format = self.refresh();
        Ok(self.state.compute_final(format))
    }

    fn clear(&mut self) {
        self.at_epoch_start = *self.latest.lock();
    }

    fn name(&self) -> MetricName {
        let name = match self.figure {
            SyncFigure::Wait => "Sync Wait",
            SyncFigure::Communication => "Sync Communication",
            SyncFigure::Throughput => "Throughput",
            SyncFigure::ThroughputPerWorker => "Worker Throughput",
        };
        Arc::new(name.into())
    }

    fn attributes(&self) -> MetricAttributes {
        NumericAttributes { unit: Some(self.unit().into()), higher_is_better: !self.is_time() }
            .into()
    }
}

impl Numeric for SyncMetric {
    fn value(&self) -> Option<NumericEntry> {
        Some(self.state.current_value())
    }

    fn running_value(&self) -> Option<NumericEntry> {
        Some(self.state.running_value())
    }

    fn final_value(&self) -> NumericEntry {
        self.state.final_value()
    }
}
