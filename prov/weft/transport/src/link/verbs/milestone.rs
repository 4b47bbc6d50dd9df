//! The things that a queue pair is waited on for.

use crate::link::api::CompletionToken;

/// A token's kind is in its top bits, where those of the socket have none.
const KIND: u32 = 62;

#[derive(Clone, Copy, Debug)]
pub(super) enum Milestone {
    /// The peer's device has acknowledged this work request.
    Acknowledged(u64),
    /// The peer has read this many segments.
    Delivered(u64),
    /// This many messages are read from the peer's memory.
    Fetched(u64),
}

impl Milestone {
    /// `None` for a token of the socket's.
    pub(super) fn of(CompletionToken(bits): CompletionToken) -> Option<Self> {
        let count = bits & ((1 << KIND) - 1);
        match bits >> KIND {
            0 => None,
            1 => Some(Self::Acknowledged(count)),
            2 => Some(Self::Delivered(count)),
            _ => Some(Self::Fetched(count)),
        }
    }
}

impl From<Milestone> for CompletionToken {
    fn from(milestone: Milestone) -> Self {
        Self(match milestone {
            Milestone::Acknowledged(count) => 1 << KIND | count,
            Milestone::Delivered(count) => 2 << KIND | count,
            Milestone::Fetched(count) => 3 << KIND | count,
        })
    }
}
