//! Accepts connections, and holds each until its handshake has arrived.

use std::collections::VecDeque;
use std::fmt::Display;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{self, Errno};
use tracing::{error, warn};
use weft_limits::{descriptors, memory};

use super::handshake::Identity;
use super::poller::{Owner, Poller};
use super::sys;
use super::timed::TimedMap;
use crate::throttle::Throttle;
use crate::{Address, Error, LinkKind};

/// The most connections that wait for their handshake, if that is at most a quarter of the process's
/// descriptors. One more evicts the oldest.
const MAX_WAITING: usize = 1024;

/// How long accepting pauses when descriptors or memory run out. Each retry wakes a sleeping
/// process, so the pause doubles while the shortage lasts.
const MIN_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// What differs between the links' listening sockets.
pub(super) trait ListenSocket: AsFd {
    const KIND: LinkKind;
    /// Whether a channel holds its connection's descriptor for as long as it lives.
    const KEEPS_SOCKET: bool = true;

    /// An accepted connection whose handshake is not done. It displays as its peer.
    type Pending: AsFd + Display;
    /// The peer's handshake, with whatever came attached to it.
    type Request;

    fn accept(&self) -> io::Result<Self::Pending>;

    /// Reads what has arrived of the handshake, and checks it once it is whole. [`Error::Reset`]
    /// means that the peer hung up without sending a byte.
    fn read_handshake(
        pending: &mut Self::Pending,
        local: &Identity,
    ) -> Result<Option<Self::Request>, Error>;

    /// The address that a whole handshake gave for its sender.
    fn claimed_address(pending: &Self::Pending) -> Option<Address>;

    /// Shuts out a peer that was silent. Returns false if completed sends of its have just come in.
    fn shut_out(_: &mut Self::Pending) -> bool {
        true
    }

    /// Sends the peer the reason, and hangs up.
    fn refuse(pending: &Self::Pending, error: Error);
}

pub(super) struct Listener<S: ListenSocket> {
    /// A connected context has none, and accepts nothing.
    pub(super) socket: Option<S>,
    /// How long a handshake may take, if there is a limit.
    timeout: Option<Duration>,
    /// The connections to read next, with the times at which they were accepted.
    ready: VecDeque<(Instant, S::Pending)>,
    /// The connections that the poller watches for the rest of their handshake, by the same times.
    waiting: TimedMap<S::Pending>,
    /// Whether the kernel's accept queue may hold a connection.
    readable: bool,
    paused_until: Option<Instant>,
    /// The latest pause of the present shortage.
    pause: Option<Duration>,
    /// Whether a pause has begun for want of a descriptor, since this was last taken.
    pub(super) lacked_descriptor: bool,
    /// Whether its context is closing, so that nobody who waits now will be accepted.
    closing: bool,
    throttle: Throttle,
    /// The addresses in the handshakes that were refused for their key.
    pub(super) wrong_keys: Vec<Address>,
}

impl<S: ListenSocket> Listener<S> {
    pub(super) fn new(socket: Option<S>, timeout: Option<Duration>) -> Self {
        let (ready, waiting, throttle, wrong_keys) = Default::default();
        let (readable, paused_until, pause) = (false, None, None);
        Self {
            socket,
            timeout,
            ready,
            waiting,
            readable,
            paused_until,
            pause,
            lacked_descriptor: false,
            closing: false,
            throttle,
            wrong_keys,
        }
    }

    /// Adds the socket to the poller. It must be listening.
    pub(super) fn start(&self, poller: &Poller) -> io::Result<()> {
        self.socket.iter().try_for_each(|it| poller.watch(it, Owner::link(S::KIND, it)))
    }

    /// Handles the poller's report of `fd`, the listening socket or a pending connection.
    pub(super) fn on_readable(&mut self, fd: RawFd, poller: &Poller) {
        if self.socket.as_ref().is_some_and(|it| fd == it.as_fd().as_raw_fd()) {
            self.readable = true;
        } else if let Some(entry) = self.waiting.remove(fd) {
            self.make_ready(entry, poller);
        }
    }

    /// Has [`next`](Self::next) try the accept queue and each pending connection once more, for a close.
    pub(super) fn hurry(&mut self, poller: &Poller) {
        while let Some(entry) = self.waiting.pop_earliest() {
            self.make_ready(entry, poller);
        }
        (self.readable, self.paused_until, self.closing) = (true, None, true);
    }

    /// The same, but it empties the accept queue now, so that the socket can be shut down.
    pub(super) fn stop(&mut self, poller: &Poller) {
        let now = Instant::now();
        self.ready.extend(std::iter::from_fn(|| Some((now, self.socket.as_ref()?.accept().ok()?))));
        self.hurry(poller);
    }

    /// Refuses every connection that is pending, or still in the accept queue.
    pub(super) fn refuse_all(&mut self, error: Error) {
        let waiting = std::iter::from_fn(|| self.waiting.pop_earliest());
        let accepted = self.ready.drain(..).chain(waiting).map(|(_, pending)| pending);
        let queued = std::iter::from_fn(|| self.socket.as_ref()?.accept().ok());
        accepted.chain(queued).for_each(|pending| S::refuse(&pending, error));
    }

    /// When [`tick`](Self::tick) next has work.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.paused_until.or_else(|| Some(self.waiting.earliest()? + self.timeout?))
    }

    /// Ends a pause that is over, and times handshakes out.
    pub(super) fn tick(&mut self, poller: &Poller) {
        while self.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            if self.paused_until.is_some() {
                self.paused_until = self.start(poller).is_err().then(|| Instant::now() + MIN_PAUSE);
                self.readable = true;
            }
            // The handshake may have arrived while nobody polled here, so it gets one more read.
            if self.waiting.earliest().is_some_and(|since| self.has_timed_out(since))
                && let Some(entry) = self.waiting.pop_earliest()
            {
                self.make_ready(entry, poller);
            }
        }
    }

    /// The next connection whose handshake is whole and valid.
    pub(super) fn next(
        &mut self,
        local: &Identity,
        poller: &Poller,
    ) -> Option<(S::Pending, S::Request)> {
        loop {
            if self.paused_until.is_some() {
                return None;
            }
            let (since, mut pending) = self.ready.pop_front().or_else(|| self.accept(poller))?;
            let room = memory::ensure().map_err(Error::from);
            match room.and_then(|()| S::read_handshake(&mut pending, local)) {
                Ok(Some(request)) => return Some((pending, request)),
                Ok(None) if self.has_timed_out(since) => {
                    self.evict(&pending, "it did not greet in time")
                }
                Ok(None) => self.wait_for(since, pending, poller),
                Err(Error::Reset) => {}
                Err(error) => self.defer_or_refuse(pending, error, poller),
            }
        }
    }

    /// The connection may hold sends that have completed, so a shortage only puts it off.
    pub(super) fn defer_or_refuse(&mut self, pending: S::Pending, error: Error, poller: &Poller) {
        use libc::{EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
        // `mmap` gives EAGAIN at the limit of locked memory.
        if matches!(error, Error::Os(EAGAIN | EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC)) {
            self.ready.push_front((Instant::now(), pending));
            self.pause(error, poller);
        } else {
            self.refuse(&pending, error);
        }
    }

    pub(super) fn refuse(&mut self, pending: &S::Pending, error: Error) {
        self.wrong_keys.extend(S::claimed_address(pending).filter(|_| error == Error::OtherKey));
        match error {
            // Any port scanner does that, and it costs the job nothing.
            Error::Protocol => self.log_refusal(pending, error),
            _ => {
                if let Some(omitted) = self.throttle.admit(Instant::now()) {
                    error!("refusing {pending}: {}{omitted}", error.advice());
                }
            }
        }
        S::refuse(pending, error);
    }

    fn evict(&mut self, pending: &S::Pending, why: &str) {
        self.log_refusal(pending, why);
        S::refuse(pending, Error::Refused);
    }

    fn log_refusal(&mut self, pending: &S::Pending, why: impl Display) {
        if let Some(omitted) = self.throttle.admit(Instant::now()) {
            warn!("refusing {pending}: {why}{omitted}");
        }
    }

    fn has_timed_out(&self, since: Instant) -> bool {
        self.timeout.is_some_and(|timeout| since.elapsed() >= timeout)
    }

    fn accept(&mut self, poller: &Poller) -> Option<(Instant, S::Pending)> {
        while self.readable {
            match self.accept_within_limit() {
                Ok(pending) => {
                    // Descriptors are coming free, so the next pause is short again.
                    self.pause = self.pause.and(Some(MIN_PAUSE));
                    return Some((Instant::now(), pending));
                }
                Err(Errno::AGAIN | Errno::INVAL) => (self.readable, self.pause) = (false, None),
                // Strangers must not keep a peer out.
                Err(Errno::MFILE) if self.waiting.len() > 0 => {
                    if let Some(entry) = self.evict_oldest(poller) {
                        return Some(entry);
                    }
                }
                Err(Errno::CONNABORTED) => {}
                Err(errno) => self.pause(errno.into(), poller),
            }
        }
        None
    }

    fn accept_within_limit(&self) -> io::Result<S::Pending> {
        let socket = self.socket.as_ref().ok_or(Errno::AGAIN)?;
        let spare = if S::KEEPS_SOCKET { descriptors::ensure_spare(socket) } else { Ok(()) };
        match spare.and_then(|()| socket.accept()) {
            // That comes even if no connection is queued.
            Err(Errno::MFILE) if !is_readable(socket) => Err(Errno::AGAIN),
            accepted => accepted,
        }
    }

    /// Evicts the connection that has waited longest, or returns it if it has spoken meanwhile.
    fn evict_oldest(&mut self, poller: &Poller) -> Option<(Instant, S::Pending)> {
        let (since, mut oldest) = self.waiting.pop_earliest()?;
        poller.unwatch(&oldest);
        if is_readable(&oldest) || !S::shut_out(&mut oldest) {
            return Some((since, oldest));
        }
        self.evict(&oldest, "it is the oldest of too many that have not greeted");
        None
    }

    fn make_ready(&mut self, (since, pending): (Instant, S::Pending), poller: &Poller) {
        poller.unwatch(&pending);
        self.ready.push_back((since, pending));
    }

    fn wait_for(&mut self, since: Instant, pending: S::Pending, poller: &Poller) {
        if self.waiting.len() >= MAX_WAITING.min(descriptors::limit() / 4) {
            let spoken = self.evict_oldest(poller);
            self.ready.extend(spoken);
        }
        match poller.watch(&pending, Owner::link(S::KIND, &pending)) {
            Ok(()) => self.waiting.insert(pending.as_fd().as_raw_fd(), since, pending),
            Err(errno) => self.defer_or_refuse(pending, errno.into(), poller),
        }
    }

    /// A socket that cannot accept stays readable, and would make the poller spin, so it leaves the
    /// poller for a while. Peers keep their place in the accept queue, and their messages.
    fn pause(&mut self, error: Error, poller: &Poller) {
        self.lacked_descriptor |= error == Errno::MFILE.into();
        if self.pause.is_none() && !self.closing {
            error!("peers must wait to be accepted over {}: {error}", S::KIND);
        }
        self.socket.iter().for_each(|it| poller.unwatch(it));
        let pause = self.pause.map_or(MIN_PAUSE, |last| MAX_PAUSE.min(last * 2));
        self.pause = Some(pause);
        (self.readable, self.paused_until) = (false, Some(Instant::now() + pause));
    }
}

/// In doubt, it is.
fn is_readable(fd: impl AsFd) -> bool {
    sys::poll_now(fd, PollFlags::IN) != Ok(PollFlags::empty())
}
