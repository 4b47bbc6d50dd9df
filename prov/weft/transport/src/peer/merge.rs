//! Two connections with one peer become one.
//!
//! If both sides connect at once, each sends on its own connection. Over TCP no ACK can then ride on
//! an answer, and an exchange takes half as long again. So one side, the host, invites the other's
//! messages onto its own connection, and neither waits for the other's program:
//!
//! ```text
//!            the guest's connection                  the host's
//! host    -- Leave -->                               -- Join -->
//! guest   <-- Left --, once nothing is in flight     <-- Joined --, and its messages from now on
//! ```
//!
//! The host reads nothing behind `Joined` until it has read `Left`, which keeps the order. All four
//! frames carry one secret, so that only the owner of a peer's address can invite its messages.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::mem;

use super::table::{ConnectionOf, Connections};
use crate::link::api::{Channel, Link, Violation};
use crate::proto::io::Next;
use crate::table::Key;
use crate::wire::{Header, MergeStep};
use crate::{Level, RecvBuffer, SendBuffer};

/// The most merges that one call of [`Merger::run`] tries to advance.
const BATCH: usize = 8;

/// A connection's part in a merge: the latest step on it, and the secret.
pub(super) type Merge = Option<(MergeStep, u64)>;

#[derive(Default)]
pub(crate) struct Merger {
    /// The guests' connections, until we have invited their messages, or as the guest have left.
    pending: VecDeque<Key>,
    /// The connections that are stalled at `Joined`.
    stalled: Vec<Key>,
}

impl Merger {
    /// Handles a `Merge` frame on the connection `key`.
    pub(super) fn on_frame(
        &mut self,
        header: &Header,
        key: Key,
        merge: &mut Merge,
    ) -> Result<Next, Violation> {
        use MergeStep::{Join, Joined, Leave, Left};
        let (step, secret) = (header.merge_step(), header.args()[0]);
        let latest = merge.filter(|&(_, own)| own == secret).map(|(step, _)| step);
        match (step, latest) {
            (Some(Leave), _) => {
                if merge.replace((Leave, secret)).is_none_or(|(step, _)| step != Leave) {
                    self.pending.push_back(key);
                }
            }
            (Some(Join), _) => *merge = Some((Join, secret)),
            (Some(Left), Some(Leave)) | (Some(Joined), Some(Joined)) => *merge = None,
            (Some(Joined), Some(Join)) => {
                if !self.stalled.contains(&key) {
                    self.stalled.push(key);
                }
                return Ok(Next::Stall);
            }
            _ => return Err(Violation("it merged connections out of turn")),
        }
        Ok(Next::Continue)
    }

    /// Takes the steps that involve two connections. `guests` are those that we have accepted since.
    pub(crate) fn run<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        guests: &mut Vec<Key>,
    ) {
        self.pending.extend(guests.drain(..));
        for key in mem::take(&mut self.stalled) {
            resume(connections, key);
        }
        for _ in 0..self.pending.len().min(BATCH) {
            let guest = self.pending.pop_front();
            self.pending.extend(guest.filter(|&key| advance(connections, key) == Some(false)));
        }
    }
}

/// Lets a connection go on behind `Joined`, unless the guest's still has frames ahead of that.
fn resume<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    key: Key,
) -> Option<()> {
    let (_, secret) = connections.get(key)?.merge?;
    if sibling(connections, key, (MergeStep::Leave, secret)).is_none() {
        connections.get(key)?.merge = Some((MergeStep::Joined, secret));
    }
    Some(())
}

/// The peer's other connection that is at `step`.
fn sibling<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    key: Key,
    step: (MergeStep, u64),
) -> Option<Key> {
    let peer = connections.get(key)?.peer;
    let mut all = connections.peers.connections(peer).into_iter();
    all.find(|&other| {
        other != key && connections.get(other).is_some_and(|it| it.merge == Some(step))
    })
}

/// Takes our next step with a guest's connection. Returns whether it did, or `None` if it never can.
fn advance<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    guest: Key,
) -> Option<bool> {
    let connection = connections.get(guest)?;
    let (peer, incarnation) = (connection.peer, connection.io.channel.incarnation());
    match (connection.merge, connection.is_primary()) {
        (None, false) if !connection.is_leaving() => {
            let own = connections.peers.primary(peer)?;
            let host = connections.get(own).filter(|it| it.merge.is_none() && !it.is_leaving())?;
            let Some(known) = host.io.channel.incarnation() else { return Some(false) };
            (Some(known) == incarnation).then_some(())?;
            let secret = RandomState::new().hash_one(guest.to_bits());
            for (key, step) in [(own, MergeStep::Join), (guest, MergeStep::Leave)] {
                let connection = connections.wake(key)?;
                write::<L, S, R>(connection, step, secret)?;
                connection.merge = Some((step, secret));
            }
        }
        (Some((MergeStep::Leave, secret)), true) => {
            let is_idle = |it: &ConnectionOf<L, S, R>| {
                it.sends.backlog().is_empty() && !it.sends.has_in_flight(&it.io)
            };
            let is_idle = is_idle(connection);
            let host = sibling(connections, guest, (MergeStep::Join, secret));
            let Some(host) = host.filter(|_| is_idle) else { return Some(false) };
            if write::<L, S, R>(connections.wake(guest)?, MergeStep::Left, secret).is_none() {
                return Some(false);
            }
            write::<L, S, R>(connections.wake(host)?, MergeStep::Joined, secret)?;
            for key in [guest, host] {
                let connection = connections.get(key)?;
                connection.set_primary(key == host);
                connection.merge = None;
            }
            connections.peers.promote(peer, host);
        }
        _ => return None,
    }
    Some(true)
}

fn write<L: Link, S, R>(
    connection: &mut ConnectionOf<L, S, R>,
    step: MergeStep,
    secret: u64,
) -> Option<()> {
    connection
        .io
        .channel
        .write(Header::merge(step, secret), &[0; 0][..], Level::Inject)
        .ok()
        .map(drop)
}
