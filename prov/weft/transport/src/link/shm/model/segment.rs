//! What stands in for shared memory under loom. Words are loom's atomics, and each line of plain
//! bytes has a cell, so that an access which the ring has not ordered fails the model.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use rustix::io::{self, Errno};

use super::layout::*;

pub(super) const RING_SIZE: usize = 1024;

/// A model makes its segments itself.
pub(super) fn create() -> io::Result<OwnedFd> {
    Err(Errno::NOSYS)
}

pub(super) fn write_unmapped(_: impl AsFd, _: usize, _: u64) -> io::Result<()> {
    Err(Errno::NOSYS)
}

#[derive(Default)]
pub(super) struct Arena;

impl Arena {
    pub(super) fn map(&mut self, _: impl AsFd) -> io::Result<Segment> {
        Err(Errno::NOSYS)
    }

    pub(super) fn unmap(&mut self, _: Segment) {}
}

pub(super) struct Memory {
    words: BTreeMap<usize, AtomicU64>,
    lines: Mutex<Vec<UnsafeCell<()>>>,
    bytes: Mutex<[u8; RING_SIZE]>,
}

impl Default for Memory {
    fn default() -> Self {
        let slots = (0..SLOT_COUNT as usize).map(|slot| SLOTS + slot * SLOT);
        let heads = slots.flat_map(|slot| (slot..slot + SLOT_PAYLOAD).step_by(8));
        let words = [WAKE_STATE, INCARNATION, DOORBELL_KEY, CLOSED, NO_LIFELINE, CURSOR, CLAIMS]
            .into_iter()
            .chain(heads);
        Self {
            words: words.map(|offset| (offset, AtomicU64::new(0))).collect(),
            lines: Mutex::new((0..RING_SIZE / SLOT).map(|_| UnsafeCell::new(())).collect()),
            bytes: Mutex::new([0; RING_SIZE]),
        }
    }
}

/// A clone is the peer's mapping.
#[derive(Clone, Default)]
pub(super) struct Segment([Arc<Memory>; 2]);

impl Segment {
    pub(super) fn reversed(mut self) -> Self {
        self.0.reverse();
        self
    }

    pub(super) fn outbound(&self) -> Ring<'_> {
        Ring(&self.0[0])
    }

    pub(super) fn inbound(&self) -> Ring<'_> {
        Ring(&self.0[1])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Ring<'a>(&'a Memory);

impl<'a> Ring<'a> {
    pub(super) fn word(self, offset: usize) -> &'a AtomicU64 {
        &self.0.words[&offset]
    }

    fn visit(self, offset: usize, len: usize, each: impl Fn(&UnsafeCell<()>)) {
        let lines = self.0.lines.lock().unwrap();
        lines[offset / SLOT..(offset + len).div_ceil(SLOT)].iter().for_each(each);
    }

    pub(super) fn discard(self, _: usize, _: usize) {}

    pub(super) fn write(self, offset: usize, bytes: &[u8]) {
        self.visit(offset, bytes.len(), |line| line.with_mut(drop));
        self.0.bytes.lock().unwrap()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub(super) fn read(self, offset: usize, into: &mut [u8]) {
        self.visit(offset, into.len(), |line| line.with(drop));
        into.copy_from_slice(&self.0.bytes.lock().unwrap()[offset..][..into.len()]);
    }

    pub(super) fn write_short(self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes);
    }

    pub(super) fn read_short(self, offset: usize, into: &mut [u8]) {
        self.read(offset, into);
    }

    pub(super) fn write_non_temporal(self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes);
    }

    /// No model makes a system call.
    pub(super) fn span(self, _: usize, _: usize) -> *mut u8 {
        std::ptr::null_mut()
    }

    pub(super) fn prefetch(self, _: usize) {}

    pub(super) fn prefetch_write(self, _: usize) {}
}
