//! Detached channels that linger. The last frame goes by the socket, and must not overtake those on
//! the QP, so it waits until the peer's device has acknowledged them. That needs nothing of the
//! peer's program.

use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::VerbsChannel;
use super::ibv::CompletionChannel;
use super::rc::RcEndpoint;
use crate::LinkKind;
use crate::link::poller::{Owner, Poller};
use crate::link::tcp::TcpLink;

pub(super) struct LingeringChannels {
    /// Each with the deadline at which it is abandoned.
    channels: Vec<(VerbsChannel, Instant)>,
    /// Once the whole link is closing: the endpoints that are done, to be destroyed with it.
    finished: Option<Vec<RcEndpoint>>,
    pub(super) completions: Option<CompletionChannel>,
    poller: Arc<Poller>,
}

impl LingeringChannels {
    pub(super) fn new(poller: &Arc<Poller>) -> Self {
        Self { channels: Vec::new(), finished: None, completions: None, poller: poller.clone() }
    }

    /// Hands the channel's socket to `tcp`, by `deadline` at the latest.
    pub(super) fn add(&mut self, mut channel: VerbsChannel, deadline: Instant, tcp: &mut TcpLink) {
        if !channel.is_lingering() {
            return self.release(channel, tcp);
        }
        // Nobody reads the socket now, so only its hang-up is watched. If that fails, a sleeper
        // notices the hang-up later.
        channel.unwatch();
        let owner = Owner::link(LinkKind::Verbs, &channel);
        _ = self.poller.watch_for(&channel, owner, EventFlags::RDHUP);
        self.channels.push((channel, deadline));
    }

    /// Notes that the whole link is closing, and brings any later deadline forward.
    pub(super) fn close_by(&mut self, deadline: Instant) {
        self.channels.iter_mut().for_each(|(_, own)| *own = deadline.min(*own));
        self.finished = Some(Vec::new());
    }

    /// Releases the channels that are acknowledged, hung up or late. Returns whether there were
    /// any.
    pub(super) fn poll(&mut self, tcp: &mut TcpLink) -> bool {
        if self.channels.is_empty() {
            return false;
        }
        let mut sockets: Vec<_> = self.hang_ups().collect();
        _ = poll(&mut sockets, Some(&Timespec::default()));
        let hung_up: Vec<_> = sockets.iter().map(|socket| !socket.revents().is_empty()).collect();
        let (now, channels) = (Instant::now(), std::mem::take(&mut self.channels));
        let count = channels.len();
        for ((mut channel, deadline), hung_up) in channels.into_iter().zip(hung_up) {
            if !hung_up && channel.is_lingering() {
                if now < deadline {
                    self.channels.push((channel, deadline));
                    continue;
                }
                channel.report_unread("is given up");
            }
            self.poller.unwatch(&channel);
            self.release(channel, tcp);
        }
        self.channels.len() < count
    }

    fn release(&mut self, channel: VerbsChannel, tcp: &mut TcpLink) {
        let (socket, rc) = channel.into_parts();
        tcp.detach(*socket);
        match &mut self.finished {
            Some(finished) => finished.extend(rc),
            None => rc.into_iter().for_each(RcEndpoint::retire),
        }
    }

    pub(super) fn holds_user_buffers(&self) -> bool {
        self.channels.iter().any(|(channel, _)| channel.holds_user_buffers())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.channels.iter().map(|&(_, deadline)| deadline).min()
    }

    /// The descriptors that signal hang-ups and, if the CQ is armed, acknowledgements.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let completions = self.completions.as_ref().filter(|_| !self.channels.is_empty());
        self.hang_ups().chain(completions.map(|fd| PollFd::new(fd, PollFlags::IN)))
    }

    fn hang_ups(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.channels.iter().map(|(channel, _)| PollFd::new(channel, PollFlags::RDHUP))
    }
}
