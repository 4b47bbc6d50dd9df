//! The verbs link, for peers on an InfiniBand or RoCE fabric.
//!
//! A [`channel`] is a TCP connection that moves to a reliable-connected queue pair (QP). Its [`rc`]
//! endpoint cuts frames into fragments, which are sent on [`credit`] to the shared receive queue
//! (SRQ) of the peer's [`device_context`]. A long message is not sent: its receiver takes it by
//! [`rdma_read`].

mod channel;
mod credit;
mod device_context;
mod error;
mod ibv;
mod linger;
mod qp_info;
mod rc;
mod rdma_read;
mod reassembly;
mod select;
mod token;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use spin::mutex::SpinMutex;
use tracing::{error, info};

pub(super) use self::channel::VerbsChannel;
use self::device_context::{DeviceContext, SharedDeviceContext};
use self::error::VerbsError;
use self::linger::LingeringChannels;
use self::rc::RcEndpoint;
use self::select::PortCriteria;
use super::handshake::VerbsMode;
use super::poller::{Owner, Poller};
use super::tcp::{TcpChannel, TcpLink};
use crate::table::Key;
use crate::{Address, Config, Error, LinkKind};

const REMEDY: &str = "check FI_WEFT_DEVICE and FI_WEFT_IFACE, or leave verbs out of FI_WEFT_LINKS";

/// How long a peer's device gets to acknowledge frames on which nothing of ours relies.
const GRACE: Duration = Duration::from_millis(100);

pub(super) struct VerbsLink {
    /// Opened for the first peer that no better link reaches. A failure is not retried.
    context: Option<Result<SharedDeviceContext, Error>>,
    lingering: LingeringChannels,
    criteria: PortCriteria,
    required: bool,
    poller: Arc<Poller>,
    close_timeout: Duration,
    /// The error that was logged last, which is not repeated.
    reported: Option<VerbsError>,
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
            info!("not using verbs: {}", VerbsError::NoDevice);
            return Ok(None);
        }
        let ip = Some(config.listen.ip()).filter(|ip| !ip.is_unspecified());
        let mut link = Self {
            context: None,
            lingering: LingeringChannels::new(poller),
            criteria: PortCriteria {
                ip: ip.unwrap_or(config.interface),
                named: config.rdma_device.clone(),
            },
            required,
            poller: poller.clone(),
            close_timeout: config.close_timeout,
            reported: None,
        };
        if required {
            link.context()?;
        }
        Ok(Some(link))
    }

    fn context(&mut self) -> Result<SharedDeviceContext, Error> {
        let context = self
            .context
            .take()
            .unwrap_or_else(|| self.open_context().map_err(|why| self.report(why)));
        self.context.insert(context).clone()
    }

    fn open_context(&mut self) -> Result<SharedDeviceContext, VerbsError> {
        let context = DeviceContext::open(self.criteria.clone())?;
        for fd in context.descriptors() {
            let watched = self.poller.watch(fd, Owner::link(LinkKind::Verbs, fd));
            watched.map_err(|errno| VerbsError::Call("epoll_ctl", errno))?;
        }
        self.lingering.completions = Some(context.queues.channel.clone());
        Ok(Arc::new(SpinMutex::new(context)))
    }

    fn report(&mut self, error: VerbsError) -> Error {
        let code = error.to_error();
        if self.reported.as_ref() != Some(&error) {
            error!("cannot use verbs: {error}; {REMEDY}");
            self.reported = Some(error);
        }
        code
    }

    fn opened(&self) -> Option<&SharedDeviceContext> {
        self.context.as_ref()?.as_ref().ok()
    }

    /// Begins to move a new TCP channel, outgoing or accepted, to a QP.
    pub(super) fn adopt(
        &mut self,
        socket: Box<TcpChannel>,
        peer: Address,
        key: Key,
    ) -> Box<VerbsChannel> {
        let rc = self
            .context()
            .and_then(|context| RcEndpoint::new(&context, key).map_err(|why| self.report(why)));
        Box::new(VerbsChannel::new(socket, peer, rc, self.required))
    }

    /// Handles the poller's report of one of the device's descriptors.
    pub(super) fn on_readable(&mut self) {
        let Some(mut context) = self.opened().map(|context| context.lock()) else { return };
        context.handle_events();
        // The descriptors of a removed device stay readable, and would make the poller spin.
        if context.has_failed() {
            context.descriptors().into_iter().for_each(|fd| self.poller.unwatch(fd));
        }
    }

    /// Adds the parked channels that have work completions to `ready`, and reaps the lingering
    /// ones.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>, tcp: &mut TcpLink) {
        if let Some(context) = self.opened() {
            let mut context = context.lock();
            context.poll();
            ready.append(&mut context.woken);
        }
        // This parks the lingering QPs again, so it must come after `woken` is emptied. Their next
        // completion then stays listed there, and keeps the context from sleeping.
        self.lingering.poll(tcp);
    }

    /// Requests a completion event, as is needed before each sleep. Returns whether a channel has
    /// work already.
    pub(super) fn arm(&self) -> bool {
        self.opened().is_some_and(|context| {
            let mut context = context.lock();
            context.arm();
            !context.woken.is_empty()
        })
    }

    /// The channel may linger. Returns whether the device could reach a buffer of its operations,
    /// which then must not end while the link [`holds_user_buffers`](Self::holds_user_buffers).
    pub(super) fn detach(&mut self, channel: VerbsChannel, tcp: &mut TcpLink) -> bool {
        let holds_user_buffers = channel.holds_user_buffers();
        let began = channel.lingering_since().unwrap_or_else(|| {
            channel.report_unread("was disconnected");
            Instant::now()
        });
        // The caller waits for the buffers, so only frames that could be lost may keep it long.
        let patience = match holds_user_buffers && channel.has_delivered_all() {
            true => self.close_timeout.min(GRACE),
            false => self.close_timeout,
        };
        self.lingering.add(channel, began + patience, tcp);
        holds_user_buffers
    }

    /// From now on, QPs are destroyed only with the link, in bulk.
    pub(super) fn detach_all(
        &mut self,
        channels: Vec<VerbsChannel>,
        deadline: Instant,
        tcp: &mut TcpLink,
    ) {
        self.lingering.close_by(deadline);
        channels.into_iter().for_each(|channel| self.lingering.add(channel, deadline, tcp));
    }

    /// Whether the device can still reach a program's buffer through a lingering channel.
    pub(super) fn holds_user_buffers(&self) -> bool {
        self.lingering.holds_user_buffers()
    }

    /// Closes the lingering channels that are done, and arms the CQ for the rest.
    pub(super) fn reap(&mut self, tcp: &mut TcpLink) {
        // Flushing a finished QP consumes the CQ's events, so arm and check again after each.
        while self.deadline().is_some() {
            self.arm();
            if !self.lingering.poll(tcp) {
                return;
            }
        }
    }

    /// The earliest deadline of the lingering channels.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.lingering.deadline()
    }

    /// The descriptors that signal events for the lingering channels.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.lingering.descriptors()
    }
}
