//! The sender's side of a rendezvous.

use std::collections::VecDeque;

use zerocopy::IntoBytes;
use zerocopy::little_endian::{U32, U64};

use crate::link::api::{BufferAttr, Channel, RemoteBuffer, Violation};
use crate::proto::io::{BURST, FrameIo, Output};
use crate::table::{Key, Table};
use crate::wire::{DataKind, Header, MAX_EAGER, Opcode, Rts};
use crate::{Completions, Label, Level, RecvBuffer, SendBuffer};

/// The longest eager prefix. The call that sends writes all of it.
const MAX_PREFIX: usize = 128 << 10;

/// At both ends of a local stream one side waits for the other's copy, so frames are short there.
const SHORT_CHUNK: usize = 16 << 10;

/// A send whose RTS is written.
struct Pending<S> {
    /// Boxed, since the peer or a device has the address of its bytes.
    buffer: Box<S>,
    level: Level,
    got_cts: bool,
    registered: Option<RemoteBuffer>,
    /// The bytes of the eager prefix that were written.
    prefix: usize,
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
    /// Whether the peer's latest CTS or `Done` said that it could have taken an eager prefix.
    peer_takes_prefix: bool,
}

impl<S: SendBuffer> Sender<S> {
    pub(crate) fn new() -> Self {
        Self { sends: Table::default(), streams: VecDeque::new(), peer_takes_prefix: false }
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

    /// Writes the RTS, or gives the buffer back for want of credit or room.
    #[inline(never)]
    pub(crate) fn start<C: Channel, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        label: Label,
        buffer: S,
        level: Level,
    ) -> Result<(), S> {
        if !io.tx_credit.covers(0) {
            return Err(buffer);
        }
        let (len, link, buffer) = (buffer.size(), io.channel.capabilities(), Box::new(buffer));
        // Only a long, contiguous message is worth a remote read.
        let whole = (len > MAX_EAGER).then(|| buffer.run(0)).filter(|run| run.len() == len);
        let attr = BufferAttr { memory: buffer.memory(), registration: buffer.registration() };
        let registered =
            whole.filter(|_| link.has_rdma_read()).and_then(|run| io.channel.register(run, attr));
        let cma_address = whole.filter(|_| link.has_cma_read()).map(|run| run.as_ptr() as u64);
        let has_prefix = cma_address.is_some() && self.peer_takes_prefix && self.is_idle();
        let prefix = if has_prefix { len.min(MAX_PREFIX) } else { 0 };
        let rts = Rts {
            len: U64::new(len as u64),
            key: U64::new(self.sends.next_key().to_bits()),
            address: U64::new(registered.map(|it| it.address).or(cma_address).unwrap_or(0)),
            rkey: U32::new(registered.map_or(0, |it| it.rkey)),
            prefix: U32::new(prefix as u32),
        };
        let header = Header::labelled(Opcode::Rts, &label, size_of::<Rts>());
        if io.write(header, rts.as_bytes()).is_err() {
            deregister(&mut io.channel, registered);
            return Err(*buffer);
        }
        io.tx_credit.spend(0);
        io.counters.count_sent(len);
        let prefix = Self::write_prefix(io, &buffer.run(0)[..prefix]);
        self.sends.insert(Pending { buffer, level, got_cts: false, registered, prefix });
        Ok(())
    }

    /// Returns how many of the bytes found room.
    fn write_prefix<C: Channel, R: RecvBuffer>(io: &mut FrameIo<C, S, R>, bytes: &[u8]) -> usize {
        let chunks = bytes.chunks(SHORT_CHUNK.min(io.channel.chunk()));
        let mut write = |run: &[u8]| io.write(Header::data(DataKind::Prefix, 0, run.len()), run);
        chunks.take_while(|run| write(run).is_ok()).map(<[u8]>::len).sum()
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
        self.peer_takes_prefix = header.flags() != 0;
        let sent = if self.peer_takes_prefix { send.prefix } else { 0 };
        if wanted < sent.max(1) as u64 || wanted > send.buffer.size() as u64 {
            return Err(Violation("it asked for an impossible length"));
        }
        send.got_cts = true;
        deregister(&mut io.channel, send.registered.take());
        self.streams.push_back(Stream { send: key, target, sent, wanted: wanted as usize });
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
        match self.sends.remove(key) {
            Some(send) => {
                self.peer_takes_prefix = header.flags() != 0;
                deregister(&mut io.channel, send.registered);
                cq.sent(*send.buffer, Ok(()));
            }
            // A CMA read finished while the last of the stream was in flight. The receiver may close
            // without reading that, so the send must not wait for its token.
            None if io.channel.capabilities().has_cma_read() => {
                if let Some(buffer) = io.take_unacked(key) {
                    cq.sent(buffer, Ok(()));
                }
            }
            None => return Err(Violation("it sent a Done that answers no RTS")),
        }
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
            let tapers = self.streams.len() == 1 && io.channel.capabilities().has_cma_read();
            let Some(stream) = self.streams.front_mut() else { break };
            let Some(send) = self.sends.get_mut(stream.send) else {
                self.streams.pop_front();
                continue;
            };
            let run = send.buffer.run(stream.sent);
            let left = stream.wanted - stream.sent;
            let share = if tapers && left <= MAX_PREFIX { left.min(SHORT_CHUNK) } else { left };
            let len = run.len().min(share).min(io.channel.chunk());
            let last = stream.sent + len == stream.wanted;
            let level = if last { send.level } else { Level::Inject };
            let header = Header::data(DataKind::Message, stream.target, len).followed(!last);
            let Ok(token) = io.channel.write(header, &run[..len], level) else { break };
            stream.sent += len;
            frames += 1;
            if last && let Some(send) = self.sends.remove(stream.send) {
                let key = self.streams.pop_front().map(|stream| stream.send);
                io.written(*send.buffer, token, key, cq);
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
