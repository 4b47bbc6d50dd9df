//! Why an operation did not succeed.

use std::fmt;

use weft_limits::describe;
use weft_limits::memory::OutOfMemory;

/// Why an operation was refused, or failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room now. Make progress and try again.
    #[error("the link has no room now")]
    Busy,
    /// The payload exceeds [`MAX_INJECT`](crate::MAX_INJECT) or [`MAX_ATOMIC`](crate::MAX_ATOMIC).
    #[error("the payload is too long for this operation")]
    TooLong,
    /// A handler replied to a reply, or replied twice.
    #[error("there is no request to answer")]
    NoRequest,
    /// Nothing listens at the peer's address.
    #[error("nothing listens at that address")]
    Refused,
    /// The peer closed or died.
    #[error("the peer closed or died")]
    Reset,
    /// The peer belongs to another user.
    #[error("the peer belongs to another user")]
    OtherUser,
    /// The peer has another job key.
    #[error("the peer has another job key")]
    OtherKey,
    /// The peer and this context have no link in common.
    #[error("one side allows only verbs, which the other does not use")]
    NoLink,
    /// The peer's host did not answer a connect, or has gone silent.
    #[error("the peer's host does not answer")]
    TimedOut,
    /// The peer speaks another version of the wire format.
    #[error("the peer speaks another version of the wire format")]
    Version,
    /// The peer broke the protocol.
    #[error("the peer broke the protocol")]
    Protocol,
    /// The peer does not allow that access to its memory.
    #[error("the peer denied access to its memory: a wrong key, range or right")]
    Denied,
    /// The send was [cancelled](crate::Context::cancel_send), and its message is not received.
    #[error("the send was cancelled")]
    Canceled,
    /// A copy to or from device memory failed, here or at the peer.
    #[error("a copy to or from device memory failed")]
    Device,
    /// A system call failed with this `errno`.
    #[error("{}", describe(*.0))]
    Os(i32),
}

impl Error {
    /// The cause and its remedy, for the `error!` events that a user sees. The remedies name the
    /// provider's variables, since those are what a user can change.
    pub(crate) fn advice(self) -> String {
        let remedy = match self {
            Self::Refused => {
                "if the peer is running, set FI_WEFT_IFACE to a network that the hosts share"
            }
            Self::Reset => "look for the cause in its own output",
            Self::OtherUser => "run both as one user, or allow tcp in FI_WEFT_LINKS",
            Self::OtherKey => "if it is of this job, give all processes the same FI_WEFT_UUID",
            Self::NoLink => "give both the same FI_WEFT_LINKS",
            Self::Version | Self::Protocol => "check that all hosts have the same weft",
            Self::TimedOut | Self::Os(libc::EHOSTUNREACH | libc::ENETUNREACH) => {
                "check that the host is up, that FI_WEFT_IFACE names a network that reaches it, and \
                 that its firewall lets FI_WEFT_PORTS through"
            }
            _ => return self.to_string(),
        };
        format!("{self}; {remedy}")
    }
}

/// An operation that was not started, with its buffers.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Rejected<B> {
    /// Why.
    pub error: Error,
    /// What was passed in.
    pub buffer: B,
}

impl<B> fmt::Debug for Rejected<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<B> From<Rejected<B>> for Error {
    fn from(rejected: Rejected<B>) -> Self {
        rejected.error
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Os(errno.raw_os_error())
    }
}

impl From<OutOfMemory> for Error {
    fn from(_: OutOfMemory) -> Self {
        Self::Os(libc::ENOMEM)
    }
}
