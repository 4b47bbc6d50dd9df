//! Bounds on waiting. They are there against hangs, and measure nothing.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The limit of one wait: `FABTESTS_PATIENCE`, in seconds.
pub(crate) fn patience() -> Duration {
    static PATIENCE: LazyLock<u64> = LazyLock::new(|| match std::env::var("FABTESTS_PATIENCE") {
        Ok(seconds) => seconds.parse().expect("FABTESTS_PATIENCE is a whole number of seconds"),
        Err(_) => 30,
    });
    Duration::from_secs(*PATIENCE)
}

/// The limit of a whole case, and so of a process that waits for its turn in one.
pub(super) fn case_limit() -> Duration {
    10 * patience()
}

/// The moment at which a wait has become a hang.
pub(crate) struct Deadline(Instant);

impl Deadline {
    pub(crate) fn start() -> Self {
        Self(Instant::now() + patience())
    }

    #[track_caller]
    pub(crate) fn check(&self, awaited: &str) {
        assert!(Instant::now() < self.0, "gave up after {:?}, awaiting {awaited}", patience());
    }
}

/// Polls until `done` holds, and yields between polls, since processes outnumber cores.
#[track_caller]
pub(crate) fn until(awaited: &str, mut done: impl FnMut() -> bool) {
    let deadline = Deadline::start();
    while !done() {
        deadline.check(awaited);
        std::thread::yield_now();
    }
}
