//! A link whose channels play back whatever frames they are given.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use crate::link::api::{
    Capabilities, Channel, CmaError, CompletionToken, End, Full, Incarnation, Link, Local, Parked,
    Piece, RemoteAccess, Split,
};
use crate::table::Key;
use crate::wire::Header;
use crate::{Access, Address, Disconnect, Error, Level, LinkKind, SendBuffer};

#[derive(Default)]
pub(super) struct State {
    /// Each header, and the start of its payload. The rest is zeros.
    pub(super) frames: VecDeque<(Header, Vec<u8>)>,
    offset: usize,
    pub(super) can_pull: bool,
    /// While it is set, nothing can be written, and nothing is acknowledged.
    pub(super) full: bool,
    pub(super) hung_up: bool,
    pub(super) detached: bool,
}

#[derive(Clone, Default)]
pub(super) struct Tape(pub(super) Rc<RefCell<State>>);

impl Channel for Tape {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    fn capabilities(&self) -> Capabilities {
        let remote_read = self.0.borrow().can_pull.then_some(RemoteAccess::Cma);
        Capabilities { max_eager: usize::MAX, max_chunk: 8192, remote_read, cheap_poll: true }
    }

    fn incarnation(&self) -> Option<Incarnation> {
        Some(1)
    }

    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        assert_eq!(header.len(), payload.size());
        if self.0.borrow().full {
            Err(Full)
        } else {
            Ok((level > Level::Inject).then_some(CompletionToken(0)))
        }
    }

    fn write_last(&mut self, _: Header) -> Result<(), Full> {
        Ok(())
    }

    fn is_complete(&mut self, _: CompletionToken) -> bool {
        !self.0.borrow().full
    }

    fn peek(&mut self) -> Result<Option<Header>, End> {
        let state = self.0.borrow();
        match state.frames.front() {
            None if state.hung_up => Err(End::Lost(Error::Reset)),
            frame => Ok(frame.map(|(header, _)| *header)),
        }
    }

    fn read(&mut self, into: &mut [u8]) -> usize {
        let state = &mut *self.0.borrow_mut();
        let (header, start) = &state.frames[0];
        assert!(state.offset + into.len() <= header.len(), "a read goes beyond its frame");
        into.fill(0);
        into.iter_mut().zip(start.iter().skip(state.offset)).for_each(|(to, from)| *to = *from);
        state.offset += into.len();
        into.len()
    }

    fn consume(&mut self) {
        let mut state = self.0.borrow_mut();
        state.frames.pop_front();
        state.offset = 0;
    }

    fn release(&mut self) {}

    fn cma_expose(&mut self, _: Access) -> bool {
        true
    }

    fn cma_copy(&mut self, _: Local<'_>, address: u64, _: Option<Split>) -> Result<(), CmaError> {
        if address.is_multiple_of(3) { Err(CmaError::Fault) } else { Ok(()) }
    }

    /// A `Help` frame offers one piece, which its arguments and its length name.
    fn cma_claim(&mut self) -> Option<Piece> {
        let state = &mut *self.0.borrow_mut();
        let (header, fresh) = (state.frames[0].0, std::mem::replace(&mut state.offset, 1) == 0);
        let (buffer, len) = (header.args(), header.len());
        fresh.then_some(Piece { buffer, offset: len * usize::from(header.flags()), len })
    }

    fn park(&mut self) -> Parked {
        Parked::No
    }

    fn unpark(&mut self) {}
}

/// The pending connections.
#[derive(Default)]
pub(super) struct Deck(pub(super) RefCell<Vec<(Tape, Address)>>);

impl Link for Deck {
    type Channel = Tape;

    fn connect(&mut self, _: Address, _: Key) -> Result<Tape, Error> {
        Err(Error::Refused)
    }

    fn poll(&mut self, _: &mut Vec<Key>) {}

    fn accept(&mut self, _: Key) -> Option<(Tape, Address)> {
        self.0.get_mut().pop()
    }

    fn service(&mut self, _: &mut Tape, _: Key) {}

    fn probe(&mut self, _: &mut Tape) -> bool {
        true
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    fn stop_listening(&mut self) {}

    fn detach(&mut self, channel: Tape) {
        channel.0.borrow_mut().detached = true;
    }

    fn detach_all(&mut self, _: Vec<Tape>, _: Disconnect) {}
}
