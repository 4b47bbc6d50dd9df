//! The active-message handler: every frame that arrives goes through here.
//!
//! Frames come only from connections, and a connection is made only by registering its peer, so
//! no source can be missing from the peer list.

use zerocopy::{FromBytes, IntoBytes};

use super::am::Handlers;
use super::connection::{Connection, Output};
use super::flow::Grant;
use super::mailbox::Mailbox;
use super::wire::{Flow, Header, Opcode, Violation};
use crate::link::api::{Channel, End};
use crate::{Completions, RecvBuffer, SendBuffer};

/// The most frames taken from one peer while others wait.
const BATCH: usize = 256;

/// Whether to take another frame in this batch.
#[derive(PartialEq, Eq)]
pub(super) enum Next {
    Continue,
    /// The frame was long, so its sender should have the room back at once.
    Release,
    /// The rest of the frame has yet to arrive.
    Stall,
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Runs the handlers of `header`, which the channel showed, and of the frames behind it.
    /// Returns whether that emptied the channel.
    #[inline(always)]
    pub(super) fn drain(
        &mut self,
        mut header: Header,
        mailbox: &mut Mailbox<R>,
        handlers: &mut Handlers,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, End> {
        (self.quiet, self.heard) = (0, true);
        self.unpark();
        self.inbound.heard();
        let mut emptied = false;
        for _ in 0..BATCH {
            if header.is(Opcode::Eager) && self.on_expected(&header, mailbox, cq)? {
                self.channel.consume();
            } else {
                let next =
                    self.dispatch(&Header::from_words(header.words()), mailbox, handlers, cq)?;
                if next == Next::Stall {
                    break;
                }
                self.channel.consume();
                if next == Next::Release {
                    self.channel.release();
                }
            }
            let Some(next) = self.channel.peek()? else {
                emptied = true;
                break;
            };
            header = next;
        }
        self.channel.release();
        if self.inflow.due(mailbox.budget.pressure()).is_some() {
            self.output = Output::Ready;
        }
        Ok(emptied)
    }

    #[inline(never)]
    fn dispatch(
        &mut self,
        header: &Header,
        mailbox: &mut Mailbox<R>,
        handlers: &mut Handlers,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, End> {
        match header.opcode().ok_or(Violation("it sent an unknown opcode"))? {
            Opcode::Eager => self.on_eager(header, mailbox, cq)?,
            Opcode::Rts => self.on_rts(header, mailbox, cq)?,
            Opcode::Cts => self.on_cts(header)?,
            Opcode::Data => {
                return Ok(
                    match header.flow().ok_or(Violation("it sent bytes of an unknown kind"))? {
                        Flow::Message => self.on_data(header, cq)?,
                        Flow::Write => self.on_write_data(header, cq)?,
                        Flow::Fetch => self.on_fetched(header, cq)?,
                        Flow::Lead => self.on_lead(header, cq)?,
                    },
                );
            }
            Opcode::Done => self.on_done(header, cq)?,
            Opcode::Credit => {
                let [credit, eager] = header.args();
                let credit = usize::try_from(credit).unwrap_or(usize::MAX);
                self.outflow.accept(Grant { credit, eager: eager != 0 })?;
            }
            Opcode::Disconnect => {
                let [acknowledged, copy] = header.args();
                self.on_ack([acknowledged, 0], cq)?;
                self.counters.notices_received += u64::from(copy == 0);
                return Err(End::Disconnected);
            }
            Opcode::Write => self.on_write(header, cq)?,
            Opcode::Read => self.on_read(header, &mut mailbox.pool, cq)?,
            Opcode::Atomic => self.on_atomic(header, &mut mailbox.pool, cq)?,
            Opcode::Ack => self.on_ack(header.args(), cq)?,
            Opcode::Alias => self.source = self.read_payload(header)?,
            Opcode::Request | Opcode::Reply => {
                self.on_active(header, handlers, &mut mailbox.pool, cq)?;
            }
        }
        Ok(Next::Continue)
    }

    /// Reads the payload of a frame whose payload is a `T`.
    pub(super) fn read_payload<T: FromBytes + IntoBytes>(
        &mut self,
        header: &Header,
    ) -> Result<T, Violation> {
        if header.len() != size_of::<T>() {
            return Err(Violation("a frame has the wrong length"));
        }
        let mut payload = T::new_zeroed();
        self.channel.read(payload.as_mut_bytes());
        Ok(payload)
    }
}
