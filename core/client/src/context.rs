//! Scalable endpoints and shared contexts. Whatever C calls a `fid_ep` is an [`Endpoint`].

use std::ffi::c_int;
use std::ptr::null_mut;

use weft_sys::*;

use crate::object::{Handle, object};
use crate::{Domain, Endpoint, Info, Object, Result, call};

object! {
    /// A shared transmit context.
    SharedTx(fid_stx)
}

impl SharedTx {
    /// `fi_stx_context`.
    pub fn open(domain: &Domain, mut attr: fi_tx_attr) -> Result<Self> {
        // SAFETY: the domain is open.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.stx_ctx(&raw mut attr, out, null_mut()))
        })
        .map(Self)
    }
}

impl Endpoint {
    /// `fi_srx_context`.
    pub fn open_shared_rx(domain: &Domain, mut attr: fi_rx_attr) -> Result<Self> {
        // SAFETY: the domain is open.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.srx_ctx(&raw mut attr, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_scalable_ep`.
    pub fn open_scalable(domain: &Domain, info: &Info) -> Result<Self> {
        // SAFETY: the domain is open, and the info valid.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.scalable_ep(info.checked()?, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_tx_context`.
    pub fn tx_context(&self, index: usize, mut attr: Option<fi_tx_attr>) -> Result<Self> {
        let attr = attr.as_mut().map_or(null_mut(), std::ptr::from_mut);
        // SAFETY: the endpoint is open, and the attribute null or valid.
        Handle::open(|out| unsafe {
            call!(self.as_raw() => ops.tx_ctx(index as c_int, attr, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_rx_context`.
    pub fn rx_context(&self, index: usize, mut attr: Option<fi_rx_attr>) -> Result<Self> {
        let attr = attr.as_mut().map_or(null_mut(), std::ptr::from_mut);
        // SAFETY: the endpoint is open, and the attribute null or valid.
        Handle::open(|out| unsafe {
            call!(self.as_raw() => ops.rx_ctx(index as c_int, attr, out, null_mut()))
        })
        .map(Self)
    }
}

/// `fi_rx_addr`.
pub fn rx_addr(address: fi_addr_t, index: usize, rx_ctx_bits: c_int) -> fi_addr_t {
    (index as u64).unbounded_shl(u64::BITS - rx_ctx_bits as u32) | address
}
