//! The side of a striped transfer that has the bytes. It answers each pull on the lane that brought
//! it, and keeps no account of what has arrived.

use std::collections::VecDeque;

use super::WINDOW;
use super::frames::{Name, Pull};
use super::rma::StripedRma;
use crate::link::api::{BufferAttr, Channel, Full, LinkFlags, RemoteBuffer, Violation};
use crate::proto::io::BURST;
use crate::proto::{region, rndv};
use crate::wire::{DataKind, Header, StripeStep};
use crate::{Level, Memory, RecvBuffer, SendBuffer};

/// All that a peer may pull from.
pub(super) struct Sources<'a, S, R> {
    pub(super) messages: &'a mut rndv::Sender<S>,
    pub(super) rma: &'a mut StripedRma<S, R>,
    pub(super) memory: &'a mut dyn Memory,
}

impl<S: SendBuffer, R: RecvBuffer> Sources<'_, S, R> {
    /// The first contiguous bytes of a piece.
    fn run(&mut self, pull: &Pull) -> Option<&[u8]> {
        let run = match pull.name {
            Name::Message(key) => {
                self.messages.striped(key).filter(|it| pull.offset < it.size())?.run(pull.offset)
            }
            Name::Write => self.rma.written(pull.offset)?,
            Name::Read => self.rma.read(pull.offset, self.memory)?,
        };
        Some(&run[..run.len().min(pull.len)])
    }

    /// Lets the peer read a piece of a message by RDMA, if it has asked to.
    fn register(&mut self, pull: &Pull, channel: &mut impl Channel) -> Option<RemoteBuffer> {
        let (Name::Message(key), true) = (pull.name, pull.by_rdma) else { return None };
        let buffer = self.messages.striped(key)?;
        let attr = BufferAttr { memory: buffer.memory(), registration: buffer.registration() };
        region::introduce(channel, attr, self.memory);
        channel.register(self.run(pull).filter(|run| run.len() == pull.len)?, attr)
    }
}

/// What one lane owes the peer.
#[derive(Default)]
pub(super) struct Owed {
    pulls: VecDeque<Pull>,
    /// The pieces that the peer may be reading by RDMA, oldest first.
    registered: VecDeque<(Name, RemoteBuffer)>,
}

impl Owed {
    pub(super) fn is_empty(&self) -> bool {
        self.pulls.is_empty()
    }

    pub(super) fn push(&mut self, pull: Pull) -> Result<(), Violation> {
        if self.pulls.len() == WINDOW {
            return Err(Violation("it pulled beyond its window"));
        }
        self.pulls.push_back(pull);
        Ok(())
    }

    /// Writes a burst of answers. Returns whether there was any.
    pub(super) fn answer<S: SendBuffer, R: RecvBuffer>(
        &mut self,
        channel: &mut impl Channel,
        sources: &mut Sources<'_, S, R>,
    ) -> bool {
        let mut frames = 0;
        while frames < BURST
            && let Some(&pull) = self.pulls.front()
            && let Ok(len) = self.write(channel, &pull, sources)
        {
            frames += 1;
            let (offset, len) = (pull.offset + len, pull.len - len);
            self.pulls[0] = Pull { offset, len, by_rdma: false, ..pull };
            self.pulls.drain(..usize::from(len == 0));
        }
        frames > 0
    }

    /// Writes one frame, and returns how much of the piece that answers for.
    fn write<S: SendBuffer, R: RecvBuffer>(
        &mut self,
        channel: &mut impl Channel,
        pull: &Pull,
        sources: &mut Sources<'_, S, R>,
    ) -> Result<usize, Full> {
        if let Some(remote) = sources.register(pull, channel) {
            self.locate(channel, pull.name, remote)?;
            return Ok(pull.len);
        }
        // A slow rail may bring a pull after the other rails have finished its transfer.
        let Some(run) = sources.run(pull) else {
            channel.write(Header::stripe(StripeStep::Gone, [0; 2], 0), &[][..], Level::Inject)?;
            return Ok(pull.len);
        };
        let run = &run[..run.len().min(channel.chunk())];
        let header = Header::data(DataKind::Piece, 0, run.len()).with(LinkFlags::EXPENDABLE);
        channel.write(header, run, Level::Inject)?;
        Ok(run.len())
    }

    fn locate(
        &mut self,
        channel: &mut impl Channel,
        name: Name,
        remote: RemoteBuffer,
    ) -> Result<(), Full> {
        let header = Header::stripe(StripeStep::Located, [remote.address, remote.rkey.into()], 0);
        channel
            .write(header, &[][..], Level::Inject)
            .inspect_err(|_| channel.deregister(remote))?;
        self.registered.push_back((name, remote));
        // Reads end in order, and the peer has no more than a window of them under way.
        let finished = self.registered.len().saturating_sub(WINDOW);
        self.registered.drain(..finished).for_each(|(_, remote)| channel.deregister(remote));
        Ok(())
    }

    /// Takes a transfer that is over out of the peer's reach.
    pub(super) fn release(&mut self, channel: &mut impl Channel, over: Name) {
        self.registered.retain(|&(name, remote)| {
            if name == over {
                channel.deregister(remote);
            }
            name != over
        });
    }
}
