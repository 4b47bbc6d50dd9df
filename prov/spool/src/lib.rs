//! spool: a libfabric provider of datagrams over UDP.
//!
//! A message is one datagram, with no header. As `spool;ofi_rxd` it is reliable.

#![forbid(unsafe_code)]

mod endpoint;

use std::net::{IpAddr, SocketAddr, UdpSocket};

use rustix::net::sockopt::set_socket_recv_buffer_size;
use weft_core::{
    Capabilities, Caps, EndpointConfig, EndpointType, Error, Interface, Level, Param, Params,
    Provider, Result,
};

use crate::endpoint::Endpoint;

/// The longest payload of a UDP datagram over IPv4.
const MAX_MESSAGE: usize = 65507;

/// Room for a few of `ofi_rxd`'s windows, each 128 packets of 4 KiB. Linux grants at most
/// `net.core.rmem_max`.
const RECV_BUFFER: usize = 2 << 20;

/// `FI_PROTO_UDP`: any UDP socket can be a peer.
const PROTOCOL: u32 = 5;

struct Spool;

impl Provider for Spool {
    const NAME: &str = "spool";
    const VERSION: (u16, u16) = (0, 1);
    const CAPABILITIES: Capabilities = Capabilities {
        endpoint_type: EndpointType::Dgram,
        caps: Caps::MSG.union(Caps::SOURCE).union(Caps::LOCAL_COMM).union(Caps::REMOTE_COMM),
        protocol: PROTOCOL,
        // For an unreliable endpoint, this means that the network has the message.
        level: Level::Transmit,
        max_msg_size: MAX_MESSAGE,
        inject_size: MAX_MESSAGE,
        iov_limit: weft_core::MAX_IOV,
        layered: true,
        ..Capabilities::MINIMAL
    };
    const PARAMS: &[Param] = &[
        Param {
            name: "iface",
            help: "The network interface that endpoints take their address from",
            accepts: "the name of an interface that is up",
            default: "any, with loopback last",
        },
        Param {
            name: "backlog",
            help: "How many datagrams an endpoint keeps while no receive is posted",
            accepts: "a whole number",
            default: "256",
        },
    ];

    type Domain = Domain;

    fn interfaces(params: &Params) -> Result<Vec<Interface>> {
        backlog(params)?;
        let mut found = if_addrs::get_if_addrs()?;
        found.retain(|it| it.is_oper_up() && !it.is_link_local());
        params.parse("iface", |name| {
            found.retain(|it| it.name.eq_ignore_ascii_case(name));
            (!found.is_empty()).then_some(())
        })?;
        found.sort_by_key(|it| (it.is_loopback(), it.ip().is_ipv6()));
        let describe = |it: if_addrs::Interface| Interface {
            fabric: "udp".into(),
            address: it.ip(),
            domain: it.name,
        };
        Ok(found.into_iter().map(describe).collect())
    }
}

fn backlog(params: &Params) -> Result<usize> {
    Ok(params.parse("backlog", |value| value.parse().ok())?.unwrap_or(256))
}

struct Domain {
    interface: IpAddr,
    backlog: usize,
}

impl weft_core::Domain for Domain {
    type Endpoint = Endpoint;

    fn open(params: &Params, interface: &Interface) -> Result<Self> {
        Ok(Self { interface: interface.address, backlog: backlog(params)? })
    }

    fn endpoint(&mut self, config: &EndpointConfig<'_>) -> Result<Endpoint> {
        let socket = UdpSocket::bind(config.address).map_err(|error| {
            let cause = format!("cannot bind {}: {error}", config.address);
            Error::from(error).errno().because(cause)
        })?;
        socket.set_nonblocking(true)?;
        set_socket_recv_buffer_size(&socket, RECV_BUFFER).map_err(std::io::Error::from)?;
        // Peers cannot send to the wildcard.
        let bound = socket.local_addr()?;
        let ip = if bound.ip().is_unspecified() { self.interface } else { bound.ip() };
        Ok(Endpoint::new(socket, SocketAddr::new(ip, bound.port()), self.backlog))
    }
}

weft_core::export_provider!(Spool);
