//! Sends and receives, as a provider holds them.
//!
//! The program may free an operation's buffers once its endpoint has closed, which no lifetime can
//! express. So operations are [counted](super::loan), and the close fails while a provider has any.

use weft_sys::*;

use super::buffers::{Buffers, Pool, Registration};
use crate::error::Result;
use crate::hmem::driver::MemoryKind;
use crate::hmem::ipc::Allocation;
use crate::hmem::staging::Staging;

/// A send, or the input of an [`Rma`](crate::Rma). Its bytes stay where they are when it is moved.
///
/// It ends in [`Completions`](crate::Completions), or silently when it is dropped. Its endpoint cannot
/// close before then.
#[derive(Debug)]
pub struct SendOp {
    pub(crate) buffers: Buffers,
    pub(crate) context: usize,
    /// The flags of its completion, plus `FI_COMPLETION` if success is to be reported, `FI_MORE`,
    /// and `FI_TRIGGER` if it is deferred work. With no flags at all, its end is not reported or counted.
    pub(crate) flags: u64,
}

/// What a provider is given to start.
pub(crate) trait Operation {
    /// The program's memory that it has.
    fn buffers(&mut self) -> &mut Buffers;

    /// Whether it is all that its call has lent, and no part of a buffer that has been carved.
    #[inline(always)]
    fn is_whole(&self) -> bool {
        true
    }
}

impl Operation for SendOp {
    #[inline(always)]
    fn buffers(&mut self) -> &mut Buffers {
        &mut self.buffers
    }
}

impl Operation for RecvOp {
    #[inline(always)]
    fn buffers(&mut self) -> &mut Buffers {
        &mut self.buffers
    }

    #[inline(always)]
    fn is_whole(&self) -> bool {
        !self.is_multi() || self.buffers.carved() == Some(0)
    }
}

impl SendOp {
    /// The length of the message.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.buffers.len()
    }

    /// Whether the message has no bytes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the program's context, by which `fi_cancel` names it.
    #[inline(always)]
    pub fn context(&self) -> usize {
        self.context
    }

    /// `FI_MORE`: whether the program will post another operation at once, for which this may wait.
    #[inline(always)]
    pub fn has_more(&self) -> bool {
        // Alone, the flag marks a part of an operation on several remote segments.
        self.flags & FI_MORE != 0 && self.flags != FI_MORE
    }

    /// The contiguous bytes that start at `offset`: at least one, if `offset` is before the end. Those
    /// of a device must have been [staged](Self::stage).
    #[inline(always)]
    pub fn chunk(&self, offset: usize) -> &[u8] {
        self.buffers.chunk(offset)
    }

    /// All its bytes, in the common case of a plain send from one buffer. Otherwise use
    /// [`chunk`](Self::chunk).
    #[inline(always)]
    pub fn contiguous(&self) -> Option<&[u8]> {
        self.buffers.has_no_extra().then(|| self.chunk(0))
    }

    /// The kind of memory that its bytes are in. That is the host's once all are [staged](Self::stage).
    #[inline(always)]
    pub fn memory(&self) -> MemoryKind {
        self.buffers.staging().map_or(MemoryKind::Host, Staging::kind)
    }

    /// Copies up to 512 KiB of a device's bytes, from `offset` on, to where [`chunk`](Self::chunk) finds
    /// them, unless they are there. They take the place of the earlier ones, and the next are fetched
    /// in the background. Once it has failed, it always does.
    #[inline(always)]
    pub fn stage(&mut self, offset: usize) -> Result<()> {
        self.buffers.stage(offset)
    }

    /// Where its bytes start, if they are one run of device memory that a local peer may map.
    pub fn device_address(&self) -> Option<usize> {
        self.buffers.staging()?.address()
    }

    /// The allocation that has its byte at `address`, if a local peer could map that.
    pub fn allocation(&mut self, address: usize) -> Option<Allocation> {
        Allocation::at(self.buffers.staging_mut()?, address)
    }

    /// The region that the program named for its buffer. Only calls that take one buffer name one.
    #[inline(always)]
    pub fn registration(&self) -> Option<Registration> {
        self.buffers.registration()
    }
}

/// A receive, or the output of an [`Rma`](crate::Rma).
///
/// It ends in [`Completions`](crate::Completions), or silently when it is dropped. Its endpoint cannot
/// close before then.
#[derive(Debug)]
pub struct RecvOp {
    pub(crate) buffers: Buffers,
    pub(crate) context: usize,
    /// The tag that was asked for, which an error entry repeats.
    pub(crate) tag: u64,
    /// As for a send, plus `FI_MULTI_RECV` if it is a multi-receive buffer or a piece of one.
    pub(crate) flags: u32,
    /// With `FI_MULTI_RECV`, the key of the buffer's state.
    pub(crate) multi_key: u32,
}

impl RecvOp {
    #[inline(always)]
    pub(crate) fn new(buffers: Buffers, context: usize, tag: u64, flags: u64) -> Self {
        Self { buffers, context, tag, flags: flags as u32, multi_key: 0 }
    }

    /// The room for a message.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.buffers.len()
    }

    /// Whether it has no room.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the program's context, by which `fi_cancel` names it.
    #[inline(always)]
    pub fn context(&self) -> usize {
        self.context
    }

    /// Whether the program will get no entry when it succeeds. A program may then take the entry of a
    /// later message from the same peer to mean that this one is whole, as fi_cq(3) allows.
    pub fn is_silent(&self) -> bool {
        u64::from(self.flags) & FI_COMPLETION == 0
    }

    /// The contiguous room that starts at `offset`: at least a byte, if `offset` is before the end.
    ///
    /// For device memory it is a piece of the host's, which goes to the device when the room behind it
    /// is asked for, or the operation ends. So that must be written in order.
    #[inline(always)]
    pub fn chunk_mut(&mut self, offset: usize) -> &mut [u8] {
        self.buffers.chunk_mut(offset)
    }

    /// All its room, in the common case of a plain receive into one buffer, from which nothing can
    /// be [carved](Self::carve). Otherwise use [`chunk_mut`](Self::chunk_mut).
    #[inline(always)]
    pub fn contiguous_mut(&mut self) -> Option<&mut [u8]> {
        self.buffers.has_no_extra().then(|| self.chunk_mut(0))
    }

    /// The kind of memory that its room is in.
    #[inline(always)]
    pub fn memory(&self) -> MemoryKind {
        self.buffers.staging().map_or(MemoryKind::Host, |it| it.device().kind)
    }

    /// The region that the program named for its buffer. Only calls that take one buffer name one.
    #[inline(always)]
    pub fn registration(&self) -> Option<Registration> {
        self.buffers.registration()
    }

    /// Cuts the room for a message of `len` bytes from a multi-receive buffer, which stays posted.
    /// With `None`, this operation itself takes the message: it is a plain receive, or used up.
    ///
    /// Pieces may end in any order. The program gets the buffer back with the last.
    #[inline(always)]
    pub fn carve(&mut self, len: usize) -> Option<Self> {
        if !self.is_multi() {
            return None;
        }
        Some(Self { buffers: self.buffers.carve(len)?, ..*self })
    }

    /// Makes it a multi-receive buffer, which stays posted while it has `min_room` bytes left.
    pub(crate) fn make_multi(&mut self, key: u32, min_room: usize, pool: &mut Pool) {
        self.buffers.make_carvable(min_room, pool);
        self.flags |= FI_MULTI_RECV as u32;
        self.multi_key = key;
    }

    #[inline(always)]
    pub(crate) fn is_multi(&self) -> bool {
        u64::from(self.flags) & FI_MULTI_RECV != 0
    }
}
