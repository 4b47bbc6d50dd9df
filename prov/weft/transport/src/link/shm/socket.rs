//! The Unix socket of a channel. It passes the segment's memfd, carries the doorbell, and hangs up
//! when its process dies. Names are abstract, so there is never a file to clean up.

use std::fmt::Display;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use zerocopy::IntoBytes;

use crate::link::fork::Uninherited;
use crate::link::handshake::{self, Handshake};
use crate::link::sys;
use crate::{Address, Error};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Any other byte is a refusal of the handshake.
const DOORBELL: u8 = 0;

pub(in crate::link) struct UnixSocket(Uninherited);

fn name(address: impl Display) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("weft/{address}").as_bytes())
}

impl UnixSocket {
    pub(super) fn new() -> io::Result<Self> {
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
            .map(Uninherited::new)
            .map(Self)
    }

    #[cfg(all(test, loom))]
    pub(super) fn pair() -> (Self, Self) {
        let (one, other) =
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).unwrap();
        (Self(Uninherited::new(one)), Self(Uninherited::new(other)))
    }

    pub(super) fn bind(address: Address) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &name(address)?)?;
        Ok(socket)
    }

    pub(super) fn bind_for_inspections(address: Address) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &name(format_args!("{address}/inspect"))?)?;
        Ok(socket)
    }

    pub(super) fn listen(&self) -> io::Result<()> {
        net::listen(self, i32::MAX)
    }

    pub(super) fn accept(&self) -> io::Result<Self> {
        net::accept_with(self, FLAGS).map(Uninherited::new).map(Self)
    }

    pub(super) fn connect(&self, address: Address) -> io::Result<()> {
        net::connect(self, &name(address)?)
    }

    pub(super) fn connect_to_name(&self, name: &str) -> io::Result<()> {
        net::connect(self, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }

    pub(super) fn send_handshake(
        &self,
        handshake: &Handshake,
        segment: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let files = [segment];
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(self, &[IoSlice::new(handshake.as_bytes())], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
    }

    /// The handshake and the segment's memfd, or `None` if they have not arrived.
    pub(super) fn recv_handshake(&self) -> Result<Option<(Handshake, OwnedFd)>, Error> {
        let mut bytes = [0; size_of::<Handshake>()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        // With no descriptor free, a plain read would drop the memfd and the messages in it. A peek
        // leaves it queued for a retry.
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let received =
            match net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                Err(Errno::AGAIN) => return Ok(None),
                received => received?,
            };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        if received.bytes == 0 {
            return Err(Error::Reset);
        }
        let handshake = Handshake::parse(&bytes[..received.bytes])?.ok_or(Error::Protocol)?;
        let truncated = received.flags.contains(ReturnFlags::CTRUNC);
        let file = file.ok_or(if truncated { Errno::MFILE.into() } else { Error::Protocol })?;
        net::recv(self, &mut bytes, RecvFlags::empty())?;
        Ok(Some((handshake, file)))
    }

    pub(super) fn refuse(&self, error: Error) {
        self.send_byte(handshake::refusal_byte(error));
        self.hang_up();
    }

    #[cold]
    pub(super) fn ring_doorbell(&self) {
        self.send_byte(DOORBELL);
    }

    fn send_byte(&self, byte: u8) {
        // This fails only if the peer is gone, or has a full buffer that will wake it anyway.
        _ = net::send(self, &[byte], SendFlags::NOSIGNAL);
    }

    /// Drains the doorbells. The error is [`Error::Reset`] for a hang-up, or the peer's refusal.
    pub(super) fn drain(&self) -> Result<(), Error> {
        let mut bytes = [0; 64];
        // A hang-up shows only after the bytes before it, hence a second read.
        for _ in 0..2 {
            match net::recv(self, &mut bytes, RecvFlags::empty()) {
                Err(Errno::AGAIN) => break,
                Ok((0, _)) | Err(_) => return Err(Error::Reset),
                Ok((len, _)) => bytes[..len]
                    .iter()
                    .find_map(|&byte| handshake::refusal(byte))
                    .map_or(Ok(()), Err)?,
            }
        }
        Ok(())
    }

    /// Whether the peer has hung up, whatever is still unread.
    pub(super) fn is_hung_up(&self) -> bool {
        sys::poll_now(self, PollFlags::RDHUP) != Ok(PollFlags::empty())
    }

    /// Refuses whatever has not arrived yet: bytes, or connections on a listener.
    pub(super) fn shut_read(&self) {
        _ = net::shutdown(self, Shutdown::Read);
    }

    /// Unlike `close`, this reaches the peer even if a cloned child has a copy of the socket.
    pub(super) fn hang_up(&self) {
        _ = net::shutdown(self, Shutdown::Both);
    }
}

impl AsFd for UnixSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
