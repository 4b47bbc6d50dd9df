//! A connection's part in [recycling](crate::peer::recycle).

use super::Connection;
use crate::link::api::{Channel, End};
use crate::proto::backlog::Backlog;
use crate::proto::io::Output;
use crate::wire::Header;
use crate::{Completions, RecvBuffer, SendBuffer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::peer) enum Recycling {
    /// Its context neither asks nor agrees.
    Off,
    Allowed,
    /// We have asked the peer to disconnect, and it has yet to answer.
    Asked,
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Whether its end is allowed, and would free a descriptor.
    pub(in crate::peer) fn may_be_recycled(&self) -> bool {
        self.recycling != Recycling::Off && self.io.channel.holds_descriptor()
    }

    /// Whether that would now cost this side nothing but another connect. A sender that is held back
    /// stays, since a new connection would give it new credit.
    pub(in crate::peer) fn is_recyclable(&self) -> bool {
        self.may_be_recycled()
            && self.io.channel.incarnation().is_some()
            && self.io.output == Output::Idle
            && !self.awaits_peer()
            && !self.io.rx_credit.is_throttled()
            && self.merge.is_none()
    }

    /// Whether no operation may start on it, because the peer may disconnect without reading it.
    pub(in crate::peer) fn is_leaving(&self) -> bool {
        self.recycling == Recycling::Asked
    }

    pub(in crate::peer) fn ask_to_leave(&mut self) {
        if self.io.inject(Header::recycle(self.io.rx_credit.balance()), &[]).is_ok() {
            (self.recycling, self.fast_id) = (Recycling::Asked, 0);
        }
    }

    /// Takes over the operations that were deferred.
    pub(in crate::peer) fn append(&mut self, deferred: Backlog<S, R>) {
        self.fast_id = 0;
        self.sends.append(&mut self.io, deferred);
    }

    /// Handles a `Recycle` frame: the peer's request, or its refusal of ours.
    pub(super) fn on_recycle(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), End> {
        if header.is_refusal() {
            if self.is_leaving() {
                self.recycling = Recycling::Allowed;
            }
            return Ok(());
        }
        self.io.rx_credit.charge(0)?;
        let is_all_read = header.args()[0] == self.io.tx_credit.balance();
        if is_all_read && self.is_recyclable() && self.io.write_disconnect(true).is_ok() {
            return Err(End::Evicted);
        }
        self.io.respond(Header::refuse_recycle(), &[], cq);
        Ok(())
    }
}
