//! Wakes a reader that has stopped polling, at no cost while it polls.
//!
//! To park, the reader stores its [`WakeState`], fences, and checks the rings once more. The peer
//! publishes a frame or a cursor, fences, and loads that state. At least one of them sees the
//! other's store, so no wake-up is lost.
//!
//! That fence would stall the sender on every message, so a busy-polling reader waives it. When
//! such a reader parks, it can miss a frame that is still in the peer's store buffer. It therefore
//! checks again after [`GRACE`], and only then counts as parked.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use super::layout::WAKE_STATE;
use super::segment::Ring;
use crate::sync::fence;

/// Far longer than any store stays in a store buffer.
pub(super) const GRACE: Duration = Duration::from_millis(1);

/// Whether the reader of a ring needs the doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WakeState {
    /// It polls, but may park at any moment, so the peer must fence.
    Awake,
    /// It polls, and waives the fence.
    BusyPolling,
    /// It needs the doorbell for a frame.
    Parked,
    /// It needs the doorbell for a frame, and when the peer has read some of its frames.
    ParkedForRoom,
}

/// What a side has just made visible to its peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Published {
    Frame,
    Room,
}

impl WakeState {
    /// Stores this state in the ring that we read. After a parked state, check the rings once more.
    pub(super) fn publish(self, inbound: Ring<'_>) {
        inbound.word(WAKE_STATE).store(self as u64, Relaxed);
        if matches!(self, Self::Parked | Self::ParkedForRoom) {
            fence(SeqCst);
        }
    }

    /// Whether the peer has taken us out of the parked state that we published.
    pub(super) fn was_rung(inbound: Ring<'_>) -> bool {
        inbound.word(WAKE_STATE).load(Relaxed) == Self::Awake as u64
    }
}

/// Whether to ring the doorbell of the reader of `outbound`. That is so at most once each time it
/// parks.
#[inline(always)]
pub(super) fn needs_doorbell(outbound: Ring<'_>, published: Published) -> bool {
    may_be_parked(outbound) && is_parked(outbound, published)
}

/// The quick half of that test.
#[inline(always)]
pub(super) fn may_be_parked(outbound: Ring<'_>) -> bool {
    compiler_fence(SeqCst);
    outbound.word(WAKE_STATE).load(Relaxed) != WakeState::BusyPolling as u64
}

#[inline(never)]
fn is_parked(outbound: Ring<'_>, published: Published) -> bool {
    fence(SeqCst);
    let word = outbound.word(WAKE_STATE);
    let state = word.load(Relaxed);
    let parked = state == WakeState::ParkedForRoom as u64
        || state == WakeState::Parked as u64 && published == Published::Frame;
    // If the exchange fails, the reader has woken since the fence, and will see the store.
    parked && word.compare_exchange(state, WakeState::Awake as u64, Relaxed, Relaxed).is_ok()
}
