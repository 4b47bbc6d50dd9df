//! What the link adds to the protocol's frames.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::protocol::wire::Header;

/// The longest payload of any frame but `Data`.
pub(super) const MAX_WHOLE: usize = 32 << 10;

/// In [`Header::link`]: the sender waits for a [`Cursor`] past this frame.
pub(super) const WANTS_CURSOR: u16 = 1;

/// The byte that precedes the greeting of a callee. Any other refuses the call.
pub(super) const WELCOME: u8 = 0;

/// The link's own frame, with opcode 0: how much of the peer's stream has been consumed.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Cursor {
    zeros: [u8; 8],
    offset: U64,
    unused: [u8; 8],
}

impl Cursor {
    pub(super) fn new(offset: u64) -> Self {
        Self { zeros: [0; 8], offset: U64::new(offset), unused: [0; 8] }
    }

    /// The offset that `header` tells, if it is this frame.
    pub(super) fn parse(header: Header) -> Option<u64> {
        let cursor: Self = zerocopy::transmute!(header);
        (cursor.zeros == [0; 8]).then(|| cursor.offset.get())
    }
}
