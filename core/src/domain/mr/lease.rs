//! The regions that a provider may keep registered with a device, by number.
//!
//! A device reaches such a region with no call that could be refused. So the endpoints that have
//! leased one are told before its close returns.

#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::sync::atomic::AtomicU8;
use std::sync::{Arc, Mutex};
use std::{fmt, mem, ptr, slice};

use hashbrown::HashMap;
use weft_limits::memory;
use weft_sys::iovec;

use crate::domain::subscriber::{Subscriber, Subscribers};
use crate::sync::lock;

/// A contiguous region of host memory, for a device to reach. Safe code gets no further than its number:
///
/// ```compile_fail,E0133
/// fn peek(lease: weft_core::Lease) {
///     drop(lease.into_bytes());
/// }
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct Lease {
    /// The region's number, as in [`Registration::id`](crate::Registration::id).
    pub id: NonZeroU64,
    bytes: Bytes,
}

impl Lease {
    /// Its bytes.
    ///
    /// # Safety
    ///
    /// They are for their address alone, since the program need not have mapped them all. No device
    /// may reach them once [`Endpoint::forget_region`](crate::Endpoint::forget_region) has returned
    /// for this region, or the endpoint has closed.
    pub unsafe fn into_bytes(self) -> Arc<dyn AsRef<[AtomicU8]> + Send + Sync> {
        Arc::new(self.bytes)
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("id", &self.id).finish_non_exhaustive()
    }
}

/// A region that a peer's device may reach by itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Window {
    /// The region.
    pub lease: Lease,
    /// The offset by which peers name its first byte.
    pub origin: u64,
    /// Whether peers may read it.
    pub readable: bool,
    /// Whether they may write it.
    pub writable: bool,
    /// Whether a counter needs [`Completions::copied`](crate::Completions::copied) for each read.
    pub counts_reads: bool,
    /// The same for each write.
    pub counts_writes: bool,
}

#[derive(Clone, Copy, Debug)]
struct Bytes {
    start: usize,
    len: usize,
}

impl AsRef<[AtomicU8]> for Bytes {
    fn as_ref(&self) -> &[AtomicU8] {
        // SAFETY: the range is not null, and fits a slice. Only `Lease::into_bytes` gives this out, to
        // a caller that takes its address while the region is open. Others may write an `AtomicU8`.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.start), self.len) }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Leases(Mutex<HashMap<NonZeroU64, (Bytes, Subscribers)>>);

impl Leases {
    /// Offers a region, if it is one run of bytes and there is memory to note it.
    ///
    /// # Safety
    ///
    /// `iov` is host memory, which stays the program's until the region is [removed](Self::remove).
    pub(crate) unsafe fn insert(&self, id: NonZeroU64, iov: &[iovec]) {
        let &[iovec { iov_base, iov_len: len }] = iov else { return };
        let start = iov_base.expose_provenance();
        let fits = start.checked_add(len).is_some_and(|end| isize::try_from(end).is_ok());
        let mut entries = lock(&self.0);
        if start != 0 && len > 0 && fits && memory::grow(|| entries.try_reserve(1)).is_ok() {
            entries.insert(id, (Bytes { start, len }, Subscribers::default()));
        }
    }

    /// Ends the leases of a region for good.
    pub(crate) fn remove(&self, id: NonZeroU64) {
        let entry = lock(&self.0).remove(&id);
        end(id, entry.map(|(_, subscribers)| subscribers));
    }

    /// Ends those of a region whose pages or terms have changed. It may be leased again.
    pub(crate) fn refresh(&self, id: NonZeroU64) {
        let subscribers = lock(&self.0).get_mut(&id).map(|entry| mem::take(&mut entry.1));
        end(id, subscribers);
    }

    pub(super) fn subscribe(
        &self,
        id: NonZeroU64,
        subscriber: &Arc<dyn Subscriber>,
    ) -> Option<Lease> {
        let mut entries = lock(&self.0);
        let (bytes, subscribers) = entries.get_mut(&id)?;
        subscribers.add(subscriber);
        Some(Lease { id, bytes: *bytes })
    }

    pub(super) fn unsubscribe(&self, id: NonZeroU64, subscriber: &Arc<dyn Subscriber>) {
        if let Some((_, subscribers)) = lock(&self.0).get_mut(&id) {
            subscribers.remove(subscriber);
        }
    }
}

fn end(id: NonZeroU64, subscribers: Option<Subscribers>) {
    subscribers.iter().flat_map(Subscribers::to_vec).for_each(|it| it.end_lease(id));
}
