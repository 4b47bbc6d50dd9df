//! The offsets within a ring. Processors prefetch cache lines in pairs, so words that different
//! sides write are two lines apart.

use super::segment::RING_SIZE;
use crate::link::api::Header;
pub(super) use crate::link::api::MAX_INLINE;

/// The reader's [`WakeState`](super::wakeup::WakeState). It seldom changes.
pub(super) const WAKE_STATE: usize = 0;

/// The reader's incarnation, or 0 until it has accepted the channel.
pub(super) const INCARNATION: usize = 8;

/// What the reader's doorbell knows the channel by.
pub(super) const DOORBELL_KEY: usize = 16;

/// Why the reader has left, or 0. See [`presence`](super::presence).
pub(super) const CLOSED: usize = 24;

/// Not 0 if the reader wants the socket of the handshake closed.
pub(super) const NO_LIFELINE: usize = 32;

/// The reader's cursor: slots consumed in the low half, and bytes of the data area in the high
/// half.
pub(super) const CURSOR: usize = 128;

/// The slots, one cache line for each frame: a stamp word, the header, and a short payload.
pub(super) const SLOTS: usize = 256;
pub(super) const SLOT: usize = 64;
pub(super) const SLOT_COUNT: u64 = if cfg!(loom) { 2 } else { 256 };
pub(super) const SLOT_HEADER: usize = 8;
pub(super) const SLOT_PAYLOAD: usize = SLOT_HEADER + Header::SIZE;

const _: () = assert!(SLOT_PAYLOAD + MAX_INLINE == SLOT);

/// The words of cross-memory copies, which lie behind the slots. The ring's writer is the owner of
/// the memory behind both gates, and the leader of the copy that [`CLAIMS`] shares out.
pub(super) const CLAIMS: usize = SLOTS + SLOT * SLOT_COUNT as usize;
/// Five words that describe that copy: the helper's name for its buffer (two), the offset there, the
/// length, and the leader's address.
pub(super) const SPLIT: usize = CLAIMS + 8;
pub(super) const HELPER_GATE: usize = CLAIMS + 128;
pub(super) const EXPOSED_GATE: usize = CLAIMS + 256;
/// The thread that is writing through [`EXPOSED_GATE`], or 0.
pub(super) const EXPOSED_WRITER: usize = EXPOSED_GATE + 32;

/// The data area, for longer payloads. It is apart from the slots, so that stale payload can never
/// be taken for a stamp, and nothing has to be zeroed.
pub(super) const DATA: usize = RING_SIZE - DATA_SIZE;
pub(super) const DATA_SIZE: usize = if cfg!(loom) { 256 } else { 512 << 10 };
pub(super) const MAX_PAYLOAD: usize = if cfg!(loom) { 128 } else { 64 << 10 };

const _: () = assert!(EXPOSED_WRITER + 8 <= DATA && 2 * MAX_PAYLOAD <= DATA_SIZE);
