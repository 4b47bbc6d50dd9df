//! `fid_fabric`.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use weft_sys::*;

use super::object::{Class, Object};
use super::{Out, domain, eq, opened, passive, required, status, string, table, waitable};
use crate::Provider;

/// A fabric is only a parent: the `fi_info` of a domain selects the interface.
pub(super) struct Fabric<P: Provider> {
    pub(super) requests: Mutex<passive::Requests<P>>,
}

impl<P: Provider> Class for Fabric<P> {
    type Fid = fid_fabric;
    const CLASS: usize = FI_CLASS_FABRIC;
    const NAME: &'static str = "fabric";

    fn header(&self, fid: fid) -> fid_fabric {
        fid_fabric { fid, ops: table(&Self::OPS), api_version: 0 }
    }

    fn close(this: &Object<Self>) {
        opened::remove(this.address());
    }
}

impl<P: Provider> Fabric<P> {
    const OPS: fi_ops_fabric = fi_ops_fabric {
        domain: Some(domain::open::<P>),
        domain2: Some(domain::open2::<P>),
        passive_ep: Some(passive::open::<P>),
        eq_open: Some(eq::open::<P>),
        trywait: Some(waitable::trywait::<P>),
        ..fi_ops_fabric::ENOSYS
    };
}

impl<P: Provider> Object<Fabric<P>> {
    /// The program's API version, which gives the sizes of the structures that it owns.
    pub(super) fn api_version(&self) -> u32 {
        // SAFETY: the host writes it once, before `fi_fabric` returns.
        unsafe { (*self.header()).api_version }
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    status("fi_fabric", || {
        // SAFETY: `attr` is null or has a name that is null or a C string, and `out` is null or writable.
        let (name, out) =
            unsafe { (string(required(attr, "attr")?.name), Out::for_object(out, "fabric")?) };
        let fabric = Object::open(Fabric::<P> { requests: Default::default() }, context, out);
        opened::add(fabric.address(), name.unwrap_or_default().to_string_lossy().into(), None);
        Ok(())
    })
}
