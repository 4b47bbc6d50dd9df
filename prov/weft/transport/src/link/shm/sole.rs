//! The one channel of a connected context, whose socket comes from [connection management](crate::link::cm).
//! Both sides keep that socket, as their doorbell and their lifeline.

use std::os::fd::OwnedFd;

use rustix::io;

use super::process::Process;
use super::socket::UnixSocket;
use super::{ShmChannel, ShmLink, segment};
use crate::Address;
use crate::link::fork::Uninherited;
use crate::link::poller::{Owner, Poller};
use crate::table::Key;

impl ShmLink {
    /// Maps the segment that the peer has made, or else a new one, whose memfd it returns.
    pub(in crate::link) fn map_sole(
        &mut self,
        theirs: Option<OwnedFd>,
        (peer, process): (Address, Option<Process>),
        key: Key,
    ) -> io::Result<(ShmChannel, OwnedFd)> {
        let (segment, file) = match theirs {
            Some(file) => (self.arena.map(&file)?.reversed(), file),
            None => segment::create().and_then(|file| Ok((self.arena.map(&file)?, file)))?,
        };
        let mut channel = ShmChannel::new(segment, peer, None, key);
        channel.process = process;
        Ok((channel, file))
    }
}

impl ShmChannel {
    pub(in crate::link) fn with_socket(
        mut self,
        socket: Uninherited,
        key: Key,
        poller: &Poller,
    ) -> io::Result<Self> {
        poller.watch(&socket, Owner::Channel(key))?;
        self.presence.socket = Some(UnixSocket(socket));
        Ok(self)
    }
}
