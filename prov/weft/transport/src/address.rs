//! The names of contexts.

use std::fmt;
use std::net::{AddrParseError, Ipv6Addr, SocketAddr};
use std::num::NonZeroU64;
use std::str::FromStr;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Where a context listens: an IP address and a port, packed as on the wire.
///
/// It prints and parses as a [`SocketAddr`] does.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Address {
    /// IPv4 is mapped into IPv6.
    ip: [u8; 16],
    port: [u8; 2],
}

impl From<SocketAddr> for Address {
    #[inline(always)]
    fn from(address: SocketAddr) -> Self {
        Self::from(&address)
    }
}

impl From<&SocketAddr> for Address {
    #[inline(always)]
    fn from(address: &SocketAddr) -> Self {
        // As one number, so that it stays in registers.
        let (ip, port) = match address {
            SocketAddr::V4(v4) => {
                let ip = u128::from(u32::from_le_bytes(v4.ip().octets()));
                (ip << 96 | 0xffff << 80, v4.port())
            }
            SocketAddr::V6(v6) => (u128::from_le_bytes(v6.ip().octets()), v6.port()),
        };
        Self { ip: ip.to_le_bytes(), port: port.to_be_bytes() }
    }
}

impl From<Address> for SocketAddr {
    #[inline]
    fn from(address: Address) -> Self {
        Self::new(Ipv6Addr::from(address.ip).to_canonical(), u16::from_be_bytes(address.port))
    }
}

impl From<&Address> for SocketAddr {
    #[inline]
    fn from(address: &Address) -> Self {
        Self::from(*address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}

impl FromStr for Address {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<SocketAddr>().map(Self::from)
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
    pub(crate) connection: NonZeroU64,
}

impl EpAddr {
    /// The destination that listens at `address`.
    pub fn new(address: impl Into<Address>) -> Self {
        Self { address: address.into(), index: u32::MAX, connection: NonZeroU64::MAX }
    }

    /// Where it listens.
    #[inline]
    pub fn address(&self) -> Address {
        self.address
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_its_conversions() {
        for text in ["10.1.2.3:4660", "0.0.0.0:0", "[fe80::1:2]:65535"] {
            let socket: SocketAddr = text.parse().unwrap();
            assert_eq!(SocketAddr::from(Address::from(socket)), socket);
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        let mapped = Address::from(SocketAddr::from(([10, 1, 2, 3], 0x1234)));
        assert_eq!(mapped.as_bytes()[8..], [0, 0, 0xff, 0xff, 10, 1, 2, 3, 0x12, 0x34]);
    }
}
