//! The queues that all QPs share: the shared receive queue (SRQ) and the completion queue (CQ).

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use rdma_sys::*;
use slab::Slab;

use super::library::Library;
use super::{BUFFER_SIZE, Handle, ProtectionDomain, RegisteredBuffer, VerbsError, check};

/// Set in the `wr_id` of a receive, since a failed work completion has no valid opcode.
const RECEIVE: u64 = 1 << 63;

/// The most receive buffers that a context posts, if its device takes as many.
const MAX_RECEIVES: usize = 16 << 10;

/// The completion queue's first size. It grows with the work that can be outstanding.
const FIRST_ENTRIES: usize = 1024;

/// The most completions or receives in one call.
const BATCH: usize = 16;

/// Proof that the device has finished a QP's send queue up to this `wr_id`.
pub(crate) struct Finished(pub(super) u64);

pub(crate) enum WorkCompletion {
    Received {
        buffer: RegisteredBuffer,
        len: usize,
        immediate: u32,
    },
    Sent(Finished),
    /// The QP has failed, with the send that was flushed or failed, if it was one.
    Failed(Option<Finished>, &'static str),
}

impl WorkCompletion {
    pub(crate) fn into_buffer(self) -> Option<RegisteredBuffer> {
        if let Self::Received { buffer, .. } = self { Some(buffer) } else { None }
    }
}

/// Readable once a work completion has entered a CQ that was [armed](SharedQueues::arm).
#[derive(Clone)]
pub(crate) struct CompletionChannel(Arc<Handle<ibv_comp_channel>>);

pub(crate) struct SharedQueues {
    library: &'static Library,
    pub(super) srq: Arc<Handle<ibv_srq>>,
    pub(super) cq: Arc<Handle<ibv_cq>>,
    pub(crate) channel: CompletionChannel,
    /// The buffers in the SRQ, by `wr_id`, each with its sequence number.
    posted: Slab<(u64, RegisteredBuffer)>,
    /// The next sequence number, and one more than the highest that has completed.
    next_sequence: u64,
    completed_to: u64,
    /// Receive buffers that wait to be posted.
    pub(crate) spare: Vec<RegisteredBuffer>,
    pub(crate) max_receives: usize,
    max_entries: usize,
}

impl SharedQueues {
    pub(crate) fn new(pd: &ProtectionDomain) -> Result<Self, VerbsError> {
        let (device, library) = (&pd.device, pd.device.library);
        let max_entries = device.limits.max_cqe as usize;
        let max_receives = MAX_RECEIVES.min(device.limits.max_srq_wr as usize).min(max_entries / 2);
        let attr = ibv_srq_attr { max_wr: max_receives as u32, max_sge: 1, srq_limit: 0 };
        let mut attributes = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        let entries = FIRST_ENTRIES.min(max_entries) as i32;
        // SAFETY: each object is created from live ones, which become the parents of its handle. It
        // has no other owner, and is paired with its own destructor.
        let (channel, cq, srq) = unsafe {
            let made = (library.ibv_create_comp_channel)(device.as_ptr());
            let destroy = library.ibv_destroy_comp_channel;
            let channel = Handle::new("ibv_create_comp_channel", made, destroy, &[&device.context]);
            let channel = Arc::new(channel?);

            let create = library.ibv_create_cq;
            let made = create(device.as_ptr(), entries, ptr::null_mut(), channel.as_ptr(), 0);
            let cq = Handle::new("ibv_create_cq", made, library.ibv_destroy_cq, &[&channel])?;

            let made = (library.ibv_create_srq)(pd.handle.as_ptr(), &mut attributes);
            let srq = Handle::new("ibv_create_srq", made, library.ibv_destroy_srq, &[&pd.handle])?;
            (CompletionChannel(channel), Arc::new(cq), Arc::new(srq))
        };
        let (posted, spare) = Default::default();
        let queues = Self {
            library,
            srq,
            cq,
            channel,
            posted,
            next_sequence: 0,
            completed_to: 0,
            spare,
            max_receives,
            max_entries,
        };
        rustix::io::ioctl_fionbio(&queues.channel, true)
            .map_err(|errno| VerbsError::Call("ioctl", errno))?;
        Ok(queues)
    }

    /// Grows the CQ to hold this many work completions. An overrun would fail every QP.
    pub(crate) fn reserve(&mut self, entries: usize) -> Result<(), VerbsError> {
        let queue = self.cq.as_ptr();
        // SAFETY: `self` keeps the CQ alive, and only this method, under `&mut self`, changes
        // `cqe`.
        if entries <= unsafe { (*queue).cqe } as usize {
            return Ok(());
        }
        if entries > self.max_entries {
            return Err(VerbsError::TooManyPeers);
        }
        let entries = (2 * entries).min(self.max_entries) as i32;
        // SAFETY: `self` keeps the CQ alive, and `entries` is more than it holds now.
        check("ibv_resize_cq", unsafe { (self.library.ibv_resize_cq)(queue, entries) })
    }

    /// Posts the spare buffers. Any that the device refuses stay spare.
    pub(crate) fn replenish(&mut self) {
        while !self.spare.is_empty() {
            let mut sges = [ibv_sge { addr: 0, length: 0, lkey: 0 }; BATCH];
            let mut requests = MaybeUninit::<[ibv_recv_wr; BATCH]>::uninit();
            let (sges, first) = (sges.as_mut_ptr(), requests.as_mut_ptr().cast());
            let (first, mut refused): (*mut ibv_recv_wr, _) = (first, ptr::null_mut());
            let count = self.spare.len().min(BATCH);
            // SAFETY: `count <= BATCH`, so the chain and its SGEs lie within the two arrays, which
            // outlive the call. `posted` owns each buffer until its completion. On failure,
            // `refused` points into the chain, at the first request that the device did not take.
            unsafe {
                for (n, buffer) in self.spare.drain(self.spare.len() - count..).enumerate() {
                    sges.add(n).write(buffer.sge(BUFFER_SIZE));
                    first.add(n).write(ibv_recv_wr {
                        wr_id: RECEIVE | self.posted.insert((self.next_sequence, buffer)) as u64,
                        next: if n + 1 < count { first.add(n + 1) } else { ptr::null_mut() },
                        sg_list: sges.add(n),
                        num_sge: 1,
                    });
                    self.next_sequence += 1;
                }
                if ibv_post_srq_recv(self.srq.as_ptr(), first, &mut refused) != 0 {
                    while let Some(request) = refused.as_ref() {
                        self.spare.push(self.posted.remove((request.wr_id & !RECEIVE) as usize).1);
                        self.next_sequence -= 1;
                        refused = request.next;
                    }
                    return;
                }
            }
        }
    }

    /// The number of posted buffers that later ones have overtaken. A device takes them in order,
    /// so each is being filled, or was lost with a QP that was destroyed in the middle of a
    /// receive.
    pub(crate) fn overtaken(&self) -> usize {
        self.posted.len().saturating_sub((self.next_sequence - self.completed_to) as usize)
    }

    /// Drains the CQ into `deliver`, which gets the QP number too, and may return a buffer to post
    /// again.
    pub(crate) fn poll(
        &mut self,
        mut deliver: impl FnMut(u32, WorkCompletion) -> Option<RegisteredBuffer>,
    ) -> Result<(), VerbsError> {
        let mut entries = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        loop {
            let queue = self.cq.as_ptr();
            // SAFETY: `self` keeps the CQ alive, and the array has room for `BATCH` entries.
            let count = unsafe { ibv_poll_cq(queue, BATCH as i32, entries.as_mut_ptr().cast()) };
            check("ibv_poll_cq", count.min(0))?;
            for entry in &entries[..count as usize] {
                // SAFETY: `ibv_poll_cq` has just written the first `count` entries, and each is
                // interpreted once.
                let (qp_num, completion) = unsafe { self.interpret(entry.as_ptr()) };
                self.spare.extend(deliver(qp_num, completion));
            }
            if (count as usize) < BATCH {
                return Ok(());
            }
        }
    }

    /// # Safety
    /// `entry` was written by `ibv_poll_cq` on this CQ, and has not been interpreted before.
    unsafe fn interpret(&mut self, entry: *const ibv_wc) -> (u32, WorkCompletion) {
        // SAFETY: ibv_poll_cq(3) makes these three fields valid whatever the status.
        let (id, status, qp_num) = unsafe { ((*entry).wr_id, (*entry).status, (*entry).qp_num) };
        let receive = id & RECEIVE != 0;
        let buffer = receive.then(|| self.posted.try_remove((id & !RECEIVE) as usize)).flatten();
        let buffer = buffer.map(|(sequence, buffer)| {
            self.completed_to = self.completed_to.max(sequence + 1);
            buffer
        });
        let completion = match buffer {
            _ if status != ibv_wc_status::IBV_WC_SUCCESS => {
                self.spare.extend(buffer);
                WorkCompletion::Failed(
                    (!receive).then_some(Finished(id)),
                    self.library.status_name(status),
                )
            }
            // SAFETY: a successful receive has valid `byte_len` and `wc_flags`, and `imm_data` is
            // read only if the flags announce it.
            Some(buffer) => unsafe {
                let immediate = match (*entry).wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 {
                    0 => 0,
                    _ => u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data),
                };
                WorkCompletion::Received {
                    buffer,
                    len: BUFFER_SIZE.min((*entry).byte_len as usize),
                    immediate,
                }
            },
            None if receive => WorkCompletion::Failed(None, "a receive completed twice"),
            None => WorkCompletion::Sent(Finished(id)),
        };
        (qp_num, completion)
    }

    /// Requests an event for the next work completion. Earlier ones raise none, so poll after this.
    pub(crate) fn arm(&self) -> Result<(), VerbsError> {
        // SAFETY: `self` keeps the CQ alive.
        check("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.cq.as_ptr(), 0) })
    }

    /// Reads and acknowledges the completion channel's events. Destroying the CQ would wait for any
    /// that were read but not acknowledged.
    pub(crate) fn ack_events(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: `self` keeps the channel and its only CQ alive, and each event that is read is
        // acknowledged once.
        unsafe {
            while (self.library.ibv_get_cq_event)(self.channel.0.as_ptr(), &mut queue, &mut context)
                == 0
            {
                (self.library.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` keeps the channel alive, and `fd` is closed only with that.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}
