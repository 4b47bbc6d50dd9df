//! The traits that a provider implements.

use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::completion::completions::Completions;
use crate::error::{Errno, Error, Result};
use crate::hmem::driver::Driver;
use crate::info::capabilities::Capabilities;
use crate::info::params::{Param, Params};
use crate::info::select::Interface;
use crate::info::service::Service;
use crate::op::cm::{CmStep, Purpose};
use crate::op::message::{Envelope, Filter, Header, Level, Peer};
use crate::op::rma::{Rma, Target};
use crate::op::transfer::{RecvOp, SendOp};

/// The type of a provider's endpoints.
pub(crate) type EndpointOf<P> = <<P as Provider>::Domain as Domain>::Endpoint;

/// The type of its claimed messages.
pub(crate) type ClaimOf<P> = <EndpointOf<P> as Endpoint>::Claim;

/// A libfabric provider. [`export_provider!`](crate::export_provider) makes a library of it.
pub trait Provider: 'static {
    /// The name that `FI_PROVIDER` selects it by, in lower case.
    const NAME: &'static str;
    /// Its major and minor version.
    const VERSION: (u16, u16);
    /// Its features and limits.
    const CAPABILITIES: Capabilities;
    /// Its environment variables.
    const PARAMS: &'static [Param] = &[];
    /// Whether threads may call a domain and its different endpoints at the same time. With this,
    /// endpoints that share no queue or counter share no lock. Without it, a domain has one lock.
    const INDEPENDENT_ENDPOINTS: bool = false;

    /// What `fi_domain` opens.
    type Domain: Domain;

    /// The interfaces that it can use, best first.
    ///
    /// This is also the place to validate variables: an error fails `fi_getinfo`, and is shown to
    /// the user whatever the log level.
    fn interfaces(params: &Params) -> Result<Vec<Interface>>;

    /// The drivers of the device memory that it can take, with [`Caps::HMEM`](crate::Caps::HMEM).
    /// Some programs ask in every job, so this must leave the devices alone.
    fn drivers(params: &Params) -> Vec<&'static dyn Driver> {
        let _ = params;
        Vec::new()
    }

    /// Whether it has a device that would take a [`Lease`](crate::Lease). That pins a region's pages, so
    /// `FI_MR_ALLOCATED` is then asked of the programs that offer it. No other program's are leased.
    fn pins_regions(params: &Params) -> bool {
        let _ = params;
        false
    }
}

/// The parent of endpoints.
///
/// Calls on one domain or one endpoint never overlap, at any threading level. Nor do calls on a
/// domain and on its endpoints, unless the provider has [`Provider::INDEPENDENT_ENDPOINTS`].
pub trait Domain: Sized + Send + 'static {
    /// What `fi_endpoint` opens.
    type Endpoint: Endpoint;

    /// Opens the domain of one of [`Provider::interfaces`].
    fn open(params: &Params, interface: &Interface) -> Result<Self>;

    /// Opens an endpoint.
    fn endpoint(&mut self, config: &EndpointConfig<'_>) -> Result<Self::Endpoint>;

    /// Opens the `count` contexts of a scalable endpoint, each of which both sends and receives.
    ///
    /// The first has the endpoint's address, which peers see as the source of all. They reach the
    /// others by [`Peer::context`].
    fn contexts(
        &mut self,
        config: &EndpointConfig<'_>,
        count: usize,
    ) -> Result<Vec<Self::Endpoint>> {
        let _ = (config, count);
        Err(Errno::NOSYS.into())
    }

    /// Closes an endpoint, or all the [`contexts`](Self::contexts) of a scalable one.
    ///
    /// Every operation that they hold must be dropped before this returns, since the program may
    /// then free the buffers. While any is left, `fi_close` fails with `-FI_EBUSY`.
    fn close_endpoints(&mut self, endpoints: Vec<Self::Endpoint>) {
        drop(endpoints);
    }

    /// When the domain is to have a thread, if the program has not asked for `FI_PROGRESS_AUTO`.
    fn standby(&self) -> Standby {
        Standby::Never
    }

    /// The same, for a close that may wait. What it returns finishes the close, and is called once
    /// the domain is unlocked, so that other threads can open and close endpoints meanwhile.
    fn begin_close(&mut self, endpoints: Vec<Self::Endpoint>) -> Box<dyn FnOnce()> {
        self.close_endpoints(endpoints);
        Box::new(|| {})
    }

    /// `fi_set_val`, for a value that is a C `int`.
    fn set_val(&mut self, name: i32, value: i32) -> Result<()> {
        let _ = value;
        Err(unknown_value(name))
    }

    /// `fi_get_val`, for a value that is a C `int`.
    fn get_val(&self, name: i32) -> Result<i32> {
        Err(unknown_value(name))
    }
}

fn unknown_value(name: i32) -> Error {
    Errno::INVAL.because(format_args!("the domain has no value named {name:#x}"))
}

/// When a domain has a *standby thread*, which makes its progress while the program makes no call.
/// The thread calls endpoints as any other would, so those calls too never overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standby {
    /// Only under `FI_PROGRESS_AUTO`.
    Never,
    /// From the first region that peers may reach. One-sided programs expect that to be served.
    ForRemoteAccess,
    /// From the start.
    Always,
}

/// What a program asks of a new endpoint.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EndpointConfig<'a> {
    /// Where to listen. The IP address may be the wildcard, and port 0 stands for any.
    pub address: SocketAddr,
    /// The endpoint's authorization key, or else its domain's.
    pub auth_key: Option<&'a [u8]>,
    /// The part that it plays in connections.
    pub purpose: Purpose,
}

/// Whether a thread may sleep on an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// There is work to do: make progress instead.
    Busy,
    /// Sleep until [`Endpoint::wait_fd`] is readable, but no longer than this.
    Sleep(Option<Duration>),
}

/// What ends a sleep on an endpoint.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum WaitOn<'a> {
    /// [`Endpoint::wait_fd`] becoming readable.
    Fixed(BorrowedFd<'a>),
    /// This descriptor becoming readable. The next sleep may be on another.
    Input(BorrowedFd<'a>),
    /// The same, or its becoming writable.
    InputOrRoom(BorrowedFd<'a>),
    /// Only the timeout, for now.
    Nothing,
}

impl<'a> WaitOn<'a> {
    /// The descriptor, and whether room counts too.
    pub(crate) fn descriptor(self) -> Option<(BorrowedFd<'a>, bool)> {
        match self {
            Self::Fixed(fd) | Self::Input(fd) => Some((fd, false)),
            Self::InputOrRoom(fd) => Some((fd, true)),
            Self::Nothing => None,
        }
    }
}

/// Sends and receives messages.
///
/// Arguments have been checked against the provider's [`Capabilities`]. An operation ends when it is
/// given to [`Completions`], in the call that starts it or in any later one. A call that returns an
/// error drops its operation instead, and [`Errno::AGAIN`] asks the program to retry. If it has kept
/// the operation after all, the error is logged, and the program is told that the call succeeded.
///
/// The four methods that look at unexpected messages are called only with
/// [`Caps::TAGGED`](crate::Caps::TAGGED).
pub trait Endpoint: Send + 'static {
    /// An unexpected message that is set aside for one receive.
    type Claim: Send;

    /// The longest payload that is offered to [`try_inject`](Self::try_inject).
    const MAX_TRY_INJECT: usize = usize::MAX;

    /// The address that peers reach it by.
    fn address(&self) -> SocketAddr;

    /// Takes what the program asks of its transmissions. It is called when it is enabled to transmit.
    fn set_service(&mut self, service: Service) {
        let _ = service;
    }

    /// Whether reaching the peer at `address` would take a new connection. One that was inserted with
    /// `FI_FIREWALL_ADDR` is then not sent to.
    fn must_connect(&self, address: &SocketAddr) -> bool {
        let _ = address;
        false
    }

    /// Sends `payload` without keeping it. There is no completion, but others may end meanwhile.
    fn inject(
        &mut self,
        to: Peer<'_>,
        header: Header,
        payload: &[u8],
        done: &mut Completions<'_>,
    ) -> Result<()>;

    /// An optional fast path, which is tried before [`inject`](Self::inject). If it returns false,
    /// it has done nothing.
    ///
    /// `to` has not been checked. Serve it only if an earlier call had it as the [`Peer::index`] of
    /// receive context 0, and it was not [forgotten](Self::forget) since. A method that makes no
    /// calls gains most, since the entry point then needs no stack frame.
    #[inline(always)]
    fn try_inject(&mut self, to: usize, header: Header, payload: &[u8]) -> bool {
        let _ = (to, header, payload);
        false
    }

    /// Starts a send, which is to end once the message has reached `level`.
    fn send(
        &mut self,
        to: Peer<'_>,
        header: Header,
        level: Level,
        op: SendOp,
        done: &mut Completions<'_>,
    ) -> Result<()>;

    /// Posts a receive.
    fn recv(&mut self, filter: Filter<'_>, op: RecvOp, done: &mut Completions<'_>) -> Result<()>;

    /// An optional fast path, which is tried before [`recv`](Self::recv), on the terms of
    /// [`try_inject`](Self::try_inject). `filter` has no source: a directed receive has it in `from`.
    /// If it gives `op` back, it has done nothing.
    #[inline(always)]
    fn try_recv(
        &mut self,
        filter: Filter<'_>,
        from: Option<usize>,
        op: RecvOp,
    ) -> Result<(), RecvOp> {
        let _ = (filter, from);
        Err(op)
    }

    /// Withdraws the oldest receive that is `wanted` and has met no message.
    fn cancel(&mut self, wanted: impl Fn(&RecvOp) -> bool) -> Option<RecvOp>;

    /// Withdraws the oldest receive that has this [`context`](RecvOp::context) and has met no
    /// message: `fi_cancel`. The default searches by [`cancel`](Self::cancel).
    fn cancel_context(&mut self, context: usize) -> Option<RecvOp> {
        self.cancel(|op| op.context() == context)
    }

    /// Withdraws a send that has this [`context`](SendOp::context), if its message has met no receive.
    /// The send then fails with [`Errno::CANCELED`], now or later. The default lets every send go on.
    fn cancel_send(&mut self, context: usize, done: &mut Completions<'_>) {
        let _ = (context, done);
    }

    /// Describes the unexpected message that a receive with `filter` would take.
    fn peek(&mut self, filter: Filter<'_>) -> Option<Envelope> {
        let _ = filter;
        None
    }

    /// Sets aside the message that [`peek`](Self::peek) would describe.
    fn claim(&mut self, filter: Filter<'_>) -> Option<(Self::Claim, Envelope)> {
        let _ = filter;
        None
    }

    /// Receives a message that was set aside. `FI_DISCARD` comes here too, with no room in `op`.
    fn recv_claimed(&mut self, claim: Self::Claim, op: RecvOp, done: &mut Completions<'_>) {
        drop(claim);
        done.recv_failed(op, Errno::NOSYS.into());
    }

    /// Drops a message that was set aside, with nobody waiting for that. To its sender, it has been received.
    fn discard(&mut self, claim: Self::Claim, done: &mut Completions<'_>) {
        let _ = (claim, done);
    }

    /// Starts an operation on a peer's memory. With `inject` the program will not wait for its end,
    /// so it must be as sure to arrive as an [`inject`](Self::inject) is, or be refused.
    fn rma(
        &mut self,
        to: Peer<'_>,
        target: Target,
        rma: Rma,
        inject: bool,
        done: &mut Completions<'_>,
    ) -> Result<()> {
        let _ = (to, target, rma, inject, done);
        Err(Errno::NOSYS.into())
    }

    /// Holds back all later operations for `to` until the earlier ones have ended.
    fn fence(&mut self, to: Peer<'_>, done: &mut Completions<'_>) -> Result<()> {
        let _ = (to, done);
        Err(Errno::NOSYS.into())
    }

    /// Takes a step in making or ending a connection, which suits the endpoint's [`Purpose`]. What
    /// comes of it is told to [`Completions::connection`].
    fn manage(&mut self, step: CmStep<'_>, done: &mut Completions<'_>) -> Result<()> {
        let _ = (step, done);
        Err(Errno::NOSYS.into())
    }

    /// Ends every operation now, except receives that have met no message. It is called when
    /// transfers are under way at the close of one half of a scalable endpoint's context, or of an
    /// endpoint that took receives from a shared context.
    fn abort(&mut self, done: &mut Completions<'_>) {
        let _ = done;
    }

    /// The program removed the peer at `index`, which may next name another address.
    fn forget(&mut self, index: usize) {
        let _ = index;
    }

    /// The region of a [`Lease`](crate::Lease) is closing, or has changed. Once this returns, no peer
    /// may reach it by what the lease gave.
    fn forget_region(&mut self, id: NonZeroU64, done: &mut Completions<'_>) {
        let _ = (id, done);
    }

    /// A region has closed, of which a provider has [exported](crate::Allocation::export) an allocation.
    /// Peers should be told to drop those that are no longer [live](crate::Allocation::is_live).
    fn review_exports(&mut self, done: &mut Completions<'_>) {
        let _ = done;
    }

    /// Does what can be done without blocking, and tells whether there was anything.
    fn progress(&mut self, done: &mut Completions<'_>) -> bool;

    /// Prepares for a sleep. After [`Wait::Sleep`], and until the next call on the endpoint, any new
    /// work must make [`wait_fd`](Self::wait_fd) readable. [`progress`](Self::progress) follows
    /// every sleep, and must take what made it readable.
    ///
    /// An endpoint that has been quiet is armed in the same way, so that polls can skip it.
    fn arm(&mut self) -> Wait;

    /// The descriptor to sleep on. It is the same for the life of the endpoint.
    fn wait_fd(&self) -> BorrowedFd<'_>;

    /// What to sleep on after [`arm`](Self::arm), in place of [`wait_fd`](Self::wait_fd). An endpoint
    /// that is one socket can so do without an epoll set of its own. It gives [`WaitOn::Fixed`]
    /// either always or never.
    fn wait_on(&self) -> WaitOn<'_> {
        WaitOn::Fixed(self.wait_fd())
    }

    /// A descriptor that gets input when a peer finds its request unread, and seldom otherwise. It has
    /// the [standby thread](Standby) look at once whether the program still polls, and not only at its
    /// next turn. It is the same for the life of the endpoint, and [`progress`](Self::progress) drains it.
    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
