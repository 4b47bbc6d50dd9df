//! The choices made when a context opens and closes.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{JobKey, LinkKind};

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
    /// The key that its peers must have too.
    pub key: JobKey,
    /// The one deadline of a close, which is spent only on bytes that have yet to leave.
    pub close_timeout: Duration,
    /// When to give up on a host that does not answer a connect, or a caller that does not greet.
    pub connect_timeout: Duration,
    /// When to give up on a connected host that has gone silent.
    pub peer_timeout: Duration,
    /// The bytes of unexpected messages beyond which payloads wait at their senders.
    pub unexpected_budget: usize,
}

impl Config {
    /// The defaults, on any free port of `interface`.
    pub fn new(interface: IpAddr) -> Self {
        Self {
            listen: SocketAddr::new(interface, 0),
            interface,
            ports: None,
            links: LinkKind::ALL.to_vec(),
            key: JobKey::default(),
            close_timeout: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(30),
            unexpected_budget: 64 << 20,
        }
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
