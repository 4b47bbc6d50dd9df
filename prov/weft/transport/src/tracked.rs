//! Buffers that say which operation they belong to.

use crate::{Allocation, Error, MemoryKind, RecvBuffer, Registration, SendBuffer};

/// A buffer with a value of the program's, such as a number and the peer. An operation's completion
/// gives its buffer back, and so tells by this which operation it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracked<B, T> {
    /// The bytes, or the room for them.
    pub buffer: B,
    /// What the program knows the operation by.
    pub token: T,
}

impl<B: SendBuffer, T> SendBuffer for Tracked<B, T> {
    fn size(&self) -> usize {
        self.buffer.size()
    }

    fn run(&self, offset: usize) -> &[u8] {
        self.buffer.run(offset)
    }

    fn has_more(&self) -> bool {
        self.buffer.has_more()
    }

    fn memory(&self) -> MemoryKind {
        self.buffer.memory()
    }

    fn registration(&self) -> Option<Registration> {
        self.buffer.registration()
    }

    fn stage(&mut self, offset: usize) -> Result<(), Error> {
        self.buffer.stage(offset)
    }

    fn device_address(&self) -> Option<u64> {
        self.buffer.device_address()
    }

    fn allocation(&mut self, address: u64) -> Option<Box<dyn Allocation>> {
        self.buffer.allocation(address)
    }
}

/// Each piece that is carved from it gets a clone of the token.
impl<B: RecvBuffer, T: Clone> RecvBuffer for Tracked<B, T> {
    fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    fn run_mut(&mut self, offset: usize) -> &mut [u8] {
        self.buffer.run_mut(offset)
    }

    fn contiguous_mut(&mut self) -> Option<&mut [u8]> {
        self.buffer.contiguous_mut()
    }

    fn carve(&mut self, len: usize) -> Option<Self> {
        Some(Self { buffer: self.buffer.carve(len)?, token: self.token.clone() })
    }

    fn is_silent(&self) -> bool {
        self.buffer.is_silent()
    }

    fn id(&self) -> u64 {
        self.buffer.id()
    }

    fn memory(&self) -> MemoryKind {
        self.buffer.memory()
    }

    fn registration(&self) -> Option<Registration> {
        self.buffer.registration()
    }
}
