//! A context's matched queues, and the memory that their unexpected messages take.

#![forbid(unsafe_code)]

mod budget;
mod pool;

use weft_matching::{Posted, Unexpected};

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

    #[inline(always)]
    pub(crate) fn has_unexpected(&self, queue: Queue) -> bool {
        !self.queues[queue as usize].unexpected.is_empty()
    }

    pub(crate) fn unexpected_count(&self) -> usize {
        self.queues.iter().map(|queues| queues.unexpected.len()).sum()
    }

    /// Posts a receive that no unexpected message matches.
    #[inline(always)]
    pub(crate) fn post(&mut self, selector: Selector, buffer: R) {
        self.posted(selector.queue).push(selector.pattern(), buffer);
    }

    /// The receive that takes a message: the oldest that matches, or what is carved from it.
    #[inline]
    pub(crate) fn take_posted(&mut self, queue: Queue, message: &Envelope) -> Option<R> {
        let posted = self.posted(queue);
        if posted.is_empty() {
            return None;
        }
        posted.take(message.tag, &message.source, |buffer| buffer.carve(message.len))
    }

    /// Queues a message for a later receive, and returns what it takes of the budget.
    #[inline(always)]
    pub(crate) fn push_unexpected(&mut self, queue: Queue, message: Claim) -> usize {
        let Claim { envelope: Envelope { source, tag, data, len }, connection, body } = message;
        let (cost, arrival) = (body.cost(), Arrival { data, len, connection, body });
        self.queues[queue as usize].unexpected.push(tag, source, arrival);
        self.budget.hold(cost);
        cost
    }

    pub(crate) fn peek(&mut self, selector: &Selector) -> Option<Envelope> {
        let unexpected = &mut self.queues[selector.queue as usize].unexpected;
        let &(tag, source, Arrival { data, len, .. }) = unexpected.peek(&selector.pattern())?;
        Some(Envelope { source, tag, data, len })
    }

    #[inline(always)]
    pub(crate) fn claim(&mut self, selector: &Selector) -> Option<Claim> {
        let unexpected = &mut self.queues[selector.queue as usize].unexpected;
        let (tag, source, arrival) = unexpected.take(&selector.pattern())?;
        let Arrival { data, len, connection, body } = arrival;
        Some(Claim { envelope: Envelope { source, tag, data, len }, connection, body })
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
