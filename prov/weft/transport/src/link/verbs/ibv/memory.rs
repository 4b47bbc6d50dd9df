//! Registered memory: the link's own buffers, and the program's.

use std::ffi::c_void;
use std::ops::{Deref, DerefMut, Range};
use std::process;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::ibv_access_flags as Flags;
use rdma_sys::*;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{AsParent, Device, Handle, VerbsError};
use crate::Lease;

/// A [`RegisteredBuffer`] is whole cache lines, and holds the longest inject with its header.
pub(crate) const BUFFER_SIZE: usize = crate::MAX_INJECT + 64;

/// What a registration allows, besides our own device's reading it.
#[derive(Clone, Copy)]
pub(crate) struct Rights {
    pub(crate) local_write: bool,
    pub(crate) remote_read: bool,
}

fn flag(wanted: bool, flag: Flags) -> Flags {
    if wanted { flag } else { Flags(0) }
}

/// A device, with the protection domain of all objects of one context.
pub(crate) struct ProtectionDomain {
    pub(crate) device: Device,
    pub(super) handle: Arc<Handle<ibv_pd>>,
}

impl ProtectionDomain {
    pub(crate) fn new(device: Device) -> Result<Self, VerbsError> {
        let library = device.library;
        // SAFETY: the context is open. The new PD has no other owner, and depends only on that
        // context.
        let handle = unsafe {
            let pd = (library.ibv_alloc_pd)(device.as_ptr());
            Handle::new("ibv_alloc_pd", pd, library.ibv_dealloc_pd, &[&device.context])?
        };
        Ok(Self { device, handle: Arc::new(handle) })
    }

    /// Registers the process's memory at `addresses`, which the device knows by the same.
    pub(crate) fn register(
        &self,
        addresses: Range<u64>,
        rights: Rights,
    ) -> Result<MemoryRegion, VerbsError> {
        let access = flag(rights.local_write, Flags::IBV_ACCESS_LOCAL_WRITE)
            | flag(rights.remote_read, Flags::IBV_ACCESS_REMOTE_READ);
        self.register_in_place(addresses, access, &self.handle)
    }

    /// Registers the whole address space for our own work requests, and pins nothing. This fails
    /// unless the device has implicit on-demand paging.
    pub(crate) fn register_on_demand(&self) -> Result<MemoryRegion, VerbsError> {
        let access = Flags::IBV_ACCESS_LOCAL_WRITE | Flags::IBV_ACCESS_ON_DEMAND;
        self.register_in_place(0..usize::MAX as u64, access, &self.handle)
    }

    /// Lets peers that know the rkey read or write the bytes of `lease`, as if they were at `address`.
    pub(crate) fn register_window(
        &self,
        lease: &Lease,
        address: u64,
        [read, write]: [bool; 2],
    ) -> Result<MemoryRegion, VerbsError> {
        let access = flag(read, Flags::IBV_ACCESS_REMOTE_READ)
            | flag(write, Flags::IBV_ACCESS_REMOTE_WRITE | Flags::IBV_ACCESS_LOCAL_WRITE);
        let (library, lease) = (self.device.library, Arc::new(lease.clone()));
        let cells = lease.cells();
        let (start, len) = (cells.as_ptr().cast_mut().cast(), cells.len());
        // SAFETY: the PD is alive, and the kernel checks the range and pins its pages. The bytes are
        // atomic, so they may be written at any time, and the MR holds their lease. It has no other
        // owner, and depends on nothing else but the PD.
        let handle = unsafe {
            let register = library.ibv_reg_mr_iova;
            let region = register(self.handle.as_ptr(), start, len, address, access.0 as i32);
            Handle::new("ibv_reg_mr", region, library.ibv_dereg_mr, &[&self.handle, &lease])?
        };
        Ok(MemoryRegion { handle, address, is_writable: write })
    }

    /// Maps and registers `count` buffers. Their memory is freed with the last of them.
    pub(crate) fn buffers(&self, count: usize) -> Result<Vec<RegisteredBuffer>, VerbsError> {
        let mapping = Arc::new(Mapping::new(count * BUFFER_SIZE)?);
        let start = mapping.start.as_ptr().expose_provenance() as u64;
        let addresses = start..start + mapping.len as u64;
        let region = self.register_in_place(addresses, Flags::IBV_ACCESS_LOCAL_WRITE, &mapping)?;
        let (lkey, region) = (region.lkey(), Arc::new(region));
        // SAFETY: `index < count`, and the mapping holds `count` buffers.
        let nth = |index| unsafe { mapping.start.cast::<[u8; BUFFER_SIZE]>().add(index) };
        Ok((0..count)
            .map(|n| RegisteredBuffer { bytes: nth(n), lkey, _region: region.clone() })
            .collect())
    }

    fn register_in_place(
        &self,
        Range { start: address, end }: Range<u64>,
        access: Flags,
        holder: &dyn AsParent,
    ) -> Result<MemoryRegion, VerbsError> {
        let library = self.device.library;
        let (start, len) =
            (ptr::with_exposed_provenance_mut(address as usize), (end - address) as usize);
        // SAFETY: the PD is alive, and the kernel checks the range and holds its pages. No access
        // flag allows a remote write, so only a work request of ours can change the bytes. The new
        // MR has no other owner, and depends only on the PD and `holder`.
        let handle = unsafe {
            let register = library.ibv_reg_mr;
            let region = register(self.handle.as_ptr(), start, len, access.0 as i32);
            Handle::new("ibv_reg_mr", region, library.ibv_dereg_mr, &[&self.handle, holder])?
        };
        Ok(MemoryRegion {
            handle,
            address,
            is_writable: access.0 & Flags::IBV_ACCESS_LOCAL_WRITE.0 != 0,
        })
    }
}

/// A registration. Once it is dropped, the device cannot reach that memory.
pub(crate) struct MemoryRegion {
    handle: Handle<ibv_mr>,
    /// The device's address of its first byte.
    pub(crate) address: u64,
    pub(crate) is_writable: bool,
}

impl MemoryRegion {
    pub(super) fn lkey(&self) -> u32 {
        // SAFETY: `handle` keeps the MR alive, and its keys never change.
        unsafe { (*self.handle.as_ptr()).lkey }
    }

    pub(crate) fn rkey(&self) -> u32 {
        // SAFETY: `handle` keeps the MR alive, and its keys never change.
        unsafe { (*self.handle.as_ptr()).rkey }
    }
}

/// Exclusive ownership of one registered buffer. Posting it moves it into the queue until its
/// completion.
pub(crate) struct RegisteredBuffer {
    bytes: NonNull<[u8; BUFFER_SIZE]>,
    lkey: u32,
    _region: Arc<MemoryRegion>,
}

// SAFETY: no other value points to these bytes, and `_region` keeps them mapped on any thread.
unsafe impl Send for RegisteredBuffer {}

impl RegisteredBuffer {
    /// The scatter/gather entry for its first `len` bytes.
    pub(super) fn sge(&self, len: usize) -> ibv_sge {
        let length = len.min(BUFFER_SIZE) as u32;
        ibv_sge { addr: self.bytes.as_ptr().expose_provenance() as u64, length, lkey: self.lkey }
    }
}

impl Deref for RegisteredBuffer {
    type Target = [u8; BUFFER_SIZE];

    fn deref(&self) -> &Self::Target {
        // SAFETY: `_region` keeps the bytes mapped, and they are no other buffer's. The queues
        // never dereference a buffer while it is posted, so the device is not writing. A forked
        // child lacks the mapping, but only ever drops its buffers.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for RegisteredBuffer {
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: the bytes are mapped and not posted, as in `deref`, and `self` is borrowed
        // exclusively.
        unsafe { self.bytes.as_mut() }
    }
}

/// Anonymous pages that a forked child does not inherit. They are pinned, so a fork would have to
/// copy them all.
struct Mapping {
    start: NonNull<c_void>,
    len: usize,
    owner: u32,
}

// SAFETY: a mapping belongs to the process, so any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only the address and the length, which never change.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize) -> Result<Self, VerbsError> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without `MAP_FIXED` the kernel picks a free range, never at 0. The advice covers
        // exactly that range.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)
                .map_err(|errno| VerbsError::Call("mmap", errno))?;
            let mapping = Self { start: NonNull::new_unchecked(start), len, owner: process::id() };
            mm::madvise(start, len, Advice::LinuxDontFork)
                .map_err(|errno| VerbsError::Call("madvise", errno))?;
            Ok(mapping)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.owner == process::id() {
            // SAFETY: this process mapped the range. The MR holds the mapping and every buffer
            // holds the MR, so nothing points into it any more.
            _ = unsafe { mm::munmap(self.start.as_ptr(), self.len) };
        }
    }
}
