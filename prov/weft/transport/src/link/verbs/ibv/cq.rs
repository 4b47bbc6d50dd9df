//! Completion queues (CQs), and the channel that tells of their news.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use rdma_sys::*;

use super::library::Library;
use super::{Device, Handle, RegisteredBuffer, VerbsError, check};

/// Set in the `wr_id` of a receive, since a failed work completion has no valid opcode.
pub(super) const RECEIVE: u64 = 1 << 63;

/// Set in the `wr_id` of a [ping](super::QueuePair::ping).
pub(super) const PING: u64 = 1 << 62;

/// The most completions in one call.
const BATCH: usize = 16;

/// Proof that the device has finished a QP's send queue up to this `wr_id`.
pub(crate) struct Finished(u64);

impl Finished {
    pub(super) fn count(&self) -> u64 {
        self.0 & !PING
    }

    pub(crate) fn is_ping(&self) -> bool {
        self.0 & PING != 0
    }
}

/// Why a work request has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub(crate) cause: &'static str,
    /// Whether the peer's device has refused a key or a range.
    pub(crate) is_denied: bool,
}

impl From<&'static str> for Failure {
    fn from(cause: &'static str) -> Self {
        Self { cause, is_denied: false }
    }
}

pub(crate) enum WorkCompletion {
    Received {
        buffer: RegisteredBuffer,
        len: usize,
        immediate: u32,
    },
    Sent(Finished),
    /// The QP has failed, with the send that was flushed or failed, if it was one.
    Failed(Option<Finished>, Failure),
}

impl WorkCompletion {
    pub(crate) fn into_buffer(self) -> Option<RegisteredBuffer> {
        if let Self::Received { buffer, .. } = self { Some(buffer) } else { None }
    }
}

/// An entry of a CQ.
pub(super) enum Entry {
    Send(Finished, Result<(), Failure>),
    /// Its `wr_id` without [`RECEIVE`], and the length and immediate data of what has arrived.
    Receive(usize, Result<(usize, u32), Failure>),
}

/// Readable once a work completion has entered one of its CQs that was
/// [armed](CompletionQueue::arm).
#[derive(Clone)]
pub(crate) struct CompletionChannel {
    library: &'static Library,
    handle: Arc<Handle<ibv_comp_channel>>,
}

impl CompletionChannel {
    pub(super) fn new(device: &Device) -> Result<Self, VerbsError> {
        let library = device.library;
        // SAFETY: the context is open. The new channel has no other owner, and depends only on it.
        let handle = unsafe {
            let made = (library.ibv_create_comp_channel)(device.as_ptr());
            let destroy = library.ibv_destroy_comp_channel;
            Handle::new("ibv_create_comp_channel", made, destroy, &[&device.context])?
        };
        let channel = Self { library, handle: Arc::new(handle) };
        rustix::io::ioctl_fionbio(&channel, true)
            .map_err(|errno| VerbsError::Call("ioctl", errno))?;
        Ok(channel)
    }

    /// Reads and acknowledges its events. Destroying a CQ would wait for any that were read but not
    /// acknowledged.
    pub(crate) fn ack_events(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        let get = self.library.ibv_get_cq_event;
        // SAFETY: `self` keeps the channel alive. The kernel withdraws the events of a CQ that is
        // destroyed, so each that is read names a live one, and is acknowledged once.
        unsafe {
            while get(self.handle.as_ptr(), &mut queue, &mut context) == 0 {
                (self.library.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` keeps the channel alive, and `fd` is closed only with that.
        unsafe { BorrowedFd::borrow_raw((*self.handle.as_ptr()).fd) }
    }
}

#[derive(Clone)]
pub(super) struct CompletionQueue {
    library: &'static Library,
    pub(super) handle: Arc<Handle<ibv_cq>>,
}

impl CompletionQueue {
    pub(super) fn new(
        device: &Device,
        channel: &CompletionChannel,
        entries: usize,
    ) -> Result<Self, VerbsError> {
        let (library, channel) = (device.library, &channel.handle);
        // SAFETY: the context and the channel are alive, and the channel holds the context. The new
        // CQ has no other owner.
        let handle = unsafe {
            let create = library.ibv_create_cq;
            let made =
                create(device.as_ptr(), entries as i32, ptr::null_mut(), channel.as_ptr(), 0);
            Handle::new("ibv_create_cq", made, library.ibv_destroy_cq, &[channel])?
        };
        Ok(Self { library, handle: Arc::new(handle) })
    }

    /// Drains it into `deliver`, which gets the QP number too.
    pub(super) fn poll(&self, mut deliver: impl FnMut(u32, Entry)) -> Result<(), VerbsError> {
        let mut entries = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        loop {
            let queue = self.handle.as_ptr();
            // SAFETY: `self` keeps the CQ alive, and the array has room for `BATCH` entries.
            let count = unsafe { ibv_poll_cq(queue, BATCH as i32, entries.as_mut_ptr().cast()) };
            check("ibv_poll_cq", count.min(0))?;
            for entry in &entries[..count as usize] {
                // SAFETY: `ibv_poll_cq` has just written the first `count` entries.
                let (qp_num, entry) = unsafe { self.interpret(entry.as_ptr()) };
                deliver(qp_num, entry);
            }
            if (count as usize) < BATCH {
                return Ok(());
            }
        }
    }

    /// # Safety
    /// `entry` was written by `ibv_poll_cq`.
    unsafe fn interpret(&self, entry: *const ibv_wc) -> (u32, Entry) {
        // SAFETY: ibv_poll_cq(3) makes these three fields valid whatever the status.
        let (id, status, qp_num) = unsafe { ((*entry).wr_id, (*entry).status, (*entry).qp_num) };
        let outcome = match status {
            ibv_wc_status::IBV_WC_SUCCESS => Ok(()),
            _ => Err(Failure {
                cause: self.library.status_name(status),
                is_denied: status == ibv_wc_status::IBV_WC_REM_ACCESS_ERR,
            }),
        };
        if id & RECEIVE == 0 {
            return (qp_num, Entry::Send(Finished(id), outcome));
        }
        // SAFETY: a successful receive has valid `byte_len` and `wc_flags`, and `imm_data` is read
        // only if the flags announce it.
        let arrived = outcome.map(|()| unsafe {
            let immediate = match (*entry).wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 {
                0 => 0,
                _ => u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data),
            };
            ((*entry).byte_len as usize, immediate)
        });
        (qp_num, Entry::Receive((id & !RECEIVE) as usize, arrived))
    }

    /// Requests an event for the next work completion. Earlier ones raise none, so poll after this.
    pub(super) fn arm(&self) -> Result<(), VerbsError> {
        // SAFETY: `self` keeps the CQ alive.
        check("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.handle.as_ptr(), 0) })
    }
}
