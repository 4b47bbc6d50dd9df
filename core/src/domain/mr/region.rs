//! The memory of one region. Every remote access passes through here.

#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use weft_sys::*;

use crate::atomic::MAX_ELEMENT;
use crate::counter::Counter;
use crate::error::{Result, error};
use crate::hmem::bounce::Bounce;
use crate::hmem::piece::OpenDevice;
use crate::sync::lock;

/// All that a peer may be allowed to do.
pub(crate) const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

/// Among the rights of a region, says that the processor can reach it. Atomic operations ask for that.
pub(crate) const IN_HOST: u64 = FI_ATOMIC;

#[derive(Debug)]
pub(crate) struct Region {
    /// The address and the length of each part.
    segments: Vec<(usize, usize)>,
    /// The offset by which peers name its first byte.
    pub(crate) origin: u64,
    len: u64,
    pub(crate) access: u64,
    /// The number that it is leased by.
    pub(crate) id: Option<NonZeroU64>,
    device: Option<Arc<OpenDevice>>,
    /// With one, only endpoints that have the same authorization key serve it.
    pub(crate) auth_key: Option<Vec<u8>>,
    /// The counter of remote writes.
    pub(crate) counter: OnceLock<Arc<Counter>>,
}

impl Region {
    /// With `by_address`, peers name its bytes by virtual address, and otherwise from 0.
    ///
    /// # Safety
    ///
    /// Whichever of its bytes peers ask for, within `access`, are valid until it is dropped.
    pub(crate) unsafe fn new(iov: &[iovec], access: u64, by_address: bool) -> Result<Self> {
        let segment = |iov: &iovec| (iov.iov_base.expose_provenance(), iov.iov_len);
        let segments: Vec<_> = iov.iter().map(segment).collect();
        let len = segments.iter().try_fold(0u64, |sum, &(start, len)| {
            start.checked_add(len).and(sum.checked_add(len as u64))
        });
        let len = len.ok_or_else(|| error!(INVAL, "the region runs past the address space"))?;
        let origin = segments.first().filter(|_| by_address).map_or(0, |first| first.0 as u64);
        let (access, (id, device, auth_key, counter)) = (access | IN_HOST, Default::default());
        Ok(Self { segments, origin, len, access, id, device, auth_key, counter })
    }

    /// Says that only `device` can reach its memory.
    pub(crate) fn set_device(&mut self, device: Arc<OpenDevice>) {
        (self.access, self.device) = (self.access & !IN_HOST, Some(device));
    }

    /// Whether it has that right, and the processor can reach it.
    fn allows(&self, right: u64) -> bool {
        self.access & (right | IN_HOST) == right | IN_HOST
    }

    /// Checks an access of `len` bytes at `offset`, and gives the reason if it is denied.
    pub(super) fn check(&self, offset: u64, len: usize, rights: u64) -> Result<(), &'static str> {
        if rights & !self.access != 0 {
            return Err(match rights & !self.access {
                IN_HOST => "the region is in device memory, which takes no atomic operations",
                _ => "the region was not registered for that access",
            });
        }
        let end = offset.checked_sub(self.origin).and_then(|it| it.checked_add(len as u64));
        end.filter(|&end| end <= self.len).map(drop).ok_or("the range is outside the region")
    }

    /// Up to `len` contiguous bytes at `offset`.
    fn run(&self, offset: u64, len: usize) -> Option<NonNull<[u8]>> {
        let mut skip = usize::try_from(offset.checked_sub(self.origin)?).ok()?;
        for &(start, size) in &self.segments {
            if skip < size {
                let first = NonNull::new(ptr::with_exposed_provenance_mut(start + skip))?;
                return Some(NonNull::slice_from_raw_parts(first, len.min(size - skip)));
            }
            skip -= size;
        }
        None
    }

    pub(crate) fn readable(&self, offset: u64, len: usize) -> Option<&[u8]> {
        let run = self.run(offset, len).filter(|_| self.allows(FI_REMOTE_READ))?;
        // SAFETY: the bytes lie in a segment, and are registered for reading.
        Some(unsafe { run.as_ref() })
    }

    pub(crate) fn room(&self, offset: u64, len: usize) -> Option<&[AtomicU8]> {
        let run = self.run(offset, len).filter(|_| self.allows(FI_REMOTE_WRITE))?;
        // SAFETY: the bytes lie in a segment, and are registered for writing. An `AtomicU8` has the
        // layout of a byte, and lets others read and write it meanwhile.
        Some(unsafe { std::slice::from_raw_parts(run.as_ptr().cast(), run.len()) })
    }

    /// Its device, and the addresses of up to `len` contiguous bytes at `offset`, if it has that right.
    fn on_device(
        &self,
        offset: u64,
        len: usize,
        right: u64,
    ) -> Option<(&Arc<OpenDevice>, Range<usize>)> {
        let device = self.device.as_ref().filter(|_| self.access & right != 0)?;
        self.run(offset, len).map(|run| (device, run.addr().get()..run.addr().get() + run.len()))
    }

    #[cold]
    pub(crate) fn read_device<'a>(
        &self,
        offset: u64,
        len: usize,
        by: &'a mut Bounce,
    ) -> Option<&'a [u8]> {
        let (device, run) = self.on_device(offset, len, FI_REMOTE_READ)?;
        // SAFETY: the bytes lie in a segment, and are registered for reading.
        unsafe { by.read(device, run) }
    }

    /// Room for the bytes that [`write_device`](Self::write_device) is to take.
    #[cold]
    pub(crate) fn stage_write<'a>(
        &self,
        offset: u64,
        len: usize,
        by: &'a mut Bounce,
    ) -> Option<&'a mut [u8]> {
        let (device, run) = self.on_device(offset, len, FI_REMOTE_WRITE)?;
        by.room(device, run.len())
    }

    pub(crate) fn write_device(&self, offset: u64, len: usize, by: &mut Bounce) -> Option<()> {
        let (device, run) = self.on_device(offset, len, FI_REMOTE_WRITE)?;
        // SAFETY: the bytes lie in a segment, and are registered for writing.
        unsafe { by.write(device, run) }
    }

    /// It takes the endpoint's own reference, so that an endpoint has one such slice at a time.
    pub(crate) fn writable(this: &mut Arc<Self>, offset: u64, len: usize) -> Option<&mut [u8]> {
        let mut run = this.run(offset, len).filter(|_| this.allows(FI_REMOTE_WRITE))?;
        // SAFETY: the bytes lie in a segment, and are registered for writing. As with any RDMA, it
        // is for the program to keep other accesses to them apart.
        Some(unsafe { run.as_mut() })
    }

    /// Has `change` work on the element at `offset`, and leaves its earlier value in `old`. The access
    /// must have been [checked](Self::check).
    ///
    /// An aligned word is changed by the processor's own atomics, and so is safe from other domains
    /// and from the program's threads too. Any other is changed under `serial`.
    pub(super) fn update(
        &self,
        offset: u64,
        old: &mut [u8],
        serial: &Mutex<()>,
        change: impl Fn(&mut [u8]),
    ) -> Option<()> {
        let size = old.len();
        let first = self.run(offset, size)?;
        // What is unchanged is not written, so memory that may only be read can be fetched.
        macro_rules! word {
            ($atomic:ty, $int:ty) => {{
                // SAFETY: the word is aligned, and lies in one segment of registered memory.
                let word = unsafe { <$atomic>::from_ptr(first.as_ptr().cast()) };
                let (Ok(before) | Err(before)) = word.fetch_update(SeqCst, SeqCst, |before| {
                    let mut bytes = before.to_ne_bytes();
                    change(&mut bytes);
                    Some(<$int>::from_ne_bytes(bytes)).filter(|&after| after != before)
                });
                old.copy_from_slice(&before.to_ne_bytes());
            }};
        }
        let is_word = first.len() == size && first.addr().get() & (size - 1) == 0;
        match size {
            1 => word!(AtomicU8, u8),
            2 if is_word => word!(AtomicU16, u16),
            4 if is_word => word!(AtomicU32, u32),
            8 if is_word => word!(AtomicU64, u64),
            _ => {
                let _serial = lock(serial);
                self.update_bytes(offset, old, &change)?;
            }
        }
        Some(())
    }

    fn update_bytes(&self, at: u64, old: &mut [u8], change: &dyn Fn(&mut [u8])) -> Option<()> {
        let mut places = [NonNull::<u8>::dangling(); MAX_ELEMENT];
        for (n, byte) in old.iter_mut().enumerate() {
            places[n] = self.run(at.checked_add(n as u64)?, 1)?.cast();
            // SAFETY: the byte lies in a segment of registered memory.
            *byte = unsafe { places[n].read() };
        }
        let new = &mut [0; MAX_ELEMENT][..old.len()];
        new.copy_from_slice(old);
        change(new);
        if new != old {
            // SAFETY: the same bytes, and an operation that changes them was checked for writing.
            places.iter().zip(new).for_each(|(place, byte)| unsafe { place.write(*byte) });
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn over(parts: &[(*mut u8, usize)], access: u64) -> Region {
        let iov = |&(base, iov_len): &(*mut u8, _)| iovec { iov_base: base.cast(), iov_len };
        // SAFETY: each test touches only its own live array.
        unsafe { Region::new(&parts.iter().map(iov).collect::<Vec<_>>(), access, false) }.unwrap()
    }

    #[test]
    fn no_range_wraps_around_the_whole_address_space() {
        let everything = over(&[(ptr::null_mut(), usize::MAX)], FI_REMOTE_READ);
        let allows = |offset, rights| everything.check(offset, 8, rights).is_ok();
        assert!(allows(u64::MAX - 8, FI_REMOTE_READ));
        assert!(!allows(u64::MAX - 7, FI_REMOTE_READ) && !allows(4096, REMOTE));
    }

    #[test]
    fn an_element_may_span_segments() {
        let (mut memory, mut old) = ([1, 2, 3, 4, 5, 6], [0; 4]);
        let base = memory.as_mut_ptr();
        let region = over(&[(base.wrapping_add(4), 2), (base, 3)], REMOTE);
        region.update(1, &mut old, &Mutex::new(()), <[u8]>::reverse).unwrap();
        assert_eq!((old, memory), ([6, 1, 2, 3], [2, 1, 6, 4, 5, 3]));
    }
}
