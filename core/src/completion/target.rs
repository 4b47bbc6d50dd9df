//! The target's side of remote memory access: what a provider calls to serve a peer.

use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::sync::atomic::AtomicU8;

use weft_sys::*;

use super::bindings::Bindings;
use super::completions::Completions;
use super::cq::Entry;
use crate::atomic::{Atomic, Form, MAX_ELEMENT};
use crate::domain::mr::lease::{Lease, Window};
use crate::domain::mr::region::{IN_HOST, Region};
use crate::op::rma::Target;

/// The direction of a copy, as its initiator sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Access {
    /// From the target.
    Read = FI_REMOTE_READ,
    /// To the target.
    Write = FI_REMOTE_WRITE,
}

/// A peer's operation on this endpoint's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Visit<A = SocketAddr> {
    /// The initiator, as in an [`Envelope`](crate::Envelope).
    pub source: A,
    /// Where.
    pub target: Target,
    /// Remote CQ data.
    pub data: Option<u64>,
}

/// Where the next bytes of a peer's write go.
#[derive(Debug)]
pub enum Place<'a> {
    /// The region itself, which the program may be polling.
    Shared(&'a [AtomicU8]),
    /// A piece of host memory that stands in for a device's, until it is [filled](Completions::filled).
    Staged(&'a mut [u8]),
}

/// A provider keeps no pointer into a region, and asks again for each piece of a copy. So a program
/// may close a region at any time.
impl Completions<'_> {
    /// Allows a copy of `len` bytes and gives a handle of its region, or denies it and logs why.
    pub fn permit(&mut self, target: Target, access: Access, len: usize) -> Option<u64> {
        self.bindings.bounce.expire();
        self.check_access(target, len, FI_RMA, access as u64)
    }

    /// From 1 to `len` contiguous bytes of a permitted read, or `None` if the region has closed.
    pub fn readable(&mut self, region: u64, offset: u64, len: usize) -> Option<&[u8]> {
        let Bindings { regions, bounce, .. } = self.bindings;
        let region = regions.get(region)?;
        region.readable(offset, len).or_else(|| region.read_device(offset, len, bounce))
    }

    /// The same for a permitted write. The bytes are atomic, since the program may be polling them.
    pub fn room(&mut self, region: u64, offset: u64, len: usize) -> Option<&[AtomicU8]> {
        self.bindings.regions.get(region)?.room(offset, len)
    }

    /// The same for a provider that has `FI_HMEM`, whose regions may be in device memory.
    pub fn place(&mut self, region: u64, offset: u64, len: usize) -> Option<Place<'_>> {
        let Bindings { regions, bounce, .. } = self.bindings;
        let region = regions.get(region)?;
        match region.room(offset, len) {
            Some(room) => Some(Place::Shared(room)),
            None => region.stage_write(offset, len, bounce).map(Place::Staged),
        }
    }

    /// Copies the first `len` bytes of the latest [`Place::Staged`] to the device, and says whether it could.
    pub fn filled(&mut self, region: u64, offset: u64, len: usize) -> bool {
        let Bindings { regions, bounce, .. } = self.bindings;
        regions.get(region).and_then(|region| region.write_device(offset, len, bounce)).is_some()
    }

    /// The same as [`room`](Self::room), as a plain slice.
    #[deprecated(note = "the slice is not exclusive if the program polls its region: use `room`")]
    pub fn writable(&mut self, region: u64, offset: u64, len: usize) -> Option<&mut [u8]> {
        Region::writable(self.bindings.regions.get(region)?, offset, len)
    }

    /// The open region of that [number](crate::Registration::id), if it is contiguous host memory.
    /// It is the exception to the rule above, and may be kept registered with a device.
    pub fn lease(&mut self, id: NonZeroU64) -> Option<Lease> {
        self.bindings.regions.lease(id)
    }

    /// The same for the region of a peer's `key`, with what that peer may do to it.
    pub fn window(&mut self, key: u64) -> Option<Window> {
        let bindings = &mut *self.bindings;
        let handle = bindings.regions.handle(key).ok()?;
        let region = bindings.regions.get(handle)?.clone();
        let rights = region.access & bindings.remote_access;
        let id = region.id.filter(|_| rights != 0 && bindings.remote_kinds & FI_RMA != 0)?;
        Some(Window {
            lease: bindings.regions.lease(id)?,
            origin: region.origin,
            readable: rights & FI_REMOTE_READ != 0,
            writable: rights & FI_REMOTE_WRITE != 0,
            counts_reads: bindings.counters.has(FI_REMOTE_READ),
            counts_writes: bindings.counters.has(FI_REMOTE_WRITE) || region.counter.get().is_some(),
        })
    }

    /// Call this when a remote read or write has finished. It updates the `FI_RMA_EVENT` counters and
    /// reports any remote CQ data.
    pub fn copied(
        &mut self,
        region: u64,
        visit: Visit<impl Into<SocketAddr>>,
        access: Access,
        len: usize,
    ) {
        self.report_access(region, visit, FI_RMA | access as u64, len, access == Access::Write);
    }

    /// Runs the atomic operation that a peer's [`Rma::Atomic`](crate::Rma::Atomic) describes, and
    /// fills `result`. With `false` it is denied, and nothing has changed.
    pub fn atomic(
        &mut self,
        visit: Visit<impl Into<SocketAddr>>,
        code: u32,
        operands: &[u8],
        result: &mut [u8],
    ) -> bool {
        let Some(atomic) = Atomic::from_code(code) else { return false };
        let (size, fetches, writes) =
            (atomic.size(), atomic.form != Form::Base, atomic.inputs() > 0);
        let len = if fetches { result.len() } else { operands.len() };
        let whole = len % size == 0 && operands.len() == len * atomic.inputs();
        // Only a fetch needs the right to read, so nothing else may have a result.
        if !whole || !(fetches || result.is_empty()) {
            return false;
        }
        let right = |needed, bit| if needed { bit } else { 0 };
        let rights = right(fetches, FI_REMOTE_READ) | right(writes, FI_REMOTE_WRITE);
        let Some(handle) = self.check_access(visit.target, len, FI_ATOMIC, rights) else {
            return false;
        };
        let unwanted = &mut [0; MAX_ELEMENT][..size];
        for at in (0..len).step_by(size) {
            let input = |at: usize| operands.get(at..at + size).unwrap_or_default();
            let old = result.get_mut(at..at + size).unwrap_or(unwanted);
            let change = |element: &mut [u8]| atomic.apply(element, input(at), input(len + at));
            let offset = visit.target.offset.wrapping_add(at as u64);
            if self.bindings.regions.update(handle, offset, old, change).is_none() {
                return false;
            }
        }
        let direction = if fetches { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        self.report_access(handle, visit, FI_ATOMIC | direction, len, writes);
        true
    }

    fn check_access(&mut self, target: Target, len: usize, kind: u64, rights: u64) -> Option<u64> {
        let permit =
            match rights & !self.bindings.remote_access | kind & !self.bindings.remote_kinds {
                0 => self.bindings.regions.check(target, len, rights | kind & IN_HOST),
                _ => Err("the endpoint was not opened for that access"),
            };
        let Target { key, offset } = target;
        let log = |why: &&str| {
            tracing::warn!("denied a peer {len} bytes at {offset:#x} of key {key:#x}: {why}");
        };
        permit.inspect_err(log).ok()
    }

    /// Tells the program of an access, in the ways that it asked for.
    fn report_access(
        &mut self,
        region: u64,
        visit: Visit<impl Into<SocketAddr>>,
        flags: u64,
        len: usize,
        wrote: bool,
    ) {
        let bindings = &mut *self.bindings;
        if wrote && let Some(counter) = bindings.regions.get(region).and_then(|it| it.counter.get())
        {
            bindings.counters.count_in(counter, true);
        }
        bindings.counters.count(flags, true);
        if let Some(data) = visit.data {
            let entry = Entry { len, data, ..Entry::bare(0, flags | FI_REMOTE_CQ_DATA) };
            self.push_with_source(entry, visit.source, &mut [0; 2]);
        }
    }
}
