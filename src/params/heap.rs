/// Has glibc keep freed tensor memory for the next step, once for the whole process.
///
/// A step frees its gradients and activations and the next allocates them again. By default glibc
/// returns them to the system in between, and unmapping and faulting them back in can cost more
/// than the update. A process that tunes glibc through its environment is left alone.
pub(crate) fn retain_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
    {
        static TUNED: std::sync::Once = std::sync::Once::new();
        const SETTINGS: [(libc::c_int, &str, libc::c_int); 3] = [
            (libc::M_TRIM_THRESHOLD, "MALLOC_TRIM_THRESHOLD_", 1 << 30),
            // The most that glibc accepts; larger blocks are always mapped afresh.
            (libc::M_MMAP_THRESHOLD, "MALLOC_MMAP_THRESHOLD_", 32 << 20),
            // The size of a thread's heap, which is otherwise unmapped whenever it is empty.
            (libc::M_TOP_PAD, "MALLOC_TOP_PAD_", 64 << 20),
        ];
        TUNED.call_once(|| {
            let tunables = std::env::var("GLIBC_TUNABLES").unwrap_or_default();
            let is_set = |(_, name, _): &(_, &str, _)| std::env::var_os(name).is_some();
            if tunables.contains("glibc.malloc.") || SETTINGS.iter().any(is_set) {
                return;
            }
            for (parameter, _, value) in SETTINGS {
                // SAFETY: `mallopt` takes no pointers. These parameters only decide where later
                // blocks come from, so either value is valid for a thread that allocates meanwhile.
                unsafe { libc::mallopt(parameter, value) };
            }
        });
    }
}

pub(crate) fn huge_zeros<T: bytemuck::Zeroable>(len: usize) -> Vec<T> {
    on_huge_pages(bytemuck::zeroed_vec(len))
}

pub(crate) fn huge_capacity<T>(capacity: usize) -> Vec<T> {
    on_huge_pages(Vec::with_capacity(capacity))
}

/// Where Linux has them, a large table takes far fewer page faults to fill, and scattered reads of
/// it miss the processor's address cache far less.
fn on_huge_pages<T>(fresh: Vec<T>) -> Vec<T> {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let start = fresh.as_ptr().cast::<u8>();
        let skipped = start.align_offset(HUGE_PAGE);
        if let Some(bytes @ HUGE_PAGE..) = (fresh.capacity() * size_of::<T>()).checked_sub(skipped)
        {
            // SAFETY: the range lies within the vector's memory, and this advice changes no content.
            unsafe {
                libc::madvise(
                    start.wrapping_add(skipped).cast_mut().cast(),
                    bytes / HUGE_PAGE * HUGE_PAGE,
                    libc::MADV_HUGEPAGE,
                )
            };
        }
    }
    fresh
}
