//! How a channel learns that its socket has news: by reading it, or from the poller.
//!
//! The few channels that came into use last are hot, and read their sockets on every poll. The rest
//! wait for the poller, so a poll costs no more with many peers. One that stays hot leaves the
//! poller, which would cost each packet a wake-up.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::epoll::EventFlags;
use rustix::io;

use super::Shared;
use super::socket::Socket;
use crate::link::poller::Owner;
use crate::table::Key;

/// The most channels that are hot.
const HOT: u64 = 4;

/// The empty reads in a row, some 50 µs of them, after which a channel is cold.
const TRIES: u32 = 192;

/// The fruitful reads after which a hot channel leaves the poller.
const STREAK: u32 = 32;

pub(super) struct Watch {
    pub(super) shared: Arc<Shared>,
    owner: Owner,
    /// What the poller reports. With none, the socket is not in it.
    events: EventFlags,
    /// The value of [`Shared::turns`] when the channel last became hot.
    turn: u64,
    tries: u32,
    streak: u32,
}

impl Watch {
    /// For a socket that the poller watches for input.
    pub(super) fn new(shared: &Arc<Shared>, key: Key) -> Self {
        let (shared, owner) = (shared.clone(), Owner::Channel(key));
        Self { shared, owner, events: EventFlags::IN, turn: 0, tries: 0, streak: 0 }
    }

    /// Has the poller report input, and room too if that is wanted.
    pub(super) fn report(&mut self, socket: &Socket, room: bool) -> io::Result<()> {
        let events = if room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        self.streak = 0;
        match std::mem::replace(&mut self.events, events) {
            old if old == events => Ok(()),
            old if old.is_empty() => self.shared.poller.watch_for(socket, self.owner, events),
            _ => self.shared.poller.rewatch(socket, self.owner, events),
        }
    }

    pub(super) fn wants_room(&self) -> bool {
        self.events.contains(EventFlags::OUT)
    }

    pub(super) fn stop(&mut self, socket: &Socket) {
        if !std::mem::replace(&mut self.events, EventFlags::empty()).is_empty() {
            self.shared.poller.unwatch(socket);
        }
    }

    fn is_hot(&self) -> bool {
        self.tries > 0 && self.shared.turns.load(Relaxed) - self.turn < HOT
    }

    /// The channel is in use.
    pub(super) fn warm(&mut self) {
        if !self.is_hot() {
            (self.turn, self.streak) = (self.shared.turns.fetch_add(1, Relaxed) + 1, 0);
        }
        self.tries = TRIES;
    }

    /// Whether to read the socket though nothing was reported. If not, the poller will report.
    pub(super) fn try_read(&mut self, socket: &Socket) -> io::Result<bool> {
        let hot = self.is_hot();
        if hot {
            self.tries -= 1;
        } else if self.events.is_empty() {
            self.report(socket, false)?;
        }
        Ok(hot)
    }

    /// A read brought bytes, to a channel that will be polled until it parks.
    pub(super) fn count_read(&mut self, socket: &Socket) {
        self.streak = self.streak.saturating_add(1);
        if self.streak == STREAK {
            self.stop(socket);
        }
    }
}
