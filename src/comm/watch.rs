use std::{
    thread,
    time::{Duration, Instant},
};

pub(crate) const DEFAULT_DEADLINE: Duration = Duration::from_secs(30 * 60);

/// Times a wait for other workers.
pub(crate) struct Watch {
    start: Instant,
    deadline: Duration,
    notices: u32,
}

pub(crate) enum Alarm {
    /// Time to name those who are late.
    Notice,
    Deadline,
}

impl Watch {
    pub fn new(deadline: Duration) -> Self {
        Self { start: Instant::now(), deadline, notices: 0 }
    }

    pub fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    /// A minute, or less if the deadline would otherwise come without notice.
    pub fn interval(&self) -> Duration {
        Duration::from_secs(60).min(self.deadline / 3)
    }

    pub fn until_alarm(&self) -> Duration {
        (self.interval() * (self.notices + 1)).min(self.deadline).saturating_sub(self.waited())
    }

    pub fn alarm(&mut self) -> Option<Alarm> {
        self.until_alarm().is_zero().then(|| {
            self.notices += 1;
            if self.waited() >= self.deadline { Alarm::Deadline } else { Alarm::Notice }
        })
    }

    /// Passes the time between two polls. Once `eager` is over it sleeps, for a small part of the
    /// time waited so far, which bounds the delay that it adds.
    pub fn back_off(&self, eager: Duration) {
        match self.waited() {
            waited if waited < eager => thread::yield_now(),
            waited => thread::sleep((waited / 64).min(Duration::from_millis(5))),
        }
    }

    pub fn name_late(&self, what: &str, late: &[usize]) {
        let notice = format!("still waiting for {what} {late:?} after {:.0?}", self.waited());
        tracing::warn!("{notice}");
        // Burn sends the log to a file.
        eprintln!("warning: {notice}");
    }
}
