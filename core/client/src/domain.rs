//! Fabrics and domains.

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
