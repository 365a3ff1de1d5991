//! Who gets to see a sparse table.
//!
//! Showing a table's weights costs a pass over all of it. Code that runs at every step, and needs
//! only ids and gradients, is shown a small stand-in with the table's id instead.

use std::{any::type_name, cell::Cell, thread::LocalKey};

thread_local! {
    static WANTED: Cell<bool> = const { Cell::new(false) };
}

/// Has the visitors and mappers that `work` runs shown stand-ins. A copy that it makes with
/// `valid` shares its table, and is only good for looking at.
pub(crate) fn with_stand_ins<T>(work: impl FnOnce() -> T) -> T {
    set_during(&WANTED, true, work).0
}

pub(crate) fn wants_stand_in<Walker>() -> bool {
    WANTED.get() || is_burns_optimizer::<Walker>()
}

/// Whether a visitor or mapper is one with which Burn collects gradients or takes a step. They are
/// private, so only their names tell.
pub(crate) fn is_burns_optimizer<Walker>() -> bool {
    type_name::<Walker>().starts_with("burn_optim::")
}

/// Gives a thread-local a value while `work` runs, and puts the old one back even on a panic.
/// Returns what `work` returned, and what it left there.
pub(crate) fn set_during<V: 'static, T>(
    key: &'static LocalKey<Cell<V>>,
    value: V,
    work: impl FnOnce() -> T,
) -> (T, V) {
    struct Restore<V: 'static>(&'static LocalKey<Cell<V>>, Option<V>);
    impl<V> Restore<V> {
        fn now(&mut self) -> Option<V> {
            self.1.take().map(|old| self.0.replace(old))
        }
    }
    impl<V> Drop for Restore<V> {
        fn drop(&mut self) {
            self.now();
        }
    }
    let mut restore = Restore(key, Some(key.replace(value)));
    (work(), restore.now().expect("it is restored once"))
}
