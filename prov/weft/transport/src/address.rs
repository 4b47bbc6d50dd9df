//! The names of contexts.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Where a context listens: an IP address and a port, packed so that it is cheap to compare.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Address {
    /// IPv4 is mapped into IPv6.
    ip: [u8; 16],
    port: [u8; 2],
}

impl From<SocketAddr> for Address {
    #[inline]
    fn from(address: SocketAddr) -> Self {
        // As one number, so that it is stored in whole words.
        let ip = match address.ip() {
            IpAddr::V4(ip) => 0xffff << 32 | u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        Self { ip: ip.to_be_bytes(), port: address.port().to_be_bytes() }
    }
}

impl From<Address> for SocketAddr {
    #[inline]
    fn from(address: Address) -> Self {
        Self::new(Ipv6Addr::from(address.ip).to_canonical(), u16::from_be_bytes(address.port))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A destination. It costs nothing until the first send, and stays good across the peer's restarts.
#[derive(Clone, Copy, Debug)]
pub struct EpAddr {
    pub(crate) address: Address,
    /// The index and the id of the connection that served last. They are checked before use, and
    /// spare a send the lookup in the locked peer list.
    pub(crate) index: u32,
    pub(crate) connection: u64,
}

impl EpAddr {
    /// The destination that listens at `address`.
    pub fn new(address: impl Into<Address>) -> Self {
        Self { address: address.into(), index: u32::MAX, connection: u64::MAX }
    }

    /// Where it listens.
    pub fn address(&self) -> Address {
        self.address
    }
}
