//! The former way to connect two contexts, by active messages through a third. All three must listen.
//!
//! ```text
//! caller                listener               acceptor
//!   | ---- Request ------> |
//!   | <--- Refer --------- |   (or Reject)
//!   | ---- Watch -------------------------------> |
//!   | <--- Accept ------------------------------- |   (or Reject)
//!   | <--- Shutdown ----------------------------> |
//! ```
//!
//! Whoever waits is a peer of the context that it waits for, and so hears of its departure. That is
//! all that `Refer` and `Watch` are for, and why there is no timer.
//!
//! A [`Manager`] does no I/O. Its one owner tells it what happens, and takes its messages and events.

#![allow(deprecated)]

use std::collections::{HashSet, VecDeque};

use zerocopy::{FromBytes, IntoBytes};

use crate::{ActiveMessage, Address, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Request,
    Refer,
    Reject,
    Watch,
    Accept,
    Shutdown,
}

/// What managers say to each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    kind: Kind,
    /// The caller's name for the connection. It tells apart successive callers at one address.
    id: u64,
    data: Vec<u8>,
}

impl Message {
    /// Its form as an active message for `handler`.
    pub fn encode(&self, handler: u8) -> ActiveMessage<'_> {
        ActiveMessage { handler, args: [self.kind as u64, self.id], payload: &self.data }
    }

    /// The former name of [`refusal`](Self::refusal).
    #[deprecated(note = "renamed to `refusal`")]
    pub fn rebuff(&self) -> Option<Self> {
        self.refusal()
    }

    /// The reply of a context that does not expect this message, if its sender needs one. Without it,
    /// the sender would wait for ever, or think itself connected.
    pub fn refusal(&self) -> Option<Self> {
        let kind = match self.kind {
            Kind::Request => Kind::Reject,
            Kind::Accept => Kind::Shutdown,
            _ => return None,
        };
        Some(Self { kind, id: self.id, data: Vec::new() })
    }

    /// The message that was encoded, if it was one.
    pub fn decode(
        ActiveMessage { args: [kind, id], payload, .. }: ActiveMessage<'_>,
    ) -> Option<Self> {
        use Kind::*;
        let kind = [Request, Refer, Reject, Watch, Accept, Shutdown]
            .into_iter()
            .find(|&it| it as u64 == kind)?;
        Some(Self { kind, id, data: payload.to_vec() })
    }
}

/// A caller, and its name for the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// Where the caller is.
    pub caller: Address,
    /// A number that it drew.
    pub id: u64,
}

/// What becomes of a connection, with the other side's data. Nothing follows the last three.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A listener is asked for one.
    Requested(Call, Vec<u8>),
    /// It is established, with that peer.
    Connected(Address, Vec<u8>),
    /// The other side declined.
    Rejected(Vec<u8>),
    /// The other side could not be reached, or left without an answer.
    Failed(Error),
    /// It was shut down by either side, or else lost with that error.
    Ended(Option<Error>),
}

/// The step does not suit the state of the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the connection is in no state for that step")]
pub struct WrongState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Listening,
    Idle,
    /// With the listener, or with the acceptor once that is known.
    Calling(Address),
    /// The program has yet to accept that caller.
    Requested(Address),
    /// `Accept` has yet to leave, and no data may go ahead of it.
    Accepting(Address),
    Connected(Address),
    Over,
}

/// One context's part in a connection.
#[derive(Debug)]
#[deprecated(note = "use `Context::passive`, `caller` and `acceptor`")]
pub struct Manager {
    state: State,
    id: u64,
    outbox: VecDeque<(Address, Message)>,
    events: VecDeque<Event>,
}

impl Manager {
    fn new(state: State, id: u64) -> Self {
        Self { state, id, outbox: VecDeque::new(), events: VecDeque::new() }
    }

    /// One that takes requests. It keeps nothing of them: if it leaves, its callers notice.
    pub fn listener() -> Self {
        Self::new(State::Listening, 0)
    }

    /// One that will call, under an `id` that no earlier caller at its address had.
    pub fn caller(id: u64) -> Self {
        Self::new(State::Idle, id)
    }

    /// One that will answer `call`.
    pub fn acceptor(call: Call) -> Self {
        Self::new(State::Requested(call.caller), call.id)
    }

    /// Asks `listener` for a connection.
    pub fn connect(&mut self, listener: Address, data: &[u8]) -> Result<(), WrongState> {
        self.expect(State::Idle)?;
        self.post(listener, Kind::Request, self.id, data);
        self.state = State::Calling(listener);
        Ok(())
    }

    /// Has a listener tell a caller who will answer.
    pub fn refer(&mut self, call: Call, acceptor: Address) -> Result<(), WrongState> {
        self.expect(State::Listening)
            .map(|()| self.post(call.caller, Kind::Refer, call.id, acceptor.as_bytes()))
    }

    /// Has a listener decline.
    pub fn reject(&mut self, call: Call, data: &[u8]) -> Result<(), WrongState> {
        self.expect(State::Listening).map(|()| self.post(call.caller, Kind::Reject, call.id, data))
    }

    /// Has an acceptor agree.
    pub fn accept(&mut self, data: &[u8]) -> Result<(), WrongState> {
        let State::Requested(caller) = self.state else { return Err(WrongState) };
        self.post(caller, Kind::Accept, self.id, data);
        self.state = State::Accepting(caller);
        Ok(())
    }

    /// Ends the connection, or the attempt at one. It does not wait for the other side.
    pub fn shutdown(&mut self) -> Result<(), WrongState> {
        match self.state {
            State::Listening | State::Idle => return Err(WrongState),
            State::Over => return Ok(()),
            State::Calling(_) => {}
            State::Requested(caller) => self.post(caller, Kind::Reject, self.id, &[]),
            State::Accepting(peer) | State::Connected(peer) => {
                self.post(peer, Kind::Shutdown, self.id, &[])
            }
        }
        self.end(Event::Ended(None));
        Ok(())
    }

    /// A message has arrived.
    pub fn received(&mut self, from: Address, message: Message) {
        let refusal = message.refusal();
        let Message { kind, id, data } = message;
        let ours = id == self.id;
        match (self.state, kind) {
            (State::Listening, Kind::Request) => {
                self.events.push_back(Event::Requested(Call { caller: from, id }, data));
            }
            (State::Calling(_), Kind::Refer) if ours => match Address::read_from_bytes(&data) {
                Ok(acceptor) => {
                    self.post(acceptor, Kind::Watch, id, &[]);
                    self.state = State::Calling(acceptor);
                }
                Err(_) => self.end(Event::Failed(Error::Protocol)),
            },
            (State::Calling(_), Kind::Reject) if ours => self.end(Event::Rejected(data)),
            (State::Calling(_), Kind::Accept) if ours => self.establish(from, data),
            (State::Connected(_), Kind::Shutdown) if ours => self.end(Event::Ended(None)),
            _ => self.outbox.extend(refusal.map(|answer| (from, answer))),
        }
    }

    /// A peer has left, in good order or with `loss`, and all that it sent has been received.
    pub fn departed(&mut self, peer: Address, loss: Option<Error>) {
        self.outbox.retain(|&(to, _)| to != peer);
        match self.state {
            State::Calling(other) | State::Accepting(other) if other == peer => {
                self.end(Event::Failed(loss.unwrap_or(Error::Refused)));
            }
            State::Connected(other) if other == peer => self.end(Event::Ended(loss)),
            _ => {}
        }
    }

    /// Offers `send` the messages that wait. Those for a peer that is [busy](Error::Busy) stay.
    pub fn flush(&mut self, mut send: impl FnMut(Address, &Message) -> Result<(), Error>) {
        let (mut busy, mut next) = (HashSet::new(), 0);
        while let Some(&(to, ref message)) = self.outbox.get(next) {
            let mut sent = if busy.contains(&to) { Err(Error::Busy) } else { send(to, message) };
            // An acceptor may have answered and left while we connected. Its own connection is
            // then pending here, and a second try finds it.
            if message.kind == Kind::Watch && sent.is_err_and(|error| error != Error::Busy) {
                sent = send(to, message);
            }
            match sent {
                Ok(()) => {
                    let kind = self.outbox.remove(next).map(|(_, message)| message.kind);
                    if kind == Some(Kind::Accept) && self.state == State::Accepting(to) {
                        self.establish(to, Vec::new());
                    }
                }
                Err(Error::Busy) => {
                    busy.insert(to);
                    next += 1;
                }
                Err(error) => self.departed(to, Some(error)),
            }
        }
    }

    /// The oldest event that has not been taken.
    pub fn event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn expect(&self, state: State) -> Result<(), WrongState> {
        if self.state == state { Ok(()) } else { Err(WrongState) }
    }

    fn post(&mut self, to: Address, kind: Kind, id: u64, data: &[u8]) {
        self.outbox.push_back((to, Message { kind, id, data: data.to_vec() }));
    }

    fn establish(&mut self, peer: Address, data: Vec<u8>) {
        self.state = State::Connected(peer);
        self.events.push_back(Event::Connected(peer, data));
    }

    fn end(&mut self, event: Event) {
        self.state = State::Over;
        self.events.push_back(event);
    }
}

#[cfg(test)]
mod tests;
