//! A reliable-connected queue pair, and the work requests that are in its send queue.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::ops::Range;
use std::sync::Arc;
use std::{mem, ptr};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

use super::library::Library;
use super::queues::Finished;
use super::{Buffer, Domain, Handle, Obstacle, Port, Queues, Region, check};

/// Devices do not say how much they can send inline, so these are tried in turn.
const INLINE: [u32; 3] = [220, 60, 0];

/// A packet is sent again after 4.096 µs × 2¹⁸, about a second. To Soft-RoCE, 7 times is for ever.
const ACK_TIMEOUT: u8 = 18;
const RETRIES: u8 = 6;

/// A receiver that is out of buffers is slow, not dead: 7 means for ever, and 12 every 0.64 ms.
const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;

const HOP_LIMIT: u8 = 64;

/// The way to a peer's queue pair, and what the two ends have agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) lid: u16,
    pub(crate) gid: Ipv6Addr,
    pub(crate) global: bool,
    pub(crate) mtu: u16,
    pub(crate) pair: u32,
    /// The first packet sequence numbers.
    pub(crate) send_psn: u32,
    pub(crate) receive_psn: u32,
    /// The reads that either side may have outstanding.
    pub(crate) reads: u8,
}

/// What the device may use until a work request has finished.
enum Held {
    Nothing,
    Buffer(Buffer),
    Region(#[expect(dead_code, reason = "it is held to be dropped")] Arc<Region>),
}

pub(crate) struct QueuePair {
    /// It goes before what is outstanding.
    handle: Handle<ibv_qp>,
    outstanding: VecDeque<Held>,
    library: &'static Library,
    /// The work requests posted so far, which is also the identifier of the latest.
    posted: u64,
    /// The latest that asked for a completion.
    signalled: u64,
    pub(crate) number: u32,
    pub(crate) depth: usize,
    pub(crate) max_inline: usize,
    /// The reads that the device can have outstanding, either way.
    pub(crate) max_reads: u8,
}

impl QueuePair {
    /// A queue pair for up to `depth` work requests, which is yet to be connected.
    pub(crate) fn new(
        domain: &Domain,
        queues: &Queues,
        port: &Port,
        depth: usize,
    ) -> Result<Self, Obstacle> {
        let (library, limits) = (domain.device.library, &domain.device.limits);
        let depth = depth.min(limits.max_qp_wr as usize);
        let create = |inline| {
            // SAFETY: the attributes are numbers and pointers to live objects, its parents.
            unsafe {
                let mut attributes: ibv_qp_init_attr = mem::zeroed();
                attributes.qp_type = ibv_qp_type::IBV_QPT_RC;
                attributes.send_cq = queues.completions.as_ptr();
                attributes.recv_cq = queues.completions.as_ptr();
                attributes.srq = queues.receives.as_ptr();
                attributes.cap.max_send_wr = depth as u32;
                attributes.cap.max_send_sge = 1;
                attributes.cap.max_inline_data = inline;
                let made = (library.ibv_create_qp)(domain.handle.as_ptr(), &mut attributes);
                let parents = [&queues.completions as _, &queues.receives as _];
                let handle = Handle::new("ibv_create_qp", made, library.ibv_destroy_qp, &parents)?;
                Ok(((*made).qp_num, handle, inline))
            }
        };
        let created = INLINE[1..]
            .iter()
            .fold(create(INLINE[0]), |made, &inline| made.or_else(|_: Obstacle| create(inline)));
        let (number, handle, inline) = created?;
        let pair = Self {
            handle,
            outstanding: VecDeque::with_capacity(depth),
            library,
            posted: 0,
            signalled: 0,
            number,
            depth,
            max_inline: inline as usize,
            max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).min(255) as u8,
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        pair.enter(ibv_qp_state::IBV_QPS_INIT, mask, |attributes| {
            attributes.port_num = port.number;
            attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
        })?;
        Ok(pair)
    }

    /// Makes it ready to receive, and then to send.
    pub(crate) fn connect(&self, port: &Port, path: &Path) -> Result<(), Obstacle> {
        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let mask = mask | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC;
        self.enter(ibv_qp_state::IBV_QPS_RTR, mask | Mask::IBV_QP_MIN_RNR_TIMER, |attributes| {
            attributes.path_mtu = (path.mtu / 128).ilog2();
            attributes.dest_qp_num = path.pair;
            attributes.rq_psn = path.receive_psn;
            attributes.max_dest_rd_atomic = path.reads;
            attributes.min_rnr_timer = RNR_TIMER;
            let address = &mut attributes.ah_attr;
            (address.port_num, address.dlid) = (port.number, path.lid);
            if path.global {
                address.is_global = 1;
                address.grh.dgid.raw = path.gid.octets();
                (address.grh.sgid_index, address.grh.hop_limit) = (port.gid_index, HOP_LIMIT);
            }
        })?;
        let mask = Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC | Mask::IBV_QP_TIMEOUT;
        let mask = mask | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.enter(ibv_qp_state::IBV_QPS_RTS, mask, |attributes| {
            attributes.sq_psn = path.send_psn;
            attributes.max_rd_atomic = path.reads;
            attributes.timeout = ACK_TIMEOUT;
            (attributes.retry_cnt, attributes.rnr_retry) = (RETRIES, RNR_RETRIES);
        })
    }

    /// Stops it. What is outstanding, and whatever is posted later, completes with an error.
    pub(crate) fn flush(&self) -> Result<(), Obstacle> {
        self.enter(ibv_qp_state::IBV_QPS_ERR, Mask(0), |_| {})
    }

    fn enter(
        &self,
        state: ibv_qp_state::Type,
        mask: Mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<(), Obstacle> {
        // SAFETY: the attributes are all numbers.
        let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = state;
        set(&mut attributes);
        let (modify, mask) = (self.library.ibv_modify_qp, (mask | Mask::IBV_QP_STATE).0 as i32);
        // SAFETY: the queue pair is alive.
        check("ibv_modify_qp", unsafe { modify(self.handle.as_ptr(), &mut attributes, mask) })
    }

    /// The number of work requests posted so far.
    pub(crate) fn posted(&self) -> u64 {
        self.posted
    }

    /// The number of those that are known to have finished, well or not.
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
    ) -> Result<(), Obstacle> {
        let addr = bytes.as_ptr().expose_provenance() as u64;
        let element = ibv_sge { addr, length: bytes.len() as u32, lkey: 0 };
        let mut request = send(immediate);
        if !bytes.is_empty() {
            request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
        }
        self.post(request, element, Held::Nothing, signal)
    }

    /// Sends the first `len` bytes of `buffer`, which [`retire`](Self::retire) gives back.
    pub(crate) fn send(
        &mut self,
        buffer: Buffer,
        len: usize,
        immediate: u32,
        signal: bool,
    ) -> Result<(), Obstacle> {
        self.post(send(immediate), buffer.element(len), Held::Buffer(buffer), signal)
    }

    /// Reads into `range` of `region`, from an address and a key of the peer's.
    ///
    /// # Safety
    /// Nothing else may use those bytes until the read has finished, or the queue pair is dropped.
    pub(crate) unsafe fn read(
        &mut self,
        region: &Arc<Region>,
        range: Range<usize>,
        remote_addr: u64,
        rkey: u32,
    ) -> Result<(), Obstacle> {
        let addr = region.address + range.start as u64;
        let element = ibv_sge { addr, length: range.len() as u32, lkey: region.local_key() };
        let mut request = request(ibv_wr_opcode::IBV_WR_RDMA_READ);
        request.wr.rdma = rdma_t { remote_addr, rkey };
        self.post(request, element, Held::Region(region.clone()), true)
    }

    fn post(
        &mut self,
        mut request: ibv_send_wr,
        mut element: ibv_sge,
        held: Held,
        signal: bool,
    ) -> Result<(), Obstacle> {
        if self.room() == 0 {
            return Err(Obstacle::Call("ibv_post_send", rustix::io::Errno::NOBUFS));
        }
        request.wr_id = self.posted + 1;
        // A place in the queue is free again only once a completion at or behind it is polled.
        if signal || request.wr_id - self.signalled >= self.depth as u64 / 4 {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            self.signalled = request.wr_id;
        }
        // To some devices, an element of length 0 means 2 GiB.
        (request.sg_list, request.num_sge) = (&raw mut element, i32::from(element.length > 0));
        // SAFETY: the call copies the request and any inline bytes. Others are held until the
        // request has finished.
        let status =
            unsafe { ibv_post_send(self.handle.as_ptr(), &mut request, &mut ptr::null_mut()) };
        check("ibv_post_send", status)?;
        self.posted += 1;
        self.outstanding.push_back(held);
        Ok(())
    }

    /// Lets go of what the finished work requests held, and adds their buffers to `free`.
    pub(crate) fn retire(&mut self, Finished(id): Finished, free: &mut Vec<Buffer>) {
        let count = id.min(self.posted).saturating_sub(self.finished());
        free.extend(self.outstanding.drain(..count as usize).filter_map(Held::into_buffer));
    }

    /// Destroys it, and only then adds the buffers that it held to `free`.
    pub(crate) fn destroy(self, free: &mut Vec<Buffer>) {
        drop(self.handle);
        free.extend(self.outstanding.into_iter().filter_map(Held::into_buffer));
    }
}

impl Held {
    fn into_buffer(self) -> Option<Buffer> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }
}

fn request(opcode: ibv_wr_opcode::Type) -> ibv_send_wr {
    // SAFETY: a work request is numbers and pointers.
    ibv_send_wr { opcode, ..unsafe { mem::zeroed() } }
}

fn send(immediate: u32) -> ibv_send_wr {
    let mut request = request(ibv_wr_opcode::IBV_WR_SEND_WITH_IMM);
    request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
    request
}
