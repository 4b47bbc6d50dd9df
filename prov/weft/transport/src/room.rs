//! The part of a region that a peer's write goes to.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicU8;

/// Contiguous bytes of a region, to be written.
#[derive(Debug)]
pub enum Room<'a> {
    /// Nothing else looks at them meanwhile.
    Exclusive(&'a mut [u8]),
    /// The program may be polling them, so no `&mut [u8]` is ever made over them.
    Shared(&'a [AtomicU8]),
}

/// Few enough bytes to pass through the stack.
const SHORT: usize = 128;

/// The most that passes through a bounce buffer at a time, so that it stays in the cache.
const BOUNCE: usize = 64 << 10;

impl Room<'_> {
    /// Has `read` fill its start, and returns how many bytes that gave.
    pub(crate) fn fill(self, bounce: &mut Vec<u8>, read: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let cells = match self {
            Self::Exclusive(room) => return read(room),
            Self::Shared(cells) => &cells[..cells.len().min(BOUNCE)],
        };
        let mut short = [0; SHORT];
        let bytes = short.get_mut(..cells.len()).unwrap_or_else(|| {
            bounce.resize(bounce.len().max(cells.len()), 0);
            &mut bounce[..cells.len()]
        });
        let len = read(bytes);
        let bytes = &bytes[..len];
        // SAFETY: there are at least as many cells, and they may be written through a shared
        // reference. As with a device's write, the program decides when to rely on what it sees.
        // Stores of single bytes would tear a word that it polls.
        unsafe {
            cells.as_ptr().cast::<u8>().cast_mut().copy_from_nonoverlapping(bytes.as_ptr(), len)
        };
        len
    }
}
