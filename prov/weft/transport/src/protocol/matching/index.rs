//! A hash index over a [`Fifo`], built only when a search needs it.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::fifo::Fifo;
use crate::{Address, Selector};

/// Which parts of an envelope a selector looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    ignore: u64,
    directed: bool,
}

/// A selector and an envelope match if they have the same key under the selector's shape.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct MatchKey {
    ignore: u64,
    tag: u64,
    source: Option<Address>,
}

impl Shape {
    pub(super) fn of(selector: &Selector) -> Self {
        Self { ignore: selector.ignore, directed: selector.source.is_some() }
    }

    pub(super) fn key(self, tag: u64, source: Option<Address>) -> MatchKey {
        let source = source.filter(|_| self.directed);
        MatchKey { ignore: self.ignore, tag: tag & !self.ignore, source }
    }
}

const END: u32 = u32::MAX;

struct Chain {
    first: u32,
    last: u32,
}

/// Chains the positions that share a key, oldest first. The queue does not tell it of removals:
/// a search steps over the holes that it meets.
#[derive(Default)]
pub(super) struct Index {
    chains: HashMap<MatchKey, Chain>,
    /// For each position filed so far, the next with the same key.
    next: Vec<u32>,
    epoch: u64,
}

impl Index {
    pub(super) fn is_stale<T>(&self, fifo: &Fifo<T>) -> bool {
        self.epoch != fifo.epoch()
    }

    /// Files the entries that were pushed since the last call.
    pub(super) fn catch_up<T>(&mut self, fifo: &Fifo<T>, mut key: impl FnMut(&T) -> MatchKey) {
        if self.is_stale(fifo) {
            self.chains.clear();
            // Clearing costs by capacity, so a table does not keep the size of one long queue.
            self.chains.shrink_to(8 * fifo.end());
            self.next.clear();
            self.epoch = fifo.epoch();
        }
        for position in self.next.len()..fifo.end() {
            self.next.push(END);
            let Some(entry) = fifo.get(position) else { continue };
            let position = position as u32;
            match self.chains.entry(key(entry)) {
                Entry::Vacant(vacant) => {
                    _ = vacant.insert(Chain { first: position, last: position })
                }
                Entry::Occupied(occupied) => {
                    let chain = occupied.into_mut();
                    self.next[chain.last as usize] = position;
                    chain.last = position;
                }
            }
        }
    }

    /// The position of the oldest entry that is filed under `key` and still in the queue.
    pub(super) fn oldest<T>(&mut self, fifo: &Fifo<T>, key: &MatchKey) -> Option<usize> {
        let chain = self.chains.get_mut(key)?;
        while fifo.get(chain.first as usize).is_none() {
            if chain.first == chain.last {
                return None;
            }
            chain.first = self.next[chain.first as usize];
        }
        Some(chain.first as usize)
    }
}
