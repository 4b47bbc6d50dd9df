//! The *host*: the libfabric that loaded this provider. Linking to it would tie the provider to one
//! release, so its functions are looked up at run time.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

use weft_sys::*;

use super::string;
use crate::{Param, Params, Provider};

type Registration = *const fi_provider;

pub(super) struct Host {
    /// The release, as a packed version.
    pub(super) version: u32,
    /// The name of the provider.
    pub(super) name: &'static str,
    provider: Registration,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    log_enabled: unsafe extern "C" fn(Registration, c_uint, c_uint) -> c_int,
    log: unsafe extern "C" fn(
        Registration,
        c_uint,
        c_uint,
        *const c_char,
        c_int,
        *const c_char,
        ...
    ),
    param_define:
        unsafe extern "C" fn(Registration, *const c_char, c_uint, *const c_char, ...) -> c_int,
    param_get: unsafe extern "C" fn(Registration, *const c_char, *mut c_void) -> c_int,
}

// SAFETY: the registration is never freed, and libfabric's functions may be called from any thread.
unsafe impl Send for Host {}
// SAFETY: no field changes once it is made, and libfabric's functions are thread safe.
unsafe impl Sync for Host {}

static HOST: OnceLock<Host> = OnceLock::new();

/// The host. No other entry point can be reached before `fi_prov_ini` has set it.
pub(super) fn host() -> &'static Host {
    HOST.get().expect("fi_prov_ini has run")
}

/// C text, cut at a NUL if it has one.
pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

impl Host {
    /// Finds the host, unless that has been done.
    ///
    /// # Safety
    ///
    /// `provider` is valid for ever.
    pub(super) unsafe fn attach(
        name: &'static str,
        provider: Registration,
    ) -> Option<&'static Self> {
        /// The function `$name`, in the oldest symbol version that has today's structures.
        macro_rules! function {
            ($library:ident, $name:literal @ $version:literal) => {{
                let address = libc::dlvsym($library, $name.as_ptr(), $version.as_ptr());
                mem::transmute::<ptr::NonNull<c_void>, _>(ptr::NonNull::new(address)?)
            }};
        }
        #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
        // SAFETY: each field has the type that libfabric's headers give its function. The handle is
        // never closed, so they stay loaded. If it is null, that means the global scope.
        let found = unsafe {
            let library =
                libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            let version: unsafe extern "C" fn() -> u32 =
                function!(library, c"fi_version" @ c"FABRIC_1.0");
            Self {
                version: version(),
                name,
                provider,
                dupinfo: function!(library, c"fi_dupinfo" @ c"FABRIC_1.3"),
                freeinfo: function!(library, c"fi_freeinfo" @ c"FABRIC_1.3"),
                strerror: function!(library, c"fi_strerror" @ c"FABRIC_1.0"),
                log_enabled: function!(library, c"fi_log_enabled" @ c"FABRIC_1.0"),
                log: function!(library, c"fi_log" @ c"FABRIC_1.0"),
                param_define: function!(library, c"fi_param_define" @ c"FABRIC_1.0"),
                param_get: function!(library, c"fi_param_get" @ c"FABRIC_1.0"),
            }
        };
        Some(HOST.get_or_init(|| found))
    }

    /// A zeroed `fi_info` with all its attributes, each of the host's own size, or null.
    pub(super) fn allocate_info(&self) -> *mut fi_info {
        // SAFETY: a null argument asks for a new one.
        unsafe { (self.dupinfo)(ptr::null()) }
    }

    /// # Safety
    ///
    /// `list` is null or from [`allocate_info`](Self::allocate_info), and is not used again.
    pub(super) unsafe fn free_info(&self, list: *mut fi_info) {
        // SAFETY: the host allocated the list, and nothing else frees or uses it.
        unsafe { (self.freeinfo)(list) }
    }

    pub(super) fn strerror(&self, code: c_int) -> *const c_char {
        // SAFETY: it takes any number that it can negate.
        unsafe { (self.strerror)(code.saturating_abs()) }
    }

    pub(super) fn logs(&self, level: c_uint) -> bool {
        // SAFETY: the registration is valid.
        unsafe { (self.log_enabled)(self.provider, level, FI_LOG_CORE) != 0 }
    }

    pub(super) fn log(&self, level: c_uint, place: &str, line: u32, message: &str) {
        let (place, message) = (c_string(place), c_string(message));
        let (line, format) = (line as c_int, c"%s\n".as_ptr());
        // SAFETY: the registration is valid, and the format takes one string.
        unsafe {
            (self.log)(
                self.provider,
                level,
                FI_LOG_CORE,
                place.as_ptr(),
                line,
                format,
                message.as_ptr(),
            )
        }
    }

    /// Declares a variable. All are strings, so that a bad value reaches the provider as it was written.
    ///
    /// # Safety
    ///
    /// `provider` is valid for ever.
    pub(super) unsafe fn define(&self, provider: Registration, param: &Param) {
        let Param { name, help, accepts, default } = param;
        let help = c_string(&format!("{help}. It accepts {accepts} (default: {default})"));
        let (name, format) = (c_string(name), c"%s".as_ptr());
        // SAFETY: `provider` is never freed, and the format takes one string. All are copied.
        unsafe {
            (self.param_define)(provider, name.as_ptr(), FI_PARAM_STRING, format, help.as_ptr())
        };
    }

    pub(super) fn params<P: Provider>(&self) -> Params {
        Params::new(P::NAME, P::PARAMS, |name| {
            // `fi_param_get` writes each value to the log, which users paste into bug reports.
            if name.ends_with("_key") {
                return std::env::var(format!("FI_{}_{name}", P::NAME).to_uppercase()).ok();
            }
            let mut value: *const c_char = ptr::null();
            // SAFETY: the variable is a string, so a pointer to a C string is stored, or nothing.
            let value: Option<&CStr> = unsafe {
                (self.param_get)(self.provider, c_string(name).as_ptr(), (&raw mut value).cast());
                string(value)
            };
            value.map(|value| value.to_string_lossy().into_owned())
        })
    }
}
