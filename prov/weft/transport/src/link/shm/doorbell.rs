//! A context's doorbell: one datagram socket, at which all its local peers wake it.
//!
//! Its abstract name holds the context's incarnation, and goes when the context or its process
//! does. So the name also tells a peer that the context is alive, in any PID namespace.
//!
//! A datagram holds the key of the channel that has news. Anyone may send one, so it is only a hint.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::link::api::Incarnation;
use crate::link::fork::Uninherited;
use crate::table::Key;

pub(super) struct Doorbell {
    socket: Uninherited,
    pub(super) incarnation: Incarnation,
    /// The datagrams that the kernel queues before it refuses one.
    capacity: usize,
}

fn name(whose: Incarnation) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("weft-doorbell/{whose:016x}").as_bytes())
}

fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)
}

fn send(from: impl AsFd, whose: Incarnation, bytes: &[u8]) -> io::Result<usize> {
    net::sendto(from, bytes, SendFlags::NOSIGNAL, &name(whose)?)
}

impl Doorbell {
    pub(super) fn bind(incarnation: Incarnation) -> io::Result<Self> {
        // If the limit cannot be read, the lowest that it could be is safe.
        let limit = std::fs::read_to_string("/proc/sys/net/unix/max_dgram_qlen");
        let capacity = limit.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0) + 1;
        let socket = Uninherited::new(socket()?);
        net::bind(&socket, &name(incarnation)?)?;
        Ok(Self { socket, incarnation, capacity })
    }

    /// Has the context `whose` service the channel that it knows as `key`.
    ///
    /// If its queue is full, it will [look at all channels](Self::drain). If the ring is lost to any
    /// other shortage, it finds the news when it next probes the channel.
    pub(super) fn ring(&self, whose: Incarnation, key: u64) {
        // A datagram is charged to its sender's buffer until it is read, so a few hundred peers that
        // are computing would keep us from waking any other. A new socket has a new buffer.
        if send(self, whose, &key.to_le_bytes()) == Err(Errno::AGAIN) {
            _ = socket().and_then(|fresh| send(fresh, whose, &key.to_le_bytes()));
        }
    }

    /// Whether the context `whose` is open. In doubt, it counts as open.
    pub(super) fn exists(&self, whose: Incarnation) -> bool {
        let found = match socket() {
            Ok(socket) => name(whose).and_then(|name| net::connect(socket, &name)),
            // This needs no descriptor, but wakes the peer.
            Err(_) => send(self, whose, &[]).map(drop),
        };
        found != Err(Errno::CONNREFUSED)
    }

    /// Adds the channels that were rung to `ready`. Returns whether the queue may have been full,
    /// so that others were rung in vain.
    pub(super) fn drain(&self, ready: &mut Vec<Key>) -> bool {
        let mut key = [0; 8];
        for _ in 0..self.capacity {
            match net::recv(self, &mut key, RecvFlags::empty()) {
                Ok((8, _)) => ready.push(Key::from_bits(u64::from_le_bytes(key))),
                Ok(_) => {}
                Err(errno) => return errno != Errno::AGAIN,
            }
        }
        true
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
