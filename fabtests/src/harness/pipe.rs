//! The channel between a parent and a child, apart from the provider.

use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::wait::case_limit;

/// One end of a channel of byte strings. Waiting on it makes no progress in the provider.
pub(crate) struct Pipe(UnixStream);

impl Pipe {
    pub(crate) fn pair() -> (Self, Self) {
        let (one, other) = UnixStream::pair().expect("making a socket pair");
        (Self(one), Self(other))
    }

    pub(super) fn duplicate(&self) -> Self {
        Self(self.0.try_clone().expect("dup"))
    }

    #[track_caller]
    pub(crate) fn send(&self, message: &[u8]) {
        let framed = [&message.len().to_ne_bytes(), message].concat();
        (&self.0).write_all(&framed).expect("the other process has ended");
    }

    /// The next message, or `None` once the other process has ended.
    #[track_caller]
    pub(crate) fn next(&self) -> Option<Vec<u8>> {
        assert!(readable(&self.0, case_limit()), "the other process says nothing");
        let mut len = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut len).ok()?;
        let mut message = vec![0; usize::from_ne_bytes(len)];
        (&self.0).read_exact(&mut message).ok()?;
        Some(message)
    }

    #[track_caller]
    pub(crate) fn recv(&self) -> Vec<u8> {
        self.next().expect("the other process has ended")
    }

    #[track_caller]
    pub(crate) fn send_number(&self, number: u64) {
        self.send(&number.to_ne_bytes());
    }

    #[track_caller]
    pub(crate) fn recv_number(&self) -> u64 {
        u64::from_ne_bytes(self.recv().try_into().expect("a number"))
    }

    /// Returns once the other process has called this too.
    #[track_caller]
    pub(crate) fn barrier(&self) {
        self.send(&[]);
        self.recv();
    }

    /// Blocks until this process is killed.
    pub(crate) fn await_death(&self) -> ! {
        std::thread::sleep(case_limit());
        panic!("nobody killed this process");
    }

    /// Whether [`Self::next`] would return at once.
    pub(crate) fn is_ready(&self) -> bool {
        readable(&self.0, Duration::ZERO)
    }
}

impl AsRawFd for Pipe {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Whether `fd` becomes readable within `limit`.
pub(crate) fn readable(fd: impl AsFd, limit: Duration) -> bool {
    let limit = Timespec::try_from(limit).expect("a sane limit");
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&limit))).expect("poll") > 0
}
