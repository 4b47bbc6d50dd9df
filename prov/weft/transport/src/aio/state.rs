//! All that an endpoint's handles and its driver share, under one lock.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::buffer::{Buffer, Incoming, Outgoing};
use super::departure::{Departure, Watchers};
use super::error::Error;
use super::inbox::{Arrival, Body, Inbox};
use super::slots::Key;
use super::transfers::{Deferred, Transfers};
use crate::{
    Address, Claim, Completions, Config, Disconnect, EpAddr, Label, Level, MAX_INJECT, PeerList,
    Queue, Rejected, Rma, Selector, Stats, Target, Wait,
};

pub(super) type Context = crate::Context<Outgoing, Incoming>;

pub(super) struct Shared {
    pub(super) address: Address,
    pub(super) peers: PeerList,
    pub(super) max_message: usize,
    state: Mutex<State>,
    /// Held while the context closes, so that a second close returns no sooner than the first.
    closing: Mutex<()>,
}

/// The handles' joint hold on the endpoint. The driver has its own during a turn, and the last
/// handle must not leave the close to that: the program may exit next.
pub(super) struct Owner(pub(super) Arc<Shared>);

pub(super) struct State {
    /// `None` once it has closed.
    context: Option<Context>,
    /// The peers that have been sent to, and have not left.
    routes: HashMap<Address, EpAddr>,
    /// The one that served last, which spares a run of messages the lookup.
    latest: Option<EpAddr>,
    pub(super) transfers: Transfers,
    pub(super) inbox: Inbox,
    pub(super) watchers: Watchers,
    /// The driver's waker, while it sleeps.
    sleeper: Option<Waker>,
    /// Whether a handle has used the context since the driver last looked.
    pub(super) used: bool,
}

/// The lock. Once it is released, what was [`Deferred`] is done.
pub(super) struct Locked<'a>(Option<MutexGuard<'a, State>>);

impl Shared {
    pub(super) fn new(context: Context, config: &Config) -> Self {
        let (address, peers) = (context.address(), context.peers().clone());
        let state = State {
            context: Some(context),
            routes: HashMap::new(),
            latest: None,
            transfers: Transfers::new(),
            inbox: Inbox::new(),
            watchers: Watchers::default(),
            sleeper: None,
            used: false,
        };
        let (state, closing) = (state.into(), Mutex::default());
        Self { address, peers, max_message: config.max_message, state, closing }
    }

    #[inline]
    pub(super) fn lock(&self) -> Locked<'_> {
        // Futures take the lock as they are dropped, which may be in the panic that poisoned it.
        Locked(Some(self.state.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// The context may wait for the network, so it closes outside the lock.
    pub(super) fn close(&self, how: Disconnect) -> Stats {
        let closing = self.closing.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(context) = self.lock().context.take() else { return Stats::new() };
        let stats = context.close(how);
        drop(closing);
        self.lock().closed();
        stats
    }
}

impl Deref for Owner {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.close(Disconnect::Notify);
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.0.as_ref().expect("it is held until the drop")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("it is held until the drop")
    }
}

impl Locked<'_> {
    #[inline(never)]
    fn unlock_and_wake(&mut self) {
        let deferred = mem::take(&mut self.transfers.deferred);
        self.0 = None;
        deferred.wakers.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let deferred = &self.transfers.deferred;
        if !deferred.wakers.is_empty() || !deferred.buffers.is_empty() {
            self.unlock_and_wake();
        }
    }
}

impl State {
    pub(super) fn is_open(&self) -> bool {
        self.context.is_some()
    }

    /// Any call on the context undoes its arming, so the driver has to wake.
    #[inline]
    pub(super) fn wake_driver(&mut self) {
        self.used = true;
        if let Some(sleeper) = self.sleeper.take() {
            self.transfers.deferred.wakers.push(sleeper);
        }
    }

    fn context(&mut self) -> Result<(&mut Context, &mut Transfers), Error> {
        self.wake_driver();
        Ok((self.context.as_mut().ok_or(Error::Closed)?, &mut self.transfers))
    }

    /// The same, with the route to a peer that is in the peer list from now on.
    fn route(
        &mut self,
        peer: Address,
    ) -> Result<(&mut Context, &mut EpAddr, &mut Transfers), Error> {
        self.wake_driver();
        let context = self.context.as_mut().ok_or(Error::Closed)?;
        let route = match self.routes.entry(peer) {
            Entry::Occupied(route) => route.into_mut(),
            Entry::Vacant(entry) => {
                let mut route = EpAddr::new(peer);
                context.connect(&mut route).map_err(|cause| Error::at(peer, cause))?;
                entry.insert(route)
            }
        };
        Ok((context, route, &mut self.transfers))
    }

    /// Connects if need be, so that the peer's end will be noticed.
    pub(super) fn connect(&mut self, peer: Address) -> Result<(), Error> {
        self.route(peer).map(drop)
    }

    /// Fails if the peer has left, where a send would connect anew.
    pub(super) fn ensure_connected(&self, peer: Address) -> Result<(), Error> {
        let context = self.context.as_ref().ok_or(Error::Closed)?;
        let is_latest = self.latest.is_some_and(|it| it.address() == peer);
        let connected =
            is_latest || self.routes.contains_key(&peer) || context.peers().contains(peer);
        if connected { Ok(()) } else { Err(Error::at(peer, crate::Error::Reset)) }
    }

    /// Sends a message at once, if it is short and the link has room. Returns whether it did.
    pub(super) fn inject(
        &mut self,
        to: Address,
        label: Label,
        bytes: &[u8],
    ) -> Result<bool, Error> {
        if bytes.len() > MAX_INJECT {
            return Ok(false);
        }
        self.wake_driver();
        if let (Some(context), Some(latest)) = (&mut self.context, &self.latest)
            && latest.address() == to
            && context.try_inject(latest, label, bytes)
        {
            return Ok(true);
        }
        let (context, route, _) = self.route(to)?;
        let injected = context.inject(route, label, bytes);
        self.latest = Some(*route);
        match injected {
            Ok(()) => Ok(true),
            Err(crate::Error::Busy) => Ok(false),
            Err(cause) => Err(Error::at(to, cause)),
        }
    }

    /// Starts a send. Here and below, the result is the key of the transfer.
    pub(super) fn send(
        &mut self,
        to: Address,
        label: Label,
        bytes: Arc<dyn Buffer>,
    ) -> Result<Key, Error> {
        let (context, route, transfers) = self.route(to)?;
        let buffer = transfers.outgoing(to, bytes);
        let key = buffer.key;
        if let Err(Rejected { error, buffer }) =
            context.post_send(route, label, buffer, Level::Inject, transfers)
        {
            transfers.sent(buffer, Err(error));
        }
        Ok(key)
    }

    pub(super) fn write(
        &mut self,
        to: Address,
        target: Target,
        bytes: Arc<dyn Buffer>,
    ) -> Result<Key, Error> {
        let (context, route, transfers) = self.route(to)?;
        let buffer = transfers.outgoing(to, bytes);
        let key = buffer.key;
        start_rma(context, route, target, Rma::Write { buffer, data: None }, transfers);
        Ok(key)
    }

    /// Takes `room`, unless it fails.
    pub(super) fn read(
        &mut self,
        from: Address,
        target: Target,
        room: &mut Vec<u8>,
    ) -> Result<Key, Error> {
        let (context, route, transfers) = self.route(from)?;
        let buffer = transfers.incoming(from, mem::take(room), true);
        let key = buffer.key;
        start_rma(context, route, target, Rma::Read { buffer }, transfers);
        Ok(key)
    }

    /// Fills `room` at once if the message is short. Else takes it for a transfer, unless that fails.
    /// `lent` says that it is the program's own.
    #[inline]
    pub(super) fn receive(
        &mut self,
        claim: Claim,
        room: &mut Vec<u8>,
        lent: bool,
    ) -> Result<Option<Key>, Error> {
        let (context, transfers) = self.context()?;
        let Err(claim) = context.copy_claimed(claim, room) else { return Ok(None) };
        let buffer = transfers.incoming(claim.envelope().source, mem::take(room), lent);
        let key = buffer.key;
        context.recv_claimed(claim, buffer, transfers);
        Ok(Some(key))
    }

    /// Drops a message. To its sender, it has been received.
    pub(super) fn discard(&mut self, body: Body) {
        match body {
            Body::Claimed(claim) => {
                if let Ok((context, transfers)) = self.context() {
                    context.discard(claim, transfers);
                }
            }
            Body::Receiving(key) => _ = self.transfers.slots.detach(key),
            Body::Gone => {}
        }
    }

    /// Passes the message of a receive that was dropped on to the next.
    pub(super) fn give_back(&mut self, queue: Queue, arrival: Arrival) {
        match self.context {
            Some(_) => self.inbox.give_back(queue, arrival, &mut self.transfers.deferred.wakers),
            None => self.discard(arrival.body),
        }
    }

    /// Stops waiting in the inbox.
    pub(super) fn cancel(&mut self, key: Key) {
        match self.inbox.cancel(key) {
            Some((Some(queue), arrival)) => self.give_back(queue, arrival),
            Some((None, reply)) => self.discard(reply.body),
            None => {}
        }
    }

    /// Polls the context, and acts on what it found. Returns whether anything happened, unless it has
    /// closed.
    pub(super) fn progress(&mut self) -> Option<bool> {
        self.sleeper = None;
        if !self.context.as_mut()?.progress(&mut self.transfers)
            && self.transfers.departures.is_empty()
        {
            return Some(false);
        }
        for queue in [Queue::Untagged, Queue::Tagged] {
            let any = Selector { queue, tag: 0, ignore: u64::MAX, source: None };
            while let Some(claim) = self.context.as_mut()?.claim(&any) {
                if let Some(stray) =
                    self.inbox.arrive(queue, claim, &mut self.transfers.deferred.wakers)
                {
                    self.discard(stray.body);
                }
            }
        }
        if !self.transfers.departures.is_empty() {
            self.report_departures();
        }
        Some(true)
    }

    #[cold]
    fn report_departures(&mut self) {
        let Transfers { departures, deferred: Deferred { wakers, .. }, .. } = &mut self.transfers;
        self.latest = None;
        self.watchers.tell(departures, wakers);
        let lose = |Departure { peer, cause }| {
            self.routes.remove(&peer);
            (peer, Error::at(peer, cause.unwrap_or(crate::Error::Reset)))
        };
        self.inbox.fail(&departures.drain(..).map(lose).collect(), wakers);
    }

    /// Prepares for the driver's sleep, which a handle ends by `waker`.
    pub(super) fn arm(&mut self, waker: &Waker) -> Option<Wait> {
        let wait = self.context.as_mut()?.arm();
        self.sleeper = Some(waker.clone());
        Some(wait)
    }

    fn closed(&mut self) {
        self.wake_driver();
        self.routes.clear();
        self.transfers.closed();
        self.watchers.close(&mut self.transfers.deferred.wakers);
        let returned = self.inbox.close(&mut self.transfers.deferred.wakers);
        returned.for_each(|arrival| self.discard(arrival.body));
    }
}

/// A rejection ends the transfer, as any other failure does.
fn start_rma(
    context: &mut Context,
    route: &mut EpAddr,
    target: Target,
    rma: Rma<Outgoing, Incoming>,
    transfers: &mut Transfers,
) {
    if let Err(Rejected { error, buffer }) = context.post_rma(route, target, rma, transfers) {
        crate::proto::rma::complete(buffer, Err(error), transfers);
    }
}
