//! The sender's side of a rendezvous.

use std::collections::VecDeque;

use weft_limits::memory;
use zerocopy::IntoBytes;
use zerocopy::little_endian::{U32, U64};

use crate::link::api::{BufferAttr, Channel, Local, RemoteBuffer, Violation};
use crate::proto::cma::Exposed;
use crate::proto::io::{BURST, FrameIo, Output};
use crate::proto::region;
use crate::table::{Key, Table};
use crate::wire::{DataKind, Header, Location, MAX_EAGER, Opcode, Rts};
use crate::{Access, Completions, Error, Label, Level, Memory, MemoryKind, RecvBuffer, SendBuffer};

/// A send whose RTS is written.
struct Pending<S> {
    /// Boxed, since the peer or a device has the address of its bytes.
    buffer: Box<S>,
    level: Level,
    got_cts: bool,
    /// Whether a `Cancel` has followed the RTS.
    withdrawn: bool,
    striped: bool,
    registered: Option<RemoteBuffer>,
    exposed: Option<Exposed>,
}

impl<S> Pending<S> {
    fn new(buffer: Box<S>, level: Level) -> Self {
        let (got_cts, withdrawn, striped, registered, exposed) = Default::default();
        Self { buffer, level, got_cts, withdrawn, striped, registered, exposed }
    }
}

/// What a CTS asked for.
struct Stream {
    send: Key,
    /// The receiver's key.
    target: u64,
    sent: usize,
    wanted: usize,
}

/// The rendezvous sends to one peer.
pub(crate) struct Sender<S> {
    sends: Table<Pending<S>>,
    streams: VecDeque<Stream>,
}

impl<S: SendBuffer> Sender<S> {
    pub(crate) fn new() -> Self {
        Self { sends: Table::default(), streams: VecDeque::new() }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.sends.len() == 0
    }

    pub(crate) fn is_streaming(&self) -> bool {
        !self.streams.is_empty()
    }

    /// The lengths of the sends, oldest first.
    pub(crate) fn lengths(&self) -> Vec<usize> {
        self.sends.by_age().map(|send| send.buffer.size()).collect()
    }

    /// Writes the RTS, or gives the buffer back for want of credit, room or memory. A buffer in
    /// device memory comes with its location.
    #[inline(never)]
    pub(crate) fn start<C: Channel, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        label: Label,
        buffer: S,
        level: Level,
        on_device: Option<Location>,
        regions: &mut dyn Memory,
    ) -> Result<(), S> {
        if !io.tx_credit.covers(0) || memory::ensure().and_then(|()| self.sends.reserve()).is_err()
        {
            return Err(buffer);
        }
        let (len, mut buffer) = (buffer.size(), Box::new(buffer));
        let attr = BufferAttr { memory: buffer.memory(), registration: buffer.registration() };
        let striped = io.suits_striping(len, attr.memory);
        // Only a long, contiguous message is worth a registration.
        let reads = len > MAX_EAGER && !striped && io.channel.capabilities().has_rdma_read();
        let whole = reads.then(|| buffer.run(0)).filter(|run| run.len() == len);
        let registered = whole.and_then(|run| {
            region::introduce(&mut io.channel, attr, regions);
            io.channel.register(run, attr)
        });
        let exposed = (on_device.is_none() && Exposed::suits(io, len, Access::Read))
            .then(|| Exposed::new(&mut *buffer, len, |it, at| Local::From(it.run(at))))
            .flatten();
        let location = match on_device.or(exposed.as_ref().map(|it| it.location)) {
            Some(location) => location,
            None if striped => Location::STRIPED,
            None => Location::contiguous(registered.map_or(0, |it| it.address)),
        };
        let rts = Rts {
            len: U64::new(len as u64),
            key: U64::new(self.sends.next_key().to_bits()),
            location,
            rkey: U32::new(registered.map_or(0, |it| it.rkey)),
        };
        let header = Header::labelled(Opcode::Rts, &label, size_of::<Rts>());
        if io.write(header, rts.as_bytes()).is_err() {
            deregister(&mut io.channel, registered);
            return Err(*buffer);
        }
        io.tx_credit.spend(0);
        io.counters.count_sent(len);
        self.sends.insert(Pending { striped, registered, exposed, ..Pending::new(buffer, level) });
        Ok(())
    }

    /// The key that the next send will have.
    pub(crate) fn next_key(&self) -> u64 {
        self.sends.next_key().to_bits()
    }

    /// Keeps a send that has been announced under that key, by other means than an `Rts` frame.
    pub(crate) fn await_answer(&mut self, buffer: S, level: Level) {
        self.sends.insert(Pending::new(Box::new(buffer), level));
    }

    /// The buffer of a message that the peer may pull in pieces.
    pub(crate) fn striped(&mut self, key: u64) -> Option<&S> {
        let send = self.sends.get_mut(Key::from_bits(key))?;
        (send.striped && !send.got_cts).then_some(&send.buffer)
    }

    /// The bytes from `offset` on of a message that is exposed.
    pub(crate) fn exposed(&mut self, key: u64, offset: usize) -> Option<Local<'_>> {
        let send = self.sends.get_mut(Key::from_bits(key))?;
        let known = send.exposed.is_some() && offset < send.buffer.size();
        known.then(|| Local::From(send.buffer.run(offset)))
    }

    /// Asks the peer to drop the RTS of a send that is `wanted`. Only the peer knows whether that has
    /// been matched, so the send ends by its answer. Returns whether there was such a send.
    pub(crate) fn withdraw<C: Channel, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        wanted: &impl Fn(&S) -> bool,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let mut waiting = self.sends.iter_mut().filter(|(_, it)| !it.got_cts && !it.withdrawn);
        let Some((key, send)) = waiting.find(|(_, send)| wanted(&send.buffer)) else {
            return false;
        };
        send.withdrawn = true;
        io.respond(Header::new(Opcode::Cancel, 0, [key.to_bits(), 0], 0), &[], cq);
        true
    }

    pub(crate) fn on_cts<C: Channel, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
    ) -> Result<(), Violation> {
        let wanted = io.read_payload::<U64>(header)?.get();
        let [key, target] = header.args();
        let key = Key::from_bits(key);
        let send = self.sends.get_mut(key).filter(|send| !send.got_cts);
        let send = send.ok_or(Violation("it sent a CTS that answers no RTS"))?;
        if wanted == 0 || wanted > send.buffer.size() as u64 {
            return Err(Violation("it asked for an impossible length"));
        }
        send.got_cts = true;
        if send.buffer.memory() == MemoryKind::Device {
            io.counters.staged_bytes += wanted;
        }
        deregister(&mut io.channel, send.registered.take());
        self.streams.push_back(Stream { send: key, target, sent: 0, wanted: wanted as usize });
        io.output = Output::Ready;
        Ok(())
    }

    pub(crate) fn on_done<C: Channel, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let key = Key::from_bits(header.args()[0]);
        let send = self.sends.remove(key).ok_or(Violation("it sent a Done that answers no RTS"))?;
        deregister(&mut io.channel, send.registered);
        let dropped = send.withdrawn && header.args()[1] != 0;
        cq.sent(*send.buffer, if dropped { Err(Error::Canceled) } else { Ok(()) });
        Ok(())
    }

    /// Writes a burst of `Data` frames. Returns whether there was any.
    pub(crate) fn write_streams<C: Channel, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let mut frames = 0;
        while frames < BURST {
            let Some(stream) = self.streams.front_mut() else { break };
            let Some(send) = self.sends.get_mut(stream.send) else {
                self.streams.pop_front();
                continue;
            };
            if let Err(error) = send.buffer.stage(stream.sent) {
                let empty = Header::data(DataKind::Message, stream.target, 0).followed(true);
                let Ok(()) = io.write(empty, &[]) else { break };
                frames += 1;
                self.sends
                    .remove(stream.send)
                    .into_iter()
                    .for_each(|it| cq.sent(*it.buffer, Err(error)));
                continue;
            }
            let run = send.buffer.run(stream.sent);
            let len = run.len().min(stream.wanted - stream.sent).min(io.channel.chunk());
            let last = stream.sent + len == stream.wanted;
            let level = if last { send.level } else { Level::Inject };
            let header = Header::data(DataKind::Message, stream.target, len).followed(!last);
            let Ok(token) = io.channel.write(header, &run[..len], level) else { break };
            stream.sent += len;
            frames += 1;
            if last && let Some(send) = self.sends.remove(stream.send) {
                self.streams.pop_front();
                io.written(*send.buffer, token, cq);
            }
        }
        frames > 0
    }

    /// The buffers of the unfinished sends.
    pub(crate) fn finish(mut self) -> Vec<S> {
        self.sends.drain().map(|send| *send.buffer).collect()
    }
}

fn deregister(channel: &mut impl Channel, registered: Option<RemoteBuffer>) {
    if let Some(buffer) = registered {
        channel.deregister(buffer);
    }
}
