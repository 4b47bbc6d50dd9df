//! A channel that begins on a TCP socket and moves to a QP.
//!
//! The socket stays open, since an idle QP does not notice that its peer has gone. The last frame
//! goes by the socket too.

mod connect;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use tracing::error;

use self::connect::State;
use super::qp_info::QpInfo;
use super::rc::{CHUNK, RcEndpoint, RcFault};
use super::token::RcToken;
use crate::link::LOST;
use crate::link::api::{
    BufferAttr, Capabilities, Channel, CompletionToken, End, Full, Header, Incarnation, LinkFlags,
    Parked, RemoteAccess, RemoteBuffer, Violation,
};
use crate::link::tcp::{Control, TcpChannel};
use crate::{Address, Error, Level, LinkKind, MemoryKind, SendBuffer};

pub(crate) struct VerbsChannel {
    socket: Box<TcpChannel>,
    rc: Option<RcEndpoint>,
    peer: Address,
    state: State,
    /// Whether this end allows nothing but verbs.
    required: bool,
    /// The control frames that wait for room in the socket.
    unsent: VecDeque<(Control, Option<QpInfo>)>,
    /// Whether the peer has switched, and whether the frame being read came by the QP.
    peer_switched: bool,
    reading_rc: bool,
    /// Whether the socket must be read, which costs a system call.
    socket_is_ready: bool,
    /// The last frame, which waits until those on the QP have arrived, and the time when it was
    /// written.
    last: Option<(Header, Instant)>,
}

impl VerbsChannel {
    /// The RC endpoint, if our frames go by it.
    fn outgoing(&mut self) -> Option<&mut RcEndpoint> {
        if !matches!(self.state, State::Switched) {
            self.advance();
        }
        self.rc.as_mut().filter(|_| matches!(self.state, State::Switched))
    }

    /// The RC endpoint, if the frame being read came by it.
    fn incoming(&mut self) -> Option<&mut RcEndpoint> {
        self.rc.as_mut().filter(|_| self.reading_rc)
    }

    fn fault(&self) -> Option<RcFault> {
        self.rc.as_ref()?.fault
    }

    #[cold]
    fn failure(&self) -> End {
        match self.fault() {
            Some(RcFault::Peer(violation)) => return violation.into(),
            Some(RcFault::Device(cause)) => {
                error!(
                    "the queue pair to {} has failed: {cause}; check the RDMA network",
                    self.peer
                )
            }
            None => {}
        }
        End::Lost(Error::Reset)
    }
}

/// Events and teardown, for the link.
impl VerbsChannel {
    pub(in crate::link) fn service(&mut self) {
        self.socket_is_ready = true;
        self.socket.service();
    }

    pub(in crate::link) fn probe(&mut self) -> bool {
        let alive = self.socket.probe();
        self.socket_is_ready |= !alive;
        alive
    }

    pub(in crate::link) fn is_connected(&mut self) -> bool {
        let connected = self.socket.is_connected();
        self.socket_is_ready |= !connected;
        connected
    }

    /// Whether its last frame waits for the peer's device to acknowledge the others.
    pub(super) fn is_lingering(&mut self) -> bool {
        self.last.is_some() && self.rc.as_mut().is_some_and(|rc| !rc.is_settled())
    }

    /// Writes the last frame, and takes the channel apart.
    pub(super) fn into_parts(mut self) -> (Box<TcpChannel>, Option<RcEndpoint>) {
        if let Some((header, _)) = self.last {
            // This fails only if the peer is gone.
            _ = self.socket.write_last(header);
        }
        (self.socket, self.rc)
    }

    /// Logs the messages that the peer has not read.
    pub(super) fn report_unread(&self, what: &str) {
        if let Some(count @ 1..) = self.rc.as_ref().map(RcEndpoint::unread) {
            error!("{} {what} with up to {count} messages unread; {LOST}", self.peer);
        }
    }

    pub(super) fn lingering_since(&self) -> Option<Instant> {
        self.last.map(|(_, since)| since)
    }

    pub(super) fn holds_user_buffers(&self) -> bool {
        self.rc.as_ref().is_some_and(RcEndpoint::holds_user_buffers)
    }

    pub(super) fn has_delivered_all(&self) -> bool {
        self.rc.as_ref().is_none_or(RcEndpoint::has_delivered_all)
    }

    pub(super) fn unwatch(&mut self) {
        self.socket.unwatch();
    }
}

impl AsFd for VerbsChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Channel for VerbsChannel {
    fn kind(&self) -> LinkKind {
        let verbs = self.required || self.peer_switched || matches!(self.state, State::Switched);
        if verbs { LinkKind::Verbs } else { LinkKind::Tcp }
    }

    fn capabilities(&self) -> Capabilities {
        let cheap_poll = !self.socket_is_ready;
        match self.rc {
            Some(_) => Capabilities {
                max_eager: CHUNK,
                max_chunk: CHUNK,
                remote_read: Some(RemoteAccess::Rdma),
                cheap_poll,
            },
            None => Capabilities { cheap_poll, ..self.socket.capabilities() },
        }
    }

    fn incarnation(&self) -> Option<Incarnation> {
        self.socket.incarnation()
    }

    #[inline(never)]
    fn chunk(&mut self) -> usize {
        // The switch may come before the write, so the size must suit the QP already.
        if self.rc.is_some() { CHUNK } else { self.socket.chunk() }
    }

    fn takes_at_once(&mut self, len: usize) -> bool {
        self.rc.is_none() && self.socket.takes_at_once(len)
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
        self.socket.write(header, payload, level)
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        match &mut self.rc {
            Some(rc) if self.peer_switched || matches!(self.state, State::Switched) => {
                rc.send_last_update();
                self.last = Some((header, Instant::now()));
                Ok(())
            }
            _ => self.socket.write_last(header),
        }
    }

    #[inline(never)]
    fn is_complete(&mut self, token: CompletionToken) -> bool {
        match RcToken::of(token).zip(self.rc.as_mut()) {
            Some((token, rc)) => rc.is_complete(token),
            None => self.socket.is_complete(token),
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
                    None if self.socket_is_ready || rc.fault.is_some() => {}
                    frame => return Ok(frame),
                },
                Some(rc) if switched => rc.process_completions(),
                _ => {}
            }

            self.reading_rc = false;
            if self.fault().is_some() {
                // The QP may have failed because the peer closed normally, which only the socket
                // can tell.
                self.socket.service();
            }
            let next = self.socket.peek_any();
            match next.map(|frame| frame.map(|header| (Control::of(&header), header))) {
                Ok(Some((Some(Control::QpInfo), header))) => self.on_qp_info(&header)?,
                Ok(Some((Some(Control::Switch), _))) => self.on_switch()?,
                Ok(Some((_, header))) if !header.has(LinkFlags::LAST) => {
                    let late = Violation("it used the socket after its switch").into();
                    return if self.peer_switched { Err(late) } else { next };
                }
                Ok(None) if self.fault().is_none() => {
                    // Once both sides have switched, the socket is read only when the poller
                    // reports it.
                    let done = switched && self.peer_switched;
                    self.socket_is_ready = !done || self.socket.park() != Parked::Yes;
                    return Ok(None);
                }
                // The end is reported only after all that the QP has received.
                _ if self.rc.as_mut().is_some_and(RcEndpoint::flush) => continue,
                Ok(None) => return Err(self.failure()),
                _ => return next,
            }
            self.socket.consume();
            self.socket.release();
        }
    }

    #[inline(never)]
    fn read(&mut self, into: &mut [u8]) -> usize {
        match self.incoming() {
            Some(rc) => rc.reassembly.read(into),
            None => self.socket.read(into),
        }
    }

    #[inline(never)]
    fn consume(&mut self) {
        match self.incoming() {
            Some(rc) => rc.consume(),
            None => self.socket.consume(),
        }
    }

    #[inline(never)]
    fn release(&mut self) {
        self.rc.iter_mut().for_each(RcEndpoint::release);
        self.socket.release();
    }

    fn register(&mut self, bytes: &[u8], attr: BufferAttr) -> Option<RemoteBuffer> {
        match attr.memory {
            MemoryKind::Host => self.outgoing()?.register(bytes),
            MemoryKind::Device => None,
        }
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
        match attr.memory {
            MemoryKind::Host => rc.rdma_read(from, into).map(CompletionToken::from),
            MemoryKind::Device => None,
        }
    }

    #[inline(never)]
    fn park(&mut self) -> Parked {
        let reading = self.peer_switched;
        let quiet = self.rc.as_mut().is_none_or(|rc| rc.park(reading));
        let refused = matches!(self.state, State::Refused(_));
        if quiet && !refused { self.socket.park() } else { Parked::No }
    }

    #[inline(never)]
    fn unpark(&mut self) {
        self.rc.iter_mut().for_each(RcEndpoint::unpark);
    }
}
