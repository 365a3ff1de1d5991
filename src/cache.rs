/// How many records ahead of its use a loop over scattered records asks for one.
pub(crate) const LOOKAHEAD: usize = 8;

/// Asks the processor to fetch the start of `value`, so that several cache misses overlap. It
/// follows a longer value by itself.
#[inline(always)]
pub(crate) fn fetch<T: ?Sized>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of_val(value).min(1024) + 63).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        let line = std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset);
        // SAFETY: every x86-64 processor has SSE, and a prefetch of any address cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}
