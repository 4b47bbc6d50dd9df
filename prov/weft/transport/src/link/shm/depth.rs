//! How far into the data area payloads go, before they start again from its first page.
//!
//! Starting again costs a look at the reader's cursor, and lines that the reader has only just read.
//! Going on costs pages, for each of what may be hundreds of peers. So only a busy channel goes deep.

use std::time::{Duration, Instant};

/// The most payloads in a round, as a power of two.
const DEEPEST: u32 = if cfg!(loom) { 0 } else { 4 };

/// Shorter payloads count as this long.
const SHORTEST: usize = if cfg!(loom) { 64 } else { 1 << 10 };

/// A channel is busy if its payloads are closer together than this.
const BUSY: Duration = Duration::from_micros(10);

#[derive(Default)]
pub(super) struct Depth {
    /// The payloads in a round, as a power of two.
    order: u32,
    began: Option<Instant>,
}

impl Depth {
    /// Whether a payload at `offset` would end a round, or a multiple of one.
    #[inline]
    pub(super) fn is_reached(&self, offset: usize, len: usize) -> bool {
        let round = len.max(SHORTEST).next_power_of_two() << self.order;
        offset > 0 && (offset - 1) ^ (offset + len - 1) >= round
    }

    pub(super) fn start_again(&mut self, now: Instant) {
        let busy =
            self.began.replace(now).is_some_and(|then| now - then < BUSY * (1 << self.order));
        self.order = if busy { DEEPEST.min(self.order + 1) } else { self.order.saturating_sub(1) };
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The most bytes that a round takes of payloads that are `gap` apart, and read at once.
    fn deepest(len: usize, gap: Duration) -> usize {
        let (mut depth, start, mut offset) = (Depth::default(), Instant::now(), 0);
        let write = |n| {
            if depth.is_reached(offset, len) {
                depth.start_again(start + gap * n);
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
