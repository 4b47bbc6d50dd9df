//! The functions that libfabric exports. All other calls go through an object's tables.
//!
//! libfabric is loaded at run time. The libraries that Debian's brings along sleep for 0.2 s and
//! install signal handlers as they load, which a command such as `weft run` must not suffer.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem;
use std::sync::LazyLock;

use weft_sys::*;

use crate::Error;

/// `struct fi_param`.
#[repr(C)]
pub(crate) struct Param {
    name: *const c_char,
    kind: c_uint,
    help: *const c_char,
    value: *const c_char,
}

/// Declares functions of libfabric, each with the symbol version that libfabric 1.17 gives it.
macro_rules! exports {
    ($($version:literal fn $name:ident($($arg:ident: $ty:ty),*) $(-> $out:ty)?;)*) => {
        struct Exports {
            $($name: unsafe extern "C" fn($($ty),*) $(-> $out)?,)*
        }

        impl Exports {
            #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
            fn find() -> Result<Self, String> {
                // SAFETY: the names are C strings, each field has the type that libfabric's headers
                // give its function, and the library is never closed.
                unsafe {
                    let flags = libc::RTLD_LAZY | libc::RTLD_GLOBAL;
                    let library = found(libc::dlopen(c"libfabric.so.1".as_ptr(), flags))?;
                    Ok(Self {$($name: {
                        let name = concat!(stringify!($name), "\0").as_ptr().cast();
                        mem::transmute(found(libc::dlvsym(library, name, $version.as_ptr()))?)
                    },)*})
                }
            }
        }

        $(pub(crate) unsafe fn $name($($arg: $ty),*) $(-> $out)? {
            let exports = EXPORTS.as_ref().unwrap_or_else(|error| panic!("{error}"));
            // SAFETY: this function has the contract of the one that it calls.
            unsafe { (exports.$name)($($arg),*) }
        })*
    };
}

exports! {
    c"FABRIC_1.3" fn fi_getinfo(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info
    ) -> c_int;
    c"FABRIC_1.3" fn fi_dupinfo(info: *const fi_info) -> *mut fi_info;
    c"FABRIC_1.3" fn fi_freeinfo(info: *mut fi_info);
    c"FABRIC_1.1" fn fi_fabric(
        attr: *mut fi_fabric_attr,
        fabric: *mut *mut fid_fabric,
        context: *mut c_void
    ) -> c_int;
    c"FABRIC_1.0" fn fi_strerror(code: c_int) -> *const c_char;
    c"FABRIC_1.0" fn fi_getparams(params: *mut *mut Param, count: *mut c_int) -> c_int;
    c"FABRIC_1.0" fn fi_freeparams(params: *mut Param);
    c"FABRIC_1.0" fn fi_version() -> u32;
}

static EXPORTS: LazyLock<Result<Exports, String>> = LazyLock::new(Exports::find);

/// The result of `dlopen` or `dlvsym`, or their error.
fn found(address: *mut c_void) -> Result<*mut c_void, String> {
    if !address.is_null() {
        return Ok(address);
    }
    // SAFETY: after a failure, `dlerror` returns a C string, which is copied at once.
    let cause = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
    Err(format!("cannot load libfabric: {cause}"))
}

/// Loads libfabric now. Otherwise the first call does, and panics if that fails.
pub fn load() -> Result<(), &'static str> {
    EXPORTS.as_ref().map(drop).map_err(String::as_str)
}

/// The packed version of the libfabric that this process has loaded.
pub fn version() -> u32 {
    // SAFETY: it takes no argument, and reads no state.
    unsafe { fi_version() }
}

/// `fi_getparams`: the names of the variables that libfabric and its providers declare.
pub fn variables() -> crate::Result<Vec<String>> {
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
