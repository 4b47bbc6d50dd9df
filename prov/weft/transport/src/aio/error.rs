//! Why an async operation failed.

use std::fmt;

use crate::Address;

/// Why an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer has closed or died, or cannot be reached. A later operation connects anew.
    #[error("lost {peer}: {cause}")]
    PeerLost {
        /// The peer.
        peer: Address,
        /// What became of it, or of the attempt to reach it.
        cause: crate::Error,
    },
    /// This endpoint has closed.
    #[error("the endpoint has closed")]
    Closed,
    /// The peer dropped the [`Request`](super::Request).
    #[error("the request was dropped without a reply")]
    Unanswered,
    /// A message of this length was discarded, as longer than
    /// [`Config::max_message`](crate::Config::max_message) or than memory allows.
    #[error("a message of {0} bytes is too long to receive")]
    TooLong(usize),
    /// The region is gone, or does not allow that range or that access.
    #[error("access to the region is denied: a wrong key, range or right")]
    Denied,
    /// Tens of thousands of operations already wait for the peer, or there is no memory for one more.
    #[error("too many operations wait for the peer")]
    Busy,
    /// The endpoint could not be opened.
    #[error("cannot open an endpoint: {0}")]
    Open(crate::Error),
}

impl Error {
    pub(super) fn at(peer: Address, cause: crate::Error) -> Self {
        match cause {
            crate::Error::Busy | crate::Error::Os(libc::ENOMEM) => Self::Busy,
            crate::Error::Denied => Self::Denied,
            cause => Self::PeerLost { peer, cause },
        }
    }
}

/// An error, with the buffer of the operation that it ended.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Failed<B> {
    /// Why.
    pub error: Error,
    /// What was passed in.
    pub buffer: B,
}

impl<B> Failed<B> {
    /// Joins a buffer to the result of its operation.
    pub(super) fn unless<T>(result: Result<T, Error>, buffer: B) -> Result<(T, B), Self> {
        match result {
            Ok(value) => Ok((value, buffer)),
            Err(error) => Err(Self { error, buffer }),
        }
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failed").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
