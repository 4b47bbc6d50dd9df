//! The callers at the abstract socket.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io;

use super::process::Process;
use super::socket::Socket;
use crate::link::door::Listener;
use crate::link::greeting::{Greeting, Identity, Role};
use crate::{Error, LinkKind};

pub(in crate::link) struct Caller {
    pub(super) socket: Socket,
    pub(super) process: Option<Process>,
}

impl Listener for Socket {
    const KIND: LinkKind = LinkKind::Shm;

    type Caller = Caller;
    /// With the file of the segment.
    type Greeted = (Greeting, OwnedFd);

    fn accept(&self) -> io::Result<Caller> {
        Ok(Caller { socket: self.accept()?, process: None })
    }

    fn hear(caller: &mut Caller, us: &Identity) -> Result<Option<Self::Greeted>, Error> {
        caller.process = Process::of(caller.as_fd())?;
        let Some((greeting, file)) = caller.socket.recv_greeting()? else { return Ok(None) };
        us.check(&greeting, Role::Call)?;
        Ok(Some((greeting, file)))
    }

    fn refuse(caller: &Caller, error: Error) {
        // A reset is told by the hang-up alone.
        if error == Error::Reset { caller.socket.hang_up() } else { caller.socket.refuse(error) }
    }
}

impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a local caller")
    }
}
