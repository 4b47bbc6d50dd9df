//! The queues that all queue pairs share: one of receive buffers, and one of completions.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use rdma_sys::*;
use slab::Slab;

use super::library::Library;
use super::{BUFFER, Buffer, Domain, Handle, Obstacle, check};

/// Marks the identifier of a receive: a failed completion has no opcode to tell by.
const RECEIVE: u64 = 1 << 63;

/// The most receive buffers that a context posts, if its device takes as many.
const MAX_RECEIVES: usize = 16 << 10;

/// The completion queue's first size. It grows with the work that can be outstanding.
const FIRST_ENTRIES: usize = 1024;

/// The most completions or receives in one call.
const BATCH: usize = 16;

/// Proof that the device has finished a queue pair's work requests up to this one.
pub(crate) struct Finished(pub(super) u64);

pub(crate) enum Completion {
    Received {
        buffer: Buffer,
        len: usize,
        immediate: u32,
    },
    Sent(Finished),
    /// The queue pair has failed: in this send, or in something else.
    Failed(Option<Finished>, &'static str),
}

impl Completion {
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        if let Self::Received { buffer, .. } = self { Some(buffer) } else { None }
    }
}

/// Readable once a completion has come to a queue that was [armed](Queues::arm).
#[derive(Clone)]
pub(crate) struct CompletionChannel(Arc<Handle<ibv_comp_channel>>);

pub(crate) struct Queues {
    library: &'static Library,
    pub(super) receives: Arc<Handle<ibv_srq>>,
    pub(super) completions: Arc<Handle<ibv_cq>>,
    pub(crate) channel: CompletionChannel,
    /// Each with its turn, which is the number of those posted before it.
    posted: Slab<(u64, Buffer)>,
    /// The buffers that have been posted, and one more than the latest turn that has completed.
    turns: u64,
    reached: u64,
    /// Receive buffers that wait to be posted.
    pub(crate) spare: Vec<Buffer>,
    pub(crate) max_receives: usize,
    max_entries: usize,
}

impl Queues {
    pub(crate) fn new(domain: &Domain) -> Result<Self, Obstacle> {
        let (device, library) = (&domain.device, domain.device.library);
        let max_entries = device.limits.max_cqe as usize;
        let max_receives = MAX_RECEIVES.min(device.limits.max_srq_wr as usize).min(max_entries / 2);
        let attr = ibv_srq_attr { max_wr: max_receives as u32, max_sge: 1, srq_limit: 0 };
        let mut attributes = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        let entries = FIRST_ENTRIES.min(max_entries) as i32;
        // SAFETY: each object is made of live ones, which become its parents.
        let (channel, completions, receives) = unsafe {
            let made = (library.ibv_create_comp_channel)(device.as_ptr());
            let destroy = library.ibv_destroy_comp_channel;
            let channel = Handle::new("ibv_create_comp_channel", made, destroy, &[&device.context]);
            let channel = Arc::new(channel?);

            let create = library.ibv_create_cq;
            let made = create(device.as_ptr(), entries, ptr::null_mut(), channel.as_ptr(), 0);
            let completions =
                Handle::new("ibv_create_cq", made, library.ibv_destroy_cq, &[&channel])?;

            let made = (library.ibv_create_srq)(domain.handle.as_ptr(), &mut attributes);
            let receives =
                Handle::new("ibv_create_srq", made, library.ibv_destroy_srq, &[&domain.handle])?;
            (CompletionChannel(channel), Arc::new(completions), Arc::new(receives))
        };
        let (posted, spare) = Default::default();
        let queues = Self {
            library,
            receives,
            completions,
            channel,
            posted,
            turns: 0,
            reached: 0,
            spare,
            max_receives,
            max_entries,
        };
        rustix::io::ioctl_fionbio(&queues.channel, true)
            .map_err(|errno| Obstacle::Call("ioctl", errno))?;
        Ok(queues)
    }

    /// Makes room for this many completions. An overrun would be the end of every queue pair.
    pub(crate) fn reserve(&mut self, entries: usize) -> Result<(), Obstacle> {
        let queue = self.completions.as_ptr();
        // SAFETY: the queue is alive, and only this changes its size.
        if entries <= unsafe { (*queue).cqe } as usize {
            return Ok(());
        }
        if entries > self.max_entries {
            return Err(Obstacle::TooManyPeers);
        }
        let entries = (2 * entries).min(self.max_entries) as i32;
        // SAFETY: as above.
        check("ibv_resize_cq", unsafe { (self.library.ibv_resize_cq)(queue, entries) })
    }

    /// Posts the spare buffers. Any that the device refuses stay spare.
    pub(crate) fn replenish(&mut self) {
        while !self.spare.is_empty() {
            let mut elements = [ibv_sge { addr: 0, length: 0, lkey: 0 }; BATCH];
            let mut requests = MaybeUninit::<[ibv_recv_wr; BATCH]>::uninit();
            let (elements, first) = (elements.as_mut_ptr(), requests.as_mut_ptr().cast());
            let (first, mut refused): (*mut ibv_recv_wr, _) = (first, ptr::null_mut());
            let count = self.spare.len().min(BATCH);
            // SAFETY: the chain lies in the arrays, and `posted` keeps each buffer from now until
            // its completion, unless it is one of the refused, from `refused` on.
            unsafe {
                for (n, buffer) in self.spare.drain(self.spare.len() - count..).enumerate() {
                    elements.add(n).write(buffer.element(BUFFER));
                    first.add(n).write(ibv_recv_wr {
                        wr_id: RECEIVE | self.posted.insert((self.turns, buffer)) as u64,
                        next: if n + 1 < count { first.add(n + 1) } else { ptr::null_mut() },
                        sg_list: elements.add(n),
                        num_sge: 1,
                    });
                    self.turns += 1;
                }
                if ibv_post_srq_recv(self.receives.as_ptr(), first, &mut refused) != 0 {
                    while let Some(request) = refused.as_ref() {
                        self.spare.push(self.posted.remove((request.wr_id & !RECEIVE) as usize).1);
                        self.turns -= 1;
                        refused = request.next;
                    }
                    return;
                }
            }
        }
    }

    /// The receive buffers that later ones have overtaken. A device takes them in turn, so each is
    /// being filled, or was lost with a queue pair that ended in the midst of a segment.
    pub(crate) fn overtaken(&self) -> usize {
        self.posted.len().saturating_sub((self.turns - self.reached) as usize)
    }

    /// Shows `each` every completion, with the number of its queue pair. It may hand a buffer back.
    pub(crate) fn poll(
        &mut self,
        mut each: impl FnMut(u32, Completion) -> Option<Buffer>,
    ) -> Result<(), Obstacle> {
        let mut entries = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        loop {
            let queue = self.completions.as_ptr();
            // SAFETY: there is room for `BATCH` entries.
            let count = unsafe { ibv_poll_cq(queue, BATCH as i32, entries.as_mut_ptr().cast()) };
            check("ibv_poll_cq", count.min(0))?;
            for entry in &entries[..count as usize] {
                // SAFETY: the call wrote this entry.
                let (pair, completion) = unsafe { self.interpret(entry.as_ptr()) };
                self.spare.extend(each(pair, completion));
            }
            if (count as usize) < BATCH {
                return Ok(());
            }
        }
    }

    /// # Safety
    /// `entry` is fresh from the completion queue.
    unsafe fn interpret(&mut self, entry: *const ibv_wc) -> (u32, Completion) {
        // SAFETY: these three are set even in a failed completion.
        let (id, status, pair) = unsafe { ((*entry).wr_id, (*entry).status, (*entry).qp_num) };
        let receive = id & RECEIVE != 0;
        let buffer = receive.then(|| self.posted.try_remove((id & !RECEIVE) as usize)).flatten();
        let buffer = buffer.map(|(turn, buffer)| {
            self.reached = self.reached.max(turn + 1);
            buffer
        });
        let completion = match buffer {
            _ if status != ibv_wc_status::IBV_WC_SUCCESS => {
                self.spare.extend(buffer);
                Completion::Failed(
                    (!receive).then_some(Finished(id)),
                    self.library.status_name(status),
                )
            }
            // SAFETY: a receive that succeeded has a length, flags, and what they announce.
            Some(buffer) => unsafe {
                let immediate = match (*entry).wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 {
                    0 => 0,
                    _ => u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data),
                };
                Completion::Received {
                    buffer,
                    len: BUFFER.min((*entry).byte_len as usize),
                    immediate,
                }
            },
            None if receive => Completion::Failed(None, "a receive completed twice"),
            None => Completion::Sent(Finished(id)),
        };
        (pair, completion)
    }

    /// Has the next completion make the descriptor readable. Earlier ones must be polled for.
    pub(crate) fn arm(&self) -> Result<(), Obstacle> {
        // SAFETY: the queue is alive.
        check("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.completions.as_ptr(), 0) })
    }

    /// Takes the descriptor's events. Until they are acknowledged, the queue cannot be destroyed.
    pub(crate) fn silence(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and so is its one queue.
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
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}
