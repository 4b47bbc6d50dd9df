//! What every protocol borrows from its connection: the channel, the credit, and the frames and
//! completions that have to wait for the peer.

use std::collections::VecDeque;

use zerocopy::{FromBytes, IntoBytes};

use super::flow::{RxCredit, TxCredit};
use super::order::{RecvOrder, Turn};
use super::region::RegionCopy;
use crate::config::Thresholds;
use crate::link::api::{Channel, CompletionToken, Full, LinkFlags, Violation};
use crate::matching::{Body, Claim, Matcher, Pressure};
use crate::table::Key;
use crate::wire::{DataKind, Header, MAX_EAGER, Opcode, Status};
use crate::{
    Address, Completions, Counters, Envelope, Error, Level, MemoryKind, Queue, RecvBuffer,
    SendBuffer, Sender,
};

/// The most `Data` frames that one flush writes of a transfer, so that other peers get their turn.
pub(super) const BURST: usize = 16;

/// The length of a read's last frame, if a longer one was refused.
const TAIL: usize = 1 << 10;

/// Whether a connection has work for its next flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Output {
    Idle,
    /// None, but it has further rails, which only a flush reads.
    Watching,
    /// Something may move at once.
    Ready,
    /// All that is left waits for the peer.
    Blocked,
}

/// What a frame's handler tells the loop that reads the channel.
#[derive(PartialEq, Eq)]
pub(crate) enum Next {
    Continue,
    /// The frame was long, so its sender should have the room back at once.
    Release,
    /// The batch should end here, as when a message has taken the last posted receive. In a
    /// ping-pong, looking for another frame would only delay the completion by a cache miss. In a
    /// flood, that frame can wait in the channel for its receive, which saves a copy.
    Pause,
    /// The rest of the frame has yet to arrive.
    Stall,
    /// There is no memory for the frame, so it stays in its channel.
    Defer,
}

/// Responses need no credit, go ahead of the send backlog, and keep their order.
enum Response<R> {
    Frame(Header, Vec<u8>),
    /// The receive completes only once its `Done` is written, since the program may then close.
    Done(Header, R, Envelope),
    Ack {
        count: u64,
        status: Status,
    },
    /// The bytes of a long remote read.
    Read(RegionCopy),
}

/// A send that is written, but has yet to reach its completion level.
struct Unacked<S> {
    token: CompletionToken,
    buffer: S,
}

/// Reads the payload of a frame whose payload is a `T`.
pub(super) fn read_payload<T: FromBytes + IntoBytes>(
    channel: &mut impl Channel,
    header: &Header,
) -> Result<T, Violation> {
    if header.len() != size_of::<T>() {
        return Err(Violation("a frame has the wrong length"));
    }
    let mut payload = T::new_zeroed();
    channel.read(payload.as_mut_bytes());
    Ok(payload)
}

pub(crate) struct FrameIo<C, S, R> {
    pub(crate) channel: C,
    /// The connection's key.
    pub(crate) key: Key,
    /// The source of the messages that arrive: the peer, or the alias that it gave.
    pub(crate) sender: Sender,
    /// The queue of the latest eager message, which the fast path expects of the next.
    pub(super) latest_queue: Queue,
    pub(crate) tx_credit: TxCredit,
    pub(crate) rx_credit: RxCredit,
    pub(crate) counters: Counters,
    pub(crate) output: Output,
    pub(crate) thresholds: Thresholds,
    /// Whether this side has further rails, and so stripes the long transfers that it starts.
    pub(super) stripes: bool,
    pub(crate) order: RecvOrder<R>,
    responses: VecDeque<Response<R>>,
    unacked: VecDeque<Unacked<S>>,
    /// The chunks of remote reads and writes since the start of the latest flush.
    pub(crate) burst: usize,
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> FrameIo<C, S, R> {
    pub(crate) fn new(channel: C, key: Key, peer: Address, thresholds: Thresholds) -> Self {
        Self {
            channel,
            key,
            sender: Sender::new(peer),
            latest_queue: Queue::Tagged,
            tx_credit: TxCredit::new(),
            rx_credit: RxCredit::new(),
            counters: Counters::default(),
            output: Output::Idle,
            thresholds,
            stripes: false,
            order: RecvOrder::new(),
            responses: VecDeque::new(),
            unacked: VecDeque::new(),
            burst: 0,
        }
    }

    /// Whether to stripe a transfer that we start.
    pub(super) fn suits_striping(&self, len: usize, memory: MemoryKind) -> bool {
        self.stripes
            && len >= self.thresholds.min_stripe
            && len > MAX_EAGER
            && memory == MemoryKind::Host
    }

    pub(crate) fn read_payload<T: FromBytes + IntoBytes>(
        &mut self,
        header: &Header,
    ) -> Result<T, Violation> {
        read_payload(&mut self.channel, header)
    }

    /// Queues a message that matched no receive, on its sender's account. An eager one's payload is
    /// read straight into the queue.
    #[inline(always)]
    pub(super) fn keep_unexpected(
        &mut self,
        matcher: &mut Matcher<R>,
        queue: Queue,
        envelope: Envelope,
        body: Body,
    ) {
        matcher.budget.hold(body.cost());
        self.rx_credit.hold(body.cost(), &matcher.budget, &self.sender.address);
        let message = Claim { envelope, connection: self.key, body };
        if let Body::Eager(block) = matcher.push_unexpected(queue, message) {
            self.channel.read(&mut block[..envelope.len]);
        }
    }

    /// Completes a receive that holds one of this connection's messages.
    #[inline(always)]
    pub(crate) fn received(
        &mut self,
        buffer: R,
        envelope: &Envelope,
        cq: &mut impl Completions<S, R>,
    ) {
        if self.order.is_holding() {
            return self.order.hold(buffer, *envelope);
        }
        cq.received_from(buffer, &mut self.sender, envelope.tag, envelope.data, envelope.len);
    }

    /// Notes that a long receive is whole. If it is silent, completes those that waited for it.
    pub(super) fn end_turn(&mut self, turn: Option<Turn>, cq: &mut impl Completions<S, R>) {
        let Some(turn) = turn else { return };
        self.order.finish(turn);
        while let Some((buffer, Envelope { tag, data, len, .. })) = self.order.release() {
            cq.received_from(buffer, &mut self.sender, tag, data, len);
        }
    }

    /// Writes a frame on which no send's completion waits.
    #[inline]
    pub(super) fn write(&mut self, header: Header, payload: &[u8]) -> Result<(), Full> {
        self.channel.write(header, payload, Level::Inject).map(drop)
    }

    /// The same for a frame that costs credit. The backlog must be empty, or it would be overtaken.
    #[inline]
    pub(crate) fn inject(&mut self, header: Header, payload: &[u8]) -> Result<(), Error> {
        if !self.tx_credit.covers(payload.len()) || self.write(header, payload).is_err() {
            return Err(Error::Busy);
        }
        self.tx_credit.spend(payload.len());
        Ok(())
    }

    /// Writes the start of `run` as a `Data` frame that completes nothing, and returns its length.
    pub(super) fn write_chunk(&mut self, kind: DataKind, run: &[u8]) -> Result<usize, Full> {
        if self.burst == BURST {
            return Err(Full);
        }
        let len = run.len().min(self.channel.chunk());
        self.write(Header::data(kind, 0, len).with(LinkFlags::EXPENDABLE), &run[..len])?;
        self.burst += 1;
        Ok(len)
    }

    /// The same for the response to a read, of which `left` bytes remain. The program hears of the
    /// read once its last frame is written, and may then close. So that frame is not expendable,
    /// and is cut short if the link would not vouch for a long one.
    fn write_read_chunk(&mut self, run: &[u8], left: usize) -> Result<usize, Full> {
        let is_last = run.len() == left && left <= self.channel.chunk();
        if is_last && self.write(Header::data(DataKind::Response, 0, left), run).is_ok() {
            self.burst = BURST.min(self.burst + 1);
            return Ok(left);
        }
        match if run.len() == left { left.saturating_sub(TAIL) } else { run.len() } {
            0 => Err(Full),
            len => self.write_chunk(DataKind::Response, &run[..len]),
        }
    }

    /// Gives the peer the credit that it is owed.
    pub(crate) fn write_grant(&mut self, pressure: Pressure) -> Result<(), Full> {
        if let Some(grant) = self.rx_credit.due(pressure) {
            self.write(grant.header(), &[])?;
            self.rx_credit.granted(grant);
        }
        Ok(())
    }

    /// Completes a send whose last byte is written: now, or when its token is complete.
    #[inline]
    pub(super) fn written(
        &mut self,
        buffer: S,
        token: Option<CompletionToken>,
        cq: &mut impl Completions<S, R>,
    ) {
        match token {
            None => cq.sent(buffer, Ok(())),
            Some(token) => {
                self.unacked.push_back(Unacked { token, buffer });
                self.output = Output::Ready;
            }
        }
    }

    /// Completes the sends that have reached their level.
    pub(crate) fn complete_sends(&mut self, cq: &mut impl Completions<S, R>) {
        while self.unacked.front().is_some_and(|send| self.channel.is_complete(send.token))
            && let Some(send) = self.unacked.pop_front()
        {
            cq.sent(send.buffer, Ok(()));
        }
    }

    pub(crate) fn has_unacked(&self) -> bool {
        !self.unacked.is_empty()
    }

    /// The number of responses and sends that wait here.
    pub(crate) fn waiting(&self) -> usize {
        self.responses.len() + self.unacked.len()
    }

    /// Responds with a frame, which is copied only if it has to wait.
    pub(crate) fn respond(
        &mut self,
        header: Header,
        payload: &[u8],
        cq: &mut impl Completions<S, R>,
    ) {
        if self.write_responses(cq).and_then(|()| self.write(header, payload)).is_err() {
            self.queue(header, payload);
        }
    }

    /// Leaves a frame to the next flush.
    pub(super) fn queue(&mut self, header: Header, payload: &[u8]) {
        self.responses.push_back(Response::Frame(header, payload.to_vec()));
        self.output = Output::Ready;
    }

    /// Queues a `Done` frame, and the receive that completes once it is written.
    pub(super) fn queue_done(&mut self, header: Header, buffer: R, envelope: Envelope) {
        self.responses.push_back(Response::Done(header, buffer, envelope));
    }

    /// Responds with the bytes of a long remote read, which are read as the channel has room.
    pub(super) fn respond_read(&mut self, read: RegionCopy, cq: &mut impl Completions<S, R>) {
        self.responses.push_back(Response::Read(read));
        self.try_write_responses(cq);
    }

    /// Acknowledges an RMA request at the end of this poll, so that one frame serves a whole batch.
    pub(super) fn acknowledge(&mut self, status: Status) {
        match self.responses.back_mut() {
            Some(Response::Ack { count, status: same }) if *same == status => *count += 1,
            _ => self.responses.push_back(Response::Ack { count: 1, status }),
        }
        self.output = Output::Ready;
    }

    /// Writes the queued responses, and leaves those that find no room to the next flush.
    pub(super) fn try_write_responses(&mut self, cq: &mut impl Completions<S, R>) {
        if self.write_responses(cq).is_err() {
            self.output = Output::Ready;
        }
    }

    pub(crate) fn write_responses(&mut self, cq: &mut impl Completions<S, R>) -> Result<(), Full> {
        while let Some(mut response) = self.responses.pop_front() {
            if let Err(full) = self.write_response(&mut response, cq) {
                self.responses.push_front(response);
                return Err(full);
            }
            self.complete_response(response, cq);
        }
        Ok(())
    }

    fn write_response(
        &mut self,
        response: &mut Response<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Full> {
        match response {
            Response::Frame(header, payload) => self.write(*header, payload),
            Response::Done(header, ..) => self.write(*header, &[]),
            Response::Ack { count, status } => {
                self.write(Header::new(Opcode::Ack, 0, [*count, *status as u64], 0), &[])
            }
            Response::Read(read) => {
                while let Some(run) = read.readable(cq.memory()) {
                    read.done += self.write_read_chunk(run, read.len - read.done)?;
                }
                let status = read.finish(cq.memory());
                if status == Status::Done {
                    return Ok(());
                }
                *response = Response::Ack { count: 1, status };
                self.write_response(response, cq)
            }
        }
    }

    fn complete_response(&mut self, response: Response<R>, cq: &mut impl Completions<S, R>) {
        if let Response::Done(_, buffer, envelope) = response {
            self.received(buffer, &envelope, cq);
        }
    }

    /// Whether a response has yet to read from a region.
    pub(crate) fn is_serving_read(&self) -> bool {
        self.responses.iter().any(|response| matches!(response, Response::Read(_)))
    }

    /// Writes the disconnect message. It acknowledges the writes whose `Ack` found no room: our
    /// program may have seen them, so their initiator must not think them lost.
    pub(crate) fn write_disconnect(&mut self, duplicate: bool) -> Result<(), Full> {
        let done = self.responses.iter().map_while(|response| match response {
            &Response::Ack { count, status } => (status == Status::Done).then_some(count),
            Response::Read(_) => None,
            // Of the other frames, only `Data` answers a request.
            Response::Frame(header, _) | Response::Done(header, ..) => {
                (!header.is(Opcode::Data)).then_some(0)
            }
        });
        let acked = done.sum();
        self.channel.write_last(Header::new(Opcode::Disconnect, 0, [acked, duplicate.into()], 0))
    }

    /// Completes what needs nothing more of the channel. Returns that, the sends that are left, and the
    /// receives that are whole but wait for an earlier one.
    pub(crate) fn finish(
        mut self,
        cq: &mut impl Completions<S, R>,
    ) -> (C, Vec<S>, Vec<(R, Envelope)>) {
        self.complete_sends(cq);
        while let Some(response) = self.responses.pop_front() {
            self.complete_response(response, cq);
        }
        let sends = self.unacked.into_iter().map(|send| send.buffer).collect();
        (self.channel, sends, self.order.into_held())
    }
}
