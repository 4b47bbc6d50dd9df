//! `fi_prov.h` and `fi_log.h`: what a provider exports, and how it logs.

use core::ffi::{c_char, c_int, c_uint, c_void};

use crate::*;

pub type fi_getinfo_fn = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;
pub type fi_fabric_fn =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;

constants! {
    c_uint {
        FI_PARAM_STRING = 0,
    }

    // Levels.
    c_uint {
        FI_LOG_WARN = 0,
        FI_LOG_INFO = 2,
        FI_LOG_DEBUG = 3,
    }

    // Subsystems.
    c_uint {
        FI_LOG_CORE = 0,
    }
}

structs! {
    fi_provider {
        version: u32,
        fi_version: u32,
        context: fi_context,
        name: *const c_char,
        getinfo: Option<fi_getinfo_fn>,
        fabric: Option<fi_fabric_fn>,
        cleanup: Option<unsafe extern "C" fn()>,
    }
}
