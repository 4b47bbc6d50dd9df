//! Matches messages with the futures that await them.
//!
//! No receive is posted to the context, which could not undo a match. Each message is claimed from
//! it, and matched here. A claim counts against the budget until it is received, so senders are held
//! back just the same. A future that is dropped gives its message back, even amid the transfer.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::task::{Poll, Waker};

use hashbrown::HashMap;
use weft_matching::{Pattern, Posted, Unexpected};

use super::error::Error;
use super::slots::{Key, Slots};
use crate::{Address, Claim, Envelope, Queue, Selector};

/// Calls use the untagged queue. The tag of a request has its slot's key in the low half, and a serial
/// number above that. Its reply has the same, and this bit.
pub(super) const REPLY: u64 = 1 << 63;

/// A message that the program has yet to get. It is boxed, since it moves through several futures.
pub(super) type Arrival = Box<Arrived>;

pub(super) struct Arrived {
    pub(super) envelope: Envelope,
    pub(super) body: Body,
    /// Its place in the order of arrival.
    number: u64,
}

pub(super) enum Body {
    Claimed(Claim),
    /// The key of the transfer that receives it.
    Receiving(Key),
    Gone,
}

enum Wanted {
    Message(Queue),
    Reply { peer: Address, serial: u64 },
}

#[derive(Default)]
struct Queues {
    posted: Posted<Address, Key>,
    unexpected: Unexpected<Address, Arrival>,
    /// The messages that were given back, by number.
    returned: BTreeMap<u64, Arrival>,
}

impl Queues {
    fn take_oldest(&mut self, pattern: &Pattern<Address>) -> Option<Arrival> {
        let matches = |it: &&Arrival| pattern.matches(it.envelope.tag, &it.envelope.source);
        if let Some(number) = self.returned.values().find(matches).map(|it| it.number)
            && self.unexpected.peek(pattern).is_none_or(|(.., other)| number < other.number)
        {
            return self.returned.remove(&number);
        }
        Some(self.unexpected.take(pattern)?.2)
    }
}

pub(super) struct Inbox {
    slots: Slots<Wanted, Result<Arrival, Error>>,
    queues: [Queues; 2],
    arrivals: u64,
    /// It starts at random, so that no reply fits a call of the next process at this address.
    calls: u64,
}

impl Inbox {
    pub(super) fn new() -> Self {
        let calls = RandomState::new().hash_one(());
        Self { slots: Slots::new(), queues: Default::default(), arrivals: 0, calls }
    }

    pub(super) fn waiting(&self) -> usize {
        self.slots.len()
    }

    /// The oldest message that `selector` matches.
    pub(super) fn take(&mut self, selector: &Selector) -> Option<Arrival> {
        self.queues[selector.queue as usize].take_oldest(&selector.pattern())
    }

    /// Waits for a message that [`take`](Self::take) did not find.
    pub(super) fn post(&mut self, selector: &Selector) -> Key {
        let key = self.slots.insert(Wanted::Message(selector.queue));
        self.queues[selector.queue as usize].posted.push(selector.pattern(), key);
        key
    }

    /// Waits for a reply. Returns the tag for the request too.
    pub(super) fn post_call(&mut self, peer: Address) -> (Key, u64) {
        self.calls = self.calls.wrapping_add(1);
        let serial = self.calls << 32 & !REPLY;
        let key = self.slots.insert(Wanted::Reply { peer, serial });
        (key, serial | key as u64)
    }

    pub(super) fn poll(&mut self, key: Key, waker: &Waker) -> Poll<Result<Arrival, Error>> {
        self.slots.poll(key, waker)
    }

    /// Takes in a message. Gives it back if it is a reply that nobody awaits.
    pub(super) fn arrive(
        &mut self,
        queue: Queue,
        claim: Claim,
        wakers: &mut Vec<Waker>,
    ) -> Option<Arrival> {
        self.arrivals += 1;
        let envelope @ Envelope { source, tag, .. } = *claim.envelope();
        let arrival =
            Box::new(Arrived { envelope, body: Body::Claimed(claim), number: self.arrivals });
        if queue == Queue::Untagged && tag & REPLY != 0 {
            let key = tag as u32 as Key;
            let Some(&Wanted::Reply { peer, serial }) = self.slots.wanted(key) else {
                return Some(arrival);
            };
            if (peer, serial | REPLY | key as u64) != (source, tag) {
                return Some(arrival);
            }
            self.slots.complete(key, Ok(arrival), wakers);
        } else if let Some(arrival) = self.offer(queue, arrival, wakers) {
            self.queues[queue as usize].unexpected.push(tag, source, arrival);
        }
        None
    }

    /// Gives a message to the oldest future that awaits it, or else back.
    fn offer(
        &mut self,
        queue: Queue,
        arrival: Arrival,
        wakers: &mut Vec<Waker>,
    ) -> Option<Arrival> {
        let Envelope { source, tag, .. } = arrival.envelope;
        let posted = Some(&mut self.queues[queue as usize].posted).filter(|it| !it.is_empty());
        let Some(key) = posted.and_then(|it| it.take(tag, &source, |_| None)) else {
            return Some(arrival);
        };
        self.slots.complete(key, Ok(arrival), wakers);
        None
    }

    /// Takes back the message of a future that was dropped.
    pub(super) fn give_back(&mut self, queue: Queue, arrival: Arrival, wakers: &mut Vec<Waker>) {
        if let Some(arrival) = self.offer(queue, arrival, wakers) {
            self.queues[queue as usize].returned.insert(arrival.number, arrival);
        }
    }

    /// Stops waiting. Returns the message if that has come, with its queue unless it is a reply.
    pub(super) fn cancel(&mut self, key: Key) -> Option<(Option<Queue>, Arrival)> {
        match self.slots.remove(key) {
            (Wanted::Reply { .. }, result) => Some((None, result?.ok()?)),
            (Wanted::Message(queue), Some(result)) => Some((Some(queue), result.ok()?)),
            (Wanted::Message(queue), None) => {
                self.queues[queue as usize].posted.cancel(key as u64, |&key| key as u64);
                None
            }
        }
    }

    /// Fails all that awaits these peers. It takes a batch, so that many deaths cost one pass.
    pub(super) fn fail(&mut self, lost: &HashMap<Address, Error>, wakers: &mut Vec<Waker>) {
        let call = |(key, wanted): (Key, &Wanted)| match wanted {
            Wanted::Reply { peer, .. } => Some((key, *lost.get(peer)?)),
            Wanted::Message(_) => None,
        };
        let mut failed: Vec<_> = self.slots.pending().filter_map(call).collect();
        for (&peer, &error) in lost {
            while let Some(key) = self.queues[Queue::Tagged as usize].posted.remove_directed(peer) {
                failed.push((key, error));
            }
        }
        failed.into_iter().for_each(|(key, error)| self.slots.complete(key, Err(error), wakers));
    }

    /// Fails all that waits. Returns the messages that were given back.
    pub(super) fn close(
        &mut self,
        wakers: &mut Vec<Waker>,
    ) -> impl Iterator<Item = Arrival> + use<> {
        for key in self.slots.pending().map(|(key, _)| key).collect::<Vec<_>>() {
            self.slots.complete(key, Err(Error::Closed), wakers);
        }
        std::mem::take(&mut self.queues).into_iter().flat_map(|it| it.returned.into_values())
    }
}
