//! Memory that may be lent to a provider.

#![allow(unsafe_code, reason = "libfabric borrows buffers past the end of a call")]

use std::ptr;

/// Memory that is never freed, and to which no reference exists, so a provider may use it at any
/// time.
#[derive(Clone, Copy)]
pub(super) struct Buffer(*mut [u8]);

impl Buffer {
    /// Page-aligned memory, every page of which is touched.
    pub(super) fn leak(len: usize, byte: u8) -> Self {
        const PAGE: usize = 4096;
        let memory = Box::into_raw(vec![byte; len + PAGE].into_boxed_slice());
        Self(memory).slice(memory.cast::<u8>().align_offset(PAGE), len)
    }

    pub(super) fn empty() -> Self {
        Self(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0))
    }

    #[inline]
    pub(super) fn raw(self) -> *mut [u8] {
        self.0
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(super) fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len() && len <= self.len() - offset);
        Self(ptr::slice_from_raw_parts_mut(self.0.cast::<u8>().wrapping_add(offset), len))
    }

    #[inline]
    pub(super) fn fill(self, byte: u8) {
        // SAFETY: the memory is valid, and no reference to it exists.
        unsafe { self.0.cast::<u8>().write_bytes(byte, self.len()) }
    }

    /// Copies the bytes out. No receive into the buffer may be pending.
    pub(super) fn to_vec(self) -> Vec<u8> {
        // SAFETY: the memory is valid and initialised, and the reference ends with the copy.
        unsafe { &*self.0 }.to_vec()
    }

    /// Whether every byte has this value.
    pub(super) fn holds(self, byte: u8) -> bool {
        // SAFETY: the memory is valid and initialised, and the index is within it.
        (0..self.len()).fold(true, |all, i| all & (unsafe { *self.0.cast::<u8>().add(i) } == byte))
    }
}
