//! Turns signals into a request to stop, while a run that has asked for that is going on.

use std::{
    io,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use signal_hook::{consts::*, flag};

const STOPPING: &[i32] = &[
    SIGINT,
    SIGTERM,
    #[cfg(unix)]
    SIGUSR1,
];

static HAS_COME: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static WAS_INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// A handler cannot be taken back, so between runs it does what the system would have done.
static NOBODY_LISTENS: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// `None` until the handlers are installed.
static LISTENERS: Mutex<Option<usize>> = Mutex::new(None);

pub(crate) struct Signals(());

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let mut listeners = LISTENERS.lock();
        if listeners.is_none() {
            // A second Ctrl-C ends the process.

            flag::register_conditional_default(SIGINT, WAS_INTERRUPTED.clone())?;
            flag::register(SIGINT, WAS_INTERRUPTED.clone())?;
            for &signal in STOPPING {
                flag::register_conditional_default(signal, NOBODY_LISTENS.clone())?;
                flag::register(signal, HAS_COME.clone())?;
            }
        }
        *listeners.get_or_insert(0) += 1;
        NOBODY_LISTENS.store(false, SeqCst);
        Ok(Self(()))
    }

    pub fn has_come(&self) -> bool {
        HAS_COME.load(SeqCst)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if let Some(listeners) = &mut *LISTENERS.lock() {
            *listeners -= 1;
            if *listeners == 0 {
                NOBODY_LISTENS.store(true, SeqCst);
                HAS_COME.store(false, SeqCst);
                WAS_INTERRUPTED.store(false, SeqCst);
            }
        }
    }
}
