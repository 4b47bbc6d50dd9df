//! Bounce buffers for payloads, reused so that a steady stream of messages allocates nothing.

use std::ops::{Deref, DerefMut};

use zerocopy::IntoBytes;

use crate::wire::MAX_EAGER;

const INLINE: usize = 32;
const CLASSES: usize = MAX_EAGER.ilog2() as usize + 1;

/// The most idle memory that is kept.
const KEEP: usize = 2 << 20;

/// At least as many bytes as were asked for, with any contents.
#[derive(Debug)]
pub(crate) enum Block {
    Inline([u64; INLINE / 8]),
    Heap(Box<[u8]>),
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(words) => words.as_bytes(),
            Self::Heap(bytes) => bytes,
        }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Inline(words) => words.as_mut_bytes(),
            Self::Heap(bytes) => bytes,
        }
    }
}

/// Idle blocks, by the power of two that is their size.
#[derive(Default)]
pub(crate) struct Pool {
    classes: Box<[Vec<Box<[u8]>>; CLASSES]>,
    idle: usize,
}

impl Pool {
    #[inline(always)]
    pub(crate) fn take(&mut self, len: usize) -> Block {
        if len <= INLINE {
            Block::Inline([0; INLINE / 8])
        } else {
            Block::Heap(self.take_heap(len))
        }
    }

    fn take_heap(&mut self, len: usize) -> Box<[u8]> {
        let size = len.next_power_of_two();
        let reused = self.classes[size.ilog2() as usize].pop().inspect(|_| self.idle -= size);
        reused.unwrap_or_else(|| vec![0; size].into())
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, block: Block) {
        if let Block::Heap(bytes) = block {
            self.put_heap(bytes);
        }
    }

    /// Whether it keeps more than a few blocks' worth.
    pub(crate) fn has_slack(&self) -> bool {
        self.idle > 4 * MAX_EAGER
    }

    fn put_heap(&mut self, bytes: Box<[u8]>) {
        if self.idle < KEEP {
            self.idle += bytes.len();
            self.classes[bytes.len().ilog2() as usize].push(bytes);
        }
    }
}
