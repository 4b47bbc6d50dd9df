//! Address vectors.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use weft_sys::*;

use crate::info::c_string;
use crate::object::{Handle, object};
use crate::{Domain, Error, Object, Result, call};

/// Room for any provider's address, or its text.
const ADDRESS_MAX: usize = 256;

object! {
    /// An address vector. It takes addresses in its domain's format.
    Av(fid_av, u32)
}

impl Av {
    /// `fi_av_open`.
    pub fn open(domain: &Domain, mut attr: fi_av_attr) -> Result<Self> {
        // SAFETY: the domain is open.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.av_open(&raw mut attr, out, null_mut()))
        })
        .map(|av| Self(av, domain.1))
    }

    /// A copy of `count` addresses that is safe to pass, unless `packed` is too short for them.
    fn addresses(&self, packed: &[u8], count: usize) -> Result<Vec<u8>> {
        let shortest = match self.1 {
            FI_SOCKADDR | FI_SOCKADDR_IN => size_of::<libc::sockaddr_in>(),
            FI_SOCKADDR_IN6 => size_of::<libc::sockaddr_in6>(),
            // A provider may take anything shorter for an array of pointers.
            FI_ADDR_STR if count > 0 && packed.get(..7).is_none_or(|start| start.contains(&0)) => {
                return Err(Error(FI_EINVAL));
            }
            _ => 1,
        };
        (count <= packed.len() / shortest).then(|| padded(packed, count)).ok_or(Error(FI_EINVAL))
    }

    /// `fi_av_insert` of one address. One that is not taken gives `FI_EADDRNOTAVAIL`.
    pub fn insert(&self, address: &[u8]) -> Result<fi_addr_t> {
        let mut index = [FI_ADDR_NOTAVAIL];
        one(self.insert_many(address, &mut index)?, index[0])
    }

    /// `fi_av_insert` of one packed address for each of `indices`. Returns how many were taken.
    pub fn insert_many(&self, packed: &[u8], indices: &mut [fi_addr_t]) -> Result<usize> {
        let (count, out) = (indices.len(), indices.as_mut_ptr());
        let packed = self.addresses(packed, count)?;
        // SAFETY: `out` has room for `count` indices, and `packed` is as long as that many addresses.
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

    /// `fi_av_insertsym`: `nodes` hosts from `node`, each with `services` ports from `service`.
    pub fn insert_range(
        &self,
        (node, nodes): (&str, usize),
        (service, services): (&str, usize),
    ) -> Result<Vec<fi_addr_t>> {
        let (node, service) = (c_string(node), c_string(service));
        let (node, service) = (node.as_ptr(), service.as_ptr());
        let mut indices =
            vec![FI_ADDR_NOTAVAIL; nodes.checked_mul(services).ok_or(Error(FI_EINVAL))?];
        let out = indices.as_mut_ptr();
        // SAFETY: the strings outlive the call, and `out` has room for every index.
        unsafe {
            call!(self.as_raw() => ops.insertsym(node, nodes, service, services, out, 0, null_mut()))
        }?;
        Ok(indices)
    }

    /// `fi_av_insert` of one address, with `FI_AV_USER_ID`.
    pub fn insert_as(&self, address: &[u8], user_id: fi_addr_t) -> Result<fi_addr_t> {
        let address = self.addresses(address, 1)?;
        let (start, mut index) = (address.as_ptr().cast(), user_id);
        // SAFETY: there is one address, and room for its index.
        let taken = unsafe {
            call!(self.as_raw() => ops.insert(start, 1, &raw mut index, FI_AV_USER_ID, null_mut()))
        }?;
        one(taken, index)
    }

    /// `fi_av_set_user_id`, which tables from before libfabric 1.20 lack.
    pub fn set_user_id(&self, index: fi_addr_t, user_id: fi_addr_t) -> Result {
        // SAFETY: the vector is open, and the slot is read only from a table that has it.
        unsafe {
            if (*(*self.as_raw()).ops).size <= std::mem::offset_of!(fi_ops_av, set_user_id) {
                return Err(Error(FI_ENOSYS));
            }
            call!(self.as_raw() => ops.set_user_id(index, user_id, 0)).map(drop)
        }
    }

    /// `fi_av_remove` of one address.
    pub fn remove(&self, mut index: fi_addr_t) -> Result {
        // SAFETY: the vector is open.
        unsafe { call!(self.as_raw() => ops.remove(&raw mut index, 1, 0)) }.map(drop)
    }

    /// `fi_av_lookup`.
    pub fn lookup(&self, index: fi_addr_t) -> Result<Vec<u8>> {
        // SAFETY: `out` has room for `len` bytes.
        read_address(|out, len| unsafe { call!(self.as_raw() => ops.lookup(index, out, len)) })
    }

    /// `fi_av_straddr`.
    pub fn describe(&self, address: &[u8]) -> Option<String> {
        let (mut text, mut len) = ([0; ADDRESS_MAX], ADDRESS_MAX);
        let (av, address) = (self.as_raw(), self.addresses(address, 1).ok()?);
        // SAFETY: `text` has room for `len` bytes, and the call returns a C string or null.
        unsafe {
            let straddr = (*(*av).ops).straddr?;
            let text = straddr(av, address.as_ptr().cast(), text.as_mut_ptr(), &raw mut len);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}

/// A provider takes an address with no length, and may go by what the address itself claims. Behind
/// this copy there are zeros enough for `count` of the longest.
pub(crate) fn padded(addresses: &[u8], count: usize) -> Vec<u8> {
    let mut copy = vec![0; addresses.len() + count * ADDRESS_MAX];
    copy[..addresses.len()].copy_from_slice(addresses);
    copy
}

/// The address that `get` stores, given a buffer and its length.
pub(crate) fn read_address(
    get: impl FnOnce(*mut c_void, *mut usize) -> Result<usize>,
) -> Result<Vec<u8>> {
    let (mut address, mut len) = ([0_u8; ADDRESS_MAX], ADDRESS_MAX);
    get(address.as_mut_ptr().cast(), &raw mut len)?;
    Ok(address[..len].to_vec())
}

fn one(taken: usize, index: fi_addr_t) -> Result<fi_addr_t> {
    if taken == 1 { Ok(index) } else { Err(Error(FI_EADDRNOTAVAIL)) }
}
