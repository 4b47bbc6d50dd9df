//! Memory regions.

use std::ptr::null_mut;

use weft_sys::*;

use crate::object::{Handle, object};
use crate::{Domain, Object, Result, call};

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
        // SAFETY: the domain is open, and the memory allows `access` until the region closes.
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
        // SAFETY: the domain is open, and the memory allows `access` until the region closes.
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
        // SAFETY: the domain is open, and the memory that `attr` names outlives the region.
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
