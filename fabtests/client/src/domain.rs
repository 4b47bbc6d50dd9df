//! Fabrics, domains and memory regions.

use std::ffi::c_int;
use std::ptr::null_mut;

use weft_sys::*;

use crate::library::fi_fabric;
use crate::object::{Handle, object};
use crate::{Error, Info, Object, Result, call};

object! {
    /// A fabric.
    Fabric(fid_fabric)
}

impl Fabric {
    /// `fi_fabric`.
    pub fn open(info: &Info) -> Result<Self> {
        // SAFETY: the attribute is valid.
        let open = |out| unsafe { fi_fabric(info.fabric_attr, out, null_mut()) };
        Handle::open(|out| Error::check(open(out) as isize)).map(Self)
    }

    /// `fi_trywait`: whether it is safe to block on the object's wait descriptor.
    pub fn trywait(&self, object: &impl Object) -> Result {
        let mut fids = [object.fid()];
        // SAFETY: both objects are open.
        unsafe { call!(self.as_raw() => ops.trywait(fids.as_mut_ptr(), fids.len() as c_int)) }
            .map(drop)
    }
}

object! {
    /// An access domain.
    Domain(fid_domain)
}

impl Domain {
    /// `fi_domain`.
    pub fn open(fabric: &Fabric, info: &Info) -> Result<Self> {
        // SAFETY: the fabric is open, and the info valid.
        Handle::open(|out| unsafe {
            call!(fabric.as_raw() => ops.domain(info.as_raw(), out, null_mut()))
        })
        .map(Self)
    }
}

object! {
    /// A memory region.
    Mr(fid_mr)
}

impl Mr {
    /// `fi_mr_reg`.
    ///
    /// # Safety
    /// The memory allows `access` until the region is closed.
    pub unsafe fn register(
        domain: &Domain,
        memory: *const [u8],
        access: u64,
        key: u64,
    ) -> Result<Self> {
        let (start, len) = (memory.cast(), memory.len());
        // SAFETY: the domain is open; the caller answers for the memory.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => mr.reg(start, len, access, 0, key, 0, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_mr_regv`.
    ///
    /// # Safety
    /// As for [`Mr::register`].
    pub unsafe fn register_vector(
        domain: &Domain,
        iov: &[iovec],
        access: u64,
        key: u64,
    ) -> Result<Self> {
        let (iov, count) = (iov.as_ptr(), iov.len());
        // SAFETY: the domain is open; the caller answers for the memory.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => mr.regv(iov, count, access, 0, key, 0, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_mr_regattr`.
    ///
    /// # Safety
    /// As for [`Mr::register`], and the pointers in `attr` are valid.
    pub unsafe fn register_attr(domain: &Domain, attr: &fi_mr_attr, flags: u64) -> Result<Self> {
        // SAFETY: the domain is open; the caller answers for the attribute.
        Handle::open(|out| unsafe { call!(domain.as_raw() => mr.regattr(attr, flags, out)) })
            .map(Self)
    }

    /// `fi_mr_key`.
    pub fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.as_raw()).key }
    }

    /// `fi_mr_desc`.
    pub fn descriptor(&self) -> *mut std::ffi::c_void {
        // SAFETY: the region is open.
        unsafe { (*self.as_raw()).mem_desc }
    }
}
