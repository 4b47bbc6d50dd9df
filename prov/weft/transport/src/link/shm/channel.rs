//! A channel through shared memory: a ring each way, and a socket for the doorbell.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;
use std::time::Instant;

use tracing::{info, warn};

use super::attention::{Attention, GRACE, News, needs_doorbell};
use super::layout::{INCARNATION, MAX_PAYLOAD};
use super::process::Process;
use super::ring::{Reader, Writer};
use super::segment::Segment;
use super::socket::Socket;
use crate::link::api::{
    Capabilities, Channel, CompletionToken, End, Full, Header, Incarnation, LinkFlags, Parked,
    RemoteAccess, Violation,
};
use crate::{Address, Error, Level, LinkKind, SendBuffer};

/// The batches read without parking after which a side counts as polling hard.
const STREAK: u32 = 32;

/// What is left to do of opening a channel.
pub(super) struct Dial {
    /// The segment's file, which the peer has yet to get.
    pub(super) file: OwnedFd,
    pub(super) connected: bool,
}

pub(crate) struct ShmChannel {
    writer: Writer,
    reader: Reader,
    pub(super) segment: Segment,
    /// Until it is done, nothing is written, since nothing would be sure to arrive.
    pub(super) dial: Option<Dial>,
    pub(super) socket: Socket,
    pub(super) peer: Address,
    pub(super) process: Option<Process>,
    /// It takes effect once the ring is empty.
    pub(super) end: Option<End>,
    /// The number of frames up to the last whole message, whose sender thinks it on its way.
    promised: u64,
    /// The frames known to be read when a write or a token first had to wait.
    starved_at: Option<u64>,
    /// Counts down to polling hard.
    streak: u32,
    /// When a parking that follows hard polling becomes certain.
    grace_ends: Option<Instant>,
    pull_denied: bool,
}

impl ShmChannel {
    /// A channel that has a `dial` to finish, or else one that is accepted.
    pub(super) fn new(
        segment: Segment,
        socket: Socket,
        peer: Address,
        dial: Option<Dial>,
        ours: Incarnation,
    ) -> Self {
        let channel = Self {
            writer: Writer::default(),
            reader: Reader::default(),
            segment: if dial.is_some() { segment } else { segment.turned() },
            dial,
            socket,
            peer,
            process: None,
            end: None,
            promised: 0,
            starved_at: None,
            streak: STREAK,
            grace_ends: None,
            pull_denied: false,
        };
        channel.segment.inbound().word(INCARNATION).store(ours, Relaxed);
        channel
    }

    #[inline(always)]
    fn announce(&self, news: News) {
        if needs_doorbell(self.segment.outbound(), news) {
            self.socket.ring();
        }
    }

    #[cold]
    fn starve(&mut self) -> Full {
        self.starved_at.get_or_insert(self.writer.tail);
        if self.writer.corrupt {
            self.end.get_or_insert(Violation("its ring has an impossible cursor").into());
        }
        Full
    }

    /// Takes the doorbells, and notes a hang-up.
    pub(super) fn drain_socket(&mut self) {
        if let Err(error) = self.socket.drain() {
            self.end.get_or_insert(if error == Error::Reset {
                End::Lost(error)
            } else {
                End::Unreached(error)
            });
        }
    }

    pub(in crate::link) fn probe(&mut self) -> bool {
        if self.process.is_some_and(|process| !process.is_alive()) {
            self.end.get_or_insert(End::Lost(Error::Reset));
        }
        self.end.is_none()
    }

    /// Logs the loss if the peer has gone before it read all our messages.
    pub(super) fn report_unread(&mut self) {
        self.writer.catch_up(self.segment.outbound());
        if self.promised > self.writer.tail {
            warn!(
                "{} was disconnected with up to {} messages unread",
                self.peer,
                self.promised - self.writer.tail
            );
        }
    }
}

impl Channel for ShmChannel {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    #[inline(always)]
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_eager: MAX_PAYLOAD,
            max_chunk: MAX_PAYLOAD,
            remote_read: Some(RemoteAccess::Cma),
            cheap_poll: true,
        }
    }

    fn incarnation(&self) -> Option<Incarnation> {
        Some(self.segment.outbound().word(INCARNATION).load(Relaxed)).filter(|&theirs| theirs != 0)
    }

    #[inline(always)]
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        // One slot is kept for the disconnect message.
        if self.dial.is_some()
            || self.writer.write(self.segment.outbound(), &header, payload, 1).is_err()
        {
            return Err(self.starve());
        }
        if header.has(LinkFlags::MESSAGE) {
            self.promised = self.writer.head;
        } else if header.has(LinkFlags::STREAM) {
            // A reader that pulls the buffer's next contents must find this frame too.
            fence(Release);
        }
        self.announce(News::Frame);
        // What is in the ring no longer depends on us, so only delivery is worth a wait.
        Ok((level > Level::Transmit).then_some(CompletionToken(self.writer.head)))
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        if self.dial.is_some() {
            return Err(Full);
        }
        // The hang-up that follows is its doorbell.
        self.writer.write(self.segment.outbound(), &header, &[][..], 0)
    }

    #[inline]
    fn is_complete(&mut self, CompletionToken(frames): CompletionToken) -> bool {
        if self.writer.tail < frames {
            self.writer.catch_up(self.segment.outbound());
        }
        self.writer.tail >= frames || {
            self.starve();
            false
        }
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.reader.is_idle(self.segment.inbound()) && self.end.is_none()
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Header>, End> {
        match self.reader.peek(self.segment.inbound())? {
            None => self.end.map_or(Ok(None), Err),
            header => Ok(header),
        }
    }

    #[inline(always)]
    fn read(&mut self, into: &mut [u8]) -> usize {
        // A reply is likely, and its wait for lines can pass while the program sees to this frame.
        self.writer.claim_payload(self.segment.outbound());
        self.reader.read(self.segment.inbound(), into);
        into.len()
    }

    #[inline(always)]
    fn consume(&mut self) {
        self.reader.consume();
    }

    #[inline(always)]
    fn release(&mut self) {
        // Any sooner, and the peer's next poll would take it back.
        self.writer.claim_slot(self.segment.outbound());
        self.reader.release(self.segment.inbound());
        self.announce(News::Room);
        if self.streak > 0 {
            self.streak -= 1;
            if self.streak == 0 {
                Attention::Polling.publish(self.segment.inbound());
            }
        }
    }

    fn shares_cache(&mut self) -> bool {
        !self.writer.is_far(self.segment.outbound())
    }

    fn cma_read(&mut self, address: u64, into: &mut [u8]) -> bool {
        let Some(process) = self.process.filter(|_| !self.pull_denied) else { return false };
        let copied = process.read(address, into);
        fence(Acquire);
        // A sender hangs up before it lets go of its buffers.
        if self.socket.is_hung_up() {
            return false;
        }
        if let Err(errno) = copied {
            info!(
                "long messages from {} will wait for it to poll: process_vm_readv: {errno}",
                self.peer
            );
            self.pull_denied = true;
        }
        copied.is_ok()
    }

    fn park(&mut self) -> Parked {
        let now = Instant::now();
        if std::mem::replace(&mut self.streak, STREAK) == 0 {
            self.grace_ends = Some(now + GRACE);
        }
        let attention =
            if self.starved_at.is_some() { Attention::Starved } else { Attention::Parked };
        attention.publish(self.segment.inbound());
        self.writer.catch_up(self.segment.outbound());
        let room = self.starved_at.take_if(|&mut tail| tail != self.writer.tail).is_some();
        let ends = self.end.is_some() || self.writer.corrupt && self.starved_at.is_some();
        if room || ends || !self.reader.is_empty(self.segment.inbound()) {
            return Parked::No;
        }
        self.grace_ends.take_if(|&mut end| end <= now);
        self.grace_ends.map_or(Parked::Yes, |end| Parked::For(end - now))
    }

    fn unpark(&mut self) {
        Attention::Awake.publish(self.segment.inbound());
    }
}
