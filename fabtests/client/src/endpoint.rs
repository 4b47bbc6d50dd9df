//! Endpoints: all but their data transfers.

use std::ffi::c_int;
use std::ptr::null_mut;

use weft_sys::*;

use crate::av::ADDRESS_MAX;
use crate::object::{Handle, object};
use crate::{Domain, Info, Object, Result, call};

object! {
    /// An active endpoint.
    Endpoint(fid_ep)
}

impl Endpoint {
    /// `fi_endpoint`.
    pub fn open(domain: &Domain, info: &Info) -> Result<Self> {
        // SAFETY: the domain is open, and the info valid.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.endpoint(info.as_raw(), out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_ep_bind`.
    pub fn bind(&self, object: &impl Object, flags: u64) -> Result {
        // SAFETY: both objects are open.
        unsafe { call!(self.fid() => ops.bind(object.fid(), flags)) }.map(drop)
    }

    /// `fi_enable`.
    pub fn enable(&self) -> Result {
        // SAFETY: this command takes no argument.
        unsafe { self.control(FI_ENABLE, null_mut()) }
    }

    /// `fi_getname`.
    pub fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut len) = ([0_u8; ADDRESS_MAX], ADDRESS_MAX);
        // SAFETY: `name` has room for `len` bytes.
        unsafe { call!(self.as_raw() => cm.getname(name.as_mut_ptr().cast(), &raw mut len)) }?;
        Ok(name[..len].to_vec())
    }

    /// `fi_cancel`.
    pub fn cancel(&self, context: usize) -> Result {
        // SAFETY: the endpoint is open, and the context is only compared.
        unsafe { call!(self.as_raw() => ops.cancel(context as _)) }.map(drop)
    }

    /// `fi_getopt`, for an option that is a size.
    pub fn option(&self, name: c_int) -> Result<usize> {
        let (mut value, mut len) = (0_usize, size_of::<usize>());
        let out = (&raw mut value).cast();
        // SAFETY: `out` has room for `len` bytes.
        unsafe { call!(self.as_raw() => ops.getopt(FI_OPT_ENDPOINT, name, out, &raw mut len)) }?;
        Ok(value)
    }

    /// `fi_setopt`, for an option that is a size.
    pub fn set_option(&self, name: c_int, value: usize) -> Result {
        let (value, len) = ((&raw const value).cast(), size_of::<usize>());
        // SAFETY: `value` has `len` bytes.
        unsafe { call!(self.as_raw() => ops.setopt(FI_OPT_ENDPOINT, name, value, len)) }.map(drop)
    }
}
