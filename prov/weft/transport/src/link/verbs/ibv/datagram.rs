//! An unreliable-datagram (UD) queue pair, with its own CQ and buffers.

use std::sync::Arc;
use std::{ptr, slice};

use hashbrown::HashMap;
use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;
use rustix::io::Errno;

use super::cq::{CompletionQueue, Entry, RECEIVE};
use super::library::Library;
use super::qp::{Receives, create, modify, request};
use super::{
    BUFFER_SIZE, CompletionChannel, Destination, Handle, Port, ProtectionDomain, RegisteredBuffer,
    VerbsError, check,
};

/// The queue key of all weft endpoints.
const Q_KEY: u32 = u32::from_be_bytes(*b"weft");

/// A device puts a datagram behind room for its global route header.
const GRH: usize = 40;

/// The buffers are cut into slots: first those to receive into, then those to send from.
const SLOT: usize = 256;
const SLOTS_PER_BUFFER: usize = BUFFER_SIZE / SLOT;
const RECEIVES: usize = 256;
const SENDS: usize = 32;

/// The longest datagram that can be sent, or received whole.
pub(crate) const MAX_DATAGRAM: usize = SLOT - GRH;

pub(crate) struct DatagramQp {
    /// Declared first, so that it is destroyed before the handles and memory that it uses.
    handle: Handle<ibv_qp>,
    library: &'static Library,
    cq: CompletionQueue,
    /// Made on first need, one for each port that is sent to. Over RoCE that resolves a neighbour.
    address_handles: HashMap<Destination, Arc<Handle<ibv_ah>>>,
    /// The address handle that each send slot was last used with.
    in_use: [Option<Arc<Handle<ibv_ah>>>; SENDS],
    slots: Vec<RegisteredBuffer>,
    /// A datagram that did not fit its receive would fail the QP. So all share this for the rest.
    overflow: RegisteredBuffer,
    pub(crate) qp_num: u32,
    /// The sends that were posted, and those of them that have completed.
    posted: usize,
    finished: usize,
}

impl DatagramQp {
    pub(crate) fn new(
        pd: &ProtectionDomain,
        channel: &CompletionChannel,
        port: &Port,
    ) -> Result<Self, VerbsError> {
        let library = pd.device.library;
        let cq = CompletionQueue::new(&pd.device, channel, RECEIVES + SENDS)?;
        let mut slots = pd.buffers((RECEIVES + SENDS).div_ceil(SLOTS_PER_BUFFER) + 1)?;
        let overflow = slots.swap_remove(0);
        let receives = Receives::Scattered(RECEIVES);
        let (handle, qp_num) = create(pd, ibv_qp_type::IBV_QPT_UD, &cq, receives, (SENDS, 0))?;
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
        modify(library, &handle, ibv_qp_state::IBV_QPS_INIT, mask, |attributes| {
            (attributes.port_num, attributes.pkey_index) = (port.number, port.partition.index);
            attributes.qkey = Q_KEY;
        })?;
        modify(library, &handle, ibv_qp_state::IBV_QPS_RTR, Mask(0), |_| {})?;
        modify(library, &handle, ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN, |_| {})?;
        let (address_handles, in_use, posted, finished) = Default::default();
        let qp = Self {
            handle,
            library,
            cq,
            address_handles,
            in_use,
            slots,
            overflow,
            qp_num,
            posted,
            finished,
        };
        (0..RECEIVES).try_for_each(|slot| qp.post_receive(slot))?;
        Ok(qp)
    }

    /// The device fills a slot's neighbours at any time, so slots are reached only by this address,
    /// and never through a reference to their buffer.
    fn slot(&self, slot: usize, len: usize) -> ibv_sge {
        let sge = self.slots[slot / SLOTS_PER_BUFFER].sge(len);
        ibv_sge { addr: sge.addr + (slot % SLOTS_PER_BUFFER * SLOT) as u64, ..sge }
    }

    fn post_receive(&self, slot: usize) -> Result<(), VerbsError> {
        let mut sges = [self.slot(slot, SLOT), self.overflow.sge(BUFFER_SIZE)];
        let (wr_id, next) = (RECEIVE | slot as u64, ptr::null_mut());
        let mut request = ibv_recv_wr { wr_id, next, sg_list: sges.as_mut_ptr(), num_sge: 2 };
        // SAFETY: the QP is alive, and the call copies the request. The buffers outlive the QP. The
        // slot is not read before its completion, and the overflow never.
        let status =
            unsafe { ibv_post_recv(self.handle.as_ptr(), &mut request, &mut ptr::null_mut()) };
        check("ibv_post_recv", status)
    }

    pub(crate) fn has_room(&self) -> bool {
        self.posted - self.finished < SENDS
    }

    /// Whether the device has yet to send some datagram.
    pub(crate) fn is_sending(&self) -> bool {
        self.finished < self.posted
    }

    /// Sends a copy of `bytes` to the QP `qp_num` at `to`, which is [resolved](Self::resolve).
    /// There must be [room](Self::has_room).
    pub(crate) fn send(
        &mut self,
        (to, qp_num): (Destination, u32),
        bytes: &[u8],
    ) -> Result<(), VerbsError> {
        assert!(self.has_room() && bytes.len() <= MAX_DATAGRAM);
        let address = self.address_handles.get(&to).cloned();
        let address = address.ok_or(VerbsError::Call("ibv_post_send", Errno::HOSTUNREACH))?;
        let mut sge = self.slot(RECEIVES + self.posted % SENDS, bytes.len());
        let mut request = request(ibv_wr_opcode::IBV_WR_SEND);
        request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        (request.wr_id, request.sg_list, request.num_sge) =
            (self.posted as u64 + 1, &raw mut sge, 1);
        request.wr.ud = ud_t { ah: address.as_ptr(), remote_qpn: qp_num, remote_qkey: Q_KEY };
        // SAFETY: the slot holds `bytes`, and its last send has completed, since there is room. The
        // call copies the request, and `in_use` keeps the address handle until the slot's next use.
        check("ibv_post_send", unsafe {
            let slot = ptr::with_exposed_provenance_mut(sge.addr as usize);
            ptr::copy_nonoverlapping(bytes.as_ptr(), slot, bytes.len());
            ibv_post_send(self.handle.as_ptr(), &mut request, &mut ptr::null_mut())
        })?;
        self.in_use[self.posted % SENDS] = Some(address);
        self.posted += 1;
        Ok(())
    }

    /// Makes the address handle for `to`, unless there is one.
    pub(crate) fn resolve(
        &mut self,
        pd: &ProtectionDomain,
        port: &Port,
        to: Destination,
    ) -> Result<(), VerbsError> {
        if self.address_handles.contains_key(&to) {
            return Ok(());
        }
        let library = pd.device.library;
        // SAFETY: the PD is alive. The new handle has no other owner, and depends only on it.
        let handle = Arc::new(unsafe {
            let made = (library.ibv_create_ah)(pd.handle.as_ptr(), &mut to.vector_from(port));
            Handle::new("ibv_create_ah", made, library.ibv_destroy_ah, &[&pd.handle])?
        });
        self.address_handles.insert(to, handle);
        Ok(())
    }

    /// Call this when the port's own address may have changed.
    pub(crate) fn forget_addresses(&mut self) {
        self.address_handles.clear();
    }

    /// Hands each datagram that has arrived to `deliver`, cut to [`MAX_DATAGRAM`] bytes.
    pub(crate) fn poll(&mut self, mut deliver: impl FnMut(&[u8])) -> Result<(), VerbsError> {
        let (mut finished, mut outcome) = (self.finished, Ok(()));
        self.cq.poll(|_, entry| match entry {
            Entry::Send(id, sent) => {
                finished = id.count() as usize;
                if let Err(why) = sent {
                    // That has stopped the send queue, which would flush every later datagram.
                    let ready = ibv_qp_state::IBV_QPS_RTS;
                    _ = modify(self.library, &self.handle, ready, Mask(0), |_| {});
                    outcome = Err(VerbsError::Failed(why.cause));
                }
            }
            Entry::Receive(slot, Ok((len, _))) => {
                let start = ptr::with_exposed_provenance::<u8>(self.slot(slot, 0).addr as usize);
                // SAFETY: the range is within the slot, whose receive has completed, and which is
                // not posted again until `deliver` has returned.
                deliver(unsafe {
                    slice::from_raw_parts(start.add(GRH), len.clamp(GRH, SLOT) - GRH)
                });
                outcome = outcome.clone().and(self.post_receive(slot));
            }
            Entry::Receive(_, Err(why)) => outcome = Err(VerbsError::Failed(why.cause)),
        })?;
        self.finished = finished;
        outcome
    }

    /// Requests an event for the next work completion. Earlier ones raise none, so poll after this.
    pub(crate) fn arm(&self) -> Result<(), VerbsError> {
        self.cq.arm()
    }
}
