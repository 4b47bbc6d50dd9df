//! A provider named `tcp` that hands every request to weft.
//!
//! Some programs, such as Mercury, take only the providers of a fixed table. Of two providers with one
//! name libfabric keeps the higher version, so loading this library displaces the stock one. It only
//! translates `fi_getinfo` and `fi_fabric`: the objects that a program then gets are weft's own.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{self, Write};
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

use weft_sys::*;

const WEFT: &CStr = c"weft";

/// libfabric's flag for a query that also asks the providers that `FI_PROVIDER` leaves out.
const INCLUDE_HIDDEN: u64 = 1 << 60;

/// The libfabric that loaded this library. Its functions are of its newest ABI, whose structures are
/// those that it passes to providers.
struct Host {
    version: unsafe extern "C" fn() -> u32,
    getinfo: fi_getinfo_fn,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    fabric: fi_fabric_fn,
}

static HOST: OnceLock<Host> = OnceLock::new();

impl Host {
    #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
    fn find() -> Option<Self> {
        // SAFETY: each field has the type that libfabric's headers give its function. The handle is
        // never closed, so they stay loaded. If it is null, that means the global scope.
        unsafe {
            let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD;
            let library = libc::dlopen(c"libfabric.so.1".as_ptr(), flags);
            let find = |name: &CStr| ptr::NonNull::new(libc::dlsym(library, name.as_ptr()));
            Some(Self {
                version: mem::transmute(find(c"fi_version")?),
                getinfo: mem::transmute(find(c"fi_getinfo")?),
                dupinfo: mem::transmute(find(c"fi_dupinfo")?),
                freeinfo: mem::transmute(find(c"fi_freeinfo")?),
                fabric: mem::transmute(find(c"fi_fabric")?),
            })
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let Some(host) = Host::find() else { return ptr::null_mut() };
    let host = HOST.get_or_init(|| host);
    // libfabric writes to it, and keeps it for good.
    Box::into_raw(Box::new(fi_provider {
        version: FI_VERSION(0x7fff, 0),
        // SAFETY: `fi_version` has no arguments and no preconditions.
        fi_version: unsafe { (host.version)() },
        name: c"tcp".as_ptr(),
        getinfo: Some(getinfo),
        fabric: Some(fabric),
        ..Default::default()
    }))
}

/// Asks weft the same. Its answers keep their own protocol number, since a stock peer cannot talk to it.
unsafe extern "C" fn getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    let Some(host) = HOST.get() else { return -FI_ENODATA };
    // SAFETY: libfabric passes the arguments of `fi_getinfo`. The copy of the hints is ours, each of
    // its pointers is null or from `malloc`, and so are those of the answers.
    unsafe {
        let Some(copy) = (host.dupinfo)(hints).as_mut() else { return -FI_ENOMEM };
        if let Some(ep) = copy.ep_attr.as_mut()
            && matches!(ep.protocol, FI_PROTO_SOCK_TCP | FI_PROTO_XNET)
        {
            ep.protocol = FI_PROTO_UNSPEC;
        }
        let mut fabric = fi_fabric_attr {
            prov_name: WEFT.as_ptr().cast_mut(),
            prov_version: 0,
            ..copy.fabric_attr.as_ref().copied().unwrap_or_default()
        };
        let theirs = mem::replace(&mut copy.fabric_attr, &raw mut fabric);
        let status = (host.getinfo)(version, node, service, flags | INCLUDE_HIDDEN, copy, out);
        copy.fabric_attr = theirs;
        (host.freeinfo)(copy);

        // libfabric takes an answer that already names a provider for a layered one.
        let mut answer = if status == 0 { *out } else { ptr::null_mut() };
        while let Some(info) = answer.as_mut() {
            libc::free(mem::take(&mut (*info.fabric_attr).prov_name).cast());
            answer = info.next;
        }
        status
    }
}

unsafe extern "C" fn fabric(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    static TOLD: Once = Once::new();
    let Some(host) = HOST.get() else { return -FI_ENODEV };
    TOLD.call_once(|| {
        let line = "weft: standing in for the tcp provider; all peers must run on weft too\n";
        // A closed stderr is no reason to fail.
        _ = io::stderr().write_all(line.as_bytes());
    });
    // SAFETY: libfabric has checked `attr`, and passes the program's other arguments. It only reads
    // the name.
    unsafe {
        let mut attr = fi_fabric_attr { prov_name: WEFT.as_ptr().cast_mut(), ..*attr };
        (host.fabric)(&raw mut attr, out, context)
    }
}
