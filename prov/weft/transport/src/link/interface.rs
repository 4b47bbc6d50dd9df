//! The machine's network interfaces.

use std::io;
use std::net::IpAddr;

/// An address of a network interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// Its address.
    pub ip: IpAddr,
    /// The length of its subnet's prefix.
    pub prefix: u8,
}

/// The addresses that a context can listen on, best first.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let usable = if_addrs::get_if_addrs()?.into_iter().filter(|found| !found.is_link_local());
    let mut interfaces: Vec<_> = usable
        .map(|found| {
            let prefix = match &found.addr {
                if_addrs::IfAddr::V4(address) => address.prefixlen,
                if_addrs::IfAddr::V6(address) => address.prefixlen,
            };
            Interface { ip: found.ip(), name: found.name, prefix }
        })
        .collect();
    interfaces.sort_by_key(|interface| (interface.ip.is_loopback(), interface.ip.is_ipv6()));
    Ok(interfaces)
}
