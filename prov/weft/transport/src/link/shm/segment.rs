//! The shared memory of a channel: one sealed memfd that holds two rings. Segments are mapped into
//! large reservations, so that close frees many with one `munmap`.
//!
//! The peer can write any byte at any time. So no reference to plain shared bytes is ever made:
//! control words are atomics, and the rest is only copied in or out, within bounds checked here.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{self, Errno};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use weft_limits::descriptors::above_stdio;

use super::copy;

/// The size of one ring. Two are a whole number of pages, for any page size up to 64 KiB.
pub(super) const RING_SIZE: usize = 544 << 10;
const SEGMENT_SIZE: usize = 2 * RING_SIZE;

/// The most segments in one reservation. The first has one, and each has four times the last's, so
/// that address space follows the number of peers.
const MAX_WINDOWS: usize = 64;

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

const RESERVED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Creates a segment's memfd. Its pages cost nothing until they are touched.
pub(super) fn create() -> io::Result<OwnedFd> {
    weft_limits::ensure_file_size(SEGMENT_SIZE)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = above_stdio(fs::memfd_create(c"weft", flags)?);
    fs::ftruncate(&file, SEGMENT_SIZE as u64)?;
    fs::fcntl_add_seals(&file, SEALS)?;
    Ok(file)
}

/// Checks that [`create`] made `file`. If the peer could shrink it, it could raise SIGBUS in this process.
fn check(file: impl AsFd) -> io::Result<()> {
    let sealed = fs::fcntl_get_seals(&file)?.difference(SealFlags::EXEC) == SEALS;
    if !sealed || fs::fstat(&file)?.st_size != SEGMENT_SIZE as i64 {
        return Err(Errno::INVAL);
    }
    Ok(())
}

/// Writes a word of the creator's outbound ring, with no mapping.
pub(super) fn write_unmapped(file: impl AsFd, offset: usize, word: u64) -> io::Result<()> {
    check(&file)?;
    weft_limits::ensure_file_size(offset + size_of_val(&word))?;
    io::pwrite(file, &word.to_ne_bytes(), offset as u64).map(drop)
}

/// Inaccessible address space, held so that segments can be mapped into it with `MAP_FIXED`.
struct Reservation {
    base: NonNull<u8>,
    windows: usize,
}

// SAFETY: a mapping belongs to the process, so any thread may unmap it.
unsafe impl Send for Reservation {}
// SAFETY: a shared reference gives only the address, which never changes.
unsafe impl Sync for Reservation {}

impl Reservation {
    fn new(windows: usize) -> io::Result<Self> {
        // SAFETY: without `MAP_FIXED` the kernel picks a free range, so no mapping is replaced.
        let base = unsafe {
            mm::mmap_anonymous(
                ptr::null_mut(),
                windows * SEGMENT_SIZE,
                ProtFlags::empty(),
                RESERVED,
            )?
        };
        NonNull::new(base.cast()).map(|base| Self { base, windows }).ok_or(Errno::NOMEM)
    }

    /// One window, with `file` in it already.
    fn of(file: impl AsFd) -> io::Result<Self> {
        // SAFETY: without `MAP_FIXED` the kernel picks a free range, so no mapping is replaced.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), SEGMENT_SIZE, ACCESS, MapFlags::SHARED, file, 0)? };
        NonNull::new(base.cast()).map(|base| Self { base, windows: 1 }).ok_or(Errno::NOMEM)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: `new` or `of` mapped this range. Every window holds the reservation and every `Ring`
        // borrows a window, so nothing points into it any more.
        _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.windows * SEGMENT_SIZE) };
    }
}

/// Exclusive ownership of `SEGMENT_SIZE` bytes of a reservation.
struct Window {
    base: NonNull<u8>,
    _reservation: Arc<Reservation>,
}

// SAFETY: no other window covers these bytes, and the `Arc` keeps them mapped on any thread.
unsafe impl Send for Window {}

impl Window {
    /// A failed `MAP_FIXED` may leave a hole, which any other `mmap` may then fill. Unmapping the
    /// reservation would destroy that mapping, so it is leaked.
    fn leak(self) {
        std::mem::forget(self);
    }
}

/// A mapped segment. Dropping it leaves the mapping until its reservation is unmapped.
pub(super) struct Segment {
    /// The start of the ring that this side writes, and of the one that it reads.
    rings: [NonNull<u8>; 2],
    window: Window,
}

// SAFETY: both pointers are into `window`, which is `Send` and moves with them.
unsafe impl Send for Segment {}

/// Hands out the windows of reservations.
#[derive(Default)]
pub(super) struct Arena {
    free: Vec<Window>,
    /// The windows of the latest reservation.
    latest: usize,
}

impl Arena {
    /// Maps a file that [`create`] made, here or in a peer.
    pub(super) fn map(&mut self, file: impl AsFd) -> io::Result<Segment> {
        check(&file)?;
        // Many contexts have one peer, and a reservation for that would only cost a second call.
        if self.latest == 0 {
            let reservation = Arc::new(Reservation::of(file)?);
            self.latest = reservation.windows;
            return Ok(Segment::new(Window { base: reservation.base, _reservation: reservation }));
        }
        let window = self.window()?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: `MAP_FIXED` replaces only this window, which was free, so nothing points into it.
        match unsafe { mm::mmap(window.base.as_ptr().cast(), SEGMENT_SIZE, ACCESS, flags, file, 0) }
        {
            Ok(_) => Ok(Segment::new(window)),
            // The limit of locked memory is checked before anything is unmapped.
            Err(Errno::AGAIN) => {
                self.free.push(window);
                Err(Errno::AGAIN)
            }
            Err(errno) => {
                window.leak();
                Err(errno)
            }
        }
    }

    /// Unmaps one segment, and keeps its window for reuse.
    pub(super) fn unmap(&mut self, Segment { window, .. }: Segment) {
        let (base, flags) = (window.base.as_ptr().cast(), RESERVED | MapFlags::FIXED);
        // SAFETY: `MAP_FIXED` replaces only this window. Its segment is taken by value, so no
        // `Ring` borrows it.
        if unsafe { mm::mmap_anonymous(base, SEGMENT_SIZE, ProtFlags::empty(), flags) }.is_ok() {
            self.free.push(window);
        } else {
            window.leak();
        }
    }

    fn window(&mut self) -> io::Result<Window> {
        if self.free.is_empty() {
            let wanted = (4 * self.latest).min(MAX_WINDOWS);
            let reservation = Arc::new(Reservation::new(wanted).or_else(|_| Reservation::new(1))?);
            self.latest = reservation.windows;
            self.free.extend((0..reservation.windows).rev().map(|index| Window {
                // SAFETY: `index < windows`, so the offset is within the reservation.
                base: unsafe { reservation.base.add(index * SEGMENT_SIZE) },
                _reservation: Arc::clone(&reservation),
            }));
        }
        self.free.pop().ok_or(Errno::NOMEM)
    }
}

impl Segment {
    /// `window` has a segment's file mapped.
    fn new(window: Window) -> Self {
        // SAFETY: a window is `2 * RING_SIZE` bytes long, so the offset is within it.
        let second = unsafe { window.base.add(RING_SIZE) };
        Self { rings: [window.base, second], window }
    }

    /// The view of the accepting side, which writes the second ring.
    pub(super) fn reversed(mut self) -> Self {
        self.rings.reverse();
        self
    }

    #[inline(always)]
    pub(super) fn outbound(&self) -> Ring<'_> {
        Ring { base: self.rings[0], segment: PhantomData }
    }

    #[inline(always)]
    pub(super) fn inbound(&self) -> Ring<'_> {
        Ring { base: self.rings[1], segment: PhantomData }
    }
}

/// The `RING_SIZE` bytes of one direction, which the peer has mapped too.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    base: NonNull<u8>,
    segment: PhantomData<&'a Segment>,
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub(super) fn span(self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= RING_SIZE && offset <= RING_SIZE - len);
        // SAFETY: the assertion keeps the offset within the ring, which is mapped for `'a`.
        unsafe { self.base.as_ptr().add(offset) }
    }

    #[inline(always)]
    pub(super) fn word(self, offset: usize) -> &'a AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is in bounds, mapped for `'a`, and aligned, since a ring starts on a
        // page. This process accesses a segment from one thread at a time, so none of its plain
        // copies races with the atomic.
        unsafe { AtomicU64::from_ptr(self.span(offset, 8).cast()) }
    }

    /// Frees the whole pages of a range, in both processes. They then read as zeros.
    pub(super) fn discard(self, offset: usize, len: usize) {
        let (start, page) = (self.span(offset, len), rustix::param::page_size());
        let skipped = start.align_offset(page);
        let len = len.saturating_sub(skipped) / page * page;
        // SAFETY: `span` checks the bounds, and the pages lie within them. They stay mapped, and
        // their bytes may change at any time in any case.
        _ = unsafe { mm::madvise(start.wrapping_add(skipped).cast(), len, Advice::LinuxRemove) };
    }

    #[inline(always)]
    pub(super) fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: `span` checks the bounds of the destination. No slice ever points into shared
        // memory, so `bytes` cannot overlap it.
        unsafe { copy::plain::<false>(bytes.as_ptr(), self.span(offset, bytes.len()), bytes.len()) }
    }

    /// The same for bytes that fit in a slot. It makes no call, so its caller spills no registers.
    #[inline(always)]
    pub(super) fn write_short(self, offset: usize, bytes: &[u8]) {
        // SAFETY: `span` checks the bounds of the destination, and no slice overlaps shared memory.
        unsafe { copy::short(bytes.as_ptr(), self.span(offset, bytes.len()), bytes.len()) }
    }

    /// Writes with non-temporal stores, where the processor has them.
    pub(super) fn write_non_temporal(self, offset: usize, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(offset.wrapping_neg() % 64));
        let (lines, tail) = rest.as_chunks::<64>();
        self.write(offset, head);
        let to = self.span(offset + head.len(), lines.as_flattened().len());
        // SAFETY: `span` checks the bounds, and no slice overlaps shared memory. A ring starts on a
        // cache line, so `to` is aligned if any whole line follows `head`.
        unsafe { copy::non_temporal(lines, to) };
        self.write(offset + bytes.len() - tail.len(), tail);
    }

    /// Hints that the line at `offset` will soon be read.
    #[inline(always)]
    pub(super) fn prefetch(self, offset: usize) {
        let _line = self.span(offset, 1);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes no memory and cannot fault, and SSE is part of x86-64.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
        }
    }

    /// Hints that the line at `offset` will soon be written.
    #[inline(always)]
    pub(super) fn prefetch_write(self, offset: usize) {
        let _line = self.span(offset, 1);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes no memory and cannot fault. Processors that lack this one run
        // it as a no-op.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    pub(super) fn read(self, offset: usize, into: &mut [u8]) {
        // SAFETY: `span` checks the bounds of the source, and no slice overlaps shared memory. A
        // peer that breaks the protocol can change the bytes during the copy, but any bytes are
        // valid, and only the private copy is interpreted.
        unsafe { copy::plain::<true>(self.span(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }

    /// The same for bytes that fit in a slot.
    #[inline(always)]
    pub(super) fn read_short(self, offset: usize, into: &mut [u8]) {
        // SAFETY: `span` checks the bounds of the source, and no slice overlaps shared memory. Any
        // bytes that the peer writes meanwhile are valid bytes.
        unsafe { copy::short(self.span(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_non_temporal_write_lands_exactly() {
        let segment = Arena::default().map(create().unwrap()).unwrap();
        let (ring, bytes) = (segment.outbound(), Vec::from_iter(1..=255));
        for (start, len) in (64..128).flat_map(|start| (0..256).map(move |len| (start, len))) {
            let mut seen = [0; 448];
            ring.write(0, &seen);
            ring.write_non_temporal(start, &bytes[..len]);
            ring.read(0, &mut seen);
            assert_eq!(
                seen[..],
                [&[0; 128][..start], &bytes[..len], &[0; 448][start + len..]].concat()
            );
        }
    }
}
