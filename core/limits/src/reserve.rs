//! Memory that is set aside for when the heap has none. Its pages cost nothing until they are used.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

const SIZE: usize = 2 << 20;

/// Blocks are runs of these, and so aligned to a pair of cache lines.
const UNIT: usize = 128;

/// A larger block is a collection's, whose growth can fail. It must not use the reserve up.
pub(crate) const MAX_BLOCK: usize = SIZE / 8;

#[repr(C, align(128))]
pub(crate) struct Reserve {
    bytes: UnsafeCell<[u8; SIZE]>,
    /// Which units are in use. A search is slow, but this serves only until the program has been told.
    used: Mutex<[bool; SIZE / UNIT]>,
}

// SAFETY: `bytes` is reached only through blocks, and `used` gives each unit to one block at a time.
unsafe impl Sync for Reserve {}

impl Reserve {
    pub(crate) const fn new() -> Self {
        Self { bytes: UnsafeCell::new([0; SIZE]), used: Mutex::new([false; SIZE / UNIT]) }
    }

    fn used(&self) -> MutexGuard<'_, [bool; SIZE / UNIT]> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn offset(&self, block: *mut u8) -> usize {
        block.addr().wrapping_sub(self.bytes.get().addr())
    }

    #[inline]
    pub(crate) fn contains(&self, block: *mut u8) -> bool {
        self.offset(block) < SIZE
    }

    /// The first free block that fits.
    pub(crate) fn take(&self, layout: Layout) -> Option<*mut u8> {
        if layout.size() > MAX_BLOCK || layout.align() > UNIT {
            return None;
        }
        let (mut used, units, mut run) = (self.used(), layout.size().div_ceil(UNIT), 0);
        let end = 1 + used.iter().position(|&used| {
            run = if used { 0 } else { run + 1 };
            run == units
        })?;
        used[end - units..end].fill(true);
        Some(self.bytes.get().cast::<u8>().wrapping_add((end - units) * UNIT))
    }

    #[cold]
    pub(crate) fn put(&self, block: *mut u8, layout: Layout) {
        self.used()[self.offset(block) / UNIT..][..layout.size().div_ceil(UNIT)].fill(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_freed_ones_merge() {
        static RESERVE: Reserve = Reserve::new();
        let layout = |len| Layout::from_size_align(len, 8).unwrap();
        let lens = [1, UNIT, UNIT + 1, 5000, 70_000].into_iter().cycle();
        let blocks = Vec::from_iter(lens.map_while(|it| Some((RESERVE.take(layout(it))?, it))));
        assert!(blocks.iter().map(|it| it.1).sum::<usize>() > SIZE * 9 / 10);
        assert!(blocks.is_sorted_by(|one, next| one.0.wrapping_add(one.1) <= next.0));
        for (block, len) in blocks {
            assert!(block.addr() % UNIT == 0 && RESERVE.contains(block.wrapping_add(len - 1)));
            RESERVE.put(block, layout(len));
        }
        assert_eq!(RESERVE.take(layout(MAX_BLOCK + 1)), None);
        assert_eq!(std::iter::from_fn(|| RESERVE.take(layout(MAX_BLOCK))).count(), 8);
    }
}
