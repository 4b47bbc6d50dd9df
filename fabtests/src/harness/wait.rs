//! Bounds on waiting. They are there against hangs, and measure nothing.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::{Random, usage};

/// The limit of one wait: `FABTESTS_PATIENCE`, in seconds.
pub(crate) fn patience() -> Duration {
    static PATIENCE: LazyLock<u64> = LazyLock::new(|| match std::env::var("FABTESTS_PATIENCE") {
        Ok(seconds) => seconds.parse().expect("FABTESTS_PATIENCE is a whole number of seconds"),
        Err(_) => 30,
    });
    Duration::from_secs(*PATIENCE)
}

/// The same, for the calls that block.
pub(crate) fn patience_ms() -> i32 {
    patience().as_millis() as i32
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

/// Long enough for a waiter to have stopped spinning.
pub(crate) fn let_it_fall_asleep() {
    std::thread::sleep(Duration::from_millis(50));
}

/// Pauses for times that straddle the moment at which the other side stops spinning and arms.
pub(crate) fn straddle_sleep(random: &mut Random) {
    let pause = random.pick(&[10, 100, 400]);
    let end = Instant::now() + Duration::from_micros(random.below(pause) as u64);
    while Instant::now() < end {}
}

/// Checks that `wait`, with nothing to end it, takes at least the milliseconds that it is given.
#[track_caller]
pub(crate) fn assert_waits_out_its_limit(wait: impl Fn(i32)) {
    for limit in [0, 50] {
        let start = Instant::now();
        wait(limit);
        // The manual counts in whole milliseconds.
        assert!(start.elapsed().as_millis() + 1 >= limit as u128);
    }
}

/// Checks that no thread uses the processor while `sleep` waits for the milliseconds it is given.
#[track_caller]
pub(crate) fn assert_sleeps(sleep: impl FnOnce(i32)) {
    let (nap, before) = (patience() / 60, usage::process_cpu_time());
    sleep(nap.as_millis() as i32);
    let used = usage::process_cpu_time() - before;
    assert!(used < nap / 20, "a sleep of {nap:?} used the processor for {used:?}");
}
