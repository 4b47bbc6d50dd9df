//! The eager protocol: a whole message in one frame, buffered by the receiver if it is unexpected.

use super::io::{FrameIo, Next};
use crate::buffer::{gather, scatter};
use crate::link::api::{Channel, Inline, LinkFlags, Violation};
use crate::matching::{Body, Matcher};
use crate::wire::{Header, MAX_EAGER, Opcode};
use crate::{Address, Completions, Envelope, Error, Label, Level, RecvBuffer, SendBuffer};

/// The fast path of [`inject`], which it may decline. There must be no backlog.
#[inline(always)]
pub(crate) fn inject_inline<C: Channel, S, R>(
    io: &mut FrameIo<C, S, R>,
    label: Label,
    payload: &[u8],
) -> bool {
    let (len, header) = (payload.len(), Header::labelled(Opcode::Eager, &label, payload.len()));
    let Some(channel) = io.channel.inline() else { return false };
    if !channel.has_inline_room(len) || !io.tx_credit.covers(len) {
        return false;
    }
    // The bookkeeping goes first, so that little has to stay in registers across the write.
    io.tx_credit.spend(len);
    io.counters.count_sent(len);
    channel.write_inline(header, payload);
    true
}

/// Sends a message that has no completion, now or not at all.
#[inline(always)]
pub(super) fn inject<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    label: Label,
    payload: &[u8],
) -> Result<(), Error> {
    io.inject(Header::labelled(Opcode::Eager, &label, payload.len()), payload)?;
    io.counters.count_sent(payload.len());
    Ok(())
}

/// Sends a message, or gives its buffer back for want of credit or room.
#[inline(always)]
pub(super) fn send<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    label: Label,
    buffer: S,
    level: Level,
    cq: &mut impl Completions<S, R>,
) -> Result<(), S> {
    let len = buffer.size();
    if !io.tx_credit.covers(len) {
        return Err(buffer);
    }
    let header = Header::labelled(Opcode::Eager, &label, len).with(LinkFlags::AWAITED);
    let Ok(token) = io.channel.write(header, &buffer, level) else { return Err(buffer) };
    io.tx_credit.spend(len);
    io.counters.count_sent(len);
    io.written(buffer, token, cq);
    Ok(())
}

/// Copies a message to ourselves straight into its receive, or gives its buffer back if none is posted.
#[inline(never)]
pub(crate) fn send_to_self<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    (Label { queue, tag, data }, source): (Label, Address),
    message: S,
    matcher: &mut Matcher<R>,
    cq: &mut impl Completions<S, R>,
) -> Result<(), S> {
    let envelope = Envelope { source, tag, data, len: message.size() };
    let Some(mut buffer) = matcher.take_posted(queue, &envelope) else { return Err(message) };
    let fits = envelope.len.min(buffer.capacity());
    gather(&message, |start, run| {
        scatter(&mut buffer, start, fits.min(start + run.len()), |at, room| {
            room.copy_from_slice(&run[at - start..][..room.len()]);
            room.len()
        });
    });
    io.counters.count_sent(envelope.len);
    io.counters.count_received(1, envelope.len);
    cq.sent(message, Ok(()));
    cq.received(buffer, Ok(&envelope));
    Ok(())
}

/// The fast path of [`on_eager`]: it takes frames for as long as each is inline, and fits the oldest
/// posted receive. With no receive left it looks no further, as after [`Next::Pause`]. Credit and
/// statistics are counted once for the batch. Returns whether there was any such frame.
#[inline(always)]
pub(crate) fn receive_inline<C: Channel, S, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    matcher: &mut Matcher<R>,
    cq: &mut impl Completions<S, R>,
) -> bool {
    // Setting up the loop costs half as much as a message, so one receive is served without it.
    match matcher.posted(io.latest_queue).is_single() {
        true => receive_batch::<true, _, _, _>(io, matcher, cq),
        false => receive_batch::<false, _, _, _>(io, matcher, cq),
    }
}

#[inline(never)]
fn receive_batch<const SINGLE: bool, C: Channel, S, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    matcher: &mut Matcher<R>,
    cq: &mut impl Completions<S, R>,
) -> bool {
    let Some(channel) = io.channel.inline() else { return false };
    let (queue, mut bytes) = (io.latest_queue, 0);
    let count = matcher.posted(queue).take_in_order::<SINGLE, _, _>(
        &mut (&mut *channel, &mut io.sender),
        #[inline(always)]
        |(channel, sender), pattern, buffer| {
            let header = channel.peek_inline()?;
            let suits = header.is_eager_for(queue)
                && pattern.matches(header.args()[0], &sender.address)
                && buffer.contiguous_mut()?.len() >= header.len();
            suits.then_some(header)
        },
        #[inline(always)]
        |(channel, sender), mut buffer, header| {
            channel.take_inline(&mut buffer.run_mut(0)[..header.len()]);
            bytes += header.len();
            cq.received_from(buffer, sender, header.args()[0], header.cq_data(), header.len());
        },
    );
    if count > 0 {
        channel.release_inline();
        io.counters.count_received(count, bytes);
        io.rx_credit.charge_batch(count, bytes);
    }
    count > 0
}

/// Handles an `Eager` frame.
#[inline(always)]
pub(crate) fn on_eager<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    header: &Header,
    matcher: &mut Matcher<R>,
    cq: &mut impl Completions<S, R>,
) -> Result<Next, Violation> {
    let len = header.len();
    if len > MAX_EAGER {
        return Err(Violation("an eager message is too long"));
    }
    if !matcher.admit_message(header, &io.sender.address) {
        return Ok(Next::Defer);
    }
    io.rx_credit.charge(len)?;
    io.counters.count_received(1, len);
    io.latest_queue = header.queue();
    let envelope = header.envelope(io.sender.address, len);
    match matcher.take_posted(header.queue(), &envelope) {
        Some(mut buffer) => {
            let fits = len.min(buffer.capacity());
            scatter(&mut buffer, 0, fits, |_, run| io.channel.read(run));
            io.received(buffer, &envelope, cq);
            if matcher.posted(header.queue()).is_empty() {
                return Ok(Next::Pause);
            }
        }
        None => {
            let block = matcher.pool.take(len);
            io.keep_unexpected(matcher, header.queue(), envelope, Body::Eager(block));
        }
    }
    Ok(Next::Continue)
}

/// Copies an unexpected message from its bounce buffer, as far as the receive has room.
#[inline(always)]
pub(crate) fn copy_unexpected(payload: &[u8], envelope: &Envelope, buffer: &mut impl RecvBuffer) {
    let fits = envelope.len.min(buffer.capacity());
    scatter(buffer, 0, fits, |at, run| {
        run.copy_from_slice(&payload[at..at + run.len()]);
        run.len()
    });
}
