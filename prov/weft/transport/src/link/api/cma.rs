//! The terms of cross-memory attach (CMA), by which the kernel copies between two local processes.
//!
//! One side *exposes* a buffer, and tells its peer the address. The peer *leads* the copy, in one
//! call. If the side that exposed the buffer is polling meanwhile, it *helps*: it copies pieces from
//! the far end, so that both cores work and each byte is copied once.

use std::ops::Range;
use std::sync::atomic::AtomicU8;

use super::Header;
use crate::Room;

/// This process's end of a copy.
pub(crate) enum Local<'a> {
    Into(&'a mut [u8]),
    /// Into memory that the program may be polling.
    IntoShared(&'a [AtomicU8]),
    From(&'a [u8]),
}

impl<'a> From<Room<'a>> for Local<'a> {
    fn from(room: Room<'a>) -> Self {
        match room {
            Room::Exclusive(room) => Self::Into(room),
            Room::Shared(cells) => Self::IntoShared(cells),
        }
    }
}

impl Local<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Into(room) => room.len(),
            Self::IntoShared(cells) => cells.len(),
            Self::From(bytes) => bytes.len(),
        }
    }

    pub(crate) fn address(&mut self) -> u64 {
        match self {
            Self::Into(room) => room.as_mut_ptr() as u64,
            Self::IntoShared(cells) => cells.as_ptr() as u64,
            Self::From(bytes) => bytes.as_ptr() as u64,
        }
    }

    pub(crate) fn part(&mut self, range: Range<usize>) -> Local<'_> {
        match self {
            Self::Into(room) => Local::Into(&mut room[range]),
            Self::IntoShared(cells) => Local::IntoShared(&cells[range]),
            Self::From(bytes) => Local::From(&bytes[range]),
        }
    }
}

/// Bytes of an exposed buffer, named so that its owner need not trust an address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    /// The owner's name for the buffer. It is opaque to links.
    pub(crate) buffer: [u64; 2],
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// A leader's request for help.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    /// The frame that has the peer [claim](super::Channel::cma_claim) pieces.
    pub(crate) request: Header,
    /// All that is being copied.
    pub(crate) whole: Piece,
}

impl Split {
    /// The longest copy that can be split.
    pub(crate) const MAX: usize = 1 << 30;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CmaError {
    /// The system does not let this process reach the peer's memory.
    Forbidden,
    /// This copy failed: a buffer is not mapped or cannot be pinned, or the peer has left.
    Fault,
}
