//! A slab whose keys are never reused, so that a late packet or event finds nothing.

use slab::Slab;
use weft_limits::memory::{self, OutOfMemory};

/// An index, and the generation that tells its successive entries apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) index: u32,
    pub(crate) generation: u32,
}

impl Key {
    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { index: bits as u32, generation: (bits >> 32) as u32 }
    }
}

pub(crate) struct Table<T> {
    slab: Slab<(u32, T)>,
    generation: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slab: Slab::new(), generation: 0 }
    }
}

impl<T> Table<T> {
    /// The key that the next insertion will get.
    pub(crate) fn next_key(&self) -> Key {
        Key { index: self.slab.vacant_key() as u32, generation: self.generation }
    }

    /// Checks that there is memory for the next insertion.
    pub(crate) fn reserve(&mut self) -> Result<(), OutOfMemory> {
        let len = self.slab.len();
        if len == self.slab.capacity() && len > 0 {
            memory::ensure_room(2 * len * size_of::<(u32, T)>())?;
            self.slab.reserve(1);
        }
        Ok(())
    }

    pub(crate) fn insert(&mut self, value: T) -> Key {
        let key = self.next_key();
        self.slab.insert((key.generation, value));
        self.generation = self.generation.wrapping_add(1);
        key
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let (generation, value) = self.slab.get_mut(key.index as usize)?;
        (*generation == key.generation).then_some(value)
    }

    /// The entry at `index`, whatever its generation.
    #[inline]
    pub(crate) fn at(&mut self, index: u32) -> Option<&mut T> {
        self.slab.get_mut(index as usize).map(|(_, value)| value)
    }

    pub(crate) fn remove(&mut self, key: Key) -> Option<T> {
        self.get_mut(key)?;
        Some(self.slab.remove(key.index as usize).1)
    }

    pub(crate) fn len(&self) -> usize {
        self.slab.len()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (Key, &mut T)> {
        let entries = self.slab.iter_mut();
        entries.map(|(index, it)| (Key { index: index as u32, generation: it.0 }, &mut it.1))
    }

    /// The entries, in no order.
    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.slab.iter().map(|(_, (_, value))| value)
    }

    /// The entries, oldest first.
    pub(crate) fn by_age(&self) -> impl Iterator<Item = &T> {
        let mut entries = Vec::from_iter(self.slab.iter().map(|(_, entry)| entry));
        entries.sort_unstable_by_key(|(generation, _)| generation.wrapping_sub(self.generation));
        entries.into_iter().map(|(_, value)| value)
    }

    pub(crate) fn drain(&mut self) -> impl Iterator<Item = T> {
        self.slab.drain().map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_key_does_not_find_the_next_entry() {
        let mut table = Table::default();
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!(old.index, new.index);
        assert_eq!(table.remove(old), None);
        assert_eq!(table.remove(Key::from_bits(new.to_bits())), Some("new"));
    }
}
