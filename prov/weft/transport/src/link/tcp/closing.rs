//! Streams that are closed as soon as their last bytes are safe.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags};
use rustix::io;

use super::stream::{Dialled, Stream};
use crate::LinkKind;
use crate::link::poller::{Owner, Poller};

/// A socket that is shut is always writable, so it is by an edge that the ACK of its FIN shows.
const EDGES: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::ET);

/// The ACK of the last needed byte makes no edge if the FIN is still behind a full window.
const RECHECK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(in crate::link) struct Closing {
    /// With the time at which each is given up.
    streams: HashMap<RawFd, (Stream, Instant)>,
    /// Theirs alone, so that a wait is for nothing else. It comes with the first channel.
    poller: Option<Poller>,
    /// When all are next looked at, news or none.
    recheck: Option<Instant>,
    scratch: Vec<u8>,
}

fn owner(fd: impl AsFd) -> Owner {
    Owner::Link(LinkKind::Tcp, fd.as_fd().as_raw_fd())
}

impl Closing {
    /// Takes the descriptor that a close needs, since by then there may be none free.
    pub(super) fn prepare(&mut self, outer: &Poller) {
        if self.poller.is_none() {
            let watched = |poller| outer.watch(&poller, owner(&poller)).map(|()| poller);
            self.poller = Poller::new().and_then(watched).ok();
        }
    }

    /// Closes `stream`, by `deadline` at the latest. `outer` reports the news until then.
    pub(super) fn add(&mut self, stream: Stream, deadline: Instant, outer: &Poller) {
        let Some((stream, _)) = self.advance(stream) else { return };
        self.prepare(outer);
        self.keep(stream, deadline, false);
    }

    /// Gives up on all by `deadline` at the latest.
    pub(super) fn hasten(&mut self, deadline: Instant) {
        self.streams.values_mut().for_each(|(_, own)| *own = deadline.min(*own));
    }

    /// When [`poll`](Self::poll) is due, unless all are closed.
    pub(in crate::link) fn deadline(&self) -> Option<Instant> {
        let first = self.streams.values().map(|&(_, deadline)| deadline).min()?;
        Some(self.recheck.map_or(first, |recheck| recheck.min(first)))
    }

    /// What tells of news, unless all are closed.
    pub(in crate::link) fn descriptor(&self) -> Option<PollFd<'_>> {
        self.busy_poller().map(|poller| PollFd::new(poller, PollFlags::IN))
    }

    fn busy_poller(&self) -> Option<&Poller> {
        self.poller.as_ref().filter(|_| !self.streams.is_empty())
    }

    /// Acts on the news, and on the deadlines.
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
        let late = self.streams.iter().filter(|(_, (_, deadline))| all || *deadline <= now);
        due.extend(late.map(|(fd, _)| fd));
        for fd in due {
            if let Some((stream, deadline)) = self.streams.remove(&fd)
                && let Some((stream, dialled)) = self.advance(stream)
            {
                self.keep(stream, deadline, dialled != Dialled::Anew);
            }
        }
    }

    /// Gives the stream back if it must stay open.
    fn advance(&mut self, mut stream: Stream) -> Option<(Stream, Dialled)> {
        self.scratch.resize(16 << 10, 0);
        let step = stream.dial(|_| {}).and_then(|dialled| {
            if dialled == Dialled::Done {
                // First, since a peer that is gone needs nothing more.
                stream.socket.discard_input(&mut self.scratch)?;
                stream.finish();
            }
            stream.outbox.failure.map_or(Ok(dialled), Err)
        });
        match step {
            Ok(dialled) => return (stream.at_risk() > 0).then_some((stream, dialled)),
            Err(error) => stream.abandon(&error.to_string()),
        }
        None
    }

    fn keep(&mut self, stream: Stream, deadline: Instant, watched: bool) {
        if deadline <= Instant::now() {
            return stream.abandon("the close may wait no longer");
        }
        let socket = &stream.socket;
        let watch = |poller: &Poller| poller.watch_for(socket, owner(socket), EDGES);
        if !watched && let Err(errno) = self.poller.as_ref().map_or(Err(io::Errno::MFILE), watch) {
            return stream.abandon(&crate::Error::from(errno).to_string());
        }
        self.recheck.get_or_insert_with(|| Instant::now() + RECHECK);
        self.streams.insert(socket.as_fd().as_raw_fd(), (stream, deadline));
    }
}
