//! The memory that operations own while they run.

use std::num::NonZeroU64;

use crate::{Allocation, Error};

/// Where the bytes of a buffer are. A protocol is chosen by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Memory that the processor can read and write.
    #[default]
    Host,
    /// A device's memory. The runs of such a buffer are pieces of the host's that stand in for it, one
    /// at a time and in order, so none is shown to a peer or a network card.
    Device,
}

/// The program's name for the registered region that a buffer lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Registration(pub NonZeroU64);

/// The bytes of a message to send, in one or more contiguous runs.
///
/// A peer may read them directly, at any time until the buffer is given back.
pub trait SendBuffer {
    /// The number of bytes in all runs.
    fn size(&self) -> usize;

    /// The contiguous bytes that start at `offset`: at least one, unless `offset` is the end.
    fn run(&self, offset: usize) -> &[u8];

    /// Whether another operation follows at once. TCP then keeps a short message back, and writes
    /// it with the next operation that does not say so, or at the next progress.
    #[inline(always)]
    fn has_more(&self) -> bool {
        false
    }

    /// The kind of its memory.
    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        MemoryKind::Host
    }

    /// The region that it lies in, if the program has named one.
    #[inline(always)]
    fn registration(&self) -> Option<Registration> {
        None
    }

    /// Copies the bytes of a device's from `offset` on to where [`run`](Self::run) finds them, unless
    /// they are there. If that was all of them, its [memory](Self::memory) is now the host's. Once it
    /// has failed, it always does. A remote write of up to [`MAX_EAGER`](crate::MAX_EAGER) bytes must
    /// have been staged before it is posted.
    #[inline(always)]
    fn stage(&mut self, offset: usize) -> Result<(), Error> {
        let _ = offset;
        Ok(())
    }

    /// Where its bytes start, if they are one run of a device's memory.
    fn device_address(&self) -> Option<u64> {
        None
    }

    /// The allocation that has its byte at `address`, if a local peer could map that. Its handle must
    /// stay valid until this buffer is given back, even if the allocation is dropped before.
    fn allocation(&mut self, address: u64) -> Option<Box<dyn Allocation>> {
        let _ = address;
        None
    }
}

/// Room for a message, in one or more contiguous runs.
///
/// A device or a peer may write to it directly, at any time until the buffer is given back.
pub trait RecvBuffer: Sized {
    /// The number of bytes in all runs.
    fn capacity(&self) -> usize;

    /// The contiguous room that starts at `offset`: at least a byte, unless `offset` is the end.
    fn run_mut(&mut self, offset: usize) -> &mut [u8];

    /// All its room, if that is one run and it is never [carved](Self::carve). Short messages take a
    /// faster path into such a buffer.
    #[inline(always)]
    fn contiguous_mut(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Splits off room for a message of `len` bytes, leaving the rest posted for further messages.
    /// With `None`, the whole buffer takes the message.
    fn carve(&mut self, len: usize) -> Option<Self> {
        let _ = len;
        None
    }

    /// Whether the program will not be told when it is filled. The receives that later messages from
    /// the same peer match then complete only after it.
    fn is_silent(&self) -> bool {
        false
    }

    /// What [`Context::cancel_by_id`](crate::Context::cancel_by_id) knows it by. It must not change
    /// while the buffer is posted, and need not be unique.
    fn id(&self) -> u64 {
        0
    }

    /// The kind of its memory.
    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        MemoryKind::Host
    }

    /// The region that it lies in, if the program has named one.
    #[inline(always)]
    fn registration(&self) -> Option<Registration> {
        None
    }
}

impl SendBuffer for [u8] {
    #[inline]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    fn run(&self, offset: usize) -> &[u8] {
        &self[offset..]
    }
}

impl SendBuffer for Vec<u8> {
    fn size(&self) -> usize {
        self.len()
    }

    fn run(&self, offset: usize) -> &[u8] {
        &self[offset..]
    }
}

/// The room is the vector's length. An empty one, as from [`Vec::with_capacity`], is first filled to
/// its capacity. The message's own length is in its [`Envelope`](crate::Envelope).
impl RecvBuffer for Vec<u8> {
    fn capacity(&self) -> usize {
        if self.is_empty() { Vec::capacity(self) } else { self.len() }
    }

    fn run_mut(&mut self, offset: usize) -> &mut [u8] {
        self.resize(RecvBuffer::capacity(self), 0);
        &mut self[offset..]
    }

    fn contiguous_mut(&mut self) -> Option<&mut [u8]> {
        Some(self.run_mut(0))
    }
}

/// A few bytes, and a buffer behind it.
pub(crate) struct Prefixed<'a, B: ?Sized>(pub(crate) &'a [u8], pub(crate) &'a B);

impl<B: SendBuffer + ?Sized> SendBuffer for Prefixed<'_, B> {
    #[inline]
    fn size(&self) -> usize {
        self.0.len() + self.1.size()
    }

    #[inline]
    fn run(&self, offset: usize) -> &[u8] {
        offset.checked_sub(self.0.len()).map_or_else(|| &self.0[offset..], |at| self.1.run(at))
    }
}

/// Shows `each` the runs of `buffer` in order, with their offsets.
#[inline(always)]
pub(crate) fn gather<B: SendBuffer + ?Sized>(buffer: &B, mut each: impl FnMut(usize, &[u8])) {
    // Most buffers are one run, whose offset is then known to the compiler.
    let first = buffer.run(0);
    each(0, first);
    let mut offset = first.len();
    while offset < buffer.size() {
        let run = buffer.run(offset);
        each(offset, run);
        offset += run.len();
    }
}

/// Has `fill` write the bytes `start..end` of `buffer`, a run at a time, until it falls short.
/// Returns the offset that it reached.
#[inline(always)]
pub(crate) fn scatter(
    buffer: &mut impl RecvBuffer,
    start: usize,
    end: usize,
    mut fill: impl FnMut(usize, &mut [u8]) -> usize,
) -> usize {
    let mut offset = start;
    while offset < end {
        let run = buffer.run_mut(offset);
        let wanted = run.len().min(end - offset);
        let filled = fill(offset, &mut run[..wanted]);
        offset += filled;
        if filled < wanted || wanted == 0 {
            break;
        }
    }
    offset
}
