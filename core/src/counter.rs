//! Counters, and those that are bound to an endpoint.

use weft_sys::*;

use crate::Result;
use crate::completions::UNBOUND;
use crate::error::{ensure, ensure_flags};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counter {
    pub(crate) successes: u64,
    pub(crate) errors: u64,
    /// Tells it from the counters that had its key before.
    pub(crate) serial: u64,
}

/// A counter that may have been closed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WeakCounter {
    pub(crate) key: usize,
    pub(crate) serial: u64,
}

/// What a counter can be bound for. The bits are adjacent, from `FI_READ` up.
pub(crate) const EVENTS: u64 =
    FI_READ | FI_WRITE | FI_RECV | FI_SEND | FI_REMOTE_READ | FI_REMOTE_WRITE;

/// The events of `FI_TRANSMIT`, of `FI_RECV`, or of both.
pub(crate) const fn events_of(sides: u64) -> u64 {
    const TRANSMIT: u64 = FI_SEND | FI_READ | FI_WRITE;
    (if sides & FI_TRANSMIT != 0 { TRANSMIT } else { 0 })
        | if sides & FI_RECV != 0 { EVENTS & !TRANSMIT } else { 0 }
}

/// The key of an endpoint's counter for each of [`EVENTS`].
#[derive(Debug)]
pub(crate) struct Bindings([usize; 6]);

impl Bindings {
    pub(crate) const NONE: Self = Self([UNBOUND; 6]);

    /// The counter for an entry with `flags`, which name one event.
    #[inline(always)]
    pub(crate) fn of(&self, flags: u64) -> usize {
        self.0[((flags & EVENTS) / FI_READ).trailing_zeros() as usize]
    }

    pub(crate) fn bind(&mut self, counter: usize, events: u64) -> Result<()> {
        ensure_flags(events, EVENTS)?;
        let free = self.named(events).all(|bound| *bound == UNBOUND);
        ensure!(free, INVAL, "the endpoint already has a counter for that event");
        self.named(events).for_each(|bound| *bound = counter);
        Ok(())
    }

    pub(crate) fn unbind(&mut self, events: u64) {
        self.named(events).for_each(|bound| *bound = UNBOUND);
    }

    fn named(&mut self, events: u64) -> impl Iterator<Item = &mut usize> {
        let named = move |(n, bound)| (events & FI_READ << n != 0).then_some(bound);
        (0..6u32).zip(&mut self.0).filter_map(named)
    }
}
