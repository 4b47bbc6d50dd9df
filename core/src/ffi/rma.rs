//! `fi_ops_rma`: every form of call, reduced to a read or a write.

use std::ffi::c_void;
use std::slice;

use weft_sys::*;

use super::endpoint::Ep;
use super::required;
use super::transfer::{Context, Descriptors, call, cq_data, entry_points, many, one};
use crate::endpoint::call::Call;
use crate::endpoint::rma::{RmaArgs, RmaKind};
use crate::endpoint::segments::Segment;
use crate::error::ensure;
use crate::worker::counter::Condition;
use crate::{MAX_IOV, Provider, Result, Target};

entry_points! {
    impl[P: Provider] Ep<P>, Self, RMA: fi_ops_rma = fi_ops_rma::ENOSYS;

    read: fn fi_read(
        ep, buf: *mut c_void, len: usize, desc: Context, from: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        ep.rma(call(one(buf, len, desc), from, context, ep.send_flags()), remote(RmaKind::Read, at, key))
    }
    readv: fn fi_readv(
        ep, iov: *const iovec, descs: Descriptors, count: usize, from: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        let buffers = many(ep.domain, iov, descs, count)?;
        ep.rma(call(buffers, from, context, ep.send_flags()), remote(RmaKind::Read, at, key))
    }
    readmsg: fn fi_readmsg(ep, msg: *const fi_msg_rma, flags: u64) {
        let msg = required(msg, "msg")?;
        ep.rma_msg(msg, RmaKind::Read, flags, ep.condition(flags, msg.context.expose_provenance())?)
    }
    write: fn fi_write(
        ep, buf: *const c_void, len: usize, desc: Context, to: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        ep.rma(call(one(buf, len, desc), to, context, ep.send_flags()), remote(RmaKind::Write, at, key))
    }
    writev: fn fi_writev(
        ep, iov: *const iovec, descs: Descriptors, count: usize, to: fi_addr_t, at: u64, key: u64,
        context: Context
    ) {
        let buffers = many(ep.domain, iov, descs, count)?;
        ep.rma(call(buffers, to, context, ep.send_flags()), remote(RmaKind::Write, at, key))
    }
    writemsg: fn fi_writemsg(ep, msg: *const fi_msg_rma, flags: u64) {
        let msg = required(msg, "msg")?;
        ep.rma_msg(msg, RmaKind::Write, flags, ep.condition(flags, msg.context.expose_provenance())?)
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

    /// # Safety
    ///
    /// Each list in `msg` is null or has its count of elements, and the buffers stay valid until the
    /// operation completes.
    #[inline]
    pub(super) unsafe fn rma_msg(
        &self,
        msg: &fi_msg_rma,
        kind: RmaKind<'_>,
        flags: u64,
        after: Option<Condition<'_, P>>,
    ) -> Result<()> {
        // SAFETY: each list in `msg` is null or has its count of elements, and the buffers stay
        // valid until the operation completes.
        let (call, list) = unsafe {
            let call = call(
                many(self.domain, msg.msg_iov, msg.desc, msg.iov_count)?,
                msg.addr,
                msg.context,
                flags,
            );
            (call, segments(msg.rma_iov, msg.rma_iov_count)?)
        };
        let room = list.iter().fold(0, |sum, it| it.len.saturating_add(sum));
        let first = remote(kind, list[0].addr, list[0].key);
        let remote = RmaArgs { room: Some(room), data: cq_data(flags, msg.data), ..first };
        if list.len() == 1 {
            return self.handle.rma(call, remote, after);
        }
        let list = Vec::from_iter(list.iter().map(|it| segment(it.addr, it.key, it.len)));
        self.handle.rma_in_segments(call, remote, &list, after)
    }
}

#[inline(always)]
pub(super) fn remote(kind: RmaKind<'_>, offset: u64, key: u64) -> RmaArgs<'_> {
    RmaArgs { kind, target: Target { key, offset }, room: None, data: None, inject: false }
}

pub(super) fn segment(offset: u64, key: u64, len: usize) -> Segment {
    Segment { target: Target { key, offset }, len }
}

/// A list of remote segments, which is not empty.
///
/// # Safety
///
/// `list` is null or has `count` elements.
pub(super) unsafe fn segments<'a, T>(list: *const T, count: usize) -> Result<&'a [T]> {
    let fits = (1..=MAX_IOV).contains(&count);
    ensure!(fits, INVAL, "rma_iov_count is {count}; supported: 1 to {MAX_IOV}");
    ensure!(!list.is_null(), INVAL, "rma_iov is null");
    // SAFETY: `list` is not null, so it has `count` elements.
    Ok(unsafe { slice::from_raw_parts(list, count) })
}
