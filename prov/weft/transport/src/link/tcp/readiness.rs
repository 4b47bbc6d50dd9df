//! Whether a channel polls its socket directly, or waits for epoll.
//!
//! A direct read has the lowest latency, but costs a system call for each peer on each poll. So
//! only the few channels that became active last are *hot*, and read directly. One that stays hot
//! also leaves the epoll set, which would otherwise cost each packet a wake-up callback.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::epoll::EventFlags;
use rustix::io;

use super::TcpShared;
use super::socket::TcpSocket;
use crate::link::poller::Owner;
use crate::table::Key;

/// The most channels that are hot.
const MAX_HOT: u64 = 4;

/// After this many empty reads in a row, about 50 µs of them, a channel is no longer hot.
const MAX_EMPTY_READS: u32 = 192;

/// After this many reads that found bytes, a hot channel leaves the epoll set.
const READS_TO_UNWATCH: u32 = 32;

pub(super) struct Readiness {
    pub(super) shared: Arc<TcpShared>,
    owner: Owner,
    /// The events that the poller reports. If there are none, the socket is not in its set.
    events: EventFlags,
    /// The value of [`TcpShared::activations`] when the channel last became hot.
    activation: u64,
    empty_reads_left: u32,
    reads: u32,
}

impl Readiness {
    /// For a socket that the poller watches for input.
    pub(super) fn new(shared: &Arc<TcpShared>, key: Key) -> Self {
        let (shared, owner) = (shared.clone(), Owner::Channel(key));
        Self { shared, owner, events: EventFlags::IN, activation: 0, empty_reads_left: 0, reads: 0 }
    }

    /// Has the poller report input, and with `room` also that the socket is writable.
    pub(super) fn arm(&mut self, socket: &TcpSocket, room: bool) -> io::Result<()> {
        let events = if room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        self.reads = 0;
        match std::mem::replace(&mut self.events, events) {
            old if old == events => Ok(()),
            old if old.is_empty() => self.shared.poller.watch_for(socket, self.owner, events),
            _ => self.shared.poller.rewatch(socket, self.owner, events),
        }
    }

    pub(super) fn wants_room(&self) -> bool {
        self.events.contains(EventFlags::OUT)
    }

    pub(super) fn stop(&mut self, socket: &TcpSocket) {
        if !std::mem::replace(&mut self.events, EventFlags::empty()).is_empty() {
            self.shared.poller.unwatch(socket);
        }
    }

    fn is_hot(&self) -> bool {
        self.empty_reads_left > 0
            && self.shared.activations.load(Relaxed) - self.activation < MAX_HOT
    }

    /// Notes traffic on the channel.
    pub(super) fn mark_hot(&mut self) {
        if !self.is_hot() {
            (self.activation, self.reads) = (self.shared.activations.fetch_add(1, Relaxed) + 1, 0);
        }
        self.empty_reads_left = MAX_EMPTY_READS;
    }

    /// Whether to read the socket without an event. If not, the poller is armed to report one.
    pub(super) fn try_read(&mut self, socket: &TcpSocket) -> io::Result<bool> {
        let hot = self.is_hot();
        if hot {
            self.empty_reads_left -= 1;
        } else if self.events.is_empty() {
            self.arm(socket, false)?;
        }
        Ok(hot)
    }

    /// Counts a read that found bytes. Only a channel that reads its socket on every poll until it
    /// parks may call this, since the socket may leave the epoll set.
    pub(super) fn count_read(&mut self, socket: &TcpSocket) {
        self.reads = self.reads.saturating_add(1);
        if self.reads == READS_TO_UNWATCH {
            self.stop(socket);
        }
    }
}
