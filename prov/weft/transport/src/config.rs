//! The choices made when a context opens and closes.

use std::net::{IpAddr, SocketAddr};

/// How to open a [`Context`](crate::Context).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where to listen. Port 0 takes any free port.
    pub listen: SocketAddr,
    /// The IP address that the context goes by if it listens on the wildcard.
    pub interface: IpAddr,
    /// The bytes of unexpected messages beyond which payloads wait at their senders.
    pub unexpected_budget: usize,
}

impl Config {
    /// The defaults, on any free port of `interface`.
    pub fn new(interface: IpAddr) -> Self {
        Self { listen: SocketAddr::new(interface, 0), interface, unexpected_budget: 64 << 20 }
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
