//! Passive endpoints, and the connections of active ones.

use std::ptr::null_mut;

use weft_sys::*;

use crate::av::{padded, read_address};
use crate::endpoint::size_option;
use crate::object::{Handle, object};
use crate::{Endpoint, Fabric, Info, Object, Result, call};

object! {
    /// A passive endpoint.
    Listener(fid_pep)
}

impl Listener {
    /// `fi_passive_ep`.
    pub fn open(fabric: &Fabric, info: &Info) -> Result<Self> {
        // SAFETY: the fabric is open, and the info valid.
        Handle::open(|out| unsafe {
            call!(fabric.as_raw() => ops.passive_ep(info.checked()?, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_listen`.
    pub fn listen(&self) -> Result {
        // SAFETY: the endpoint is open.
        unsafe { call!(self.as_raw() => cm.listen()) }.map(drop)
    }

    /// `fi_getname`.
    pub fn name(&self) -> Result<Vec<u8>> {
        // SAFETY: `out` has room for `len` bytes.
        read_address(|out, len| unsafe { call!(self.as_raw() => cm.getname(out, len)) })
    }

    /// `FI_OPT_CM_DATA_SIZE`.
    pub fn data_size(&self) -> Result<usize> {
        // SAFETY: the endpoint is open, and `out` has room for `len` bytes.
        size_option(|out, len| unsafe {
            call!(self.as_raw() => ops.getopt(FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, out, len))
        })
    }

    /// `fi_reject` of the request that came with this info.
    pub fn reject(&self, request: Info, data: &[u8]) -> Result {
        request.checked()?;
        let (start, len) = (data.as_ptr().cast(), data.len());
        // SAFETY: the endpoint is open, and the handle is given up with its info.
        unsafe { call!(self.as_raw() => cm.reject(request.handle, start, len)) }.map(drop)
    }
}

impl Endpoint {
    /// `fi_connect`, to a whole address in the domain's format.
    pub fn connect(&self, address: &[u8], data: &[u8]) -> Result {
        let address = padded(address, 1);
        let (address, start, len) = (address.as_ptr().cast(), data.as_ptr().cast(), data.len());
        // SAFETY: the endpoint is open, and the slices outlive the call.
        unsafe { call!(self.as_raw() => cm.connect(address, start, len)) }.map(drop)
    }

    /// `fi_accept`.
    pub fn accept(&self, data: &[u8]) -> Result {
        // SAFETY: the endpoint is open, and the data outlives the call.
        unsafe { call!(self.as_raw() => cm.accept(data.as_ptr().cast(), data.len())) }.map(drop)
    }

    /// `fi_shutdown`.
    pub fn shutdown(&self) -> Result {
        // SAFETY: the endpoint is open.
        unsafe { call!(self.as_raw() => cm.shutdown(0)) }.map(drop)
    }

    /// `fi_getpeer`.
    pub fn peer_name(&self) -> Result<Vec<u8>> {
        // SAFETY: `out` has room for `len` bytes.
        read_address(|out, len| unsafe { call!(self.as_raw() => cm.getpeer(out, len)) })
    }
}
