//! How peers leave the peer list: one by one as their connections end, or all at once at close.

use std::mem;

use tracing::{debug, info, warn};

use super::Engine;
use super::answer::Answer;
use super::connection::{Connection, Unfinished};
use super::wire::{Header, Opcode};
use crate::link::api::{Channel, End, Full, Link};
use crate::table::Key;
use crate::{Completions, Disconnect, Envelope, Error, RecvBuffer, SendBuffer, Stats};

/// Ends operations without a word, as their own context's close does.
struct Silence;

impl<S, R> Completions<S, R> for Silence {
    fn sent(&mut self, _: S, _: Result<(), Error>) {}

    fn received(&mut self, _: R, _: Result<&Envelope, Error>) {}
}

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    pub(crate) fn close(&mut self, how: Disconnect) -> Stats {
        Self::close_all(&mut [self], how).remove(0)
    }

    /// All take their leave before any waits, so that their deadlines run together.
    pub(crate) fn close_all(engines: &mut [&mut Self], how: Disconnect) -> Vec<Stats> {
        let unfinished: Vec<_> = engines.iter_mut().map(|engine| engine.leave(how)).collect();
        L::drain(&mut engines.iter_mut().map(|engine| &mut engine.link).collect::<Vec<_>>());
        drop(unfinished);
        engines.iter_mut().map(|engine| mem::take(&mut engine.stats)).collect()
    }

    /// Stops intake, takes leave of the peers as `how` says, and detaches their channels in bulk.
    fn leave(&mut self, how: Disconnect) -> Vec<Unfinished<S, R>> {
        self.link.stop_listening();
        if how == Disconnect::Notify {
            // Those still in the accept queue are peers too, and are owed their notice.
            self.listen();
        }
        for peer in self.peers.take_all() {
            let primary = peer.connections.first().and_then(|&key| self.connections.get_mut(key));
            let Some(connection) = primary else { continue };
            connection.counters.peers += 1;
            if how == Disconnect::Notify {
                self.notify(&peer.connections, &mut Silence);
            }
        }
        self.polled.clear();
        let connections = self.connections.drain().inspect(|connection| {
            *self.stats.entry(connection.channel.kind()).or_default() += connection.counters;
        });
        let (channels, unfinished): (_, Vec<_>) =
            connections.map(|c| c.dismantle(&mut Silence)).unzip();
        self.link.detach_all(channels, how);
        let unread: usize = self.mailbox.queues.iter().map(|queue| queue.unexpected.len()).sum();
        if unread > 0 {
            info!("closing with {unread} messages that no receive took");
        }
        unfinished
    }

    /// Runs the disconnects that handlers and other threads have queued.
    pub(super) fn evict_doomed(&mut self, cq: &mut impl Completions<S, R>) {
        let doomed = self.peers.take_doomed();
        // All are told first, so that their deadlines run together.
        doomed.iter().for_each(|connections| self.notify(connections, cq));
        doomed.into_iter().flatten().for_each(|key| self.retire(key, End::Evicted, cq));
    }

    /// Sends a peer its disconnect message. A second channel gets a copy: it may end first, or be
    /// the only one that has reached the peer, and it has answers of its own to write.
    fn notify(&mut self, connections: &[Key], cq: &mut impl Completions<S, R>) {
        let mut told = false;
        for &key in connections {
            let Some(connection) = self.connections.get_mut(key) else { continue };
            if connection.notify(told, cq).is_ok() && !mem::replace(&mut told, true) {
                connection.counters.notices_sent += 1;
            }
        }
    }

    /// Frees a connection that has ended, and ends its operations.
    #[cold]
    pub(super) fn retire(&mut self, key: Key, end: End, cq: &mut impl Completions<S, R>) {
        self.polled.retain(|&other| other != key);
        let Some(connection) = self.connections.remove(key) else { return };
        let peer = connection.peer;
        let error = match end {
            End::Disconnected | End::Evicted => Error::Reset,
            End::Lost(error) | End::Unreached(error) => error,
            End::Violation(_) => Error::Protocol,
        };
        match end {
            End::Violation(violation) => {
                if let Some(omitted) = self.chores.admit_complaint() {
                    warn!("dropping {peer}: {}{omitted}", violation.0);
                }
            }
            End::Unreached(_) => warn!("cannot reach {peer}: {error}"),
            _ => debug!("a connection with {peer} has ended: {end:?}"),
        }
        *self.stats.entry(connection.channel.kind()).or_default() += connection.counters;

        match self.peers.unlink(peer, key, connection.channel.incarnation(), end) {
            Some(next) => {
                self.connections.get_mut(next).into_iter().for_each(|next| next.primary = true)
            }
            None => self.departing.push((peer, connection.source)),
        }
        let (channel, unfinished) = connection.dismantle(cq);
        self.link.detach(channel);
        if !unfinished.fail(error, cq) && matches!(end, End::Unreached(_)) {
            self.unreported.insert(peer, error);
        }
    }

    /// Frees the peers that have no channel left, not even in the accept queue.
    #[cold]
    pub(super) fn see_off(&mut self, cq: &mut impl Completions<S, R>) {
        self.listen();
        for (peer, source) in self.departing.drain(..) {
            let Some(gone) = self.peers.remove_if_unconnected(peer) else { continue };
            cq.departed(peer, gone.loss.or(gone.unreached));
            let Some(error) = gone.loss else { continue };
            info!("{peer} is gone without a disconnect message: {error}");
            // Another context under the same alias may still have a message for these receives.
            if self.connections.values_mut().any(|other| other.source == source) {
                continue;
            }
            for queue in &mut self.mailbox.queues {
                for buffer in queue.posted.remove_all(|selector| selector.source == Some(source)) {
                    cq.received(buffer, Err(error));
                }
            }
        }
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Writes the disconnect message, behind whatever can still go without waiting.
    fn notify(&mut self, copy: bool, cq: &mut impl Completions<S, R>) -> Result<(), Full> {
        let reading = self.answers.iter().any(|answer| matches!(answer, Answer::Read(_)));
        if !reading && self.write_answers(cq).is_ok() {
            self.write_backlog(cq);
        }
        // Our program may have seen these writes, so their initiator must not think them lost.
        let acknowledged = match self.answers.front() {
            Some(&Answer::Ack { count, denied: false }) => count,
            _ => 0,
        };
        self.channel.write_last(Header::new(Opcode::Disconnect, 0, [acknowledged, copy.into()], 0))
    }
}
