//! The first thing that `fi_inject`, `fi_recv` and their tagged forms try: the provider's fast path.
//!
//! Any call in a function makes it save registers and build a stack frame, which for a short message
//! is a third of the work. So these entry points make none. If the fast path declines, they jump to
//! the general entry point of the same name, with their arguments still in place.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use weft_sys::*;

use super::endpoint::Ep;
use super::object::Object;
use super::panicked;
use super::transfer::{
    ANY_UNTAGGED, Context, MSG_FLAGS, Receiver, Receives, TAGGED_FLAGS, call, matching, one,
    tagged, untagged,
};
use crate::error::unlikely;
use crate::provider::{Endpoint, EndpointOf};
use crate::{Header, Provider};

/// Declares entry points whose body says whether it has served the call.
macro_rules! fast_entry_points {
    ($(fn $name:ident($ep:ident, $buf:ident: $pointer:ty, $len:ident: usize $(, $arg:ident: $ty:ty)*) else $general:path $body:block)*) => {$(
        unsafe extern "C" fn $name(fid: *mut fid_ep, mut $buf: $pointer, $len: usize $(, $arg: $ty)*) -> isize {
            if $buf.is_null() {
                unlikely();
                if $len > 0 {
                    // SAFETY: the general entry point has the same contract, and reports the error.
                    return unsafe { $general(fid, $buf, $len $(, $arg)*) };
                }
                // An empty message, as in a barrier, needs no buffer.
                $buf = ptr::dangling_mut();
            }
            // SAFETY: `fid` is an open endpoint, and the buffer stays valid until its operation ends.
            // The general entry point has the same contract.
            unsafe {
                let $ep = Object::<Self>::of(fid);
                match catch_unwind(AssertUnwindSafe(#[inline(always)] || $body)) {
                    Ok(true) => 0,
                    Ok(false) => $general(fid, $buf, $len $(, $arg)*),
                    Err(panic) => panicked(stringify!($name), panic),
                }
            }
        }
    )*};
}

impl<P: Provider> Ep<P> {
    pub(super) const TX_MSG: fi_ops_msg = fi_ops_msg {
        inject: Some(Self::fast_inject),
        injectdata: Some(Self::fast_injectdata),
        ..Self::SEND_MSG
    };
    pub(super) const TX_TAGGED: fi_ops_tagged = fi_ops_tagged {
        inject: Some(Self::fast_tinject),
        injectdata: Some(Self::fast_tinjectdata),
        ..Self::SEND_TAGGED
    };
    pub(super) const RX_MSG: fi_ops_msg =
        fi_ops_msg { recv: Some(Self::fast_recv), ..Receives::<Self>::MSG };
    pub(super) const RX_TAGGED: fi_ops_tagged =
        fi_ops_tagged { recv: Some(Self::fast_trecv), ..Receives::<Self>::TAGGED };

    fast_entry_points! {
        fn fast_inject(ep, buf: *const c_void, len: usize, to: fi_addr_t) else Self::fi_inject {
            ep.try_inject(to, untagged(None), buf, len)
        }
        fn fast_injectdata(ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t)
        else Self::fi_injectdata {
            ep.try_inject(to, untagged(Some(data)), buf, len)
        }
        fn fast_tinject(ep, buf: *const c_void, len: usize, to: fi_addr_t, tag: u64)
        else Self::fi_tinject {
            ep.try_inject(to, tagged(tag, None), buf, len)
        }
        fn fast_tinjectdata(ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64)
        else Self::fi_tinjectdata {
            ep.try_inject(to, tagged(tag, Some(data)), buf, len)
        }
        fn fast_recv(ep, buf: *mut c_void, len: usize, desc: Context, from: fi_addr_t, context: Context)
        else Receives::<Self>::fi_recv {
            let flags = ep.recv_flags() & MSG_FLAGS;
            ep.handle.try_recv(call(one(buf, len, desc), from, context, flags), ANY_UNTAGGED)
        }
        fn fast_trecv(
            ep, buf: *mut c_void, len: usize, desc: Context, from: fi_addr_t, tag: u64, ignore: u64,
            context: Context
        ) else Receives::<Self>::fi_trecv {
            let flags = ep.recv_flags() & TAGGED_FLAGS;
            ep.handle.try_recv(call(one(buf, len, desc), from, context, flags), matching(tag, ignore))
        }
    }

    /// # Safety
    ///
    /// `buf` is null, or has `len` bytes if that is within `inject_size`.
    #[inline(always)]
    unsafe fn try_inject(
        &self,
        to: fi_addr_t,
        header: Header,
        buf: *const c_void,
        len: usize,
    ) -> bool {
        if buf.is_null() || len > P::CAPABILITIES.inject_size.min(EndpointOf::<P>::MAX_TRY_INJECT) {
            return false;
        }
        // SAFETY: `buf` is not null and `len` is within the limit, so it has that many bytes.
        self.handle.try_inject(to, header, unsafe { slice::from_raw_parts(buf.cast(), len) })
    }
}
