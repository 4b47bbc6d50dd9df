//! How a channel moves from its socket to a QP.
//!
//! Connecting QPs needs an answer from the peer's program, and a first message must not wait for
//! that. So frames go by the socket meanwhile:
//!
//! ```text
//!   initiator                                acceptor
//!      ------- invitation ------------------->         by the socket
//!      <------ request, reply, ready -------->         as datagrams, with retries
//!      <------ probe, and then probe -------->         on the QP, at the full MTU
//!      ------- Switch, and then Switch ------>         by the socket: later frames are on the QP
//! ```
//!
//! If anything fails before the first `Switch`, the channel stays on the socket. After the second,
//! each end closes the socket once the other has read all of it.

use std::collections::VecDeque;

use tracing::error;
use zerocopy::{FromZeros, IntoBytes};

use super::VerbsChannel;
use crate::link::api::{Channel, CompletionToken, End, Header, Violation};
use crate::link::handshake::VerbsMode;
use crate::link::tcp::{Control, TcpChannel};
use crate::link::verbs::admission::Ticket;
use crate::link::verbs::knock::Knocker;
use crate::link::verbs::manager::{Event, Invitation};
use crate::link::verbs::qp_info::QpInfo;
use crate::link::verbs::rc::{RcEndpoint, RcFault};
use crate::link::verbs::token::RcToken;
use crate::link::verbs::{REMEDY, VerbsError};
use crate::{Address, Error, Level};

/// How far this end has come in moving its frames to the QP.
#[derive(Clone, Copy, Debug)]
pub(super) enum State {
    /// It has no socket yet, and waits for its [turn](crate::link::verbs::admission).
    Deferred,
    /// The acceptor waits for the invitation.
    Uninvited,
    /// The peer's terms are to come in a datagram.
    Negotiating,
    /// The QP is connected, and its probe is yet to be sent. The initiator's waits for the peer's.
    Connected,
    /// The completion of the probe will show that the path works.
    Probing(RcToken),
    /// The acceptor waits for the initiator to switch.
    Probed,
    /// `Switch` waits for room in the socket.
    Switching,
    /// The token completes once the peer has read the socket up to the `Switch`.
    Switched(Option<CompletionToken>),
    /// The frames stay on the socket.
    Declined,
    /// Verbs has failed, and one end allows no fallback, so the channel ends.
    Refused(Error),
}

impl VerbsChannel {
    pub(in crate::link::verbs) fn new(peer: Address, required: bool) -> Self {
        Self {
            socket: None,
            ticket: None,
            rc: None,
            knocker: None,
            peer,
            incarnation: None,
            state: State::Deferred,
            required,
            unsent: VecDeque::new(),
            ping: None,
            peer_switched: false,
            reading_rc: false,
            socket_is_ready: true,
            last: None,
            peer_closed: false,
            end: None,
        }
    }

    /// A channel with no RC endpoint tells its peer so, and then uses only its socket. One with no
    /// `knocker` keeps the socket too, whose hang-up then tells that the peer has gone.
    pub(in crate::link::verbs) fn start(
        &mut self,
        (socket, ticket): (Box<TcpChannel>, Ticket),
        rc: Result<RcEndpoint, Error>,
        knocker: Option<Knocker>,
    ) {
        let initiator = socket.is_initiator;
        (self.socket, self.ticket, self.knocker) = (Some(socket), Some(ticket), knocker);
        self.state = if initiator { State::Negotiating } else { State::Uninvited };
        match rc {
            Ok(rc) => {
                if initiator {
                    let invitation = rc.manage(|manager, key| manager.invite(key, rc.qp_info));
                    self.unsent.push_back((Control::QpInfo, Some(invitation)));
                }
                self.rc = Some(rc);
            }
            Err(error) => self.fall_back(error, true),
        }
        self.advance();
    }

    /// The peer that a deferred channel is for.
    pub(in crate::link) fn deferred_call(&self) -> Option<Address> {
        matches!(self.state, State::Deferred).then_some(self.peer)
    }

    /// Ends a deferred channel, whose call has failed.
    pub(in crate::link) fn refuse(&mut self, error: Error) {
        self.state = State::Refused(error);
    }

    /// Takes the steps that need no frame or datagram from the peer.
    pub(super) fn advance(&mut self) {
        if let Err(error) = self.advance_qp() {
            self.give_up(&error);
        }
        let Some(socket) = &mut self.socket else { return };
        while let Some(&(control, invitation)) = self.unsent.front() {
            let payload = invitation.as_ref().map_or(&[][..], Invitation::as_bytes);
            let level = if control == Control::QpInfo { Level::Inject } else { Level::Delivery };
            let Ok(token) = socket.write(control.header(0, payload.len()), payload, level) else {
                return;
            };
            match control {
                Control::Switch => self.state = State::Switched(token),
                Control::Ping => self.ping = token,
                _ => {}
            }
            self.unsent.pop_front();
        }
    }

    fn advance_qp(&mut self) -> Result<(), VerbsError> {
        let (Some(rc), Some(socket)) = (&mut self.rc, &mut self.socket) else { return Ok(()) };
        rc.process_completions();
        match (self.state, rc.fault) {
            (State::Negotiating, _) if socket.peer_verbs == Some(VerbsMode::Off) => {
                return Err(VerbsError::Declined);
            }
            (State::Connected | State::Probing(_) | State::Probed, Some(RcFault::Device(why))) => {
                return Err(VerbsError::NoPath(why));
            }
            (State::Connected, _) if !socket.is_initiator || rc.arrived() > 0 => {
                self.state = rc.probe()?.map_or(State::Connected, State::Probing);
            }
            (State::Negotiating | State::Connected, _)
                if self.ping.is_some_and(|ping| socket.is_complete(ping)) =>
            {
                self.ping = None;
                rc.manage(|manager, key| manager.peer_polled(key));
            }
            (State::Probing(probe), _) if rc.is_complete(probe) => match socket.is_initiator {
                true => self.switch(),
                false => self.state = State::Probed,
            },
            _ => {}
        }
        Ok(())
    }

    /// Handles what the connection manager has for this channel.
    pub(super) fn handle_events(&mut self) {
        let Some(rc) = &self.rc else { return };
        let events = rc.context.lock().manager.take_events(rc.key);
        if events.is_empty() {
            return;
        }
        for event in events {
            let connecting = matches!(self.state, State::Negotiating | State::Connected);
            match event {
                Event::Requested(_, terms) | Event::Replied(_, terms) => self.on_terms(terms),
                Event::Silent(_) if connecting => self.unsent.push_back((Control::Ping, None)),
                Event::Unreachable(_) if connecting => self.give_up(&VerbsError::Unanswered),
                Event::Disconnected(_) => self.end = Some(End::Disconnected),
                _ => {}
            }
        }
        // That sends the reply, now that the QP is connected.
        self.rc.iter().for_each(|rc| rc.manage(|_, _| ()));
    }

    fn on_terms(&mut self, terms: QpInfo) {
        let Some(rc) = &mut self.rc else { return };
        let terms = terms.validate().map_err(|Violation(what)| VerbsError::BadTerms(what));
        let connect = |terms: QpInfo| {
            rc.connect(&terms)?;
            rc.context.lock().manager.resolve(&terms.address)
        };
        match terms.and_then(connect) {
            Ok(()) => self.state = State::Connected,
            Err(error) => self.give_up(&error),
        }
    }

    fn switch(&mut self) {
        self.state = State::Switching;
        self.rc.iter_mut().for_each(|rc| rc.one_sided.allow());
        self.unsent.push_back((Control::Switch, None));
    }

    fn give_up(&mut self, error: &VerbsError) {
        if let Some(rc) = self.rc.take() {
            rc.manage(|manager, key| manager.end(key, None));
            rc.retire();
            error!("cannot reach {} over verbs: {error}; {REMEDY}", self.peer);
        }
        self.fall_back(error.to_error(), *error != VerbsError::Declined);
    }

    fn fall_back(&mut self, error: Error, tell: bool) {
        self.ticket = None;
        self.unsent.extend(tell.then_some((Control::QpInfo, None)));
        self.state = match self.socket.as_ref().and_then(|socket| socket.peer_verbs) {
            _ if self.required => State::Refused(error),
            Some(VerbsMode::Required) => State::Refused(Error::NoLink),
            _ => State::Declined,
        };
    }

    /// Handles the control frame that the socket shows, and moves past it.
    pub(super) fn on_control(&mut self, control: Control, header: &Header) -> Result<(), End> {
        let Some(socket) = &mut self.socket else { return Ok(()) };
        let mut invitation = Invitation::new_zeroed();
        socket.read(invitation.as_mut_bytes());
        socket.consume();
        socket.release();
        match control {
            Control::QpInfo if header.len() == 0 => self.on_decline(),
            Control::QpInfo if header.len() == size_of::<Invitation>() => {
                self.on_invitation(&invitation)
            }
            Control::Switch => self.on_switch(),
            // The cursor has answered it.
            Control::Ping => Ok(()),
            _ => Err(Violation("it sent a control frame of the wrong length").into()),
        }
    }

    fn on_decline(&mut self) -> Result<(), End> {
        // The peer's QP failed after ours may have begun to carry frames.
        if matches!(self.state, State::Switching | State::Switched(_)) {
            return Err(End::Lost(Error::Reset));
        }
        self.give_up(&VerbsError::Declined);
        Ok(())
    }

    fn on_invitation(&mut self, invitation: &Invitation) -> Result<(), End> {
        match (self.state, &self.rc) {
            // We have declined already, and the two frames crossed.
            (_, None) => {}
            (State::Uninvited, Some(rc)) => {
                match rc.manage(|manager, key| manager.request(key, invitation, rc.qp_info)) {
                    Ok(()) => self.state = State::Negotiating,
                    Err(error) => self.give_up(&error),
                }
            }
            _ => return Err(Violation("its invitation is out of turn").into()),
        }
        Ok(())
    }

    fn on_switch(&mut self) -> Result<(), End> {
        let acceptor = self.socket.as_ref().is_some_and(|socket| !socket.is_initiator);
        match self.state {
            // The initiator has had our probe, even if its acknowledgement is still on the way.
            State::Probing(_) | State::Probed if acceptor => self.switch(),
            State::Switched(_) if !self.peer_switched => {}
            State::Declined => return Err(End::Lost(Error::Reset)),
            _ => return Err(Violation("it switched out of turn").into()),
        }
        self.peer_switched = true;
        Ok(())
    }

    /// Whether the socket has had its last frame in both directions, so that the peer may close it.
    pub(super) fn has_left_socket(&self) -> bool {
        self.knocker.is_some() && self.peer_switched && self.has_switched()
    }

    /// Gives up the socket if the peer has read all of it. Returns whether it did.
    pub(super) fn drop_socket(&mut self) -> bool {
        let (true, State::Switched(token), Some(rc)) =
            (self.has_left_socket(), self.state, &self.rc)
        else {
            return false;
        };
        let is_read = |socket: &mut Box<TcpChannel>| token.is_none_or(|it| socket.is_complete(it));
        let Some(socket) = self.socket.take_if(is_read) else { return false };
        (self.incarnation, self.socket_is_ready, self.ticket) = (socket.incarnation(), false, None);
        rc.context.lock().spent_sockets.push(*socket);
        true
    }
}
