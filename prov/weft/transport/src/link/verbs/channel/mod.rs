//! A channel that begins on a socket and moves to a queue pair.
//!
//! The socket stays open, since only it tells of the peer's end. The last frame goes by it too.

mod setup;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use tracing::warn;

use self::setup::Stage;
use super::card::Card;
use super::milestone::Milestone;
use super::stream::{CHUNK, Fault, Stream};
use crate::link::api::{
    Capabilities, Channel, CompletionToken, End, Full, Header, Incarnation, LinkFlags, Parked,
    RemoteAccess, RemoteBuffer, Violation,
};
use crate::link::tcp::{Control, TcpChannel};
use crate::{Address, Error, Level, LinkKind, SendBuffer};

pub(crate) struct VerbsChannel {
    socket: Box<TcpChannel>,
    stream: Option<Stream>,
    peer: Address,
    stage: Stage,
    /// Whether this end allows nothing but verbs.
    required: bool,
    /// The frames of the setup that wait for room in the socket.
    owed: VecDeque<(Control, Option<Card>)>,
    /// Whether the peer has switched, and whether the frame being read came by the queue pair.
    peer_switched: bool,
    reading_stream: bool,
    /// Whether the socket needs a look, which costs a system call.
    socket_has_news: bool,
    /// The last frame, which waits until what went by the queue pair has arrived, and since when.
    last: Option<(Header, Instant)>,
}

impl VerbsChannel {
    /// The stream, if this end's frames go by it.
    fn outgoing(&mut self) -> Option<&mut Stream> {
        if !matches!(self.stage, Stage::Switched) {
            self.advance();
        }
        self.stream.as_mut().filter(|_| matches!(self.stage, Stage::Switched))
    }

    /// The stream, if the frame that is being read came by it.
    fn incoming(&mut self) -> Option<&mut Stream> {
        self.stream.as_mut().filter(|_| self.reading_stream)
    }

    fn fault(&self) -> Option<Fault> {
        self.stream.as_ref()?.fault
    }

    #[cold]
    fn failure(&self) -> End {
        match self.fault() {
            Some(Fault::Peer(violation)) => return violation.into(),
            Some(Fault::Device(cause)) => {
                warn!("the queue pair to {} has failed: {cause}", self.peer)
            }
            None => {}
        }
        End::Lost(Error::Reset)
    }
}

/// What the link does with it.
impl VerbsChannel {
    pub(in crate::link) fn service(&mut self) {
        self.socket_has_news = true;
        self.socket.service();
    }

    pub(in crate::link) fn probe(&mut self) -> bool {
        let alive = self.socket.probe();
        self.socket_has_news |= !alive;
        alive
    }

    /// Whether its last frame waits for the peer's device to acknowledge the others.
    pub(super) fn is_lingering(&mut self) -> bool {
        self.last.is_some() && self.stream.as_mut().is_some_and(|stream| !stream.is_settled())
    }

    /// Writes the last frame, and gives its parts.
    pub(super) fn leave(mut self) -> (Box<TcpChannel>, Option<Stream>) {
        if let Some((header, _)) = self.last {
            // If there is no room, it is because the peer is gone.
            _ = self.socket.write_last(header);
        }
        (self.socket, self.stream)
    }

    /// Logs the loss if messages have not reached the peer's program.
    pub(super) fn report_unread(&self, what: &str) {
        if let Some(count @ 1..) = self.stream.as_ref().map(Stream::unread) {
            warn!("{} {what} with up to {count} messages unread", self.peer);
        }
    }

    pub(super) fn leaving_since(&self) -> Option<Instant> {
        self.last.map(|(_, since)| since)
    }

    pub(super) fn holds_user_buffers(&self) -> bool {
        self.stream.as_ref().is_some_and(Stream::holds_user_buffers)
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
        let verbs = self.required || self.peer_switched || matches!(self.stage, Stage::Switched);
        if verbs { LinkKind::Verbs } else { LinkKind::Tcp }
    }

    fn capabilities(&self) -> Capabilities {
        let cheap_poll = !self.socket_has_news;
        match self.stream {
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
    fn chunk(&self) -> usize {
        // The switch may come between this and the write.
        if self.stream.is_some() { CHUNK } else { self.socket.chunk() }
    }

    #[inline(never)]
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        if let Some(stream) = self.outgoing() {
            return Ok(stream.write(header, payload, level)?.map(CompletionToken::from));
        }
        if matches!(self.stage, Stage::Refused(_)) {
            return Err(Full);
        }
        self.socket.write(header, payload, level)
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        match &mut self.stream {
            Some(stream) if self.peer_switched || matches!(self.stage, Stage::Switched) => {
                stream.sign_off();
                self.last = Some((header, Instant::now()));
                Ok(())
            }
            _ => self.socket.write_last(header),
        }
    }

    #[inline(never)]
    fn is_complete(&mut self, token: CompletionToken) -> bool {
        match Milestone::of(token).zip(self.stream.as_mut()) {
            Some((milestone, stream)) => stream.has_reached(milestone),
            None => self.socket.is_complete(token),
        }
    }

    #[inline(never)]
    fn peek(&mut self) -> Result<Option<Header>, End> {
        loop {
            let switched = self.outgoing().is_some();
            if let Stage::Refused(error) = self.stage {
                return Err(End::Unreached(error));
            }
            self.reading_stream = self.peer_switched;
            match &mut self.stream {
                Some(stream) if self.peer_switched => match stream.peek()? {
                    None if self.socket_has_news || stream.fault.is_some() => {}
                    frame => return Ok(frame),
                },
                Some(stream) if switched => stream.absorb(),
                _ => {}
            }

            self.reading_stream = false;
            if self.fault().is_some() {
                // The cause may be a close in good order, which only the socket can tell.
                self.socket.service();
            }
            let next = self.socket.peek_any();
            match next.map(|frame| frame.map(|header| (Control::of(&header), header))) {
                Ok(Some((Some(Control::QpInfo), header))) => self.on_card(&header)?,
                Ok(Some((Some(Control::Switch), _))) => self.on_switch()?,
                Ok(Some((_, header))) if !header.has(LinkFlags::LAST) => {
                    let late = Violation("it used the socket after its switch").into();
                    return if self.peer_switched { Err(late) } else { next };
                }
                Ok(None) if self.fault().is_none() => {
                    // From here on the poller speaks for the socket.
                    let done = switched && self.peer_switched;
                    self.socket_has_news = !done || self.socket.park() != Parked::Yes;
                    return Ok(None);
                }
                // The end comes behind all that the queue pair has received.
                _ if self.stream.as_mut().is_some_and(Stream::flush) => continue,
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
            Some(stream) => stream.inbox.read(into),
            None => self.socket.read(into),
        }
    }

    #[inline(never)]
    fn consume(&mut self) {
        match self.incoming() {
            Some(stream) => stream.consume(),
            None => self.socket.consume(),
        }
    }

    #[inline(never)]
    fn release(&mut self) {
        self.stream.iter_mut().for_each(Stream::release);
        self.socket.release();
    }

    fn register(&mut self, bytes: &[u8]) -> Option<RemoteBuffer> {
        self.outgoing()?.register(bytes)
    }

    fn deregister(&mut self, remote: RemoteBuffer) {
        self.stream.iter_mut().for_each(|stream| stream.deregister(remote));
    }

    fn rdma_read(&mut self, from: RemoteBuffer, into: &mut [u8]) -> Option<CompletionToken> {
        let stream = self.stream.as_mut().filter(|_| self.peer_switched)?;
        stream.rdma_read(from, into).map(CompletionToken::from)
    }

    #[inline(never)]
    fn park(&mut self) -> Parked {
        let reading = self.peer_switched;
        let quiet = self.stream.as_mut().is_none_or(|stream| stream.park(reading));
        let refused = matches!(self.stage, Stage::Refused(_));
        if quiet && !refused { self.socket.park() } else { Parked::No }
    }

    #[inline(never)]
    fn unpark(&mut self) {
        self.stream.iter_mut().for_each(Stream::unpark);
    }
}
