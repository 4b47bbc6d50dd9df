//! The verbs link, for peers on an InfiniBand or RoCE fabric.
//!
//! A [`channel`] is a TCP connection that moves to a reliable-connected queue pair (QP), which the
//! [`manager`] connects by datagrams. Its [`rc`] endpoint cuts frames into fragments, which are sent
//! on [`credit`] to the receive buffers of the peer's [`device_context`]. A long message is not
//! sent: its receiver takes it by [`rdma_read`]. Long remote reads and writes are [`rdma`] too.

mod admission;
mod channel;
mod credit;
mod device_context;
mod error;
mod ibv;
mod knock;
mod linger;
mod manager;
mod nearest;
mod qp_info;
mod rc;
mod rdma;
mod rdma_read;
mod reassembly;
mod select;
mod token;

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corosensei::stack::DefaultStack;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use spin::mutex::SpinMutex;
use tracing::{error, info};

use self::admission::Admission;
pub(super) use self::channel::VerbsChannel;
use self::device_context::{DeviceContext, SharedDeviceContext};
use self::error::VerbsError;
use self::ibv::CompletionChannel;
pub(super) use self::ibv::has_devices;
use self::knock::Knocker;
use self::linger::LingeringChannels;
use self::rc::RcEndpoint;
use self::select::PortCriteria;
use super::handshake::VerbsMode;
use super::poller::{Owner, Poller};
use super::tcp::{TcpChannel, TcpLink};
use crate::table::Key;
use crate::{Address, Config, Counters, Disconnect, Error, JobKey, LinkKind, Registration};

const REMEDY: &str = "check FI_WEFT_DEVICE and FI_WEFT_IFACE, or leave verbs out of FI_WEFT_LINKS";

/// How long a peer's device gets to acknowledge frames on which nothing of ours relies.
const GRACE: Duration = Duration::from_millis(100);

/// Loading libibverbs and listing its devices take some 30 KiB of stack, and a user-level thread may
/// have only 16. So the device is opened on a stack of this size.
const OPENING_STACK: usize = 1 << 20;

pub(super) struct VerbsLink {
    /// Opened for the first peer that no better link reaches. A failure is not retried.
    context: Option<Result<SharedDeviceContext, Error>>,
    completions: Option<CompletionChannel>,
    admission: Admission,
    lingering: LingeringChannels,
    criteria: PortCriteria,
    key: JobKey,
    min_registered: usize,
    required: bool,
    poller: Arc<Poller>,
    close_timeout: Duration,
    /// The deadline, once the whole link is closing by notify.
    closes_by: Option<Instant>,
    /// What the device had counted when it was closed.
    counters: Option<Counters>,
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
        if !required && !has_devices() {
            info!("not using verbs: {}", VerbsError::NoDevice);
            return Ok(None);
        }
        let mut link = Self {
            context: None,
            completions: None,
            admission: Admission::default(),
            lingering: LingeringChannels::new(poller),
            criteria: PortCriteria::new(config),
            key: config.key.clone(),
            min_registered: config.thresholds.min_registered,
            required,
            poller: poller.clone(),
            close_timeout: config.close_timeout,
            closes_by: None,
            counters: None,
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
        let stack = DefaultStack::new(OPENING_STACK)
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NOMEM))
            .map_err(|errno| VerbsError::Call("mmap", errno))?;
        corosensei::on_stack(stack, || self.open_device())
    }

    #[inline(never)]
    fn open_device(&mut self) -> Result<SharedDeviceContext, VerbsError> {
        // libibverbs takes the lowest free descriptors. If the program has closed its standard
        // streams, it may still print to those, so they are held meanwhile.
        let hold = || fcntl_dupfd_cloexec(&self.poller, 0).ok().filter(|fd| fd.as_raw_fd() <= 2);
        let _streams: Vec<_> = std::iter::from_fn(hold).collect();
        let context = DeviceContext::open(self.criteria.clone(), &self.key, self.min_registered)?;
        for fd in context.descriptors() {
            let watched = self.poller.watch(fd, Owner::link(LinkKind::Verbs, fd));
            watched.map_err(|errno| VerbsError::Call("epoll_ctl", errno))?;
        }
        self.completions = Some(context.queues.channel.clone());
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

    /// Begins to move a new TCP channel, outgoing or accepted, to a QP. It can do without its socket
    /// only if the peer `listens` at its address.
    pub(super) fn adopt(
        &mut self,
        socket: Box<TcpChannel>,
        (peer, listens): (Address, bool),
        key: Key,
        tcp: &TcpLink,
    ) -> Box<VerbsChannel> {
        let rc = self.context().and_then(|context| {
            context.lock().set_dscp(tcp.dscp());
            RcEndpoint::new(&context, key).map_err(|why| self.report(why))
        });
        let knocker = listens.then(|| Knocker::new(tcp.source_for(peer), peer, key, &self.poller));
        let ticket = self.admission.ticket(socket.is_initiator);
        let mut channel = Box::new(VerbsChannel::new(peer, self.required));
        channel.start((socket, ticket), rc, knocker);
        channel
    }

    /// A channel that stands in for a call to `peer`, if that must wait for a descriptor.
    pub(super) fn defer(&mut self, peer: Address, key: Key) -> Option<Box<VerbsChannel>> {
        let defers = self.admission.defers(key, &self.poller);
        defers.then(|| Box::new(VerbsChannel::new(peer, self.required)))
    }

    pub(super) fn forget_region(&mut self, region: Registration) {
        self.opened().inspect(|context| context.lock().registrations.forget(region));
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

    /// Adds the parked channels that have work to `ready`, runs the connection manager, and reaps
    /// the lingering channels.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>, tcp: &mut TcpLink) {
        if let Some(context) = self.opened() {
            let mut context = context.lock();
            context.progress();
            ready.append(&mut context.woken);
            context.spent_sockets.drain(..).for_each(|socket| tcp.detach(socket));
        }
        self.admission.wake(ready, &self.poller);
        // This parks the lingering QPs again, so it must come after `woken` is emptied. Their next
        // completion then stays listed there, and keeps the context from sleeping.
        self.lingering.poll(tcp);
    }

    /// Requests a completion event, as is needed before each sleep. Returns how soon there is work
    /// that no event will signal.
    pub(super) fn arm(&self) -> Option<Duration> {
        let mut context = self.opened()?.lock();
        context.arm();
        let is_idle = context.woken.is_empty()
            && context.spent_sockets.is_empty()
            && !self.admission.has_work(&self.poller);
        if is_idle { context.timeout() } else { Some(Duration::ZERO) }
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

    /// Whether peers may [`knock`], and would take a closed port for the end of our QPs.
    pub(super) fn needs_port(&self) -> bool {
        self.opened().is_some_and(|context| context.lock().has_qps())
    }

    /// From now on, QPs are destroyed only with the device, in bulk.
    pub(super) fn detach_all(
        &mut self,
        channels: Vec<VerbsChannel>,
        (how, deadline): (Disconnect, Instant),
        tcp: &mut TcpLink,
    ) {
        self.closes_by = (how == Disconnect::Notify).then_some(deadline);
        self.lingering.close_by(deadline);
        // A peer at rest has only its last frame to acknowledge, for which the datagram can stand in.
        let soon = deadline.min(Instant::now() + GRACE);
        for channel in channels {
            let is_at_rest = channel.lifeline().is_none() && channel.has_delivered_all();
            self.lingering.add(channel, if is_at_rest { soon } else { deadline }, tcp);
        }
    }

    /// Destroys all that the device has, and lets go of the port if that was [needed](Self::needs_port).
    pub(super) fn close(&mut self, tcp: &mut TcpLink) {
        if self.closes_by.is_some() && self.needs_port() {
            tcp.turn_away();
        }
        self.counters = self.opened().map(|context| context.lock().counters());
        self.lingering = LingeringChannels::new(&self.poller);
        (self.context, self.completions) = (None, None);
    }

    /// What it had counted by its [close](Self::close), if it has met a peer.
    pub(super) fn counters(&self) -> Option<Counters> {
        self.counters.filter(|it| it.datagrams_sent + it.datagrams_received > 0)
    }

    /// Whether the device can still reach a program's buffer through a lingering channel.
    pub(super) fn holds_user_buffers(&self) -> bool {
        self.lingering.holds_user_buffers()
    }

    /// Closes the lingering channels that are done, and arms the CQ for the rest.
    pub(super) fn reap(&mut self, tcp: &mut TcpLink) {
        // Flushing a finished QP consumes the CQ's events, so arm and check again after each.
        while self.deadline().is_some() {
            _ = self.arm();
            if !self.lingering.poll(tcp) {
                return;
            }
        }
    }

    /// When the lingering channels next have work, or `None` if there are none. A close waits for its
    /// datagrams to leave, too.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let sending = || self.opened()?.lock().manager.sending_until(self.closes_by?);
        self.lingering.deadline().or_else(sending)
    }

    /// The descriptors that signal events for those, if the CQs are armed.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let completions = self.completions.as_ref().filter(|_| self.deadline().is_some());
        self.lingering.descriptors().chain(completions.map(|fd| PollFd::new(fd, PollFlags::IN)))
    }
}
