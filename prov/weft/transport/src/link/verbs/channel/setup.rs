//! How a channel moves from its socket to a queue pair.
//!
//! To connect queue pairs takes an answer from the peer's program, and a first message may not
//! wait for that. So frames go by the socket while the two ends exchange `Card`s. The caller then
//! probes the path, and writes `Switch`: its later frames are on the queue pair. The callee answers
//! in kind. If anything fails before that, the socket simply goes on.

use std::collections::VecDeque;

use tracing::warn;
use zerocopy::{FromZeros, IntoBytes};

use super::VerbsChannel;
use crate::link::api::{Channel, End, Header, Violation};
use crate::link::handshake::VerbsMode;
use crate::link::tcp::{Control, TcpChannel};
use crate::link::verbs::Obstacle;
use crate::link::verbs::card::Card;
use crate::link::verbs::milestone::Milestone;
use crate::link::verbs::stream::{Fault, Stream};
use crate::{Address, Error, Level};

/// How far this end's frames are on their way to the queue pair.
#[derive(Clone, Copy, Debug)]
pub(super) enum Stage {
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

impl VerbsChannel {
    /// A channel with no `stream` tells its peer so, and then is only its socket.
    pub(in crate::link::verbs) fn new(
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
                channel.owed.extend(calling.then_some((Control::QpInfo, Some(stream.card))));
                channel.stream = Some(stream);
            }
            Err(error) => channel.fall_back(error, true),
        }
        channel.advance();
        channel
    }

    /// Does what the setup can do without a frame from the peer.
    pub(super) fn advance(&mut self) {
        if let Some(stream) = &mut self.stream {
            stream.absorb();
            match (self.stage, stream.fault) {
                (Stage::Offered, _) if self.socket.peer_verbs == Some(VerbsMode::Off) => {
                    self.give_up(&Obstacle::Declined);
                }
                (Stage::Probing(_) | Stage::Connected, Some(Fault::Device(cause))) => {
                    self.give_up(&Obstacle::NoPath(cause));
                }
                (Stage::Probing(probe), _) if stream.has_reached(probe) => self.switch(),
                _ => {}
            }
        }
        while let Some((control, card)) = self.owed.front() {
            let payload = card.as_ref().map_or(&[][..], Card::as_bytes);
            let header = control.header(0, payload.len());
            if self.socket.write(header, payload, Level::Inject).is_err() {
                return;
            }
            if *control == Control::Switch {
                self.stage = Stage::Switched;
            }
            self.owed.pop_front();
        }
    }

    fn switch(&mut self) {
        self.stage = Stage::Switching;
        self.owed.push_back((Control::Switch, None));
    }

    fn give_up(&mut self, obstacle: &Obstacle) {
        if let Some(stream) = self.stream.take() {
            stream.retire();
            warn!("cannot reach {} over verbs: {obstacle}", self.peer);
        }
        self.fall_back(obstacle.error(), *obstacle != Obstacle::Declined);
    }

    fn fall_back(&mut self, error: Error, tell: bool) {
        self.owed.extend(tell.then_some((Control::QpInfo, None)));
        self.stage = match self.socket.peer_verbs {
            _ if self.required => Stage::Refused(error),
            Some(VerbsMode::Required) => Stage::Refused(Error::NoLink),
            _ => Stage::Declined,
        };
    }

    /// A `Card` with no payload declines.
    pub(super) fn on_card(&mut self, header: &Header) -> Result<(), End> {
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
                self.owed.push_back((Control::QpInfo, Some(stream.card)));
                self.stage = Stage::Connected;
            }
            Err(obstacle) => self.give_up(&obstacle),
        }
        Ok(())
    }

    pub(super) fn on_switch(&mut self) -> Result<(), End> {
        match self.stage {
            Stage::Connected => self.switch(),
            Stage::Switched if !self.peer_switched => {}
            Stage::Declined => return Err(End::Lost(Error::Reset)),
            _ => return Err(Violation("it switched out of turn").into()),
        }
        self.peer_switched = true;
        Ok(())
    }
}
