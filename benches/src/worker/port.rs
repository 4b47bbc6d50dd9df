//! An endpoint that counts its operations, and the memory that it may be lent.

#![allow(unsafe_code, reason = "libfabric borrows buffers past the end of a call")]

use std::{ptr, thread};

use anyhow::{Context, Result, anyhow, bail};
use weft_client::sys::*;
use weft_client::{Atomic, Error, Info, Message, Mr, Remote, RmaMessage, Stack};

use crate::contestant::Missing;
use crate::protocol::Access;

/// The key of every worker's memory region.
const KEY: u64 = 1;

/// Memory that is never freed, and to which no reference exists, so a provider may use it at any
/// time.
#[derive(Clone, Copy)]
pub(super) struct Buffer(*mut [u8]);

impl Buffer {
    /// Page-aligned memory, every page of which is touched.
    pub(super) fn leak(len: usize, byte: u8) -> Self {
        const PAGE: usize = 4096;
        let memory = Box::into_raw(vec![byte; len + PAGE].into_boxed_slice());
        Self(memory).slice(memory.cast::<u8>().align_offset(PAGE), len)
    }

    pub(super) fn empty() -> Self {
        Self(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0))
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(super) fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len() && len <= self.len() - offset);
        Self(ptr::slice_from_raw_parts_mut(self.0.cast::<u8>().wrapping_add(offset), len))
    }

    #[inline]
    pub(super) fn fill(self, byte: u8) {
        // SAFETY: the memory is valid, and no reference to it exists.
        unsafe { self.0.cast::<u8>().write_bytes(byte, self.len()) }
    }

    /// Whether every byte has this value.
    pub(super) fn holds(self, byte: u8) -> bool {
        // SAFETY: the memory is valid and initialised, and the index is within it.
        (0..self.len()).fold(true, |all, i| all & (unsafe { *self.0.cast::<u8>().add(i) } == byte))
    }
}

pub(super) struct Port {
    /// It comes first, to close before its domain.
    _region: Option<Mr>,
    pub(super) stack: Stack,
    pub(super) peers: Vec<fi_addr_t>,
    /// Whether an empty poll gives the processor away, for when workers outnumber processors.
    pub(super) yields: bool,
    inject_size: usize,
    /// Operations whose completions are still to come.
    pending: usize,
    entries: [fi_cq_tagged_entry; 64],
}

impl Port {
    pub(super) fn open(provider: &str, waitable: bool, access: Option<Access>) -> Result<Self> {
        let mut hints = Info::hints(provider);
        hints.caps = match access {
            None => FI_TAGGED,
            Some(Access::Write | Access::Read) => FI_TAGGED | FI_RMA,
            Some(Access::FetchAdd) => FI_TAGGED | FI_ATOMIC,
        };
        hints.ep_mut().r#type = FI_EP_RDM;
        hints.tx_mut().msg_order = FI_ORDER_SAS;
        hints.rx_mut().msg_order = FI_ORDER_SAS;
        hints.domain_mut().threading = FI_THREAD_DOMAIN;
        let info = match hints.query().get() {
            Err(Error(FI_ENODATA)) => bail!(Missing(format!(
                "libfabric has no {provider} for this; FI_LOG_LEVEL=info tells why"
            ))),
            result => result.context("fi_getinfo")?,
        };

        let inject_size = info.tx().inject_size;
        let wait_obj = if waitable { FI_WAIT_UNSPEC } else { FI_WAIT_NONE };
        let stack = Stack::open(info, fi_cq_attr { wait_obj, ..Default::default() });
        let stack = stack.context("opening an endpoint")?;
        let entries = std::array::from_fn(|_| Default::default());
        let rights = FI_REMOTE_READ | FI_REMOTE_WRITE;
        // SAFETY: a `Buffer` is valid for ever.
        let register =
            |_| unsafe { Mr::register(&stack.domain, Buffer::leak(8, 0).0, rights, KEY) };
        let _region = access.map(register).transpose().context("fi_mr_reg")?;
        Ok(Self {
            _region,
            stack,
            peers: Vec::new(),
            yields: false,
            inject_size,
            pending: 0,
            entries,
        })
    }

    pub(super) fn insert(&mut self, address: &[u8]) -> Result<()> {
        self.peers.push(self.stack.av.insert(address).context("fi_av_insert")?);
        Ok(())
    }

    /// Sends, by `fi_tinject` where the size allows.
    #[inline(always)]
    pub(super) fn send(&mut self, buffer: Buffer, peer: fi_addr_t, tag: u64) -> Result<()> {
        if buffer.len() <= self.inject_size {
            // SAFETY: the memory is valid, and no pattern receives into a buffer that it sends.
            return self.retry(|stack| stack.endpoint.tinject(unsafe { &*buffer.0 }, peer, tag));
        }
        self.pending += 1;
        // SAFETY: a `Buffer` is valid for ever.
        self.retry(|stack| unsafe { stack.endpoint.tsend(buffer.0, peer, tag, 1) })
    }

    /// Starts an empty send that completes only once the peer has it.
    pub(super) fn send_for_delivery(&mut self, addr: fi_addr_t) -> weft_client::Result {
        let message = Message { addr, context: 1, ..Default::default() };
        // SAFETY: the message has no buffer.
        unsafe { self.stack.endpoint.tsendmsg(&message, FI_COMPLETION | FI_DELIVERY_COMPLETE) }
    }

    #[inline(always)]
    pub(super) fn receive(&mut self, buffer: Buffer, tag: u64) -> Result<()> {
        self.pending += 1;
        // SAFETY: a `Buffer` is valid for ever.
        self.retry(|stack| unsafe { stack.endpoint.trecv(buffer.0, FI_ADDR_UNSPEC, tag, 0, 1) })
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
        let iov = &[iovec { iov_base: input.0.cast(), iov_len: input.len() }];
        let rma_iov = &[fi_rma_iov { addr: 0, len: input.len(), key: KEY }];
        let write = RmaMessage { iov, addr: peer, rma_iov, context: 1, data: 0 };
        let sum = Atomic { datatype: FI_UINT64, op: FI_SUM };
        self.pending += 1;
        // SAFETY: a `Buffer` is valid for ever.
        self.retry(|Stack { endpoint, .. }| unsafe {
            match access {
                Access::Write => endpoint.writemsg(&write, FI_COMPLETION | FI_DELIVERY_COMPLETE),
                Access::Read => endpoint.read(output.0, remote, 1),
                Access::FetchAdd => {
                    let operand = fi_ioc { addr: input.0.cast(), count: 1 };
                    endpoint.fetch_atomic(operand, output.0.cast(), remote, sum, 1)
                }
            }
        })
    }

    #[inline(always)]
    fn retry(&mut self, call: impl Fn(&Stack) -> weft_client::Result) -> Result<()> {
        loop {
            match call(&self.stack) {
                Ok(()) => return Ok(()),
                Err(Error(FI_EAGAIN)) => self.poll()?,
                Err(error) => return Err(self.explain(error)),
            }
        }
    }

    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<()> {
        match self.stack.cq.read(&mut self.entries) {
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

    #[cold]
    fn explain(&self, error: Error) -> anyhow::Error {
        match (error, self.stack.cq.read_error()) {
            (Error(FI_EAVAIL), Ok(entry)) => anyhow!("an operation ended in {}", Error(entry.err)),
            _ => anyhow!("a call gave {error}"),
        }
    }
}
