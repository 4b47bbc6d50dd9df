//! The provider's one unsafe step: it lets an RDMA device reach a region of the program's.

#![allow(unsafe_code)]

use weft_transport::{Lease, Registration};

pub(crate) fn lease(lease: weft_core::Lease) -> Lease {
    let registration = Registration(lease.id);
    // SAFETY: the transport only registers the bytes' address with its device. The endpoint passes
    // `forget_region` on to its context, which deregisters them before it returns, as its close does.
    Lease { registration, bytes: unsafe { lease.into_bytes() } }
}
