//! A channel over one TCP connection.

mod connect;
mod write;

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::PollFlags;
use tracing::error;
use zerocopy::IntoBytes;

use self::write::{CHUNK, Writer};
use super::dial::Dial;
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

pub(crate) struct TcpChannel {
    stream: ByteStream,
    /// Until the connection stands.
    dial: Option<Box<Dial>>,
    /// Whether this side made the connection.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code))]
    pub(in crate::link) is_initiator: bool,
    writer: Writer,
    parser: FrameParser,
    nagle: Nagle,
    readiness: Readiness,
    /// From the peer's handshake, which precedes its frames.
    incarnation: Option<Incarnation>,
    /// From the same handshake.
    pub(in crate::link) peer_verbs: Option<VerbsMode>,
    /// Why the channel ends. It is reported once all that has arrived is read.
    end: Option<End>,
    /// The stream offset of the end of the last message or active message.
    last_message: u64,
    /// Whether the socket is likely to have bytes.
    readable: bool,
    /// Whether the last read drained the socket, so that this poll need not try another.
    drained: bool,
    /// Whether the peer's last frame has arrived.
    peer_closed: bool,
}

impl TcpChannel {
    fn new(stream: ByteStream, key: Key, shared: &Arc<TcpShared>) -> Self {
        Self {
            stream,
            dial: None,
            is_initiator: false,
            writer: Writer::default(),
            parser: FrameParser::default(),
            nagle: Nagle::default(),
            readiness: Readiness::new(shared, key),
            incarnation: None,
            peer_verbs: None,
            end: None,
            last_message: 0,
            readable: true,
            drained: false,
            peer_closed: false,
        }
    }

    /// Progresses the connect, and sends what is queued.
    fn flush(&mut self) {
        if self.dial.is_some() && self.end.is_none() {
            self.end = self.poll_connect().err().map(End::Unreached);
        }
        if self.dial.is_none() {
            self.stream.flush();
        }
    }

    /// Handles an event from the poller.
    pub(in crate::link) fn service(&mut self) {
        (self.readable, self.drained, self.writer.blocked) = (true, false, false);
        if self.readiness.wants_room() {
            self.arm(false);
        }
    }

    /// Returns false if the channel needs a poll: its host is lost, its connect may have timed out,
    /// or the peer's kernel has made room that is waited for.
    pub(in crate::link) fn probe(&mut self) -> bool {
        self.is_alive() && !(self.writer.is_waiting() && self.stream.refresh_window())
    }

    fn is_alive(&mut self) -> bool {
        if self.dial.is_some() {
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
        if self.is_alive() && is_open(self) && self.stream.send_queue.unsent_len() == 0 {
            self.stream.send_queue.push(cursor(self.parser.offset).as_bytes());
            self.flush();
        }
        self.is_alive() && is_open(self)
    }

    pub(in crate::link) fn unwatch(&mut self) {
        self.readiness.stop(&self.stream.socket);
    }

    /// Ends the channel, and logs any loss. Returns the stream if the peer is still there to take
    /// the last bytes.
    pub(super) fn into_lingering(mut self) -> Option<ByteStream> {
        if self.peer_closed {
            let unread = self.last_message.saturating_sub(self.stream.window.consumed());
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
        self.dial.is_none_or(|dial| dial.has_greeted()).then_some(self.stream)
    }

    fn arm(&mut self, room: bool) {
        if let Err(errno) = self.readiness.arm(&self.stream.socket, room) {
            self.fail(errno.into());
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
                    if (self.stream.window.consumed()..=self.stream.send_queue.offset())
                        .contains(&at) =>
                {
                    self.stream.window.on_cursor(at);
                    self.writer.notify();
                }
                Some(Item::Cursor(_)) => return Err(Violation("its cursor is impossible").into()),
            }
        }
    }

    /// Reads the socket, if that is worth a system call. Returns whether there were bytes.
    fn receive(&mut self) -> bool {
        if self.dial.is_some() {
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

    fn holds_descriptor(&self) -> bool {
        true
    }

    fn hosts_merge(&self) -> bool {
        self.incarnation.is_some_and(|theirs| self.readiness.shared.local.incarnation < theirs)
    }

    #[inline(never)]
    fn chunk(&mut self) -> usize {
        (self.stream.send_queue.room(&self.stream.socket, CHUNK.1) / 8 * 7).clamp(CHUNK.0, CHUNK.1)
    }

    fn takes_at_once(&mut self, len: usize) -> bool {
        self.stream.send_queue.fits(&self.stream.socket, Header::SIZE + len)
    }

    #[inline(never)]
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        self.write_frame(header, payload, level)
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        if self.end.is_some() || self.dial.as_ref().is_some_and(|dial| !dial.has_greeted()) {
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
        self.test_token(token)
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
        if self.stream.send_queue.unsent_len() > 0 || self.dial.is_some() {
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
        let has_input = !matches!(self.buffered(), Ok(None));
        self.arm(match &self.dial {
            Some(dial) => !dial.has_greeted(),
            None => {
                let unsent = self.stream.send_queue.unsent_len();
                self.writer.blocked || unsent > 0 || self.parser.owes_cursor
            }
        });
        if self.writer.take_news() || has_input || self.end.is_some() {
            return Parked::No;
        }
        self.dial.as_ref().and_then(|dial| dial.nap()).map_or(Parked::Yes, Parked::For)
    }

    fn unpark(&mut self) {}
}
