//! The completion tokens of an RC endpoint.

use crate::link::api::CompletionToken;

/// A token's kind is in its top two bits. Those are zero in the tokens of the channel's socket.
const KIND: u32 = 62;

#[derive(Clone, Copy, Debug)]
pub(super) enum RcToken {
    /// The peer's device has acknowledged this work request.
    Acknowledged(u64),
    /// The peer has consumed this many fragments.
    Delivered(u64),
    /// The RDMA reads of this many messages are complete.
    Read(u64),
}

impl RcToken {
    /// `None` for one of the socket's tokens.
    pub(super) fn of(CompletionToken(bits): CompletionToken) -> Option<Self> {
        let count = bits & ((1 << KIND) - 1);
        match bits >> KIND {
            0 => None,
            1 => Some(Self::Acknowledged(count)),
            2 => Some(Self::Delivered(count)),
            _ => Some(Self::Read(count)),
        }
    }
}

impl From<RcToken> for CompletionToken {
    fn from(token: RcToken) -> Self {
        Self(match token {
            RcToken::Acknowledged(count) => 1 << KIND | count,
            RcToken::Delivered(count) => 2 << KIND | count,
            RcToken::Read(count) => 3 << KIND | count,
        })
    }
}
