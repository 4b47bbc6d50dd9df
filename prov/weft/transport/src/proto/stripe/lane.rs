//! A channel's share of the striped transfers.

use super::frames::Pull;
use super::sink::{Asked, Sink};
use super::source::Owed;
use crate::link::api::{Channel, End, Parked, RemoteBuffer, Violation};
use crate::proto::io::{BURST, Next, read_payload};
use crate::table::Key;
use crate::wire::{DataKind, Header, Opcode, StripeStep};
use crate::{Level, Memory, RecvBuffer};

/// Either side may pull on any lane.
#[derive(Default)]
pub(super) struct Lane {
    pub(super) asked: Asked,
    pub(super) owed: Owed,
}

impl Lane {
    pub(super) fn is_idle(&self) -> bool {
        self.asked.len() == 0 && self.owed.is_empty()
    }

    /// Handles a frame about a piece.
    pub(super) fn on_frame<R: RecvBuffer>(
        &mut self,
        channel: &mut impl Channel,
        header: &Header,
        sink: &mut Sink<R>,
        memory: &mut dyn Memory,
    ) -> Result<Next, Violation> {
        if header.is(Opcode::Data) && header.data_kind() == Some(DataKind::Piece) {
            return sink.on_data(&mut self.asked, channel, header.len(), memory);
        }
        match header.stripe_step() {
            Some(StripeStep::Pull) => {
                self.owed.push(Pull::decode(header.args(), &read_payload(channel, header)?)?)?;
            }
            Some(StripeStep::Located) => {
                let [address, rkey] = header.args();
                let remote = RemoteBuffer { address, rkey: rkey as u32 };
                sink.on_located(&mut self.asked, channel, remote, memory)?;
            }
            Some(StripeStep::Gone) => sink.on_gone(&mut self.asked)?,
            _ => return Err(Violation("it sent a frame that does not belong on that rail")),
        }
        Ok(Next::Continue)
    }
}

/// A channel on a further rail, which carries nothing but pieces.
pub(crate) struct RailChannel<C> {
    /// The rail's number, from 1.
    pub(crate) rail: usize,
    /// What the rail's link knows the channel by.
    pub(crate) key: Key,
    pub(crate) channel: C,
    /// Why it carries no more. It is then to be detached.
    pub(crate) end: Option<End>,
    /// The ticket of the peer's offer, until it is written.
    ticket: Option<[u64; 2]>,
    pub(super) lane: Lane,
}

impl<C: Channel> RailChannel<C> {
    /// A channel that we have opened needs a `ticket`.
    pub(crate) fn new(rail: usize, key: Key, channel: C, ticket: Option<[u64; 2]>) -> Self {
        Self { rail, key, channel, end: None, ticket, lane: Lane::default() }
    }

    pub(super) fn is_up(&self) -> bool {
        self.end.is_none() && self.ticket.is_none()
    }

    /// Whether its connect or a piece is under way.
    pub(crate) fn is_busy(&self) -> bool {
        self.ticket.is_some() || !self.lane.is_idle()
    }

    /// Handles a burst of frames. Returns whether anything moved.
    pub(super) fn receive<R: RecvBuffer>(
        &mut self,
        sink: &mut Sink<R>,
        memory: &mut dyn Memory,
    ) -> Result<bool, Violation> {
        let attach = |ticket| Header::stripe(StripeStep::Attach, ticket, 0);
        let mut write =
            |it: &mut _| self.channel.write(attach(*it), &[][..], Level::Inject).is_ok();
        let mut frames = usize::from(self.ticket.take_if(&mut write).is_some());
        while frames < BURST && self.end.is_none() {
            let peeked = self.channel.peek().inspect_err(|&end| self.end = Some(end));
            let Ok(Some(header)) = peeked else { break };
            frames += 1;
            if self.lane.on_frame(&mut self.channel, &header, sink, memory)? == Next::Stall {
                break;
            }
            self.channel.consume();
        }
        if frames > 0 {
            self.channel.release();
        }
        Ok(frames > 0)
    }

    pub(super) fn park(&mut self) -> Parked {
        if self.end.is_some() { Parked::No } else { self.channel.park() }
    }
}
