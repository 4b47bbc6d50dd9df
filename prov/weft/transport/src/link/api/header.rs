//! The frame header, as links see it. Its opcode, flags and arguments are opaque to them: what a
//! link must know about a frame is in the [`LinkFlags`].

use std::ops::BitOr;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Changes with any change to the frames, the handshake or the layout of shared memory.
pub(crate) const WIRE_VERSION: u16 = 3;

/// How links treat a frame. Each flag is a bit of the header's first word.
///
/// The receiving link trusts the first three. They share the opcode's byte, so a peer that sets
/// them wrongly has sent an unknown opcode, and the protocol needs no second check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkFlags(u32);

impl LinkFlags {
    pub(crate) const NONE: Self = Self(0);

    /// The frame is one link's word to the other, and the protocol never sees it.
    pub(in crate::link) const CONTROL: Self = Self(1 << 5);
    /// No frame follows on this channel.
    pub(crate) const LAST: Self = Self(1 << 6);
    /// The payload is a piece of a long transfer, and may be read while it is still arriving.
    pub(crate) const STREAM: Self = Self(1 << 7);

    /// A whole matched message. The link logs its loss if the peer leaves without reading it.
    pub(crate) const MESSAGE: Self = Self(1 << 16);
    /// An active message. A link that counts its losses in bytes includes it.
    pub(crate) const ACTIVE_MESSAGE: Self = Self(1 << 17);
    /// The frame must not be held back to share a packet with later ones.
    pub(crate) const NO_DELAY: Self = Self(1 << 18);
    /// The peer will answer with [`STREAM`](Self::STREAM) frames.
    pub(crate) const SOLICITS_STREAM: Self = Self(1 << 19);
    /// Close need not flush the frame: its operation is incomplete, and fails if the frame is lost.
    pub(crate) const EXPENDABLE: Self = Self(1 << 20);
    /// The frame is expendable until its completion token, if it gets one, is found complete. A
    /// frame with neither flag is taken only if it is sure to arrive without the peer's program.
    pub(crate) const AWAITED: Self = Self(1 << 21);

    /// The sending link waits for the receiving link to acknowledge the frame.
    pub(in crate::link) const ACK_REQUEST: Self = Self(1 << 24);
}

impl BitOr for LinkFlags {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A header is built and read in whole words. A load that spans narrower stores cannot be
/// forwarded, and would wait for the previous frame's stores to a cache line that the peer holds.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(8))]
pub(crate) struct Header {
    /// From the low end: the frame type, the protocol's flags, two bytes of link flags, the length.
    meta: U64,
    args: [U64; 2],
}

impl Header {
    /// The header's size on the wire.
    pub(crate) const SIZE: usize = size_of::<Self>();

    /// The bits of the [frame type](Self::frame_type) that hold the opcode.
    pub(crate) const OPCODE_MASK: u8 = 0x1f;

    #[inline]
    pub(crate) fn from_parts(opcode: u8, flags: u8, [a, b]: [u64; 2], len: usize) -> Self {
        debug_assert!(opcode <= Self::OPCODE_MASK);
        Self::from_words([u64::from(opcode) | u64::from(flags) << 8 | (len as u64) << 32, a, b])
    }

    #[inline]
    pub(crate) fn from_words([meta, a, b]: [u64; 3]) -> Self {
        Self { meta: meta.into(), args: [a.into(), b.into()] }
    }

    #[inline]
    pub(crate) fn words(&self) -> [u64; 3] {
        [self.meta.get(), self.args[0].get(), self.args[1].get()]
    }

    /// The first byte: the opcode, and the three link flags that a receiver acts on.
    #[inline]
    pub(crate) fn frame_type(&self) -> u8 {
        self.meta.get() as u8
    }

    /// The protocol's flags.
    #[inline]
    pub(crate) fn flags(&self) -> u8 {
        (self.meta.get() >> 8) as u8
    }

    /// Whether any of `flags` is set.
    #[inline]
    pub(crate) fn has(&self, flags: LinkFlags) -> bool {
        self.meta.get() & u64::from(flags.0) != 0
    }

    #[inline]
    pub(crate) fn with(self, flags: LinkFlags) -> Self {
        Self { meta: U64::new(self.meta.get() | u64::from(flags.0)), ..self }
    }

    /// The length of the payload.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        (self.meta.get() >> 32) as usize
    }

    #[inline]
    pub(crate) fn with_len(self, len: usize) -> Self {
        Self { meta: U64::new(self.meta.get() & 0xffff_ffff | (len as u64) << 32), ..self }
    }

    #[inline]
    pub(crate) fn args(&self) -> [u64; 2] {
        [self.args[0].get(), self.args[1].get()]
    }
}
