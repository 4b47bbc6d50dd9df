//! The memory regions that peers may reach. Every remote access passes through here.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use hashbrown::HashMap;
use slab::Slab;
use weft_sys::*;

use crate::atomic::MAX_ELEMENT;
use crate::completions::UNBOUND;
use crate::error::{ensure, error};
use crate::{Result, Target};

/// All that a peer may be allowed to do.
pub(crate) const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

#[derive(Debug)]
pub(crate) struct Region {
    /// The address and the length of each part.
    segments: Vec<(usize, usize)>,
    /// The offset by which peers name its first byte.
    origin: u64,
    len: u64,
    access: u64,
    /// Tells it from the regions that had its slot before.
    generation: u32,
    /// The counter of remote writes.
    pub(crate) counter: usize,
}

impl Region {
    /// With `by_address`, peers name its bytes by virtual address, and otherwise from 0.
    ///
    /// # Safety
    ///
    /// Whichever of its bytes peers ask for, within `access`, are valid until it is removed.
    pub(crate) unsafe fn new(iov: &[iovec], access: u64, by_address: bool) -> Result<Self> {
        let segment = |iov: &iovec| (iov.iov_base.expose_provenance(), iov.iov_len);
        let segments: Vec<_> = iov.iter().map(segment).collect();
        let len = segments.iter().try_fold(0u64, |sum, &(start, len)| {
            start.checked_add(len).and(sum.checked_add(len as u64))
        });
        let len = len.ok_or_else(|| error!(INVAL, "the region runs past the address space"))?;
        let origin = segments.first().filter(|_| by_address).map_or(0, |first| first.0 as u64);
        Ok(Self { segments, origin, len, access, generation: 0, counter: UNBOUND })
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
        let run = self.run(offset, len).filter(|_| self.access & FI_REMOTE_READ != 0)?;
        // SAFETY: by the contract of `new`.
        Some(unsafe { run.as_ref() })
    }

    pub(crate) fn writable(&mut self, offset: u64, len: usize) -> Option<&mut [u8]> {
        let mut run = self.run(offset, len).filter(|_| self.access & FI_REMOTE_WRITE != 0)?;
        // SAFETY: by the contract of `new`.
        Some(unsafe { run.as_mut() })
    }

    /// Has `change` work on the element at `offset`, and leaves its earlier value in `old`. The access
    /// must have been [permitted](Regions::permit).
    ///
    /// An aligned word is changed by the processor's own atomics, and so is safe from other domains
    /// and from the program's threads too. Any other has only the domain's lock.
    pub(crate) fn update(
        &mut self,
        offset: u64,
        old: &mut [u8],
        change: impl Fn(&mut [u8]),
    ) -> Option<()> {
        let size = old.len();
        let first = self.run(offset, size)?;
        // What is unchanged is not written, so memory that may only be read can be fetched.
        macro_rules! word {
            ($atomic:ty, $int:ty) => {{
                // SAFETY: it is whole and aligned, and valid by the contract of `new`.
                let word = unsafe { <$atomic>::from_ptr(first.as_ptr().cast()) };
                let (Ok(before) | Err(before)) = word.fetch_update(SeqCst, SeqCst, |before| {
                    let mut bytes = before.to_ne_bytes();
                    change(&mut bytes);
                    Some(<$int>::from_ne_bytes(bytes)).filter(|&after| after != before)
                });
                old.copy_from_slice(&before.to_ne_bytes());
            }};
        }
        match size {
            _ if first.len() < size || first.addr().get() & (size - 1) != 0 => {
                self.update_bytes(offset, old, &change)?;
            }
            1 => word!(AtomicU8, u8),
            2 => word!(AtomicU16, u16),
            4 => word!(AtomicU32, u32),
            8 => word!(AtomicU64, u64),
            _ => self.update_bytes(offset, old, &change)?,
        }
        Some(())
    }

    fn update_bytes(&mut self, at: u64, old: &mut [u8], change: &dyn Fn(&mut [u8])) -> Option<()> {
        let mut places = [NonNull::<u8>::dangling(); MAX_ELEMENT];
        for (n, byte) in old.iter_mut().enumerate() {
            places[n] = self.run(at.checked_add(n as u64)?, 1)?.cast();
            // SAFETY: by the contract of `new`.
            *byte = unsafe { places[n].read() };
        }
        let new = &mut [0; MAX_ELEMENT][..old.len()];
        new.copy_from_slice(old);
        change(new);
        if new != old {
            // SAFETY: by the contract of `new`.
            places.iter().zip(new).for_each(|(place, byte)| unsafe { place.write(*byte) });
        }
        Some(())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Regions {
    slots: Slab<Region>,
    keys: HashMap<u64, usize>,
    registered: u64,
}

impl Regions {
    /// Opens `region` under `key`, or under a key that no region has had.
    pub(crate) fn insert(&mut self, region: Region, key: Option<u64>) -> Result<u64> {
        let key = key.unwrap_or(self.registered);
        let free = key != FI_KEY_NOTAVAIL && !self.keys.contains_key(&key);
        ensure!(free, NOKEY, "key {key:#x} is not available");
        self.registered += 1;
        let region = Region { generation: self.registered as u32, ..region };
        self.keys.insert(key, self.slots.insert(region));
        Ok(key)
    }

    pub(crate) fn remove(&mut self, key: u64) {
        if let Some(slot) = self.keys.remove(&key) {
            self.slots.remove(slot);
        }
    }

    pub(crate) fn by_key(&mut self, key: u64) -> Option<&mut Region> {
        self.slots.get_mut(*self.keys.get(&key)?)
    }

    /// A handle of the region that allows this access, or the reason why none does.
    pub(crate) fn permit(&self, at: Target, len: usize, rights: u64) -> Result<u64, &'static str> {
        let &slot = self.keys.get(&at.key).ok_or("no region has that key")?;
        let region = &self.slots[slot];
        if rights & !region.access != 0 {
            return Err("the region was not registered for that access");
        }
        let end = at.offset.checked_sub(region.origin).and_then(|it| it.checked_add(len as u64));
        if end.is_none_or(|end| end > region.len) {
            return Err("the range is outside the region");
        }
        Ok(u64::from(region.generation) << 32 | slot as u64)
    }

    /// The region that `handle` was given for, unless it has been closed.
    pub(crate) fn get(&mut self, handle: u64) -> Option<&mut Region> {
        let region = self.slots.get_mut(handle as u32 as usize)?;
        (u64::from(region.generation) == handle >> 32).then_some(region)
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
    fn a_handle_does_not_reach_the_next_region_of_its_key() {
        let (mut regions, mut memory) = (Regions::default(), [0; 8]);
        let parts = [(memory.as_mut_ptr(), 8)];
        regions.insert(over(&parts, REMOTE), Some(7)).unwrap();
        let handle = regions.permit(Target { key: 7, offset: 0 }, 8, REMOTE).unwrap();
        assert!(regions.get(handle).is_some());
        regions.remove(7);
        regions.insert(over(&parts, REMOTE), Some(7)).unwrap();
        assert!(regions.get(handle).is_none());
    }

    #[test]
    fn no_range_wraps_around_the_whole_address_space() {
        let mut regions = Regions::default();
        let everything = over(&[(ptr::null_mut(), usize::MAX)], FI_REMOTE_READ);
        let key = regions.insert(everything, None).unwrap();
        let allows = |offset, rights| regions.permit(Target { key, offset }, 8, rights).is_ok();
        assert!(allows(u64::MAX - 8, FI_REMOTE_READ));
        assert!(!allows(u64::MAX - 7, FI_REMOTE_READ) && !allows(4096, REMOTE));
    }

    #[test]
    fn an_element_may_span_segments() {
        let (mut memory, mut old) = ([1, 2, 3, 4, 5, 6], [0; 4]);
        let base = memory.as_mut_ptr();
        let mut region = over(&[(base.wrapping_add(4), 2), (base, 3)], REMOTE);
        region.update(1, &mut old, <[u8]>::reverse).unwrap();
        assert_eq!((old, memory), ([6, 1, 2, 3], [2, 1, 6, 4, 5, 3]));
    }
}
