//! Shared memory: one sealed, nameless file for each channel, mapped into a common reservation so
//! that close frees many with one `munmap`.
//!
//! The peer can write any byte at any time. So no reference to plain bytes is ever made: words are
//! atomic, and the rest is only copied in or out, within bounds that the peer has no say in.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{self, Errno};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::copy;

/// The bytes of each direction. Two are a whole number of pages, of any size up to 64 KiB.
pub(super) const LANE: usize = 544 << 10;
const SEGMENT: usize = 2 * LANE;

/// The segments in one reservation.
const PLACES: usize = 64;

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

const UNUSED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Makes the file of a segment. Its pages cost nothing until they are touched.
pub(super) fn create() -> io::Result<OwnedFd> {
    let file = fs::memfd_create(c"weft", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, SEGMENT as u64)?;
    fs::fcntl_add_seals(&file, SEALS)?;
    Ok(file)
}

/// A range of addresses that nothing else is mapped into.
struct Reservation(NonNull<u8>);

// SAFETY: it is only an address range, which belongs to no thread.
unsafe impl Send for Reservation {}
// SAFETY: a shared reference gives nothing but the address.
unsafe impl Sync for Reservation {}

impl Reservation {
    fn new() -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), PLACES * SEGMENT, ProtFlags::empty(), UNUSED)?
        };
        NonNull::new(base.cast()).map(Self).ok_or(Errno::NOMEM)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and each segment in it kept this alive until it was dropped.
        _ = unsafe { mm::munmap(self.0.as_ptr().cast(), PLACES * SEGMENT) };
    }
}

/// The sole right to `SEGMENT` bytes of a reservation.
struct Place {
    base: NonNull<u8>,
    _reservation: Arc<Reservation>,
}

// SAFETY: the memory belongs to no thread, and stays for as long as the reservation.
unsafe impl Send for Place {}

impl Place {
    /// A mapping that fails may leave a hole, which others then fill. Its reservation must stay.
    fn abandon(self) {
        std::mem::forget(self);
    }
}

/// A mapped segment. If it is dropped, the mapping goes with its reservation.
pub(super) struct Segment {
    /// Where the lane that this side writes starts, and the one that it reads.
    lanes: [NonNull<u8>; 2],
    place: Place,
}

// SAFETY: the lanes are within the place.
unsafe impl Send for Segment {}

#[derive(Default)]
pub(super) struct Arena {
    free: Vec<Place>,
}

impl Arena {
    /// Maps a file that [`create`] made, here or in a peer.
    pub(super) fn map(&mut self, file: impl AsFd) -> io::Result<Segment> {
        // A file that could shrink would let the peer raise SIGBUS here.
        let sealed = fs::fcntl_get_seals(&file)?.difference(SealFlags::EXEC) == SEALS;
        if !sealed || fs::fstat(&file)?.st_size != SEGMENT as i64 {
            return Err(Errno::INVAL);
        }
        let place = self.place()?;
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the place is ours alone, and nothing refers into it.
        match unsafe { mm::mmap(place.base.as_ptr().cast(), SEGMENT, access, flags, file, 0) } {
            Ok(_) => {
                // SAFETY: a segment has two lanes.
                let second = unsafe { place.base.add(LANE) };
                Ok(Segment { lanes: [place.base, second], place })
            }
            Err(errno) => {
                place.abandon();
                Err(errno)
            }
        }
    }

    /// Frees one segment's memory, and keeps its place for another.
    pub(super) fn unmap(&mut self, Segment { place, .. }: Segment) {
        let (base, flags) = (place.base.as_ptr().cast(), UNUSED | MapFlags::FIXED);
        // SAFETY: the place is ours alone, and no lane outlives the segment that was given up.
        if unsafe { mm::mmap_anonymous(base, SEGMENT, ProtFlags::empty(), flags) }.is_ok() {
            self.free.push(place);
        } else {
            place.abandon();
        }
    }

    fn place(&mut self) -> io::Result<Place> {
        if self.free.is_empty() {
            let reservation = Arc::new(Reservation::new()?);
            self.free.extend((0..PLACES).rev().map(|index| Place {
                // SAFETY: the reservation has `PLACES` segments.
                base: unsafe { reservation.0.add(index * SEGMENT) },
                _reservation: Arc::clone(&reservation),
            }));
        }
        self.free.pop().ok_or(Errno::NOMEM)
    }
}

impl Segment {
    /// The same for the side that accepted it, which writes the second lane.
    pub(super) fn turned(mut self) -> Self {
        self.lanes.reverse();
        self
    }

    #[inline(always)]
    pub(super) fn outbound(&self) -> Lane<'_> {
        Lane { base: self.lanes[0], segment: PhantomData }
    }

    #[inline(always)]
    pub(super) fn inbound(&self) -> Lane<'_> {
        Lane { base: self.lanes[1], segment: PhantomData }
    }
}

/// `LANE` bytes that a peer has mapped too.
#[derive(Clone, Copy)]
pub(super) struct Lane<'a> {
    base: NonNull<u8>,
    segment: PhantomData<&'a Segment>,
}

impl<'a> Lane<'a> {
    #[inline(always)]
    fn span(self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= LANE && offset <= LANE - len);
        // SAFETY: the offset is within the lane.
        unsafe { self.base.as_ptr().add(offset) }
    }

    #[inline(always)]
    pub(super) fn word(self, offset: usize) -> &'a AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: it is aligned, and mapped for `'a`. The layout keeps words apart from the bytes
        // that are copied.
        unsafe { AtomicU64::from_ptr(self.span(offset, 8).cast()) }
    }

    #[inline(always)]
    pub(super) fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: the span is mapped, and no slice refers to shared memory.
        unsafe { copy::plain::<false>(bytes.as_ptr(), self.span(offset, bytes.len()), bytes.len()) }
    }

    /// Writes straight to memory, past the caches, where the processor can. If there is more than
    /// `part`, then once that much is on its way, `value` may be stored in an earlier `word`.
    pub(super) fn write_around(
        self,
        offset: usize,
        bytes: &[u8],
        part: usize,
        (word, value): (usize, u64),
    ) {
        assert!(word + 8 <= offset);
        let midway = || self.word(word).store(value, Relaxed);
        let (head, rest) = bytes.split_at(bytes.len().min(offset.wrapping_neg() % 64));
        let (lines, tail) = rest.as_chunks::<64>();
        self.write(offset, head);
        let to = self.span(offset + head.len(), lines.as_flattened().len());
        // SAFETY: as for `write`. A lane starts on a line, and the word is before the span.
        unsafe { copy::to_memory(lines, to, part / 64, midway) };
        self.write(offset + bytes.len() - tail.len(), tail);
    }

    /// Loads the line at `offset`.
    #[inline(always)]
    pub(super) fn touch(self, offset: usize) {
        // SAFETY: as for `read`. The peer may well be writing it, and the value is not used.
        unsafe { self.span(offset, 1).read_volatile() };
    }

    /// Hints that the line at `offset` will soon be read.
    #[inline(always)]
    pub(super) fn prefetch(self, offset: usize) {
        let _line = self.span(offset, 1);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no effect on memory.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
        }
    }

    /// Hints that the line at `offset` will soon be written.
    #[inline(always)]
    pub(super) fn claim(self, offset: usize) {
        let _line = self.span(offset, 1);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no effect on memory, and older processors take this for a no-op.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    pub(super) fn read(self, offset: usize, into: &mut [u8]) {
        // SAFETY: as for `write`. Whatever the peer writes meanwhile, any bytes are valid bytes.
        unsafe { copy::plain::<true>(self.span(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_around_the_cache_lands_exactly() {
        let segment = Arena::default().map(create().unwrap()).unwrap();
        let (lane, bytes) = (segment.outbound(), Vec::from_iter(1..=255));
        for (start, len) in (64..128).flat_map(|start| (0..256).map(move |len| (start, len))) {
            let mut seen = [0; 448];
            lane.write(0, &seen);
            lane.write_around(start, &bytes[..len], 64, (0, 0));
            lane.read(0, &mut seen);
            assert_eq!(
                seen[..],
                [&[0; 128][..start], &bytes[..len], &[0; 448][start + len..]].concat()
            );
        }
    }
}
