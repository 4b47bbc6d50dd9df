//! `fi_ops_msg` and `fi_ops_tagged`: every form of call, reduced to an inject, a send or a receive.

use std::ffi::c_void;

use weft_sys::*;

use super::endpoint::Ep;
use super::object::Object;
use super::{array, counted, required};
use crate::error::ensure;
use crate::op::{Lent, Loan};
use crate::transfer::Call;
use crate::{Filter, Header, Provider, Result};

type Context = *mut c_void;
type Descriptors = *mut *mut c_void;

/// Declares a table and its entry points. Each body is given the endpoint as its first argument.
macro_rules! entry_points {
    ($table:ident: $ops:ident {$(
        $slot:ident: fn $name:ident($ep:ident $(, $arg:tt: $ty:ty)*) $body:block
    )*}) => {
        impl<P: Provider> Ep<P> {
            pub(super) const $table: $ops = $ops { size: size_of::<$ops>(), $($slot: Some(Self::$name),)* };
            $(
                unsafe extern "C" fn $name($ep: *mut fid_ep $(, $arg: $ty)*) -> isize {
                    counted(stringify!($name), #[inline(always)] move || {
                        // SAFETY: by the caller's contract, which lends the buffers until the
                        // operation ends.
                        unsafe {
                            let $ep = Object::<Self>::of($ep);
                            $body.map(|()| 0)
                        }
                    })
                }
            )*
        }
    };
}

entry_points!(MSG: fi_ops_msg {
    recv: fn fi_recv(ep, buf: *mut c_void, len: usize, _: Context, from: fi_addr_t, context: Context) {
        ep.recv(call(one(buf, len), from, context, None), ANY_UNTAGGED)
    }
    recvv: fn fi_recvv(ep, iov: *const iovec, _: Descriptors, count: usize, from: fi_addr_t, context: Context) {
        ep.recv(call(many::<P>(iov, count)?, from, context, None), ANY_UNTAGGED)
    }
    recvmsg: fn fi_recvmsg(ep, msg: *const fi_msg, flags: u64) {
        let msg = required(msg, "msg")?;
        let buffers = many::<P>(msg.msg_iov, msg.iov_count)?;
        ep.recv(call(buffers, msg.addr, msg.context, Some(flags)), ANY_UNTAGGED)
    }
    send: fn fi_send(ep, buf: *const c_void, len: usize, _: Context, to: fi_addr_t, context: Context) {
        ep.send(call(one(buf, len), to, context, None), untagged(None))
    }
    sendv: fn fi_sendv(ep, iov: *const iovec, _: Descriptors, count: usize, to: fi_addr_t, context: Context) {
        ep.send(call(many::<P>(iov, count)?, to, context, None), untagged(None))
    }
    sendmsg: fn fi_sendmsg(ep, msg: *const fi_msg, flags: u64) {
        let msg = required(msg, "msg")?;
        let buffers = many::<P>(msg.msg_iov, msg.iov_count)?;
        let header = untagged((flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data));
        ep.send(call(buffers, msg.addr, msg.context, Some(flags)), header)
    }
    senddata: fn fi_senddata(
        ep, buf: *const c_void, len: usize, _: Context, data: u64, to: fi_addr_t, context: Context
    ) {
        ep.send(call(one(buf, len), to, context, None), untagged(Some(data)))
    }
    inject: fn fi_inject(ep, buf: *const c_void, len: usize, to: fi_addr_t) {
        ep.inject(to, untagged(None), payload::<P>(buf, len)?)
    }
    injectdata: fn fi_injectdata(ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t) {
        ep.inject(to, untagged(Some(data)), payload::<P>(buf, len)?)
    }
});

entry_points!(TAGGED: fi_ops_tagged {
    recv: fn fi_trecv(
        ep, buf: *mut c_void, len: usize, _: Context, from: fi_addr_t, tag: u64, ignore: u64,
        context: Context
    ) {
        ep.recv(call(one(buf, len), from, context, None), matching(tag, ignore))
    }
    recvv: fn fi_trecvv(
        ep, iov: *const iovec, _: Descriptors, count: usize, from: fi_addr_t, tag: u64, ignore: u64,
        context: Context
    ) {
        ep.recv(call(many::<P>(iov, count)?, from, context, None), matching(tag, ignore))
    }
    recvmsg: fn fi_trecvmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        let msg = required(msg, "msg")?;
        // A peek and a discard take no data, whatever buffers they name.
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { msg.iov_count } else { 0 };
        let buffers = many::<P>(msg.msg_iov, count)?;
        ep.recv(call(buffers, msg.addr, msg.context, Some(flags)), matching(msg.tag, msg.ignore))
    }
    send: fn fi_tsend(
        ep, buf: *const c_void, len: usize, _: Context, to: fi_addr_t, tag: u64, context: Context
    ) {
        ep.send(call(one(buf, len), to, context, None), tagged(tag, None))
    }
    sendv: fn fi_tsendv(
        ep, iov: *const iovec, _: Descriptors, count: usize, to: fi_addr_t, tag: u64, context: Context
    ) {
        ep.send(call(many::<P>(iov, count)?, to, context, None), tagged(tag, None))
    }
    sendmsg: fn fi_tsendmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        let msg = required(msg, "msg")?;
        let buffers = many::<P>(msg.msg_iov, msg.iov_count)?;
        let header = tagged(msg.tag, (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data));
        ep.send(call(buffers, msg.addr, msg.context, Some(flags)), header)
    }
    senddata: fn fi_tsenddata(
        ep, buf: *const c_void, len: usize, _: Context, data: u64, to: fi_addr_t, tag: u64,
        context: Context
    ) {
        ep.send(call(one(buf, len), to, context, None), tagged(tag, Some(data)))
    }
    inject: fn fi_tinject(ep, buf: *const c_void, len: usize, to: fi_addr_t, tag: u64) {
        ep.inject(to, tagged(tag, None), payload::<P>(buf, len)?)
    }
    injectdata: fn fi_tinjectdata(ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        ep.inject(to, tagged(tag, Some(data)), payload::<P>(buf, len)?)
    }
});

impl<P: Provider> Ep<P> {
    #[inline(always)]
    fn inject(&self, to: fi_addr_t, header: Header, payload: &[u8]) -> Result<()> {
        let key = self.key;
        self.domain.state.enter(
            #[inline(always)]
            move |state| state.inject(key, to, header, payload),
        )
    }

    #[inline(always)]
    fn send(&self, call: Call<'_>, header: Header) -> Result<()> {
        let key = self.key;
        self.domain.state.enter(
            #[inline(always)]
            move |state| state.send(key, call, header),
        )
    }

    #[inline(always)]
    fn recv(&self, call: Call<'_>, filter: Filter<'_>) -> Result<()> {
        let key = self.key;
        self.domain.state.enter(
            #[inline(always)]
            move |state| state.recv(key, call, filter),
        )
    }
}

/// # Safety
///
/// As for [`Lent::new`].
#[inline(always)]
unsafe fn call(loan: Loan<'_>, peer: fi_addr_t, context: Context, flags: Option<u64>) -> Call<'_> {
    // SAFETY: as promised.
    Call { buffers: unsafe { Lent::new(loan) }, peer, context: context.expose_provenance(), flags }
}

#[inline(always)]
fn one<'a>(buf: *const c_void, len: usize) -> Loan<'a> {
    Loan::One(buf.cast(), len)
}

/// # Safety
///
/// `iov` is null, or has `count` elements if that is within the limit.
#[inline(always)]
unsafe fn many<'a, P: Provider>(iov: *const iovec, count: usize) -> Result<Loan<'a>> {
    let limit = P::CAPABILITIES.iov_limit;
    ensure!(count <= limit, INVAL, "{count} buffers exceed iov_limit, {limit}");
    // SAFETY: as promised.
    unsafe { array(iov, count, "iov") }.map(Loan::Many)
}

/// # Safety
///
/// `buf` is null, or has `len` bytes if that is within the limit.
#[inline(always)]
unsafe fn payload<'a, P: Provider>(buf: *const c_void, len: usize) -> Result<&'a [u8]> {
    crate::transfer::ensure_injectable::<P>(len)?;
    // SAFETY: as promised.
    unsafe { array(buf.cast(), len, "buf") }
}

#[inline(always)]
fn untagged(data: Option<u64>) -> Header {
    Header { tagged: false, tag: 0, data }
}

#[inline(always)]
fn tagged(tag: u64, data: Option<u64>) -> Header {
    Header { tagged: true, tag, data }
}

const ANY_UNTAGGED: Filter<'_> = Filter { tagged: false, tag: 0, ignore: 0, source: None };

#[inline(always)]
fn matching(tag: u64, ignore: u64) -> Filter<'static> {
    Filter { tagged: true, tag, ignore, source: None }
}
