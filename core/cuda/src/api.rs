//! The part of `cuda.h` that is used.
//!
//! The published bindings do not fit a library that must run anywhere: `cudarc` is built for one
//! version of the toolkit, and panics if the library or a symbol is missing.

#![allow(non_snake_case, reason = "these are the driver's names")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;
use weft_core::{Errno, Error, Result};

pub(crate) type Status = c_int;
pub(crate) type Address = u64;
pub(crate) type PhysicalHandle = u64;

/// A `CUcontext` or a `CUstream`. Any thread may use one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) usize);

#[repr(C)]
pub(crate) struct IpcHandle(pub(crate) [u8; 64]);

/// `CUmemLocation`.
#[repr(C)]
pub(crate) struct Location {
    kind: c_int,
    ordinal: c_int,
}

impl Location {
    pub(crate) fn device(ordinal: c_int) -> Self {
        Self { kind: 1, ordinal }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    pub(crate) location: Location,
    pub(crate) flags: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct Properties {
    pub(crate) kind: c_int,
    pub(crate) handle_types: c_int,
    pub(crate) location: Location,
    pub(crate) unused: [u64; 2],
}

pub(crate) const ERROR_OUT_OF_MEMORY: Status = 2;
pub(crate) const ERROR_NOT_INITIALIZED: Status = 3;

pub(crate) const POINTER_CONTEXT: c_int = 1;
pub(crate) const POINTER_MEMORY_TYPE: c_int = 2;
pub(crate) const POINTER_SYNC_MEMOPS: c_int = 6;
pub(crate) const POINTER_BUFFER_ID: c_int = 7;
pub(crate) const POINTER_IS_MANAGED: c_int = 8;
pub(crate) const POINTER_DEVICE_ORDINAL: c_int = 9;
pub(crate) const POINTER_IS_LEGACY_CUDA_IPC_CAPABLE: c_int = 10;
pub(crate) const POINTER_ALLOWED_HANDLE_TYPES: c_int = 14;
pub(crate) const POINTER_MEMPOOL_HANDLE: c_int = 17;

pub(crate) const MEMORYTYPE_HOST: u64 = 1;
pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub(crate) const MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub(crate) const IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub(crate) const MEM_ATTACH_GLOBAL: c_uint = 1;
pub(crate) const MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub(crate) const MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_int = 1;
pub(crate) const MEM_ACCESS_FLAGS_PROT_READ: c_int = 1;
pub(crate) const MEM_ACCESS_FLAGS_PROT_READWRITE: c_int = 3;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// The driver's functions.
        pub(crate) struct Api {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            _library: Library,
        }

        impl Api {
            fn open() -> Result<Self, libloading::Error> {
                // SAFETY: the library is NVIDIA's driver, whose functions have these types.
                unsafe {
                    let library = Library::new("libcuda.so.1")?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGet(*mut c_int, c_int);
    cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxGetId(Handle, *mut u64);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, Address);
    cuPointerSetAttribute(*const c_void, c_int, Address);
    cuMemGetAddressRange_v2(*mut Address, *mut usize, Address);

    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuMemcpyAsync(Address, Address, usize, Handle);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);

    cuIpcGetMemHandle(*mut IpcHandle, Address);
    cuIpcOpenMemHandle_v2(*mut Address, IpcHandle, c_uint);
    cuIpcCloseMemHandle(Address);
    cuMemRetainAllocationHandle(*mut PhysicalHandle, *mut c_void);
    cuMemExportToShareableHandle(*mut c_void, PhysicalHandle, c_int, u64);
    cuMemImportFromShareableHandle(*mut PhysicalHandle, *mut c_void, c_int);
    cuMemRelease(PhysicalHandle);
    cuMemAddressReserve(*mut Address, usize, usize, Address, u64);
    cuMemAddressFree(Address, usize);
    cuMemMap(Address, usize, usize, PhysicalHandle, u64);
    cuMemUnmap(Address, usize);
    cuMemSetAccess(Address, usize, *const Access, usize);

    // Only tools call these.
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut Address, usize);
    cuMemAllocManaged(*mut Address, usize, c_uint);
    cuMemFree_v2(Address);
    cuMemGetAllocationGranularity(*mut usize, *const Properties, c_int);
    cuMemCreate(*mut PhysicalHandle, usize, *const Properties, u64);
}

/// The driver, which stays loaded.
pub(crate) fn load() -> Result<&'static Api> {
    static API: OnceLock<Result<Api>> = OnceLock::new();
    let missing =
        |cause| Errno::NODATA.because(format_args!("no driver of CUDA 12 or later: {cause}"));
    API.get_or_init(|| Api::open().map_err(missing)).as_ref().map_err(Error::clone)
}

impl Api {
    /// The error, if any, that `function` has returned.
    pub(crate) fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: the driver gives a static string, or null for a status that it does not know.
        let name = unsafe {
            (self.cuGetErrorName)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let errno = if status == ERROR_OUT_OF_MEMORY { Errno::NOMEM } else { Errno::IO };
        Err(errno.because(format_args!("{function} gave {} ({status})", name.to_string_lossy())))
    }
}

/// Calls the driver, and makes a `Result` of its status.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}

/// The same within a [`Context`](crate::context::Context).
macro_rules! call_in {
    ($context:expr, $($call:tt)*) => {
        $context.enter(|api| call!(api, $($call)*))
    };
}

pub(crate) use {call, call_in};
