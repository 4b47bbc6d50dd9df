//! Measures whether the cores of the writer and the reader share a cache.
//!
//! If they do, plain stores are the fastest way to write a payload. If not, each plain store must
//! first take its line from the reader, and non-temporal stores are several times as fast. Threads
//! and virtual processors migrate, so the writer keeps sampling the load latency of the reader's
//! cursor.
//!
//! Timing the copies instead would mislead, since each kind of store leaves the lines where the
//! other kind is slow. A processor with fast string moves does best with those either way, so it
//! takes no samples and counts as near.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::copy;

/// A load this slow came from about as far as memory. A slower one was interrupted.
const FAR: Range<Duration> = Duration::from_nanos(90)..Duration::from_nanos(500);

/// A load faster than this hit the local cache, most likely after a speculative load. It is no
/// sample.
const HIT: Duration = Duration::from_nanos(15);

/// After this many hits in a row, the two threads are taken to share a core, and the hit counts.
const MAX_HITS: u8 = 16;

/// The first samples are taken without a pause between them.
const INITIAL_SAMPLES: u8 = 5;

/// After those, there is one sample for this many queries.
const SAMPLE_PERIOD: u8 = 48;

/// The reader is far if this many of the last 64 samples were slow. The quorum is low because a
/// near line is hardly ever slow, while prefetching may hide most of a far line's latency.
const QUORUM: u32 = 2;

#[derive(Default)]
pub(super) struct Locality {
    /// The queries until the next sample.
    countdown: u8,
    sampling: bool,
    hits: u8,
    /// The samples so far.
    taken: u8,
    /// A bit for each sample, set if it was slow.
    samples: u64,
}

impl Locality {
    #[cfg(all(test, not(loom)))]
    pub(super) fn far() -> Self {
        Self { samples: u64::MAX, taken: u8::MAX, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_far(&self) -> bool {
        self.samples.count_ones() >= QUORUM
    }

    /// Counts a query, and says whether a sample is due.
    #[inline]
    pub(super) fn wants_sample(&mut self) -> bool {
        self.sampling |= self.countdown == 0 && !copy::has_fast_strings();
        self.countdown = self.countdown.saturating_sub(1);
        self.sampling
    }

    /// Runs `load` on a word that the reader writes, and times it if a sample is due. Only a word
    /// that differs from `known` has crossed between the cores, so only that gives a sample.
    #[inline]
    pub(super) fn time_load(&mut self, known: u64, load: impl FnOnce() -> u64) -> u64 {
        if !self.sampling {
            return load();
        }
        let (before, start, word, end) = (fenced_now(), fenced_now(), load(), fenced_now());
        if word != known {
            self.record((end - start).saturating_sub(start - before));
        }
        word
    }

    fn record(&mut self, latency: Duration) {
        self.hits = if latency < HIT { (self.hits + 1) % MAX_HITS } else { 0 };
        if self.hits > 0 {
            return;
        }
        self.samples = self.samples << 1 | u64::from(FAR.contains(&latency));
        self.taken = self.taken.saturating_add(1);
        (self.sampling, self.countdown) =
            (false, if self.taken > INITIAL_SAMPLES { SAMPLE_PERIOD } else { 0 });
    }
}

/// Reads the clock, and keeps later loads from starting before it has.
#[inline]
fn fenced_now() -> Instant {
    let now = Instant::now();
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    // SAFETY: `lfence` needs only SSE2, which is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
    now
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the reader counts as far after 64 loads that repeat these latencies, in nanoseconds.
    fn verdict(locality: &mut Locality, latencies: &[u64]) -> bool {
        let samples = latencies.iter().cycle().take(64);
        samples.for_each(|&latency| locality.record(Duration::from_nanos(latency)));
        locality.is_far()
    }

    #[test]
    fn it_follows_the_cores_as_they_move() {
        let locality = &mut Locality::default();
        assert_eq!(
            [30, 130, 30, 130].map(|ns| verdict(locality, &[ns])),
            [false, true, false, true]
        );
    }

    #[test]
    fn threads_that_come_to_share_a_core_are_near() {
        let locality = &mut Locality::default();
        assert!(verdict(locality, &[130]));
        assert!(!(0..MAX_HITS).all(|_| verdict(locality, &[2])));
    }

    #[test]
    fn interrupted_and_prefetched_loads_do_not_mislead() {
        assert!(!verdict(&mut Locality::default(), &[30, 1_000_000, 30, 30, 30]));
        assert!(verdict(&mut Locality::default(), &[2, 130, 2, 40, 130]));
        assert!(verdict(&mut Locality::default(), &[40, 50, 40, 130, 60, 30, 40]));
    }
}
