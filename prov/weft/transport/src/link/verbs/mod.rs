//! The verbs link, for peers on an InfiniBand or RoCE fabric.
//!
//! A [`channel`] is a TCP connection that moves to a reliable-connected queue pair. Its [`stream`]
//! cuts frames into segments, which are sent on [`credit`] into buffers of the [`hub`]'s shared
//! receive queue. A long message is not sent: its receiver [`fetch`]es it.

mod card;
mod channel;
mod credit;
mod fetch;
mod hub;
mod ibv;
mod inbox;
mod lingering;
mod milestone;
mod obstacle;
mod select;
mod stream;

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use spin::mutex::SpinMutex;
use tracing::{info, warn};

pub(super) use self::channel::VerbsChannel;
use self::hub::{Hub, SharedHub};
use self::lingering::Lingering;
use self::obstacle::Obstacle;
use self::select::Criteria;
use self::stream::Stream;
use super::handshake::VerbsMode;
use super::poller::{Owner, Poller};
use super::tcp::{TcpChannel, TcpLink};
use crate::table::Key;
use crate::{Address, Config, Error, LinkKind};

pub(super) struct VerbsLink {
    /// It is opened for the first peer that no better link reaches.
    hub: Option<Result<SharedHub, Error>>,
    lingering: Lingering,
    criteria: Criteria,
    required: bool,
    poller: Arc<Poller>,
    close_timeout: Duration,
    /// The obstacle that the log last heard of.
    reported: Option<Obstacle>,
}

impl VerbsLink {
    /// `None` if the machine has no device, unless verbs is required.
    pub(super) fn open(
        wanted: VerbsMode,
        config: &Config,
        poller: &Arc<Poller>,
    ) -> Result<Option<Self>, Error> {
        let required = wanted == VerbsMode::Required;
        if !required && !ibv::has_devices() {
            info!("not using verbs: {}", Obstacle::NoDevice);
            return Ok(None);
        }
        let ip = Some(config.listen.ip()).filter(|ip| !ip.is_unspecified());
        let mut link = Self {
            hub: None,
            lingering: Lingering::new(poller),
            criteria: Criteria {
                ip: ip.unwrap_or(config.interface),
                named: config.rdma_device.clone(),
            },
            required,
            poller: poller.clone(),
            close_timeout: config.close_timeout,
            reported: None,
        };
        if required {
            link.hub()?;
        }
        Ok(Some(link))
    }

    fn hub(&mut self) -> Result<SharedHub, Error> {
        let hub =
            self.hub.take().unwrap_or_else(|| self.open_hub().map_err(|why| self.report(why)));
        self.hub.insert(hub).clone()
    }

    fn open_hub(&mut self) -> Result<SharedHub, Obstacle> {
        let hub = Hub::open(self.criteria.clone())?;
        for fd in hub.descriptors() {
            let watched = self.poller.watch(fd, Owner::Link(LinkKind::Verbs, fd.as_raw_fd()));
            watched.map_err(|errno| Obstacle::Call("epoll_ctl", errno))?;
        }
        self.lingering.completions = Some(hub.queues.channel.clone());
        Ok(Arc::new(SpinMutex::new(hub)))
    }

    fn report(&mut self, obstacle: Obstacle) -> Error {
        let error = obstacle.error();
        if self.reported.as_ref() != Some(&obstacle) {
            warn!("cannot use verbs: {obstacle}");
            self.reported = Some(obstacle);
        }
        error
    }

    fn opened(&self) -> Option<&SharedHub> {
        self.hub.as_ref()?.as_ref().ok()
    }

    /// Begins to move a new TCP channel, called or accepted, to a queue pair.
    pub(super) fn adopt(
        &mut self,
        socket: Box<TcpChannel>,
        peer: Address,
        key: Key,
    ) -> Box<VerbsChannel> {
        let stream =
            self.hub().and_then(|hub| Stream::new(&hub, key).map_err(|why| self.report(why)));
        Box::new(VerbsChannel::new(socket, peer, stream, self.required))
    }

    /// Notes that one of the device's descriptors has news.
    pub(super) fn on_readable(&mut self) {
        let Some(mut hub) = self.opened().map(|hub| hub.lock()) else { return };
        hub.attend();
        // Those of a device that is gone are readable for ever.
        if hub.has_failed() {
            hub.descriptors().into_iter().for_each(|fd| self.poller.unwatch(fd));
        }
    }

    /// Lists the parked channels that have completions, and sees off the detached that are done.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>, tcp: &mut TcpLink) {
        if let Some(hub) = self.opened() {
            let mut hub = hub.lock();
            hub.poll();
            ready.append(&mut hub.woken);
        }
        // Last, so that a completion which it does not see keeps the context awake.
        self.lingering.poll(tcp);
    }

    /// Has the device interrupt a sleep, which it does only if asked before each. Returns whether
    /// there is news already.
    pub(super) fn arm(&self) -> bool {
        self.opened().is_some_and(|hub| {
            let mut hub = hub.lock();
            hub.arm();
            !hub.woken.is_empty()
        })
    }

    /// The channel may linger. Returns whether the device could reach a buffer of its operations,
    /// which then must not end while the link [`holds_user_buffers`](Self::holds_user_buffers).
    pub(super) fn detach(&mut self, channel: VerbsChannel, tcp: &mut TcpLink) -> bool {
        let holds_user_buffers = channel.holds_user_buffers();
        let began = channel.leaving_since().unwrap_or_else(|| {
            channel.report_unread("was disconnected");
            Instant::now()
        });
        self.lingering.add(channel, began + self.close_timeout, tcp);
        holds_user_buffers
    }

    /// From now on, queue pairs are destroyed only with the link.
    pub(super) fn detach_all(
        &mut self,
        channels: Vec<VerbsChannel>,
        deadline: Instant,
        tcp: &mut TcpLink,
    ) {
        self.lingering.close_by(deadline);
        channels.into_iter().for_each(|channel| self.lingering.add(channel, deadline, tcp));
    }

    /// Whether the device may still use a buffer of a detached channel's operations.
    pub(super) fn holds_user_buffers(&self) -> bool {
        self.lingering.holds_user_buffers()
    }

    /// Sees off the detached channels that are done, and has the device announce news of the rest.
    pub(super) fn reap(&mut self, tcp: &mut TcpLink) {
        // The flush of a queue pair that is done swallows the announcements for the others.
        while self.deadline().is_some() {
            self.arm();
            if !self.lingering.poll(tcp) {
                return;
            }
        }
    }

    /// When the first detached channel is given up.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.lingering.deadline()
    }

    /// What tells of news for the detached channels.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.lingering.descriptors()
    }
}
