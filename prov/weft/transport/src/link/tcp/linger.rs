//! Sockets that linger after their channel is detached.
//!
//! Once a socket is closed, any packet from the peer resets it, and the kernel drops what it had
//! yet to deliver. So a socket stays open until the bytes that matter are safe, or until its
//! deadline.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags};
use rustix::io;

use super::stream::ByteStream;
use crate::LinkKind;
use crate::link::poller::{Owner, Poller};
use crate::link::timed::TimedMap;

/// A socket that is shut down is always writable, so only an edge shows that its FIN was
/// acknowledged.
const EDGE_TRIGGERED: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::ET);

/// The ACK of the last byte that matters makes no edge while the FIN is behind a full window, so
/// all sockets are checked this often.
const RECHECK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(in crate::link) struct LingeringStreams {
    /// By the deadline at which each is abandoned.
    streams: TimedMap<ByteStream>,
    /// An epoll set of their own, so that a close wakes for nothing else.
    poller: Option<Poller>,
    /// When all are next checked, with or without an event.
    recheck: Option<Instant>,
    scratch: Vec<u8>,
}

impl LingeringStreams {
    /// Creates the epoll set ahead of need, since at close there may be no descriptor free.
    pub(super) fn prepare(&mut self, outer: &Poller) {
        if self.poller.is_none() {
            let watched =
                |poller| outer.watch(&poller, Owner::link(LinkKind::Tcp, &poller)).map(|()| poller);
            self.poller = Poller::new().and_then(watched).ok();
        }
    }

    /// Closes `stream`, by `deadline` at the latest. Until then its events make `outer` readable.
    pub(super) fn add(&mut self, stream: ByteStream, deadline: Instant, outer: &Poller) {
        let Some(stream) = self.advance(stream) else { return };
        self.prepare(outer);
        self.keep(stream, deadline, false);
    }

    /// Brings any later deadline forward to `deadline`.
    pub(super) fn cap_deadlines(&mut self, deadline: Instant) {
        let mut streams = std::mem::take(&mut self.streams);
        while let Some((own, stream)) = streams.pop_earliest() {
            self.insert(stream, deadline.min(own));
        }
    }

    /// When [`reap`](Self::reap) next has work, or `None` if all are closed.
    pub(in crate::link) fn deadline(&self) -> Option<Instant> {
        let first = self.streams.earliest()?;
        Some(self.recheck.map_or(first, |recheck| recheck.min(first)))
    }

    /// The descriptor that signals their events, or `None` if all are closed.
    pub(in crate::link) fn descriptor(&self) -> Option<PollFd<'_>> {
        self.busy_poller().map(|poller| PollFd::new(poller, PollFlags::IN))
    }

    fn busy_poller(&self) -> Option<&Poller> {
        self.poller.as_ref().filter(|_| self.streams.len() > 0)
    }

    /// Closes the streams that are done or late.
    pub(in crate::link) fn reap(&mut self) {
        let Some(poller) = self.busy_poller() else { return };
        let mut due = Vec::new();
        poller.poll(|owner| {
            if let Owner::Link(_, fd) = owner {
                due.push(fd);
            }
        });
        let now = Instant::now();
        let all = self.recheck.take_if(|recheck| *recheck <= now).is_some();
        let late = self.streams.keys().take_while(|&(deadline, _)| all || deadline <= now);
        due.extend(late.map(|(_, fd)| fd));
        for fd in due {
            if let Some((deadline, stream)) = self.streams.remove(fd)
                && let Some(stream) = self.advance(stream)
            {
                self.keep(stream, deadline, true);
            }
        }
    }

    /// Progresses a stream, and returns it if it must stay open.
    fn advance(&mut self, mut stream: ByteStream) -> Option<ByteStream> {
        self.scratch.resize(16 << 10, 0);
        // Reading first finds a peer that is gone, and so needs nothing more.
        let step = stream.socket.discard_input(&mut self.scratch).and_then(|()| {
            stream.finish();
            stream.send_queue.failure.map_or(Ok(()), Err)
        });
        match step {
            Ok(()) => return (stream.at_risk() > 0).then_some(stream),
            Err(error) => stream.abandon(&error.to_string()),
        }
        None
    }

    fn keep(&mut self, stream: ByteStream, deadline: Instant, watched: bool) {
        if deadline <= Instant::now() {
            return stream.abandon("the close may wait no longer");
        }
        let socket = &stream.socket;
        let watch = |poller: &Poller| {
            poller.watch_for(socket, Owner::link(LinkKind::Tcp, socket), EDGE_TRIGGERED)
        };
        if !watched && let Err(errno) = self.poller.as_ref().map_or(Err(io::Errno::MFILE), watch) {
            return stream.abandon(&crate::Error::from(errno).to_string());
        }
        self.recheck.get_or_insert_with(|| Instant::now() + RECHECK);
        self.insert(stream, deadline);
    }

    fn insert(&mut self, stream: ByteStream, deadline: Instant) {
        self.streams.insert(stream.socket.as_fd().as_raw_fd(), deadline, stream);
    }
}
