//! Keeps slow paths from costing the fast ones.

/// Runs `slow` in a function of its own.
///
/// A plain call would pass large arguments by pointer, and the compiler would then build them on the
/// stack before the fast path's test. A `move` closure copies them, and only in the slow branch.
#[inline(never)]
pub(crate) fn outlined<T>(slow: impl FnOnce() -> T) -> T {
    slow()
}
