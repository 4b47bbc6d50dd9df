//! Long eager messages. Where a kernel moves the bytes, a message that fits its send buffer is
//! written at once, as one streamed frame, and travels while its sender computes.
//!
//! Up to [`MAX_UNANSWERED`] it is like any eager message: it costs credit, and nothing answers it. A
//! longer one is an RTS with the bytes attached, whose send completes by `Done`. If that finds no
//! receive and no room in the budget, the bytes are dropped, and it goes on as a rendezvous.

use weft_limits::memory;
use zerocopy::little_endian::U64;
use zerocopy::{FromZeros, IntoBytes};

use super::io::{FrameIo, Next};
use super::rndv::{self, Match};
use crate::buffer::{Prefixed, scatter};
use crate::link::api::{Channel, CompletionToken, Full, Violation};
use crate::matching::{Body, Matcher};
use crate::wire::{Header, MAX_EAGER, MAX_UNANSWERED, Rts};
use crate::{Completions, Envelope, Label, Level, Queue, RecvBuffer, SendBuffer};

/// The payload begins with the sender's key, which means nothing if it wants no answer.
const KEY: usize = size_of::<U64>();

/// An unexpected message's buffer is touched this far ahead of the bytes that have arrived.
const STRIDE: usize = 256 << 10;

/// Whether a message of `len` bytes can be written now, in this way.
pub(super) fn suits<C: Channel, S, R>(io: &mut FrameIo<C, S, R>, len: usize) -> bool {
    (MAX_EAGER + 1..=io.thresholds.max_long_eager).contains(&len)
        && io.tx_credit.allows_eager(len)
        && io.channel.takes_at_once(KEY + len)
}

/// Sends a message that [suits](suits), or gives its buffer back for want of credit or room.
#[inline(never)]
pub(super) fn send<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    rndv: &mut rndv::Sender<S>,
    (label, level): (Label, Level),
    buffer: S,
    cq: &mut impl Completions<S, R>,
) -> Result<(), S> {
    if buffer.size() <= MAX_UNANSWERED && level != Level::Match {
        let Ok(token) = write(io, &label, None, &buffer, level) else { return Err(buffer) };
        io.written(buffer, token, cq);
    } else if write(io, &label, Some(rndv.next_key()), &buffer, Level::Inject).is_ok() {
        rndv.await_answer(buffer, level);
    } else {
        return Err(buffer);
    }
    Ok(())
}

fn write<C: Channel, S: SendBuffer, R>(
    io: &mut FrameIo<C, S, R>,
    label: &Label,
    key: Option<u64>,
    buffer: &S,
    level: Level,
) -> Result<Option<CompletionToken>, Full> {
    let len = buffer.size();
    let cost = if key.is_some() { 0 } else { len };
    if !io.tx_credit.covers(cost) {
        return Err(Full);
    }
    let header = Header::long_eager(label, key.is_some(), KEY + len);
    let key = U64::new(key.unwrap_or(0));
    let token = io.channel.write(header, &Prefixed(key.as_bytes(), buffer), level)?;
    io.tx_credit.spend(cost);
    io.counters.count_sent(len);
    Ok(token)
}

/// Where the bytes of a message go.
enum Sink<R> {
    Receive(R),
    Unexpected(Vec<u8>),
    Nowhere,
}

struct Arrival<R> {
    queue: Queue,
    envelope: Envelope,
    wants_answer: bool,
    key: U64,
    /// The bytes of the payload that are read.
    done: usize,
    sink: Sink<R>,
}

/// The long eager message that is arriving from one peer.
pub(crate) struct Receiver<R>(Option<Box<Arrival<R>>>);

impl<R: RecvBuffer> Receiver<R> {
    pub(crate) fn new() -> Self {
        Self(None)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.0.is_none()
    }

    /// Handles what has arrived of a `LongEager` frame. Returns the rendezvous that it has become, if
    /// that has a receive already.
    #[inline(never)]
    pub(crate) fn on_frame<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        matcher: &mut Matcher<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(Next, Option<Match<R>>), Violation> {
        let mut arrival = match self.0.take() {
            Some(arrival) => *arrival,
            None => match Arrival::begin(io, header, matcher)? {
                Some(arrival) => arrival,
                None => return Ok((Next::Defer, None)),
            },
        };
        if !arrival.read(&mut io.channel) {
            self.0 = Some(Box::new(arrival));
            return Ok((Next::Stall, None));
        }
        // Since it began, other messages may have taken its place in the unexpected queue.
        if !matches!(arrival.sink, Sink::Receive(_))
            && !matcher.admit_message(header, &arrival.envelope.source)
        {
            self.0 = Some(Box::new(arrival));
            return Ok((Next::Defer, None));
        }
        let queue = arrival.queue;
        let matched = arrival.end(io, matcher, cq);
        let is_last = matcher.posted(queue).is_empty();
        Ok((if is_last { Next::Pause } else { Next::Release }, matched))
    }

    /// The bytes that it has [set aside](Matcher::arriving).
    pub(crate) fn reserved(&self) -> usize {
        match self.0.as_deref() {
            Some(Arrival { sink: Sink::Unexpected(_), envelope, .. }) => envelope.len,
            _ => 0,
        }
    }

    /// The buffer of the unfinished receive.
    pub(crate) fn finish(self) -> Option<R> {
        let Sink::Receive(buffer) = self.0?.sink else { return None };
        Some(buffer)
    }
}

impl<R: RecvBuffer> Arrival<R> {
    /// Gives `None` if the message must be kept, and there is no memory for that now.
    fn begin<C: Channel, S>(
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        matcher: &mut Matcher<R>,
    ) -> Result<Option<Self>, Violation> {
        io.rx_credit.check()?;
        let wants_answer = header.wants_answer();
        let len =
            header.len().checked_sub(KEY).filter(|&len| wants_answer || len <= MAX_UNANSWERED);
        let len = len.ok_or(Violation("a long eager message has an impossible length"))?;
        let (queue, envelope) = (header.queue(), header.envelope(io.sender.address, len));
        if !matcher.admit_message(header, &envelope.source) {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        let sink = if let Some(buffer) = matcher.take_posted(queue, &envelope) {
            Sink::Receive(buffer)
        } else if wants_answer && !matcher.budget.has_room(matcher.arriving + len) {
            Sink::Nowhere
        } else if memory::grow(|| bytes.try_reserve_exact(len)).is_ok() {
            matcher.arriving += len;
            Sink::Unexpected(bytes)
        } else if wants_answer {
            Sink::Nowhere
        } else {
            return Ok(None);
        };
        // An error here would lose the receive, so an overdraft shows at the next frame.
        io.rx_credit.charge_batch(1, if wants_answer { 0 } else { len });
        io.counters.count_received(1, len);
        Ok(Some(Self { queue, envelope, wants_answer, key: U64::ZERO, done: 0, sink }))
    }

    /// Reads what has arrived. Returns whether that was all.
    fn read(&mut self, channel: &mut impl Channel) -> bool {
        let len = self.envelope.len;
        while self.done < KEY + len {
            let (count, wanted) = match (self.done.checked_sub(KEY), &mut self.sink) {
                (None, _) => {
                    (channel.read(&mut self.key.as_mut_bytes()[self.done..]), KEY - self.done)
                }
                (Some(at), Sink::Receive(buffer)) if at < buffer.capacity() => {
                    let end = len.min(buffer.capacity());
                    (scatter(buffer, at, end, |_, run| channel.read(run)) - at, end - at)
                }
                (Some(at), Sink::Unexpected(bytes)) => {
                    bytes.resize(len.min(at + STRIDE), 0);
                    (channel.read(&mut bytes[at..]), bytes.len() - at)
                }
                (Some(at), _) => {
                    let room = &mut [0; 2048][..(len - at).min(2048)];
                    (channel.read(room), room.len())
                }
            };
            self.done += count;
            if count < wanted {
                return false;
            }
        }
        true
    }

    fn end<C: Channel, S: SendBuffer>(
        self,
        io: &mut FrameIo<C, S, R>,
        matcher: &mut Matcher<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Option<Match<R>> {
        let (queue, envelope) = (self.queue, self.envelope);
        let answer = self.wants_answer.then_some(self.key.get());
        // A receive may have been posted since the message began.
        match self.sink {
            Sink::Receive(buffer) => complete(io, answer, buffer, envelope, cq),
            Sink::Unexpected(bytes) => {
                matcher.arriving -= envelope.len;
                if let Some(mut buffer) = matcher.take_posted(queue, &envelope) {
                    super::eager::copy_unexpected(&bytes, &envelope, &mut buffer);
                    complete(io, answer, buffer, envelope, cq);
                } else {
                    io.keep_unexpected(matcher, queue, envelope, Body::Long(bytes.into(), answer));
                }
            }
            Sink::Nowhere => {
                let len = U64::new(envelope.len as u64);
                let rts = Rts { len, key: self.key, ..Rts::new_zeroed() };
                match matcher.take_posted(queue, &envelope) {
                    Some(buffer) => return Some(Match { rts, envelope, buffer }),
                    None => io.keep_unexpected(matcher, queue, envelope, Body::Rts(rts)),
                }
            }
        }
        None
    }
}

/// Completes a receive that has its bytes. `answer` is the sender's key, if it waits for `Done`.
pub(crate) fn complete<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    answer: Option<u64>,
    buffer: R,
    envelope: Envelope,
    cq: &mut impl Completions<S, R>,
) {
    let Some(key) = answer else { return io.received(buffer, &envelope, cq) };
    io.queue_done(Header::done(key), buffer, envelope);
    io.try_write_responses(cq);
}
