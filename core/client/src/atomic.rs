//! Atomics on remote memory, in every call form. An operand is a start and a count of elements.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use weft_sys::*;

use crate::transfer::posts;
use crate::{Domain, Endpoint, Object, Remote, Result, call};

/// An operation, and the type of its elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "fi_atomic(3) documents these names")]
pub struct Atomic {
    pub datatype: c_uint,
    pub op: c_uint,
}

/// The argument of `fi_atomicmsg` and its kin.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "fi_atomic(3) documents these names")]
pub struct AtomicMessage<'a> {
    pub iov: &'a [fi_ioc],
    pub addr: fi_addr_t,
    pub rma_iov: &'a [fi_rma_ioc],
    pub atomic: Atomic,
    pub context: usize,
    pub data: u64,
}

impl AtomicMessage<'_> {
    /// The C structure.
    #[inline]
    pub fn raw(&self) -> fi_msg_atomic {
        fi_msg_atomic {
            msg_iov: self.iov.as_ptr(),
            desc: null_mut(),
            iov_count: self.iov.len(),
            addr: self.addr,
            rma_iov: self.rma_iov.as_ptr(),
            rma_iov_count: self.rma_iov.len(),
            datatype: self.atomic.datatype,
            op: self.atomic.op,
            context: self.context as _,
            data: self.data,
        }
    }
}

/// Calls that tell how many elements an operation may have, if it is supported.
macro_rules! validities {
    ($($name:ident => $slot:ident;)*) => {$(
        #[doc = concat!("`fi_", stringify!($name), "`: the most elements in one operation.")]
        pub fn $name(&self, Atomic { datatype, op }: Atomic) -> Result<usize> {
            let mut count = 0;
            // SAFETY: the endpoint is open.
            unsafe { call!(self.as_raw() => atomic.$slot(datatype, op, &raw mut count)) }?;
            Ok(count)
        }
    )*};
}

impl Endpoint {
    validities! {
        atomicvalid => writevalid;
        fetch_atomicvalid => readwritevalid;
        compare_atomicvalid => compwritevalid;
    }

    posts! {
        inject_atomic(buf: fi_ioc, to: Remote, what: Atomic) => atomic.inject(
            buf.addr, buf.count, to.peer, to.addr, to.key, what.datatype, what.op
        );
        atomic(buf: fi_ioc, to: Remote, what: Atomic, context: usize) => atomic.write(
            buf.addr, buf.count, null_mut(),
            to.peer, to.addr, to.key, what.datatype, what.op, context as _
        );
        atomicv(iov: &[fi_ioc], to: Remote, what: Atomic, context: usize) => atomic.writev(
            iov.as_ptr(), null_mut(), iov.len(),
            to.peer, to.addr, to.key, what.datatype, what.op, context as _
        );
        atomicmsg(message: &AtomicMessage, flags: u64) => atomic.writemsg(&message.raw(), flags);

        fetch_atomic(
            buf: fi_ioc, result: *mut c_void, to: Remote, what: Atomic, context: usize
        ) => atomic.readwrite(
            buf.addr, buf.count, null_mut(), result, null_mut(),
            to.peer, to.addr, to.key, what.datatype, what.op, context as _
        );
        fetch_atomicv(
            iov: &[fi_ioc], result: &[fi_ioc], to: Remote, what: Atomic, context: usize
        ) => atomic.readwritev(
            iov.as_ptr(), null_mut(), iov.len(),
            result.as_ptr().cast_mut(), null_mut(), result.len(),
            to.peer, to.addr, to.key, what.datatype, what.op, context as _
        );
        fetch_atomicmsg(
            message: &AtomicMessage, result: &[fi_ioc], flags: u64
        ) => atomic.readwritemsg(
            &message.raw(), result.as_ptr().cast_mut(), null_mut(), result.len(), flags
        );

        compare_atomic(
            buf: fi_ioc, compare: *const c_void, result: *mut c_void,
            to: Remote, what: Atomic, context: usize
        ) => atomic.compwrite(
            buf.addr, buf.count, null_mut(), compare, null_mut(), result, null_mut(),
            to.peer, to.addr, to.key, what.datatype, what.op, context as _
        );
        compare_atomicv(
            iov: &[fi_ioc], compare: &[fi_ioc], result: &[fi_ioc],
            to: Remote, what: Atomic, context: usize
        ) => atomic.compwritev(
            iov.as_ptr(), null_mut(), iov.len(),
            compare.as_ptr(), null_mut(), compare.len(),
            result.as_ptr().cast_mut(), null_mut(), result.len(),
            to.peer, to.addr, to.key, what.datatype, what.op, context as _
        );
        compare_atomicmsg(
            message: &AtomicMessage, compare: &[fi_ioc], result: &[fi_ioc], flags: u64
        ) => atomic.compwritemsg(
            &message.raw(), compare.as_ptr(), null_mut(), compare.len(),
            result.as_ptr().cast_mut(), null_mut(), result.len(), flags
        );
    }
}

impl Domain {
    /// `fi_query_atomic`.
    pub fn query_atomic(&self, what: Atomic, flags: u64) -> Result<fi_atomic_attr> {
        let (Atomic { datatype, op }, mut attr) = (what, fi_atomic_attr::default());
        // SAFETY: the domain is open.
        unsafe { call!(self.as_raw() => ops.query_atomic(datatype, op, &raw mut attr, flags)) }?;
        Ok(attr)
    }
}
