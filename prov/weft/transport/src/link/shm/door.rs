//! Where callers arrive, and wait until they have greeted.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::{self, Errno};
use tracing::warn;

use super::process::Process;
use super::socket::Socket;
use crate::link::greeting::Greeting;
use crate::link::poller::{Owner, Poller};
use crate::{Address, Error, LinkKind};

const DOOR: Owner = Owner::Door(LinkKind::Shm);

/// The most callers that are held before they greet. One more puts the oldest out.
const MAX_SILENT: usize = 1024;

/// How long the door stays closed when descriptors or memory run out.
const PAUSE: Duration = Duration::from_millis(10);

struct Caller {
    socket: Socket,
    process: Option<Process>,
}

/// A caller that has greeted.
pub(super) struct Visitor {
    pub(super) socket: Socket,
    pub(super) process: Option<Process>,
    pub(super) greeting: Greeting,
    pub(super) file: OwnedFd,
}

pub(in crate::link) struct Door {
    listener: Socket,
    /// Callers that have not been looked at since the last knock.
    unseen: VecDeque<Caller>,
    /// Callers that had not greeted. The poller watches them.
    silent: VecDeque<Caller>,
    knocked: bool,
    shut: bool,
    paused_until: Option<Instant>,
    /// Whether the log knows of the present shortage.
    warned: bool,
}

impl Door {
    pub(super) fn open(address: Address, poller: &Poller) -> io::Result<Self> {
        let listener = Socket::new()?;
        listener.listen(address)?;
        poller.watch(&listener, DOOR)?;
        let (unseen, silent) = Default::default();
        Ok(Self {
            listener,
            unseen,
            silent,
            knocked: false,
            shut: false,
            paused_until: None,
            warned: false,
        })
    }

    pub(in crate::link) fn knock(&mut self) {
        self.knocked = true;
    }

    /// From now on a caller either has greeted, or learns that it was refused.
    pub(in crate::link) fn shut(&mut self) {
        self.listener.stop_intake();
        (self.shut, self.knocked, self.paused_until) = (true, true, None);
    }

    pub(super) fn paused_until(&self) -> Option<Instant> {
        self.paused_until
    }

    pub(super) fn resume(&mut self, poller: &Poller) {
        let failed = poller.watch(&self.listener, DOOR).is_err();
        self.paused_until = failed.then(|| Instant::now() + PAUSE);
        self.knock();
    }

    /// The next caller that has greeted.
    pub(super) fn next(&mut self, poller: &Poller) -> Option<Visitor> {
        if self.paused_until.is_some() || !self.knocked && self.unseen.is_empty() {
            return None;
        }
        self.recall_silent(poller);
        loop {
            let caller = match self
                .unseen
                .pop_front()
                .map_or_else(|| self.accept(), |caller| Ok(Some(caller)))
            {
                Ok(caller) => caller?,
                Err(errno) => return self.pause(errno.into(), poller),
            };
            if self.shut {
                caller.socket.stop_intake();
            }
            match caller.socket.recv_greeting() {
                Ok(Some((greeting, file))) => {
                    self.warned = false;
                    return Some(Visitor {
                        socket: caller.socket,
                        process: caller.process,
                        greeting,
                        file,
                    });
                }
                Ok(None) => self.hold(caller, poller),
                Err(Error::Reset) => {}
                Err(error @ Error::Os(libc::EMFILE)) => {
                    self.unseen.push_front(caller);
                    return self.pause(error, poller);
                }
                Err(error) => refuse(&caller.socket, error),
            }
        }
    }

    /// Hangs up on everyone who is not in yet.
    pub(super) fn turn_away(&mut self) {
        let queued = std::iter::from_fn(|| self.listener.accept().ok());
        let held = self.unseen.drain(..).chain(self.silent.drain(..)).map(|caller| caller.socket);
        held.chain(queued).for_each(|socket| socket.hang_up());
    }

    /// Has the silent callers looked at again, since a knock may be theirs.
    fn recall_silent(&mut self, poller: &Poller) {
        self.silent.iter().for_each(|caller| poller.unwatch(&caller.socket));
        self.unseen.append(&mut self.silent);
    }

    fn accept(&mut self) -> io::Result<Option<Caller>> {
        loop {
            let socket = match self.listener.accept() {
                Err(Errno::AGAIN | Errno::INVAL) => {
                    self.knocked = false;
                    return Ok(None);
                }
                socket => socket?,
            };
            match Process::of(socket.as_fd()) {
                Ok(process) => return Ok(Some(Caller { socket, process })),
                Err(error) => refuse(&socket, error),
            }
        }
    }

    fn hold(&mut self, caller: Caller, poller: &Poller) {
        if self.silent.len() == MAX_SILENT
            && let Some(oldest) = self.silent.pop_front()
        {
            poller.unwatch(&oldest.socket);
            refuse(&oldest.socket, Error::Protocol);
        }
        match poller.watch(&caller.socket, DOOR) {
            Ok(()) => self.silent.push_back(caller),
            Err(errno) => refuse(&caller.socket, errno.into()),
        }
    }

    /// Callers keep their place and their messages, and the poller does not spin on them.
    fn pause(&mut self, error: Error, poller: &Poller) -> Option<Visitor> {
        if !std::mem::replace(&mut self.warned, true) {
            warn!("local peers must wait to be accepted: {error}");
        }
        poller.unwatch(&self.listener);
        self.recall_silent(poller);
        self.paused_until = Some(Instant::now() + PAUSE);
        None
    }
}

pub(super) fn refuse(socket: &Socket, error: Error) {
    warn!("refusing a local caller: {error}");
    socket.refuse(error);
}
