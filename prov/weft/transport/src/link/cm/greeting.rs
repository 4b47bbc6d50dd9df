//! What each end of a connection sends first: its handshake, with the program's data.

use std::os::fd::{BorrowedFd, OwnedFd};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::socket::Socket;
use crate::Error;
use crate::link::handshake::{self, Handshake};

/// The most data that goes with a request or an answer.
pub const MAX_DATA: usize = 256;

/// It has one size, so that a read takes none of the frames behind it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Greeting {
    pub(super) handshake: Handshake,
    len: U16,
    data: [u8; MAX_DATA],
}

impl Greeting {
    pub(super) fn new(handshake: Handshake, data: &[u8]) -> Result<Self, Error> {
        let mut greeting =
            Self { handshake, len: U16::new(data.len() as u16), data: [0; MAX_DATA] };
        greeting.data.get_mut(..data.len()).ok_or(Error::TooLong)?.copy_from_slice(data);
        Ok(greeting)
    }

    pub(super) fn data(&self) -> &[u8] {
        &self.data[..usize::from(self.len.get()).min(MAX_DATA)]
    }

    /// Nothing precedes it, so the socket has room for all of it.
    pub(super) fn send(&self, socket: &Socket, file: Option<BorrowedFd<'_>>) -> Result<(), Error> {
        let sent = socket.send(self.as_bytes(), file)?;
        if sent == size_of::<Self>() { Ok(()) } else { Err(Error::Os(libc::ENOBUFS)) }
    }
}

/// A peer's greeting, as far as it has arrived.
pub(super) struct Incoming {
    pub(super) greeting: Greeting,
    received: usize,
    /// The memfd that came with it.
    pub(super) file: Option<OwnedFd>,
}

impl Incoming {
    pub(super) fn new() -> Self {
        Self { greeting: Greeting::new_zeroed(), received: 0, file: None }
    }

    /// Reads what has arrived, and returns the handshake once that much is here. A refusal in place
    /// of the greeting is an error.
    pub(super) fn read(&mut self, socket: &Socket) -> Result<Option<&Handshake>, Error> {
        if !self.is_whole() {
            let (len, file) = socket.recv(&mut self.greeting.as_mut_bytes()[self.received..])?;
            self.received += len;
            self.file = self.file.take().or(file);
        }
        match self.greeting.as_bytes()[..self.received] {
            [byte] if byte.is_ascii_control() => {
                Err(handshake::refusal(byte).unwrap_or(Error::Protocol))
            }
            ref bytes => Ok(Handshake::parse(bytes)?.map(|_| &self.greeting.handshake)),
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.received == size_of::<Greeting>()
    }
}
