//! A hash index over a [`Fifo`], brought up to date only when a search needs it.

use std::hash::Hash;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use weft_limits::memory::{self, OutOfMemory};

use crate::fifo::Fifo;

struct Chain {
    first: u32,
    last: u32,
}

/// Chains the positions that share a key, oldest first. The queue does not report removals: a search
/// steps over the holes that it meets, each of them once.
pub(crate) struct Index<K> {
    chains: HashMap<K, Chain>,
    /// For each position indexed so far, the next in its chain.
    next: Vec<u32>,
    epoch: u64,
}

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self { chains: HashMap::new(), next: Vec::new(), epoch: 0 }
    }
}

impl<K: Eq + Hash> Index<K> {
    pub(crate) fn is_stale<T>(&self, fifo: &Fifo<T>) -> bool {
        self.epoch != fifo.epoch()
    }

    /// Adds the entries that were pushed since the last call. If that fails, the caller must scan.
    pub(crate) fn update<T>(
        &mut self,
        fifo: &Fifo<T>,
        mut key: impl FnMut(&T) -> K,
    ) -> Result<(), OutOfMemory> {
        if self.is_stale(fifo) {
            self.chains.clear();
            // Clearing costs by capacity, so the table must not keep the size of one long queue.
            self.chains.shrink_to(8 * fifo.tail());
            self.next.clear();
            self.epoch = fifo.epoch();
        }
        for position in self.next.len()..fifo.tail() {
            if self.next.len() == self.next.capacity()
                || self.chains.len() == self.chains.capacity()
            {
                memory::grow(|| self.next.try_reserve(1))?;
                memory::grow(|| self.chains.try_reserve(1))?;
            }
            self.next.push(u32::MAX);
            let Some(entry) = fifo.get(position) else { continue };
            let position = position as u32;
            match self.chains.entry(key(entry)) {
                Entry::Vacant(vacant) => {
                    vacant.insert(Chain { first: position, last: position });
                }
                Entry::Occupied(occupied) => {
                    let chain = occupied.into_mut();
                    self.next[chain.last as usize] = position;
                    chain.last = position;
                }
            }
        }
        Ok(())
    }

    /// The position of the oldest entry that has `key` and is still in the queue.
    pub(crate) fn oldest<T>(&mut self, fifo: &Fifo<T>, key: &K) -> Option<usize> {
        let chain = self.chains.get_mut(key)?;
        while fifo.get(chain.first as usize).is_none() {
            if chain.first == chain.last {
                return None;
            }
            chain.first = self.next[chain.first as usize];
        }
        Some(chain.first as usize)
    }

    /// The same as [`Fifo::position`] of an entry whose `key` is `wanted`, in amortised constant time.
    pub(crate) fn find<T>(
        &mut self,
        fifo: &mut Fifo<T>,
        wanted: &K,
        key: impl Fn(&T) -> K,
    ) -> Option<usize> {
        if fifo.prepare_scan()
            || fifo.get(fifo.head()).is_some_and(|it| key(it) == *wanted)
            || self.update(fifo, &key).is_err()
        {
            return fifo.position(|entry| key(entry) == *wanted);
        }
        self.oldest(fifo, wanted)
    }
}
