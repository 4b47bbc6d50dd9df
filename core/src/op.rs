//! Operations: a program's buffers, on loan to a provider.
//!
//! An operation is a few words, since it moves through queues. What only some need is in a [`Spill`],
//! which is recycled.
//!
//! A loan ends with its endpoint, which no lifetime can say. So access to the buffers also rests on
//! the provider, which must drop every operation that it holds when their endpoint closes.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use weft_sys::*;

use crate::counter::WeakCounter;
use crate::error::{ensure, error};
use crate::{MAX_IOV, Result};

/// Memory that a program has lent for one operation.
#[derive(Debug)]
pub(crate) struct Buffers {
    /// The start of the bytes, if they are contiguous.
    base: NonNull<u8>,
    len: usize,
    spill: Option<Box<Spill>>,
}

// SAFETY: the loan is to the operation, on whichever thread makes progress.
unsafe impl Send for Buffers {}

#[derive(Debug, Default)]
struct Spill {
    /// The pieces of scattered buffers, none of them empty.
    segments: Vec<NonNull<[u8]>>,
    /// The payload of a send with `FI_INJECT`.
    copy: Vec<u8>,
    /// For a multi-receive buffer: the least room that keeps it posted, and the pieces cut so far.
    min_room: usize,
    carved: u64,
    /// The completion counter of deferred work.
    counter: Option<WeakCounter>,
}

/// Spills for reuse, so that no kind of operation allocates in the steady state.
#[derive(Debug, Default)]
#[allow(clippy::vec_box, reason = "the boxes are what is reused")]
pub(crate) struct Pool(Vec<Box<Spill>>);

// SAFETY: a spill in the pool points to nothing that it does not own.
unsafe impl Send for Pool {}

impl Pool {
    /// Bounds what a burst leaves behind.
    const KEEP: usize = 1024;

    #[inline(always)]
    pub(crate) fn recycle(&mut self, buffers: Buffers) {
        if let Some(spill) = buffers.spill {
            self.put(spill);
        }
    }

    #[inline(never)]
    fn put(&mut self, mut spill: Box<Spill>) {
        if self.0.len() < Self::KEEP {
            spill.segments.clear();
            spill.counter = None;
            self.0.push(spill);
        }
    }

    fn take(&mut self) -> Box<Spill> {
        self.0.pop().unwrap_or_default()
    }
}

/// A program's list of buffers, not yet checked.
#[derive(Clone, Copy)]
pub(crate) enum Loan<'a> {
    One(*const u8, usize),
    Many(&'a [iovec]),
}

/// A [`Loan`] of memory that is known to be there.
#[derive(Clone, Copy)]
pub(crate) struct Lent<'a>(Loan<'a>);

impl<'a> Lent<'a> {
    /// # Safety
    ///
    /// Each buffer that is not null must be readable until its operation ends or its endpoint closes,
    /// or with `FI_INJECT` until it is [copied](Buffers::copied). That of a receive must be writable
    /// too, and left alone by everyone else.
    #[inline(always)]
    pub(crate) unsafe fn new(loan: Loan<'a>) -> Self {
        Self(loan)
    }

    #[inline(always)]
    pub(crate) fn check(self, pool: &mut Pool) -> Result<Buffers> {
        let (base, len) = match self.0 {
            Loan::One(base, len) => (base, len),
            Loan::Many([one]) => (one.iov_base.cast_const().cast(), one.iov_len),
            Loan::Many(iov) => return Buffers::scattered(iov, pool),
        };
        Ok(Buffers { base: start(base, len)?, len, spill: None })
    }
}

/// The start of a buffer of `len` bytes, which may be null only if it is empty.
#[inline(always)]
pub(crate) fn start(base: *const u8, len: usize) -> Result<NonNull<u8>> {
    if let Some(base) = NonNull::new(base.cast_mut()) {
        return Ok(base);
    }
    ensure!(len == 0, INVAL, "a buffer of {len} bytes is null");
    Ok(NonNull::dangling())
}

impl Buffers {
    fn scattered(iov: &[iovec], pool: &mut Pool) -> Result<Self> {
        debug_assert!(iov.len() <= 2 * MAX_IOV);
        let mut spill = pool.take();
        let mut len = 0usize;
        for segment in iov.iter().filter(|segment| segment.iov_len > 0) {
            let base = start(segment.iov_base.cast(), segment.iov_len)?;
            let sum = len.checked_add(segment.iov_len);
            len = sum.ok_or_else(|| error!(MSGSIZE, "the lengths of the buffers overflow"))?;
            spill.segments.push(NonNull::slice_from_raw_parts(base, segment.iov_len));
        }
        let base = spill.segments.first().map_or(NonNull::dangling(), |first| first.cast());
        if spill.segments.len() <= 1 {
            pool.put(spill);
            return Ok(Self { base, len, spill: None });
        }
        Ok(Self { base, len, spill: Some(spill) })
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.spill.as_ref().is_none_or(|spill| spill.segments.is_empty())
    }

    /// Names the counter that the end of its operation counts in.
    pub(crate) fn count_in(&mut self, counter: Option<WeakCounter>, pool: &mut Pool) {
        self.spill.get_or_insert_with(|| pool.take()).counter = counter;
    }

    pub(crate) fn counter(&self) -> Option<WeakCounter> {
        self.spill.as_ref()?.counter
    }

    /// The same bytes in memory of our own, which ends the loan.
    #[inline(never)]
    pub(crate) fn copied(self, pool: &mut Pool) -> Self {
        let mut spill = pool.take();
        spill.copy.clear();
        while spill.copy.len() < self.len {
            // SAFETY: the buffers are readable, by the contract of `Lent::new`.
            spill.copy.extend_from_slice(unsafe { self.chunk(spill.copy.len()).as_ref() });
        }
        let (base, len) = (NonNull::from(spill.copy.as_slice()).cast(), self.len);
        pool.recycle(self);
        Self { base, len, spill: Some(spill) }
    }

    /// The contiguous part that starts at `offset`, which is empty from the end on.
    #[inline(always)]
    fn chunk(&self, offset: usize) -> NonNull<[u8]> {
        match &self.spill {
            Some(spill) if !spill.segments.is_empty() => spill.chunk(offset),
            _ => skip(NonNull::slice_from_raw_parts(self.base, self.len), offset),
        }
    }
}

impl Spill {
    #[inline(never)]
    fn chunk(&self, mut offset: usize) -> NonNull<[u8]> {
        for &segment in &self.segments {
            if offset < segment.len() {
                return skip(segment, offset);
            }
            offset -= segment.len();
        }
        NonNull::slice_from_raw_parts(NonNull::dangling(), 0)
    }
}

#[inline(always)]
fn skip(bytes: NonNull<[u8]>, count: usize) -> NonNull<[u8]> {
    let count = count.min(bytes.len());
    // SAFETY: every slice here lies in one buffer, and `count` is at most its length.
    NonNull::slice_from_raw_parts(unsafe { bytes.cast::<u8>().add(count) }, bytes.len() - count)
}

/// A send, or the input of an [`Rma`](crate::Rma). Its bytes stay where they are when it is moved.
///
/// It ends in [`Completions`](crate::Completions), or silently when it is dropped. It must not outlive
/// its endpoint.
#[derive(Debug)]
pub struct SendOp {
    pub(crate) buffers: Buffers,
    pub(crate) context: usize,
    /// The flags of its entry, `FI_COMPLETION` if success is to be reported, and `FI_TRIGGER` if it
    /// is deferred work. With none, it ends without a trace.
    pub(crate) flags: u64,
}

impl SendOp {
    /// The length of the message.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.buffers.len
    }

    /// Whether the message has no bytes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The contiguous bytes that start at `offset`: at least one, if `offset` is before the end.
    #[inline(always)]
    pub fn chunk(&self, offset: usize) -> &[u8] {
        // SAFETY: the buffers are our own copy, or readable by the contract of `Lent::new`.
        unsafe { self.buffers.chunk(offset).as_ref() }
    }
}

/// A receive, or the output of an [`Rma`](crate::Rma).
///
/// It ends in [`Completions`](crate::Completions), or silently when it is dropped. It must not outlive
/// its endpoint.
#[derive(Debug)]
pub struct RecvOp {
    pub(crate) buffers: Buffers,
    pub(crate) context: usize,
    /// The tag that was asked for, which an error entry repeats.
    pub(crate) tag: u64,
    /// As for a send, and `FI_MULTI_RECV` if it is a multi-receive buffer or a piece of one.
    pub(crate) flags: u32,
    /// With `FI_MULTI_RECV`, the buffer's key in the domain's ledger.
    pub(crate) account: u32,
}

impl RecvOp {
    /// The room for a message.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.buffers.len
    }

    /// Whether it has no room.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The contiguous room that starts at `offset`: at least a byte, if `offset` is before the end.
    #[inline(always)]
    pub fn chunk_mut(&mut self, offset: usize) -> &mut [u8] {
        // SAFETY: the buffers are ours to write, by the contract of `Lent::new`, and the pieces of a
        // multi-receive buffer do not overlap.
        unsafe { self.buffers.chunk(offset).as_mut() }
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
        let Buffers { base, len: room, spill } = &mut self.buffers;
        let spill = spill.as_mut()?;
        *room = room.checked_sub(len).filter(|&left| left >= spill.min_room)?;
        spill.carved += 1;
        let buffers = Buffers { base: *base, len, spill: None };
        // SAFETY: the buffer is contiguous, and had room for `len` bytes.
        *base = unsafe { base.add(len) };
        Some(Self { buffers, ..*self })
    }

    /// Makes it a multi-receive buffer, which stays posted while it has `min_room` bytes left.
    pub(crate) fn make_multi(&mut self, account: u32, min_room: usize, pool: &mut Pool) {
        assert!(self.buffers.is_contiguous());
        let spill = self.buffers.spill.insert(pool.take());
        (spill.min_room, spill.carved) = (min_room.max(1), 0);
        self.flags |= FI_MULTI_RECV as u32;
        self.account = account;
    }

    #[inline(always)]
    pub(crate) fn is_multi(&self) -> bool {
        u64::from(self.flags) & FI_MULTI_RECV != 0
    }

    /// The pieces cut from a multi-receive buffer, or `None` for a piece.
    pub(crate) fn carved(&self) -> Option<u64> {
        self.buffers.spill.as_ref().map(|spill| spill.carved)
    }

    /// Where its room starts.
    #[inline(always)]
    pub(crate) fn address(&self) -> usize {
        self.buffers.base.as_ptr().expose_provenance()
    }
}
