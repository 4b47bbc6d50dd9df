//! A connection's part in striping.

use super::{Connection, RxState};
use crate::link::api::{Channel, Violation};
use crate::proto::io::{FrameIo, Next, Output};
use crate::proto::stripe::{RailChannel, Stripes};
use crate::wire::Header;
use crate::{Completions, RecvBuffer, SendBuffer};

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    pub(super) fn stripes(&mut self) -> (&mut Stripes<C, S, R>, &mut FrameIo<C, S, R>) {
        let stripes =
            self.stripes.get_or_insert_with(|| Box::new(Stripes::new(&self.io.thresholds)));
        (stripes, &mut self.io)
    }

    /// How many channels it has on a further rail.
    pub(in crate::peer) fn channels_on(&self, rail: usize) -> usize {
        self.stripes.iter().flat_map(|it| &it.rails).filter(|it| it.rail == rail).count()
    }

    /// Takes a channel that the peer has opened on a further rail.
    pub(in crate::peer) fn attach(&mut self, channel: RailChannel<C>) {
        let (stripes, io) = self.stripes();
        stripes.rails.push(channel);
        io.output = Output::Ready;
    }

    /// Returns whether the backlog had a read or a write to stripe.
    pub(super) fn start_striped_rma(&mut self, cq: &mut impl Completions<S, R>) -> bool {
        let Some(operation) = self.sends.begin_striping(&self.io) else { return false };
        let (stripes, io) = self.stripes();
        stripes.initiate(io, operation, cq);
        true
    }

    pub(super) fn on_stripe(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        let (stripes, io) = self.stripes();
        stripes.on_frame(io, header, cq)
    }

    /// Handles the arguments of an `Ack` frame.
    pub(super) fn on_ack(
        &mut self,
        args @ [count, _]: [u64; 2],
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let Some(stripes) = self.stripes.as_mut().filter(|it| it.awaits_ack() && count > 0) else {
            return self.sends.on_ack(&mut self.io, args, cq);
        };
        stripes.on_ack(args, cq)?;
        self.sends.end_striping(&mut self.io);
        Ok(())
    }

    /// Returns whether anything moved.
    #[inline(never)]
    pub(super) fn poll_stripes(
        &mut self,
        rx: &mut RxState<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, Violation> {
        let Some(stripes) = &mut self.stripes else { return Ok(false) };
        // Pieces keep a slow channel full, so the responses go first. One may be our offer of rails.
        _ = self.io.write_responses(cq);
        let moved = stripes.poll(&mut self.io, &mut self.sends.rndv, cq)?;
        if stripes.asks_for_review() {
            rx.rails_to_review.push(self.io.key);
        }
        Ok(moved)
    }
}
