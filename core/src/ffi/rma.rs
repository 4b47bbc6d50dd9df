//! `fi_ops_rma`: every form of call, reduced to a read or a write.

use std::ffi::c_void;

use weft_sys::*;

use super::endpoint::Ep;
use super::required;
use super::transfer::{Context, Descriptors, call, cq_data, entry_points, many, one};
use crate::endpoint::call::Call;
use crate::endpoint::rma::{RmaArgs, RmaKind};
use crate::error::ensure;
use crate::{Provider, Result, Target};

entry_points! {
    impl[P: Provider] Ep<P>, Self, RMA: fi_ops_rma = fi_ops_rma::ENOSYS;

    read: fn fi_read(
        ep, buf: *mut c_void, len: usize, desc: Context, from: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        ep.rma(call(one(buf, len, desc), from, context, ep.send_flags()), remote(RmaKind::Read, at, key))
    }
    readv: fn fi_readv(
        ep, iov: *const iovec, _: Descriptors, count: usize, from: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        let buffers = many::<P>(iov, count)?;
        ep.rma(call(buffers, from, context, ep.send_flags()), remote(RmaKind::Read, at, key))
    }
    readmsg: fn fi_readmsg(ep, msg: *const fi_msg_rma, flags: u64) {
        let (call, remote) = unpack::<P>(required(msg, "msg")?, RmaKind::Read, flags)?;
        ep.rma(call, remote)
    }
    write: fn fi_write(
        ep, buf: *const c_void, len: usize, desc: Context, to: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        ep.rma(call(one(buf, len, desc), to, context, ep.send_flags()), remote(RmaKind::Write, at, key))
    }
    writev: fn fi_writev(
        ep, iov: *const iovec, _: Descriptors, count: usize, to: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        let buffers = many::<P>(iov, count)?;
        ep.rma(call(buffers, to, context, ep.send_flags()), remote(RmaKind::Write, at, key))
    }
    writemsg: fn fi_writemsg(ep, msg: *const fi_msg_rma, flags: u64) {
        let (call, remote) = unpack::<P>(required(msg, "msg")?, RmaKind::Write, flags)?;
        ep.rma(call, remote)
    }
    writedata: fn fi_writedata(
        ep, buf: *const c_void, len: usize, desc: Context, data: u64, to: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        let remote = RmaArgs { data: Some(data), ..remote(RmaKind::Write, at, key) };
        ep.rma(call(one(buf, len, desc), to, context, ep.send_flags()), remote)
    }
    inject: fn fi_inject_write(ep, buf: *const c_void, len: usize, to: fi_addr_t, at: u64, key: u64) {
        let remote = RmaArgs { inject: true, ..remote(RmaKind::Write, at, key) };
        ep.rma(call(one(buf, len, Context::default()), to, Context::default(), FI_INJECT), remote)
    }
    injectdata: fn fi_inject_writedata(
        ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t, at: u64, key: u64
    ) {
        let remote = RmaArgs { data: Some(data), inject: true, ..remote(RmaKind::Write, at, key) };
        ep.rma(call(one(buf, len, Context::default()), to, Context::default(), FI_INJECT), remote)
    }
}

impl<P: Provider> Ep<P> {
    /// # Safety
    ///
    /// With `FI_TRIGGER`, the context is null or an `fi_triggered_context`.
    #[inline(always)]
    pub(super) unsafe fn rma(&self, call: Call<'_>, remote: RmaArgs<'_>) -> Result<()> {
        // SAFETY: with `FI_TRIGGER`, the context is null or an `fi_triggered_context`.
        self.handle.rma(call, remote, unsafe { self.condition(call.flags, call.context) }?)
    }
}

#[inline(always)]
pub(super) fn remote(kind: RmaKind<'_>, offset: u64, key: u64) -> RmaArgs<'_> {
    RmaArgs { kind, target: Target { key, offset }, room: None, data: None, inject: false }
}

/// The only element of a list of remote segments.
///
/// # Safety
///
/// `list` is null or has `count` elements.
pub(super) unsafe fn segment<T: Copy>(list: *const T, count: usize) -> Result<T> {
    ensure!(count == 1, INVAL, "rma_iov_count is {count}; supported: 1");
    // SAFETY: `count` is 1, so `list` is null or has an element.
    unsafe { required(list, "rma_iov") }.copied()
}

/// # Safety
///
/// Each list in `msg` is null or has its count of elements, and the buffers stay valid until the
/// operation completes.
pub(super) unsafe fn unpack<'a, P: Provider>(
    msg: &'a fi_msg_rma,
    kind: RmaKind<'a>,
    flags: u64,
) -> Result<(Call<'a>, RmaArgs<'a>)> {
    // SAFETY: each list in `msg` is null or has its count of elements, and the buffers stay valid
    // until the operation completes.
    unsafe {
        let fi_rma_iov { addr, len, key } = segment(msg.rma_iov, msg.rma_iov_count)?;
        let data = cq_data(flags, msg.data);
        let call = call(many::<P>(msg.msg_iov, msg.iov_count)?, msg.addr, msg.context, flags);
        Ok((call, RmaArgs { room: Some(len), data, ..remote(kind, addr, key) }))
    }
}
