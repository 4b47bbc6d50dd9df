//! A context's matched queues, and the memory that their unexpected messages take.

#![forbid(unsafe_code)]

mod budget;
mod pool;

use std::mem;
use std::time::{Duration, Instant};

use tracing::error;
use weft_limits::memory::{self, OutOfMemory};
use weft_matching::{Pattern, Posted, Unexpected};

pub(crate) use self::budget::{Budget, Pressure};
pub(crate) use self::pool::{Block, Pool};
use crate::table::Key;
use crate::wire::{Header, Rts, credit_cost};
use crate::{Address, Config, Envelope, Queue, RecvBuffer, Selector};

/// The entries for which a drained queue keeps room: at once, and after each `TRIM_INTERVAL`. So a
/// program that fills and drains a queue again and again pays little for regrowing it.
const KEEP: (usize, usize) = (1 << 15, 1 << 8);
const TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// What arrived of a message before its receive was posted.
#[derive(Debug)]
pub(crate) enum Body {
    Eager(Block),
    Rts(Rts),
    /// A long eager message, and its sender's key if that waits for `Done`.
    Long(Box<[u8]>, Option<u64>),
}

impl Body {
    /// Its share of the [`Budget`].
    #[inline]
    pub(crate) fn cost(&self) -> usize {
        credit_cost(match self {
            Self::Eager(block) => block.len(),
            Self::Rts(_) => 0,
            Self::Long(bytes, _) => bytes.len(),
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
    next_trim: Option<Instant>,
    /// Whether the user has been told that messages wait for memory.
    starved: bool,
    /// The bytes of the unexpected messages that are still arriving, and so not in the budget yet.
    pub(crate) arriving: usize,
}

impl<R: RecvBuffer> Matcher<R> {
    pub(crate) fn new(config: &Config) -> Self {
        let queues = || Queues { posted: Posted::default(), unexpected: Unexpected::default() };
        let budget = Budget::new(config.unexpected_budget, config.unexpected_cap);
        let (pool, next_trim, starved, arriving) = Default::default();
        Self { queues: [queues(), queues()], budget, pool, next_trim, starved, arriving }
    }

    /// Makes sure that a receive can be posted, or need not be.
    #[inline(always)]
    pub(crate) fn admit_receive(&mut self, selector: &Selector) -> Result<(), OutOfMemory> {
        match self.posted(selector.queue).has_room() {
            true => Ok(()),
            false => self.make_room_for_receive(selector),
        }
    }

    #[inline(never)]
    fn make_room_for_receive(&mut self, selector: &Selector) -> Result<(), OutOfMemory> {
        let reserved = self.posted(selector.queue).reserve();
        reserved.or_else(|error| self.peek(selector).map(drop).ok_or(error))
    }

    /// Whether there is memory to keep the message that `header` begins, or a receive for it. If
    /// not, it must stay in its channel.
    #[inline(always)]
    pub(crate) fn admit_message(&mut self, header: &Header, source: &Address) -> bool {
        self.queues[header.queue() as usize].unexpected.has_room() && !memory::is_short()
            || self.make_room_for_message(header.queue(), header.args()[0], source)
    }

    #[cold]
    fn make_room_for_message(&mut self, queue: Queue, tag: u64, source: &Address) -> bool {
        let Queues { posted, unexpected } = &mut self.queues[queue as usize];
        match memory::ensure().and_then(|()| unexpected.reserve()) {
            Ok(()) => self.starved = false,
            Err(_) if posted.expects(tag, source) => {}
            Err(error) => {
                if !mem::replace(&mut self.starved, true) {
                    error!("messages from {source} wait until there is memory for them: {error}");
                }
                return false;
            }
        }
        true
    }

    /// Gives back the memory of queues that have drained.
    pub(crate) fn trim(&mut self, now: Instant) {
        if self.trim_timeout(now).is_none() {
            self.next_trim = None;
            return;
        }
        let is_due = *self.next_trim.get_or_insert(now + TRIM_INTERVAL) <= now;
        let keep = if is_due { KEEP.1 } else { KEEP.0 };
        for Queues { posted, unexpected } in &mut self.queues {
            posted.trim(keep);
            unexpected.trim(keep);
        }
        if is_due {
            (self.pool, self.next_trim) = Default::default();
        }
    }

    /// The time until [`trim`](Self::trim) has work, if it will.
    pub(crate) fn trim_timeout(&self, now: Instant) -> Option<Duration> {
        let slack = |it: &Queues<R>| it.posted.has_slack(KEEP.1) || it.unexpected.has_slack(KEEP.1);
        (self.pool.has_slack() || self.queues.iter().any(slack))
            .then(|| self.next_trim.map_or(TRIM_INTERVAL, |next| next - now))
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
            Body::Long(_, Some(key)) => id(arrival.connection, Key::from_bits(key)),
            Body::Eager(_) | Body::Long(_, None) => u64::MAX,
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
