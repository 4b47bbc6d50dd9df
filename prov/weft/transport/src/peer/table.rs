//! A context's connections. Those in use are polled, and the quiet ones are parked, so that a poll
//! costs by the active peers alone.

use std::mem;
use std::time::{Duration, Instant};

use super::connection::{Connection, RxState};
use super::deferred::Deferred;
use super::list::PeerList;
use super::rails::Rails;
use crate::link::api::{Channel, Link, Parked};
use crate::table::{Key, Table};
use crate::{Address, Completions, EpAddr, RecvBuffer, Registration, SendBuffer, Wait};

/// How often a sweep looks for quiet connections.
const SWEEP: Duration = Duration::from_millis(1);

/// The sweeps without a frame after which a connection is parked.
const QUIET: u8 = 3;

/// Up to this many connections that are cheap to poll are parked only for sleep.
const FEW: usize = 16;

pub(crate) type ConnectionOf<L, S, R> = Connection<<L as Link>::Channel, S, R>;

pub(crate) struct Connections<L: Link, S, R> {
    /// A context is moved by value on what may be a stack of 16 KiB, so its cold parts are boxed.
    pub(crate) link: Box<L>,
    pub(crate) rails: Box<Rails<L>>,
    pub(crate) peers: PeerList,
    pub(crate) deferred: Box<Deferred<S, R>>,
    pub(super) table: Table<ConnectionOf<L, S, R>>,
    /// The connections that are polled, in the order in which they woke.
    pub(super) active: Vec<Key>,
    next_sweep: Instant,
    /// Whether a channel may have kept frames back for more. All fast paths are then closed, so
    /// that the next operation comes to [`end_batch`](Self::end_batch), whoever it is for.
    pub(super) in_batch: bool,
}

impl<L: Link, S: SendBuffer, R: RecvBuffer> Connections<L, S, R> {
    pub(crate) fn new(link: L, now: Instant) -> Self {
        let (peers, table, active) = Default::default();
        let (link, rails) = (Box::new(link), Box::new(Rails::new()));
        let deferred = Box::new(Deferred::new());
        Self { link, rails, peers, deferred, table, active, next_sweep: now, in_batch: false }
    }

    /// The link of each rail.
    pub(crate) fn links(&mut self) -> impl Iterator<Item = &mut L> {
        [&mut *self.link].into_iter().chain(self.rails.links())
    }

    /// The connection that `to` has cached, if a send may go straight to its channel.
    #[inline(always)]
    pub(crate) fn fast_path(&mut self, to: &EpAddr) -> Option<&mut ConnectionOf<L, S, R>> {
        let connection = self.table.at(to.index).filter(|it| it.is_fast(to.connection))?;
        connection.quiet = 0;
        Some(connection)
    }

    pub(crate) fn get(&mut self, key: Key) -> Option<&mut ConnectionOf<L, S, R>> {
        self.table.get_mut(key)
    }

    /// The first connection for which `found` is true.
    pub(crate) fn find(
        &mut self,
        mut found: impl FnMut(&mut ConnectionOf<L, S, R>) -> bool,
    ) -> Option<Key> {
        self.table.iter_mut().find_map(|(key, connection)| found(connection).then_some(key))
    }

    /// Keeps peers' devices from a region, and tells those that had a window of it.
    pub(crate) fn forget_region(
        &mut self,
        region: Registration,
        rx: &mut RxState<R>,
        cq: &mut impl Completions<S, R>,
    ) {
        self.links().for_each(|link| link.forget_region(region));
        for key in rx.grantees.take(region) {
            self.wake(key).into_iter().for_each(|connection| connection.revoke(region, cq));
        }
    }

    /// The connections with their peers, oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Address, &ConnectionOf<L, S, R>)> {
        self.table.by_age().map(|connection| (connection.peer, connection))
    }

    /// Finds a connection, and has it polled from now on.
    #[inline]
    pub(crate) fn wake(&mut self, key: Key) -> Option<&mut ConnectionOf<L, S, R>> {
        let connection = self.table.get_mut(key)?;
        if connection.wake() {
            self.active.push(key);
        }
        Some(connection)
    }

    #[cold]
    pub(crate) fn begin_batch(&mut self) {
        if !mem::replace(&mut self.in_batch, true) {
            for &key in &self.active {
                self.table.get_mut(key).into_iter().for_each(Connection::close_fast_path);
            }
        }
    }

    /// Sends what was kept back, but for the connection that the batch's last operation is for.
    #[cold]
    pub(super) fn end_batch(&mut self, last: Option<Key>) {
        self.in_batch = false;
        for &key in self.active.iter().filter(|&&key| Some(key) != last) {
            self.table.get_mut(key).into_iter().for_each(|it| it.io.channel.release());
        }
    }

    /// Has the link handle a connection's events, and wakes it.
    pub(super) fn service(&mut self, key: Key) {
        if let Some(connection) = self.table.get_mut(key) {
            self.link.service(&mut connection.io.channel, key);
            self.wake(key);
        }
    }

    /// Polls the active connections. Returns whether anything happened.
    #[inline(always)]
    pub(crate) fn poll(&mut self, rx: &mut RxState<R>, cq: &mut impl Completions<S, R>) -> bool {
        if let [only] = self.active[..] {
            return self.poll_one(only, rx, cq);
        }
        self.poll_many(rx, cq)
    }

    /// Out of line, or its loop would take the registers of a context with one busy peer.
    #[inline(never)]
    fn poll_many(&mut self, rx: &mut RxState<R>, cq: &mut impl Completions<S, R>) -> bool {
        let (mut moved, mut next) = (false, 0);
        while let Some(&key) = self.active.get(next) {
            moved |= self.poll_one(key, rx, cq);
            next += 1;
        }
        moved
    }

    #[inline(always)]
    fn poll_one(&mut self, key: Key, rx: &mut RxState<R>, cq: &mut impl Completions<S, R>) -> bool {
        let Some(connection) = self.table.at(key.index) else { return false };
        !connection.is_idle() && connection.poll(rx, cq)
    }

    /// Whether no connection needs a probe, so that a sleep needs no timer for one.
    pub(crate) fn are_at_rest(&self) -> bool {
        self.table.values().all(|it| !it.awaits_peer() && self.link.is_at_rest(&it.io.channel))
    }

    pub(crate) fn check_alarms(&mut self, now: Instant) {
        for &key in &self.active {
            self.table.get_mut(key).into_iter().for_each(|it| it.check_alarm(now));
        }
    }

    /// Whether the next frame may well be one that only a system call can find, or bring about.
    pub(crate) fn needs_link_poll(&mut self) -> bool {
        let mut is_cheap = |key| {
            let connection = self.table.get_mut(key).filter(|it| it.alarm_timeout().is_none());
            connection.is_some_and(|it| it.io.channel.capabilities().cheap_poll)
        };
        let all_cheap = self.active.iter().all(|&key| is_cheap(key));
        !all_cheap
            || !self.rails.is_empty()
            || self.active.is_empty()
            || self.active.len() < self.table.len()
    }

    /// Parks the connections that have been quiet, if it is time to look for them.
    pub(crate) fn sweep(&mut self, now: Instant) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP;
        let few = self.table.len() <= FEW;
        self.active.retain(|&key| {
            let Some(connection) = self.table.get_mut(key) else { return false };
            connection.quiet = connection.quiet.saturating_add(1);
            let stays = few && connection.io.channel.capabilities().cheap_poll;
            stays || connection.quiet < QUIET || connection.park() != Parked::Yes
        });
    }

    /// Parks every connection, so that any event makes the link's descriptor readable. The sleep
    /// that this allows is no longer than `timeout`.
    pub(crate) fn park_all(&mut self, timeout: Option<Duration>) -> Wait {
        let mut all = self.rails.park().within(self.link.timeout()).within(timeout);
        if self.peers.any_disconnect_pending() {
            all = Parked::No;
        }
        self.active.retain(|&key| {
            let Some(connection) = self.table.get_mut(key) else { return false };
            let parked = if all == Parked::No { Parked::No } else { connection.park() };
            all = all.and(parked);
            parked != Parked::Yes
        });
        match all {
            Parked::No => Wait::Busy,
            Parked::For(timeout) => Wait::Sleep(Some(timeout)),
            Parked::Yes => Wait::Sleep(None),
        }
    }
}
