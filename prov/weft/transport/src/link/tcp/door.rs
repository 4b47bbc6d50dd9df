//! The callers at the port.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io;
use rustix::net::{SendFlags, Shutdown};

use super::socket::Socket;
use crate::link::door::Listener;
use crate::link::greeting::{self, Greeting, Identity, Role};
use crate::{Error, LinkKind};

pub(in crate::link) struct Caller {
    pub(super) socket: Socket,
    from: SocketAddr,
    greeting: [u8; size_of::<Greeting>()],
    heard: usize,
}

impl Listener for Socket {
    const KIND: LinkKind = LinkKind::Tcp;

    type Caller = Caller;
    type Greeted = Greeting;

    fn accept(&self) -> io::Result<Caller> {
        let (socket, from) = self.accept()?;
        Ok(Caller { socket, from, greeting: [0; size_of::<Greeting>()], heard: 0 })
    }

    fn hear(caller: &mut Caller, us: &Identity) -> Result<Option<Greeting>, Error> {
        let heard = caller.socket.recv(&mut caller.greeting[caller.heard..]);
        caller.heard +=
            heard.map_err(|error| if caller.heard > 0 { Error::Protocol } else { error })?;
        let greeting = Greeting::parse(&caller.greeting[..caller.heard])?;
        greeting.map(|greeting| us.check(&greeting, Role::Call).map(|()| greeting)).transpose()
    }

    fn refuse(caller: &Caller, error: Error) {
        _ = caller.socket.send(&[greeting::refusal_byte(error)], SendFlags::empty());
        caller.socket.shut(Shutdown::Write);
    }
}

impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.from.fmt(f)
    }
}
