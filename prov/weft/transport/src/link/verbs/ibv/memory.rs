//! Registered memory: the link's own buffers, and the program's for the time of one operation.

use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::process;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::*;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{AsParent, Device, Handle, Obstacle};

/// The size of a [`Buffer`]: whole cache lines, that hold the longest inject with its header.
pub(crate) const BUFFER: usize = crate::MAX_INJECT + 64;

/// A device, with the protection domain that everything of one context is in.
pub(crate) struct Domain {
    pub(crate) device: Device,
    pub(super) handle: Arc<Handle<ibv_pd>>,
}

impl Domain {
    pub(crate) fn new(device: Device) -> Result<Self, Obstacle> {
        let library = device.library;
        // SAFETY: the context is open, and is all that a domain needs.
        let handle = unsafe {
            let domain = (library.ibv_alloc_pd)(device.as_ptr());
            Handle::new("ibv_alloc_pd", domain, library.ibv_dealloc_pd, &[&device.context])?
        };
        Ok(Self { device, handle: Arc::new(handle) })
    }

    /// Lets peers that know its key read `bytes`, until the region is dropped.
    pub(crate) fn expose(&self, bytes: &[u8]) -> Result<Region, Obstacle> {
        let access = ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        self.register(ptr::from_ref(bytes).cast_mut(), access, &self.handle)
    }

    /// Lets reads from a peer land in `room`.
    pub(crate) fn landing(&self, room: &mut [u8]) -> Result<Region, Obstacle> {
        self.register(room, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE, &self.handle)
    }

    /// New buffers, whose memory goes with the last of them.
    pub(crate) fn buffers(&self, count: usize) -> Result<Vec<Buffer>, Obstacle> {
        let mapping = Arc::new(Mapping::new(count * BUFFER)?);
        let bytes = ptr::slice_from_raw_parts_mut(mapping.start.as_ptr().cast(), mapping.len);
        let region = self.register(bytes, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE, &mapping)?;
        let (key, region) = (region.local_key(), Arc::new(region));
        // SAFETY: the mapping holds `count` buffers.
        let nth = |index| unsafe { mapping.start.cast::<[u8; BUFFER]>().add(index) };
        Ok((0..count).map(|n| Buffer { bytes: nth(n), key, _region: region.clone() }).collect())
    }

    fn register(
        &self,
        bytes: *mut [u8],
        access: ibv_access_flags,
        holder: &dyn AsParent,
    ) -> Result<Region, Obstacle> {
        let library = self.device.library;
        // SAFETY: the kernel checks the range and pins it. No access allows a remote write, so
        // only a work request can change the bytes.
        let handle = unsafe {
            let register = library.ibv_reg_mr;
            let region = register(self.handle.as_ptr(), bytes.cast(), bytes.len(), access.0 as i32);
            Handle::new("ibv_reg_mr", region, library.ibv_dereg_mr, &[&self.handle, holder])?
        };
        Ok(Region { handle, address: bytes.addr() as u64, len: bytes.len() })
    }
}

/// A registration. Once it is dropped, the device touches that memory no more.
pub(crate) struct Region {
    handle: Handle<ibv_mr>,
    pub(super) address: u64,
    pub(crate) len: usize,
}

impl Region {
    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: the region is alive, and its keys do not change.
        unsafe { (*self.handle.as_ptr()).lkey }
    }

    pub(crate) fn remote_key(&self) -> u32 {
        // SAFETY: as above.
        unsafe { (*self.handle.as_ptr()).rkey }
    }
}

/// Registered bytes. Whoever has it has them alone: to post it is to give it away.
pub(crate) struct Buffer {
    bytes: NonNull<[u8; BUFFER]>,
    key: u32,
    _region: Arc<Region>,
}

// SAFETY: it owns its bytes, as a box does.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Its first `len` bytes, as the device names them.
    pub(super) fn element(&self, len: usize) -> ibv_sge {
        let length = len.min(BUFFER) as u32;
        ibv_sge { addr: self.bytes.as_ptr().expose_provenance() as u64, length, lkey: self.key }
    }
}

impl Deref for Buffer {
    type Target = [u8; BUFFER];

    fn deref(&self) -> &Self::Target {
        // SAFETY: the bytes are neither posted nor any other buffer's. They are mapped, but for a
        // forked child, which only drops them.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: as above.
        unsafe { self.bytes.as_mut() }
    }
}

/// Pages that a forked child does not get: a fork would have to copy them all, as they are pinned.
struct Mapping {
    start: NonNull<c_void>,
    len: usize,
    owner: u32,
}

// SAFETY: it only unmaps; the bytes belong to the buffers.
unsafe impl Send for Mapping {}
// SAFETY: likewise.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize) -> Result<Self, Obstacle> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the place, never 0, and the advice is for that place alone.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)
                .map_err(|errno| Obstacle::Call("mmap", errno))?;
            let mapping = Self { start: NonNull::new_unchecked(start), len, owner: process::id() };
            mm::madvise(start, len, Advice::LinuxDontFork)
                .map_err(|errno| Obstacle::Call("madvise", errno))?;
            Ok(mapping)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.owner == process::id() {
            // SAFETY: its region is gone, and so is every buffer.
            _ = unsafe { mm::munmap(self.start.as_ptr(), self.len) };
        }
    }
}
