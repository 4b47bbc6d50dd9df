//! The program's memory that an operation reads or writes.
//!
//! Operations move through queues, so their buffers are five words. What only some need, such as a
//! list of segments, is in a boxed [`Extra`], which is recycled.

#![allow(unsafe_code)]

use std::mem::{self, ManuallyDrop};
use std::num::NonZeroU64;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use weft_sys::*;

use super::loan::{Loan, Loans, Span};
use crate::counter::Counter;
use crate::error::{Result, ensure, error};
use crate::hmem::staging::Staging;

/// The most buffers that one operation can have.
pub const MAX_IOV: usize = 4;

/// The memory region that a program says a buffer lies in: the `desc` of its call.
///
/// It is the program's word and nothing more. libfabric lets a program pass anything there unless
/// the provider requires `FI_MR_LOCAL`, so check it against the buffer before relying on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Registration(NonZeroU64);

impl Registration {
    /// The region's number. A domain gives no two regions the same.
    pub fn id(self) -> NonZeroU64 {
        self.0
    }
}

/// The checked buffers of an operation.
#[derive(Debug)]
pub(crate) struct Buffers {
    /// The start of the first segment.
    base: NonNull<u8>,
    /// The length of all segments.
    len: usize,
    desc: usize,
    extra: ManuallyDrop<Option<Box<Extra>>>,
    /// Set while a provider holds the operation.
    loan: Option<Loan>,
}

/// Any call that may unwind has a path that drops the operation in hand. Were that given its address,
/// the operation could not stay in registers on the usual path. So the drop is one call, by value.
impl Drop for Buffers {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release(memory: Span, extra: Option<Box<Extra>>, loan: Option<Loan>) {
            // That waits for a device's copies.
            drop(extra);
            loan.into_iter().for_each(|loan| loan.dropped(memory));
        }
        // SAFETY: neither field is used again, or has a drop of its own.
        let (extra, loan) = unsafe { (ManuallyDrop::take(&mut self.extra), ptr::read(&self.loan)) };
        release(self.span(), extra, loan);
    }
}

// SAFETY: the program has given the memory to the operation, whichever thread makes progress.
unsafe impl Send for Buffers {}

#[derive(Debug, Default)]
struct Extra {
    /// The segments, if there are several. None is empty.
    segments: Vec<NonNull<[u8]>>,
    /// The payload of a send with `FI_INJECT`.
    copy: Vec<u8>,
    /// For a multi-receive buffer: the least room that keeps it posted, and the pieces carved so far.
    /// A piece has 0 for both.
    min_room: usize,
    carved: u64,
    /// The completion counter of deferred work.
    counter: Option<Arc<Counter>>,
    /// Set if any segment is in device memory. No reference is then made to any of them.
    staging: Option<Box<Staging>>,
}

/// Spare [`Extra`]s, so that no kind of operation allocates in the steady state.
#[derive(Debug, Default)]
#[allow(clippy::vec_box, reason = "the boxes are what is reused")]
pub(crate) struct Pool(Vec<Box<Extra>>);

// SAFETY: `put` clears the segments, so an `Extra` in the pool points only to what it owns.
unsafe impl Send for Pool {}

impl Pool {
    /// Bounds what a burst leaves behind.
    const KEEP: usize = 1024;

    #[inline(always)]
    pub(crate) fn recycle(&mut self, mut buffers: Buffers) {
        if let Some(extra) = buffers.extra.take() {
            self.put(extra);
        }
        buffers.discard();
    }

    #[inline(never)]
    fn put(&mut self, mut extra: Box<Extra>) {
        if self.0.len() < Self::KEEP {
            extra.segments.clear();
            (extra.counter, extra.staging) = (None, None);
            self.0.push(extra);
        }
    }

    fn take(&mut self) -> Box<Extra> {
        self.0.pop().unwrap_or_default()
    }
}

impl Buffers {
    #[inline(always)]
    pub(super) fn single(base: NonNull<u8>, len: usize, desc: usize) -> Self {
        Self::new(base, len, desc, None)
    }

    #[inline(always)]
    fn new(base: NonNull<u8>, len: usize, desc: usize, extra: Option<Box<Extra>>) -> Self {
        Self { base, len, desc, extra: ManuallyDrop::new(extra), loan: None }
    }

    /// A drop that makes no call where the compiler knows that there is nothing to release.
    #[inline(always)]
    pub(crate) fn discard(self) {
        if self.extra.is_none() && self.loan.is_none() {
            mem::forget(self);
        }
    }

    pub(crate) fn none() -> Self {
        Self::new(NonNull::dangling(), 0, 0, None)
    }

    pub(super) fn scattered(iov: &[iovec], pool: &mut Pool) -> Result<Self> {
        debug_assert!(iov.len() <= 2 * MAX_IOV);
        weft_limits::memory::ensure()?;
        let (mut extra, mut total) = (pool.take(), 0usize);
        for &iovec { iov_base, iov_len: len } in iov.iter().filter(|it| it.iov_len > 0) {
            ensure!(!iov_base.is_null(), INVAL, "a buffer of {len} bytes is null");
            let sum = total.checked_add(len);
            total = sum.ok_or_else(|| error!(MSGSIZE, "the lengths of the buffers overflow"))?;
            extra
                .segments
                .extend(NonNull::new(ptr::slice_from_raw_parts_mut(iov_base.cast(), len)));
        }
        let base = extra.segments.first().map_or(NonNull::dangling(), |first| first.cast());
        if extra.segments.len() <= 1 {
            pool.put(extra);
            return Ok(Self::new(base, total, 0, None));
        }
        Ok(Self::new(base, total, 0, Some(extra)))
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Where the first segment starts.
    #[inline(always)]
    pub(crate) fn address(&self) -> usize {
        self.base.as_ptr().expose_provenance()
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Span {
        (self.base.addr().get(), self.len)
    }

    /// Makes its operation one of `loans`.
    pub(crate) fn lend(&mut self, loans: &mut Loans) {
        self.mark(loans);
        loans.add();
    }

    /// The same, but leaves it to the caller to [count](Loans::add) that.
    #[inline(always)]
    pub(crate) fn mark(&mut self, loans: &Loans) {
        // A span does not tell lists of segments apart, so no earlier drop may pass for this one's.
        if !self.is_contiguous() {
            loans.take_last_dropped();
        }
        self.loan = Some(loans.open());
    }

    /// Ends its loan. Returns false, and changes nothing, if that is not one of `loans`.
    #[inline(always)]
    pub(crate) fn take_back(&mut self, loans: &mut Loans) -> bool {
        loans.end(&mut self.loan)
    }

    #[inline(always)]
    pub(super) fn registration(&self) -> Option<Registration> {
        NonZeroU64::new(self.desc as u64).map(Registration)
    }

    /// Whether it is one segment, and no copy, multi-receive buffer or deferred work.
    #[inline(always)]
    pub(crate) fn has_no_extra(&self) -> bool {
        self.extra.is_none()
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.extra.as_ref().is_none_or(|extra| extra.segments.is_empty())
    }

    /// The addresses of its segments.
    pub(crate) fn segments(&self) -> Vec<Range<usize>> {
        let span = |it: &NonNull<[u8]>| {
            let start = it.as_ptr().expose_provenance();
            start..start.saturating_add(it.len())
        };
        match &*self.extra {
            Some(extra) if !extra.segments.is_empty() => extra.segments.iter().map(span).collect(),
            _ => vec![span(&self.locate(0))],
        }
    }

    /// Has its bytes pass through `staging`, which is that of its [segments](Self::segments).
    pub(super) fn set_staging(&mut self, staging: Box<Staging>, pool: &mut Pool) {
        self.desc = 0;
        self.extra.get_or_insert_with(|| pool.take()).staging = Some(staging);
    }

    #[inline(always)]
    pub(crate) fn staging(&self) -> Option<&Staging> {
        self.extra.as_ref()?.staging.as_deref()
    }

    #[inline(always)]
    pub(crate) fn staging_mut(&mut self) -> Option<&mut Staging> {
        self.extra.as_mut()?.staging.as_deref_mut()
    }

    /// Has [`chunk`](Self::chunk) give the bytes at `offset`, wherever they are.
    #[inline(always)]
    pub(crate) fn stage(&mut self, offset: usize) -> Result<()> {
        self.staging_mut().map_or(Ok(()), |staging| staging.stage(offset))
    }

    /// Sees that a device has the first `len` bytes that were [written](Self::chunk_mut).
    #[inline(always)]
    pub(crate) fn finish(&mut self, len: usize) -> Result<()> {
        self.staging_mut().map_or(Ok(()), |staging| staging.finish(len))
    }

    /// Names the completion counter of deferred work.
    pub(crate) fn set_counter(&mut self, counter: Option<Arc<Counter>>, pool: &mut Pool) {
        self.extra.get_or_insert_with(|| pool.take()).counter = counter;
    }

    pub(crate) fn counter(&self) -> Option<&Arc<Counter>> {
        self.extra.as_ref()?.counter.as_ref()
    }

    /// The same bytes in memory of our own, so that the program can reuse its buffers at once. Those of
    /// a device must all be [staged](Self::stage).
    #[inline(never)]
    pub(crate) fn copied(self, pool: &mut Pool) -> Self {
        let mut extra = pool.take();
        extra.copy.clear();
        while extra.copy.len() < self.len {
            extra.copy.extend_from_slice(self.chunk(extra.copy.len()));
        }
        let (base, len) = (NonNull::from(extra.copy.as_slice()).cast(), self.len);
        pool.recycle(self);
        Self::new(base, len, 0, Some(extra))
    }

    /// Its bytes in `ranges`, for an operation that takes them over: `self` is no longer to be read
    /// or written, and no two parts may overlap.
    pub(crate) fn part(&self, ranges: impl Iterator<Item = Range<usize>>, pool: &mut Pool) -> Self {
        let (mut extra, mut len) = (pool.take(), 0);
        for mut range in ranges {
            assert!(range.end <= self.len);
            len += range.len();
            while !range.is_empty() {
                let run = self.locate(range.start);
                let taken = run.len().min(range.len());
                extra.segments.push(NonNull::slice_from_raw_parts(run.cast(), taken));
                range.start += taken;
            }
        }
        let base = extra.segments.first().map_or(NonNull::dangling(), |first| first.cast());
        let mut part = Self::new(base, len, 0, Some(extra));
        if let Some(whole) = self.staging() {
            // SAFETY: the part takes those bytes over.
            part.set_staging(unsafe { whole.part(part.segments()) }, pool);
        }
        // The part may outlive a copy that `self` owns.
        let owned = self.extra.as_ref().is_some_and(|it| it.copy.as_ptr() == self.base.as_ptr());
        if owned { part.copied(pool) } else { part }
    }

    /// The contiguous bytes that start at `offset`, which are none from the end on.
    #[inline(always)]
    pub(super) fn chunk(&self, offset: usize) -> &[u8] {
        if let Some(staging) = self.staging() {
            return staging.bytes(offset);
        }
        // SAFETY: the bytes are our own copy, or the program is not told that it has them back
        // while their loan lasts.
        unsafe { self.locate(offset).as_ref() }
    }

    /// The same, to be written. Only a receive's buffers may be.
    #[inline(always)]
    pub(super) fn chunk_mut(&mut self, offset: usize) -> &mut [u8] {
        let mut run = self.locate(offset);
        match self.staging_mut() {
            Some(staging) => staging.room(offset),
            // SAFETY: a receive has its memory to itself while it lives, and carved pieces do not overlap.
            None => unsafe { run.as_mut() },
        }
    }

    #[inline(always)]
    fn locate(&self, offset: usize) -> NonNull<[u8]> {
        match &*self.extra {
            Some(extra) if !extra.segments.is_empty() => extra.locate(offset),
            _ => skip(NonNull::slice_from_raw_parts(self.base, self.len), offset),
        }
    }

    /// Makes it a multi-receive buffer, which can be carved while `min_room` bytes would be left.
    pub(super) fn make_carvable(&mut self, min_room: usize, pool: &mut Pool) {
        assert!(self.is_contiguous());
        let extra = self.extra.get_or_insert_with(|| pool.take());
        (extra.min_room, extra.carved) = (min_room.max(1), 0);
    }

    /// Splits the first `len` bytes off a multi-receive buffer.
    #[inline(always)]
    pub(super) fn carve(&mut self, len: usize) -> Option<Self> {
        let extra = self.extra.as_mut().filter(|extra| extra.min_room > 0)?;
        self.len = self.len.checked_sub(len).filter(|&left| left >= extra.min_room)?;
        extra.carved += 1;
        let staged = extra.staging.as_mut().map(|whole| Extra::carved_from(whole, len));
        let mut piece = Self::new(self.base, len, self.desc, staged);
        piece.loan = self.loan.as_ref().map(Loan::split);
        self.base = self.base.map_addr(|base| base.saturating_add(len));
        Some(piece)
    }

    /// How many pieces were carved from a multi-receive buffer, or `None` for such a piece.
    pub(crate) fn carved(&self) -> Option<u64> {
        self.extra.as_ref().filter(|extra| extra.min_room > 0).map(|extra| extra.carved)
    }
}

impl Extra {
    #[cold]
    fn carved_from(whole: &mut Staging, len: usize) -> Box<Self> {
        Box::new(Self { staging: Some(whole.carve(len)), ..Self::default() })
    }

    #[inline(never)]
    fn locate(&self, mut offset: usize) -> NonNull<[u8]> {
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
