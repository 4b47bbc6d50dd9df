//! Endpoints: all but their data transfers.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use weft_sys::*;

use crate::av::read_address;
use crate::object::{Handle, object};
use crate::{Domain, Info, Object, Result, call};

object! {
    /// An active endpoint.
    Endpoint(fid_ep)
}

/// An endpoint whose calls say which region their buffers lie in.
pub struct Described<'a> {
    pub(crate) endpoint: &'a Endpoint,
    /// As many as any provider takes buffers.
    pub(crate) descs: [*mut c_void; 16],
}

impl Described<'_> {
    #[inline]
    pub(crate) fn list(&self) -> *mut *mut c_void {
        if self.descs[0].is_null() { null_mut() } else { self.descs.as_ptr().cast_mut() }
    }
}

impl Endpoint {
    /// Has a call pass `desc`, from [`Mr::descriptor`](crate::Mr::descriptor), for each of up to 16 buffers.
    #[inline]
    pub fn described(&self, desc: *mut c_void) -> Described<'_> {
        Described { endpoint: self, descs: [desc; 16] }
    }

    /// `fi_endpoint`.
    pub fn open(domain: &Domain, info: &Info) -> Result<Self> {
        // SAFETY: the domain is open, and the info valid.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.endpoint(info.checked()?, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_ep_alias`.
    pub fn alias(&self, flags: u64) -> Result<Self> {
        Handle::open(|out: *mut *mut fid_ep| {
            let mut alias = fi_alias { fid: out.cast(), flags };
            // SAFETY: this command takes a `fi_alias`.
            unsafe { self.control(FI_ALIAS, (&raw mut alias).cast()) }.map(|()| 0)
        })
        .map(Self)
    }

    /// `fi_getname`.
    pub fn name(&self) -> Result<Vec<u8>> {
        // SAFETY: `out` has room for `len` bytes.
        read_address(|out, len| unsafe { call!(self.as_raw() => cm.getname(out, len)) })
    }

    /// `fi_cancel`.
    pub fn cancel(&self, context: usize) -> Result {
        // SAFETY: the endpoint is open, and the context is only compared.
        unsafe { call!(self.as_raw() => ops.cancel(context as _)) }.map(drop)
    }

    /// `fi_getopt`, for an option that is a size.
    pub fn option(&self, name: c_int) -> Result<usize> {
        // SAFETY: `out` has room for `len` bytes.
        size_option(|out, len| unsafe {
            call!(self.as_raw() => ops.getopt(FI_OPT_ENDPOINT, name, out, len))
        })
    }

    /// `fi_setopt`, for an option that is a size.
    pub fn set_option(&self, name: c_int, value: usize) -> Result {
        self.set_typed_option(name, value)
    }

    /// `fi_getopt`, for an option that is an integer of another type.
    pub fn typed_option<T: Default + Into<i64>>(&self, name: c_int) -> Result<T> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        let out = (&raw mut value).cast();
        // SAFETY: `out` has room for `len` bytes, and the provider writes a value of the option's type.
        unsafe { call!(self.as_raw() => ops.getopt(FI_OPT_ENDPOINT, name, out, &mut len)) }?;
        Ok(value)
    }

    /// `fi_setopt`, for an option of any type.
    pub fn set_typed_option<T: Copy>(&self, name: c_int, value: T) -> Result {
        let (value, len) = ((&raw const value).cast(), size_of::<T>());
        // SAFETY: `value` has `len` bytes.
        unsafe { call!(self.as_raw() => ops.setopt(FI_OPT_ENDPOINT, name, value, len)) }.map(drop)
    }
}

/// The size that `get` stores, given a place and its length.
pub(crate) fn size_option(
    get: impl FnOnce(*mut c_void, *mut usize) -> Result<usize>,
) -> Result<usize> {
    let (mut value, mut len) = (0_usize, size_of::<usize>());
    get((&raw mut value).cast(), &raw mut len)?;
    Ok(value)
}
