//! What a run tells: its log, its metrics, their plot, and the screen.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};

use super::{JobError, Metrics, export::replace, plot};

const PLOT_INTERVAL: Duration = Duration::from_secs(30);

/// A line of `metrics.jsonl`.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub step: usize,
    /// The one that the step belongs to, from 1.
    pub epoch: usize,
    pub split: String,
    pub metrics: Metrics,
}

pub(super) struct Journal {
    workspace: PathBuf,
    log: (PathBuf, File),
    /// Only rank 0 has these.
    metrics: Option<(PathBuf, File)>,
    pub bar: ProgressBar,
    entries: Vec<Entry>,
    plotted: Instant,
}

impl Journal {
    /// For a run that starts at `step`. What an earlier run measured after that is dropped.
    pub fn open(workspace: &Path, rank: usize, step: usize) -> Result<Self, JobError> {
        let appending = |path: PathBuf| {
            let file = File::options()
                .append(true)
                .create(true)
                .open(&path)
                .map_err(JobError::at(&path))?;
            Ok::<_, JobError>((path, file))
        };
        let (logs, metrics) = (workspace.join("logs"), workspace.join("metrics.jsonl"));
        fs::create_dir_all(&logs).map_err(JobError::at(&logs))?;
        let (mut entries, mut bar) = (Vec::new(), ProgressBar::hidden());
        if rank == 0 {
            let old = if metrics.exists() { fs::read(&metrics) } else { Ok(Vec::new()) };
            let old = old.map_err(JobError::at(&metrics))?;
            let old = String::from_utf8_lossy(&old);
            // A kill may have cut the last line short.
            let parsed = old.lines().filter_map(|line| {
                Some((serde_json::from_str::<Entry>(line).ok()?, format!("{line}\n")))
            });
            let kept: String;
            (entries, kept) = parsed.filter(|(entry, _)| entry.step <= step).unzip();
            replace(&metrics, |path| Ok(fs::write(path, kept)?))?;
            let style = ProgressStyle::with_template("{bar:32} {percent:>3}%  {eta} to go")
                .expect("the template is valid");
            bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        }
        Ok(Self {
            workspace: workspace.into(),
            log: appending(logs.join(format!("rank-{rank}.log")))?,
            metrics: (rank == 0).then(|| appending(metrics)).transpose()?,
            bar,
            entries,
            plotted: Instant::now(),
        })
    }

    /// To this rank's log, with the Unix time.
    pub fn note(&mut self, text: impl Display) -> Result<(), JobError> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let lines: String =
            text.to_string().lines().map(|line| format!("{now:.3} {line}\n")).collect();
        self.log.1.write_all(lines.as_bytes()).map_err(JobError::at(&self.log.0))
    }

    /// To the log, and on rank 0 to the screen.
    pub fn say(&mut self, text: impl Display) -> Result<(), JobError> {
        if self.metrics.is_some() {
            // A closed pipe is no reason to lose a training run.
            drop(self.bar.suspend(|| writeln!(io::stdout(), "{text}")));
        }
        self.note(text)
    }

    pub fn record(&mut self, mut entry: Entry) -> Result<(), JobError> {
        self.say(format_args!(
            "epoch {} step {} {}: {}",
            entry.epoch,
            entry.step,
            entry.split,
            shown(&entry.metrics)
        ))?;
        let is_known = self
            .entries
            .last()
            .is_some_and(|last| (last.step, &last.split) == (entry.step, &entry.split));
        let Some((path, file)) = self.metrics.as_mut().filter(|_| !is_known) else { return Ok(()) };
        // JSON has no other numbers.
        entry.metrics.retain(|_, value| value.is_finite());
        let line = serde_json::to_string(&entry).map_err(JobError::at(&path))? + "\n";
        file.write_all(line.as_bytes()).map_err(JobError::at(&path))?;
        self.entries.push(entry);
        if self.plotted.elapsed() < PLOT_INTERVAL { Ok(()) } else { self.plot() }
    }

    pub fn plot(&mut self) -> Result<(), JobError> {
        self.plotted = Instant::now();
        if self.entries.is_empty() {
            return Ok(());
        }
        replace(&self.workspace.join("curves.svg"), |path| {
            Ok(fs::write(path, plot::curves(&self.entries)?)?)
        })
    }
}

pub(super) fn shown(metrics: &Metrics) -> String {
    let each = |(name, value): (&String, &f64)| match value.abs() {
        100.0.. => format!("{} {value:.0}", name.escape_debug()),
        0.0 | 0.01.. => format!("{} {value:.4}", name.escape_debug()),
        _ => format!("{} {value:.2e}", name.escape_debug()),
    };
    metrics.iter().map(each).collect::<Vec<_>>().join(", ")
}
