//! A buffer of gigabytes that takes megabytes.
//!
//! One window of memory is mapped again and again. Its length divides no power of two, so bytes
//! that land 2 or 4 GiB from their place are wrong there. Islands of private memory, which no
//! other offset aliases, show that each part of the buffer was written.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::null_mut;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::{KIB, MIB, pattern};

/// A multiple of every page size.
const GRAIN: usize = 64 * KIB;
const WINDOW: usize = 61 * GRAIN;
/// An island lies on both sides of each multiple of this.
const SPACING: usize = 128 * MIB;

pub(crate) struct Sparse {
    start: *mut u8,
    capacity: usize,
}

impl Sparse {
    /// Zeros, for `len` bytes and somewhat more. `len` is within a few bytes of a multiple of 128 MiB.
    pub(crate) fn new(len: usize) -> Self {
        let capacity = (len + GRAIN).next_multiple_of(WINDOW);
        let window = memfd_create("window", MemfdFlags::CLOEXEC).expect("making a memfd");
        ftruncate(&window, WINDOW as u64).expect("sizing a memfd");
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let shared = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
        let private = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: each fixed mapping lies within the reservation that the first call makes.
        unsafe {
            let start = mmap_anonymous(null_mut(), capacity, ProtFlags::empty(), MapFlags::PRIVATE);
            let start = start.expect("reserving addresses");
            for offset in (0..capacity).step_by(WINDOW) {
                mmap(start.add(offset), WINDOW, access, shared, &window, 0).expect("mmap");
            }
            let sparse = Self { start: start.cast(), capacity };
            for island in sparse.islands() {
                mmap_anonymous(start.add(island.start), island.len(), access, private)
                    .expect("mmap");
            }
            sparse
        }
    }

    /// As [`Sparse::new`], holding what [`Sparse::assert_filled`] looks for.
    pub(crate) fn filled(len: usize) -> Self {
        let mut sparse = Self::new(len);
        for part in sparse.parts() {
            sparse.part(&part).copy_from_slice(&pattern(part.start, part.len()));
        }
        sparse
    }

    /// The first `len` bytes.
    pub(crate) fn prefix(&self, len: usize) -> *mut [u8] {
        assert!(len <= self.capacity);
        std::ptr::slice_from_raw_parts_mut(self.start, len)
    }

    /// Checks that the first `len` bytes are those of a filled buffer, and that the next are zeros.
    #[track_caller]
    pub(crate) fn assert_filled(&mut self, len: usize) {
        for part in self.parts() {
            let mut expected = pattern(part.start, len.saturating_sub(part.start).min(part.len()));
            expected.resize(part.len(), 0);
            assert!(self.part(&part) == expected, "of {len} bytes, {part:?} are wrong");
        }
    }

    fn islands(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let centres = (0..=self.capacity - GRAIN).step_by(SPACING);
        centres.map(|centre| centre.saturating_sub(GRAIN)..centre + GRAIN)
    }

    /// All the real memory, each byte once: the islands, and a lap of the window that has none.
    fn parts(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.islands().chain(std::iter::once(WINDOW..2 * WINDOW))
    }

    fn part(&mut self, part: &Range<usize>) -> &mut [u8] {
        // SAFETY: the part is mapped, and does not alias itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(part.start), part.len()) }
    }
}

impl Drop for Sparse {
    fn drop(&mut self) {
        // SAFETY: this is the reservation, and nothing borrows it.
        unsafe { munmap(self.start.cast(), self.capacity) }.expect("munmap");
    }
}
