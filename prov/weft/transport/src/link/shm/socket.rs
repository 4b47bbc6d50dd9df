//! The socket beside a segment. It hands the segment over, rings the doorbell, and hangs up when
//! its process dies. Its name is abstract, so nothing is ever left to clean up.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use zerocopy::IntoBytes;

use crate::link::fork::Uninherited;
use crate::link::greeting::{self, Greeting};
use crate::{Address, Error};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Any other byte refuses the greeting.
const DOORBELL: u8 = 0;

pub(in crate::link) struct Socket(Uninherited);

fn name(address: Address) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("weft/{address}").as_bytes())
}

impl Socket {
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

    pub(super) fn listen(&self) -> io::Result<()> {
        net::listen(self, i32::MAX)
    }

    pub(super) fn accept(&self) -> io::Result<Self> {
        net::accept_with(self, FLAGS).map(Uninherited::new).map(Self)
    }

    pub(super) fn connect(&self, address: Address) -> io::Result<()> {
        net::connect(self, &name(address)?)
    }

    pub(super) fn send_greeting(
        &self,
        greeting: &Greeting,
        segment: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let files = [segment];
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(self, &[IoSlice::new(greeting.as_bytes())], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
    }

    /// The greeting and the segment's file, once they have come.
    pub(super) fn recv_greeting(&self) -> Result<Option<(Greeting, OwnedFd)>, Error> {
        let mut bytes = [0; size_of::<Greeting>()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        // A plain read with no descriptor free would lose the file, and the messages in it.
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
        let greeting = Greeting::parse(&bytes[..received.bytes])?.ok_or(Error::Protocol)?;
        let crowded = received.flags.contains(ReturnFlags::CTRUNC);
        let file = file.ok_or(if crowded { Errno::MFILE.into() } else { Error::Protocol })?;
        net::recv(self, &mut bytes, RecvFlags::empty())?;
        Ok(Some((greeting, file)))
    }

    pub(super) fn refuse(&self, error: Error) {
        self.send_byte(greeting::refusal_byte(error));
        self.hang_up();
    }

    #[cold]
    pub(super) fn ring(&self) {
        self.send_byte(DOORBELL);
    }

    fn send_byte(&self, byte: u8) {
        // It fails only if the peer has bytes to wake it already, or is gone.
        _ = net::send(self, &[byte], SendFlags::NOSIGNAL);
    }

    /// Takes the doorbells. The error is [`Error::Reset`] for a hang-up, or the peer's refusal.
    pub(super) fn drain(&self) -> Result<(), Error> {
        let mut bytes = [0; 64];
        // A read that comes short leaves nothing behind but a hang-up, which the second finds.
        for _ in 0..2 {
            match net::recv(self, &mut bytes, RecvFlags::empty()) {
                Err(Errno::AGAIN) => break,
                Ok((0, _)) | Err(_) => return Err(Error::Reset),
                Ok((len, _)) => bytes[..len]
                    .iter()
                    .find_map(|&byte| greeting::refusal(byte))
                    .map_or(Ok(()), Err)?,
            }
        }
        Ok(())
    }

    /// Whether the peer has hung up, whatever is still unread.
    pub(super) fn is_hung_up(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(self, PollFlags::RDHUP)], Some(&Timespec::default())) != Ok(0)
    }

    /// Refuses whatever has not arrived yet, be it bytes or callers.
    pub(super) fn stop_intake(&self) {
        _ = net::shutdown(self, Shutdown::Read);
    }

    /// Unlike closing, this reaches the peer even if a forked child has a copy.
    pub(super) fn hang_up(&self) {
        _ = net::shutdown(self, Shutdown::Both);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
