//! The functions that libfabric exports. All other calls go through an object's tables.

use std::ffi::{c_char, c_int, c_void};

use weft_sys::*;

#[link(name = "fabric")]
unsafe extern "C" {
    pub(crate) fn fi_getinfo(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int;
    pub(crate) fn fi_dupinfo(info: *const fi_info) -> *mut fi_info;
    pub(crate) fn fi_freeinfo(info: *mut fi_info);
    pub(crate) fn fi_fabric(
        attr: *mut fi_fabric_attr,
        fabric: *mut *mut fid_fabric,
        context: *mut c_void,
    ) -> c_int;
    pub(crate) safe fn fi_strerror(code: c_int) -> *const c_char;
    safe fn fi_version() -> u32;
}

/// The packed version of the libfabric that this process has loaded.
pub fn version() -> u32 {
    fi_version()
}
