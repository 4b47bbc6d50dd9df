//! An address of our own at which nothing listens.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketType, sockopt};

use super::{Node, Setup, socket_address};

/// Holds a port on the provider's interface. The kernel gives it to no other program that asks for
/// any port, yet an endpoint that names it can listen there.
pub(crate) struct Vacancy {
    /// The address, in the provider's format.
    pub(crate) name: Vec<u8>,
    _holder: OwnedFd,
}

impl Vacancy {
    pub(crate) fn new() -> Self {
        let mut name = Node::open().name();
        let ip = socket_address(&name).ip();
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let holder = net::socket(family, SocketType::STREAM, None).expect("socket");
        net::bind(&holder, &SocketAddr::new(ip, 0)).expect("bind");
        sockopt::set_socket_reuseaddr(&holder, true).expect("setsockopt");
        let bound = SocketAddr::try_from(net::getsockname(&holder).expect("getsockname")).unwrap();
        name[2..4].copy_from_slice(&bound.port().to_be_bytes());
        Self { name, _holder: holder }
    }

    /// For a node that listens here.
    pub(crate) fn setup(&self) -> Setup {
        Setup { listen: Some(self.address()), ..Setup::default() }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        socket_address(&self.name)
    }
}
