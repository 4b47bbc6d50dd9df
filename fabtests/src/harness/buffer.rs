//! Memory that is lent to the provider, in pieces with guards between them.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ops::Range;

use weft_client::sys::iovec;

use super::gpu::{Allocator, OnGpu};

/// What a byte holds until it is written.
const UNTOUCHED: u8 = 0xee;
const GUARD: usize = 16;

/// Describes memory for the calls that take vectors.
pub(crate) fn piece(memory: *const [u8]) -> iovec {
    iovec { iov_base: memory.cast_mut().cast(), iov_len: memory.len() }
}

pub(super) struct Buffer {
    /// Raw, since the provider writes to it while this is borrowed.
    memory: *mut [u8],
    pieces: Vec<Range<usize>>,
    /// What `memory` points to, if that is not the host's.
    pub(super) on_gpu: Option<OnGpu>,
}

impl Buffer {
    /// `len` untouched bytes in `count` uneven pieces of whole units. Short ones have empty pieces.
    pub(super) fn new(len: usize, count: usize, unit: usize) -> Self {
        let edge = |index: usize| len / unit * index * index / (count * count) * unit;
        let guarded =
            |index| edge(index) + (index + 1) * GUARD..edge(index + 1) + (index + 1) * GUARD;
        let memory = Box::into_raw(vec![UNTOUCHED; len + (count + 1) * GUARD].into_boxed_slice());
        Self { memory, pieces: (0..count).map(guarded).collect(), on_gpu: None }
    }

    /// Moves a new buffer to a GPU's memory of that kind, if any, and if this process can have that.
    pub(super) fn moved(self, to: Option<Allocator>) -> Self {
        let on_gpu = to.and_then(|allocator| OnGpu::allocate(self.memory.len(), allocator));
        let Some(on_gpu) = on_gpu else { return self };
        on_gpu.memory.write(0, &self.bytes(0..self.memory.len())).expect("writing device memory");
        Self { memory: on_gpu.memory.raw(), pieces: self.pieces.clone(), on_gpu: Some(on_gpu) }
    }

    pub(super) fn holding(mut payload: &[u8], count: usize, unit: usize) -> Self {
        let buffer = Self::new(payload.len(), count, unit);
        for piece in buffer.pieces() {
            let part = payload.split_off(..piece.len()).expect("the pieces add up");
            // SAFETY: the piece has this length, and is not yet lent.
            unsafe { piece.cast::<u8>().copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        }
        buffer
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = *mut [u8]> {
        self.pieces.iter().map(|piece| self.range(piece.clone()))
    }

    /// The bytes in all pieces.
    pub(super) fn len(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }

    /// Overwrites everything, as a program that reuses its buffer does.
    pub(super) fn scribble(&self) {
        self.fill(UNTOUCHED);
    }

    pub(super) fn fill(&self, byte: u8) {
        if let Some(OnGpu { memory, .. }) = &self.on_gpu {
            return memory.write(0, &vec![byte; self.memory.len()]).expect("writing device memory");
        }
        // SAFETY: the memory is ours, and no reference to it is live.
        std::hint::black_box(unsafe { &mut *self.memory }).fill(byte);
    }

    /// The first `len` bytes. All other bytes must be untouched.
    #[track_caller]
    pub(super) fn received(&self, len: usize) -> Vec<u8> {
        let (mut bytes, mut gap_start) = (Vec::with_capacity(len), 0);
        for piece in &self.pieces {
            let end = piece.end.min(piece.start + len - bytes.len());
            assert!(self.is_untouched(gap_start..piece.start), "written outside the message");
            bytes.extend_from_slice(&self.bytes(piece.start..end));
            gap_start = end;
        }
        assert!(self.is_untouched(gap_start..self.memory.len()), "written beyond the message");
        bytes
    }

    /// The `len` bytes at `address`, which must lie in the first piece.
    #[track_caller]
    pub(super) fn at(&self, address: usize, len: usize) -> Vec<u8> {
        let (start, piece) = (address.wrapping_sub(self.memory.addr()), &self.pieces[0]);
        assert!(piece.start <= start && start + len <= piece.end, "a message outside its buffer");
        self.bytes(start..start + len).to_vec()
    }

    /// For watching a transfer arrive, so the provider's own thread may be writing it.
    pub(super) fn first_word(&self) -> u64 {
        let piece = self.range(self.pieces[0].clone());
        assert!(piece.len() >= size_of::<u64>());
        if self.on_gpu.is_some() {
            let start = self.pieces[0].start;
            return u64::from_ne_bytes(
                self.bytes(start..start + 8)[..].try_into().expect("a word"),
            );
        }
        // SAFETY: the piece has these bytes, any value of them is valid, and no reference is made.
        u64::from_ne_bytes(unsafe { piece.cast::<[u8; 8]>().read_volatile() })
    }

    /// Whether the first word has been written.
    pub(super) fn has_begun(&self) -> bool {
        self.first_word() != u64::from_ne_bytes([UNTOUCHED; 8])
    }

    /// Everything that the memory holds now.
    pub(super) fn snapshot(&self) -> Vec<u8> {
        self.bytes(0..self.memory.len()).to_vec()
    }

    pub(super) fn snapshot_from_the_end(&self) -> Vec<u8> {
        let mut copy = vec![0; self.memory.len()];
        for (index, part) in copy.chunks_mut(4096).enumerate().rev() {
            part.copy_from_slice(&self.bytes(index * 4096..index * 4096 + part.len()));
        }
        copy
    }

    fn is_untouched(&self, range: Range<usize>) -> bool {
        self.bytes(range).iter().fold(0, |changed, byte| changed | (byte ^ UNTOUCHED)) == 0
    }

    fn bytes(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        if let Some(OnGpu { memory, .. }) = &self.on_gpu {
            return memory.read(range).expect("reading device memory").into();
        }
        // SAFETY: the provider writes only within a call, or to what a case has yet to await.
        unsafe { &*self.range(range) }.into()
    }

    fn range(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.memory.len());
        let start = self.memory.cast::<u8>().wrapping_add(range.start);
        std::ptr::slice_from_raw_parts_mut(start, range.len())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.on_gpu.is_none() {
            // SAFETY: the memory came from a box, and its operation has ended or its endpoint closed.
            drop(unsafe { Box::from_raw(self.memory) });
        }
    }
}
