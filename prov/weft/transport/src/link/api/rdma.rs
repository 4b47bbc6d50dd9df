//! The terms of one-sided RDMA, by which the initiator's device reads and writes the target's memory.
//!
//! A device answers a bad key by failing the whole queue, at both ends. So each direction of a
//! channel has a *queue* of its own for these accesses, and its failure costs no frame.

use super::{BufferAttr, Local, RemoteBuffer};
use crate::{Lease, Window};

/// One end of a queue. Only links know what the number means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueId(pub(crate) u64);

/// Why an access cannot go by RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unavailable {
    /// A frame or an event will follow, such as when the channel is still connecting.
    ForNow,
    ForGood,
}

/// How an access has ended. After any but `Done` the queue is gone, with all accesses behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "only the verbs link has a device")]
pub(crate) enum Outcome {
    Done,
    /// The window was revoked when a part of the access was complete.
    CutShort,
    /// The window had been revoked, or the queue failed. The access is to be made in another way.
    Failed,
}

/// What a channel can do if it has a device.
pub(crate) trait Rdma {
    /// Lets the link keep a region of the program's registered, for the buffers that name it, until
    /// it is told to [forget](super::Link::forget_region) that region.
    fn adopt(&mut self, region: Lease);

    /// Whether `local` is registered already, or is long enough for that to pay.
    fn suits(&mut self, local: Local<'_>, attr: BufferAttr) -> bool;

    /// Our end of the queue for our accesses. It is made if there is none.
    fn open(&mut self) -> Result<QueueId, Unavailable>;

    /// Our end of the queue for the peer's accesses. It replaces one that leads to another `peer`.
    fn accept(&mut self, peer: QueueId) -> Option<QueueId>;

    /// Joins the end that we opened to the one that the peer accepted, unless that is done already.
    /// Returns whether the queue stands.
    fn connect(&mut self, peer: QueueId) -> bool;

    /// Lets peers reach a region until the link is told to forget it. What this returns will then
    /// never name any memory again.
    fn expose(&mut self, window: &Window) -> Option<RemoteBuffer>;

    /// Starts an access on a queue that stands, unless `local` cannot be registered. The device may
    /// reach `local` until the access has [ended](Self::poll), or the queues are [closed](Self::close).
    fn start(&mut self, local: Local<'_>, attr: BufferAttr, remote: RemoteBuffer) -> bool;

    /// Ends the oldest access, if it is over. That wakes a parked channel.
    fn poll(&mut self) -> Option<Outcome>;

    /// Destroys both queues. It needs nothing of the peer.
    fn close(&mut self);
}
