//! A channel that begins on a TCP socket and moves to a QP.

mod close;
mod connect;

use std::collections::VecDeque;
use std::time::Instant;

use tracing::error;

use self::connect::State;
use super::admission::Ticket;
use super::knock::Knocker;
use super::manager::Invitation;
use super::rc::{CHUNK, RcEndpoint, RcFault};
use super::token::RcToken;
use crate::link::api::{
    BufferAttr, Capabilities, Channel, CompletionToken, End, Full, Header, Incarnation, LinkFlags,
    Parked, Rdma, RemoteAccess, RemoteBuffer, Violation,
};
use crate::link::tcp::{Control, TcpChannel};
use crate::{Address, Error, Level, LinkKind, SendBuffer};

pub(crate) struct VerbsChannel {
    socket: Option<Box<TcpChannel>>,
    ticket: Option<Ticket>,
    rc: Option<RcEndpoint>,
    /// `None` if the peer has no port to knock at, as a connected endpoint has not.
    knocker: Option<Knocker>,
    peer: Address,
    /// The peer's, once the socket that knew it is gone.
    incarnation: Option<Incarnation>,
    state: State,
    /// Whether this end allows nothing but verbs.
    required: bool,
    /// The control frames that wait for room in the socket.
    unsent: VecDeque<(Control, Option<Invitation>)>,
    /// Completes once the program of a peer that has answered no datagram has read the socket.
    ping: Option<CompletionToken>,
    /// Whether the peer has switched, and whether the frame being read came by the QP.
    peer_switched: bool,
    reading_rc: bool,
    /// Whether the socket must be read, which costs a system call.
    socket_is_ready: bool,
    /// Our last frame, and the time when it was written.
    last: Option<(Header, Instant)>,
    /// Whether the peer's last frame has come by the QP.
    peer_closed: bool,
    /// What a datagram or a knock has told. It is reported once all that has arrived is read.
    end: Option<End>,
}

impl VerbsChannel {
    fn has_switched(&self) -> bool {
        matches!(self.state, State::Switched(_))
    }

    /// The RC endpoint, if our frames go by it.
    fn outgoing(&mut self) -> Option<&mut RcEndpoint> {
        if !self.has_switched() {
            self.advance();
        }
        self.rc.as_mut().filter(|_| matches!(self.state, State::Switched(_)))
    }

    /// The RC endpoint, if the frame being read came by it.
    fn incoming(&mut self) -> Option<&mut RcEndpoint> {
        self.rc.as_mut().filter(|_| self.reading_rc)
    }

    fn fault(&self) -> Option<RcFault> {
        self.rc.as_ref()?.fault
    }

    fn park_socket(&mut self) -> Parked {
        self.socket.as_mut().map_or(Parked::Yes, |socket| socket.park())
    }

    /// Whether nothing more will arrive on the QP.
    fn is_over(&self) -> bool {
        self.fault().is_some() || self.peer_switched && self.end.is_some()
    }

    #[cold]
    fn failure(&self) -> End {
        match self.fault() {
            Some(RcFault::Peer(violation)) => return violation.into(),
            Some(RcFault::Device(cause)) if self.end.is_none() => {
                error!(
                    "the queue pair to {} has failed: {cause}; check the RDMA network",
                    self.peer
                )
            }
            _ => {}
        }
        self.end.unwrap_or(End::Lost(Error::Reset))
    }
}

impl Channel for VerbsChannel {
    fn kind(&self) -> LinkKind {
        let verbs = self.required || self.peer_switched || self.has_switched();
        if verbs { LinkKind::Verbs } else { LinkKind::Tcp }
    }

    fn capabilities(&self) -> Capabilities {
        let cheap_poll = !self.socket_is_ready;
        match self.socket.as_ref().filter(|_| self.rc.is_none()) {
            Some(socket) => Capabilities { cheap_poll, ..socket.capabilities() },
            None => Capabilities {
                max_eager: CHUNK,
                max_chunk: CHUNK,
                remote_read: Some(RemoteAccess::Rdma),
                cheap_poll,
            },
        }
    }

    fn holds_descriptor(&self) -> bool {
        self.socket.is_some() && matches!(self.state, State::Declined)
    }

    fn incarnation(&self) -> Option<Incarnation> {
        self.socket.as_ref().map_or(self.incarnation, |socket| socket.incarnation())
    }

    #[inline(never)]
    fn chunk(&mut self) -> usize {
        // The switch may come before the write, so the size must suit the QP already.
        self.socket.as_mut().filter(|_| self.rc.is_none()).map_or(CHUNK, |socket| socket.chunk())
    }

    fn takes_at_once(&mut self, len: usize) -> bool {
        self.rc.is_none() && self.socket.as_mut().is_some_and(|socket| socket.takes_at_once(len))
    }

    #[inline(never)]
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        if let Some(rc) = self.outgoing() {
            return Ok(rc.write(header, payload, level)?.map(CompletionToken::from));
        }
        if matches!(self.state, State::Refused(_)) {
            return Err(Full);
        }
        self.socket.as_mut().ok_or(Full)?.write(header, payload, level)
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        self.write_last_frame(header)
    }

    #[inline(never)]
    fn is_complete(&mut self, token: CompletionToken) -> bool {
        match RcToken::of(token).zip(self.rc.as_mut()) {
            Some((token, rc)) => rc.is_complete(token),
            None => self.socket.as_mut().is_none_or(|socket| socket.is_complete(token)),
        }
    }

    #[inline(never)]
    fn peek(&mut self) -> Result<Option<Header>, End> {
        loop {
            let switched = self.outgoing().is_some();
            if let State::Refused(error) = self.state {
                return Err(End::Unreached(error));
            }
            self.reading_rc = self.peer_switched;
            match &mut self.rc {
                Some(rc) if self.peer_switched => match rc.peek()? {
                    Some(header) => {
                        self.peer_closed = header.has(LinkFlags::LAST);
                        return Ok(Some(header));
                    }
                    None if self.socket_is_ready || self.is_over() => {}
                    None => return Ok(None),
                },
                Some(rc) if switched => rc.process_completions(),
                _ => {}
            }

            self.reading_rc = false;
            let is_over = self.is_over();
            let next = self.socket.as_mut().map_or(Ok(None), |socket| {
                // The QP may have failed because the peer closed normally, which the socket tells.
                if is_over {
                    socket.service();
                }
                socket.peek_any()
            });
            if self.drop_socket() {
                continue;
            }
            match next.map(|frame| frame.map(|header| (Control::of(&header), header))) {
                Ok(Some((Some(control), header))) => self.on_control(control, &header)?,
                Ok(Some((_, header))) if !header.has(LinkFlags::LAST) => {
                    let late = Violation("it used the socket after its switch").into();
                    return if self.peer_switched { Err(late) } else { next };
                }
                Ok(None) if !is_over => {
                    // Once both sides have switched, the socket is read only when the poller
                    // reports it.
                    let done = switched && self.peer_switched;
                    self.socket_is_ready = !done || self.park_socket() != Parked::Yes;
                    return Ok(None);
                }
                // The end is reported only after all that the QP has received.
                _ if self.rc.as_mut().is_some_and(RcEndpoint::flush) => {}
                Ok(None) => return Err(self.failure()),
                _ => return next,
            }
        }
    }

    #[inline(never)]
    fn read(&mut self, into: &mut [u8]) -> usize {
        match self.incoming() {
            Some(rc) => rc.reassembly.read(into),
            None => self.socket.as_mut().map_or(0, |socket| socket.read(into)),
        }
    }

    #[inline(never)]
    fn consume(&mut self) {
        match self.incoming() {
            Some(rc) => rc.consume(),
            None => self.socket.iter_mut().for_each(|socket| socket.consume()),
        }
    }

    #[inline(never)]
    fn release(&mut self) {
        self.rc.iter_mut().for_each(RcEndpoint::release);
        self.socket.iter_mut().for_each(|socket| socket.release());
    }

    fn register(&mut self, bytes: &[u8], attr: BufferAttr) -> Option<RemoteBuffer> {
        self.outgoing()?.register(bytes, attr)
    }

    fn deregister(&mut self, remote: RemoteBuffer) {
        self.rc.iter_mut().for_each(|rc| rc.deregister(remote));
    }

    fn rdma_read(
        &mut self,
        from: RemoteBuffer,
        into: &mut [u8],
        attr: BufferAttr,
    ) -> Option<CompletionToken> {
        let rc = self.rc.as_mut().filter(|_| self.peer_switched)?;
        rc.rdma_read(from, into, attr).map(CompletionToken::from)
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(&mut self.rc.as_mut()?.one_sided)
    }

    #[inline(never)]
    fn park(&mut self) -> Parked {
        let reading = self.peer_switched;
        let quiet = self.rc.as_mut().is_none_or(|rc| rc.park(reading));
        let refused = matches!(self.state, State::Refused(_));
        if quiet && !refused && !self.is_over() { self.park_socket() } else { Parked::No }
    }

    #[inline(never)]
    fn unpark(&mut self) {
        self.rc.iter_mut().for_each(RcEndpoint::unpark);
    }
}
