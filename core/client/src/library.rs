//! The functions that libfabric exports. All other calls go through an object's tables.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use weft_sys::*;

use crate::{Error, Result};

/// `struct fi_param`.
#[repr(C)]
struct Param {
    name: *const c_char,
    kind: c_uint,
    help: *const c_char,
    value: *const c_char,
}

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
    fn fi_getparams(params: *mut *mut Param, count: *mut c_int) -> c_int;
    fn fi_freeparams(params: *mut Param);
    safe fn fi_version() -> u32;
}

/// The packed version of the libfabric that this process has loaded.
pub fn version() -> u32 {
    fi_version()
}

/// `fi_getparams`: the names of the variables that libfabric and its providers declare.
pub fn variables() -> Result<Vec<String>> {
    let (mut params, mut count) = (std::ptr::null_mut(), 0);
    // SAFETY: both arguments are valid for a write.
    Error::check(unsafe { fi_getparams(&raw mut params, &raw mut count) } as isize)?;
    if params.is_null() {
        return Ok(Vec::new());
    }
    // SAFETY: the array has `count` entries with names, which are copied before it is freed.
    unsafe {
        let name = |param: &Param| CStr::from_ptr(param.name).to_string_lossy().into_owned();
        let names = std::slice::from_raw_parts(params, count as usize).iter().map(name).collect();
        fi_freeparams(params);
        Ok(names)
    }
}
