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
mod milestone;
mod obstacle;
mod select;
mod stream;

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use spin::mutex::SpinMutex;
use tracing::{info, warn};

pub(super) use self::channel::VerbsChannel;
use self::hub::{Hub, SharedHub};
use self::obstacle::Obstacle;
use self::select::Criteria;
use self::stream::Stream;
use super::greeting::Verbs;
use super::poller::{Owner, Poller};
use super::tcp::{TcpChannel, TcpLink};
use crate::protocol::table::Key;
use crate::{Address, Config, Disconnect, Error, LinkKind};

pub(super) struct VerbsLink {
    /// It is opened for the first peer that no better link reaches.
    hub: Option<Result<SharedHub, Error>>,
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
        wanted: Verbs,
        config: &Config,
        poller: &Arc<Poller>,
    ) -> Result<Option<Self>, Error> {
        let required = wanted == Verbs::Required;
        if !required && !ibv::has_devices() {
            info!("not using verbs: {}", Obstacle::NoDevice);
            return Ok(None);
        }
        let ip = Some(config.listen.ip()).filter(|ip| !ip.is_unspecified());
        let mut link = Self {
            hub: None,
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

    fn open_hub(&self) -> Result<SharedHub, Obstacle> {
        let hub = Hub::open(self.criteria.clone())?;
        for fd in hub.descriptors() {
            let watched = self.poller.watch(fd, Owner::Link(LinkKind::Verbs, fd.as_raw_fd()));
            watched.map_err(|errno| Obstacle::Call("epoll_ctl", errno))?;
        }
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
    pub(super) fn knock(&mut self) {
        let Some(mut hub) = self.opened().map(|hub| hub.lock()) else { return };
        hub.attend();
        // Those of a device that is gone are readable for ever.
        if hub.has_failed() {
            hub.descriptors().into_iter().for_each(|fd| self.poller.unwatch(fd));
        }
    }

    /// Lists the parked channels that have completions.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>) {
        if let Some(hub) = self.opened() {
            let mut hub = hub.lock();
            hub.poll();
            ready.append(&mut hub.woken);
        }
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

    /// The queue pair is destroyed before this returns, and the operations get their buffers back.
    pub(super) fn detach(&mut self, mut channel: VerbsChannel, tcp: &mut TcpLink) {
        if !channel.is_leaving() {
            channel.report_unread("was disconnected");
        }
        self.linger(vec![&mut channel], Instant::now() + self.close_timeout);
        let (socket, stream) = channel.leave();
        tcp.detach(*socket);
        stream.into_iter().for_each(Stream::retire);
    }

    /// Closes `channels`, and the plain `sockets` with them, by one deadline.
    pub(super) fn detach_all(
        &mut self,
        mut channels: Vec<VerbsChannel>,
        mut sockets: Vec<TcpChannel>,
        tcp: &mut TcpLink,
        how: Disconnect,
    ) {
        let began = Instant::now();
        let mut streams = Vec::new();
        let mut leave = |channel: VerbsChannel| {
            let (socket, stream) = channel.leave();
            streams.extend(stream);
            *socket
        };
        // A silent host must not keep the others from their last bytes and their notices.
        let settled = channels.extract_if(.., |channel| !channel.is_lingering());
        sockets.extend(settled.map(&mut leave));
        tcp.begin_closing(sockets, how, began);
        self.linger(channels.iter_mut().collect(), began + self.close_timeout);
        let sockets = channels.into_iter().map(leave).collect();
        // A peer that closes too waits for our device or for our hang-up, so the device goes last.
        tcp.detach_all(sockets, how, began);
        drop(streams);
    }

    /// Waits for the peers' devices to acknowledge what was sent. Their programs have no part in it.
    fn linger(&self, mut channels: Vec<&mut VerbsChannel>, deadline: Instant) {
        channels.retain_mut(|channel| channel.is_lingering());
        let Some(hub) = self.opened() else { return };
        while !channels.is_empty() {
            hub.lock().arm();
            channels.retain_mut(|channel| channel.is_lingering());
            let sockets: Vec<_> = channels.iter().map(AsFd::as_fd).collect();
            if sockets.is_empty() {
                return;
            }
            let Some(hung_up) = hub.lock().sleep(&sockets, deadline) else { break };
            let mut hung_up = hung_up.into_iter();
            channels.retain(|_| hung_up.next() == Some(false));
        }
        channels.iter().for_each(|channel| channel.report_unread("is given up"));
    }
}
