use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Write},
    time::{Duration, Instant},
};

use burn::train::{
    LearnerSummary,
    logger::{EvaluationProgressLogger, TrainingProgressLogger},
    metric::{MetricAttributes, MetricDefinition, MetricId},
    renderer::{
        EvaluationName, MetricState, MetricsRenderer, MetricsRendererEvaluation,
        MetricsRendererTraining,
    },
};
use indicatif::{ProgressBar, ProgressStyle};

/// How often a log hears from a split that is still running.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// A compact renderer for Burn's training and evaluation.
///
/// It prints a line with the numeric metrics after each split. Until then a terminal shows a
/// progress bar, and a pipe gets a line every ten seconds.
pub struct ProgressRenderer {
    silent: bool,
    epoch: usize,
    epochs: usize,
    definitions: HashMap<MetricId, MetricDefinition>,
    /// The running split's metrics as text, by name.
    metrics: BTreeMap<String, String>,
    bar: ProgressBar,
    last_line: Instant,
}

impl ProgressRenderer {
    /// A renderer to give to `SupervisedTraining::renderer`.
    pub fn new() -> Self {
        Self {
            silent: false,
            epoch: 0,
            epochs: 0,
            definitions: HashMap::new(),
            metrics: BTreeMap::new(),
            bar: ProgressBar::hidden(),
            last_line: Instant::now(),
        }
    }

    /// A renderer that shows nothing.
    pub fn silent() -> Self {
        Self { silent: true, ..Self::new() }
    }

    fn begin(&mut self, title: String, items: usize) {
        self.metrics.clear();
        self.last_line = Instant::now();
        if !self.silent {
            let style = ProgressStyle::with_template("{prefix} {bar:24} {pos}/{len} {wide_msg}");
            self.bar = ProgressBar::new(items as u64)
                .with_style(style.expect("the template is valid"))
                .with_prefix(title)
                .with_finish(indicatif::ProgressFinish::AndClear);
        }
    }

    fn record(&mut self, state: MetricState) {
        if let MetricState::Numeric(entry, Some(_)) = state
            && let Some(MetricDefinition { name, attributes: MetricAttributes::Numeric(_), .. }) =
                self.definitions.get(&entry.metric_id)
        {
            // Burn gives the running value only as text: "epoch 0.52 - batch 0.48".
            let text = &entry.serialized_entry.formatted;
            let running = text.strip_prefix("epoch ").and_then(|text| text.split(" - ").next());
            self.metrics.insert(name.to_string(), format!("{name} {}", running.unwrap_or(text)));
        }
    }

    fn advance(&mut self, items: usize) {
        self.bar.set_position(items as u64);
        if !self.bar.is_hidden() {
            self.bar.set_message(self.summary());
        } else if self.last_line.elapsed() >= LOG_INTERVAL {
            self.last_line = Instant::now();
            let total = self.bar.length().unwrap_or_default();
            self.print(format_args!("{} {items}/{total}  {}", self.bar.prefix(), self.summary()));
        }
    }

    fn finish(&mut self) {
        self.bar.finish_and_clear();
        let seconds = self.bar.elapsed().as_secs_f64();
        self.print(format_args!("{} {seconds:6.1} s  {}", self.bar.prefix(), self.summary()));
    }

    fn summary(&self) -> String {
        self.metrics.values().map(String::as_str).collect::<Vec<_>>().join("  ")
    }

    fn print(&self, line: impl std::fmt::Display) {
        if !self.silent {
            // A closed pipe is no reason to lose a training run.
            let _ = writeln!(io::stdout(), "{line}");
        }
    }
}

impl Default for ProgressRenderer {
    fn default() -> Self {
        Self::new()
    }
}

impl MetricsRenderer for ProgressRenderer {
    fn manual_close(&mut self) {}

    fn register_metric(&mut self, definition: MetricDefinition) {
        self.definitions.insert(definition.metric_id.clone(), definition);
    }
}

impl MetricsRendererTraining for ProgressRenderer {
    fn update_train(&mut self, state: MetricState) {
        self.record(state);
    }

    fn update_valid(&mut self, state: MetricState) {
        self.record(state);
    }

    fn on_train_end(
        &mut self,
        summary: Option<LearnerSummary>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        self.bar.finish_and_clear();
        summary.inspect(|summary| self.print(summary));
        Ok(())
    }
}

impl TrainingProgressLogger for ProgressRenderer {
    fn start(
        &mut self,
        total_epochs: usize,
        starting_epoch: usize,
        _items: Option<usize>,
        _label: Option<&str>,
    ) {
        (self.epoch, self.epochs) = (starting_epoch, total_epochs);
    }

    fn update_epoch(&mut self, finished: usize) {
        self.epoch = finished + 1;
    }

    fn start_split(&mut self, split: &str, total_items: usize) {
        self.begin(format!("epoch {}/{} {split}", self.epoch, self.epochs), total_items);
    }

    fn update_split(&mut self, items_processed: usize) {
        self.advance(items_processed);
    }

    fn end_split(&mut self) {
        self.finish();
    }

    fn end(&mut self) {}

    fn log_event_training(&mut self, _event: String) {}
}

impl MetricsRendererEvaluation for ProgressRenderer {
    fn update_test(&mut self, _name: EvaluationName, state: MetricState) {
        self.record(state);
    }
}

impl EvaluationProgressLogger for ProgressRenderer {
    fn start_global_progress(&mut self, _total_tests: usize) {}

    fn start_test(&mut self, name: &str, total_items: usize) {
        self.begin(name.into(), total_items);
    }

    fn update_test_progress(&mut self, items_processed: usize) {
        self.advance(items_processed);
    }

    fn end_test(&mut self) {
        self.finish();
    }

    fn end_global_progress(&mut self) {}

    fn log_event_evaluation(&mut self, _event: String) {}
}
