//! The eager protocol: a whole message in one frame, buffered by the receiver if it is unexpected.

use super::io::FrameIo;
use crate::buffer::scatter;
use crate::link::api::{Channel, Violation};
use crate::matching::{Body, Matcher};
use crate::wire::{Header, MAX_EAGER, Opcode};
use crate::{Completions, Envelope, Error, Label, Level, RecvBuffer, SendBuffer};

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
    let header = Header::labelled(Opcode::Eager, &label, len);
    let Ok(token) = io.channel.write(header, &buffer, level) else { return Err(buffer) };
    io.tx_credit.spend(len);
    io.counters.count_sent(len);
    io.written(buffer, token, None, cq);
    Ok(())
}

/// Handles an `Eager` frame.
#[inline(never)]
pub(crate) fn on_eager<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    header: &Header,
    matcher: &mut Matcher<R>,
    cq: &mut impl Completions<S, R>,
) -> Result<(), Violation> {
    let len = header.len();
    if len > MAX_EAGER {
        return Err(Violation("an eager message is too long"));
    }
    io.rx_credit.charge(len)?;
    io.counters.count_received(len);
    let envelope = header.envelope(io.source, len);
    match matcher.take_posted(header.queue(), &envelope) {
        Some(mut buffer) => {
            let fits = len.min(buffer.capacity());
            scatter(&mut buffer, 0, fits, |_, run| io.channel.read(run));
            io.received(buffer, &envelope, cq);
        }
        None => {
            let mut block = matcher.pool.take(len);
            io.channel.read(&mut block[..len]);
            io.keep_unexpected(matcher, header.queue(), envelope, Body::Eager(block));
        }
    }
    Ok(())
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
