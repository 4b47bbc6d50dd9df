//! How another process of the same user asks a context what it is doing.
//!
//! The request comes to the abstract socket like any handshake, so it needs no signal and no thread,
//! and is found by the system call that finds new peers. In place of a segment it brings an empty
//! memfd, to which an answer of any length can be written without blocking.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;

use super::process::Process;
use super::socket::UnixSocket;
use crate::Error;
use crate::link::handshake::Handshake;

/// Ends a whole answer.
const END: &str = "end\n";

/// A request for the state of a context, which may be in another process of the same user.
pub struct Inspection {
    socket: UnixSocket,
    file: File,
}

impl Inspection {
    /// Asks the context that listens at the abstract socket `name`, without waiting.
    pub fn request(name: &str) -> Result<Self, Error> {
        let (socket, file) =
            (UnixSocket::new()?, memfd_create("weft-inspect", MemfdFlags::CLOEXEC)?);
        socket.connect_to_name(name)?;
        Process::of(socket.as_fd())?;
        socket.send_handshake(&Handshake::inspect(), file.as_fd())?;
        Ok(Self::new(socket, file))
    }

    /// Waits for the context to make progress, and so to answer. Each line of the answer has a kind
    /// of record, and fields as `name=value`.
    pub fn answer(mut self, deadline: Instant) -> Result<String, Error> {
        let wait = || {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
            poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], left.ok().as_ref())
        };
        if retry_on_intr(wait)? == 0 {
            return Err(Error::TimedOut);
        }
        let mut text = String::new();
        self.file.read_to_string(&mut text).map_err(|_| Error::Protocol)?;
        match text.strip_suffix(END) {
            Some(whole) => Ok(whole.to_owned()),
            None => Err(self.socket.drain().err().unwrap_or(Error::Reset)),
        }
    }

    pub(super) fn new(socket: UnixSocket, file: OwnedFd) -> Self {
        Self { socket, file: file.into() }
    }

    /// The context's side. If the write fails, the answer lacks its end.
    pub(crate) fn reply(self, text: &str) {
        if weft_limits::ensure_file_size(text.len() + END.len()).is_ok() {
            _ = self.file.write_all_at([text, END].concat().as_bytes(), 0);
        }
        self.socket.hang_up();
    }
}

impl std::fmt::Debug for Inspection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Inspection").finish_non_exhaustive()
    }
}
