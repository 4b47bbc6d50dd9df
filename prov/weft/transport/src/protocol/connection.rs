//! One channel to a peer, and the operations that are under way on it.

use std::collections::VecDeque;

use super::answer::Answer;
use super::flow::{Inflow, Outflow, Pressure};
use super::rendezvous::{Inbound, Outbound};
use super::rma::initiator::Awaited;
use super::rma::target::Serving;
use super::send::Queued;
use super::wire::{Flow, Header, MAX_EAGER, Opcode};
use crate::link::api::{Channel, CompletionToken, Full};
use crate::table::Key;
use crate::{Address, Completions, Counters, Error, Level, RecvBuffer, Rma, SendBuffer};

/// The most frames streamed to one peer while others wait.
pub(super) const BURST: usize = 16;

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

pub(super) struct Connection<C, S, R> {
    pub(super) channel: C,
    pub(super) key: Key,
    pub(super) peer: Address,
    /// What its messages come from: the peer, or the alias that it gave.
    pub(super) source: Address,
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
    pub(super) answers: VecDeque<Answer<R>>,
    /// Sends that found no room or no credit, in order.
    pub(super) backlog: VecDeque<Queued<S, R>>,
    /// Sends that are written, but short of their completion level, with the keys of their offers.
    pub(super) unacknowledged: VecDeque<(CompletionToken, Option<Key>, S)>,
    pub(super) outbound: Outbound<S>,
    pub(super) inbound: Inbound<R>,
    pub(super) awaited: Awaited<S, R>,
    /// The write whose bytes are arriving.
    pub(super) serving: Option<Serving>,
    /// The chunks of reads and writes since the start of the latest flush.
    burst: usize,
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    pub(super) fn new(channel: C, key: Key, peer: Address, primary: bool) -> Self {
        debug_assert!(MAX_EAGER <= channel.capabilities().max_eager);
        Self {
            channel,
            key,
            peer,
            source: peer,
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
            awaited: Awaited::default(),
            serving: None,
            burst: 0,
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

    /// Completes a send whose last byte is written, now or when its token falls due.
    #[inline]
    pub(super) fn written(
        &mut self,
        buffer: S,
        token: Option<CompletionToken>,
        offer: Option<Key>,
        cq: &mut impl Completions<S, R>,
    ) {
        match token {
            None => cq.sent(buffer, Ok(())),
            Some(token) => {
                self.unacknowledged.push_back((token, offer, buffer));
                self.output = Output::Ready;
            }
        }
    }

    /// Writes what waits, and completes what is acknowledged. Returns whether anything moved.
    pub(super) fn flush(&mut self, pressure: Pressure, cq: &mut impl Completions<S, R>) -> bool {
        let before = self.waiting();
        self.burst = 0;
        self.reap(cq);
        // Credit comes after answers, so a peer that does not read cannot make them pile up.
        let answered = self.write_answers(cq).and_then(|()| self.write_grant(pressure)).is_ok();
        let moved = (self.waiting() < before) | self.write_backlog(cq) | self.write_streams(cq);
        let moved = moved || self.burst > 0;
        self.output = match answered && self.waiting() == 0 && !self.outbound.streaming() {
            true => Output::Idle,
            false if moved => Output::Ready,
            false => Output::Blocked,
        };
        moved
    }

    /// Whether every operation that has left the backlog is complete.
    pub(super) fn is_settled(&self) -> bool {
        self.unacknowledged.is_empty() && self.outbound.is_empty() && self.awaited.queue.is_empty()
    }

    fn waiting(&self) -> usize {
        self.answers.len() + self.backlog.len() + self.unacknowledged.len() + self.inbound.fetches()
    }

    fn reap(&mut self, cq: &mut impl Completions<S, R>) {
        if self.inbound.fetches() > 0 {
            self.reap_fetches();
        }
        while self.unacknowledged.front().is_some_and(|sent| self.channel.is_complete(sent.0))
            && let Some((.., buffer)) = self.unacknowledged.pop_front()
        {
            cq.sent(buffer, Ok(()));
        }
    }

    /// Writes a frame that no send waits on.
    #[inline]
    pub(super) fn write_frame(&mut self, header: Header, payload: &[u8]) -> Result<(), Full> {
        self.channel.write(header, payload, Level::Inject).map(drop)
    }

    /// Writes the start of `run` as a `Data` frame, and says how much. Others get a turn in between.
    pub(super) fn write_chunk(&mut self, flow: Flow, run: &[u8]) -> Result<usize, Full> {
        if self.burst == BURST {
            return Err(Full);
        }
        let len = run.len().min(self.channel.chunk());
        self.write_frame(Header::data(flow, 0, len), &run[..len])?;
        self.burst += 1;
        Ok(len)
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
        let written = self.unacknowledged.into_iter().map(|(.., buffer)| buffer);
        let mut sends: Vec<_> = written.chain(self.outbound.drain()).collect();
        let mut accesses = Vec::from(self.awaited.queue);
        for queued in self.backlog {
            match queued {
                Queued::Message { buffer, .. } => sends.push(buffer),
                Queued::Rma(request) => accesses.push(request.rma),
                Queued::Fence | Queued::Alias(_) => {}
            }
        }
        (self.channel, Unfinished { sends, accesses, receives: self.inbound.drain().collect() })
    }
}

/// The buffers that a connection leaves. Its peer may read them until the channel is closed.
pub(super) struct Unfinished<S, R> {
    sends: Vec<S>,
    accesses: Vec<Rma<S, R>>,
    receives: Vec<R>,
}

impl<S: SendBuffer, R: RecvBuffer> Unfinished<S, R> {
    /// Returns whether any of the operations was this side's to start.
    pub(super) fn fail(self, error: Error, cq: &mut impl Completions<S, R>) -> bool {
        let any = !self.sends.is_empty() || !self.accesses.is_empty();
        self.sends.into_iter().for_each(|buffer| cq.sent(buffer, Err(error)));
        self.accesses.into_iter().for_each(|rma| rma.end(Err(error), cq));
        self.receives.into_iter().for_each(|buffer| cq.received(buffer, Err(error)));
        any
    }
}
