//! Flow control: a fragment is sent only when a receive buffer is known to be posted for it.
//!
//! Every fragment takes a credit, and its immediate data returns credit: it counts the peer's
//! fragments that were consumed. An *update* is an empty fragment that does only that. Frames leave
//! two credits unused: one for an update, so that two blocked sides cannot deadlock, and one for
//! the last update, at close.

use crate::link::api::Violation;

/// The most fragments of one frame.
pub(super) const MAX_FRAGMENTS: usize = 5;

/// Credit returns half a window at a time, so the other half must hold any frame.
pub(super) const MIN_WINDOW: u16 = 16;
const _: () = assert!(MAX_FRAGMENTS + Purpose::Frame as usize <= MIN_WINDOW as usize / 2);

/// In the immediate data: asks for an update as soon as this fragment is consumed. The count is in
/// the bits below.
const URGENT: u32 = 1 << 16;

/// What a fragment is for. The value is the number of credits that it must leave unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Last = 0,
    Update = 1,
    Frame = 2,
}

pub(super) struct Credits {
    /// The receive buffers that the peer keeps for us, and that we keep for it.
    their_window: u64,
    our_window: u64,
    /// Our fragments that were sent, and those of them that the peer has consumed.
    pub(super) sent: u64,
    pub(super) delivered: u64,
    /// The peer's fragments that have arrived, that we have consumed, and that we have told it of.
    arrived: u64,
    read: u64,
    returned: u64,
    urgent: bool,
}

impl Credits {
    /// Nothing can be sent until they are [opened](Self::open).
    pub(super) fn new(window: u16) -> Self {
        let [their_window, sent, delivered, arrived, read, returned] = [0; 6];
        let our_window = window.into();
        Self { their_window, our_window, sent, delivered, arrived, read, returned, urgent: false }
    }

    pub(super) fn open(&mut self, their_window: u16) {
        self.their_window = their_window.into();
    }

    pub(super) fn afford(&self, fragments: usize, purpose: Purpose) -> bool {
        self.sent - self.delivered + fragments as u64 + purpose as u64 <= self.their_window
    }

    /// Takes a credit, and returns the fragment's immediate data. That returns credit for all
    /// consumed fragments, so their buffers must have been posted again.
    pub(super) fn spend(&mut self, urgent: bool) -> u32 {
        self.sent += 1;
        (self.returned, self.urgent) = (self.read, false);
        u32::from(self.read as u16) | if urgent { URGENT } else { 0 }
    }

    pub(super) fn arrive(&mut self, immediate: u32) -> Result<(), Violation> {
        let delivered = u64::from((immediate as u16).wrapping_sub(self.delivered as u16));
        if delivered > self.sent - self.delivered {
            return Err(Violation("it has read more fragments than were sent"));
        }
        if self.arrived - self.returned == self.our_window {
            return Err(Violation("it sent a fragment without credit"));
        }
        self.delivered += delivered;
        self.arrived += 1;
        Ok(())
    }

    /// Notes that the oldest fragment, which came with `immediate`, is consumed.
    pub(super) fn consume(&mut self, immediate: u32) {
        self.read += 1;
        self.urgent |= immediate & URGENT != 0;
    }

    /// Whether the peer has been told of all consumed fragments.
    pub(super) fn are_returned(&self) -> bool {
        self.returned == self.read
    }

    pub(super) fn update_is_due(&self) -> bool {
        self.urgent || self.read - self.returned >= self.our_window / 2
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    struct Side {
        credits: Credits,
        /// The immediate data of the fragments on their way here, and of those yet to be read.
        coming: VecDeque<u32>,
        reassembly: VecDeque<u32>,
        /// The fragment whose delivery it waits to hear of.
        awaited: u64,
    }

    fn side(ours: u16, theirs: u16) -> Side {
        let mut credits = Credits::new(ours);
        credits.open(theirs);
        // The count wraps in the immediate data soon after the start.
        let Credits { sent, delivered, arrived, read, returned, .. } = &mut credits;
        [sent, delivered, arrived, read, returned].into_iter().for_each(|count| *count = 65_500);
        Side { credits, coming: VecDeque::new(), reassembly: VecDeque::new(), awaited: 0 }
    }

    impl Side {
        fn write(&mut self, peer: &mut Self, fragments: usize, urgent: bool) {
            if self.credits.afford(fragments, Purpose::Frame) {
                let last = |n| urgent && n == fragments;
                peer.coming.extend((1..=fragments).map(|n| self.credits.spend(last(n))));
                self.awaited = if urgent { self.credits.sent } else { self.awaited };
            }
        }

        fn poll(&mut self, peer: &mut Self, arrivals: usize, reads: usize) {
            for immediate in self.coming.drain(..arrivals.min(self.coming.len())) {
                self.credits.arrive(immediate).unwrap();
                self.reassembly.push_back(immediate);
            }
            let read = self.reassembly.drain(..reads.min(self.reassembly.len()));
            read.for_each(|immediate| self.credits.consume(immediate));
            if self.credits.update_is_due() && self.credits.afford(1, Purpose::Update) {
                peer.coming.push_back(self.credits.spend(false));
            }
        }
    }

    proptest! {
        #[test]
        fn any_traffic_fits_the_buffers_and_comes_to_rest_with_room(
            window in MIN_WINDOW..40,
            steps in prop::collection::vec((any::<[bool; 3]>(), 1..=MAX_FRAGMENTS, 0..6_usize), 0..400),
        ) {
            let (a, b) = (&mut side(window, MIN_WINDOW), &mut side(MIN_WINDOW, window));
            for ([first, write, urgent], count, reads) in steps {
                let (this, peer) = if first { (&mut *a, &mut *b) } else { (&mut *b, &mut *a) };
                if write { this.write(peer, count, urgent) } else { this.poll(peer, count, reads) }
                assert!(peer.coming.len() + peer.reassembly.len() < peer.credits.our_window as usize);
                assert!(this.credits.afford(1, Purpose::Last));
            }
            for _ in 0..4 {
                a.poll(b, usize::MAX, usize::MAX);
                b.poll(a, usize::MAX, usize::MAX);
            }
            for side in [a, b] {
                assert!(side.coming.is_empty() && side.credits.delivered >= side.awaited);
                assert!(side.credits.afford(MAX_FRAGMENTS, Purpose::Frame));
            }
        }
    }

    #[test]
    fn impossible_counts_are_violations() {
        let mut credits = Credits::new(MIN_WINDOW);
        assert!(credits.arrive(1).is_err());
        (0..MIN_WINDOW).for_each(|_| credits.arrive(0).unwrap());
        assert!(credits.arrive(0).is_err());
    }
}
