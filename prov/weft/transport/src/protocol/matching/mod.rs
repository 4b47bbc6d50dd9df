//! Matched queues: receives waiting for messages, and messages waiting for receives.
//!
//! Both sides try their oldest entry first, which is all that most programs need. A long queue
//! that is searched further is hashed by mask and masked tag, and the oldest match wins.

mod fifo;
mod index;
#[cfg(test)]
mod tests;

use self::fifo::Fifo;
use self::index::{Index, Shape};
use crate::{Address, Envelope, Selector};

/// Up to this many entries, a scan is cheaper than hashing.
const SCAN: usize = 16;

/// The most shapes of receive for which the unexpected queue keeps an index.
const MAX_SHAPES: usize = 8;

/// Receives, in the order of their posting.
pub(crate) struct Posted<R> {
    fifo: Fifo<(Selector, R)>,
    /// Each receive is filed once, under its own shape.
    index: Index,
    shapes: Vec<Shape>,
}

impl<R> Default for Posted<R> {
    fn default() -> Self {
        Self { fifo: Fifo::default(), index: Index::default(), shapes: Vec::new() }
    }
}

impl<R> Posted<R> {
    #[inline(always)]
    pub(crate) fn push(&mut self, selector: Selector, receive: R) {
        self.fifo.push((selector, receive));
    }

    /// Undoes the latest push, if nothing was done since.
    #[inline]
    pub(crate) fn unpush(&mut self) -> Option<(Selector, R)> {
        self.fifo.unpush()
    }

    /// The oldest receive of all, if it matches.
    #[inline(always)]
    pub(crate) fn oldest(&mut self, tag: u64, source: &Address) -> Option<&mut R> {
        let (selector, receive) = self.fifo.front_mut()?;
        selector.takes(tag, source).then_some(receive)
    }

    #[inline(always)]
    pub(crate) fn take_oldest(&mut self) -> Option<R> {
        Some(self.fifo.pop_front()?.1)
    }

    /// Takes from the oldest receive that matches: what `carve` splits off it, or else all of it.
    pub(crate) fn take(
        &mut self,
        tag: u64,
        source: &Address,
        carve: impl FnOnce(&mut R) -> Option<R>,
    ) -> Option<R> {
        let (oldest, (selector, _)) = self.fifo.front()?;
        let position = if selector.takes(tag, source) { oldest } else { self.search(tag, source)? };
        match carve(&mut self.fifo.get_mut(position)?.1) {
            None => Some(self.fifo.remove(position)?.1),
            piece => piece,
        }
    }

    fn search(&mut self, tag: u64, source: &Address) -> Option<usize> {
        if self.fifo.span() <= SCAN {
            return self.fifo.position(|(selector, _)| selector.takes(tag, source));
        }
        if self.index.is_stale(&self.fifo) {
            self.shapes.clear();
        }
        self.index.catch_up(&self.fifo, |(selector, _)| {
            let shape = Shape::of(selector);
            if !self.shapes.contains(&shape) {
                self.shapes.push(shape);
            }
            shape.key(selector.tag, selector.source)
        });
        let keys = self.shapes.iter().map(|shape| shape.key(tag, Some(*source)));
        keys.filter_map(|key| self.index.oldest(&self.fifo, &key)).min()
    }

    /// Removes the oldest receive that `wanted` picks.
    pub(crate) fn remove_first(&mut self, mut wanted: impl FnMut(&R) -> bool) -> Option<R> {
        let position = self.fifo.position(|(_, receive)| wanted(receive))?;
        Some(self.fifo.remove(position)?.1)
    }

    /// Removes every receive whose selector `wanted` picks, oldest first.
    pub(crate) fn remove_all(&mut self, mut wanted: impl FnMut(&Selector) -> bool) -> Vec<R> {
        let removed = self.fifo.remove_all(|(selector, _)| wanted(selector));
        removed.into_iter().map(|(_, receive)| receive).collect()
    }
}

/// Messages that no receive has matched, in the order of their arrival.
pub(crate) struct Unexpected<M> {
    fifo: Fifo<(Envelope, M)>,
    /// Each message is filed under every shape that receives have lately searched by.
    indexes: Vec<(Shape, Index)>,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        Self { fifo: Fifo::default(), indexes: Vec::new() }
    }
}

impl<M> Unexpected<M> {
    #[inline]
    pub(crate) fn push(&mut self, envelope: Envelope, message: M) {
        self.fifo.push((envelope, message));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.fifo.span() == 0
    }

    pub(crate) fn len(&self) -> usize {
        self.fifo.len()
    }

    /// The oldest message that matches.
    pub(crate) fn peek(&mut self, selector: &Selector) -> Option<Envelope> {
        let position = self.find(selector)?;
        Some(self.fifo.get_mut(position)?.0)
    }

    /// Removes the oldest message that matches.
    #[inline]
    pub(crate) fn take(&mut self, selector: &Selector) -> Option<(Envelope, M)> {
        let position = self.find(selector)?;
        self.fifo.remove(position)
    }

    #[inline]
    fn find(&mut self, selector: &Selector) -> Option<usize> {
        let (oldest, (envelope, _)) = self.fifo.front()?;
        if selector.matches(envelope) { Some(oldest) } else { self.search(selector) }
    }

    fn search(&mut self, selector: &Selector) -> Option<usize> {
        let shape = Shape::of(selector);
        let slot = if self.fifo.span() > SCAN { self.slot_for(shape) } else { None };
        let Some(slot) = slot else {
            return self.fifo.position(|(envelope, _)| selector.matches(envelope));
        };
        let index = &mut self.indexes[slot].1;
        index.catch_up(&self.fifo, |(envelope, _)| shape.key(envelope.tag, Some(envelope.source)));
        index.oldest(&self.fifo, &shape.key(selector.tag, selector.source))
    }

    /// The place in `indexes` for `shape`, unless all are in use by others.
    fn slot_for(&mut self, shape: Shape) -> Option<usize> {
        self.indexes.iter().position(|(known, _)| *known == shape).or_else(|| {
            self.indexes.retain(|(_, index)| !index.is_stale(&self.fifo));
            (self.indexes.len() < MAX_SHAPES).then(|| {
                self.indexes.push((shape, Index::default()));
                self.indexes.len() - 1
            })
        })
    }
}
