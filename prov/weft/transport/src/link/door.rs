//! Where callers arrive, and wait until they have greeted.

use std::collections::VecDeque;
use std::fmt::Display;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use rustix::io::{self, Errno};
use tracing::warn;

use super::greeting::Identity;
use super::poller::{Owner, Poller};
use crate::throttle::Throttle;
use crate::{Error, LinkKind};

/// The most callers that are held before they greet. One more puts the oldest out.
const MAX_SILENT: usize = 1024;

/// How long the door stays closed when descriptors or memory run out. It doubles while the shortage
/// lasts, since each try wakes a sleeping process.
const PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// A link's listening socket.
pub(super) trait Listener: AsFd {
    const KIND: LinkKind;

    /// A connection, which displays as whoever is at its other end.
    type Caller: AsFd + Display;
    /// What a caller has said and handed over.
    type Greeted;

    fn accept(&self) -> io::Result<Self::Caller>;

    /// Reads on in the greeting. [`Error::Reset`] is a caller that left without a word.
    fn hear(caller: &mut Self::Caller, us: &Identity) -> Result<Option<Self::Greeted>, Error>;

    /// Tells the caller why, and hangs up.
    fn refuse(caller: &Self::Caller, error: Error);
}

pub(super) struct Door<L: Listener> {
    pub(super) listener: L,
    /// How long a caller may be silent, if not for ever.
    patience: Option<Duration>,
    /// Callers to look at, with the times of their coming.
    unseen: VecDeque<(Instant, L::Caller)>,
    /// Callers that had not greeted, oldest first. The poller watches them.
    silent: VecDeque<(Instant, L::Caller)>,
    knocked: bool,
    paused_until: Option<Instant>,
    /// The latest pause of the present shortage.
    pause: Option<Duration>,
    throttle: Throttle,
}

fn watch<L: Listener>(fd: impl AsFd, poller: &Poller) -> io::Result<()> {
    poller.watch(&fd, Owner::Link(L::KIND, fd.as_fd().as_raw_fd()))
}

impl<L: Listener> Door<L> {
    pub(super) fn new(listener: L, patience: Option<Duration>) -> Self {
        let (unseen, silent, throttle) = Default::default();
        let (knocked, paused_until, pause) = (false, None, None);
        Self { listener, patience, unseen, silent, knocked, paused_until, pause, throttle }
    }

    /// For a listener that has begun to listen.
    pub(super) fn open(&self, poller: &Poller) -> io::Result<()> {
        watch::<L>(&self.listener, poller)
    }

    /// Notes that `fd` has news, be it the listener or a caller.
    pub(super) fn knock(&mut self, fd: RawFd, poller: &Poller) {
        if fd == self.listener.as_fd().as_raw_fd() {
            self.knocked = true;
        } else if let Some(at) = self.silent.iter().position(|(_, c)| c.as_fd().as_raw_fd() == fd) {
            self.recall(at, poller);
        }
    }

    /// Takes in all who are queued, and shows `each` everyone who waits. No more are accepted.
    pub(super) fn shut(&mut self, poller: &Poller, each: impl Fn(&L::Caller)) {
        let now = Instant::now();
        self.unseen.extend(std::iter::from_fn(|| Some((now, self.listener.accept().ok()?))));
        while !self.silent.is_empty() {
            self.recall(0, poller);
        }
        self.unseen.iter().for_each(|(_, caller)| each(caller));
        self.paused_until = None;
    }

    /// Refuses everyone who is not in yet.
    pub(super) fn turn_away(&mut self, error: Error) {
        let queued = std::iter::from_fn(|| self.listener.accept().ok());
        let held = self.unseen.drain(..).chain(self.silent.drain(..)).map(|(_, caller)| caller);
        held.chain(queued).for_each(|caller| L::refuse(&caller, error));
    }

    /// When [`tick`](Self::tick) has something to do.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.paused_until.or_else(|| Some(self.silent.front()?.0 + self.patience?))
    }

    pub(super) fn tick(&mut self, poller: &Poller) {
        while self.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            if self.paused_until.is_some() {
                self.paused_until = self.open(poller).is_err().then(|| Instant::now() + PAUSE);
                self.knocked = true;
            }
            // They are looked at once more, since it may be we who were not listening.
            if self.silent.front().is_some_and(|(since, _)| self.is_late(*since)) {
                self.recall(0, poller);
            }
        }
    }

    /// The next caller that has greeted.
    pub(super) fn next(
        &mut self,
        us: &Identity,
        poller: &Poller,
    ) -> Option<(L::Caller, L::Greeted)> {
        loop {
            if self.paused_until.is_some() {
                return None;
            }
            let (since, mut caller) = self.unseen.pop_front().or_else(|| self.accept(poller))?;
            match L::hear(&mut caller, us) {
                Ok(Some(greeted)) => {
                    self.pause = None;
                    return Some((caller, greeted));
                }
                Ok(None) if self.is_late(since) => {
                    self.put_out(&caller, "it did not greet in time")
                }
                Ok(None) => self.hold(since, caller, poller),
                Err(Error::Reset) => {}
                Err(error @ Error::Os(libc::EMFILE)) => {
                    self.unseen.push_front((since, caller));
                    self.pause(error, poller);
                }
                Err(error) => self.refuse(&caller, error),
            }
        }
    }

    pub(super) fn refuse(&mut self, caller: &L::Caller, error: Error) {
        self.log(caller, error);
        L::refuse(caller, error);
    }

    fn put_out(&mut self, caller: &L::Caller, why: &str) {
        self.log(caller, why);
        L::refuse(caller, Error::Refused);
    }

    fn log(&mut self, caller: &L::Caller, why: impl Display) {
        if let Some(omitted) = self.throttle.admit(Instant::now()) {
            warn!("refusing {caller}: {why}{omitted}");
        }
    }

    fn is_late(&self, since: Instant) -> bool {
        self.patience.is_some_and(|patience| since.elapsed() >= patience)
    }

    fn accept(&mut self, poller: &Poller) -> Option<(Instant, L::Caller)> {
        while self.knocked {
            match self.listener.accept() {
                Ok(caller) => return Some((Instant::now(), caller)),
                Err(Errno::AGAIN | Errno::INVAL) => self.knocked = false,
                Err(Errno::CONNABORTED) => {}
                Err(errno) => self.pause(errno.into(), poller),
            }
        }
        None
    }

    fn recall(&mut self, at: usize, poller: &Poller) {
        let caller = self.silent.remove(at).inspect(|(_, caller)| poller.unwatch(caller));
        self.unseen.extend(caller);
    }

    fn hold(&mut self, since: Instant, caller: L::Caller, poller: &Poller) {
        if self.silent.len() == MAX_SILENT
            && let Some((_, oldest)) = self.silent.pop_front()
        {
            poller.unwatch(&oldest);
            self.put_out(&oldest, "it is the oldest of too many that have not greeted");
        }
        let at = self.silent.partition_point(|&(other, _)| other <= since);
        match watch::<L>(&caller, poller) {
            Ok(()) => self.silent.insert(at, (since, caller)),
            Err(errno) => self.refuse(&caller, errno.into()),
        }
    }

    /// Callers keep their place and their messages, and the poller does not spin on them.
    fn pause(&mut self, error: Error, poller: &Poller) {
        if self.pause.is_none() {
            warn!("peers must wait to be accepted over {}: {error}", L::KIND);
        }
        poller.unwatch(&self.listener);
        let pause = *self.pause.insert(self.pause.map_or(PAUSE, |last| MAX_PAUSE.min(last * 2)));
        (self.knocked, self.paused_until) = (false, Some(Instant::now() + pause));
    }
}
