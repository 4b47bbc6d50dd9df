//! The one channel of a connected context, whose socket comes from [connection management](crate::link::cm).

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt;

use super::socket::TcpSocket;
use super::stream::ByteStream;
use super::{TcpChannel, TcpLink, sys};
use crate::link::fork::Uninherited;
use crate::link::handshake::Handshake;
use crate::link::poller::Owner;
use crate::table::Key;
use crate::{Address, Error};

/// Sets a socket's options. An idle connection runs no timer, so unlike other channels it leaves it to
/// the kernel to give up on a host that is silent for `timeout`.
pub(in crate::link) fn prepare(socket: impl AsFd, timeout: Duration) {
    let seconds = (timeout.as_secs() / 4).clamp(1, 120);
    // The first probe goes after one interval, and the last is awaited for another.
    let probes = (timeout.as_secs() * 9 / 10 / seconds).saturating_sub(1).clamp(1, 127);
    _ = sockopt::set_socket_keepalive(&socket, true);
    for (name, value) in [
        (libc::TCP_NODELAY, 1),
        (libc::TCP_KEEPIDLE, seconds),
        (libc::TCP_KEEPINTVL, seconds),
        (libc::TCP_KEEPCNT, probes),
        (sys::TCP_RTO_MAX_MS, 1000 * seconds),
    ] {
        sys::set_option(&socket, name, value as i32);
    }
}

impl TcpLink {
    /// Makes a channel of a [prepared](prepare) socket, on which `greeted` bytes have gone each way.
    pub(in crate::link) fn adopt(
        &mut self,
        socket: Uninherited,
        (peer, handshake): (Address, &Handshake),
        greeted: usize,
        is_initiator: bool,
        key: Key,
    ) -> Result<Box<TcpChannel>, Error> {
        self.shared.poller.watch(&socket, Owner::Channel(key))?;
        let stream = ByteStream::new(TcpSocket(socket), peer);
        let mut channel = TcpChannel::greeted(stream, handshake, greeted as u64, key, &self.shared);
        channel.is_initiator = is_initiator;
        Ok(Box::new(channel))
    }
}
