//! A channel over one TCP connection.

mod setup;

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::net::SendFlags;
use tracing::warn;
use zerocopy::IntoBytes;

use super::frame::{Control, MAX_WHOLE, cursor};
use super::inbox::{Inbox, Item};
use super::nagle::Nagle;
use super::stream::Stream;
use super::watch::Watch;
use super::{Shared, sys};
use crate::link::api::{
    Capabilities, Channel, CompletionToken, End, Full, Header, Incarnation, LinkFlags, Parked,
    Violation,
};
use crate::link::handshake::VerbsMode;
use crate::table::Key;
use crate::{Error, Level, LinkKind, SendBuffer};

/// The most that is taken before the connect is done.
const MAX_EARLY: usize = 128 << 10;

/// The bounds of a `Data` frame, which is cut to the socket's room so that little is spilled.
const CHUNK: (usize, usize) = (16 << 10, 1 << 20);

pub(crate) struct TcpChannel {
    stream: Stream,
    inbox: Inbox,
    nagle: Nagle,
    watch: Watch,
    /// It comes with the peer's greeting, before which there is no frame.
    incarnation: Option<Incarnation>,
    /// What that greeting says of verbs.
    pub(in crate::link) peer_verbs: Option<VerbsMode>,
    /// It takes effect once all that has arrived is read.
    end: Option<End>,
    /// The offset up to which the peer has said that it consumed our stream.
    consumed: u64,
    /// The offset of the end of the last message, whose sender thinks it on its way.
    promised: u64,
    /// Whether the socket is likely to have bytes.
    readable: bool,
    /// Whether the last read emptied the socket, so that this poll need not try another.
    emptied: bool,
    /// Whether a write was refused since the poller last reported.
    starved: bool,
    /// The token that was last found not to be due.
    awaited: Option<CompletionToken>,
    /// Whether the peer's disconnect message has come.
    noticed: bool,
}

impl TcpChannel {
    fn new(stream: Stream, key: Key, shared: &Arc<Shared>) -> Self {
        Self {
            stream,
            inbox: Inbox::default(),
            nagle: Nagle::default(),
            watch: Watch::new(shared, key),
            incarnation: None,
            peer_verbs: None,
            end: None,
            consumed: 0,
            promised: 0,
            readable: true,
            emptied: false,
            starved: false,
            awaited: None,
            noticed: false,
        }
    }

    /// Moves the connect and the spill on.
    fn flush(&mut self) {
        if self.stream.is_dialling() && self.end.is_none() {
            self.end = self.dial().err().map(End::Unreached);
        }
        if !self.stream.is_dialling() {
            self.stream.outbox.flush(&self.stream.socket, SendFlags::empty());
        }
    }

    /// Acts on a report of the poller.
    pub(in crate::link) fn service(&mut self) {
        (self.readable, self.emptied, self.starved) = (true, false, false);
        if self.watch.wants_room() {
            self.report(false);
        }
    }

    /// Returns false if the channel must be polled, as it must to end.
    pub(in crate::link) fn probe(&mut self) -> bool {
        if self.stream.is_dialling() {
            return false;
        }
        // The next probe may be some way off, and the timeout is a promise.
        let limit = self.watch.shared.peer_timeout.mul_f32(0.9);
        if sys::silence(&self.stream.socket).is_some_and(|silence| silence >= limit) {
            self.end.get_or_insert(End::Lost(Error::TimedOut));
        }
        self.end.is_none()
    }

    pub(in crate::link) fn unwatch(&mut self) {
        self.watch.stop(&self.stream.socket);
    }

    /// Gives the stream if its peer is still there to take the last bytes.
    pub(super) fn leave(mut self) -> Option<Stream> {
        if self.noticed {
            let unread = self.promised.saturating_sub(self.consumed);
            if unread > 0 {
                warn!("{} has closed with up to {unread} bytes unread", self.stream.peer);
            }
            return None;
        }
        if self.end.is_some() {
            self.stream.abandon("the connection has ended");
            return None;
        }
        self.tell_cursor();
        Some(self.stream)
    }

    fn report(&mut self, room: bool) {
        if let Err(errno) = self.watch.report(&self.stream.socket, room) {
            self.lose(errno.into());
        }
    }

    /// Spills the cursor, if the peer waits for it.
    fn tell_cursor(&mut self) {
        if mem::take(&mut self.inbox.owes_cursor) {
            self.stream.outbox.push(cursor(self.inbox.offset).as_bytes());
            self.stream.needed = self.stream.outbox.offset();
        }
    }

    /// [`Channel::peek`], but it shows the control frames of the verbs link too.
    pub(in crate::link) fn peek_any(&mut self) -> Result<Option<Header>, End> {
        loop {
            if let Some(header) = self.buffered().inspect_err(|&end| self.end = Some(end))? {
                return Ok(Some(header));
            }
            self.nagle.push(&self.stream.socket);
            if mem::take(&mut self.emptied) {
                return Ok(None);
            }
            self.release();
            if !self.receive() {
                self.nagle.idle(&self.stream.socket);
                return self.end.map_or(Ok(None), Err);
            }
        }
    }

    /// The next frame of those that have been read.
    fn buffered(&mut self) -> Result<Option<Header>, End> {
        if self.incarnation.is_none() && !self.hear_answer().map_err(End::Unreached)? {
            return Ok(None);
        }
        loop {
            match self.inbox.peek()? {
                None => return Ok(None),
                Some(Item::Frame(header)) => {
                    self.noticed = header.has(LinkFlags::LAST);
                    return Ok(Some(header));
                }
                Some(Item::Cursor(at))
                    if (self.consumed..=self.stream.outbox.offset()).contains(&at) =>
                {
                    self.consumed = at;
                }
                Some(Item::Cursor(_)) => return Err(Violation("its cursor is impossible").into()),
            }
        }
    }

    /// Reads the socket, if that is worth a system call. Returns whether there were bytes.
    fn receive(&mut self) -> bool {
        if self.stream.is_dialling() {
            return false;
        }
        let socket = &self.stream.socket;
        let likely = self.readable || self.stream.outbox.failure.is_some();
        let filled = match if likely { Ok(true) } else { self.watch.try_read(socket) } {
            Ok(true) => self.inbox.fill(|room| socket.recv(room)),
            Ok(false) => return false,
            Err(errno) => Err(errno.into()),
        };
        match filled {
            // Nothing more can be written, and all that arrived is read.
            Ok((0, _)) if self.stream.outbox.failure.is_some() => self.lose(Error::Reset),
            Ok((0, _)) => self.readable = false,
            Ok((_, emptied)) => {
                (self.emptied, self.readable) = (emptied, !emptied);
                self.nagle.received();
                self.watch.warm();
                // A channel that moves on to verbs has its socket read only on the poller's word.
                if self.watch.shared.local.verbs == VerbsMode::Off
                    || self.peer_verbs == Some(VerbsMode::Off)
                {
                    self.watch.count_read(socket);
                }
                return true;
            }
            Err(error) => self.lose(error),
        }
        false
    }

    fn lose(&mut self, error: Error) {
        // The kernel tells the cause once, and may have told it to a write.
        self.end.get_or_insert(End::Lost(self.stream.outbox.failure.unwrap_or(error)));
    }

    fn is_due(&self, CompletionToken(bits): CompletionToken) -> bool {
        bits >> 1 <= if bits & 1 == 0 { self.stream.outbox.sent } else { self.consumed }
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
            max_eager: MAX_WHOLE,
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
        let confirmed = level > Level::Inject;
        if confirmed {
            header = header.with(LinkFlags::ACK_REQUEST);
        }
        if self.stream.is_dialling() {
            self.flush();
        }
        let written = if self.end.is_some() {
            Err(Full)
        } else if self.stream.is_dialling() {
            let fits = self.stream.outbox.spilled() < MAX_EARLY;
            fits.then(|| self.stream.outbox.push_frame(&header, payload, 0)).ok_or(Full)
        } else {
            if !header.has(LinkFlags::NO_DELAY) {
                self.nagle.message(&self.stream.socket);
            }
            self.stream.outbox.write(&self.stream.socket, &header, payload)
        };
        written.inspect_err(|Full| self.starved = true)?;
        self.watch.warm();

        let offset = self.stream.outbox.offset();
        // What is spilled leaves only if we are polled, so its send must not complete yet.
        let pending = confirmed || self.stream.outbox.spilled() > 0;
        self.inbox.expects_data |= header.has(LinkFlags::SOLICITS_STREAM);
        if header.has(LinkFlags::MESSAGE | LinkFlags::ACTIVE_MESSAGE) {
            self.promised = offset;
        }
        let expendable =
            header.has(LinkFlags::EXPENDABLE) || pending && header.has(LinkFlags::AWAITED);
        if !expendable {
            self.stream.needed = offset;
        }
        Ok(pending.then_some(CompletionToken(offset << 1 | u64::from(confirmed))))
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        if self.end.is_some() || self.stream.is_dialling() && self.stream.needed == 0 {
            return Err(Full);
        }
        // By the cursor the peer knows what it sent in vain.
        self.tell_cursor();
        self.stream.outbox.push(cursor(self.inbox.offset).as_bytes());
        self.stream.outbox.push(header.as_bytes());
        Ok(())
    }

    #[inline(never)]
    fn is_complete(&mut self, token: CompletionToken) -> bool {
        self.awaited = Some(token).filter(|&token| !self.is_due(token));
        if self.awaited.is_none() {
            // Its operation completes now.
            self.stream.needed = self.stream.needed.max(token.0 >> 1);
        }
        self.awaited.is_none()
    }

    #[inline(never)]
    fn peek(&mut self) -> Result<Option<Header>, End> {
        loop {
            let next = self.peek_any()?;
            match next.as_ref().and_then(Control::of) {
                // A peer sends its QP info before it knows whether we have verbs.
                Some(Control::QpInfo) => self.consume(),
                Some(Control::Switch) => {
                    return Err(Violation("it switched to a link that we lack").into());
                }
                _ => return Ok(next),
            }
        }
    }

    #[inline(never)]
    fn read(&mut self, into: &mut [u8]) -> usize {
        let (socket, mut failure) = (&self.stream.socket, None);
        let len = self.inbox.read(into, |rest| {
            (self.readable, self.emptied) = (true, false);
            socket.recv(rest).inspect_err(|&error| failure = Some(error)).unwrap_or(0)
        });
        failure.into_iter().for_each(|error| self.lose(error));
        len
    }

    #[inline(never)]
    fn consume(&mut self) {
        self.inbox.consume();
    }

    #[inline(never)]
    fn release(&mut self) {
        // Cursors do not pile up behind a full socket: the last one tells all.
        if self.stream.outbox.spilled() > 0 {
            self.flush();
        }
        if self.inbox.owes_cursor && self.stream.outbox.spilled() == 0 {
            self.tell_cursor();
            self.flush();
        }
    }

    #[inline(never)]
    fn park(&mut self) -> Parked {
        self.nagle.push(&self.stream.socket);
        self.nagle.acknowledge(&self.stream.socket);
        self.report(self.starved || self.stream.outbox.spilled() > 0 || self.inbox.owes_cursor);
        let news = self.end.is_some() || !matches!(self.buffered(), Ok(None));
        let due = self.awaited.is_some_and(|token| self.is_due(token));
        if news || due { Parked::No } else { Parked::Yes }
    }

    fn unpark(&mut self) {}
}
