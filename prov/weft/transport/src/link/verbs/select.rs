//! The choice of device, port, GID, MTU, partition and traffic class.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use super::VerbsError;
use super::ibv::{Device, Fabric, Partition, Port};
use super::nearest::nearest;
use crate::{Config, Interface, RdmaDevice, interfaces};

/// DSCP 26 is where RoCE fabrics are by convention lossless. The two bits below it ask switches to
/// mark packets that meet congestion, which the adapters' rate control relies on.
const ROCE_DSCP: u8 = 26;
const ECN_CAPABLE: u8 = 0b10;

/// What the choice of a port depends on.
#[derive(Clone, Debug)]
pub(super) struct PortCriteria {
    /// The address of the context's network interface.
    ip: IpAddr,
    named: Option<RdmaDevice>,
    /// Whether a nearer adapter on the same network may take the place of the interface's.
    nearest: bool,
    partition_key: Option<u16>,
    service_level: u8,
    traffic_class: Option<u8>,
    /// What the program has asked for, or 0.
    pub(super) dscp: u8,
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
    pub(super) fn new(config: &Config) -> Self {
        let ip = Some(config.listen.ip()).filter(|ip| !ip.is_unspecified());
        Self {
            ip: ip.unwrap_or(config.interface),
            named: config.rdma_device.clone(),
            nearest: config.nearest_device && config.rdma_device.is_none(),
            partition_key: config.partition_key,
            service_level: config.service_level,
            traffic_class: config.traffic_class,
            dscp: 0,
        }
    }

    /// The best of all ports, with its device.
    pub(super) fn choose(&self, devices: Vec<Device>) -> Result<(Device, Port), VerbsError> {
        let ports = devices.iter().map(Device::ports).collect::<Result<Vec<_>, _>>()?.concat();
        let interface = interfaces().into_iter().flatten().find(|it| it.ip == self.ip);
        let mut port = self.choose_by(interface.as_ref().and_then(ipoib_gid), &ports)?;
        if self.nearest {
            let alike = alternatives(port, &ports, interface.map(|it| it.prefix));
            port = nearest(&alike).unwrap_or(port);
        }
        let device = devices.into_iter().find(|device| device.name == port.device);
        let device = device.ok_or(VerbsError::NoDevice)?;
        let port = self.complete(port, device.partitions(port.number))?;
        Ok((device, port))
    }

    /// The port that was `chosen`, after a change in its state or address.
    pub(super) fn refresh(&self, device: &Device, chosen: &Port) -> Result<Port, VerbsError> {
        let mut ports = device.ports()?;
        ports.retain(|port| port.number == chosen.number);
        let same = |it: &&Port| it.active && (it.gid, it.fabric) == (chosen.gid, chosen.fabric);
        let port = ports.iter().find(same).map_or_else(|| self.choose_by(None, &ports), Ok)?;
        self.complete(port, device.partitions(port.number))
    }

    pub(super) fn traffic_class(&self, fabric: Fabric) -> u8 {
        self.traffic_class.unwrap_or(match (fabric, self.dscp) {
            (Fabric::RoceV2, 0) => ROCE_DSCP << 2 | ECN_CAPABLE,
            (Fabric::RoceV2, dscp) => dscp << 2 | ECN_CAPABLE,
            (_, dscp) => dscp << 2,
        })
    }

    /// Fills in what is chosen for a port. A full member reaches all of its partition, so its key
    /// goes before any other.
    fn complete(
        &self,
        port: &Port,
        partitions: impl Iterator<Item = Partition>,
    ) -> Result<Port, VerbsError> {
        let is_named = |it: &Partition| {
            self.partition_key.is_none_or(|key| (key ^ it.key) & !Partition::FULL_MEMBER == 0)
        };
        let mut allowed = partitions.filter(is_named).peekable();
        let first = allowed.peek().copied();
        let partition = allowed.find(|it| it.key & Partition::FULL_MEMBER != 0).or(first);
        // A container may hide the table, which is read from sysfs.
        let partition = partition.or(self.partition_key.is_none().then_some(Partition::DEFAULT));
        let limit = self.named.as_ref().and_then(|named| named.mtu);
        Ok(Port {
            mtu: port.mtu.min(limit.unwrap_or(u16::MAX)),
            partition: partition
                .ok_or_else(|| VerbsError::NoPartition(port.device.clone(), port.number))?,
            service_level: self.service_level,
            traffic_class: self.traffic_class(port.fabric),
            ..port.clone()
        })
    }

    fn choose_by<'a>(
        &self,
        ipoib: Option<Ipv6Addr>,
        ports: &'a [Port],
    ) -> Result<&'a Port, VerbsError> {
        let fit = |port: &Port| match port.fabric {
            Fabric::InfiniBand if ipoib == Some(port.gid) => Fit::Interface,
            Fabric::InfiniBand => Fit::InfiniBand,
            _ if port.gid.to_canonical() == self.ip => Fit::Interface,
            _ if port.gid.is_unicast_link_local() => Fit::LinkLocal,
            _ => Fit::Routable,
        };
        let worst = if self.ip.is_loopback() { Fit::Interface } else { Fit::InfiniBand };
        let allowed = |port: &&Port| match &self.named {
            Some(named) => {
                named.name.eq_ignore_ascii_case(&port.device)
                    && named.port.is_none_or(|number| number == port.number)
                    && named.gid_index.is_none_or(|index| index == port.gid_index)
            }
            None => fit(port) <= worst,
        };
        let best = ports.iter().filter(allowed).min_by_key(|port| {
            (!port.active, fit(port), port.fabric, port.gid.to_ipv4_mapped().is_none())
        });
        let port = best.ok_or_else(|| {
            self.named.clone().map_or(VerbsError::NoPort(self.ip), VerbsError::NoSuchDevice)
        })?;
        if !port.active {
            return Err(VerbsError::PortDown(port.device.clone(), port.number));
        }
        Ok(port)
    }
}

/// The ports that are on the same network as `best`, each once. Over RoCE that is the interface's
/// subnet, of `prefix` bits.
fn alternatives<'a>(best: &Port, ports: &'a [Port], prefix: Option<u8>) -> Vec<&'a Port> {
    let bits = match (best.fabric, prefix) {
        (Fabric::InfiniBand, _) => 64,
        (_, Some(prefix)) if best.gid.to_ipv4_mapped().is_some() => 96 + u32::from(prefix),
        (_, prefix) => prefix.map_or(128, u32::from),
    };
    let is_alike = |port: &&Port| {
        (port.active, port.fabric, port.manager) == (true, best.fabric, best.manager)
            && (port.gid.to_bits() ^ best.gid.to_bits()).leading_zeros() >= bits
            && (*port == best || (&port.device, port.number) != (&best.device, best.number))
    };
    let mut alike: Vec<_> = ports.iter().filter(is_alike).collect();
    alike.dedup_by_key(|port| (&port.device, port.number));
    alike
}

/// The GID of the port under an interface, if that is IP over InfiniBand.
fn ipoib_gid(interface: &Interface) -> Option<Ipv6Addr> {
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
        let port = |device, number, gid_index, fabric, gid, active| Port {
            number,
            gid_index,
            active,
            ..Port::sample(device, fabric, gid)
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

    fn criteria(ip: &str) -> PortCriteria {
        PortCriteria::new(&Config::new(ip.parse().unwrap()))
    }

    fn choice(ip: &str, ipoib: Option<&str>, named: Option<&str>) -> String {
        let named = named.map(|named| RdmaDevice::parse(named).unwrap());
        let (criteria, ports) = (PortCriteria { named, ..criteria(ip) }, ports());
        let port = criteria.choose_by(ipoib.map(|gid| gid.parse().unwrap()), &ports);
        match port.and_then(|port| criteria.complete(port, [port.partition].into_iter())) {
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
    fn only_a_port_on_the_same_network_can_be_nearer() {
        let mut ports = ports();
        ports.extend([
            Port::sample("same", Fabric::RoceV2, "::ffff:192.0.2.2"),
            Port::sample("routed", Fabric::RoceV2, "::ffff:192.0.3.1"),
            Port::sample("prefix", Fabric::InfiniBand, "fec0::d"),
            Port { manager: 9, ..Port::sample("storage", Fabric::InfiniBand, "fe80::e") },
        ]);
        let names = |best: usize| {
            Vec::from_iter(alternatives(&ports[best], &ports, Some(24)).iter().map(|it| &it.device))
        };
        assert_eq!(names(3), ["roce", "same"]);
        assert_eq!(names(5), ["ib0", "ib1"]);
    }

    #[test]
    fn a_full_members_key_is_sought() {
        let index = |partition_key, keys: &[u16]| {
            let table = keys.iter().zip(0..).map(|(&key, index)| Partition { index, key });
            let criteria = PortCriteria { partition_key, ..criteria("192.0.2.1") };
            criteria.complete(&ports()[5], table).ok().map(|port| port.partition.index)
        };
        assert_eq!(index(None, &[0x7fff, 0x8002, 0x8003]), Some(1));
        assert_eq!(index(None, &[0x7fff, 0x0002]), Some(0));
        assert_eq!(index(Some(3), &[0xffff, 0x0003, 0x8003]), Some(2));
        assert_eq!(index(Some(0x8003), &[0xffff, 0x0003]), Some(1));
        assert_eq!(index(Some(4), &[0xffff, 0x8003]), None);
    }

    #[test]
    fn only_an_ipoib_address_holds_a_gid() {
        let ipoib = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:bc:de\n";
        assert_eq!(gid_in(ipoib), "fe80::2:c903:a:bcde".parse().ok());
        assert_eq!(gid_in("02:42:ac:11:00:02\n"), None);
    }
}
