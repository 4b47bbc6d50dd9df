//! The choices made when a context opens and closes.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{JobKey, LinkKind, MAX_EAGER};

/// How to open a [`Context`](crate::Context).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where to listen. Port 0 takes a free one of [`ports`](Self::ports).
    pub listen: SocketAddr,
    /// The IP address that the context goes by if it listens on the wildcard.
    pub interface: IpAddr,
    /// The ports to choose from, or else any.
    pub ports: Option<RangeInclusive<u16>>,
    /// The links that it may use, in the order in which they are tried.
    pub links: Vec<LinkKind>,
    /// The RDMA device to use, or else the one that suits the interface.
    pub rdma_device: Option<RdmaDevice>,
    /// Whether, with no device named, the one nearest to the process may serve in place of the
    /// interface's own.
    pub nearest_device: bool,
    /// The InfiniBand partition, or else the first of which the port is a full member.
    pub partition_key: Option<u16>,
    /// The service level of verbs packets.
    pub service_level: u8,
    /// Their traffic class, or else one that suits the fabric.
    pub traffic_class: Option<u8>,
    /// The rails that share long transfers with the context's own. Each is paired with the peer's at
    /// the same index, so one that this host lacks is `None`. With its own, [`MAX_RAILS`] are used.
    pub rails: Vec<Option<Rail>>,
    /// The key that its peers must have too.
    pub key: JobKey,
    /// The one deadline of a close, which is spent only on bytes that have yet to leave.
    pub close_timeout: Duration,
    /// When to give up on a host that does not answer a connect, or on an unfinished handshake.
    pub connect_timeout: Duration,
    /// When to give up on a connected host that has gone silent.
    pub peer_timeout: Duration,
    /// The bytes of unexpected messages beyond which payloads wait at their senders.
    pub unexpected_budget: usize,
    /// The bytes beyond which a sender that floods is stalled. The default is twice the budget,
    /// and at least 16 MiB above it.
    pub unexpected_cap: Option<usize>,
    /// The longest message that the async API allocates room for.
    pub max_message: usize,
    /// Whether peers close by [`Disconnect::Notify`], so that one which vanishes is logged as an error.
    pub expects_notice: bool,
    /// Whether peers listen before their addresses are known, as an MPI job's do. One that cannot be
    /// reached then fails the receives that are directed at it.
    pub peers_are_up: bool,
    /// Whether idle TCP connections may be closed when either end is out of descriptors. Both ends must
    /// allow it. No message is lost, and each end sees an orderly [departure](crate::Completions::departed).
    pub recycles: bool,
    /// How the way of a transfer is chosen.
    pub thresholds: Thresholds,
    /// Whether to lift Yama's rule that only a process's ancestors may reach its memory. That holds
    /// for the whole process, and lets any of the user's others attach a debugger too.
    pub any_ptracer: bool,
    /// Whether it opens a further rail, which local processes are not to take for an endpoint.
    pub(crate) is_rail: bool,
}

/// The lengths at which a transfer changes its way. Peers need not agree on them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Thresholds {
    /// The longest message that is sent in one frame, before its receive is known. Any value above
    /// [`MAX_EAGER`] counts as that.
    pub max_eager: usize,
    /// The longest message whose bytes TCP sends before its receive is known, if the socket has room.
    pub max_long_eager: usize,
    /// Whether to make cross-memory calls, and let local peers make them.
    pub cma: bool,
    /// The shortest transfer that goes by those, of the ones that are not sent in one frame.
    pub min_cma: usize,
    /// The shortest of which both sides copy a part.
    pub min_split: usize,
    /// The shortest remote read or write that goes by RDMA, of those longer than [`MAX_EAGER`].
    pub min_rdma: usize,
    /// The shortest buffer that is registered with an RDMA device for one transfer.
    pub min_registered: usize,
    /// The shortest message in device memory that a local peer maps, and copies itself.
    pub min_mapped: usize,
    /// The most bytes of allocations that one peer keeps mapped, unless one message needs more.
    pub max_mapped: usize,
    /// The shortest transfer that is striped over the rails, of those longer than [`MAX_EAGER`]. Its
    /// pieces are half as long.
    pub min_stripe: usize,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            max_eager: MAX_EAGER,
            max_long_eager: 2 << 20,
            cma: true,
            min_cma: 16 << 10,
            min_split: 16 << 10,
            min_rdma: 16 << 10,
            min_registered: 256 << 10,
            min_mapped: 512 << 10,
            max_mapped: 4 << 30,
            min_stripe: 512 << 10,
        }
    }
}

impl Config {
    /// The defaults, on any free port of `interface`.
    pub fn new(interface: IpAddr) -> Self {
        Self {
            listen: SocketAddr::new(interface, 0),
            interface,
            ports: None,
            links: LinkKind::ALL.to_vec(),
            rdma_device: None,
            nearest_device: true,
            partition_key: None,
            service_level: 0,
            traffic_class: None,
            rails: Vec::new(),
            key: JobKey::default(),
            close_timeout: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(30),
            unexpected_budget: 64 << 20,
            unexpected_cap: None,
            max_message: 1 << 30,
            expects_notice: false,
            peers_are_up: false,
            recycles: false,
            thresholds: Thresholds::default(),
            any_ptracer: false,
            is_rail: false,
        }
    }
}

/// The most rails of a context, its own among them.
pub const MAX_RAILS: usize = 4;

/// A further way to other hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rail {
    /// The network interface with this address, by TCP or by its RDMA device.
    Interface(IpAddr),
    /// An RDMA device. First contact is made on the context's own interface.
    Device(RdmaDevice),
}

impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interface(ip) => ip.fmt(f),
            Self::Device(device) => device.fmt(f),
        }
    }
}

/// An RDMA device, and as much of its port, GID index and largest MTU as is named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaDevice {
    pub(crate) name: String,
    pub(crate) port: Option<u8>,
    pub(crate) gid_index: Option<u8>,
    pub(crate) mtu: Option<u16>,
}

impl RdmaDevice {
    pub(crate) const MTUS: [u16; 5] = [256, 512, 1024, 2048, 4096];

    /// The device's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Reads `NAME[:PORT[:GID_INDEX[:MTU]]]`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(4, ':').map(str::trim);
        let name = parts.next().filter(|name| !name.is_empty())?.to_owned();
        let port = parts.next().map(str::parse).transpose().ok()?;
        let gid_index = parts.next().map(str::parse).transpose().ok()?;
        let mtu = parts.next().map(str::parse).transpose().ok()?;
        let sound = port != Some(0) && mtu.is_none_or(|mtu| Self::MTUS.contains(&mtu));
        sound.then_some(Self { name, port, gid_index, mtu })
    }
}

impl fmt::Display for RdmaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = [self.port.map(u16::from), self.gid_index.map(u16::from), self.mtu];
        f.write_str(&self.name)?;
        numbers.into_iter().flatten().try_for_each(|number| write!(f, ":{number}"))
    }
}

/// How a closing context leaves its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Disconnect {
    /// Each peer gets one disconnect message behind the data, and no reply is awaited.
    /// The peer's receives stay posted.
    #[default]
    Notify,
    /// All peers are detached in bulk, with no message and no wait. To a peer it looks like a
    /// crash: it delivers what had arrived, then fails the receives directed at the closer.
    Force,
}
