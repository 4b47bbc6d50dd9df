//! The Unix socket of a handshake. It passes the segment's memfd, and hangs up when its process dies.
//! Names are abstract, so there is never a file to clean up.

use std::fmt::Display;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use weft_limits::descriptors::above_stdio;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::link::fork::Uninherited;
use crate::link::handshake::{self, Handshake};
use crate::{Address, Error};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Where the peer can find a memfd that could not be passed.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Offer {
    /// Its number in the caller's process.
    pub(super) fd: u64,
    pub(super) inode: u64,
}

/// What comes with a handshake: the memfd, or else an offer of it.
type Attached = Result<OwnedFd, Offer>;

pub(in crate::link) struct UnixSocket(pub(super) Uninherited);

fn name(address: impl Display) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("weft/{address}").as_bytes())
}

impl UnixSocket {
    pub(super) fn new() -> io::Result<Self> {
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
            .map(Uninherited::new)
            .map(Self)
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

    /// Whether anything listens at `address`. In doubt, something does.
    ///
    /// A real connect would stay in that listener's queue. So this must be a listening socket
    /// itself, whose connect fails in any case, but only after the name has been looked up.
    pub(super) fn finds_listener(&self, address: Address) -> bool {
        self.connect(address) != Err(Errno::CONNREFUSED)
    }

    pub(super) fn send_handshake(
        &self,
        handshake: &Handshake,
        file: BorrowedFd<'_>,
    ) -> io::Result<()> {
        self.send_with(handshake.as_bytes(), file)
    }

    /// Sends a handshake with no descriptor in flight. `file` must stay open until the peer has
    /// accepted, or it has [followed](Self::send_file).
    pub(super) fn offer_handshake(
        &self,
        handshake: &Handshake,
        file: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let offer = Offer { fd: file.as_raw_fd() as u64, inode: rustix::fs::fstat(file)?.st_ino };
        let bytes = [handshake.as_bytes(), offer.as_bytes()].concat();
        net::send(self, &bytes, SendFlags::NOSIGNAL).map(drop)
    }

    pub(super) fn send_file(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        self.send_with(&[0], file)
    }

    fn send_with(&self, bytes: &[u8], file: BorrowedFd<'_>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let files = [file];
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// The handshake, or `None` if it has not arrived.
    pub(super) fn recv_handshake(&self) -> Result<Option<(Handshake, Attached)>, Error> {
        let mut bytes = [0; size_of::<Handshake>() + size_of::<Offer>()];
        let Some((len, file)) = self.peek(&mut bytes)? else { return Ok(None) };
        let handshake = Handshake::parse(&bytes[..len])?.ok_or(Error::Protocol)?;
        let offer = Offer::read_from_bytes(&bytes[size_of::<Handshake>()..len]).ok();
        let attached = file.map(Ok).or(offer.map(Err)).ok_or(Error::Protocol)?;
        net::recv(self, &mut bytes[..len], RecvFlags::empty())?;
        Ok(Some((handshake, attached)))
    }

    /// The memfd that follows an offer, or `None` if it has not arrived. Its byte stays unread.
    pub(super) fn recv_file(&self) -> Result<Option<OwnedFd>, Error> {
        self.peek(&mut [0])?.map(|(_, file)| file.ok_or(Error::Protocol)).transpose()
    }

    /// The memfd among the unread bytes, of whatever version they are.
    pub(super) fn peek_file(&self) -> Result<Option<OwnedFd>, Error> {
        Ok(self.peek(&mut [0; 2 * size_of::<Handshake>()])?.and_then(|(_, file)| file))
    }

    /// With no descriptor free, a plain read would drop the memfd and the messages in it. A peek
    /// leaves it queued for a retry.
    fn peek(&self, bytes: &mut [u8]) -> Result<Option<(usize, Option<OwnedFd>)>, Error> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let received = match net::recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut control, flags)
        {
            Err(Errno::AGAIN) => return Ok(None),
            received => received?,
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        match file {
            _ if received.bytes == 0 => Err(Error::Reset),
            None if received.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE.into()),
            file => Ok(Some((received.bytes, file.map(above_stdio)))),
        }
    }

    pub(super) fn refuse(&self, error: Error) {
        // This fails only if the peer has closed its end.
        _ = net::send(self, &[handshake::refusal_byte(error)], SendFlags::NOSIGNAL);
        self.hang_up();
    }

    /// Wakes a peer that has no doorbell.
    pub(super) fn ring(&self) {
        // This fails only if the peer is gone, or has a full buffer that will wake it anyway.
        _ = net::send(self, &[0], SendFlags::NOSIGNAL);
    }

    /// The error is [`Error::Reset`] for a hang-up, or the peer's refusal.
    pub(super) fn drain(&self) -> Result<(), Error> {
        let mut byte = [0];
        // A hang-up shows only after the byte of a memfd that followed its offer.
        for _ in 0..2 {
            match net::recv(self, &mut byte, RecvFlags::empty()) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return Err(Error::Reset),
                Ok(_) => handshake::refusal(byte[0]).map_or(Ok(()), Err)?,
                Err(_) => break,
            }
        }
        Ok(())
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
