//! `fi_ops_msg` and `fi_ops_tagged`: every form of call, reduced to an inject, a send or a receive.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

use weft_sys::*;

use super::domain::Domain;
use super::endpoint::Ep;
use super::object::Class;
use super::{array, required, table};
use crate::endpoint::call::Call;
use crate::endpoint::limits::ensure_injectable;
use crate::error::{cold, ensure};
use crate::hmem::table::DEVICE;
use crate::op::iov::{Iov, UserIov};
use crate::{Filter, Header, Provider, Result};

pub(super) type Context = *mut c_void;
pub(super) type Descriptors = *mut *mut c_void;

/// Declares a table of the class `$class`, and its entry points. Each body is given the object as its
/// first argument. The slots that are not named come from `$rest`.
macro_rules! entry_points {
    (impl[$($generics:tt)*] $owner:ty, $class:ty, $table:ident: $ops:ident = $rest:expr; $(
        $slot:ident: fn $name:ident($ep:ident $(, $arg:tt: $ty:ty)*) $body:block
    )*) => {
        impl<$($generics)*> $owner {
            #[allow(clippy::needless_update, reason = "the size comes from the rest")]
            pub(super) const $table: $ops = $ops { $($slot: Some(Self::$name),)* ..$rest };
            $(
                #[inline(never)]
                pub(super) unsafe extern "C" fn $name($ep: *mut fid_ep $(, $arg: $ty)*) -> isize {
                    super::counted(stringify!($name), #[inline(always)] move || {
                        // SAFETY: `$ep` is an open `$class`. Each pointer is null or has the length
                        // beside it, and data buffers stay valid until the operation completes. With
                        // `FI_TRIGGER`, the context is null or an `fi_triggered_context`.
                        unsafe {
                            let $ep = super::object::Object::<$class>::of($ep);
                            $body.map(|()| 0)
                        }
                    })
                }
            )*
        }
    };
}

pub(super) use entry_points;

/// An object that receives are posted to: an endpoint, or a shared receive context.
pub(super) trait Receiver: Class {
    type Provider: Provider;

    fn domain(&self) -> &Domain<Self::Provider>;

    /// The default `op_flags`, for calls that have no `flags` argument.
    fn recv_flags(&self) -> u64;

    /// # Safety
    ///
    /// With `FI_TRIGGER`, the context is null or an `fi_triggered_context`.
    unsafe fn recv(&self, call: Call<'_>, filter: Filter<'static>) -> Result<()>;
}

/// The tables of a [`Receiver`] that cannot send.
pub(super) struct Receives<T>(PhantomData<T>);

/// The default flags that apply to a receive of each kind. Masking by a constant lets the compiler
/// drop the checks for all other flags.
pub(super) const TAGGED_FLAGS: u64 = FI_COMPLETION | FI_TRIGGER;
pub(super) const MSG_FLAGS: u64 = TAGGED_FLAGS | FI_MULTI_RECV;

entry_points! {
    impl[T: Receiver] Receives<T>, T, MSG: fi_ops_msg = fi_ops_msg::ENOSYS;

    recv: fn fi_recv(ep, buf: *mut c_void, len: usize, desc: Context, from: fi_addr_t, context: Context) {
        ep.recv(call(one(buf, len, desc), from, context, ep.recv_flags() & MSG_FLAGS), ANY_UNTAGGED)
    }
    recvv: fn fi_recvv(ep, iov: *const iovec, descs: Descriptors, count: usize, from: fi_addr_t, context: Context) {
        let buffers = many(ep.domain(), iov, descs, count)?;
        ep.recv(call(buffers, from, context, ep.recv_flags() & MSG_FLAGS), ANY_UNTAGGED)
    }
    recvmsg: fn fi_recvmsg(ep, msg: *const fi_msg, flags: u64) {
        let msg = required(msg, "msg")?;
        let buffers = many(ep.domain(), msg.msg_iov, msg.desc, msg.iov_count)?;
        ep.recv(call(buffers, msg.addr, msg.context, flags), ANY_UNTAGGED)
    }
}

entry_points! {
    impl[T: Receiver] Receives<T>, T, TAGGED: fi_ops_tagged = fi_ops_tagged::ENOSYS;

    recv: fn fi_trecv(
        ep, buf: *mut c_void, len: usize, desc: Context, from: fi_addr_t, tag: u64, ignore: u64,
        context: Context
    ) {
        let flags = ep.recv_flags() & TAGGED_FLAGS;
        ep.recv(call(one(buf, len, desc), from, context, flags), matching(tag, ignore))
    }
    recvv: fn fi_trecvv(
        ep, iov: *const iovec, descs: Descriptors, count: usize, from: fi_addr_t, tag: u64, ignore: u64,
        context: Context
    ) {
        let buffers = many(ep.domain(), iov, descs, count)?;
        ep.recv(call(buffers, from, context, ep.recv_flags() & TAGGED_FLAGS), matching(tag, ignore))
    }
    recvmsg: fn fi_trecvmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        let msg = required(msg, "msg")?;
        // A peek or a discard receives no data, so its buffers are ignored and may be invalid.
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { msg.iov_count } else { 0 };
        let buffers = many(ep.domain(), msg.msg_iov, msg.desc, count)?;
        ep.recv(call(buffers, msg.addr, msg.context, flags), matching(msg.tag, msg.ignore))
    }
}

entry_points! {
    impl[P: Provider] Ep<P>, Self, SEND_MSG: fi_ops_msg = fi_ops_msg::ENOSYS;

    send: fn fi_send(ep, buf: *const c_void, len: usize, desc: Context, to: fi_addr_t, context: Context) {
        ep.send(call(one(buf, len, desc), to, context, ep.send_flags()), untagged(None))
    }
    sendv: fn fi_sendv(ep, iov: *const iovec, descs: Descriptors, count: usize, to: fi_addr_t, context: Context) {
        ep.send(call(many(ep.domain, iov, descs, count)?, to, context, ep.send_flags()), untagged(None))
    }
    sendmsg: fn fi_sendmsg(ep, msg: *const fi_msg, flags: u64) {
        let msg = required(msg, "msg")?;
        let buffers = many(ep.domain, msg.msg_iov, msg.desc, msg.iov_count)?;
        let header = untagged(cq_data(flags, msg.data));
        ep.send(call(buffers, msg.addr, msg.context, flags), header)
    }
    senddata: fn fi_senddata(
        ep, buf: *const c_void, len: usize, desc: Context, data: u64, to: fi_addr_t, context: Context
    ) {
        ep.send(call(one(buf, len, desc), to, context, ep.send_flags()), untagged(Some(data)))
    }
    inject: fn fi_inject(ep, buf: *const c_void, len: usize, to: fi_addr_t) {
        ep.handle.inject(to, untagged(None), payload::<P>(buf, len)?)
    }
    injectdata: fn fi_injectdata(ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t) {
        ep.handle.inject(to, untagged(Some(data)), payload::<P>(buf, len)?)
    }
}

entry_points! {
    impl[P: Provider] Ep<P>, Self, SEND_TAGGED: fi_ops_tagged = fi_ops_tagged::ENOSYS;

    send: fn fi_tsend(
        ep, buf: *const c_void, len: usize, desc: Context, to: fi_addr_t, tag: u64, context: Context
    ) {
        ep.send(call(one(buf, len, desc), to, context, ep.send_flags()), tagged(tag, None))
    }
    sendv: fn fi_tsendv(
        ep, iov: *const iovec, descs: Descriptors, count: usize, to: fi_addr_t, tag: u64, context: Context
    ) {
        ep.send(call(many(ep.domain, iov, descs, count)?, to, context, ep.send_flags()), tagged(tag, None))
    }
    sendmsg: fn fi_tsendmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        let msg = required(msg, "msg")?;
        let buffers = many(ep.domain, msg.msg_iov, msg.desc, msg.iov_count)?;
        let header = tagged(msg.tag, cq_data(flags, msg.data));
        ep.send(call(buffers, msg.addr, msg.context, flags), header)
    }
    senddata: fn fi_tsenddata(
        ep, buf: *const c_void, len: usize, desc: Context, data: u64, to: fi_addr_t, tag: u64,
        context: Context
    ) {
        ep.send(call(one(buf, len, desc), to, context, ep.send_flags()), tagged(tag, Some(data)))
    }
    inject: fn fi_tinject(ep, buf: *const c_void, len: usize, to: fi_addr_t, tag: u64) {
        ep.handle.inject(to, tagged(tag, None), payload::<P>(buf, len)?)
    }
    injectdata: fn fi_tinjectdata(ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        ep.handle.inject(to, tagged(tag, Some(data)), payload::<P>(buf, len)?)
    }
}

impl<P: Provider> Ep<P> {
    /// The tables of an endpoint that has these sides.
    pub(super) fn message_tables(sides: u64) -> (*mut fi_ops_msg, *mut fi_ops_tagged) {
        macro_rules! pick {
            ($ops:ident, $tx:expr, $rx:expr) => {
                table(match sides {
                    FI_TRANSMIT => &$tx,
                    FI_RECV => &$rx,
                    _ => &const { $ops { recv: $rx.recv, recvv: $rx.recvv, recvmsg: $rx.recvmsg, ..$tx } },
                })
            };
        }
        let msg = pick!(fi_ops_msg, Self::TX_MSG, Self::RX_MSG);
        (msg, pick!(fi_ops_tagged, Self::TX_TAGGED, Self::RX_TAGGED))
    }

    /// The default `op_flags`, for calls that have no `flags` argument.
    #[inline(always)]
    pub(super) fn send_flags(&self) -> u64 {
        self.tx_flags.load(Relaxed)
    }

    /// # Safety
    ///
    /// With `FI_TRIGGER`, the context is null or an `fi_triggered_context`.
    #[inline(always)]
    unsafe fn send(&self, call: Call<'_>, header: Header) -> Result<()> {
        if let Some(result) = self.handle.send_plain(call, header) {
            return result;
        }
        cold(move || {
            // SAFETY: with `FI_TRIGGER`, the context is null or an `fi_triggered_context`.
            let after = unsafe { self.condition(call.flags, call.context) }?;
            self.handle.send(call, header, after)
        })
    }
}

impl<P: Provider> Receiver for Ep<P> {
    type Provider = P;

    #[inline(always)]
    fn domain(&self) -> &Domain<P> {
        self.domain
    }

    #[inline(always)]
    fn recv_flags(&self) -> u64 {
        self.rx_flags.load(Relaxed)
    }

    #[inline(always)]
    unsafe fn recv(&self, call: Call<'_>, filter: Filter<'static>) -> Result<()> {
        if let Some(result) = self.handle.recv_plain(call, filter) {
            return result;
        }
        cold(move || {
            // SAFETY: with `FI_TRIGGER`, the context is null or an `fi_triggered_context`.
            let after = unsafe { self.condition(call.flags, call.context) }?;
            self.handle.recv(call, filter, after)
        })
    }
}

/// # Safety
///
/// As for [`UserIov::new`].
#[inline(always)]
pub(super) unsafe fn call(iov: Iov<'_>, peer: fi_addr_t, context: Context, flags: u64) -> Call<'_> {
    // SAFETY: the buffers stay valid until the operation ends.
    let buffers = unsafe { UserIov::new(iov) };
    Call { buffers, peer, context: context.expose_provenance(), flags }
}

#[inline(always)]
pub(super) fn one<'a>(buf: *const c_void, len: usize, desc: Context) -> Iov<'a> {
    Iov::One { base: buf.cast(), len, desc: desc.addr() }
}

/// # Safety
///
/// `iov` is null, or has `count` elements if that is within the limit.
#[inline(always)]
pub(super) unsafe fn list<'a, P: Provider, T>(iov: *const T, count: usize) -> Result<&'a [T]> {
    let limit = P::CAPABILITIES.iov_limit;
    ensure!(count <= limit, INVAL, "{count} buffers exceed iov_limit, {limit}");
    // SAFETY: `count` is within the limit, so `iov` is null or has that many elements.
    unsafe { array(iov, count, "iov") }
}

/// # Safety
///
/// `iov` is null, or has `count` elements if that is within the limit. So has `descs`, if the domain
/// [reads them](Domain::reads_descriptors).
#[inline(always)]
pub(super) unsafe fn many<'a, P: Provider>(
    domain: &Domain<P>,
    iov: *const iovec,
    descs: Descriptors,
    count: usize,
) -> Result<Iov<'a>> {
    // SAFETY: `iov` is null, or has `count` elements if that is within the limit.
    Ok(match unsafe { list::<P, _>(iov, count) }? {
        // Open MPI's `MPI_Mrecv` gives a device's descriptor in place of the list. No address is so high.
        [only] if descs.addr() >= DEVICE => one(only.iov_base, only.iov_len, descs.cast()),
        [only] if !descs.is_null() && domain.reads_descriptors() => {
            // SAFETY: this program's list has a descriptor for each buffer.
            one(only.iov_base, only.iov_len, unsafe { *descs })
        }
        iov => Iov::Many(iov, descs),
    })
}

/// # Safety
///
/// `buf` is null, or has `len` bytes if that is within the limit.
#[inline(always)]
unsafe fn payload<'a, P: Provider>(buf: *const c_void, len: usize) -> Result<&'a [u8]> {
    ensure_injectable(len, P::CAPABILITIES.inject_size)?;
    // SAFETY: `len` is within `inject_size`, so `buf` is null or has that many bytes.
    unsafe { array(buf.cast(), len, "buf") }
}

/// The remote CQ data of a message, which counts only if `flags` say so.
#[inline(always)]
pub(super) fn cq_data(flags: u64, data: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

#[inline(always)]
pub(super) fn untagged(data: Option<u64>) -> Header {
    Header { tagged: false, tag: 0, data }
}

#[inline(always)]
pub(super) fn tagged(tag: u64, data: Option<u64>) -> Header {
    Header { tagged: true, tag, data }
}

pub(super) const ANY_UNTAGGED: Filter<'_> =
    Filter { tagged: false, tag: 0, ignore: 0, source: None };

#[inline(always)]
pub(super) fn matching(tag: u64, ignore: u64) -> Filter<'static> {
    Filter { tagged: true, tag, ignore, source: None }
}
