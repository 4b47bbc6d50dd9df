//! The data path, on a provider that holds its operations for a test to end.

#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::*;
use crate::atomic::{Atomic, Form};
use crate::cm::{Events, Tap};
use crate::counter::Counter;
use crate::cq::Entry;
use crate::op::Loan;
use crate::region::Region;
use crate::shared_rx::SharedRx;
use crate::{
    Capabilities, Caps, CmEvent, ConnRequest, Domain, EndpointConfig, Envelope, Interface, Params,
    Target, Visit, Wait,
};

#[derive(Default)]
struct Holder {
    sends: Vec<(SendOp, Level)>,
    recvs: Vec<RecvOp>,
    /// The lengths of its unexpected messages.
    unexpected: Vec<usize>,
}

impl Provider for Holder {
    const NAME: &'static str = "holder";
    const VERSION: (u16, u16) = (0, 0);
    const CAPABILITIES: Capabilities = Capabilities {
        caps: Caps::all(),
        level: Level::Delivery,
        inject_size: 8,
        ..Capabilities::MINIMAL
    };
    type Domain = Self;

    fn interfaces(_: &Params) -> Result<Vec<Interface>> {
        Ok(vec![])
    }
}

impl Domain for Holder {
    type Endpoint = Self;

    fn open(_: &Params, _: &Interface) -> Result<Self> {
        Ok(Self::default())
    }

    fn endpoint(&mut self, _: &EndpointConfig<'_>) -> Result<Self> {
        Ok(Self::default())
    }
}

impl Endpoint for Holder {
    type Claim = ();

    fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], 7).into()
    }

    fn inject(&mut self, _: Peer, _: Header, _: &[u8], _: &mut Completions) -> Result<()> {
        Err(Errno::AGAIN.into())
    }

    fn send(
        &mut self,
        _: Peer,
        _: Header,
        level: Level,
        op: SendOp,
        _: &mut Completions,
    ) -> Result<()> {
        self.sends.push((op, level));
        Ok(())
    }

    fn recv(&mut self, _: Filter, op: RecvOp, _: &mut Completions) -> Result<()> {
        self.recvs.push(op);
        Ok(())
    }

    fn cancel(&mut self, wanted: impl Fn(&RecvOp) -> bool) -> Option<RecvOp> {
        self.recvs.iter().position(wanted).map(|index| self.recvs.remove(index))
    }

    fn peek(&mut self, _: Filter) -> Option<Envelope> {
        let &len = self.unexpected.last()?;
        Some(Envelope { source: self.address(), tag: 0, data: None, len })
    }

    fn claim(&mut self, filter: Filter) -> Option<((), Envelope)> {
        let envelope = self.peek(filter)?;
        self.unexpected.pop().map(|_| ((), envelope))
    }

    fn recv_claimed(&mut self, (): (), op: RecvOp, _: &mut Completions) {
        self.recvs.push(op);
    }

    fn abort(&mut self, done: &mut Completions) {
        self.recvs.drain(..).for_each(|op| done.recv_failed(op, Errno::CONNRESET.into()));
    }

    fn progress(&mut self, _: &mut Completions) -> bool {
        false
    }

    fn arm(&mut self) -> Wait {
        Wait::Busy
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        unreachable!("it never lets a thread sleep")
    }
}

const HEADER: Header = Header { tagged: false, tag: 0, data: None };
const FILTER: Filter = Filter { tagged: false, tag: 0, ignore: 0, source: None };

/// One enabled endpoint with selective completion, whose keys are all 0, and memory to lend it.
struct Rig {
    state: State<Holder>,
    memory: Vec<u8>,
}

impl Rig {
    fn new() -> Self {
        let mut state = State::new(Holder::default());
        let mut port = Port::<Holder>::new(Holder::default(), FI_SEND | FI_RECV | FI_SOURCE);
        port.bind_av(state.avs.insert(Default::default())).unwrap();
        let cq = state.sinks.cqs.insert(Default::default());
        port.bind_cq(cq, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION).unwrap();
        let counter = state.sinks.counters.insert(Default::default());
        port.outlet.counters.bind(counter, FI_SEND | FI_RECV).unwrap();
        port.enable(crate::port::BOTH).unwrap();
        port.min_multi_recv = 16;
        state.avs[0].insert(port.endpoint.address()).unwrap();
        state.ports.insert(port);
        Self { state, memory: (0..64).collect() }
    }

    /// The same, with its receives posted to a shared context.
    fn sharing() -> Self {
        let (mut rig, mut shared) = (Self::new(), SharedRx::new());
        (shared.members, shared.min_multi_recv) = (vec![0], 16);
        rig.state.shared.insert(shared);
        rig
    }

    /// Sends or receives with these `(start, len)` pieces of the memory.
    fn post(&mut self, pieces: &[(usize, usize)], flags: u64) -> Result<(), Errno> {
        let base = self.memory.as_mut_ptr();
        let piece =
            |&(start, iov_len)| iovec { iov_base: base.wrapping_add(start).cast(), iov_len };
        let iov: Vec<_> = pieces.iter().map(piece).collect();
        // SAFETY: the pieces lie in the memory, which outlives the state.
        let buffers = unsafe { Lent::new(Loan::Many(&iov)) };
        let call = Call { buffers, peer: 0, context: 1, flags };
        let posted = match flags & FI_SEND {
            0 if self.state.shares_receives(0) => self.state.recv_shared(0, call, FILTER),
            0 => self.state.recv(0, call, FILTER),
            _ => self.state.send_slowly(0, call, HEADER, None),
        };
        posted.map_err(|error| error.errno())
    }

    fn held(&mut self) -> &mut Holder {
        &mut self.state.ports[0].endpoint
    }

    fn done(&mut self) -> Completions<'_> {
        self.state.done(0)
    }

    fn deliver(&mut self, op: RecvOp, len: usize) {
        let source = self.held().address();
        self.done().received(op, Envelope { source, tag: 0, data: None, len });
    }

    /// All entries in order, each with its error code and overflow if it is a failure.
    fn entries(&mut self) -> Vec<(Entry, Option<(Errno, usize)>)> {
        let (cq, mut entries) = (&mut self.state.sinks.cqs[0], Vec::new());
        while cq.read(1, |_, entry| entries.push((*entry, None))) != Err(Errno::AGAIN) {
            if let Some(it) = (cq.ready() == 0).then(|| cq.read_failure()).flatten() {
                entries.push((it.entry, Some((it.error.errno(), it.overflow))));
            }
        }
        entries
    }

    /// For each entry: where its data starts, its length, its error, and whether it frees the buffer.
    fn receipts(&mut self) -> Vec<(usize, usize, Option<Errno>, bool)> {
        let base = self.memory.as_ptr().addr();
        let receipt = |(entry, failure): (Entry, Option<(Errno, usize)>)| {
            (entry.buf - base, entry.len, failure.map(|it| it.0), entry.flags & FI_MULTI_RECV != 0)
        };
        self.entries().into_iter().map(receipt).collect()
    }
}

#[test]
fn a_vector_is_walked_by_its_pieces() {
    let mut rig = Rig::new();
    rig.post(&[(4, 2), (9, 0), (20, 3)], FI_SEND | FI_DELIVERY_COMPLETE).unwrap();
    let (op, level) = rig.held().sends.remove(0);
    assert_eq!((op.len(), level), (5, Level::Delivery));
    let chunks: [&[u8]; 4] = [&[4, 5], &[20, 21, 22], &[22], &[]];
    assert_eq!([0, 2, 4, 5].map(|offset| op.chunk(offset)), chunks);
}

#[test]
fn an_injected_buffer_is_free_on_return() {
    let mut rig = Rig::new();
    rig.post(&[(4, 2), (20, 1)], FI_SEND | FI_INJECT).unwrap();
    rig.memory.fill(0);
    assert_eq!(rig.held().sends[0].0.chunk(0), [4, 5, 20]);
    assert_eq!(rig.post(&[(0, 9)], FI_SEND | FI_INJECT), Err(Errno::MSGSIZE));
}

#[test]
fn what_the_provider_lacks_never_reaches_it() {
    let mut rig = Rig::new();
    assert_eq!(rig.post(&[], FI_SEND | FI_MATCH_COMPLETE), Err(Errno::BADFLAGS));
    assert_eq!(rig.post(&[], FI_RECV | FI_PEEK), Err(Errno::BADFLAGS));
    assert_eq!(rig.post(&[(0, 8), (8, 8)], FI_MULTI_RECV), Err(Errno::INVAL));
    rig.state.remove_addresses(0, &[0]).unwrap();
    assert_eq!(rig.post(&[], FI_SEND), Err(Errno::INVAL));
    assert!(rig.held().sends.is_empty() && rig.held().recvs.is_empty());
}

#[test]
fn selective_completion_hides_success_but_not_failure() {
    let mut rig = Rig::new();
    for flags in [0, FI_COMPLETION, 0] {
        rig.post(&[], FI_SEND | flags).unwrap();
    }
    let [silent, reported, failed] = [(); 3].map(|()| rig.held().sends.remove(0).0);
    rig.done().sent(silent);
    rig.done().sent(reported);
    rig.done().send_failed(failed, Errno::IO.into());
    let entry = Entry::bare(1, FI_MSG | FI_SEND);
    assert_eq!(rig.entries(), [(entry, None), (entry, Some((Errno::IO, 0)))]);
    assert_eq!(rig.state.sinks.counters[0], Counter { successes: 2, errors: 1, serial: 0 });
}

#[test]
fn a_truncation_tells_what_fitted_and_what_did_not() {
    let mut rig = Rig::new();
    rig.post(&[(0, 8)], FI_RECV).unwrap();
    let mut op = rig.held().recvs.remove(0);
    assert!(op.carve(1).is_none());
    rig.deliver(op, 11);
    let (entry, failure) = rig.entries().remove(0);
    assert_eq!((entry.len, entry.source, failure), (8, 0, Some((Errno::TRUNC, 3))));
}

#[test]
fn a_multi_receive_buffer_is_freed_by_whichever_piece_ends_last() {
    let mut rig = Rig::new();
    rig.post(&[(0, 64)], FI_MULTI_RECV | FI_COMPLETION).unwrap();
    let mut rest = rig.held().recvs.remove(0);
    let [mut first, empty, second] = [40, 0, 8].map(|len| rest.carve(len).unwrap());
    assert!(rest.carve(1).is_none() && first.carve(1).is_none());
    rig.deliver(rest, 1);
    rig.deliver(second, 8);
    rig.done().recv_failed(empty, Errno::IO.into());
    rig.deliver(first, 40);
    assert_eq!(
        rig.receipts(),
        [
            (48, 1, None, false),
            (40, 8, None, false),
            (40, 0, Some(Errno::IO), false),
            (0, 40, None, true)
        ]
    );
    assert_eq!(rig.state.sinks.counters[0], Counter { successes: 3, errors: 1, serial: 0 });
    assert!(rig.state.sinks.ledger.is_empty());
}

#[test]
fn a_silent_multi_receive_buffer_still_reports_its_release() {
    let mut rig = Rig::new();
    rig.post(&[(0, 64)], FI_MULTI_RECV).unwrap();
    let mut rest = rig.held().recvs.remove(0);
    let piece = rest.carve(40).unwrap();
    rig.deliver(piece, 40);
    rig.deliver(rest, 20);
    assert_eq!(rig.receipts(), [(40, 20, None, true)]);
}

#[test]
fn a_cancellation_waits_for_the_pieces_in_flight() {
    let mut rig = Rig::new();
    rig.post(&[(0, 64)], FI_MULTI_RECV | FI_COMPLETION).unwrap();
    let piece = rig.held().recvs[0].carve(8).unwrap();
    rig.state.cancel(0, 1);
    assert_eq!(rig.receipts(), []);
    rig.deliver(piece, 8);
    assert_eq!(rig.receipts(), [(0, 8, None, false), (8, 0, Some(Errno::CANCELED), true)]);
}

#[test]
fn a_shared_receive_under_way_fails_at_close_though_another_was_cancelled() {
    let mut rig = Rig::sharing();
    rig.post(&[(0, 8)], FI_RECV).unwrap();
    rig.state.cancel_shared(0, 1).unwrap();
    rig.held().unexpected.push(8);
    rig.post(&[(8, 8)], FI_RECV).unwrap();
    rig.state.close_ports(&[0]);
    let failed = |at, errno| (at, 0, Some(errno), false);
    assert_eq!(rig.receipts(), [failed(0, Errno::CANCELED), failed(8, Errno::CONNRESET)]);
}

/// If any seemed to be under way, its close would first disconnect every peer.
#[test]
fn an_endpoint_holds_no_shared_piece_that_has_ended() {
    let mut rig = Rig::sharing();
    rig.held().unexpected = vec![8; 2];
    rig.post(&[(0, 64)], FI_MULTI_RECV).unwrap();
    for held in [2, 1] {
        assert_eq!(*rig.done().outlet.held(FI_RECV), held);
        let piece = rig.held().recvs.remove(0);
        rig.deliver(piece, 8);
    }
    assert_eq!(*rig.done().outlet.held(FI_RECV), 0);
}

#[test]
fn an_atomic_that_does_not_fetch_gives_nothing_back() {
    let mut rig = Rig::new();
    let iov = iovec { iov_base: rig.memory.as_mut_ptr().cast(), iov_len: 8 };
    // SAFETY: the memory outlives the state.
    let region = unsafe { Region::new(&[iov], FI_REMOTE_WRITE, false) }.unwrap();
    let key = rig.state.sinks.regions.insert(region, None).unwrap();
    rig.done().outlet.rights = FI_REMOTE_WRITE;
    let visit =
        Visit { source: rig.held().address(), target: Target { key, offset: 5 }, data: None };
    let (sum, mut result) = (Atomic::new(Form::Base, FI_UINT8, FI_SUM).unwrap().code(), [0]);
    assert!(!rig.done().atomic(visit, sum, &[1], &mut result));
    assert!(rig.done().atomic(visit, sum, &[1], &mut []));
    assert_eq!((result, rig.memory[5]), ([0], 6));
}

/// An event queue takes the owner of a request for a passive endpoint.
#[test]
fn a_connected_endpoint_raises_no_request() {
    let (mut rig, events) = (Rig::new(), Arc::new(Events::new(Default::default())));
    rig.state.avs[0] = AddressVector::for_connection();
    rig.done().outlet.tap = Some(Tap(events.clone(), 0));
    let peer = rig.held().address();
    rig.done().connection(CmEvent::Requested(ConnRequest { peer, id: 0 }, vec![]));
    rig.done().connection(CmEvent::Connected(peer, vec![]));
    assert_eq!(events.enter(|events| events.len()), 1);
}
