//! The handle, and the steps that its operations are made of. Each step cleans up when it is dropped.

use std::future::poll_fn;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::{fmt, mem};

use super::buffer::Buffer;
use super::driver::Driver;
use super::error::{Error, Failed};
use super::inbox::{Arrival, Body};
use super::slots::Key;
use super::state::{Context, Owner, Shared, State};
use super::transfers::Ended;
use crate::{Address, Config, Disconnect, Label, Selector, Stats};

/// One end of all communication. It listens at one address, and connects to others on first use.
///
/// A clone is the same endpoint, and any thread may use it. Dropping the last handle closes it by
/// [`Disconnect::Notify`]. A [`Request`](super::Request) or a [`Region`](super::Region) is a handle too.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<Owner>);

impl Endpoint {
    /// Starts to listen. Nothing moves unless the driver is run.
    pub fn with_driver(config: &Config) -> Result<(Self, Driver), Error> {
        let context = Context::open(config).map_err(Error::Open)?;
        let fd = rustix::io::fcntl_dupfd_cloexec(context.as_fd(), 0);
        let fd = fd.map_err(|errno| Error::Open(errno.into()))?;
        let shared = Arc::new(Shared::new(context, config));
        let driver = Driver::new(&shared, fd);
        Ok((Self(Arc::new(Owner(shared))), driver))
    }

    /// The address that peers know it by.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// All that it has sent to or heard from, and that have not left.
    pub fn peers(&self) -> Vec<Address> {
        self.0.peers.addresses()
    }

    /// Leaves one peer, to which it is as if this endpoint had closed. Returns whether it was a peer.
    pub fn disconnect(&self, peer: Address) -> bool {
        let was_peer = self.0.peers.disconnect(peer);
        self.0.lock().wake_driver();
        was_peer
    }

    /// How many operations are under way, counting those whose futures were dropped.
    pub fn operations(&self) -> usize {
        let state = self.0.lock();
        state.transfers.slots.len() + state.inbox.waiting()
    }

    /// Leaves all peers, and says what was carried. Operations that have not ended, and all later
    /// ones, fail with [`Error::Closed`].
    ///
    /// It never waits for a peer's program. It waits for the network to take the last bytes, up to
    /// [`Config::close_timeout`].
    pub fn blocking_close(&self, how: Disconnect) -> Stats {
        self.0.close(how)
    }

    /// Sends a message. `check` runs first, under the same lock.
    pub(super) async fn send_labelled<B: Buffer>(
        &self,
        to: Address,
        label: Label,
        buffer: B,
        check: impl FnOnce(&State) -> Result<(), Error>,
    ) -> Result<B, Failed<B>> {
        let (buffer, started) = {
            let mut state = self.0.lock();
            match check(&state).and_then(|()| state.inject(to, label, buffer.as_ref())) {
                Ok(true) => return Ok(buffer),
                Err(error) => return Err(Failed { error, buffer }),
                Ok(false) => {
                    let buffer = Arc::new(buffer);
                    let started = state.send(to, label, buffer.clone());
                    (buffer, started)
                }
            }
        };
        self.outgoing(started, buffer).await
    }

    /// Awaits a transfer that shares `buffer`.
    pub(super) async fn outgoing<B>(
        &self,
        started: Result<Key, Error>,
        buffer: Arc<B>,
    ) -> Result<B, Failed<B>> {
        let result = match started {
            Ok(key) => self.transfer(key).await.0,
            Err(error) => Err(error),
        };
        let buffer = Arc::into_inner(buffer).expect("the context has let go of it");
        Failed::unless(result, buffer).map(|((), buffer)| buffer)
    }

    /// Awaits a transfer, which goes on if this is dropped. It must be polled at once.
    pub(super) async fn transfer(&self, key: Key) -> Ended {
        let mut slot = Slot {
            endpoint: self,
            key: Some(key),
            leave: |state, key| _ = state.transfers.slots.detach(key),
        };
        slot.wait(|state, key, waker| state.transfers.slots.poll(key, waker)).await
    }

    /// Guards a slot of the inbox.
    pub(super) fn expect(&self, key: Key) -> Slot<'_> {
        Slot { endpoint: self, key: Some(key), leave: State::cancel }
    }

    /// Awaits the oldest message that `selector` matches.
    pub(super) async fn next_match(&self, selector: Selector) -> Result<Arrival, Error> {
        let key = {
            let mut state = self.0.lock();
            if !state.is_open() {
                return Err(Error::Closed);
            }
            if let Some(arrival) = state.inbox.take(&selector) {
                return Ok(arrival);
            }
            selector.source.map_or(Ok(()), |peer| state.connect(peer))?;
            state.inbox.post(&selector)
        };
        self.expect(key).arrival().await
    }

    /// Receives the bytes of a message. If this is dropped, `arrival` keeps the transfer for the
    /// next call, whose `room` is then not used. Once it is done, `room` has the bytes.
    pub(super) async fn receive(
        &self,
        arrival: &mut Arrival,
        room: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let (len, lent) = (arrival.envelope.len, room.capacity() > 0);
        let fits = !matches!(arrival.body, Body::Claimed(_))
            || len <= self.0.max_message && resize(room, len);
        poll_fn(|cx| {
            let mut state = self.0.lock();
            let key = match mem::replace(&mut arrival.body, Body::Gone) {
                body if !fits => {
                    state.discard(body);
                    return Poll::Ready(Err(Error::TooLong(len)));
                }
                Body::Claimed(claim) => match state.receive(claim, room, lent)? {
                    Some(key) => key,
                    None => return Poll::Ready(Ok(())),
                },
                Body::Receiving(key) => key,
                Body::Gone => {
                    room.clear();
                    return Poll::Ready(Ok(()));
                }
            };
            arrival.body = Body::Receiving(key);
            let (result, bytes) = ready!(state.transfers.slots.poll(key, cx.waker()));
            (arrival.body, *room) = (Body::Gone, bytes);
            Poll::Ready(result)
        })
        .await
    }
}

/// Returns false if there is no memory for it. Bytes that `room` has already are not cleared.
#[inline]
fn resize(room: &mut Vec<u8>, len: usize) -> bool {
    room.try_reserve_exact(len.saturating_sub(room.len())).map(|()| room.resize(len, 0)).is_ok()
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("address", &self.address()).finish_non_exhaustive()
    }
}

/// A future's slot, which it `leave`s if it is dropped before the result is taken.
pub(super) struct Slot<'a> {
    endpoint: &'a Endpoint,
    key: Option<Key>,
    leave: fn(&mut State, Key),
}

impl Slot<'_> {
    async fn wait<T>(&mut self, poll: impl Fn(&mut State, Key, &Waker) -> Poll<T>) -> T {
        let key = self.key.expect("a slot has one result");
        let result = poll_fn(|cx| poll(&mut self.endpoint.0.lock(), key, cx.waker())).await;
        self.key = None;
        result
    }

    pub(super) async fn arrival(mut self) -> Result<Arrival, Error> {
        self.wait(|state, key, waker| state.inbox.poll(key, waker)).await
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            (self.leave)(&mut self.endpoint.0.lock(), key);
        }
    }
}

/// A message that a future has matched, and that is left to `leave` if that is dropped too early.
pub(super) struct Held<'a> {
    endpoint: &'a Endpoint,
    arrival: Option<Arrival>,
    leave: fn(&mut State, Arrival),
}

impl<'a> Held<'a> {
    pub(super) fn new(
        endpoint: &'a Endpoint,
        arrival: Arrival,
        leave: fn(&mut State, Arrival),
    ) -> Self {
        Self { endpoint, arrival: Some(arrival), leave }
    }

    pub(super) async fn receive(mut self, room: &mut Vec<u8>) -> Result<(), Error> {
        let result = self.endpoint.receive(self.arrival.as_mut().expect("it is new"), room).await;
        self.arrival = None;
        result
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        if let Some(arrival) = self.arrival.take() {
            (self.leave)(&mut self.endpoint.0.lock(), arrival);
        }
    }
}
