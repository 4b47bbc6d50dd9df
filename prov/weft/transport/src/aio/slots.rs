//! Where futures and their results meet.

use std::task::{Poll, Waker};

use slab::Slab;

pub(super) type Key = usize;

/// A slot for each future that awaits a `T`. `W` says what it awaits.
pub(super) struct Slots<W, T>(Slab<(W, Stage<T>)>);

enum Stage<T> {
    Awaited(Option<Waker>),
    /// Its future is gone, but its key is still in use.
    Detached,
    Ready(T),
}

impl<W, T> Slots<W, T> {
    pub(super) fn new() -> Self {
        Self(Slab::new())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_vacant(&self, key: Key) -> bool {
        !self.0.contains(key)
    }

    pub(super) fn insert(&mut self, wanted: W) -> Key {
        self.0.insert((wanted, Stage::Awaited(None)))
    }

    /// What `key` awaits, unless it has its result.
    pub(super) fn wanted(&self, key: Key) -> Option<&W> {
        self.0.get(key).filter(|(_, stage)| !matches!(stage, Stage::Ready(_))).map(|it| &it.0)
    }

    /// The slots that have no result yet.
    pub(super) fn pending(&self) -> impl Iterator<Item = (Key, &W)> {
        self.0.iter().filter_map(|(key, _)| Some((key, self.wanted(key)?)))
    }

    /// Stores a result, and adds its future's waker to `wakers`.
    pub(super) fn complete(&mut self, key: Key, result: T, wakers: &mut Vec<Waker>) {
        match std::mem::replace(&mut self.0[key].1, Stage::Ready(result)) {
            Stage::Awaited(waker) => wakers.extend(waker),
            Stage::Detached => _ = self.0.remove(key),
            Stage::Ready(_) => unreachable!("an operation ends once"),
        }
    }

    /// Takes the result and frees the slot, or else has `waker` woken for it.
    pub(super) fn poll(&mut self, key: Key, waker: &Waker) -> Poll<T> {
        match &mut self.0[key].1 {
            Stage::Awaited(Some(earlier)) => earlier.clone_from(waker),
            Stage::Awaited(none) => *none = Some(waker.clone()),
            _ => return self.remove(key).1.map_or(Poll::Pending, Poll::Ready),
        }
        Poll::Pending
    }

    /// Frees a slot that nothing will complete any more.
    pub(super) fn remove(&mut self, key: Key) -> (W, Option<T>) {
        match self.0.remove(key) {
            (wanted, Stage::Ready(result)) => (wanted, Some(result)),
            (wanted, _) => (wanted, None),
        }
    }

    /// Frees a slot as soon as it is complete. Returns the result, if that is now.
    pub(super) fn detach(&mut self, key: Key) -> Option<T> {
        match &mut self.0[key].1 {
            Stage::Ready(_) => return self.remove(key).1,
            stage => *stage = Stage::Detached,
        }
        None
    }
}
