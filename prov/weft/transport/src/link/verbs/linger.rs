//! Detached channels that linger, until the peer's device has acknowledged what they sent. That
//! needs nothing of the peer's program. Only then is the peer told, so that nothing is overtaken.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use rustix::event::epoll::EventFlags;

use super::rc::RcEndpoint;
use super::{GRACE, VerbsChannel};
use crate::LinkKind;
use crate::link::poller::{Owner, Poller};
use crate::link::tcp::TcpLink;

pub(super) struct LingeringChannels {
    /// Each with the deadline at which it is abandoned.
    channels: Vec<(VerbsChannel, Instant)>,
    /// Once the whole link is closing: the endpoints that are done, to be destroyed with it.
    finished: Option<Vec<RcEndpoint>>,
    poller: Arc<Poller>,
}

impl LingeringChannels {
    pub(super) fn new(poller: &Arc<Poller>) -> Self {
        Self { channels: Vec::new(), finished: None, poller: poller.clone() }
    }

    /// Takes the channel apart by `deadline` at the latest, and hands any socket to `tcp`.
    pub(super) fn add(&mut self, mut channel: VerbsChannel, deadline: Instant, tcp: &mut TcpLink) {
        if !channel.is_lingering() || channel.is_deserted(Instant::now()) {
            return self.release(channel, tcp);
        }
        // Nobody reads the socket now, so only its hang-up is watched. If that fails, a sleeper
        // notices the hang-up later.
        if let Some(socket) = channel.unwatch() {
            let owner = Owner::link(LinkKind::Verbs, socket);
            _ = self.poller.watch_for(socket, owner, EventFlags::RDHUP);
        }
        self.channels.push((channel, deadline));
    }

    /// Notes that the whole link is closing, and brings any later deadline forward.
    pub(super) fn close_by(&mut self, deadline: Instant) {
        self.channels.iter_mut().for_each(|(_, own)| *own = deadline.min(*own));
        self.finished = Some(Vec::new());
    }

    /// Releases the channels that are acknowledged, deserted or late. Returns whether there were
    /// any.
    pub(super) fn poll(&mut self, tcp: &mut TcpLink) -> bool {
        if self.channels.is_empty() {
            return false;
        }
        let (now, channels) = (Instant::now(), std::mem::take(&mut self.channels));
        let count = channels.len();
        for (mut channel, deadline) in channels {
            if channel.is_lingering() && !channel.is_deserted(now) {
                if now < deadline {
                    self.channels.push((channel, deadline));
                    continue;
                }
                if !channel.has_delivered_all() {
                    channel.report_unread("is given up");
                }
            }
            channel.lifeline().into_iter().for_each(|socket| self.poller.unwatch(socket));
            self.release(channel, tcp);
        }
        self.channels.len() < count
    }

    fn release(&mut self, channel: VerbsChannel, tcp: &mut TcpLink) {
        // Only a program answers a datagram, and a close waits for none.
        let patience = if self.finished.is_some() { Duration::ZERO } else { GRACE };
        let (socket, rc) = channel.into_parts(patience);
        socket.into_iter().for_each(|socket| tcp.detach(*socket));
        match &mut self.finished {
            Some(finished) => finished.extend(rc),
            None => rc.into_iter().for_each(RcEndpoint::retire),
        }
    }

    pub(super) fn holds_user_buffers(&self) -> bool {
        self.channels.iter().any(|(channel, _)| channel.holds_user_buffers())
    }

    /// When [`poll`](Self::poll) has work that no descriptor will signal.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let times =
            self.channels.iter().flat_map(|(it, deadline)| [Some(*deadline), it.next_knock()]);
        times.flatten().min()
    }

    /// The descriptors that signal that a peer has gone.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.channels.iter().filter_map(|(channel, _)| channel.descriptor())
    }
}
