//! The choice of device, port, GID and MTU.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use super::VerbsError;
use super::ibv::{Fabric, Port};
use crate::{RdmaDevice, interfaces};

/// What the choice of a port depends on.
#[derive(Clone, Debug)]
pub(super) struct PortCriteria {
    /// The address of the context's network interface.
    pub(super) ip: IpAddr,
    pub(super) named: Option<RdmaDevice>,
}

/// How well a port suits, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// The interface is this port: by its address for RoCE, or by its GID for IP over InfiniBand.
    Interface,
    /// InfiniBand needs no IP interface, and most clusters leave the default route to Ethernet.
    InfiniBand,
    /// A RoCE address that is not the interface's. This and the next are chosen only by name.
    Routable,
    LinkLocal,
}

impl PortCriteria {
    pub(super) fn choose(&self, ports: Vec<Port>) -> Result<Port, VerbsError> {
        self.choose_by(ipoib_gid(self.ip), ports)
    }

    fn choose_by(&self, ipoib: Option<Ipv6Addr>, ports: Vec<Port>) -> Result<Port, VerbsError> {
        let fit = |port: &Port| match port.fabric {
            Fabric::InfiniBand if ipoib == Some(port.gid) => Fit::Interface,
            Fabric::InfiniBand => Fit::InfiniBand,
            _ if port.gid.to_canonical() == self.ip => Fit::Interface,
            _ if port.gid.is_unicast_link_local() => Fit::LinkLocal,
            _ => Fit::Routable,
        };
        let worst = if self.ip.is_loopback() { Fit::Interface } else { Fit::InfiniBand };
        let allowed = |port: &Port| match &self.named {
            Some(named) => {
                named.name.eq_ignore_ascii_case(&port.device)
                    && named.port.is_none_or(|number| number == port.number)
                    && named.gid_index.is_none_or(|index| index == port.gid_index)
            }
            None => fit(port) <= worst,
        };
        let best = ports.into_iter().filter(allowed).min_by_key(|port| {
            (!port.active, fit(port), port.fabric, port.gid.to_ipv4_mapped().is_none())
        });
        let mut port = best.ok_or_else(|| {
            self.named.clone().map_or(VerbsError::NoPort(self.ip), VerbsError::NoSuchDevice)
        })?;
        if !port.active {
            return Err(VerbsError::PortDown(port.device, port.number));
        }
        let limit = self.named.as_ref().and_then(|named| named.mtu);
        port.mtu = port.mtu.min(limit.unwrap_or(u16::MAX));
        Ok(port)
    }
}

/// The GID of the port under the interface of `ip`, if that is IP over InfiniBand.
fn ipoib_gid(ip: IpAddr) -> Option<Ipv6Addr> {
    let interface = interfaces().ok()?.into_iter().find(|interface| interface.ip == ip)?;
    gid_in(&fs::read_to_string(format!("/sys/class/net/{}/address", interface.name)).ok()?)
}

/// An IPoIB hardware address is four bytes followed by the GID.
fn gid_in(address: &str) -> Option<Ipv6Addr> {
    let bytes = address.trim().split(':').skip(4).map(|byte| u8::from_str_radix(byte, 16).ok());
    <[u8; 16]>::try_from(bytes.collect::<Option<Vec<_>>>()?).ok().map(Ipv6Addr::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host with a RoCE adapter and two InfiniBand adapters, the first with a port that is down.
    fn ports() -> Vec<Port> {
        let port = |device: &str, number, gid_index, fabric, gid: &str, active| Port {
            device: device.into(),
            number,
            active,
            fabric,
            lid: 0,
            gid: gid.parse().unwrap(),
            gid_index,
            global: fabric != Fabric::InfiniBand,
            mtu: 2048,
            max_message: 1 << 30,
        };
        vec![
            port("roce", 1, 0, Fabric::RoceV1, "fe80::1", true),
            port("roce", 1, 1, Fabric::RoceV2, "fe80::1", true),
            port("roce", 1, 2, Fabric::RoceV1, "::ffff:192.0.2.1", true),
            port("roce", 1, 3, Fabric::RoceV2, "::ffff:192.0.2.1", true),
            port("ib0", 1, 0, Fabric::InfiniBand, "fe80::a", false),
            port("ib0", 2, 0, Fabric::InfiniBand, "fe80::b", true),
            port("ib1", 1, 0, Fabric::InfiniBand, "fe80::c", true),
        ]
    }

    fn choice(ip: &str, ipoib: Option<&str>, named: Option<&str>) -> String {
        let named = named.map(|named| RdmaDevice::parse(named).unwrap());
        let criteria = PortCriteria { ip: ip.parse().unwrap(), named };
        match criteria.choose_by(ipoib.map(|gid| gid.parse().unwrap()), ports()) {
            Ok(port) => format!("{}:{}:{}:{}", port.device, port.number, port.gid_index, port.mtu),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn the_port_is_the_interfaces_own_or_else_an_infiniband_one() {
        assert_eq!(choice("192.0.2.1", None, None), "roce:1:3:2048");
        assert_eq!(choice("198.51.100.1", Some("fe80::c"), None), "ib1:1:0:2048");
        assert_eq!(choice("198.51.100.1", None, None), "ib0:2:0:2048");
        assert_eq!(
            choice("127.0.0.1", None, None),
            "no RDMA port belongs to the interface of 127.0.0.1"
        );
    }

    #[test]
    fn a_name_overrides_as_much_as_it_says() {
        let named = |name| choice("127.0.0.1", None, Some(name));
        assert_eq!(named("ROCE"), "roce:1:3:2048");
        assert_eq!(named("roce:1:0:512"), "roce:1:0:512");
        assert_eq!(named("roce:1:0:4096"), "roce:1:0:2048");
        assert_eq!(named("ib0"), "ib0:2:0:2048");
        assert_eq!(named("ib0:1"), "port 1 of ib0 is down");
        assert_eq!(named("ib0:3"), "there is no RDMA device ib0:3");
    }

    #[test]
    fn only_an_ipoib_address_holds_a_gid() {
        let ipoib = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:bc:de\n";
        assert_eq!(gid_in(ipoib), "fe80::2:c903:a:bcde".parse().ok());
        assert_eq!(gid_in("02:42:ac:11:00:02\n"), None);
    }
}
