//! Calls: a request, and its one reply.

use std::sync::Arc;
use std::{fmt, mem};

use super::buffer::Buffer;
use super::endpoint::{Endpoint, Held};
use super::error::{Error, Failed};
use super::inbox::{Arrival, Body, REPLY};
use super::state::State;
use crate::{Address, Label, Queue, Selector};

/// The data word of the reply to a request that was dropped. Other replies have none.
const UNANSWERED: Option<u64> = Some(1);

impl Endpoint {
    /// Sends a request of any length, and awaits the reply. Returns that, and the request's buffer.
    ///
    /// `method` is for the server to tell requests apart by. Any number of calls may be under way,
    /// and their replies come in any order.
    pub async fn call<B: Buffer>(
        &self,
        to: Address,
        method: u64,
        buffer: B,
    ) -> Result<(Vec<u8>, B), Failed<B>> {
        let (key, tag) = self.0.lock().inbox.post_call(to);
        let slot = self.expect(key);
        let label = Label { queue: Queue::Untagged, tag, data: Some(method) };
        let buffer = self.send_labelled(to, label, buffer, |_| Ok(())).await?;
        let reply = async {
            let (arrival, mut bytes) = (slot.arrival().await?, Vec::new());
            let answered = arrival.envelope.data != UNANSWERED;
            Held::new(self, arrival, |state, it| state.discard(it.body))
                .receive(&mut bytes)
                .await?;
            if answered { Ok(bytes) } else { Err(Error::Unanswered) }
        };
        Failed::unless(reply.await, buffer)
    }

    /// Awaits the next request, from anyone. It fails only if the endpoint has closed.
    ///
    /// It does not wait for the [body](Request::body), so a slow client holds up no other.
    pub async fn accept(&self) -> Result<Request, Error> {
        let any = Selector { queue: Queue::Untagged, tag: 0, ignore: u64::MAX, source: None };
        let arrival = self.next_match(any).await?;
        Ok(Request { endpoint: self.clone(), arrival, answered: false })
    }
}

/// A peer's call. It may be answered at any later time, from any task or thread. If it is dropped
/// instead, the call fails with [`Error::Unanswered`].
pub struct Request {
    endpoint: Endpoint,
    arrival: Arrival,
    answered: bool,
}

impl Request {
    /// The caller.
    pub fn source(&self) -> Address {
        self.arrival.envelope.source
    }

    /// The caller's `method`.
    pub fn method(&self) -> u64 {
        self.arrival.envelope.data.unwrap_or(0)
    }

    /// The length of the body. A long one stays with the caller until it is asked for.
    pub fn body_len(&self) -> usize {
        self.arrival.envelope.len
    }

    /// Takes the body, and leaves an empty one. If the future is dropped, the next goes on from there.
    pub async fn body(&mut self) -> Result<Vec<u8>, Error> {
        Ok(self.body_into(Vec::new()).await?)
    }

    /// The same into `buffer`, on the terms of [`Endpoint::recv_into`].
    pub async fn body_into(&mut self, mut buffer: Vec<u8>) -> Result<Vec<u8>, Failed<Vec<u8>>> {
        let result = self.endpoint.receive(&mut self.arrival, &mut buffer).await;
        Failed::unless(result, buffer).map(|((), body)| body)
    }

    /// Answers, on the terms of [`Endpoint::send`]. A body that was not taken is discarded.
    pub async fn reply<B: Buffer>(mut self, buffer: B) -> Result<B, Failed<B>> {
        // The caller's send has to end before it can take a long reply.
        if !matches!(self.arrival.body, Body::Gone) {
            self.endpoint.0.lock().discard(mem::replace(&mut self.arrival.body, Body::Gone));
        }
        let (to, label) = (self.source(), self.label(None));
        self.answered = true;
        let sent =
            self.endpoint.send_labelled(to, label, buffer, |it| it.ensure_connected(to)).await;
        self.answered = !matches!(sent, Err(Failed { error: Error::Busy, .. }));
        sent
    }

    fn label(&self, data: Option<u64>) -> Label {
        Label { queue: Queue::Untagged, tag: self.arrival.envelope.tag | REPLY, data }
    }

    fn refuse(&self, state: &mut State) -> Result<(), Error> {
        state.ensure_connected(self.source())?;
        let key = state.send(self.source(), self.label(UNANSWERED), Arc::new([0_u8; 0]))?;
        state.transfers.slots.detach(key).map_or(Ok(()), |(result, _)| result)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.answered {
            return;
        }
        let mut state = self.endpoint.0.lock();
        state.discard(mem::replace(&mut self.arrival.body, Body::Gone));
        // With no room even for this, only the end of its connection can end the call.
        if self.refuse(&mut state) == Err(Error::Busy) {
            self.endpoint.0.peers.disconnect(self.source());
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("source", &self.source())
            .field("method", &self.method())
            .field("body_len", &self.body_len())
            .finish()
    }
}
