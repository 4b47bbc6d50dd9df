//! When the writer rewinds to the start of the data area.
//!
//! Every page that payloads touch stays resident, for each of what may be hundreds of peers. So the
//! writer rewinds once the reader has drained the area. But a rewind costs a load of the reader's
//! cursor, and reuses lines that the reader still holds. So a quiet channel rewinds after each
//! payload, and a busy one after a round of up to 16.

use std::time::{Duration, Instant};

/// The most payloads in a round, as a power of two.
const MAX_ORDER: u32 = if cfg!(loom) { 0 } else { 4 };

/// Shorter payloads count as this long.
const MIN_LEN: usize = if cfg!(loom) { 64 } else { 1 << 10 };

/// A channel is busy if its payloads are closer together than this.
const BUSY_GAP: Duration = Duration::from_micros(10);

#[derive(Default)]
pub(super) struct Rewind {
    /// The payloads in a round, as a power of two.
    order: u32,
    last_rewind: Option<Instant>,
}

impl Rewind {
    /// Whether a payload at `offset` would cross the end of a round, or of a multiple of one.
    #[inline]
    pub(super) fn is_due(&self, offset: usize, len: usize) -> bool {
        let round = len.max(MIN_LEN).next_power_of_two() << self.order;
        offset > 0 && (offset - 1) ^ (offset + len - 1) >= round
    }

    /// Records a rewind. The next round is twice as long if this one was busy, and otherwise half.
    pub(super) fn record(&mut self, now: Instant) {
        let busy = self
            .last_rewind
            .replace(now)
            .is_some_and(|then| now - then < BUSY_GAP * (1 << self.order));
        self.order =
            if busy { MAX_ORDER.min(self.order + 1) } else { self.order.saturating_sub(1) };
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The most bytes that a round takes of payloads that are `gap` apart, and read at once.
    fn deepest(len: usize, gap: Duration) -> usize {
        let (mut rewind, start, mut offset) = (Rewind::default(), Instant::now(), 0);
        let write = |n| {
            if rewind.is_due(offset, len) {
                rewind.record(start + gap * n);
                offset = 0;
            }
            offset += len;
            offset
        };
        (0..1000).map(write).max().unwrap()
    }

    #[test]
    fn only_a_busy_channel_touches_more_than_one_payloads_pages() {
        assert_eq!(deepest(16 << 10, Duration::from_micros(2)), 256 << 10);
        assert_eq!(deepest(16 << 10, Duration::from_micros(100)), 16 << 10);
        assert_eq!(deepest(64, Duration::from_nanos(200)), 16 << 10);
        assert_eq!(deepest(64, Duration::from_micros(100)), 1 << 10);
    }
}
