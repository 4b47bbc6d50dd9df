//! How peers leave the peer list: one by one as their connections end, or all at once at close.

use std::mem;
use std::time::Instant;

use hashbrown::hash_map::Entry;
use tracing::{debug, error, info};

use super::connect::Connector;
use super::connection::{RxState, Unfinished};
use super::deferred::Deferred;
use super::table::Connections;
use crate::link::api::{Channel, End, Link};
use crate::table::Key;
use crate::throttle::Throttle;
use crate::{
    Address, Completions, Config, Disconnect, Envelope, Error, RecvBuffer, SendBuffer, Stats,
};

/// Drops operations without a completion, as their own context's close does.
struct Silent;

impl<S, R> Completions<S, R> for Silent {
    fn sent(&mut self, _: S, _: Result<(), Error>) {}

    fn received(&mut self, _: R, _: Result<&Envelope, Error>) {}
}

pub(crate) struct Closer {
    /// The counters of the connections that have ended.
    pub(crate) stats: Stats,
    violations: Throttle,
    expects_notice: bool,
}

impl Closer {
    pub(crate) fn new(config: &Config) -> Self {
        let (stats, violations) = Default::default();
        Self { stats, violations, expects_notice: config.expects_notice }
    }

    /// Stops intake, leaves the peers as `how` says, and detaches their channels in bulk. The
    /// buffers that it returns must be kept until the link has [drained](Link::drain).
    pub(crate) fn close<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        connector: &mut Connector,
        how: Disconnect,
    ) -> Vec<Unfinished<S, R>> {
        connections.link.stop_listening();
        if how == Disconnect::Notify {
            // Pending connections are peers too, and are owed their disconnect message.
            connector.poll_link(connections);
        }
        for peer in connections.peers.take_all() {
            let primary = peer.connections.first().and_then(|&key| connections.get(key));
            let Some(connection) = primary else { continue };
            connection.io.counters.peers += 1;
            if how == Disconnect::Notify {
                notify(connections, &peer.connections, &mut Silent);
            }
        }
        self.detach_all(connections, how)
    }

    /// Out of line, since connections pass through its frame, and an accept needs the stack.
    #[inline(never)]
    fn detach_all<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        how: Disconnect,
    ) -> Vec<Unfinished<S, R>> {
        connections.active.clear();
        *connections.deferred = Deferred::new();
        connections.rails.close(&mut connections.table);
        let all = connections.table.drain().inspect(|connection| {
            *self.stats.entry(connection.io.channel.kind()).or_default() += connection.io.counters;
        });
        let (channels, unfinished) = all.map(|it| it.finish(&mut Silent)).unzip();
        connections.link.detach_all(channels, how);
        unfinished
    }

    /// Frees the connections that have ended and the peers that have none left, and fails what
    /// waited for them. It works on the whole batch, so that many deaths cost one pass.
    #[cold]
    pub(crate) fn reap<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        connector: &mut Connector,
        rx: &mut RxState<R>,
        now: Instant,
        cq: &mut impl Completions<S, R>,
    ) {
        let (mut departing, mut incarnations) = (Vec::new(), Vec::new());
        for (key, end) in mem::take(&mut rx.ended) {
            let Some(mut connection) = connections.table.remove(key) else { continue };
            connections.rails.leave(&mut connection);
            let (peer, io) = (connection.peer, &connection.io);
            self.log(peer, end, now);
            let error = end.error();
            // A connection that was never accepted shows a restart only if it failed.
            if io.channel.incarnation().is_some() || matches!(end, End::Lost(_) | End::Unreached(_))
            {
                incarnations.push((peer, io.channel.incarnation()));
            }
            *self.stats.entry(io.channel.kind()).or_default() += io.counters;
            match connections.peers.unlink(peer, key, io.channel.incarnation(), end) {
                Some(next) => connections.get(next).into_iter().for_each(|it| it.set_primary(true)),
                None => departing.push((peer, io.sender.address)),
            }
            if let Some(Entry::Occupied(mut users)) =
                connection.alias().map(|it| rx.aliases.entry(it))
            {
                *users.get_mut() -= 1;
                if *users.get() == 0 {
                    users.remove();
                }
            }
            connection.windows().for_each(|region| rx.grantees.remove(region, key));
            rx.matcher.arriving -= connection.long_eager.reserved();
            let (channel, unfinished) = connection.finish(cq);
            connections.link.detach(channel);
            if !unfinished.fail(error, cq) && matches!(end, End::Unreached(_)) {
                connector.unreported.insert(peer, error);
            }
        }
        connections.active.retain(|&key| connections.table.get_mut(key).is_some());
        if !departing.is_empty() {
            // A peer that has a pending connection here has not left.
            connector.poll_link(connections);
        }
        for (peer, source) in departing {
            self.remove_peer(connections, connector, peer, source, rx, cq);
        }
        for (peer, ended) in incarnations {
            let primary = connections.peers.primary(peer).and_then(|key| connections.get(key));
            let present = primary.and_then(|it| it.io.channel.incarnation());
            if present.is_some() && present != ended {
                cq.restarted(peer);
            }
        }
    }

    /// Frees `peer` unless it has connected again. If it was lost or is unreachable for good, fails the receives that are directed
    /// at the `source` of its messages.
    fn remove_peer<L: Link, S: SendBuffer, R: RecvBuffer>(
        &self,
        connections: &mut Connections<L, S, R>,
        connector: &mut Connector,
        peer: Address,
        source: Address,
        rx: &mut RxState<R>,
        cq: &mut impl Completions<S, R>,
    ) {
        let Some(gone) = connections.peers.remove_if_unconnected(peer) else { return };
        cq.departed(peer, gone.loss.or(gone.unreached));
        match gone.loss {
            Some(Error::Reset) if !self.expects_notice => {
                info!("{peer} is gone without a disconnect message")
            }
            // The violation itself was logged.
            Some(Error::Protocol) | None => {}
            Some(error) => {
                error!("{peer} is gone without a disconnect message: {}", error.advice())
            }
        }
        let barred = || connector.unreachable.note(peer, gone.unreached?);
        let Some(error) = gone.loss.or_else(barred) else { return };
        // Several contexts can be one source, and another may still have a message for these receives.
        let direct = connections.peers.connections(source);
        let is_source = |key| connections.get(key).is_some_and(|it| it.io.sender.address == source);
        if rx.aliases.contains_key(&source) || direct.into_iter().any(is_source) {
            return;
        }
        while let Some(buffer) = rx.matcher.remove_directed(source) {
            cq.received(buffer, Err(error));
        }
    }

    /// Logs the end of a connection.
    fn log(&mut self, peer: Address, end: End, now: Instant) {
        match end {
            End::Violation(violation) => {
                if let Some(omitted) = self.violations.admit(now) {
                    error!(
                        "dropping {peer}: {}; check that all hosts have the same weft{omitted}",
                        violation.0
                    );
                }
            }
            End::Unreached(error) => error!("cannot reach {peer}: {}", error.advice()),
            _ => debug!("a connection with {peer} has ended: {end:?}"),
        }
    }
}

/// Runs the disconnects that handlers and other threads have queued. Their connections are left to
/// be [reaped](Closer::reap), so all peers are told before any detach can wait.
pub(crate) fn run_pending_disconnects<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    ended: &mut Vec<(Key, End)>,
    cq: &mut impl Completions<S, R>,
) {
    for keys in connections.peers.take_pending_disconnects() {
        notify(connections, &keys, cq);
        ended.extend(keys.into_iter().map(|key| (key, End::Evicted)));
    }
}

/// Sends a peer its disconnect message. A second channel gets a duplicate: it may end first, or be
/// the only one that has reached the peer, and it has responses of its own to write.
fn notify<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    keys: &[Key],
    cq: &mut impl Completions<S, R>,
) {
    let mut told = false;
    for &key in keys {
        let Some(connection) = connections.get(key) else { continue };
        if connection.disconnect(told, cq).is_ok() && !mem::replace(&mut told, true) {
            connection.io.counters.notices_sent += 1;
        }
    }
}
