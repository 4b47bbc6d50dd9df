//! When a thread that only polls gives up its core. Where ranks outnumber cores, it would otherwise
//! keep its peer waiting for a timeslice at each message.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long a thread that seems to have a core to itself polls in vain between yields.
const PATIENCE: Duration = Duration::from_micros(20);

/// Such a thread reads the clock once in this many polls.
const STRIDE: u32 = 32;

/// A program whose polls are further apart has work of its own, and keeps its core.
const TIGHT: Duration = Duration::from_micros(5);

/// A yield of this length has run another poller. A shorter one found nobody, and a longer one
/// found a thread that does not yield back.
const HANDOVER: std::ops::Range<Duration> = Duration::from_micros(2)..Duration::from_millis(1);

/// Above 0 while yields have lately been handovers. That is a fact about the process's cores.
static CROWDED: AtomicU8 = AtomicU8::new(0);

pub(super) struct Backoff {
    /// The empty polls in a row.
    polls: u32,
    /// A power of two.
    stride: u32,
    checked: Instant,
    /// When the thread started to spin, or last yielded.
    since: Instant,
}

impl Backoff {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self { polls: 0, stride: STRIDE, checked: now, since: now }
    }

    #[inline(always)]
    pub(super) fn reset(&mut self) {
        self.polls = 0;
    }

    /// Counts a poll, and tells whether it is time to [`check`](Self::check).
    #[inline(always)]
    pub(super) fn polled(&mut self, empty: bool) -> bool {
        self.polls = if empty { self.polls.wrapping_add(1) } else { 0 };
        empty && self.polls & (self.stride - 1) == 0
    }

    /// Tells whether the thread should now call [`yield_core`]. It should not if it has `used` an
    /// endpoint since the last check, since it is then doing more than to spin.
    pub(super) fn check(&mut self, used: bool) -> bool {
        if used {
            self.polls = self.stride;
        }
        self.check_at(Instant::now(), CROWDED.load(Relaxed) > 0)
    }

    fn check_at(&mut self, now: Instant, crowded: bool) -> bool {
        let spinning = self.polls > self.stride && now - self.checked < TIGHT * self.stride;
        let due = spinning && (crowded || now - self.since >= PATIENCE);
        if due || !spinning {
            self.since = now;
        }
        (self.checked, self.stride) = (now, if crowded { 1 } else { STRIDE });
        due
    }
}

/// A turn of a short spin.
pub(super) fn spin() {
    if CROWDED.load(Relaxed) > 0 { yield_core() } else { std::hint::spin_loop() }
}

/// Yields, and learns from it. No lock may be held.
#[cold]
pub(super) fn yield_core() {
    let start = Instant::now();
    std::thread::yield_now();
    let crowded = match start.elapsed() {
        took if took < HANDOVER.start => CROWDED.load(Relaxed).saturating_sub(1),
        took if took < HANDOVER.end => 4,
        _ => 0,
    };
    CROWDED.store(crowded, Relaxed);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand empty polls, `gap` apart, are followed by a yield.
    fn yields(gap: Duration, crowded: bool) -> usize {
        let mut backoff = Backoff::new();
        let start = backoff.checked;
        let poll = |&n: &u32| {
            backoff.polls = n;
            n.is_multiple_of(backoff.stride) && backoff.check_at(start + gap * n, crowded)
        };
        (1..=1000).filter(poll).count()
    }

    #[test]
    fn a_thread_yields_by_the_time_spent_whatever_a_poll_costs() {
        assert_eq!(yields(Duration::from_nanos(10), false), 0);
        assert_eq!(yields(Duration::from_nanos(100), false), 4);
        assert_eq!(yields(Duration::from_nanos(1000), false), 30);
    }

    #[test]
    fn a_crowded_thread_yields_at_once_unless_it_computes() {
        assert_eq!(yields(Duration::from_nanos(10), true), 1000 - STRIDE as usize);
        assert_eq!(yields(Duration::from_micros(50), true), 0);
    }
}
