//! Whether the two sides' cores share a cache.
//!
//! If they do, plain stores are the fastest. If not, each must first take its line from the reader,
//! and stores straight to memory are three times as fast. Threads move, and so do virtual
//! processors, so the writer keeps timing how long a line takes to come from the reader.
//!
//! Timing the copies themselves would not do: each way leaves the lines where the other is slow.
//! A processor with fast string moves does best by those at any distance, and counts as near.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::copy;

/// A line that takes this long has come from about as far as memory. Any longer was an interrupt.
const FAR: Range<Duration> = Duration::from_nanos(90)..Duration::from_nanos(500);

/// One that takes less than this was here already: the processor had guessed at the load.
const HIT: Duration = Duration::from_nanos(15);

/// This many of those in a row are no guess: the two threads have come to share a core.
const HITS: u8 = 16;

/// The first looks, which follow each other at once.
const FIRST: u8 = 5;

/// The questions that each later look answers.
const PERIOD: u8 = 48;

/// It is far if this many of the last 64 looks say so. A near line is hardly ever slow, but a
/// prefetch may shorten most journeys of a far one.
const QUORUM: u32 = 2;

#[derive(Default)]
pub(super) struct Distance {
    /// The questions until the next look.
    countdown: u8,
    wanted: bool,
    hits: u8,
    /// The looks so far.
    taken: u8,
    /// A bit for each look, set if it was slow.
    looks: u64,
}

impl Distance {
    #[cfg(all(test, not(loom)))]
    pub(super) fn far() -> Self {
        Self { looks: u64::MAX, taken: u8::MAX, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_far(&self) -> bool {
        self.looks.count_ones() >= QUORUM
    }

    /// Counts a question, and says whether it is time for a look.
    #[inline]
    pub(super) fn ask(&mut self) -> bool {
        self.wanted |= self.countdown == 0 && !copy::is_unhindered();
        self.countdown = self.countdown.saturating_sub(1);
        self.wanted
    }

    /// Loads a word that the reader writes. If it is no longer `known`, its line has made the journey.
    #[inline]
    pub(super) fn watch(&mut self, known: u64, load: impl FnOnce() -> u64) -> u64 {
        if !self.wanted {
            return load();
        }
        let (before, start, word, end) = (now(), now(), load(), now());
        if word != known {
            self.learn((end - start).saturating_sub(start - before));
        }
        word
    }

    fn learn(&mut self, journey: Duration) {
        self.hits = if journey < HIT { (self.hits + 1) % HITS } else { 0 };
        if self.hits > 0 {
            return;
        }
        self.looks = self.looks << 1 | u64::from(FAR.contains(&journey));
        self.taken = self.taken.saturating_add(1);
        (self.wanted, self.countdown) = (false, if self.taken > FIRST { PERIOD } else { 0 });
    }
}

/// Reads the clock, and keeps the processor from starting on what follows until it has.
#[inline]
fn now() -> Instant {
    let now = Instant::now();
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    // SAFETY: every x86-64 has SSE2.
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
    now
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it seems far after 64 looks that repeat these journeys, in nanoseconds.
    fn verdict(distance: &mut Distance, journeys: &[u64]) -> bool {
        let looks = journeys.iter().cycle().take(64);
        looks.for_each(|&journey| distance.learn(Duration::from_nanos(journey)));
        distance.is_far()
    }

    #[test]
    fn it_follows_the_cores_as_they_move() {
        let distance = &mut Distance::default();
        assert_eq!(
            [30, 130, 30, 130].map(|ns| verdict(distance, &[ns])),
            [false, true, false, true]
        );
    }

    #[test]
    fn threads_that_come_to_share_a_core_are_near() {
        let distance = &mut Distance::default();
        assert!(verdict(distance, &[130]));
        assert!(!(0..HITS).all(|_| verdict(distance, &[2])));
    }

    #[test]
    fn interrupted_and_prefetched_loads_do_not_mislead() {
        assert!(!verdict(&mut Distance::default(), &[30, 1_000_000, 30, 30, 30]));
        assert!(verdict(&mut Distance::default(), &[2, 130, 2, 40, 130]));
        assert!(verdict(&mut Distance::default(), &[40, 50, 40, 130, 60, 30, 40]));
    }
}
