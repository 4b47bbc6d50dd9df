//! Transfers for threads. A [`Node`](super::Node) keeps its accounts for one thread, so here an
//! operation's context is a flag, which whoever reads its completion raises.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use weft_client::sys::*;
use weft_client::{Counter, Cq, Endpoint, Error, Object, Result, Stack};

use super::{KIB, pattern, until};

/// Reads the queue once, and raises the flag of each completion.
fn raise_flags(cq: &Cq) {
    let mut entries = [fi_cq_tagged_entry::default(); 8];
    match cq.read(&mut entries) {
        Ok(count) => entries[..count].iter().for_each(|entry| {
            // SAFETY: `complete` keeps its flag alive until it is raised.
            let flag = unsafe { &*entry.op_context.cast::<AtomicBool>() };
            assert!(!flag.swap(true, Release), "an operation ended twice");
        }),
        Err(error) => assert_eq!(error, Error(FI_EAGAIN), "{:?}", cq.read_error()),
    }
}

/// Posts an operation with the context that it is given, and waits until any thread sees it end.
pub(crate) fn complete(cq: &Cq, mut post: impl FnMut(usize) -> Result) {
    let flag = AtomicBool::new(false);
    until("room to post", || match post((&raw const flag).expose_provenance()) {
        Err(Error(FI_EAGAIN)) => (raise_flags(cq), false).1,
        posted => posted.map(|()| true).unwrap(),
    });
    until("a completion", || (raise_flags(cq), flag.load(Acquire)).1);
}

/// One thread's tagged traffic with one peer. Each direction has an endpoint, and its queue.
#[derive(Clone, Copy)]
pub(crate) struct Flow<'a> {
    pub(crate) tx: (&'a Endpoint, &'a Cq),
    pub(crate) rx: (&'a Endpoint, &'a Cq),
    pub(crate) peer: fi_addr_t,
    pub(crate) tag: u64,
}

impl<'a> Flow<'a> {
    pub(crate) fn new(endpoint: &'a Endpoint, cq: &'a Cq, peer: fi_addr_t) -> Self {
        Self { tx: (endpoint, cq), rx: (endpoint, cq), peer, tag: 0 }
    }

    fn send(self, payload: &[u8]) {
        let Self { tx: (endpoint, cq), peer, tag, .. } = self;
        // SAFETY: the payload is borrowed until `complete` has seen the send end.
        complete(cq, |context| unsafe { endpoint.tsend(payload, peer, tag, context) });
    }

    fn expect(self, payload: &[u8]) {
        let (Self { rx: (endpoint, cq), tag, .. }, mut buffer) = (self, vec![0; payload.len()]);
        // SAFETY: the buffer is neither read nor freed until `complete` has seen the receive end.
        complete(cq, |context| unsafe {
            endpoint.trecv(&mut buffer[..], FI_ADDR_UNSPEC, tag, 0, context)
        });
        assert!(buffer == payload, "a message of {} bytes with tag {tag} is wrong", payload.len());
    }

    /// Trades eager and rendezvous messages with a peer that does the same, but is not `first`.
    pub(crate) fn ping_pong(self, first: bool) {
        for round in 0..200 {
            let len = [8, 4 * KIB, 8, 64 * KIB][round % 4];
            let payload = pattern(round << 8 | self.tag as usize, len);
            for sends in [first, !first] {
                if sends { self.send(&payload) } else { self.expect(&payload) }
            }
        }
    }

    /// Sends an eager message and receives it. The peer is the receiving endpoint itself.
    pub(crate) fn loop_back(self, seed: usize) {
        let payload = pattern(seed, [8, KIB][seed % 2]);
        self.send(&payload);
        self.expect(&payload);
    }
}

/// An endpoint that shares its queue and its counter with no other. Both can block.
pub(crate) struct Dedicated {
    pub(crate) endpoint: Endpoint,
    pub(crate) cq: Cq,
    /// Counts its receives.
    pub(crate) counter: Counter,
    /// Its own address in the domain's vector.
    pub(crate) addr: fi_addr_t,
}

impl Dedicated {
    /// Opens it in the stack's domain, on the stack's vector.
    pub(crate) fn open(stack: &Stack) -> Self {
        let attr = fi_cq_attr { wait_obj: FI_WAIT_FD, ..Default::default() };
        let open = || -> Result<Self> {
            let cq = Cq::open(&stack.domain, attr)?;
            let counter = Counter::open(&stack.domain, FI_WAIT_UNSPEC)?;
            let endpoint = Endpoint::open(&stack.domain, &stack.info)?;
            endpoint.bind(&stack.av, 0)?;
            endpoint.bind(&cq, FI_TRANSMIT | FI_RECV)?;
            endpoint.bind(&counter, FI_RECV)?;
            endpoint.enable()?;
            Ok(Self { addr: stack.av.insert(&endpoint.name()?)?, endpoint, cq, counter })
        };
        open().expect("opening an endpoint with its own queue")
    }

    pub(crate) fn name(&self) -> Vec<u8> {
        self.endpoint.name().expect("fi_getname")
    }

    pub(crate) fn flow(&self, peer: fi_addr_t) -> Flow<'_> {
        Flow::new(&self.endpoint, &self.cq, peer)
    }

    pub(crate) fn loop_back(&self, seed: usize) {
        self.flow(self.addr).loop_back(seed);
    }

    #[track_caller]
    pub(crate) fn close(self) {
        self.endpoint.close().expect("closing the endpoint");
        self.counter.close().expect("closing the counter");
        self.cq.close().expect("closing the queue");
    }
}
