//! Reads and writes of remote memory, in every call form.

use std::ptr::null_mut;

use weft_sys::*;

use crate::transfer::{described_posts, injects};
use crate::{Endpoint, Object, Result, call};

/// A place in a peer's memory region.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// The endpoint whose domain has the region.
    pub peer: fi_addr_t,
    /// An offset, or with `FI_MR_VIRT_ADDR` a virtual address.
    pub addr: u64,
    /// The region's key.
    pub key: u64,
}

/// The argument of `fi_readmsg` and `fi_writemsg`.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "fi_rma(3) documents these names")]
pub struct RmaMessage<'a> {
    pub iov: &'a [iovec],
    pub addr: fi_addr_t,
    pub rma_iov: &'a [fi_rma_iov],
    pub context: usize,
    pub data: u64,
}

impl RmaMessage<'_> {
    /// The C structure.
    #[inline]
    pub fn raw(&self) -> fi_msg_rma {
        fi_msg_rma {
            msg_iov: self.iov.as_ptr(),
            desc: null_mut(),
            iov_count: self.iov.len(),
            addr: self.addr,
            rma_iov: self.rma_iov.as_ptr(),
            rma_iov_count: self.rma_iov.len(),
            context: self.context as _,
            data: self.data,
        }
    }
}

impl Endpoint {
    injects! {
        inject_write(to: Remote) => rma.inject(to.peer, to.addr, to.key);
        inject_writedata(data: u64, to: Remote) => rma.injectdata(data, to.peer, to.addr, to.key);
    }
}

described_posts! {
    |desc, descs|

    read(buf: *mut [u8], from: Remote, context: usize) => rma.read(
        buf.cast(), buf.len(), desc, from.peer, from.addr, from.key, context as _
    );
    readv(iov: &[iovec], from: Remote, context: usize) => rma.readv(
        iov.as_ptr(), descs, iov.len(), from.peer, from.addr, from.key, context as _
    );
    readmsg(message: &RmaMessage, flags: u64) => rma.readmsg(&fi_msg_rma { desc: descs, ..message.raw() }, flags);

    write(buf: *const [u8], to: Remote, context: usize) => rma.write(
        buf.cast(), buf.len(), desc, to.peer, to.addr, to.key, context as _
    );
    writev(iov: &[iovec], to: Remote, context: usize) => rma.writev(
        iov.as_ptr(), descs, iov.len(), to.peer, to.addr, to.key, context as _
    );
    writemsg(message: &RmaMessage, flags: u64) => rma.writemsg(&fi_msg_rma { desc: descs, ..message.raw() }, flags);
    writedata(buf: *const [u8], data: u64, to: Remote, context: usize) => rma.writedata(
        buf.cast(), buf.len(), desc, data, to.peer, to.addr, to.key, context as _
    );
}
