//! A context's matched queues, and the memory that their unexpected messages take.

#![forbid(unsafe_code)]

mod budget;
mod pool;

use weft_matching::{Pattern, Posted, Unexpected};

pub(crate) use self::budget::{Budget, Pressure};
pub(crate) use self::pool::{Block, Pool};
use crate::table::Key;
use crate::wire::{Rts, credit_cost};
use crate::{Address, Envelope, Queue, RecvBuffer, Selector};

/// What arrived of a message before its receive was posted.
#[derive(Debug)]
pub(crate) enum Body {
    Eager(Block),
    Rts(Rts),
}

impl Body {
    /// Its share of the [`Budget`].
    #[inline]
    pub(crate) fn cost(&self) -> usize {
        credit_cost(match self {
            Self::Eager(block) => block.len(),
            Self::Rts(_) => 0,
        })
    }
}

/// An entry of an unexpected queue, which itself keeps the tag and the source.
struct Arrival {
    data: Option<u64>,
    len: usize,
    connection: Key,
    body: Body,
}

/// A message that no receive can match any more. Its context must receive or discard it.
#[derive(Debug)]
#[must_use = "its sender may be waiting, and it counts against the budget"]
pub struct Claim {
    pub(crate) envelope: Envelope,
    pub(crate) connection: Key,
    pub(crate) body: Body,
}

impl Claim {
    /// What is known of the message.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }
}

/// The two queues of one [`Queue`].
struct Queues<R> {
    posted: Posted<Address, R>,
    unexpected: Unexpected<Address, Arrival>,
}

pub(crate) struct Matcher<R> {
    queues: [Queues<R>; 2],
    pub(crate) budget: Budget,
    pub(crate) pool: Pool,
}

impl<R: RecvBuffer> Matcher<R> {
    pub(crate) fn new(budget: usize) -> Self {
        let queues = || Queues { posted: Posted::default(), unexpected: Unexpected::default() };
        Self { queues: [queues(), queues()], budget: Budget::new(budget), pool: Pool::default() }
    }

    #[inline(always)]
    pub(crate) fn posted(&mut self, queue: Queue) -> &mut Posted<Address, R> {
        &mut self.queues[queue as usize].posted
    }

    /// Whether a receive can be [posted](Self::post) with no search and no allocation.
    #[inline(always)]
    pub(crate) fn can_post_at_once(&self, queue: Queue) -> bool {
        let Queues { posted, unexpected } = &self.queues[queue as usize];
        unexpected.is_empty() && posted.has_room()
    }

    pub(crate) fn unexpected_count(&self) -> usize {
        self.queues.iter().map(|queues| queues.unexpected.len()).sum()
    }

    /// The posted receives, oldest first.
    pub(crate) fn receives(&self, queue: Queue) -> impl Iterator<Item = (Selector, &R)> {
        self.queues[queue as usize].posted.iter().map(
            move |(Pattern { tag, ignore, source }, buffer)| {
                (
                    Selector {
                        queue,
                        tag: *tag,
                        ignore: *ignore,
                        source: source.map(Address::from),
                    },
                    buffer,
                )
            },
        )
    }

    /// The unexpected messages, oldest first.
    pub(crate) fn arrivals(&self, queue: Queue) -> impl Iterator<Item = Envelope> {
        let arrivals = self.queues[queue as usize].unexpected.iter();
        arrivals.map(|&(tag, source, Arrival { data, len, .. })| Envelope {
            source,
            tag,
            data,
            len,
        })
    }

    /// Posts a receive that no unexpected message matches.
    #[inline(always)]
    pub(crate) fn post(&mut self, selector: Selector, buffer: R) {
        self.posted(selector.queue).push(selector.pattern(), buffer);
    }

    /// The receive that takes a message: the oldest that matches, or what is carved from it.
    #[inline(always)]
    pub(crate) fn take_posted(&mut self, queue: Queue, message: &Envelope) -> Option<R> {
        let posted = Some(self.posted(queue)).filter(|posted| !posted.is_empty())?;
        posted.take(message.tag, &message.source, |buffer| buffer.carve(message.len))
    }

    /// Queues a message for a later receive. Returns its body, for the payload to be read into.
    #[inline(always)]
    pub(crate) fn push_unexpected(&mut self, queue: Queue, message: Claim) -> &mut Body {
        let Claim { envelope: Envelope { source, tag, data, len }, connection, body } = message;
        let arrival = Arrival { data, len, connection, body };
        &mut self.queues[queue as usize].unexpected.push(tag, source, arrival).body
    }

    pub(crate) fn peek(&mut self, selector: &Selector) -> Option<Envelope> {
        let unexpected = &mut self.queues[selector.queue as usize].unexpected;
        let &(tag, source, Arrival { data, len, .. }) = unexpected.peek(&selector.pattern())?;
        Some(Envelope { source, tag, data, len })
    }

    pub(crate) fn claim(&mut self, selector: &Selector) -> Option<Claim> {
        let unexpected = &mut self.queues[selector.queue as usize].unexpected;
        let (tag, source, arrival) = unexpected.take(&selector.pattern())?;
        let Arrival { data, len, connection, body } = arrival;
        Some(Claim { envelope: Envelope { source, tag, data, len }, connection, body })
    }

    /// Removes the unexpected RTS that came by `connection` under the sender's `key`.
    pub(crate) fn withdraw(&mut self, connection: Key, key: Key) -> Option<Body> {
        let id = |by: Key, key: Key| u64::from(by.generation) << 32 | u64::from(key.generation);
        let id_of = |arrival: &Arrival| match arrival.body {
            Body::Rts(rts) => id(arrival.connection, Key::from_bits(rts.key.get())),
            Body::Eager(_) => u64::MAX,
        };
        let wanted = Some(id(connection, key)).filter(|&wanted| wanted != u64::MAX)?;
        let take = |queues: &mut Queues<R>| queues.unexpected.take_by_id(wanted, id_of);
        self.queues.iter_mut().find_map(take).map(|(.., arrival)| arrival.body)
    }

    /// The fast path of [`claim`](Self::claim): if the oldest unexpected message matches, is eager
    /// and fits `room`, copies it there. Returns its envelope, its connection and its cost.
    #[inline(always)]
    pub(crate) fn take_eager(
        &mut self,
        selector: &Selector,
        room: &mut [u8],
    ) -> Option<(Envelope, Key, usize)> {
        let unexpected = &mut self.queues[selector.queue as usize].unexpected;
        let (tag, source, arrival) = unexpected.pop_front_if(
            &selector.pattern(),
            #[inline(always)]
            |Arrival { len, body, .. }| match (body, room.get_mut(..*len)) {
                (Body::Eager(block), Some(room)) => {
                    room.copy_from_slice(&block[..*len]);
                    true
                }
                _ => false,
            },
        )?;
        let Arrival { data, len, connection, body } = arrival;
        let cost = body.cost();
        if let Body::Eager(block) = body {
            self.pool.put(block);
        }
        Some((Envelope { source, tag, data, len }, connection, cost))
    }

    pub(crate) fn cancel(&mut self, mut wanted: impl FnMut(&R) -> bool) -> Option<R> {
        self.queues.iter_mut().find_map(|queues| queues.posted.remove_first(&mut wanted))
    }

    pub(crate) fn cancel_by_id(&mut self, id: u64) -> Option<R> {
        self.queues.iter_mut().find_map(|queues| queues.posted.cancel(id, R::id))
    }

    /// Removes one of the receives that are directed at `source`.
    pub(crate) fn remove_directed(&mut self, source: Address) -> Option<R> {
        self.queues.iter_mut().find_map(|queues| queues.posted.remove_directed(source))
    }
}
