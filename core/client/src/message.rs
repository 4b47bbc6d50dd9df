//! Untagged and tagged messages, in every call form.

use std::ptr::null_mut;

use weft_sys::*;

use crate::transfer::{described_posts, injects};
use crate::{Endpoint, Object, Result, call};

/// The argument of the `*msg` calls. Untagged calls ignore `tag` and `ignore`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "fi_tagged(3) documents these names")]
pub struct Message<'a> {
    pub iov: &'a [iovec],
    pub addr: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub context: usize,
    pub data: u64,
}

impl Default for Message<'_> {
    fn default() -> Self {
        Self { iov: &[], addr: FI_ADDR_UNSPEC, tag: 0, ignore: 0, context: 0, data: 0 }
    }
}

impl Message<'_> {
    /// The C structure of the untagged calls.
    #[inline]
    pub fn untagged(&self) -> fi_msg {
        let fi_msg_tagged { msg_iov, desc, iov_count, addr, context, data, .. } = self.tagged();
        fi_msg { msg_iov, desc, iov_count, addr, context, data }
    }

    /// The C structure of the tagged calls.
    #[inline]
    pub fn tagged(&self) -> fi_msg_tagged {
        let Self { iov, addr, tag, ignore, context, data } = *self;
        let (msg_iov, iov_count, context) = (iov.as_ptr(), iov.len(), context as _);
        fi_msg_tagged { msg_iov, desc: null_mut(), iov_count, addr, tag, ignore, context, data }
    }
}

impl Endpoint {
    injects! {
        inject(dest: fi_addr_t) => msg.inject(dest);
        injectdata(data: u64, dest: fi_addr_t) => msg.injectdata(data, dest);
        tinject(dest: fi_addr_t, tag: u64) => tagged.inject(dest, tag);
        tinjectdata(data: u64, dest: fi_addr_t, tag: u64) => tagged.injectdata(data, dest, tag);
    }
}

described_posts! {
    |desc, descs|

    send(buf: *const [u8], dest: fi_addr_t, context: usize)
        => msg.send(buf.cast(), buf.len(), desc, dest, context as _);
    sendv(iov: &[iovec], dest: fi_addr_t, context: usize)
        => msg.sendv(iov.as_ptr(), descs, iov.len(), dest, context as _);
    sendmsg(message: &Message, flags: u64)
        => msg.sendmsg(&fi_msg { desc: descs, ..message.untagged() }, flags);
    senddata(buf: *const [u8], data: u64, dest: fi_addr_t, context: usize)
        => msg.senddata(buf.cast(), buf.len(), desc, data, dest, context as _);
    recv(buf: *mut [u8], src: fi_addr_t, context: usize)
        => msg.recv(buf.cast(), buf.len(), desc, src, context as _);
    recvv(iov: &[iovec], src: fi_addr_t, context: usize)
        => msg.recvv(iov.as_ptr(), descs, iov.len(), src, context as _);
    recvmsg(message: &Message, flags: u64)
        => msg.recvmsg(&fi_msg { desc: descs, ..message.untagged() }, flags);

    tsend(buf: *const [u8], dest: fi_addr_t, tag: u64, context: usize)
        => tagged.send(buf.cast(), buf.len(), desc, dest, tag, context as _);
    tsendv(iov: &[iovec], dest: fi_addr_t, tag: u64, context: usize)
        => tagged.sendv(iov.as_ptr(), descs, iov.len(), dest, tag, context as _);
    tsendmsg(message: &Message, flags: u64)
        => tagged.sendmsg(&fi_msg_tagged { desc: descs, ..message.tagged() }, flags);
    tsenddata(buf: *const [u8], data: u64, dest: fi_addr_t, tag: u64, context: usize)
        => tagged.senddata(buf.cast(), buf.len(), desc, data, dest, tag, context as _);
    trecv(buf: *mut [u8], src: fi_addr_t, tag: u64, ignore: u64, context: usize)
        => tagged.recv(buf.cast(), buf.len(), desc, src, tag, ignore, context as _);
    trecvv(iov: &[iovec], src: fi_addr_t, tag: u64, ignore: u64, context: usize)
        => tagged.recvv(iov.as_ptr(), descs, iov.len(), src, tag, ignore, context as _);
    trecvmsg(message: &Message, flags: u64)
        => tagged.recvmsg(&fi_msg_tagged { desc: descs, ..message.tagged() }, flags);
}
