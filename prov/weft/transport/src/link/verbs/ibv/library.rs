//! libibverbs, loaded on first need, so that weft also loads where it is absent.
//!
//! The data path needs no symbol: it goes through the tables of the objects themselves.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::sync::LazyLock;

use rdma_sys::*;

use super::Obstacle;

/// The kernel lists here the devices that programs can use.
const DEVICES: &str = "/sys/class/infiniband_verbs";

/// It asks the kernel, and leaves the library unloaded.
pub(crate) fn has_devices() -> bool {
    let mut entries = Path::new(DEVICES).read_dir().into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"uverbs"))
}

/// What `ibv_query_gid_table`, an inline function that `rdma-sys` lacks, calls.
type QueryGidTable =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            pub(super) query_gid_table: QueryGidTable,
        }

        // The types are those of the installed header. This links to nothing.
        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = rdma_sys::$name;)*

        impl Library {
            fn load() -> Option<Self> {
                // SAFETY: the name ends in NUL. The library is never unloaded.
                let library = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
                if library.is_null() {
                    return None;
                }
                // SAFETY: each field has the type of the function that it is named after.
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
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_event_type_str(ibv_event_type) -> *const c_char;
    ibv_wc_status_str(ibv_wc_status::Type) -> *const c_char;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

impl Library {
    /// The library, if the machine has a device for it.
    pub(super) fn get() -> Result<&'static Self, Obstacle> {
        static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(Library::load);
        if !has_devices() {
            return Err(Obstacle::NoDevice);
        }
        LIBRARY.as_ref().ok_or(Obstacle::NoLibrary)
    }

    pub(super) fn status_name(&self, status: ibv_wc_status::Type) -> &'static str {
        // SAFETY: it returns a constant string for any status.
        unsafe { constant((self.ibv_wc_status_str)(status)) }
    }

    pub(super) fn event_name(&self, event: ibv_event_type) -> &'static str {
        // SAFETY: it returns a constant string for any event.
        unsafe { constant((self.ibv_event_type_str)(event)) }
    }
}

/// # Safety
/// `text` is a C string that never goes.
unsafe fn constant(text: *const c_char) -> &'static str {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("unknown")
}

/// # Safety
/// `library` is from `dlopen`, `name` ends in NUL, and `F` is a pointer to that function.
unsafe fn function<F>(library: *mut c_void, name: &str) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr().cast());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}
