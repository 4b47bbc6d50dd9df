//! Address vectors.

use std::ffi::CStr;
use std::ptr::null_mut;

use weft_sys::*;

use crate::info::c_string;
use crate::object::{Handle, object};
use crate::{Domain, Error, Object, Result, call};

/// Room for any provider's address, or its text.
pub(crate) const ADDRESS_MAX: usize = 256;

object! {
    /// An address vector. An address passed to it must be whole, in the domain's format.
    Av(fid_av)
}

impl Av {
    /// `fi_av_open`.
    pub fn open(domain: &Domain, mut attr: fi_av_attr) -> Result<Self> {
        // SAFETY: the domain is open.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.av_open(&raw mut attr, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_av_insert` of one address. One that is not taken gives `FI_EADDRNOTAVAIL`.
    pub fn insert(&self, address: &[u8]) -> Result<fi_addr_t> {
        let mut index = [FI_ADDR_NOTAVAIL];
        one(self.insert_many(address, &mut index)?, index[0])
    }

    /// `fi_av_insert` of one packed address for each of `indices`. Returns how many were taken.
    pub fn insert_many(&self, packed: &[u8], indices: &mut [fi_addr_t]) -> Result<usize> {
        let (count, out) = (indices.len(), indices.as_mut_ptr());
        // SAFETY: `out` has room for `count` indices, and `packed` holds as many addresses.
        unsafe {
            call!(self.as_raw() => ops.insert(packed.as_ptr().cast(), count, out, 0, null_mut()))
        }
    }

    /// `fi_av_insertsvc`. An address that is not taken gives `FI_EADDRNOTAVAIL`.
    pub fn insert_service(&self, node: &str, service: &str) -> Result<fi_addr_t> {
        let (node, service) = (c_string(node), c_string(service));
        let (node, service) = (node.as_ptr(), service.as_ptr());
        let mut index = FI_ADDR_NOTAVAIL;
        // SAFETY: the strings outlive the call.
        let taken = unsafe {
            call!(self.as_raw() => ops.insertsvc(node, service, &raw mut index, 0, null_mut()))
        }?;
        one(taken, index)
    }

    /// `fi_av_remove` of one address.
    pub fn remove(&self, mut index: fi_addr_t) -> Result {
        // SAFETY: the vector is open.
        unsafe { call!(self.as_raw() => ops.remove(&raw mut index, 1, 0)) }.map(drop)
    }

    /// `fi_av_lookup`.
    pub fn lookup(&self, index: fi_addr_t) -> Result<Vec<u8>> {
        let (mut address, mut len) = ([0_u8; ADDRESS_MAX], ADDRESS_MAX);
        let out = address.as_mut_ptr().cast();
        // SAFETY: `out` has room for `len` bytes.
        unsafe { call!(self.as_raw() => ops.lookup(index, out, &raw mut len)) }?;
        Ok(address[..len].to_vec())
    }

    /// `fi_av_straddr`.
    pub fn describe(&self, address: &[u8]) -> Option<String> {
        let (mut text, mut len) = ([0; ADDRESS_MAX], ADDRESS_MAX);
        let av = self.as_raw();
        // SAFETY: `text` has room for `len` bytes, and the call returns a C string or null.
        unsafe {
            let straddr = (*(*av).ops).straddr?;
            let text = straddr(av, address.as_ptr().cast(), text.as_mut_ptr(), &raw mut len);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}

fn one(taken: usize, index: fi_addr_t) -> Result<fi_addr_t> {
    if taken == 1 { Ok(index) } else { Err(Error(FI_EADDRNOTAVAIL)) }
}
