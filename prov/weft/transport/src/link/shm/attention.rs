//! How a side that has stopped polling is woken, at no cost to those that poll.
//!
//! Each side publishes its attention. To park, it stores its state, fences, and looks for news. Its
//! peer stores the news, fences, and looks at the state. One of the two sees the other.
//!
//! That fence would stall a sender on every message, so a side that polls hard waives it. If such a
//! side then parks, it can miss news that is still in the peer's store buffer, and so it looks
//! again after [`GRACE`], which is ages for a store. Only then is it parked for certain.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use super::layout::ATTENTION;
use super::segment::Lane;
use crate::sync::fence;

pub(super) const GRACE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attention {
    /// It will look by itself, but may park at any moment.
    Awake,
    /// It will look by itself, and asks for no fence.
    Polling,
    /// It needs the doorbell for a frame.
    Parked,
    /// It needs the doorbell for a frame, and when its own are read.
    Starved,
}

/// What a side has just published.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum News {
    Frame,
    Room,
}

impl Attention {
    /// Publishes this state in the lane that we read. News must be looked for after parking.
    pub(super) fn publish(self, inbound: Lane<'_>) {
        inbound.word(ATTENTION).store(self as u64, Relaxed);
        if matches!(self, Self::Parked | Self::Starved) {
            fence(SeqCst);
        }
    }
}

/// Whether the reader of `outbound` must have the doorbell for `news`. It is so once per parking.
#[inline(always)]
pub(super) fn needs_doorbell(outbound: Lane<'_>, news: News) -> bool {
    compiler_fence(SeqCst);
    outbound.word(ATTENTION).load(Relaxed) != Attention::Polling as u64 && is_parked(outbound, news)
}

#[inline(never)]
fn is_parked(outbound: Lane<'_>, news: News) -> bool {
    fence(SeqCst);
    let word = outbound.word(ATTENTION);
    let state = word.load(Relaxed);
    let parked = state == Attention::Starved as u64
        || state == Attention::Parked as u64 && news == News::Frame;
    // If the exchange fails, the reader has been up since the fence, and has seen the news.
    parked && word.compare_exchange(state, Attention::Awake as u64, Relaxed, Relaxed).is_ok()
}
