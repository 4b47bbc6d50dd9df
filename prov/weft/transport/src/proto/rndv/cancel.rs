//! The receiver's side of a cancelled send.

use crate::link::api::Channel;
use crate::matching::Matcher;
use crate::proto::io::FrameIo;
use crate::table::Key;
use crate::wire::{Header, Opcode};
use crate::{Completions, RecvBuffer, SendBuffer};

/// Handles a `Cancel` frame. An RTS that is no longer unexpected gets its usual answer instead.
/// Returns whether the budget's pressure fell.
pub(crate) fn on_cancel<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    header: &Header,
    matcher: &mut Matcher<R>,
    cq: &mut impl Completions<S, R>,
) -> bool {
    let [key, _] = header.args();
    let Some(body) = matcher.withdraw(io.key, Key::from_bits(key)) else { return false };
    io.rx_credit.release(body.cost());
    io.respond(Header::new(Opcode::Done, 0, [key, 1], 0), &[], cq);
    matcher.budget.release(body.cost())
}
