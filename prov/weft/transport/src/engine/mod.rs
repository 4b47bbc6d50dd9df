//! The engine: a context without its I/O and its clock. The simulator runs it over links of its own.

#![forbid(unsafe_code)]

mod receive;
mod snapshot;
#[cfg(all(test, not(loom)))]
mod tests;

use std::mem;
use std::time::Instant;

use tracing::info;

use crate::link::api::{Channel, Link};
use crate::peer::close::{self, Closer};
use crate::peer::connect::Connector;
use crate::peer::connection::RxState;
use crate::peer::rails::Rails;
use crate::peer::table::{ConnectionOf, Connections};
use crate::peer::{deferred, probe, rails, unreachable};
use crate::proto::am::Handler;
use crate::proto::backlog::{Backlog, Operation};
use crate::proto::{eager, rma};
use crate::{
    ActiveMessage, Address, Completions, Config, Disconnect, EpAddr, Error, Label, Level,
    MAX_INJECT, MemoryKind, PeerList, RecvBuffer, Registration, Rma, SendBuffer, Stats, Target,
    Wait,
};

/// A shorter message to ourselves takes the same way as any other, since its copies cost less than
/// finding out.
const MIN_DIRECT: usize = 256;

/// The state of one context. Only its owner changes it.
pub(crate) struct Engine<L: Link, S, R> {
    connections: Connections<L, S, R>,
    rx: RxState<R>,
    connector: Box<Connector>,
    closer: Box<Closer>,
}

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    pub(crate) fn new(link: L, config: &Config, now: Instant) -> Self {
        Self {
            connections: Connections::new(link, now),
            rx: RxState::new(config),
            connector: Box::new(Connector::new(config, now)),
            closer: Box::new(Closer::new(config)),
        }
    }

    pub(crate) fn link(&self) -> &L {
        &self.connections.link
    }

    pub(crate) fn link_mut(&mut self) -> &mut L {
        &mut self.connections.link
    }

    pub(crate) fn rails(&mut self) -> &mut Rails<L> {
        &mut self.connections.rails
    }

    #[inline(always)]
    pub(crate) fn has_rails_to_review(&self) -> bool {
        !self.rx.rails_to_review.is_empty()
    }

    /// Its own link, and those of its further rails.
    pub(crate) fn links(&mut self) -> impl Iterator<Item = &mut L> {
        self.connections.links()
    }

    pub(crate) fn peers(&self) -> &PeerList {
        &self.connections.peers
    }

    #[cfg(test)]
    pub(crate) fn has_deferred(&self) -> bool {
        !self.connections.deferred.is_empty()
    }

    pub(crate) fn set_alias(&mut self, alias: Address) {
        self.connector.alias = Some(alias);
    }

    pub(crate) fn register(&mut self, index: u8, handler: Handler) {
        self.rx.handlers.register(index, handler);
    }

    pub(crate) fn resolve(&mut self, to: &mut EpAddr) -> Result<&mut ConnectionOf<L, S, R>, Error> {
        self.connector.resolve(&mut self.connections, to, false)
    }

    /// Makes sure that the next operation for `to` is accepted. The outer error is that of a peer
    /// which cannot be reached.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, to: &mut EpAddr) -> Result<Result<(), Error>, Error> {
        match self.resolve(to) {
            Err(Error::Busy) => {
                Ok(self.connections.deferred.backlog(to.address).and_then(Backlog::reserve))
            }
            connection => Ok(connection?.sends.reserve()),
        }
    }

    /// The fast path of [`inject`](Self::inject), which it may decline.
    #[inline(always)]
    pub(crate) fn try_inject(&mut self, to: &EpAddr, label: Label, payload: &[u8]) -> bool {
        let connection = self.connections.fast_path(to);
        connection.is_some_and(|it| eager::inject_inline(&mut it.io, label, payload))
    }

    #[inline(always)]
    pub(crate) fn inject(
        &mut self,
        to: &mut EpAddr,
        label: Label,
        payload: &[u8],
    ) -> Result<(), Error> {
        if payload.len() > MAX_INJECT {
            return Err(Error::TooLong);
        }
        let connection = match self.connections.fast_path(to) {
            Some(connection) => connection,
            None => self.resolve(to)?,
        };
        connection.sends.inject(&mut connection.io, label, payload)
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        to: &mut EpAddr,
        label: Label,
        mut buffer: S,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Error> {
        let more = buffer.has_more();
        let connection = match self.connections.fast_path(to) {
            Some(connection) => connection,
            None => match self.connector.resolve(&mut self.connections, to, more) {
                Ok(connection) => connection,
                Err(Error::Busy) => {
                    let send = Operation::Send { label, buffer, level };
                    return self.connections.deferred.push(to.address, send);
                }
                Err(error) => {
                    cq.sent(buffer, Err(error));
                    return Ok(());
                }
            },
        };
        let io = &mut connection.io;
        if buffer.size() >= MIN_DIRECT
            && io.channel.is_drained_loopback()
            && buffer.memory() == MemoryKind::Host
            && connection.sends.is_clear()
            && connection.sends.rndv.is_idle()
        {
            let source = self.connector.alias.unwrap_or(io.sender.address);
            match eager::send_to_self(io, (label, source), buffer, &mut self.rx.matcher, cq) {
                Ok(()) => return Ok(()),
                Err(unmatched) => buffer = unmatched,
            }
        }
        let refused = connection.sends.try_send(&mut connection.io, label, buffer, level, cq);
        refused.or_else(|buffer| connection.enqueue(Operation::Send { label, buffer, level }))?;
        if more && connection.io.has_unacked() {
            self.connections.begin_batch();
        }
        Ok(())
    }

    pub(crate) fn request(
        &mut self,
        to: &mut EpAddr,
        message: ActiveMessage<'_>,
    ) -> Result<(), Error> {
        message.check()?;
        let connection = self.resolve(to)?;
        connection.sends.inject_request(&mut connection.io, message)
    }

    pub(crate) fn rma(
        &mut self,
        to: &mut EpAddr,
        target: Target,
        rma: Rma<S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Error> {
        let request = rma::Request::new(target, rma, usize::MAX)?;
        match self.resolve(to) {
            Ok(connection) => {
                let refused = connection.try_rma(request, cq.memory());
                refused.or_else(|request| connection.enqueue(Operation::Rma(request)))
            }
            Err(Error::Busy) => self.connections.deferred.push(to.address, Operation::Rma(request)),
            Err(error) => {
                rma::complete(request.rma, Err(error), cq);
                Ok(())
            }
        }
    }

    pub(crate) fn inject_rma(
        &mut self,
        to: &mut EpAddr,
        target: Target,
        rma: Rma<S, R>,
    ) -> Result<(), Error> {
        let request = rma::Request::new(target, rma, MAX_INJECT)?;
        self.resolve(to)?.try_rma(request, &mut ()).map_err(|_| Error::Busy)
    }

    pub(crate) fn forget_region(&mut self, region: Registration, cq: &mut impl Completions<S, R>) {
        self.connections.forget_region(region, &mut self.rx, cq);
    }

    pub(crate) fn fence(&mut self, to: Address) -> Result<(), Error> {
        if self.connections.deferred.contains(to) {
            return self.connections.deferred.push(to, Operation::Fence);
        }
        let Some(key) = self.peers().primary(to) else { return Ok(()) };
        if !self.connections.get(key).is_some_and(|it| it.sends.needs_fence(&it.io)) {
            return Ok(());
        }
        self.connections.wake(key).map_or(Ok(()), |it| it.enqueue(Operation::Fence))
    }

    pub(crate) fn cancel_send(
        &mut self,
        wanted: impl Fn(&S) -> bool,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let found = self.connections.find(|it| it.sends.cancel(&mut it.io, &wanted, cq));
        found.and_then(|key| self.connections.wake(key)).is_some()
            || self.connections.deferred.cancel(&wanted, cq)
    }

    pub(crate) fn review_exports(&mut self, cq: &mut impl Completions<S, R>) {
        let mut told = Vec::new();
        self.connections.find(|it| {
            told.extend(it.sends.exports.review(&mut it.io, cq).then_some(it.io.key));
            false
        });
        told.into_iter().for_each(|key| _ = self.connections.wake(key));
    }

    /// Polls the active connections. Returns whether anything happened. Few polls need the time.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        now: &impl Fn() -> Instant,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let moved = self.connections.poll(&mut self.rx, cq);
        if !self.rx.ended.is_empty() {
            self.closer.reap(&mut self.connections, &mut self.connector, &mut self.rx, now(), cq);
        }
        moved
    }

    /// The work that takes system calls, and so is not done at every poll: it finds new, parked and
    /// dead peers, for the next [`poll`](Self::poll) to act on. Returns whether it disconnected any.
    pub(crate) fn housekeep(&mut self, now: Instant, cq: &mut impl Completions<S, R>) -> bool {
        close::run_pending_disconnects(&mut self.connections, &mut self.rx.ended, cq);
        let disconnected = !self.rx.ended.is_empty();
        if disconnected {
            self.closer.reap(&mut self.connections, &mut self.connector, &mut self.rx, now, cq);
        }
        self.connector.prober.note_activity(&mut self.connections, now);
        self.unthrottle_after_cancels();
        self.connections.check_alarms(now);
        self.connections.sweep(now);
        self.rx.matcher.trim(now);
        self.connector.prober.run(&mut self.connections, &self.rx.matcher, now);
        self.connector.poll_link(&mut self.connections);
        if self.connector.recycler.run(&mut self.connections, now) {
            deferred::resume(&mut self.connections, &mut self.connector, cq);
        }
        rails::review(&mut self.connections, &mut self.rx.rails_to_review);
        rails::poll_links(&mut self.connections);
        self.rx.merger.run(&mut self.connections, &mut self.connector.guests);
        unreachable::check(
            &mut self.connector,
            &mut self.connections,
            &mut self.rx.matcher,
            now,
            cq,
        );
        disconnected
    }

    pub(crate) fn probe(&mut self, peer: Address) -> bool {
        probe::at_once(&mut self.connections, peer)
    }

    /// Whether the next frame may well be one that only [`housekeep`](Self::housekeep) can find.
    pub(crate) fn needs_link_poll(&mut self) -> bool {
        self.connections.needs_link_poll()
    }

    /// Parks every connection, so that any event makes the link's descriptor readable.
    pub(crate) fn arm(&mut self, now: Instant) -> Wait {
        self.unthrottle_after_cancels();
        rails::review(&mut self.connections, &mut self.rx.rails_to_review);
        self.connector.prober.note_activity(&mut self.connections, now);
        self.connector.prober.note_receives(&mut self.connections, &self.rx.matcher, now);
        let Connector { prober, recycler, unreachable, .. } = &*self.connector;
        let timeouts = [
            prober.timeout(now).filter(|_| !self.connections.are_at_rest()),
            recycler.timeout(&self.connections, now),
            unreachable.timeout(&self.rx.matcher),
            self.rx.matcher.trim_timeout(now),
        ];
        self.connections.park_all(timeouts.into_iter().flatten().min())
    }

    pub(crate) fn close(&mut self, how: Disconnect) -> Stats {
        Self::close_all(&mut [self], how).remove(0)
    }

    /// All leave their peers before any waits for its link, so that their deadlines run together.
    pub(crate) fn close_all(engines: &mut [&mut Self], how: Disconnect) -> Vec<Stats> {
        let mut unfinished = Vec::new();
        for Self { connections, connector, closer, rx } in engines.iter_mut().map(|it| &mut **it) {
            unfinished.push(closer.close(connections, connector, how));
            let unread = rx.matcher.unexpected_count();
            if unread > 0 {
                info!("closing with {unread} messages that no receive took");
            }
        }
        L::drain(&mut Vec::from_iter(engines.iter_mut().flat_map(|it| it.connections.links())));
        drop(unfinished);
        for Self { connections, closer, .. } in engines.iter_mut().map(|it| &mut **it) {
            connections.links().for_each(|link| link.count(&mut closer.stats));
        }
        engines.iter_mut().map(|engine| mem::take(&mut engine.closer.stats)).collect()
    }
}
