//! The active-message handler: it hands each frame to its protocol.

use super::{Connection, RxState};
use crate::link::api::{Channel, End, Violation};
use crate::proto::flow::Grant;
use crate::proto::io::Next;
use crate::proto::{eager, rma, rndv};
use crate::wire::{DataKind, Header, Opcode, Status};
use crate::{Completions, RecvBuffer, SendBuffer};

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    #[inline(never)]
    pub(super) fn dispatch(
        &mut self,
        header: &Header,
        rx: &mut RxState<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, End> {
        let (io, matcher) = (&mut self.io, &mut rx.matcher);
        match header.opcode().ok_or(Violation("it sent an unknown opcode"))? {
            Opcode::Eager => return Ok(eager::on_eager(io, header, matcher, cq)?),
            Opcode::Rts if !matcher.admit_message(header, &io.sender.address) => {
                return Ok(Next::Defer);
            }
            Opcode::Rts => {
                if let Some(matched) = self.rndv.on_rts(io, header, matcher)? {
                    self.start_rndv(matched, cq);
                    // A batch of long copies would keep their completions from the program.
                    if self.rndv.is_idle() {
                        return Ok(Next::Pause);
                    }
                }
            }
            Opcode::LongEager => {
                let (next, matched) = self.long_eager.on_frame(io, header, matcher, cq)?;
                matched.into_iter().for_each(|matched| self.start_rndv(matched, cq));
                return Ok(next);
            }
            Opcode::Cts => self.sends.rndv.on_cts(io, header)?,
            Opcode::Data => {
                let kind =
                    header.data_kind().ok_or(Violation("it sent bytes of an unknown kind"))?;
                return Ok(match kind {
                    DataKind::Message => self.rndv.on_data(io, header, cq)?,
                    DataKind::Write => self.rma.on_write_data(io, header.len(), cq.memory())?,
                    DataKind::Piece => self.on_stripe(header, cq)?,
                    DataKind::Response => {
                        self.sends.rma.on_response(&mut io.channel, header, cq)?
                    }
                });
            }
            Opcode::Done => {
                self.stripes
                    .iter_mut()
                    .for_each(|it| it.on_done(&mut io.channel, header.args()[0]));
                self.sends.rndv.on_done(io, header, cq)?;
            }
            Opcode::Stripe => return Ok(self.on_stripe(header, cq)?),
            Opcode::Cancel => rx.pressure_fell |= rndv::on_cancel(io, header, matcher, cq),
            Opcode::Credit => {
                io.tx_credit.accept(Grant::of(header))?;
                // Credit comes amid short messages, which the next poll takes by the fast path.
                return Ok(Next::Pause);
            }
            Opcode::Help => {
                self.sends.on_help(&mut io.channel);
                return Ok(Next::Release);
            }
            Opcode::Write | Opcode::Read if header.is_striped() => {
                let (stripes, io) = self.stripes();
                stripes.on_request(io, (header, header.access()), cq)?;
            }
            Opcode::Write | Opcode::Read if header.is_exposed() => {
                let busy = self.sends.rma.has_exposed();
                return Ok(self.rma.on_exposed(
                    io,
                    (header, header.access()),
                    busy,
                    cq.memory(),
                )?);
            }
            Opcode::Write => self.rma.on_write(io, header, cq.memory())?,
            Opcode::Read => self.rma.on_read(io, header, &mut matcher.pool, cq)?,
            Opcode::Atomic => self.rma.on_atomic(io, header, &mut matcher.pool, cq)?,
            Opcode::OneSided => rma::on_one_sided(
                io,
                header,
                (&mut self.sends.rma, &mut self.rma),
                &mut rx.grantees,
                cq,
            )?,
            Opcode::Ack => self.on_ack(header.args(), cq)?,
            Opcode::Request | Opcode::Reply => {
                rx.handlers.run(io, header, self.peer, &mut matcher.pool, cq)?;
            }
            Opcode::Merge => return Ok(rx.merger.on_frame(header, io.key, &mut self.merge)?),
            Opcode::Recycle => self.on_recycle(header, cq)?,
            Opcode::Export => self.imports.on_export(&mut io.channel, header, cq)?,
            Opcode::Alias => self.on_alias(header, rx)?,
            Opcode::Disconnect => {
                let [acked, duplicate] = header.args();
                self.on_ack([acked, Status::Done as u64], cq)?;
                self.io.counters.notices_received += u64::from(duplicate == 0);
                return Err(End::Disconnected);
            }
        }
        Ok(Next::Continue)
    }

    /// All messages of a connection have one source, which is what lets it cache a name for them.
    fn on_alias(&mut self, header: &Header, rx: &mut RxState<R>) -> Result<(), Violation> {
        if self.alias().is_some() || self.io.counters.received > 0 {
            return Err(Violation("it changed the source of its messages"));
        }
        self.io.sender.address = self.io.read_payload(header)?;
        if let Some(alias) = self.alias() {
            *rx.aliases.entry(alias).or_default() += 1;
        }
        Ok(())
    }
}
