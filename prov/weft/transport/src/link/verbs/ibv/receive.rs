//! A receive queue, shared or a QP's own, and the buffers that belong to it.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use rdma_sys::*;
use slab::Slab;

use super::cq::RECEIVE;
use super::{BUFFER_SIZE, Handle, ProtectionDomain, QueuePair, RegisteredBuffer, VerbsError};

/// The most receives in one call.
const BATCH: usize = 16;

/// A shared receive queue (SRQ).
pub(super) struct Srq(pub(super) Arc<Handle<ibv_srq>>);

impl Srq {
    pub(super) fn new(pd: &ProtectionDomain, capacity: usize) -> Result<Self, VerbsError> {
        let library = pd.device.library;
        let attr = ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        let mut attributes = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the PD is alive. The new SRQ has no other owner, and depends only on it.
        let handle = unsafe {
            let made = (library.ibv_create_srq)(pd.handle.as_ptr(), &mut attributes);
            Handle::new("ibv_create_srq", made, library.ibv_destroy_srq, &[&pd.handle])?
        };
        Ok(Self(Arc::new(handle)))
    }
}

/// What receives are posted to.
pub(super) trait Receiver {
    /// # Safety
    /// `first` begins a valid chain, whose memory is the device's until each completion.
    unsafe fn post(&self, first: *mut ibv_recv_wr, refused: &mut *mut ibv_recv_wr) -> c_int;
}

impl Receiver for Srq {
    unsafe fn post(&self, first: *mut ibv_recv_wr, refused: &mut *mut ibv_recv_wr) -> c_int {
        // SAFETY: `self` keeps the SRQ alive, and the caller vouches for the chain.
        unsafe { ibv_post_srq_recv(self.0.as_ptr(), first, refused) }
    }
}

impl Receiver for QueuePair {
    unsafe fn post(&self, first: *mut ibv_recv_wr, refused: &mut *mut ibv_recv_wr) -> c_int {
        // SAFETY: `self` keeps the QP alive, and the caller vouches for the chain.
        unsafe { ibv_post_recv(self.handle.as_ptr(), first, refused) }
    }
}

#[derive(Default)]
pub(super) struct ReceiveBuffers {
    /// Those that the device has, by `wr_id`, each with its sequence number.
    posted: Slab<(u64, RegisteredBuffer)>,
    /// The next sequence number, and one more than the highest that has completed.
    next_sequence: u64,
    completed_to: u64,
    /// Those that wait to be posted.
    pub(super) spare: Vec<RegisteredBuffer>,
    /// The number of all, with those that are being read.
    pub(super) owned: usize,
    /// The number that peers have credit for.
    pub(super) promised: usize,
}

impl ReceiveBuffers {
    /// Posts the spare buffers. Any that the device refuses stay spare.
    pub(super) fn replenish(&mut self, queue: &impl Receiver) {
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
                if queue.post(first, &mut refused) != 0 {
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

    /// Takes back the buffer of a receive that has completed.
    pub(super) fn complete(&mut self, id: usize) -> Option<RegisteredBuffer> {
        let (sequence, buffer) = self.posted.try_remove(id)?;
        self.completed_to = self.completed_to.max(sequence + 1);
        Some(buffer)
    }

    /// The number of posted buffers that later ones have overtaken. A device takes them in order,
    /// so each is being filled, or was lost with a QP that was destroyed in the middle of a
    /// receive.
    pub(super) fn overtaken(&self) -> usize {
        self.posted.len().saturating_sub((self.next_sequence - self.completed_to) as usize)
    }

    /// All of its buffers, once its queue is destroyed.
    pub(super) fn into_buffers(self) -> impl Iterator<Item = RegisteredBuffer> {
        self.posted.into_iter().map(|(_, (_, buffer))| buffer).chain(self.spare)
    }
}
