//! The states of one end of a connection.
//!
//! ```text
//!   Invited                               (the invitation, by the socket)
//!      |      <------- request --------   Requesting
//!   Replying  -------- reply --------->       |
//!      |      <------- ready ----------   Connected
//!   Connected
//!                 then, from either end and any state:
//!   Disconnecting ---- disconnect ---->   (freed)
//!   (freed)   <--- disconnect reply ---
//! ```

use std::time::{Duration, Instant};

use super::datagram::{Datagram, Invitation, Kind, Plain};
use super::{Event, Id};

/// The first wait for an answer, which doubles with each try. Connecting a QP takes the peer some
/// system calls, while frames flow by the socket. A disconnect has a close waiting for it.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(8);
const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(1);
const MAX_TIMEOUT: Duration = Duration::from_millis(256);

/// The tries after which each further one needs evidence that the peer's program is polling.
const BLIND_TRIES: u8 = 3;

/// The tries that show that there is no path. They take 5 s. If a fifth of all datagrams is lost,
/// they all fail for one connection in 10^10.
const MAX_TRIES: u8 = 24;

#[derive(Clone, Copy)]
enum State<T> {
    /// The first three hold our terms.
    Invited(T),
    Requesting(T),
    Replying(T),
    Connected,
    /// Until that deadline at most.
    Disconnecting(Instant),
}

/// What a connection does when its timer expires.
pub(super) enum Action<A, T> {
    Send(Kind, Invitation<A>, Option<T>),
    Report(Event<T>),
}

pub(super) struct Connection<A, T> {
    state: State<T>,
    /// The other end. The one that invites learns it from the request.
    peer: Option<Invitation<A>>,
    /// How often this state's datagram has been sent.
    tries: u8,
    /// Whether the peer's program is known to have polled since the last time.
    polled: bool,
    due: Option<Instant>,
}

impl<A: Plain, T: Plain> Connection<A, T> {
    pub(super) fn invited(terms: T) -> Self {
        Self { state: State::Invited(terms), peer: None, tries: 0, polled: false, due: None }
    }

    pub(super) fn requesting(peer: Invitation<A>, terms: T, now: Instant) -> Self {
        let state = State::Requesting(terms);
        Self { state, peer: Some(peer), tries: 0, polled: false, due: Some(now) }
    }

    /// When [`on_timer`](Self::on_timer) must be called.
    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    fn enter(&mut self, state: State<T>, due: Option<Instant>) {
        (self.state, self.tries, self.due) = (state, 0, due);
    }

    pub(super) fn disconnect(&mut self, now: Instant, deadline: Instant) {
        match &mut self.state {
            State::Disconnecting(own) => {
                *own = deadline.min(*own);
                self.due = self.due.min(Some(deadline));
            }
            _ => self.enter(State::Disconnecting(deadline), Some(now)),
        }
    }

    pub(super) fn on_peer_polled(&mut self, now: Instant) {
        if matches!(self.state, State::Requesting(_) | State::Replying(_)) && self.due.is_none() {
            (self.polled, self.due) = (true, Some(now));
        }
    }

    pub(super) fn on_datagram(
        &mut self,
        id: Id,
        kind: Kind,
        datagram: &Datagram<A, T>,
        now: Instant,
    ) -> Option<Event<T>> {
        if self.peer.is_some_and(|peer| peer.name != datagram.from.name) {
            return None;
        }
        match (self.state, kind) {
            (State::Invited(terms), Kind::Request) => {
                self.peer = Some(datagram.from);
                self.enter(State::Replying(terms), Some(now));
                Some(Event::Requested(id, datagram.terms))
            }
            (State::Requesting(_), Kind::Reply) => {
                self.enter(State::Connected, Some(now));
                Some(Event::Replied(id, datagram.terms))
            }
            // Nothing answers a ready, so a repeated reply is the only sign of its loss.
            (State::Connected, Kind::Reply) => {
                self.due.get_or_insert(now);
                None
            }
            (State::Replying(_), Kind::Ready) => {
                self.enter(State::Connected, None);
                Some(Event::Ready(id))
            }
            (State::Disconnecting(_), Kind::Disconnect | Kind::DisconnectReply) => {
                Some(Event::Released(id))
            }
            (_, Kind::Disconnect) => Some(Event::Disconnected(id)),
            // A duplicate, or one that was overtaken.
            _ => None,
        }
    }

    pub(super) fn on_timer(&mut self, id: Id, now: Instant) -> Action<A, T> {
        self.due = None;
        // A disconnect before any request has nobody to tell.
        let Some(peer) = self.peer else { return Action::Report(Event::Released(id)) };
        let (kind, terms) = match self.state {
            State::Requesting(terms) => (Kind::Request, terms),
            State::Invited(terms) | State::Replying(terms) => (Kind::Reply, terms),
            State::Connected => return Action::Send(Kind::Ready, peer, None),
            State::Disconnecting(deadline) if self.tries > 0 && now >= deadline => {
                return Action::Report(Event::Released(id));
            }
            State::Disconnecting(deadline) => {
                self.due = Some(deadline.min(now + self.back_off(DISCONNECT_TIMEOUT)));
                return Action::Send(Kind::Disconnect, peer, None);
            }
        };
        match self.tries {
            BLIND_TRIES.. if !self.polled => Action::Report(Event::Silent(id)),
            MAX_TRIES.. => Action::Report(Event::Unreachable(id)),
            _ => {
                self.due = Some(now + self.back_off(CONNECT_TIMEOUT));
                Action::Send(kind, peer, Some(terms))
            }
        }
    }

    /// Counts a try, and returns how long to wait for its answer.
    fn back_off(&mut self, first: Duration) -> Duration {
        let timeout = MAX_TIMEOUT.min(first * 2u32.saturating_pow(self.tries.into()));
        (self.tries, self.polled) = (self.tries.saturating_add(1), false);
        timeout
    }
}
