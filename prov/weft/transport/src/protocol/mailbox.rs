//! Where messages and receives wait for each other.

use tracing::warn;

use super::flow::{self, Budget, Inflow, Pressure};
use super::matching::{Posted, Unexpected};
use super::pool::{Block, Pool};
use super::wire::Offer;
use crate::table::Key;
use crate::{Envelope, Queue, RecvBuffer};

/// What arrived of a message before its receive.
#[derive(Debug)]
pub(crate) enum Body {
    Payload(Block),
    Offer(Offer),
}

#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) connection: Key,
    pub(crate) body: Body,
}

impl Arrival {
    #[inline]
    pub(crate) fn cost(&self) -> usize {
        flow::cost(match &self.body {
            Body::Payload(block) => block.len(),
            Body::Offer(_) => 0,
        })
    }
}

/// A message that no receive can match any more. Its context must receive or discard it.
#[derive(Debug)]
#[must_use = "its sender may be waiting, and it counts against the budget"]
pub struct Claim {
    pub(crate) envelope: Envelope,
    pub(crate) arrival: Arrival,
}

impl Claim {
    /// What is known of the message.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }
}

pub(crate) struct MatchedQueue<R> {
    pub(crate) posted: Posted<R>,
    pub(crate) unexpected: Unexpected<Arrival>,
}

pub(crate) struct Mailbox<R> {
    pub(crate) queues: [MatchedQueue<R>; 2],
    pub(crate) budget: Budget,
    pub(crate) pool: Pool,
    /// Whether polls are too far apart for a stream to flow.
    pub(crate) crowded: bool,
    /// The connection of the latest offer to meet its receive.
    partner: Option<Key>,
    warned: bool,
}

impl<R> Mailbox<R> {
    pub(crate) fn new(budget: usize) -> Self {
        let queue =
            || MatchedQueue { posted: Posted::default(), unexpected: Unexpected::default() };
        let (budget, pool) = (Budget::new(budget), Pool::default());
        Self {
            queues: [queue(), queue()],
            budget,
            pool,
            crowded: false,
            partner: None,
            warned: false,
        }
    }

    #[inline]
    pub(crate) fn queue(&mut self, queue: Queue) -> &mut MatchedQueue<R> {
        &mut self.queues[queue as usize]
    }

    /// The receive that takes a message: the oldest that matches, or what is carved from it.
    #[inline]
    pub(crate) fn take_receive(&mut self, queue: Queue, message: &Envelope) -> Option<R>
    where
        R: RecvBuffer,
    {
        let posted = &mut self.queue(queue).posted;
        posted.take(message.tag, &message.source, |buffer| buffer.carve(message.len))
    }

    /// Whether the next long message on `connection` is better streamed than pulled.
    ///
    /// A stream pays between two sides that attend to each other. Among many, every processor has
    /// its own copying to do, and streams would touch a data area for each pair.
    pub(crate) fn streams_from(&mut self, connection: Key) -> bool {
        self.partner.replace(connection).is_none_or(|last| last == connection) && !self.crowded
    }

    /// Keeps a message for a later receive, on the account of its sender.
    #[inline]
    pub(crate) fn keep(
        &mut self,
        queue: Queue,
        envelope: Envelope,
        arrival: Arrival,
        from: &mut Inflow,
    ) {
        self.budget.hold(arrival.cost());
        from.held += arrival.cost();
        self.queue(queue).unexpected.push(envelope, arrival);
        match self.budget.pressure() {
            Pressure::Free => self.warned = false,
            pressure if !self.warned && from.stalled(pressure) => {
                self.warned = true;
                let (peer, cap) = (envelope.source, self.budget.cap());
                warn!("stalling {peer}: unexpected messages are past the cap of {cap} bytes");
            }
            _ => {}
        }
    }
}
