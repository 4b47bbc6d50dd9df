//! `fi_ops_atomic`: every form of call, reduced to one request.

use std::ffi::{c_int, c_uint, c_void};
use std::{ptr, slice};

use weft_sys::*;

use super::endpoint::Ep;
use super::rma::{remote, segment, segments};
use super::transfer::{Context, Descriptors, call, cq_data, entry_points, list};
use super::{Out, required, status};
use crate::atomic::{Atomic, Form};
use crate::endpoint::rma::{RmaArgs, RmaKind};
use crate::error::{ensure, ensure_flags, error};
use crate::hmem::table::DEVICE;
use crate::op::iov::{Iov, UserIov};
use crate::worker::counter::Condition;
use crate::{Errno, MAX_IOV, Provider, Result};

entry_points! {
    impl[P: Provider] Ep<P>, Self, ATOMIC: fi_ops_atomic = fi_ops_atomic {
        writevalid: Some(valid::<P, 0>),
        readwritevalid: Some(valid::<P, FI_FETCH_ATOMIC>),
        compwritevalid: Some(valid::<P, FI_COMPARE_ATOMIC>),
        ..fi_ops_atomic::ENOSYS
    };

    write: fn fi_atomic(
        ep, buf: *const c_void, count: usize, desc: Context, to: fi_addr_t, at: u64, key: u64,
        datatype: c_uint, op: c_uint, context: Context
    ) {
        let request = Request::new((to, at, key), (datatype, op), context, ep.send_flags());
        ep.atomic(request, Arrays::base(&[ioc(buf, count)], &desc))
    }
    writev: fn fi_atomicv(
        ep, iov: *const fi_ioc, descs: Descriptors, count: usize, to: fi_addr_t, at: u64, key: u64,
        datatype: c_uint, op: c_uint, context: Context
    ) {
        let request = Request::new((to, at, key), (datatype, op), context, ep.send_flags());
        ep.atomic(request, Arrays::base(list::<P, _>(iov, count)?, descs))
    }
    writemsg: fn fi_atomicmsg(ep, msg: *const fi_msg_atomic, flags: u64) {
        let (request, arrays) = unpack::<P>(required(msg, "msg")?, flags)?;
        ep.atomic(request, arrays)
    }
    inject: fn fi_inject_atomic(
        ep, buf: *const c_void, count: usize, to: fi_addr_t, at: u64, key: u64, datatype: c_uint,
        op: c_uint
    ) {
        let request = Request::new((to, at, key), (datatype, op), Context::default(), FI_INJECT);
        ep.atomic(Request { inject: true, ..request }, Arrays::base(&[ioc(buf, count)], ptr::null()))
    }
    readwrite: fn fi_fetch_atomic(
        ep, buf: *const c_void, count: usize, desc: Context, result: *mut c_void, result_desc: Context,
        to: fi_addr_t, at: u64, key: u64, datatype: c_uint, op: c_uint, context: Context
    ) {
        let request = Request::new((to, at, key), (datatype, op), context, ep.send_flags());
        let [operands, result] = [buf, result].map(|array| [ioc(array, count)]);
        ep.atomic(request, Arrays::base(&operands, &desc).fetch(&result, &result_desc))
    }
    readwritev: fn fi_fetch_atomicv(
        ep, iov: *const fi_ioc, descs: Descriptors, count: usize, result: *mut fi_ioc,
        result_descs: Descriptors, results: usize, to: fi_addr_t, at: u64, key: u64, datatype: c_uint,
        op: c_uint, context: Context
    ) {
        let request = Request::new((to, at, key), (datatype, op), context, ep.send_flags());
        let arrays = Arrays::base(list::<P, _>(iov, count)?, descs);
        ep.atomic(request, arrays.fetch(list::<P, _>(result, results)?, result_descs))
    }
    readwritemsg: fn fi_fetch_atomicmsg(
        ep, msg: *const fi_msg_atomic, result: *mut fi_ioc, result_descs: Descriptors, results: usize,
        flags: u64
    ) {
        let (request, arrays) = unpack::<P>(required(msg, "msg")?, flags)?;
        ep.atomic(request, arrays.fetch(list::<P, _>(result, results)?, result_descs))
    }
    compwrite: fn fi_compare_atomic(
        ep, buf: *const c_void, count: usize, desc: Context, compare: *const c_void,
        compare_desc: Context, result: *mut c_void, result_desc: Context, to: fi_addr_t, at: u64,
        key: u64, datatype: c_uint, op: c_uint, context: Context
    ) {
        let request = Request::new((to, at, key), (datatype, op), context, ep.send_flags());
        let [operands, compare, result] = [buf, compare, result].map(|array| [ioc(array, count)]);
        let arrays = Arrays::base(&operands, &desc).fetch(&result, &result_desc);
        ep.atomic(request, arrays.compare(&compare, &compare_desc))
    }
    compwritev: fn fi_compare_atomicv(
        ep, iov: *const fi_ioc, descs: Descriptors, count: usize, compare: *const fi_ioc,
        compare_descs: Descriptors, compares: usize, result: *mut fi_ioc, result_descs: Descriptors,
        results: usize, to: fi_addr_t, at: u64, key: u64, datatype: c_uint, op: c_uint, context: Context
    ) {
        let request = Request::new((to, at, key), (datatype, op), context, ep.send_flags());
        let arrays = Arrays::base(list::<P, _>(iov, count)?, descs);
        let arrays = arrays.fetch(list::<P, _>(result, results)?, result_descs);
        ep.atomic(request, arrays.compare(list::<P, _>(compare, compares)?, compare_descs))
    }
    compwritemsg: fn fi_compare_atomicmsg(
        ep, msg: *const fi_msg_atomic, compare: *const fi_ioc, compare_descs: Descriptors, compares: usize,
        result: *mut fi_ioc, result_descs: Descriptors, results: usize, flags: u64
    ) {
        let (request, arrays) = unpack::<P>(required(msg, "msg")?, flags)?;
        let arrays = arrays.fetch(list::<P, _>(result, results)?, result_descs);
        ep.atomic(request, arrays.compare(list::<P, _>(compare, compares)?, compare_descs))
    }
}

/// The arguments of an atomic call, except its local arrays.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    peer: fi_addr_t,
    /// Its `count` limits the number of elements.
    target: fi_rma_ioc,
    /// All segments, if there are several. `target` then has their sum.
    several: &'a [fi_rma_ioc],
    datatype: c_uint,
    op: c_uint,
    pub(super) context: Context,
    flags: u64,
    data: Option<u64>,
    inject: bool,
}

impl Request<'_> {
    fn new(
        (peer, addr, key): (fi_addr_t, u64, u64),
        (datatype, op): (c_uint, c_uint),
        context: Context,
        flags: u64,
    ) -> Self {
        let target = fi_rma_ioc { addr, count: usize::MAX, key };
        Self { peer, target, several: &[], datatype, op, context, flags, data: None, inject: false }
    }
}

/// The local arrays of a call, each in at most [`MAX_IOV`] pieces.
#[derive(Clone, Copy)]
pub(super) struct Arrays<'a> {
    form: Form,
    inputs: [&'a [fi_ioc]; 2],
    result: &'a [fi_ioc],
    /// The descriptors of both inputs, and of the result.
    descs: [*const Context; 3],
}

impl<'a> Arrays<'a> {
    fn base(operands: &'a [fi_ioc], descs: *const Context) -> Self {
        let descs = [descs, ptr::null(), ptr::null()];
        Self { form: Form::Base, inputs: [operands, &[]], result: &[], descs }
    }

    pub(super) fn fetch(mut self, result: &'a [fi_ioc], descs: *const Context) -> Self {
        (self.form, self.result, self.descs[2]) = (Form::Fetch, result, descs);
        self
    }

    pub(super) fn compare(mut self, compare: &'a [fi_ioc], descs: *const Context) -> Self {
        (self.form, self.inputs[1], self.descs[1]) = (Form::Compare, compare, descs);
        self
    }

    /// Refuses device memory. Only with `FI_HMEM` may the descriptors be read.
    ///
    /// # Safety
    ///
    /// Each list of descriptors is null, or has one for each piece of its array.
    #[cold]
    unsafe fn ensure_host(&self) -> Result<()> {
        for (array, descs) in [self.inputs[0], self.inputs[1], self.result].iter().zip(self.descs) {
            // SAFETY: the list is not null, so it has that many.
            let on_device = |n| unsafe { *descs.add(n) }.addr() >= DEVICE;
            let in_host = descs.is_null() || !(0..array.len()).any(on_device);
            ensure!(
                in_host,
                OPNOTSUPP,
                "the arrays of an atomic operation cannot be in device memory"
            );
        }
        Ok(())
    }
}

fn ioc(array: *const c_void, count: usize) -> fi_ioc {
    fi_ioc { addr: array.cast_mut(), count }
}

/// # Safety
///
/// Each list in `msg` is null or has its count of elements.
pub(super) unsafe fn unpack<P: Provider>(
    msg: &fi_msg_atomic,
    flags: u64,
) -> Result<(Request<'_>, Arrays<'_>)> {
    let &fi_msg_atomic { addr: peer, datatype, op, context, .. } = msg;
    let data = cq_data(flags, msg.data);
    // SAFETY: each list in `msg` is null or has its count of elements. A read has no operands, so its
    // list is not touched.
    let (targets, operands) = unsafe {
        let count = if op == FI_ATOMIC_READ { 0 } else { msg.iov_count };
        (segments(msg.rma_iov, msg.rma_iov_count)?, list::<P, _>(msg.msg_iov, count)?)
    };
    let count = targets.iter().fold(0, |sum, it| it.count.saturating_add(sum));
    let target = fi_rma_ioc { count, ..targets[0] };
    let several = if targets.len() > 1 { targets } else { &[] };
    let request =
        Request { peer, target, several, datatype, op, context, flags, data, inject: false };
    Ok((request, Arrays::base(operands, msg.desc)))
}

/// Converts the `fi_ioc`s of `arrays` to iovecs in `room`. Each array must have `count` elements.
fn in_bytes<'a>(
    arrays: &[&[fi_ioc]],
    (count, size): (usize, usize),
    room: &'a mut [iovec],
) -> Result<Iov<'a>> {
    let mut used = 0;
    for array in arrays {
        let other = elements(array);
        ensure!(other == count, INVAL, "one array has {count} elements, and another {other}");
        for piece in *array {
            room[used] = iovec { iov_base: piece.addr, iov_len: piece.count * size };
            used += 1;
        }
    }
    Ok(Iov::Many(&room[..used], ptr::null_mut()))
}

fn elements(array: &[fi_ioc]) -> usize {
    array.iter().fold(0, |sum, piece| sum.saturating_add(piece.count))
}

impl<P: Provider> Ep<P> {
    /// # Safety
    ///
    /// As for [`condition`](Self::condition), and for [`atomic_when`](Self::atomic_when).
    #[inline(never)]
    unsafe fn atomic(&self, request: Request<'_>, arrays: Arrays<'_>) -> Result<()> {
        // SAFETY: with `FI_TRIGGER` the context is null or an `fi_triggered_context`, and the arrays
        // stay valid until the operation completes.
        unsafe {
            let after = self.condition(request.flags, request.context.expose_provenance())?;
            self.atomic_when(request, arrays, after)
        }
    }

    /// # Safety
    ///
    /// The arrays stay valid until the operation completes.
    #[inline]
    pub(super) unsafe fn atomic_when(
        &self,
        request: Request<'_>,
        arrays @ Arrays { form, inputs, result, .. }: Arrays<'_>,
        after: Option<Condition<'_, P>>,
    ) -> Result<()> {
        if self.domain.devices().is_some() {
            // SAFETY: under `FI_MR_HMEM`, the program passes a descriptor for each piece, or no list.
            unsafe { arrays.ensure_host() }?;
        }
        let Request { peer, target, several, datatype, op, context, flags, data, inject } = request;
        let atomic = Atomic::new(form, datatype, op).ok_or_else(|| {
            error!(OPNOTSUPP, "there is no {form:?} atomic operation {op} on datatype {datatype}")
        })?;
        let count = elements(if atomic.inputs() == 0 { result } else { inputs[0] });
        let limit = atomic.max_count(P::CAPABILITIES.max_atomic_size);
        ensure!(count <= limit, MSGSIZE, "{count} elements exceed the operation's limit, {limit}");
        ensure!(count <= target.count, INVAL, "rma_iov is shorter than {count} elements");

        let shape = (count, atomic.size());
        let mut room = [iovec { iov_base: Context::default(), iov_len: 0 }; 3 * MAX_IOV];
        let (input_room, result_room) = room.split_at_mut(2 * MAX_IOV);
        let operands = in_bytes(&inputs[..atomic.inputs()], shape, input_room)?;
        let result =
            (form != Form::Base).then(|| in_bytes(slice::from_ref(&result), shape, result_room));
        // SAFETY: the iovecs cover exactly the arrays, which stay valid until the operation
        // completes.
        let (call, result) = unsafe {
            (call(operands, peer, context, flags), result.transpose()?.map(|it| UserIov::new(it)))
        };
        let remote = remote(RmaKind::Atomic(atomic, result), target.addr, target.key);
        let remote = RmaArgs { data, inject, ..remote };
        if several.is_empty() {
            return self.handle.rma(call, remote, after);
        }
        let sized = |it: &fi_rma_ioc| segment(it.addr, it.key, it.count.min(count) * atomic.size());
        self.handle.rma_in_segments(call, remote, &Vec::from_iter(several.iter().map(sized)), after)
    }
}

/// Programs query every operation, so an unsupported one is not logged.
fn limits<P: Provider>(datatype: c_uint, op: c_uint, flags: u64) -> Result<fi_atomic_attr> {
    ensure_flags(flags, FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC | FI_TAGGED)?;
    let form = match flags & !FI_TAGGED {
        0 => Form::Base,
        FI_FETCH_ATOMIC => Form::Fetch,
        FI_COMPARE_ATOMIC => Form::Compare,
        _ => {
            return Err(error!(
                BADFLAGS,
                "FI_FETCH_ATOMIC and FI_COMPARE_ATOMIC exclude each other"
            ));
        }
    };
    let atomic = Atomic::new(form, datatype, op).filter(|_| flags & FI_TAGGED == 0);
    let describe = |atomic: Atomic| fi_atomic_attr {
        count: atomic.max_count(P::CAPABILITIES.max_atomic_size),
        size: atomic.size(),
    };
    Ok(atomic.map(describe).filter(|attr| attr.count > 0).ok_or(Errno::OPNOTSUPP)?)
}

unsafe extern "C" fn valid<P: Provider, const FLAGS: u64>(
    _ep: *mut fid_ep,
    datatype: c_uint,
    op: c_uint,
    count: *mut usize,
) -> c_int {
    status("fi_atomicvalid", || {
        // SAFETY: `count` is null or writable.
        let out = unsafe { Out::new(count, "count") }?;
        limits::<P>(datatype, op, FLAGS).map(|attr| out.set(attr.count))
    })
}

pub(super) unsafe extern "C" fn query<P: Provider>(
    _domain: *mut fid_domain,
    datatype: c_uint,
    op: c_uint,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    status("fi_query_atomic", || {
        // SAFETY: `attr` is null or writable.
        let out = unsafe { Out::new(attr, "attr") }?;
        limits::<P>(datatype, op, flags).map(|attr| out.set(attr))
    })
}
