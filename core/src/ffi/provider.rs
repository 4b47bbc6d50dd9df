//! `fi_prov_ini`: the library's only export.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::catch_unwind;
use std::ptr;

use weft_sys::*;

use super::host::{Host, c_string};
use super::{fabric, info, log};
use crate::hmem::piece::PIECE;
use crate::{Caps, MAX_IOV, Provider};

/// The API that a provider declares to a host of release `version`.
///
/// libfabric hides a provider from a program that asks for a later API than it declares, and MPICH
/// asks for the host's. So a later host is told its own version. That is safe, because structures
/// grow only at their ends, the framework touches only the fields that it knows, and it refuses
/// the capabilities and flags that it does not.
fn declared_api(version: u32) -> u32 {
    version.max(FI_VERSION(2, 6))
}

/// Exports a [`Provider`](crate::Provider) from a `cdylib`, whose file name must end in `fi.so`.
///
/// The crate may forbid unsafe code.
#[macro_export]
macro_rules! export_provider {
    ($provider:ty) => {
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn fi_prov_ini() -> *mut ::core::ffi::c_void {
                $crate::__initialize::<$provider>()
            }
        };
    };
}

/// Returns the provider's `fi_provider`, or null if libfabric's functions cannot be found.
pub fn initialize<P: Provider>() -> *mut c_void {
    const {
        let limits = P::CAPABILITIES;
        assert!(matches!(limits.iov_limit, 1..=MAX_IOV), "iov_limit must be from 1 to MAX_IOV");
        assert!(limits.cq_data_size <= 8, "cq_data_size must be at most 8");
        assert!(limits.inject_size <= limits.max_msg_size, "inject_size exceeds max_msg_size");
        assert!(
            limits.inject_size <= PIECE || !limits.caps.contains(Caps::HMEM),
            "too long an inject"
        );
    }
    catch_unwind(register::<P>).ok().flatten().unwrap_or(ptr::null_mut()).cast()
}

/// The provider's version, packed.
pub(super) fn version_of<P: Provider>() -> u32 {
    FI_VERSION(P::VERSION.0.into(), P::VERSION.1.into())
}

fn register<P: Provider>() -> Option<*mut fi_provider> {
    // libfabric writes to the `fi_provider`, and if it finds this library twice, it undefines the
    // second one's variables. So each call gets its own. There is no `cleanup` function, because
    // threads may still be polling at exit.
    let provider = Box::into_raw(Box::new(fi_provider {
        version: version_of::<P>(),
        name: c_string(P::NAME).into_raw(),
        getinfo: Some(info::getinfo::<P>),
        fabric: Some(fabric::open::<P>),
        ..Default::default()
    }));
    stay_loaded();
    // SAFETY: `provider` is never freed.
    let host = unsafe { Host::attach(P::NAME, provider) }?;
    // SAFETY: `provider` is ours alone until it is returned.
    unsafe { (*provider).fi_version = declared_api(host.version) };
    log::install(host);
    for param in P::PARAMS {
        // SAFETY: `provider` is never freed.
        unsafe { host.define(provider, param) };
    }
    Some(provider)
}

/// libfabric unloads providers at exit, even while threads are running in them. So pin this library.
fn stay_loaded() {
    let mut this = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `this` if it succeeds, and then gives the name of a loaded library.
    unsafe {
        if libc::dladdr(stay_loaded as *const c_void, this.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(this.assume_init().dli_fname, flags);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_host_finds_the_provider_too_old() {
        let hosts = [FI_VERSION(1, 17), FI_VERSION(2, 7), FI_VERSION(3, 0)];
        assert_eq!(hosts.map(declared_api), [FI_VERSION(2, 6), hosts[1], hosts[2]]);
    }
}
