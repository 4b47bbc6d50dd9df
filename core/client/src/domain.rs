//! Fabrics and domains.

use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};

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
        info.checked()?;
        // SAFETY: the attribute is valid.
        let open = |out| unsafe { fi_fabric(info.fabric_attr, out, null_mut()) };
        Handle::open(|out| Error::check(open(out) as isize)).map(Self)
    }

    /// Takes a fabric that was opened in another way.
    ///
    /// # Safety
    /// It is open, and nothing else closes it.
    pub unsafe fn from_raw(fabric: NonNull<fid_fabric>) -> Self {
        Self(Handle(fabric))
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
    /// An access domain, and its address format.
    Domain(fid_domain, u32)
}

impl Domain {
    /// `fi_domain`, at `FI_THREAD_SAFE` whatever level `info` has.
    pub fn open(fabric: &Fabric, info: &Info) -> Result<Self> {
        info.checked()?;
        let mut info = info.clone();
        info.domain_mut().threading = FI_THREAD_SAFE;
        // SAFETY: that level asks nothing of the program.
        unsafe { Self::open_at_level(fabric, &info) }
    }

    /// `fi_domain`, at the threading level of `info`.
    ///
    /// # Safety
    /// Threads share the domain and its objects only as that level allows.
    pub unsafe fn open_at_level(fabric: &Fabric, info: &Info) -> Result<Self> {
        // SAFETY: the fabric is open, and the info valid.
        Handle::open(|out| unsafe {
            call!(fabric.as_raw() => ops.domain(info.checked()?, out, null_mut()))
        })
        .map(|domain| Self(domain, info.addr_format))
    }
}
