//! An endpoint with a queue of its own, which counts its pending operations.

#![allow(unsafe_code, reason = "libfabric borrows buffers past the end of a call")]

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use weft_client::sys::*;
use weft_client::{Atomic, Cq, Error, Message, Mr, Object, Remote, RmaMessage};

use super::buffer::Buffer;
use super::domain::Domain;
use crate::protocol::{Access, Address};

/// The key of every worker's memory region.
const KEY: u64 = 1;

/// The remote CQ data of every message. MPI libraries send their rank there.
const RANK: u64 = 1;

/// How many completions a poll asks for.
const BATCH: usize = 64;

/// The objects are in the order in which they close. The alignment keeps two threads' endpoints
/// out of each other's cache lines.
#[repr(align(128))]
pub(super) struct Endpoint {
    pub(super) region: Option<Mr>,
    pub(super) raw: weft_client::Endpoint,
    pub(super) cq: Cq,
    pub(super) domain: Arc<Domain>,
    pub(super) peers: Vec<fi_addr_t>,
    /// Whether an empty poll yields the processor, for when workers outnumber processors.
    pub(super) yields: bool,
    /// Operations whose completions are still to come.
    pub(super) pending: usize,
    inject_size: usize,
    sends_data: bool,
    reads_sources: bool,
    entries: Box<[fi_cq_tagged_entry]>,
    sources: Box<[fi_addr_t]>,
}

// SAFETY: only the entries' contexts keep it from being `Send`, and those are never dereferenced.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(super) fn open(domain: &Arc<Domain>) -> Result<Self> {
        let raw = weft_client::Endpoint::open(&domain.raw, &domain.info).context("fi_endpoint")?;
        Self::enable(domain, raw)
    }

    /// Binds an endpoint of the domain to its vector and to a new queue, and enables it.
    pub(super) fn enable(domain: &Arc<Domain>, raw: weft_client::Endpoint) -> Result<Self> {
        let Domain { info, setup, .. } = &**domain;
        let attr = fi_cq_attr { wait_obj: setup.wait_obj, ..Default::default() };
        let cq = Cq::open(&domain.raw, attr).context("fi_cq_open")?;
        raw.bind(&domain.av, 0).and(raw.bind(&cq, FI_TRANSMIT | FI_RECV)).context("fi_ep_bind")?;
        raw.enable().context("fi_enable")?;

        let rights = FI_REMOTE_READ | FI_REMOTE_WRITE;
        // SAFETY: a `Buffer` is never freed.
        let register =
            || unsafe { Mr::register(&domain.raw, Buffer::leak(8, 0).raw(), rights, KEY) };
        let region = (setup.caps & (FI_RMA | FI_ATOMIC) != 0).then(register);
        Ok(Self {
            region: region.transpose().context("fi_mr_reg")?,
            raw,
            cq,
            domain: Arc::clone(domain),
            peers: Vec::new(),
            yields: false,
            pending: 0,
            inject_size: info.tx().inject_size,
            sends_data: info.domain().cq_data_size > 0,
            reads_sources: setup.caps & FI_SOURCE != 0,
            entries: vec![Default::default(); BATCH].into(),
            sources: vec![0; BATCH].into(),
        })
    }

    pub(super) fn name(&self) -> Result<Address> {
        self.raw.name().context("fi_getname")
    }

    /// Inserts an address, and appends it to the peers.
    pub(super) fn insert(&mut self, address: &[u8]) -> Result<fi_addr_t> {
        let peer = self.domain.av.insert(address).context("fi_av_insert")?;
        self.peers.push(peer);
        Ok(peer)
    }

    /// Sends as MPI libraries do: by an inject if the size allows, and with CQ data if the provider
    /// has it.
    #[inline(always)]
    pub(super) fn send(&mut self, buffer: Buffer, peer: fi_addr_t, tag: u64) -> Result<()> {
        let (bytes, injects) = (buffer.raw(), buffer.len() <= self.inject_size);
        let sends_data = self.sends_data;
        self.pending += usize::from(!injects);
        // SAFETY: a `Buffer` is never freed, and no pattern receives into a buffer that it sends.
        self.retry(|raw| unsafe {
            match (injects, sends_data) {
                (true, true) => raw.tinjectdata(&*bytes, RANK, peer, tag),
                (true, false) => raw.tinject(&*bytes, peer, tag),
                (false, true) => raw.tsenddata(bytes, RANK, peer, tag, 1),
                (false, false) => raw.tsend(bytes, peer, tag, 1),
            }
        })
    }

    /// Starts an empty send that completes only once the peer has it.
    pub(super) fn send_for_delivery(&mut self, addr: fi_addr_t) -> weft_client::Result {
        let message = Message { addr, context: 1, ..Default::default() };
        // SAFETY: the message has no buffer.
        unsafe { self.raw.tsendmsg(&message, FI_COMPLETION | FI_DELIVERY_COMPLETE) }
    }

    /// A provider without `FI_DIRECTED_RECV` ignores `source`.
    #[inline(always)]
    pub(super) fn receive(&mut self, buffer: Buffer, source: fi_addr_t, tag: u64) -> Result<()> {
        self.pending += 1;
        // SAFETY: a `Buffer` is never freed.
        self.retry(|raw| unsafe { raw.trecv(buffer.raw(), source, tag, 0, 1) })
    }

    /// Starts an operation on the peer's region, which completes once it has taken effect.
    #[inline(always)]
    pub(super) fn access(
        &mut self,
        access: Access,
        input: Buffer,
        output: Buffer,
        peer: fi_addr_t,
    ) -> Result<()> {
        let remote = Remote { peer, addr: 0, key: KEY };
        let iov = &[iovec { iov_base: input.raw().cast(), iov_len: input.len() }];
        let rma_iov = &[fi_rma_iov { addr: 0, len: input.len(), key: KEY }];
        let write = RmaMessage { iov, addr: peer, rma_iov, context: 1, data: 0 };
        let sum = Atomic { datatype: FI_UINT64, op: FI_SUM };
        self.pending += 1;
        // SAFETY: a `Buffer` is never freed.
        self.retry(|raw| unsafe {
            match access {
                Access::Write => raw.writemsg(&write, FI_COMPLETION | FI_DELIVERY_COMPLETE),
                Access::Read => raw.read(output.raw(), remote, 1),
                Access::FetchAdd => {
                    let operand = fi_ioc { addr: input.raw().cast(), count: 1 };
                    raw.fetch_atomic(operand, output.raw().cast(), remote, sum, 1)
                }
            }
        })
    }

    /// Makes a call, and polls for as long as it gives `FI_EAGAIN`.
    #[inline(always)]
    pub(super) fn retry(
        &mut self,
        call: impl Fn(&weft_client::Endpoint) -> weft_client::Result,
    ) -> Result<()> {
        loop {
            match call(&self.raw) {
                Ok(()) => return Ok(()),
                Err(Error(FI_EAGAIN)) => self.poll()?,
                Err(error) => return Err(self.explain(error)),
            }
        }
    }

    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<()> {
        let read = match self.reads_sources {
            true => self.cq.read_from(&mut self.entries, &mut self.sources),
            false => self.cq.read(&mut self.entries),
        };
        match read {
            Ok(count) => self.pending -= count,
            Err(Error(FI_EAGAIN)) if self.yields => thread::yield_now(),
            Err(Error(FI_EAGAIN)) => {}
            Err(error) => return Err(self.explain(error)),
        }
        Ok(())
    }

    /// Polls until no more than `left` operations are pending.
    #[inline(always)]
    pub(super) fn wait(&mut self, left: usize) -> Result<()> {
        while self.pending > left {
            self.poll()?;
        }
        Ok(())
    }

    /// Polls until every pending operation has failed.
    pub(super) fn wait_for_failures(&mut self) -> Result<()> {
        while self.pending > 0 {
            match self.cq.read(&mut self.entries) {
                Err(Error(FI_EAGAIN)) => continue,
                Err(Error(FI_EAVAIL)) => self.cq.read_error().context("fi_cq_readerr")?,
                other => return Err(anyhow!("fi_cq_read gave {other:?}, and not a failure")),
            };
            self.pending -= 1;
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, error: Error) -> anyhow::Error {
        match (error, self.cq.read_error()) {
            (Error(FI_EAVAIL), Ok(entry)) => anyhow!("an operation ended in {}", Error(entry.err)),
            _ => anyhow!("a call gave {error}"),
        }
    }
}
