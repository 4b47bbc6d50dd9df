//! Where things are in a lane. Words that different sides write are two cache lines apart, since
//! processors fetch lines in pairs.

use super::segment::LANE;
use crate::link::api::Header;

/// The reader's state of attention. It seldom changes.
pub(super) const ATTENTION: usize = 0;

/// The reader's incarnation, or 0 until it has accepted the channel.
pub(super) const INCARNATION: usize = 8;

/// How far the reader has come: slots in the low half, and bytes of the data area in the high.
pub(super) const CURSOR: usize = 128;

/// The frames, a cache line each: a stamp word, a header, and a short payload.
pub(super) const SLOTS: usize = 256;
pub(super) const SLOT: usize = 64;
pub(super) const SLOT_COUNT: u64 = if cfg!(loom) { 2 } else { 256 };
pub(super) const HEADER: usize = 8;
pub(super) const INLINE: usize = HEADER + Header::SIZE;
pub(super) const MAX_INLINE: usize = SLOT - INLINE;

/// The longer payloads. They have an area of their own, so none can ever pass for a stamp.
pub(super) const DATA: usize = LANE - DATA_SIZE;
pub(super) const DATA_SIZE: usize = if cfg!(loom) { 256 } else { 512 << 10 };
pub(super) const MAX_PAYLOAD: usize = if cfg!(loom) { 128 } else { 64 << 10 };

const _: () = assert!(SLOTS + SLOT * SLOT_COUNT as usize <= DATA && 2 * MAX_PAYLOAD <= DATA_SIZE);
