//! Counts the machine's work, for tests. Any search for a connection or a timer compares [`Id`]s.

use std::cell::Cell;
use std::cmp::Ordering;

use super::Id;

thread_local! {
    static COMPARISONS: Cell<u64> = const { Cell::new(0) };
}

/// How many this thread has made.
pub(crate) fn comparisons() -> u64 {
    COMPARISONS.get()
}

impl Ord for Id {
    fn cmp(&self, other: &Self) -> Ordering {
        COMPARISONS.set(COMPARISONS.get() + 1);
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for Id {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Id {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}
