//! A channel that begins on a socket and moves to a queue pair.
//!
//! To connect queue pairs takes an answer from the peer's program, and a first message may not
//! wait for that. So frames go by the socket while the two ends exchange `Card`s. The caller then
//! probes the path, and writes `Switch`: its later frames are on the queue pair. The callee answers
//! in kind. If anything fails before that, the socket simply goes on.
//!
//! The socket stays open, since only it tells of the peer's end. The last frame goes by it too.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use tracing::warn;
use zerocopy::{FromZeros, IntoBytes};

use super::Obstacle;
use super::card::Card;
use super::milestone::Milestone;
use super::stream::{CHUNK, Fault, Stream};
use crate::link::greeting::Verbs;
use crate::link::tcp::TcpChannel;
use crate::protocol::link::{Channel, End, Full, Incarnation, Parked, Receipt, Remote};
use crate::protocol::wire::{Header, Opcode, Violation};
use crate::{Address, Error, Level, LinkKind, SendBuffer};

/// How far this end's frames are on their way to the queue pair.
#[derive(Clone, Copy, Debug)]
enum Stage {
    /// The caller has sent its card.
    Offered,
    /// The callee has yet to get it.
    Expecting,
    /// The caller waits for its device's word that the path works.
    Probing(Milestone),
    /// The callee waits for the caller to switch.
    Connected,
    /// `Switch` waits for room in the socket.
    Switching,
    Switched,
    /// They stay on the socket.
    Declined,
    /// They may not, so the channel ends.
    Refused(Error),
}

pub(crate) struct VerbsChannel {
    socket: Box<TcpChannel>,
    stream: Option<Stream>,
    peer: Address,
    stage: Stage,
    /// Whether this end allows nothing but verbs.
    required: bool,
    /// The frames of the setup that wait for room in the socket.
    owed: VecDeque<(Opcode, Option<Card>)>,
    /// Whether the peer has switched, and whether the frame being read came by the queue pair.
    peer_switched: bool,
    reading_stream: bool,
    /// Whether the socket needs a look, which costs a system call.
    socket_has_news: bool,
    /// The last frame, which waits until what went by the queue pair has arrived.
    last: Option<Header>,
}

/// The setup.
impl VerbsChannel {
    /// A channel with no `stream` tells its peer so, and then is only its socket.
    pub(super) fn new(
        socket: Box<TcpChannel>,
        peer: Address,
        stream: Result<Stream, Error>,
        required: bool,
    ) -> Self {
        // A caller has yet to hear the peer's greeting.
        let calling = socket.peer_verbs.is_none();
        let mut channel = Self {
            socket,
            stream: None,
            peer,
            stage: if calling { Stage::Offered } else { Stage::Expecting },
            required,
            owed: VecDeque::new(),
            peer_switched: false,
            reading_stream: false,
            socket_has_news: true,
            last: None,
        };
        match stream {
            Ok(stream) => {
                channel.owed.extend(calling.then_some((Opcode::Card, Some(stream.card))));
                channel.stream = Some(stream);
            }
            Err(error) => channel.fall_back(error, true),
        }
        channel.advance();
        channel
    }

    /// Does what the setup can do without a frame from the peer.
    fn advance(&mut self) {
        if let Some(stream) = &mut self.stream {
            stream.absorb();
            match (self.stage, stream.fault) {
                (Stage::Offered, _) if self.socket.peer_verbs == Some(Verbs::Off) => {
                    self.give_up(&Obstacle::Declined);
                }
                (Stage::Probing(_) | Stage::Connected, Some(Fault::Device(cause))) => {
                    self.give_up(&Obstacle::NoPath(cause));
                }
                (Stage::Probing(probe), _) if stream.has_reached(probe) => self.switch(),
                _ => {}
            }
        }
        while let Some((opcode, card)) = self.owed.front() {
            let payload = card.as_ref().map_or(&[][..], Card::as_bytes);
            let header = Header::new(*opcode, 0, [0; 2], payload.len());
            if self.socket.write(header, payload, Level::Inject).is_err() {
                return;
            }
            if *opcode == Opcode::Switch {
                self.stage = Stage::Switched;
            }
            self.owed.pop_front();
        }
    }

    fn switch(&mut self) {
        self.stage = Stage::Switching;
        self.owed.push_back((Opcode::Switch, None));
    }

    fn give_up(&mut self, obstacle: &Obstacle) {
        if let Some(stream) = self.stream.take() {
            stream.retire();
            warn!("cannot reach {} over verbs: {obstacle}", self.peer);
        }
        self.fall_back(obstacle.error(), *obstacle != Obstacle::Declined);
    }

    fn fall_back(&mut self, error: Error, tell: bool) {
        self.owed.extend(tell.then_some((Opcode::Card, None)));
        self.stage = match self.socket.peer_verbs {
            _ if self.required => Stage::Refused(error),
            Some(Verbs::Required) => Stage::Refused(Error::NoLink),
            _ => Stage::Declined,
        };
    }

    /// A `Card` with no payload declines.
    fn on_card(&mut self, header: &Header) -> Result<(), End> {
        let mut card = Card::new_zeroed();
        let len = self.socket.read(card.as_mut_bytes());
        let (stream, calling) = match (self.stage, &mut self.stream) {
            // Its queue pair failed as ours began to carry frames.
            (Stage::Switching | Stage::Switched, _) if len == 0 => {
                return Err(End::Lost(Error::Reset));
            }
            _ if len == 0 => {
                self.give_up(&Obstacle::Declined);
                return Ok(());
            }
            // It crossed our own word.
            (_, None) => return Ok(()),
            (Stage::Offered | Stage::Expecting, Some(stream))
                if header.len() == size_of::<Card>() =>
            {
                (stream, matches!(self.stage, Stage::Offered))
            }
            _ => return Err(Violation("it sent a card out of turn, or of the wrong length").into()),
        };
        let connected = stream.connect(&card.validate()?);
        match connected.and_then(|()| calling.then(|| stream.probe()).transpose()) {
            Ok(Some(probe)) => self.stage = Stage::Probing(probe),
            Ok(None) => {
                self.owed.push_back((Opcode::Card, Some(stream.card)));
                self.stage = Stage::Connected;
            }
            Err(obstacle) => self.give_up(&obstacle),
        }
        Ok(())
    }

    fn on_switch(&mut self) -> Result<(), End> {
        match self.stage {
            Stage::Connected => self.switch(),
            Stage::Switched if !self.peer_switched => {}
            Stage::Declined => return Err(End::Lost(Error::Reset)),
            _ => return Err(Violation("it switched out of turn").into()),
        }
        self.peer_switched = true;
        Ok(())
    }

    /// The stream, if this end's frames go by it.
    fn outgoing(&mut self) -> Option<&mut Stream> {
        if !matches!(self.stage, Stage::Switched) {
            self.advance();
        }
        self.stream.as_mut().filter(|_| matches!(self.stage, Stage::Switched))
    }

    /// The stream, if the frame that is being read came by it.
    fn incoming(&mut self) -> Option<&mut Stream> {
        self.stream.as_mut().filter(|_| self.reading_stream)
    }

    fn fault(&self) -> Option<Fault> {
        self.stream.as_ref()?.fault
    }
}

/// What the link does with it.
impl VerbsChannel {
    pub(in crate::link) fn service(&mut self) {
        self.socket_has_news = true;
        self.socket.service();
    }

    pub(in crate::link) fn probe(&mut self) -> bool {
        let alive = self.socket.probe();
        self.socket_has_news |= !alive;
        alive
    }

    /// Whether its last frame waits for the peer's device to acknowledge the others.
    pub(super) fn is_lingering(&mut self) -> bool {
        self.last.is_some() && self.stream.as_mut().is_some_and(|stream| !stream.is_settled())
    }

    /// Writes the last frame, and gives its parts.
    pub(super) fn leave(mut self) -> (Box<TcpChannel>, Option<Stream>) {
        if let Some(header) = self.last {
            // If there is no room, it is because the peer is gone.
            _ = self.socket.write_last(header);
        }
        (self.socket, self.stream)
    }

    /// Logs the loss if messages have not reached the peer's program.
    pub(super) fn report_unread(&self, what: &str) {
        if let Some(count @ 1..) = self.stream.as_ref().map(Stream::unread) {
            warn!("{} {what} with up to {count} messages unread", self.peer);
        }
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.last.is_some()
    }
}

impl AsFd for VerbsChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Channel for VerbsChannel {
    fn kind(&self) -> LinkKind {
        let verbs = self.required || self.peer_switched || matches!(self.stage, Stage::Switched);
        if verbs { LinkKind::Verbs } else { LinkKind::Tcp }
    }

    fn incarnation(&self) -> Option<Incarnation> {
        self.socket.incarnation()
    }

    #[inline(never)]
    fn chunk(&self) -> usize {
        // The switch may come between this and the write.
        if self.stream.is_some() { CHUNK } else { self.socket.chunk() }
    }

    #[inline(never)]
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<Receipt>, Full> {
        if let Some(stream) = self.outgoing() {
            return Ok(stream.write(header, payload, level)?.map(Receipt::from));
        }
        if matches!(self.stage, Stage::Refused(_)) {
            return Err(Full);
        }
        self.socket.write(header, payload, level)
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        match &mut self.stream {
            Some(stream) if self.peer_switched || matches!(self.stage, Stage::Switched) => {
                stream.sign_off();
                self.last = Some(header);
                Ok(())
            }
            _ => self.socket.write_last(header),
        }
    }

    #[inline(never)]
    fn reached(&mut self, receipt: Receipt) -> bool {
        match Milestone::of(receipt).zip(self.stream.as_mut()) {
            Some((milestone, stream)) => stream.has_reached(milestone),
            None => self.socket.reached(receipt),
        }
    }

    #[inline(never)]
    fn peek(&mut self) -> Result<Option<Header>, End> {
        loop {
            let switched = self.outgoing().is_some();
            if let Stage::Refused(error) = self.stage {
                return Err(End::Unreached(error));
            }
            self.reading_stream = self.peer_switched;
            match &mut self.stream {
                Some(stream) if self.peer_switched => match stream.peek()? {
                    None if self.socket_has_news || stream.fault.is_some() => {}
                    frame => return Ok(frame),
                },
                Some(stream) if switched => stream.absorb(),
                _ => {}
            }

            self.reading_stream = false;
            if self.fault().is_some() {
                // The cause may be a close in good order, which only the socket can tell.
                self.socket.service();
            }
            let next = self.socket.peek();
            match next.map(|frame| frame.map(|header| (header.opcode(), header))) {
                Ok(Some((Some(Opcode::Card), header))) => self.on_card(&header)?,
                Ok(Some((Some(Opcode::Switch), _))) => self.on_switch()?,
                Ok(Some((opcode, _))) if opcode != Some(Opcode::Disconnect) => {
                    let late = Violation("it used the socket after its switch").into();
                    return if self.peer_switched { Err(late) } else { next };
                }
                Ok(None) if self.fault().is_none() => {
                    // From here on the poller speaks for the socket.
                    let done = switched && self.peer_switched;
                    self.socket_has_news = !done || self.socket.park() != Parked::Yes;
                    return Ok(None);
                }
                // The end comes behind all that the queue pair has received.
                _ if self.stream.as_mut().is_some_and(Stream::flush) => continue,
                Ok(None) => return Err(self.failure()),
                _ => return next,
            }
            self.socket.consume();
            self.socket.release();
        }
    }

    #[inline(never)]
    fn read(&mut self, into: &mut [u8]) -> usize {
        match self.incoming() {
            Some(stream) => stream.inbox.read(into),
            None => self.socket.read(into),
        }
    }

    #[inline(never)]
    fn consume(&mut self) {
        match self.incoming() {
            Some(stream) => stream.consume(),
            None => self.socket.consume(),
        }
    }

    #[inline(never)]
    fn release(&mut self) {
        self.stream.iter_mut().for_each(Stream::release);
        self.socket.release();
    }

    fn can_pull(&self) -> bool {
        false
    }

    fn pull(&mut self, _: u64, _: &mut [u8]) -> bool {
        false
    }

    fn expose(&mut self, bytes: &[u8]) -> Option<Remote> {
        self.outgoing()?.expose(bytes)
    }

    fn conceal(&mut self, remote: Remote) {
        self.stream.iter_mut().for_each(|stream| stream.conceal(remote));
    }

    fn fetch(&mut self, from: Remote, into: &mut [u8]) -> Option<Receipt> {
        let stream = self.stream.as_mut().filter(|_| self.peer_switched)?;
        stream.fetch(from, into).map(Receipt::from)
    }

    fn cheap_to_poll(&self) -> bool {
        !self.socket_has_news
    }

    #[inline(never)]
    fn park(&mut self) -> Parked {
        let reading = self.peer_switched;
        let quiet = self.stream.as_mut().is_none_or(|stream| stream.park(reading));
        let refused = matches!(self.stage, Stage::Refused(_));
        if quiet && !refused { self.socket.park() } else { Parked::No }
    }

    #[inline(never)]
    fn unpark(&mut self) {
        self.stream.iter_mut().for_each(Stream::unpark);
    }
}

impl VerbsChannel {
    #[cold]
    fn failure(&self) -> End {
        match self.fault() {
            Some(Fault::Peer(violation)) => return violation.into(),
            Some(Fault::Device(cause)) => {
                warn!("the queue pair to {} has failed: {cause}", self.peer)
            }
            None => {}
        }
        End::Lost(Error::Reset)
    }
}
