//! The control frames that links send each other over a socket, between the protocol's frames.

use crate::link::api::{Header, LinkFlags};

/// The longest payload of a frame that is not streamed.
pub(super) const MAX_UNSTREAMED: usize = 32 << 10;

/// The byte that precedes the accepting side's handshake. Any other is a refusal.
pub(super) const ACCEPTED: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::link) enum Control {
    /// Acknowledges the peer's stream. Argument: the offset up to which it has been consumed.
    Cursor,
    /// For verbs. Payload: an invitation to the sender's UD QP, or nothing if it will have no QP.
    QpInfo,
    /// For verbs: the sender's later frames are on the connected QP.
    Switch,
    /// For verbs: it only draws a cursor, which shows that the peer's program polls.
    Ping,
}

impl Control {
    pub(in crate::link) fn of(header: &Header) -> Option<Self> {
        let matches = |control: &Self| control.header(0, 0).frame_type() == header.frame_type();
        [Self::Cursor, Self::QpInfo, Self::Switch, Self::Ping].into_iter().find(matches)
    }

    pub(in crate::link) fn header(self, arg: u64, len: usize) -> Header {
        let header = Header::from_parts(self as u8, 0, [arg, 0], len);
        let header = header.with(LinkFlags::CONTROL | LinkFlags::NO_DELAY);
        match self {
            Self::QpInfo | Self::Ping => header.with(LinkFlags::EXPENDABLE),
            Self::Cursor | Self::Switch => header,
        }
    }
}

/// The frame that acknowledges the peer's stream up to `offset`.
pub(super) fn cursor(offset: u64) -> Header {
    Control::Cursor.header(offset, 0)
}

/// The offset that `header` acknowledges, if it is a cursor.
pub(super) fn parse_cursor(header: &Header) -> Option<u64> {
    (Control::of(header) == Some(Control::Cursor) && header.len() == 0).then(|| header.args()[0])
}
