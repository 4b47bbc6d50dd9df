//! libibverbs, loaded on first need, so that weft also loads where it is absent.
//!
//! The data path needs no symbols: its verbs are inline functions that call through the objects'
//! own tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::sync::LazyLock;

use rdma_sys::*;

use super::VerbsError;

/// The kernel lists here the devices that programs can use.
const DEVICES: &str = "/sys/class/infiniband_verbs";

/// Whether the machine has a verbs device. This reads sysfs, and does not load the library.
pub(crate) fn has_devices() -> bool {
    let mut entries = Path::new(DEVICES).read_dir().into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"uverbs"))
}

/// The signature of `_ibv_query_gid_table`. `rdma-sys` lacks the inline function that wraps it.
type QueryGidTable =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            pub(super) query_gid_table: QueryGidTable,
        }

        // Checks each signature against the installed header, without linking to the library.
        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = rdma_sys::$name;)*

        impl Library {
            fn load() -> Option<Self> {
                // SAFETY: the name ends in NUL. The library is never closed, so its symbols stay
                // valid.
                let library = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
                if library.is_null() {
                    return None;
                }
                // SAFETY: `library` is open, and each name ends in NUL. Each type is checked
                // against the header above, but for `QueryGidTable`, whose signature is fixed by
                // the ABI of rdma-core 32.
                unsafe {
                    Some(Self {
                        $($name: function(library, concat!(stringify!($name), "\0"))?,)*
                        query_gid_table: function(library, "_ibv_query_gid_table\0")?,
                    })
                }
            }
        }
    };
}

library! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_event_type_str(ibv_event_type) -> *const c_char;
    ibv_wc_status_str(ibv_wc_status::Type) -> *const c_char;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

impl Library {
    /// The library, if the machine has a device for it.
    pub(super) fn get() -> Result<&'static Self, VerbsError> {
        static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(Library::load);
        if !has_devices() {
            return Err(VerbsError::NoDevice);
        }
        LIBRARY.as_ref().ok_or(VerbsError::NoLibrary)
    }

    pub(super) fn status_name(&self, status: ibv_wc_status::Type) -> &'static str {
        // SAFETY: it returns a string literal for any value, and the library is never unloaded.
        unsafe { constant((self.ibv_wc_status_str)(status)) }
    }

    pub(super) fn event_name(&self, event: ibv_event_type) -> &'static str {
        // SAFETY: it returns a string literal for any value, and the library is never unloaded.
        unsafe { constant((self.ibv_event_type_str)(event)) }
    }
}

/// # Safety
/// `text` points to a NUL-terminated string that is never changed or freed.
unsafe fn constant(text: *const c_char) -> &'static str {
    // SAFETY: `text` is NUL-terminated, and valid for `'static`.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("unknown")
}

/// Finds a function as the linker would, so that a preloaded library comes first.
///
/// # Safety
/// `library` is an open `dlopen` handle, `name` ends in NUL, and `F` is that symbol's function
/// pointer type.
unsafe fn function<F>(library: *mut c_void, name: &str) -> Option<F> {
    // SAFETY: `dlsym` gets an open handle and a C string. A non-null result is the address of a
    // function of type `F`, which has the size of a pointer.
    unsafe {
        let found = [libc::RTLD_DEFAULT, library].map(|it| libc::dlsym(it, name.as_ptr().cast()));
        found.iter().find(|it| !it.is_null()).map(|address| std::mem::transmute_copy(address))
    }
}
