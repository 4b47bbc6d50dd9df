//! Safe code that breaks the rules, on both sides of libfabric's tables. Buffers are freed as soon as
//! the program is told that it may, so valgrind sees any later use.

#![allow(unsafe_code, reason = "the tests play libfabric and its program")]

mod client;
mod hoarder;
mod loans;

use std::ptr::{NonNull, null, null_mut};
use std::sync::LazyLock;

use weft_client::sys::*;
use weft_client::{Fabric, Info};

/// The hoarder's `fi_provider`, as `fi_prov_ini` would give it to libfabric.
struct Registered(&'static fi_provider);

// SAFETY: nothing changes it, and its functions may be called from any thread.
unsafe impl Sync for Registered {}
// SAFETY: it is never freed.
unsafe impl Send for Registered {}

static PROVIDER: LazyLock<Registered> = LazyLock::new(|| {
    weft_client::load().unwrap();
    // SAFETY: the result is null, or an `fi_provider` that is never freed.
    let provider =
        unsafe { weft_core::__initialize::<hoarder::Hoarder>().cast::<fi_provider>().as_ref() };
    Registered(provider.unwrap())
});

/// The hoarder's reliable endpoints, with every capability that the tests use.
fn discover() -> (Info, Fabric) {
    let (provider, version) = (PROVIDER.0, weft_client::version());
    let mut hints = Info::hints("hoarder");
    hints.caps = FI_MSG | FI_MULTI_RECV | FI_ATOMIC;
    hints.domain_mut().mr_mode = FI_MR_PROV_KEY;
    let (mut list, mut fabric) = (null_mut(), null_mut());
    // SAFETY: these are the calls that libfabric makes, and their results are ours.
    unsafe {
        assert_eq!(
            provider.getinfo.unwrap()(version, null(), null(), 0, hints.as_raw(), &raw mut list),
            0
        );
        let mut info = Info::take(list);
        info.fabric_mut().api_version = version;
        assert_eq!(provider.fabric.unwrap()(info.fabric_attr, &raw mut fabric, null_mut()), 0);
        (*fabric).api_version = version;
        (info, Fabric::from_raw(NonNull::new(fabric).unwrap()))
    }
}
