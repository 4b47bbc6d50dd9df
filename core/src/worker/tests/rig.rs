//! One enabled endpoint with selective completion, what it is bound to, and memory for its operations.

use std::slice;
use std::sync::Arc;

use weft_sys::*;

use super::provider::Holder;
use crate::completion::completions::Completions;
use crate::completion::cq::Entry;
use crate::completion::cq::tests::entries;
use crate::domain::av::table::Table;
use crate::domain::av::vector::AddressVector;
use crate::endpoint::call::Call;
use crate::endpoint::state::BOTH;
use crate::error::Errno;
use crate::op::iov::{Iov, UserIov};
use crate::op::message::{Envelope, Filter, Header};
use crate::op::transfer::RecvOp;
use crate::worker::counter::CounterHandle;
use crate::worker::cq::CqHandle;
use crate::worker::domain::Workers;
use crate::worker::endpoint::EndpointHandle;
use crate::worker::srx::SrxHandle;

pub(super) const HEADER: Header = Header { tagged: false, tag: 0, data: None };
const FILTER: Filter = Filter { tagged: false, tag: 0, ignore: 0, source: None };

pub(super) struct Rig {
    pub(super) domain: Arc<Workers<Holder>>,
    pub(super) av: Arc<AddressVector>,
    pub(super) cq: CqHandle<Holder>,
    pub(super) counter: CounterHandle<Holder>,
    pub(super) srx: Option<SrxHandle<Holder>>,
    endpoint: Option<EndpointHandle<Holder>>,
    pub(super) memory: Vec<u8>,
}

impl Rig {
    pub(super) fn new() -> Self {
        Self::open(Workers::new(Holder::new()).into(), false)
    }

    /// The same, with its receives posted to a shared context.
    pub(super) fn sharing() -> Self {
        Self::open(Workers::new(Holder::new()).into(), true)
    }

    /// Another in the same domain, which shares nothing else with this one.
    pub(super) fn sibling(&self) -> Self {
        Self::open(self.domain.clone(), false)
    }

    fn open(domain: Arc<Workers<Holder>>, shared: bool) -> Self {
        let endpoint = EndpointHandle::new(&domain, Holder::new(), FI_SEND | FI_RECV | FI_SOURCE);
        let av = Arc::new(AddressVector::new(0, Table::default()));
        av.extend(|table| table.insert(endpoint.address())).unwrap();
        let (cq, counter) = (CqHandle::new(&domain), CounterHandle::new(&domain));
        endpoint.bind_cq(&cq, BOTH | FI_SELECTIVE_COMPLETION).unwrap();
        endpoint.bind_counter(&counter, BOTH).unwrap();
        let srx = shared.then(|| SrxHandle::new(&domain)).inspect(|srx| {
            srx.set_min_multi_recv(16);
            endpoint.bind_srx(srx).unwrap();
        });
        endpoint.with(|it| it.min_multi_recv = 16);
        endpoint.start(|it| it.bind_av(&av).and_then(|()| it.enable(BOTH))).unwrap();
        Self { domain, av, cq, counter, srx, endpoint: Some(endpoint), memory: (0..64).collect() }
    }

    pub(super) fn endpoint(&self) -> &EndpointHandle<Holder> {
        self.endpoint.as_ref().unwrap()
    }

    pub(super) fn close(&mut self) {
        if let Some(endpoint) = self.endpoint.take() {
            // SAFETY: the handle has no clones, and is dropped at once.
            unsafe { EndpointHandle::close(&self.domain, slice::from_ref(&endpoint)) };
        }
    }

    /// Sends or receives with these `(start, len)` pieces of the memory, as an entry point does.
    pub(super) fn post(&mut self, pieces: &[(usize, usize)], flags: u64) -> Result<(), Errno> {
        let base = self.memory.as_mut_ptr();
        let piece =
            |&(start, iov_len)| iovec { iov_base: base.wrapping_add(start).cast(), iov_len };
        let iov: Vec<_> = pieces.iter().map(piece).collect();
        // SAFETY: the pieces lie in the memory, which outlives the endpoint.
        let buffers = unsafe { UserIov::new(Iov::Many(&iov, std::ptr::null_mut())) };
        let (call, ep) = (Call { buffers, peer: 0, context: 1, flags }, self.endpoint());
        let posted = match (flags & FI_SEND, &self.srx) {
            (0, Some(srx)) => srx.recv(call, FILTER),
            (0, None) => ep.recv_plain(call, FILTER).unwrap_or_else(|| ep.recv(call, FILTER, None)),
            _ => ep.send_plain(call, HEADER).unwrap_or_else(|| ep.send(call, HEADER, None)),
        };
        posted.map_err(|error| error.errno())
    }

    pub(super) fn held<R>(&self, look: impl FnOnce(&mut Holder) -> R) -> R {
        self.endpoint().with(|endpoint| look(&mut endpoint.provider))
    }

    pub(super) fn done<R>(&self, end: impl FnOnce(&mut Completions<'_>) -> R) -> R {
        self.endpoint().with(|endpoint| end(&mut endpoint.split().1))
    }

    pub(super) fn take_recv(&self) -> RecvOp {
        self.held(|it| it.recvs.remove(0))
    }

    pub(super) fn deliver(&self, op: RecvOp, len: usize) {
        let source = self.endpoint().address();
        self.done(|done| done.received(op, Envelope { source, tag: 0, data: None, len }));
    }

    /// The counter's successes and errors.
    pub(super) fn counts(&self) -> [u64; 2] {
        [false, true].map(|of_errors| self.counter.read(of_errors))
    }

    /// All entries in order, each with its error code and overflow if it is a failure.
    pub(super) fn entries(&self) -> Vec<(Entry, Option<(Errno, usize)>)> {
        let next = || match entries(1, |it| self.cq.read(it).try_into().or(Err(Errno::AGAIN))) {
            Ok(entries) => Some((entries[0], None)),
            Err(_) => self.cq.read_failure(|it| (it.entry, Some((it.error.errno(), it.overflow)))),
        };
        std::iter::from_fn(next).collect()
    }

    /// For each entry: where its data starts, its length, its error, and whether it frees the buffer.
    pub(super) fn receives(&self) -> Vec<(usize, usize, Option<Errno>, bool)> {
        let base = self.memory.as_ptr().addr();
        let describe = |(entry, failure): (Entry, Option<(Errno, usize)>)| {
            (entry.buf - base, entry.len, failure.map(|it| it.0), entry.flags & FI_MULTI_RECV != 0)
        };
        self.entries().into_iter().map(describe).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.close();
    }
}
