//! How a channel moves from its socket to a QP.
//!
//! Connecting QPs needs an answer from the peer's program, and a first message must not wait for
//! that. So frames go by the socket while the two ends exchange their [`QpInfo`]. The initiator
//! then probes the path, and sends [`Control::Switch`]: its later frames are on the QP. The
//! acceptor answers with its own. If anything fails before that, the channel stays on the socket.

use std::collections::VecDeque;

use tracing::error;
use zerocopy::{FromZeros, IntoBytes};

use super::VerbsChannel;
use crate::link::api::{Channel, End, Header, Violation};
use crate::link::handshake::VerbsMode;
use crate::link::tcp::{Control, TcpChannel};
use crate::link::verbs::REMEDY;
use crate::link::verbs::VerbsError;
use crate::link::verbs::qp_info::QpInfo;
use crate::link::verbs::rc::{RcEndpoint, RcFault};
use crate::link::verbs::token::RcToken;
use crate::{Address, Error, Level};

/// How far this end has come in moving its frames to the QP.
#[derive(Clone, Copy, Debug)]
pub(super) enum State {
    /// The initiator has sent its QP info.
    InfoSent,
    /// The acceptor waits for that.
    AwaitingInfo,
    /// The initiator waits for the completion that shows that the path works.
    Probing(RcToken),
    /// The acceptor waits for the initiator to switch.
    Connected,
    /// `Switch` waits for room in the socket.
    Switching,
    Switched,
    /// The frames stay on the socket.
    Declined,
    /// Verbs has failed, and one end allows no fallback, so the channel ends.
    Refused(Error),
}

impl VerbsChannel {
    /// A channel with no RC endpoint tells its peer so, and then uses only its socket.
    pub(in crate::link::verbs) fn new(
        socket: Box<TcpChannel>,
        peer: Address,
        rc: Result<RcEndpoint, Error>,
        required: bool,
    ) -> Self {
        let initiator = socket.is_initiator;
        let mut channel = Self {
            socket,
            rc: None,
            peer,
            state: if initiator { State::InfoSent } else { State::AwaitingInfo },
            required,
            unsent: VecDeque::new(),
            peer_switched: false,
            reading_rc: false,
            socket_is_ready: true,
            last: None,
        };
        match rc {
            Ok(rc) => {
                channel.unsent.extend(initiator.then_some((Control::QpInfo, Some(rc.qp_info))));
                channel.rc = Some(rc);
            }
            Err(error) => channel.fall_back(error, true),
        }
        channel.advance();
        channel
    }

    /// Takes the steps that need no frame from the peer.
    pub(super) fn advance(&mut self) {
        if let Some(rc) = &mut self.rc {
            rc.process_completions();
            match (self.state, rc.fault) {
                (State::InfoSent, _) if self.socket.peer_verbs == Some(VerbsMode::Off) => {
                    self.give_up(&VerbsError::Declined);
                }
                (State::Probing(_) | State::Connected, Some(RcFault::Device(cause))) => {
                    self.give_up(&VerbsError::NoPath(cause));
                }
                (State::Probing(probe), _) if rc.is_complete(probe) => self.switch(),
                _ => {}
            }
        }
        while let Some((control, qp_info)) = self.unsent.front() {
            let payload = qp_info.as_ref().map_or(&[][..], QpInfo::as_bytes);
            let header = control.header(0, payload.len());
            if self.socket.write(header, payload, Level::Inject).is_err() {
                return;
            }
            if *control == Control::Switch {
                self.state = State::Switched;
            }
            self.unsent.pop_front();
        }
    }

    fn switch(&mut self) {
        self.state = State::Switching;
        self.unsent.push_back((Control::Switch, None));
    }

    fn give_up(&mut self, error: &VerbsError) {
        if let Some(rc) = self.rc.take() {
            rc.retire();
            error!("cannot reach {} over verbs: {error}; {REMEDY}", self.peer);
        }
        self.fall_back(error.to_error(), *error != VerbsError::Declined);
    }

    fn fall_back(&mut self, error: Error, tell: bool) {
        self.unsent.extend(tell.then_some((Control::QpInfo, None)));
        self.state = match self.socket.peer_verbs {
            _ if self.required => State::Refused(error),
            Some(VerbsMode::Required) => State::Refused(Error::NoLink),
            _ => State::Declined,
        };
    }

    /// Handles the peer's QP info. An empty one declines verbs.
    pub(super) fn on_qp_info(&mut self, header: &Header) -> Result<(), End> {
        let mut qp_info = QpInfo::new_zeroed();
        let len = self.socket.read(qp_info.as_mut_bytes());
        let (rc, initiator) = match (self.state, &mut self.rc) {
            // The peer's QP failed after ours may have begun to carry frames.
            (State::Switching | State::Switched, _) if len == 0 => {
                return Err(End::Lost(Error::Reset));
            }
            _ if len == 0 => {
                self.give_up(&VerbsError::Declined);
                return Ok(());
            }
            // We have declined already, and the two frames crossed.
            (_, None) => return Ok(()),
            (State::InfoSent | State::AwaitingInfo, Some(rc))
                if header.len() == size_of::<QpInfo>() =>
            {
                (rc, matches!(self.state, State::InfoSent))
            }
            _ => {
                return Err(Violation("its QP info is out of turn, or has the wrong length").into());
            }
        };
        let connected = rc.connect(&qp_info.validate()?);
        match connected.and_then(|()| initiator.then(|| rc.probe()).transpose()) {
            Ok(Some(probe)) => self.state = State::Probing(probe),
            Ok(None) => {
                self.unsent.push_back((Control::QpInfo, Some(rc.qp_info)));
                self.state = State::Connected;
            }
            Err(error) => self.give_up(&error),
        }
        Ok(())
    }

    pub(super) fn on_switch(&mut self) -> Result<(), End> {
        match self.state {
            State::Connected => self.switch(),
            State::Switched if !self.peer_switched => {}
            State::Declined => return Err(End::Lost(Error::Reset)),
            _ => return Err(Violation("it switched out of turn").into()),
        }
        self.peer_switched = true;
        Ok(())
    }
}
