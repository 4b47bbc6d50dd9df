//! Counters.

use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;

use weft_sys::*;

use crate::object::{Handle, object};
use crate::{Domain, Object, Result, Waitable, call};

object! {
    /// A counter of completions, and of errors.
    Counter(fid_cntr)
}

impl Waitable for Counter {}

macro_rules! reads {
    ($($name:ident => $slot:ident;)*) => {$(
        #[doc = concat!("`fi_cntr_", stringify!($slot), "`.")]
        #[inline]
        pub fn $name(&self) -> u64 {
            let counter = self.as_raw();
            // SAFETY: the counter is open.
            unsafe { (*(*counter).ops).$slot.expect("every counter can be read")(counter) }
        }
    )*};
}

macro_rules! writes {
    ($($name:ident => $slot:ident;)*) => {$(
        #[doc = concat!("`fi_cntr_", stringify!($slot), "`.")]
        pub fn $name(&self, value: u64) -> Result {
            // SAFETY: the counter is open.
            unsafe { call!(self.as_raw() => ops.$slot(value)) }.map(drop)
        }
    )*};
}

impl Counter {
    /// `fi_cntr_open`.
    pub fn open(domain: &Domain, wait_obj: c_uint) -> Result<Self> {
        let mut attr = fi_cntr_attr { wait_obj, ..Default::default() };
        // SAFETY: the domain is open.
        Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.cntr_open(&raw mut attr, out, null_mut()))
        })
        .map(Self)
    }

    reads! {
        read => read;
        read_errors => readerr;
    }

    writes! {
        add => add;
        set => set;
        add_errors => adderr;
        set_errors => seterr;
    }

    /// `fi_cntr_wait`. A negative timeout never ends.
    pub fn wait(&self, threshold: u64, timeout_ms: c_int) -> Result {
        // SAFETY: the counter is open.
        unsafe { call!(self.as_raw() => ops.wait(threshold, timeout_ms)) }.map(drop)
    }
}
