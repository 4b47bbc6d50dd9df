//! One channel to a peer, and the operations that are under way on it.

use std::collections::VecDeque;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::flow::{Inflow, Outflow, Pressure};
use super::link::{Channel, Full, Receipt};
use super::rendezvous::{Inbound, Outbound};
use super::send::Queued;
use super::table::Key;
use super::wire::{Header, Opcode};
use crate::{Address, Completions, Counters, Envelope, Level, RecvBuffer, SendBuffer};

/// How the engine learns of a connection's news.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Watch {
    Polled,
    /// Parked, but polled until the link is sure to report.
    Parking,
    Parked,
}

/// What [`Connection::flush`] would find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Output {
    Idle,
    /// Something that may move at once.
    Ready,
    /// Only what waits for the peer.
    Blocked,
}

/// An answer to the peer. Answers need no credit, and go ahead of messages.
pub(super) enum Answer<R> {
    Cts {
        offer: u64,
        key: Key,
        wanted: usize,
    },
    /// The receive completes only once this is written, since its program may then close at once.
    Done {
        offer: u64,
        receive: Option<(R, Envelope)>,
    },
    Reply {
        header: Header,
        payload: Vec<u8>,
    },
}

pub(super) struct Connection<C, S, R> {
    pub(super) channel: C,
    pub(super) key: Key,
    pub(super) peer: Address,
    /// Whether it carries our messages to the peer.
    pub(super) primary: bool,
    pub(super) watch: Watch,
    /// The sweeps since the last frame in either direction.
    pub(super) quiet: u8,
    /// Whether a frame has arrived since the last probe.
    pub(super) heard: bool,
    pub(super) output: Output,
    pub(super) inflow: Inflow,
    pub(super) outflow: Outflow,
    pub(super) counters: Counters,
    answers: VecDeque<Answer<R>>,
    /// Sends that found no room or no credit, in order.
    pub(super) backlog: VecDeque<Queued<S>>,
    /// Sends that are written, but short of their completion level.
    unacknowledged: VecDeque<(Receipt, S)>,
    pub(super) outbound: Outbound<S>,
    pub(super) inbound: Inbound<R>,
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    pub(super) fn new(channel: C, key: Key, peer: Address, primary: bool) -> Self {
        Self {
            channel,
            key,
            peer,
            primary,
            watch: Watch::Polled,
            quiet: 0,
            heard: true,
            output: Output::Idle,
            inflow: Inflow::new(),
            outflow: Outflow::new(),
            counters: Counters::default(),
            answers: VecDeque::new(),
            backlog: VecDeque::new(),
            unacknowledged: VecDeque::new(),
            outbound: Outbound::default(),
            inbound: Inbound::default(),
        }
    }

    /// Has the engine poll this connection.
    #[inline]
    pub(super) fn wake(&mut self, polled: &mut Vec<Key>) {
        self.quiet = 0;
        if self.watch == Watch::Parked {
            polled.push(self.key);
        }
        self.unpark();
    }

    /// The same, for a connection that is in the engine's list already.
    #[inline]
    pub(super) fn unpark(&mut self) {
        if self.watch != Watch::Polled {
            self.watch = Watch::Polled;
            self.channel.unpark();
        }
    }

    /// Completes a send whose last byte is written, now or when its receipt falls due.
    #[inline]
    pub(super) fn written(
        &mut self,
        buffer: S,
        receipt: Option<Receipt>,
        cq: &mut impl Completions<S, R>,
    ) {
        match receipt {
            None => cq.sent(buffer, Ok(())),
            Some(receipt) => {
                self.unacknowledged.push_back((receipt, buffer));
                self.output = Output::Ready;
            }
        }
    }

    pub(super) fn answer(&mut self, answer: Answer<R>, cq: &mut impl Completions<S, R>) {
        self.answers.push_back(answer);
        if self.write_answers(cq).is_err() {
            self.output = Output::Ready;
        }
    }

    /// Writes what waits, and completes what is acknowledged. Returns whether anything moved.
    pub(super) fn flush(&mut self, pressure: Pressure, cq: &mut impl Completions<S, R>) -> bool {
        let before = self.waiting();
        self.reap(cq);
        // Credit comes after answers, so a peer that does not read cannot make them pile up.
        let answered = self.write_answers(cq).and_then(|()| self.write_grant(pressure)).is_ok();
        let moved = (self.waiting() < before) | self.write_backlog(cq) | self.write_streams(cq);
        self.output = match answered && self.waiting() == 0 && !self.outbound.streaming() {
            true => Output::Idle,
            false if moved => Output::Ready,
            false => Output::Blocked,
        };
        moved
    }

    fn waiting(&self) -> usize {
        self.answers.len() + self.backlog.len() + self.unacknowledged.len()
    }

    fn reap(&mut self, cq: &mut impl Completions<S, R>) {
        while self.unacknowledged.front().is_some_and(|(receipt, _)| self.channel.reached(*receipt))
            && let Some((_, buffer)) = self.unacknowledged.pop_front()
        {
            cq.sent(buffer, Ok(()));
        }
    }

    /// Writes a frame that no send waits on.
    #[inline]
    pub(super) fn write_frame(&mut self, header: Header, payload: &[u8]) -> Result<(), Full> {
        self.channel.write(header, payload, Level::Inject).map(drop)
    }

    pub(super) fn write_answers(&mut self, cq: &mut impl Completions<S, R>) -> Result<(), Full> {
        while let Some(answer) = self.answers.front() {
            let number;
            let (header, payload) = match answer {
                Answer::Cts { offer, key, wanted } => {
                    number = U64::new(*wanted as u64);
                    let args = [*offer, key.to_bits()];
                    (Header::new(Opcode::Cts, 0, args, size_of::<U64>()), number.as_bytes())
                }
                Answer::Done { offer, .. } => {
                    (Header::new(Opcode::Done, 0, [*offer, 0], 0), &[][..])
                }
                Answer::Reply { header, payload } => (*header, &payload[..]),
            };
            self.channel.write(header, payload, Level::Inject)?;
            self.answers.pop_front().into_iter().for_each(|answer| answer.complete(cq));
        }
        Ok(())
    }

    fn write_grant(&mut self, pressure: Pressure) -> Result<(), Full> {
        if let Some(grant) = self.inflow.due(pressure) {
            let args = [grant.credit as u64, u64::from(grant.eager)];
            self.write_frame(Header::new(Opcode::Credit, 0, args, 0), &[])?;
            self.inflow.granted(grant);
        }
        Ok(())
    }

    /// Takes the connection apart, completing the operations that needed nothing more of it.
    pub(super) fn dismantle(mut self, cq: &mut impl Completions<S, R>) -> (C, Unfinished<S, R>) {
        self.reap(cq);
        self.answers.drain(..).for_each(|answer| answer.complete(cq));
        let written = self.unacknowledged.into_iter().map(|(_, buffer)| buffer);
        let queued = self.backlog.into_iter().map(|queued| queued.buffer);
        let sends = written.chain(self.outbound.drain()).chain(queued).collect();
        (self.channel, Unfinished { sends, receives: self.inbound.drain().collect() })
    }
}

/// The buffers that a connection leaves. Its peer may read them until the channel is closed.
pub(super) struct Unfinished<S, R> {
    pub(super) sends: Vec<S>,
    pub(super) receives: Vec<R>,
}

impl<R> Answer<R> {
    fn complete<S>(self, cq: &mut impl Completions<S, R>) {
        if let Self::Done { receive: Some((buffer, envelope)), .. } = self {
            cq.received(buffer, Ok(&envelope));
        }
    }
}
