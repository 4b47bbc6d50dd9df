//! The sender's side of a rendezvous.

use std::collections::VecDeque;

use zerocopy::IntoBytes;
use zerocopy::little_endian::{U32, U64};

use crate::link::api::{Channel, RemoteBuffer};
use crate::protocol::connection::{BURST, Connection, Output};
use crate::protocol::wire::{Flow, Header, MAX_EAGER, Offer, Opcode, Violation};
use crate::table::{Key, Table};
use crate::{Completions, Label, Level, RecvBuffer, SendBuffer};

/// The longest lead. It is written within the call that sends.
const MAX_LEAD: usize = 128 << 10;

/// The frames at both ends of a local stream, where one side waits for the other's copy.
const SHORT_CHUNK: usize = 16 << 10;

struct Offered<S> {
    /// Boxed, since the peer or a device has the address of its bytes.
    buffer: Box<S>,
    level: Level,
    cleared: bool,
    registered: Option<RemoteBuffer>,
    /// The bytes that followed the offer.
    lead: usize,
}

struct Stream {
    offer: Key,
    /// The receiver's key.
    target: u64,
    sent: usize,
    wanted: usize,
}

/// The messages that are offered to one peer.
pub(in crate::protocol) struct Outbound<S> {
    offers: Table<Offered<S>>,
    streams: VecDeque<Stream>,
    /// Whether the latest offer to be answered could have taken a lead.
    expected: bool,
}

impl<S> Default for Outbound<S> {
    fn default() -> Self {
        Self { offers: Table::default(), streams: VecDeque::new(), expected: false }
    }
}

impl<S> Outbound<S> {
    pub(in crate::protocol) fn is_empty(&self) -> bool {
        self.offers.len() == 0
    }

    pub(in crate::protocol) fn streaming(&self) -> bool {
        !self.streams.is_empty()
    }

    pub(in crate::protocol) fn drain(&mut self) -> impl Iterator<Item = S> {
        self.offers.drain().map(|offered| *offered.buffer)
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Gives the buffer back if the offer cannot go yet.
    #[inline(never)]
    pub(in crate::protocol) fn offer(
        &mut self,
        buffer: S,
        label: Label,
        level: Level,
    ) -> Result<(), S> {
        let len = buffer.size();
        if !self.outflow.affords(0) {
            return Err(buffer);
        }
        let buffer = Box::new(buffer);
        let whole = (len > MAX_EAGER).then(|| buffer.run(0)).filter(|run| run.len() == len);
        let capabilities = self.channel.capabilities();
        let registrable = whole.filter(|_| capabilities.has_rdma_read());
        let registered = registrable.and_then(|run| self.channel.register(run));
        let pullable = whole.filter(|_| capabilities.has_cma_read());
        let leads = pullable.is_some() && self.outbound.expected && self.outbound.is_empty();
        let lead = if leads { len.min(MAX_LEAD) } else { 0 };
        let pullable = pullable.map(|run| run.as_ptr() as u64);
        let offer = Offer {
            len: U64::new(len as u64),
            key: U64::new(self.outbound.offers.next_key().to_bits()),
            location: U64::new(registered.map(|remote| remote.address).or(pullable).unwrap_or(0)),
            region: U32::new(registered.map_or(0, |remote| remote.rkey)),
            lead: U32::new(lead as u32),
        };
        let header = Header::labelled(Opcode::Rts, &label, size_of::<Offer>());
        if self.write_frame(header, offer.as_bytes()).is_err() {
            self.deregister(registered);
            return Err(*buffer);
        }
        self.outflow.spend(0);
        self.counters.count_sent(len);
        let lead = self.write_lead(&buffer.run(0)[..lead]);
        self.outbound.offers.insert(Offered { buffer, level, cleared: false, registered, lead });
        Ok(())
    }

    /// Returns how many of the bytes found room.
    fn write_lead(&mut self, bytes: &[u8]) -> usize {
        let chunk = self.channel.chunk();
        let mut write = |run: &[u8]| self.write_frame(Header::data(Flow::Lead, 0, run.len()), run);
        bytes
            .chunks(SHORT_CHUNK.min(chunk))
            .take_while(|run| write(run).is_ok())
            .map(<[u8]>::len)
            .sum()
    }

    fn deregister(&mut self, registered: Option<RemoteBuffer>) {
        registered.into_iter().for_each(|remote| self.channel.deregister(remote));
    }

    pub(in crate::protocol) fn on_cts(&mut self, header: &Header) -> Result<(), Violation> {
        let wanted = self.read_payload::<U64>(header)?.get();
        let [offer, target] = header.args();
        let offer = Key::from_bits(offer);
        let offered = self.outbound.offers.get_mut(offer).filter(|offered| !offered.cleared);
        let offered = offered.ok_or(Violation("it cleared a message that is not on offer"))?;
        self.outbound.expected = header.flags() != 0;
        let sent = if self.outbound.expected { offered.lead } else { 0 };
        if wanted < sent.max(1) as u64 || wanted > offered.buffer.size() as u64 {
            return Err(Violation("it asked for an impossible length"));
        }
        offered.cleared = true;
        let registered = offered.registered.take();
        self.deregister(registered);
        self.outbound.streams.push_back(Stream { offer, target, sent, wanted: wanted as usize });
        self.output = Output::Ready;
        Ok(())
    }

    pub(in crate::protocol) fn on_done(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let key = Key::from_bits(header.args()[0]);
        match self.outbound.offers.remove(key) {
            Some(offered) => {
                self.outbound.expected = header.flags() != 0;
                self.deregister(offered.registered);
                cq.sent(*offered.buffer, Ok(()));
            }
            // It crossed the last of the stream, which the receiver may close without reading.
            None if self.channel.capabilities().has_cma_read() => {
                let place = self.unacknowledged.iter().position(|sent| sent.1 == Some(key));
                if let Some((.., buffer)) = place.and_then(|at| self.unacknowledged.remove(at)) {
                    cq.sent(buffer, Ok(()));
                }
            }
            None => return Err(Violation("it is done with a message that is not on offer")),
        }
        Ok(())
    }

    /// Returns whether anything was written.
    pub(in crate::protocol) fn write_streams(&mut self, cq: &mut impl Completions<S, R>) -> bool {
        let mut frames = 0;
        while frames < BURST {
            let tapers =
                self.outbound.streams.len() == 1 && self.channel.capabilities().has_cma_read();
            let Some(stream) = self.outbound.streams.front_mut() else { break };
            let Some(offered) = self.outbound.offers.get_mut(stream.offer) else {
                self.outbound.streams.pop_front();
                continue;
            };
            let run = offered.buffer.run(stream.sent);
            let left = stream.wanted - stream.sent;
            let share = if tapers && left <= MAX_LEAD { left.min(SHORT_CHUNK) } else { left };
            let len = run.len().min(share).min(self.channel.chunk());
            let last = stream.sent + len == stream.wanted;
            let level = if last { offered.level } else { Level::Inject };
            let header = Header::data(Flow::Message, stream.target, len).followed(!last);
            let Ok(token) = self.channel.write(header, &run[..len], level) else { break };
            stream.sent += len;
            frames += 1;
            if last && let Some(offered) = self.outbound.offers.remove(stream.offer) {
                let offer = self.outbound.streams.pop_front().map(|stream| stream.offer);
                self.written(*offered.buffer, token, offer, cq);
            }
        }
        frames > 0
    }
}
