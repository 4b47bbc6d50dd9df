//! A channel over one TCP connection.
//!
//! A completion token is the stream offset of its frame's end, shifted left by one. The low bit
//! says whether the peer must have consumed that much, or only our socket have taken it.

mod connect;

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::net::SendFlags;
use tracing::error;
use zerocopy::IntoBytes;

use super::frame::{Control, MAX_UNSTREAMED, cursor};
use super::nagle::Nagle;
use super::parser::{FrameParser, Item};
use super::readiness::Readiness;
use super::stream::ByteStream;
use super::{TcpShared, sys};
use crate::link::LOST;
use crate::link::api::{
    Capabilities, Channel, CompletionToken, End, Full, Header, Incarnation, LinkFlags, Parked,
    Violation,
};
use crate::link::handshake::VerbsMode;
use crate::link::sys::poll_now;
use crate::table::Key;
use crate::{Error, Level, LinkKind, SendBuffer};

/// The most bytes that are accepted before the connect is done.
const MAX_BEFORE_CONNECT: usize = 128 << 10;

/// The bounds of a streamed payload. It is sized to the socket's room, so that little has to be
/// copied.
const CHUNK: (usize, usize) = (16 << 10, 1 << 20);

pub(crate) struct TcpChannel {
    stream: ByteStream,
    parser: FrameParser,
    nagle: Nagle,
    readiness: Readiness,
    /// From the peer's handshake, which precedes its frames.
    incarnation: Option<Incarnation>,
    /// From the same handshake.
    pub(in crate::link) peer_verbs: Option<VerbsMode>,
    /// Why the channel ends. It is reported once all that has arrived is read.
    end: Option<End>,
    /// The peer's latest cursor: the offset up to which it has consumed our stream.
    consumed: u64,
    /// The stream offset of the end of the last message or active message.
    last_message: u64,
    /// Whether the socket is likely to have bytes.
    readable: bool,
    /// Whether the last read drained the socket, so that this poll need not try another.
    drained: bool,
    /// Whether a write was refused since the poller last reported.
    blocked: bool,
    /// The token that was last found incomplete.
    awaited: Option<CompletionToken>,
    /// Whether the peer's last frame has arrived.
    peer_closed: bool,
}

impl TcpChannel {
    fn new(stream: ByteStream, key: Key, shared: &Arc<TcpShared>) -> Self {
        Self {
            stream,
            parser: FrameParser::default(),
            nagle: Nagle::default(),
            readiness: Readiness::new(shared, key),
            incarnation: None,
            peer_verbs: None,
            end: None,
            consumed: 0,
            last_message: 0,
            readable: true,
            drained: false,
            blocked: false,
            awaited: None,
            peer_closed: false,
        }
    }

    /// Progresses the connect, and sends what is queued.
    fn flush(&mut self) {
        if self.stream.is_connecting() && self.end.is_none() {
            self.end = self.poll_connect().err().map(End::Unreached);
        }
        if !self.stream.is_connecting() {
            self.stream.send_queue.flush(&self.stream.socket, SendFlags::empty());
        }
    }

    /// Handles an event from the poller.
    pub(in crate::link) fn service(&mut self) {
        (self.readable, self.drained, self.blocked) = (true, false, false);
        if self.readiness.wants_room() {
            self.arm(false);
        }
    }

    /// Returns false if the channel needs a poll: its host is lost, or its connect may have timed
    /// out.
    pub(in crate::link) fn probe(&mut self) -> bool {
        if self.stream.is_connecting() {
            return false;
        }
        // The next probe may be some way off, and the loss must show within the timeout.
        let limit = self.readiness.shared.peer_timeout.mul_f32(0.9);
        if sys::unanswered_for(&self.stream.socket).is_some_and(|silence| silence >= limit) {
            self.end.get_or_insert(End::Lost(Error::TimedOut));
        }
        self.end.is_none()
    }

    /// A host that has rebooted resets the connection only once it gets a packet, so this sends one.
    pub(in crate::link) fn is_connected(&mut self) -> bool {
        let is_open = |it: &Self| poll_now(it, PollFlags::RDHUP) == Ok(PollFlags::empty());
        if self.probe() && is_open(self) && self.stream.send_queue.unsent_len() == 0 {
            self.stream.send_queue.push(cursor(self.parser.offset).as_bytes());
            self.flush();
        }
        self.probe() && is_open(self)
    }

    pub(in crate::link) fn unwatch(&mut self) {
        self.readiness.stop(&self.stream.socket);
    }

    /// Ends the channel, and logs any loss. Returns the stream if the peer is still there to take
    /// the last bytes.
    pub(super) fn into_lingering(mut self) -> Option<ByteStream> {
        if self.peer_closed {
            let unread = self.last_message.saturating_sub(self.consumed);
            if unread > 0 {
                error!("{} has closed with up to {unread} bytes unread; {LOST}", self.stream.peer);
            }
            return None;
        }
        if self.end.is_some() {
            self.stream.abandon("the connection has ended");
            return None;
        }
        self.queue_cursor();
        Some(self.stream)
    }

    fn arm(&mut self, room: bool) {
        if let Err(errno) = self.readiness.arm(&self.stream.socket, room) {
            self.fail(errno.into());
        }
    }

    /// Queues the cursor, if the peer waits for it.
    fn queue_cursor(&mut self) {
        if mem::take(&mut self.parser.owes_cursor) {
            self.stream.send_queue.push(cursor(self.parser.offset).as_bytes());
            self.stream.flush_to = self.stream.send_queue.offset();
        }
    }

    /// [`Channel::peek`], but it shows the control frames of the verbs link too.
    pub(in crate::link) fn peek_any(&mut self) -> Result<Option<Header>, End> {
        loop {
            if let Some(header) = self.buffered().inspect_err(|&end| self.end = Some(end))? {
                return Ok(Some(header));
            }
            self.nagle.push(&self.stream.socket);
            if mem::take(&mut self.drained) {
                return Ok(None);
            }
            self.release();
            if !self.receive() {
                self.nagle.idle(&self.stream.socket);
                return self.end.map_or(Ok(None), Err);
            }
        }
    }

    /// The next frame in the buffer. Cursors before it are handled here.
    fn buffered(&mut self) -> Result<Option<Header>, End> {
        if self.incarnation.is_none() && !self.read_reply().map_err(End::Unreached)? {
            return Ok(None);
        }
        loop {
            match self.parser.peek()? {
                None => return Ok(None),
                Some(Item::Frame(header)) => {
                    self.peer_closed = header.has(LinkFlags::LAST);
                    return Ok(Some(header));
                }
                Some(Item::Cursor(at))
                    if (self.consumed..=self.stream.send_queue.offset()).contains(&at) =>
                {
                    self.consumed = at;
                }
                Some(Item::Cursor(_)) => return Err(Violation("its cursor is impossible").into()),
            }
        }
    }

    /// Reads the socket, if that is worth a system call. Returns whether there were bytes.
    fn receive(&mut self) -> bool {
        if self.stream.is_connecting() {
            return false;
        }
        let socket = &self.stream.socket;
        let likely = self.readable || self.stream.send_queue.failure.is_some();
        let filled = match if likely { Ok(true) } else { self.readiness.try_read(socket) } {
            Ok(true) => self.parser.fill(|room| socket.recv(room)),
            Ok(false) => return false,
            Err(errno) => Err(errno.into()),
        };
        match filled {
            // The socket has failed for writing, and all that arrived is read.
            Ok((0, _)) if self.stream.send_queue.failure.is_some() => self.fail(Error::Reset),
            Ok((0, _)) => self.readable = false,
            Ok((_, drained)) => {
                (self.drained, self.readable) = (drained, !drained);
                self.nagle.received();
                self.readiness.mark_hot();
                // A channel that moves to verbs reads its socket only on an event, so it must stay
                // in the epoll set.
                if self.readiness.shared.local.verbs == VerbsMode::Off
                    || self.peer_verbs == Some(VerbsMode::Off)
                {
                    self.readiness.count_read(socket);
                }
                return true;
            }
            Err(error) => self.fail(error),
        }
        false
    }

    fn fail(&mut self, error: Error) {
        // The kernel reports the cause only once, and may have reported it to a write.
        self.end.get_or_insert(End::Lost(self.stream.send_queue.failure.unwrap_or(error)));
    }

    fn is_due(&self, CompletionToken(bits): CompletionToken) -> bool {
        bits >> 1 <= if bits & 1 == 0 { self.stream.send_queue.sent } else { self.consumed }
    }
}

impl AsFd for TcpChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.socket.as_fd()
    }
}

impl Channel for TcpChannel {
    fn kind(&self) -> LinkKind {
        LinkKind::Tcp
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_eager: MAX_UNSTREAMED,
            max_chunk: CHUNK.1,
            remote_read: None,
            cheap_poll: false,
        }
    }

    fn incarnation(&self) -> Option<Incarnation> {
        self.incarnation
    }

    #[inline(never)]
    fn chunk(&self) -> usize {
        (sys::room(&self.stream.socket) / 8 * 7).clamp(CHUNK.0, CHUNK.1)
    }

    #[inline(never)]
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        mut header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        let wants_ack = level > Level::Inject;
        if wants_ack {
            header = header.with(LinkFlags::ACK_REQUEST);
        }
        if self.stream.is_connecting() {
            self.flush();
        }
        let written = if self.end.is_some() {
            Err(Full)
        } else if self.stream.is_connecting() {
            let fits = self.stream.send_queue.unsent_len() < MAX_BEFORE_CONNECT;
            fits.then(|| self.stream.send_queue.push_frame(&header, payload, 0)).ok_or(Full)
        } else {
            if !header.has(LinkFlags::NO_DELAY) {
                self.nagle.message(&self.stream.socket);
            }
            self.stream.send_queue.write(&self.stream.socket, &header, payload)
        };
        written.inspect_err(|Full| self.blocked = true)?;
        self.readiness.mark_hot();

        let offset = self.stream.send_queue.offset();
        // Queued bytes leave only if we are polled again, so their send must not complete yet.
        let pending = wants_ack || self.stream.send_queue.unsent_len() > 0;
        self.parser.expects_stream |= header.has(LinkFlags::SOLICITS_STREAM);
        if header.has(LinkFlags::MESSAGE | LinkFlags::ACTIVE_MESSAGE) {
            self.last_message = offset;
        }
        let expendable =
            header.has(LinkFlags::EXPENDABLE) || pending && header.has(LinkFlags::AWAITED);
        if !expendable {
            self.stream.flush_to = offset;
        }
        Ok(pending.then_some(CompletionToken(offset << 1 | u64::from(wants_ack))))
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        if self.end.is_some() || self.stream.is_connecting() && self.stream.flush_to == 0 {
            return Err(Full);
        }
        // The cursor tells the peer which of its bytes were never read.
        self.queue_cursor();
        self.stream.send_queue.push(cursor(self.parser.offset).as_bytes());
        self.stream.send_queue.push(header.as_bytes());
        Ok(())
    }

    #[inline(never)]
    fn is_complete(&mut self, token: CompletionToken) -> bool {
        self.awaited = Some(token).filter(|&token| !self.is_due(token));
        if self.awaited.is_none() {
            // Its operation completes now, so the frame is no longer expendable.
            self.stream.flush_to = self.stream.flush_to.max(token.0 >> 1);
        }
        self.awaited.is_none()
    }

    #[inline(never)]
    fn peek(&mut self) -> Result<Option<Header>, End> {
        let next = self.peek_any()?;
        match next.as_ref().and_then(Control::of) {
            // An initiator sends its one QP info before it knows whether we have verbs.
            Some(Control::QpInfo) => {
                self.consume();
                self.peek_any()
            }
            Some(Control::Switch) => Err(Violation("it switched to a link that we lack").into()),
            _ => Ok(next),
        }
    }

    #[inline(never)]
    fn read(&mut self, into: &mut [u8]) -> usize {
        let (socket, mut failure) = (&self.stream.socket, None);
        let len = self.parser.read(into, |rest| {
            (self.readable, self.drained) = (true, false);
            socket.recv(rest).inspect_err(|&error| failure = Some(error)).unwrap_or(0)
        });
        failure.into_iter().for_each(|error| self.fail(error));
        len
    }

    #[inline(never)]
    fn consume(&mut self) {
        self.parser.consume();
    }

    #[inline(never)]
    fn release(&mut self) {
        // The latest cursor covers all earlier ones, so none is queued behind a full socket.
        if self.stream.send_queue.unsent_len() > 0 {
            self.flush();
        }
        if self.parser.owes_cursor && self.stream.send_queue.unsent_len() == 0 {
            self.queue_cursor();
            self.flush();
        }
    }

    #[inline(never)]
    fn park(&mut self) -> Parked {
        self.nagle.push(&self.stream.socket);
        self.nagle.acknowledge(&self.stream.socket);
        self.arm(
            self.blocked || self.stream.send_queue.unsent_len() > 0 || self.parser.owes_cursor,
        );
        let has_input = self.end.is_some() || !matches!(self.buffered(), Ok(None));
        let due = self.awaited.is_some_and(|token| self.is_due(token));
        if has_input || due { Parked::No } else { Parked::Yes }
    }

    fn unpark(&mut self) {}
}
