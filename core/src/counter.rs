//! Counters, and the set of them that is bound to an endpoint.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use weft_sys::*;

use crate::error::{Result, ensure, ensure_flags};

/// Everything that changes a counter belongs to one worker, and holds its lock. So the atomics only
/// let its endpoints share it, and no change needs an atomic read-modify-write.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct Counter {
    pub(crate) successes: Count,
    pub(crate) errors: Count,
    /// The operations that have ever failed, and how many of them the program has been told of.
    failures: Count,
    acknowledged: Count,
    /// Whether triggered work waits for it, and must be told of its next change.
    watched: AtomicBool,
}

impl Counter {
    /// Asks for its next change to be listed in [`Counters::changed`].
    pub(crate) fn watch(&self) {
        self.watched.store(true, Relaxed);
    }

    /// Whether an operation has failed of which the program has not been told.
    pub(crate) fn has_news(&self) -> bool {
        self.acknowledged.get() < self.failures.get()
    }

    /// Notes that the program has been told of all failures so far.
    pub(crate) fn acknowledge(&self) {
        self.acknowledged.change(Change::Set(self.failures.get()));
    }

    /// Successes and errors together.
    pub(crate) fn total(&self) -> u64 {
        self.successes.get().wrapping_add(self.errors.get())
    }
}

/// A counter, and the number of one of its failures.
#[derive(Debug)]
pub(crate) struct CountedFailure(Arc<Counter>, u64);

impl CountedFailure {
    /// Notes that the program has read its error entry.
    pub(crate) fn acknowledge(&self) {
        let Self(counter, number) = self;
        counter.acknowledged.change(Change::Set(counter.acknowledged.get().max(*number)));
    }
}

#[derive(Debug, Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline(always)]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn change(&self, change: Change) {
        let value = match change {
            Change::Add(more) => self.get().wrapping_add(more),
            Change::Set(value) => value,
        };
        self.0.store(value, Relaxed);
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    Add(u64),
    Set(u64),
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

/// An endpoint's counters.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    /// One for each of [`EVENTS`].
    bound: [Option<Arc<Counter>>; 6],
    /// The [watched](Counter::watch) counters that it has changed, for its worker to collect.
    pub(crate) changed: Vec<Arc<Counter>>,
}

/// The place of the one event among `flags`.
#[inline(always)]
fn index(flags: u64) -> usize {
    ((flags & EVENTS) / FI_READ).trailing_zeros() as usize
}

#[inline(always)]
fn count(counter: &Arc<Counter>, success: bool, changed: &mut Vec<Arc<Counter>>) {
    (if success { &counter.successes } else { &counter.errors }).change(Change::Add(1));
    if !success {
        counter.failures.change(Change::Add(1));
    }
    if counter.watched.load(Relaxed) {
        list_changed(counter, changed);
    }
}

#[cold]
fn list_changed(counter: &Arc<Counter>, changed: &mut Vec<Arc<Counter>>) {
    counter.watched.store(false, Relaxed);
    changed.push(counter.clone());
}

impl Counters {
    /// Counts the end of an operation whose completion has `flags`, if a counter is bound for it.
    #[inline(always)]
    pub(crate) fn count(&mut self, flags: u64, success: bool) {
        if let Some(counter) = &self.bound[index(flags)] {
            count(counter, success, &mut self.changed);
        }
    }

    /// Counts in a counter that is not the endpoint's own: a region's, or that of deferred work.
    pub(crate) fn count_in(&mut self, counter: &Arc<Counter>, success: bool) {
        count(counter, success, &mut self.changed);
    }

    /// Whether a counter is bound for completions with `flags`.
    pub(crate) fn has(&self, flags: u64) -> bool {
        self.bound[index(flags)].is_some()
    }

    /// The latest failure in the counter that is bound for completions with `flags`.
    pub(crate) fn last_failure(&self, flags: u64) -> Option<CountedFailure> {
        let counter = self.bound[index(flags)].as_ref()?;
        Some(CountedFailure(counter.clone(), counter.failures.get()))
    }

    /// Whether `counter` is the one that is bound for completions with `flags`.
    pub(crate) fn is_bound(&self, counter: &Arc<Counter>, flags: u64) -> bool {
        self.bound[index(flags)].as_ref().is_some_and(|bound| Arc::ptr_eq(bound, counter))
    }

    pub(crate) fn bind(&mut self, counter: &Arc<Counter>, events: u64) -> Result<()> {
        ensure_flags(events, EVENTS)?;
        let free = self.named(events).all(|bound| bound.is_none());
        ensure!(free, INVAL, "the endpoint already has a counter for that event");
        self.named(events).for_each(|bound| *bound = Some(counter.clone()));
        Ok(())
    }

    pub(crate) fn unbind(&mut self, events: u64) {
        self.named(events).for_each(|bound| *bound = None);
    }

    fn named(&mut self, events: u64) -> impl Iterator<Item = &mut Option<Arc<Counter>>> {
        let named = move |(n, bound)| (events & FI_READ << n != 0).then_some(bound);
        (0..6u32).zip(&mut self.bound).filter_map(named)
    }
}
