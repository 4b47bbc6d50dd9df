//! The environment variables that libfabric and its providers declare.

#![allow(unsafe_code, reason = "fi_getparams is a C function")]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::{ptr, slice};

use anyhow::{Context, Result};
use weft_client::Error;

/// `struct fi_param`.
#[repr(C)]
struct Param {
    name: *const c_char,
    kind: c_uint,
    help: *const c_char,
    value: *const c_char,
}

unsafe extern "C" {
    fn fi_getparams(params: *mut *mut Param, count: *mut c_int) -> c_int;
    fn fi_freeparams(params: *mut Param);
}

pub(super) fn declared() -> Result<Vec<String>> {
    let (mut params, mut count) = (ptr::null_mut(), 0);
    // SAFETY: both arguments are valid for a write.
    let code = unsafe { fi_getparams(&raw mut params, &raw mut count) };
    Error::check(code as isize).context("fi_getparams")?;
    if params.is_null() {
        return Ok(Vec::new());
    }
    // SAFETY: the array has `count` entries with names, which are copied before it is freed.
    unsafe {
        let name = |param: &Param| CStr::from_ptr(param.name).to_string_lossy().into_owned();
        let names = slice::from_raw_parts(params, count as usize).iter().map(name).collect();
        fi_freeparams(params);
        Ok(names)
    }
}
