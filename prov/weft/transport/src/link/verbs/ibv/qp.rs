//! A reliable-connected queue pair, and the work requests that are in its send queue.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::{mem, ptr};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

use super::cq::{CompletionQueue, Finished, PING};
use super::library::Library;
use super::receive::Srq;
use super::{
    Destination, Handle, MemoryRegion, Port, ProtectionDomain, RegisteredBuffer, VerbsError, check,
};
use crate::Access;

/// No query tells how much a device can send inline, so these sizes are tried in turn.
const INLINE: [u32; 3] = [220, 60, 0];

/// A packet is retransmitted after 4.096 µs × 2¹⁸, about a second. Soft-RoCE takes a retry count of
/// 7 as unlimited, hence 6.
const ACK_TIMEOUT: u8 = 18;
const RETRIES: u8 = 6;

/// A receiver that is out of buffers is slow, not dead. So RNR retries are unlimited (7), one every
/// 0.64 ms (12).
const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;

/// The path to a peer's QP, and the parameters that the two ends have agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) to: Destination,
    pub(crate) mtu: u16,
    pub(crate) qp_num: u32,
    /// The first packet sequence numbers.
    pub(crate) send_psn: u32,
    pub(crate) receive_psn: u32,
    /// The reads that either side may have outstanding.
    pub(crate) reads: u8,
}

/// Where a QP takes its receives from.
#[derive(Clone, Copy)]
pub(super) enum Receives<'a> {
    Shared(&'a Srq),
    /// A queue of its own, for this many of one buffer each.
    Own(usize),
    /// The same, of two buffers each.
    Scattered(usize),
}

/// What the device may use until a work request has finished.
enum Held {
    Nothing,
    RegisteredBuffer(RegisteredBuffer),
    MemoryRegion(#[expect(dead_code, reason = "it is held to be dropped")] Arc<MemoryRegion>),
}

pub(crate) struct QueuePair {
    /// Declared first, so that the QP is destroyed before the memory that `outstanding` holds is
    /// freed.
    pub(super) handle: Handle<ibv_qp>,
    outstanding: VecDeque<Held>,
    library: &'static Library,
    /// The number of work requests posted so far, which is also the `wr_id` of the latest.
    posted: u64,
    /// The `wr_id` of the latest signalled request.
    signalled: u64,
    pub(crate) qp_num: u32,
    pub(crate) depth: usize,
    pub(crate) max_inline: usize,
    /// The reads that the device can have outstanding, either way.
    pub(crate) max_reads: u8,
}

impl QueuePair {
    /// Creates a QP for up to `depth` work requests, in the INIT state.
    pub(super) fn new(
        pd: &ProtectionDomain,
        cq: &CompletionQueue,
        receives: Receives<'_>,
        port: &Port,
        depth: usize,
    ) -> Result<Self, VerbsError> {
        let (library, limits) = (pd.device.library, &pd.device.limits);
        let depth = depth.min(limits.max_qp_wr as usize);
        let create = |inline| {
            create(pd, ibv_qp_type::IBV_QPT_RC, cq, receives, (depth, inline))
                .map(|it| (it, inline))
        };
        let created = INLINE[1..]
            .iter()
            .fold(create(INLINE[0]), |made, &inline| made.or_else(|_| create(inline)));
        let ((handle, qp_num), inline) = created?;
        let qp = Self {
            handle,
            outstanding: VecDeque::with_capacity(depth),
            library,
            posted: 0,
            signalled: 0,
            qp_num,
            depth,
            max_inline: inline as usize,
            max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).min(255) as u8,
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        qp.transition(ibv_qp_state::IBV_QPS_INIT, mask, |attributes| {
            (attributes.port_num, attributes.pkey_index) = (port.number, port.partition.index);
            attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0
                | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        })?;
        Ok(qp)
    }

    /// Moves the QP to RTR, and then to RTS.
    pub(crate) fn connect(&self, port: &Port, path: &Path) -> Result<(), VerbsError> {
        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let mask = mask | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC;
        self.transition(
            ibv_qp_state::IBV_QPS_RTR,
            mask | Mask::IBV_QP_MIN_RNR_TIMER,
            |attributes| {
                attributes.path_mtu = (path.mtu / 128).ilog2();
                attributes.dest_qp_num = path.qp_num;
                attributes.rq_psn = path.receive_psn;
                attributes.max_dest_rd_atomic = path.reads;
                attributes.min_rnr_timer = RNR_TIMER;
                attributes.ah_attr = path.to.vector_from(port);
            },
        )?;
        let mask = Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC | Mask::IBV_QP_TIMEOUT;
        let mask = mask | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.transition(ibv_qp_state::IBV_QPS_RTS, mask, |attributes| {
            attributes.sq_psn = path.send_psn;
            attributes.max_rd_atomic = path.reads;
            attributes.timeout = ACK_TIMEOUT;
            (attributes.retry_cnt, attributes.rnr_retry) = (RETRIES, RNR_RETRIES);
        })
    }

    /// Moves the QP to the error state. All outstanding and later requests complete with an error.
    pub(crate) fn flush(&self) -> Result<(), VerbsError> {
        self.transition(ibv_qp_state::IBV_QPS_ERR, Mask(0), |_| {})
    }

    fn transition(
        &self,
        state: ibv_qp_state::Type,
        mask: Mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<(), VerbsError> {
        modify(self.library, &self.handle, state, mask, set)
    }

    /// The number of work requests posted so far.
    pub(crate) fn posted(&self) -> u64 {
        self.posted
    }

    /// The number of those that are known to have completed, with or without an error.
    pub(crate) fn finished(&self) -> u64 {
        self.posted - self.outstanding.len() as u64
    }

    pub(crate) fn room(&self) -> usize {
        self.depth - self.outstanding.len()
    }

    /// Sends a copy of `bytes`, which are at most `max_inline`.
    pub(crate) fn send_inline(
        &mut self,
        bytes: &[u8],
        immediate: u32,
        signal: bool,
    ) -> Result<(), VerbsError> {
        let addr = bytes.as_ptr().expose_provenance() as u64;
        let sge = ibv_sge { addr, length: bytes.len() as u32, lkey: 0 };
        let mut request = send(immediate);
        if !bytes.is_empty() {
            request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
        }
        self.post(request, sge, Held::Nothing, signal)
    }

    /// Sends the first `len` bytes of `buffer`, which [`retire`](Self::retire) gives back.
    pub(crate) fn send(
        &mut self,
        buffer: RegisteredBuffer,
        len: usize,
        immediate: u32,
        signal: bool,
    ) -> Result<(), VerbsError> {
        self.post(send(immediate), buffer.sge(len), Held::RegisteredBuffer(buffer), signal)
    }

    /// Has the peer's device show that the QP there is alive, by an RDMA write of no bytes. That
    /// needs no key, takes no receive, and is not seen by the peer's program.
    pub(crate) fn ping(&mut self) -> Result<(), VerbsError> {
        let request = ibv_send_wr { wr_id: PING, ..request(ibv_wr_opcode::IBV_WR_RDMA_WRITE) };
        self.post(request, ibv_sge { addr: 0, length: 0, lkey: 0 }, Held::Nothing, true)
    }

    /// The latest signalled work request, if it has yet to complete.
    pub(crate) fn awaited(&self) -> Option<u64> {
        Some(self.signalled).filter(|&id| id > self.finished())
    }

    /// Posts an RDMA read into `range` of `region`, or a write from it.
    ///
    /// # Safety
    /// Those bytes stay allocated, and nothing else writes them or, during a read, accesses them,
    /// until the request has completed or the QP is dropped.
    pub(crate) unsafe fn rdma(
        &mut self,
        access: Access,
        region: &Arc<MemoryRegion>,
        range: Range<usize>,
        remote_addr: u64,
        rkey: u32,
    ) -> Result<(), VerbsError> {
        let addr = region.address + range.start as u64;
        let sge = ibv_sge { addr, length: range.len() as u32, lkey: region.lkey() };
        let mut request = request(match access {
            Access::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
            _ => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
        });
        request.wr.rdma = rdma_t { remote_addr, rkey };
        self.post(request, sge, Held::MemoryRegion(region.clone()), true)
    }

    fn post(
        &mut self,
        mut request: ibv_send_wr,
        mut sge: ibv_sge,
        held: Held,
        signal: bool,
    ) -> Result<(), VerbsError> {
        if self.room() == 0 {
            return Err(VerbsError::Call("ibv_post_send", rustix::io::Errno::NOBUFS));
        }
        let id = self.posted + 1;
        request.wr_id |= id;
        // A send queue entry is freed only when its own or a later completion is polled, so some
        // requests are signalled regardless.
        if signal || id - self.signalled >= self.depth as u64 / 4 {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            self.signalled = id;
        }
        // To some devices, an SGE of length 0 means 2 GiB.
        (request.sg_list, request.num_sge) = (&raw mut sge, i32::from(sge.length > 0));
        // SAFETY: `handle` keeps the QP alive. The call copies the request, its SGE and any inline
        // bytes. Any other bytes belong to `held`, which stays in `outstanding` until the request
        // has completed or the QP is destroyed.
        let status =
            unsafe { ibv_post_send(self.handle.as_ptr(), &mut request, &mut ptr::null_mut()) };
        check("ibv_post_send", status)?;
        self.posted += 1;
        self.outstanding.push_back(held);
        Ok(())
    }

    /// Releases what the finished work requests held, and adds their buffers to `free`.
    pub(crate) fn retire(&mut self, finished: Finished, free: &mut Vec<RegisteredBuffer>) {
        let count = finished.count().min(self.posted).saturating_sub(self.finished());
        free.extend(self.outstanding.drain(..count as usize).filter_map(Held::into_buffer));
    }

    /// Destroys the QP, and only then adds the buffers that it held to `free`.
    pub(crate) fn destroy(self, free: &mut Vec<RegisteredBuffer>) {
        drop(self.handle);
        free.extend(self.outstanding.into_iter().filter_map(Held::into_buffer));
    }
}

impl Held {
    fn into_buffer(self) -> Option<RegisteredBuffer> {
        if let Self::RegisteredBuffer(buffer) = self { Some(buffer) } else { None }
    }
}

/// Creates a QP for `depth` sends, with up to `inline` bytes each. Returns its number too.
pub(super) fn create(
    pd: &ProtectionDomain,
    kind: ibv_qp_type::Type,
    cq: &CompletionQueue,
    receives: Receives<'_>,
    (depth, inline): (usize, u32),
) -> Result<(Handle<ibv_qp>, u32), VerbsError> {
    // SAFETY: `ibv_qp_init_attr` holds only integers and pointers, so zeros are valid.
    let mut attributes: ibv_qp_init_attr = unsafe { mem::zeroed() };
    let mut parents = vec![&pd.handle as _, &cq.handle as _];
    attributes.qp_type = kind;
    (attributes.send_cq, attributes.recv_cq) = (cq.handle.as_ptr(), cq.handle.as_ptr());
    let sizes = &mut attributes.cap;
    (sizes.max_send_wr, sizes.max_send_sge, sizes.max_inline_data) = (depth as u32, 1, inline);
    match receives {
        Receives::Own(count) => (sizes.max_recv_wr, sizes.max_recv_sge) = (count as u32, 1),
        Receives::Scattered(count) => (sizes.max_recv_wr, sizes.max_recv_sge) = (count as u32, 2),
        Receives::Shared(Srq(srq)) => {
            attributes.srq = srq.as_ptr();
            parents.push(srq as &dyn super::AsParent);
        }
    }
    let library = pd.device.library;
    // SAFETY: all that `attributes` names is alive, and becomes a parent. `made` is dereferenced
    // only once it is known not to be null.
    unsafe {
        let made = (library.ibv_create_qp)(pd.handle.as_ptr(), &mut attributes);
        let handle = Handle::new("ibv_create_qp", made, library.ibv_destroy_qp, &parents)?;
        Ok((handle, (*made).qp_num))
    }
}

/// Moves a QP to `state`, with the attributes of `mask`, which `set` fills in.
pub(super) fn modify(
    library: &Library,
    qp: &Handle<ibv_qp>,
    state: ibv_qp_state::Type,
    mask: Mask,
    set: impl FnOnce(&mut ibv_qp_attr),
) -> Result<(), VerbsError> {
    // SAFETY: `ibv_qp_attr` holds only integers, so zeros are valid.
    let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
    attributes.qp_state = state;
    set(&mut attributes);
    let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
    // SAFETY: the handle keeps the QP alive, and `attributes` outlives the call.
    check("ibv_modify_qp", unsafe { (library.ibv_modify_qp)(qp.as_ptr(), &mut attributes, mask) })
}

pub(super) fn request(opcode: ibv_wr_opcode::Type) -> ibv_send_wr {
    // SAFETY: `ibv_send_wr` holds only integers and pointers, so zeros are valid.
    ibv_send_wr { opcode, ..unsafe { mem::zeroed() } }
}

fn send(immediate: u32) -> ibv_send_wr {
    let mut request = request(ibv_wr_opcode::IBV_WR_SEND_WITH_IMM);
    request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
    request
}
