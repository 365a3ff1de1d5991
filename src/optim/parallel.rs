use parking_lot::Mutex;

/// Does `work` on each piece, on as many threads as the current Rayon pool has.
///
/// The caller is one of them. A parallel iterator would put it to sleep and wake two others, which
/// costs a fifth of the time that a million weights take.
pub(super) fn for_each<I>(pieces: I, work: impl Fn(I::Item) + Sync)
where
    I: ExactSizeIterator + Send,
{
    let threads = if pieces.len() > 1 { rayon::current_num_threads().min(pieces.len()) } else { 1 };
    if threads == 1 {
        return pieces.for_each(work);
    }
    let pieces = Mutex::new(pieces);
    let drain = || std::iter::from_fn(|| pieces.lock().next()).for_each(&work);
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| drain()));
        drain();
    });
}
