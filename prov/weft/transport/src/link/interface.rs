//! The machine's network interfaces.

use std::net::IpAddr;
use std::{fs, io};

use if_addrs::IfAddr;
use tracing::warn;

use super::tcp;

/// Name prefixes of the bridges of container and virtual-machine managers. Every host has the same
/// private address on these, so it cannot reach another host.
const BRIDGES: [&str; 11] = [
    "br-", "cali", "cilium", "cni", "docker", "flannel", "lxcbr", "lxdbr", "podman", "virbr",
    "vmnet",
];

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

/// The addresses that a context can listen on, best first: the default route's, those of other
/// networks, loopback, and container bridges. IPv4 goes before IPv6.
///
/// Link-local addresses are left out: an [`Address`](crate::Address) has no scope, so it would not
/// say on which of a peer's links it holds.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let up = if_addrs::get_if_addrs()?.into_iter().filter(|found| found.is_oper_up());
    let (link_local, others): (Vec<_>, Vec<_>) = up.partition(|found| found.is_link_local());
    let usable = others.into_iter().filter(|found| tcp::can_bind(found.ip()));
    let mut interfaces: Vec<_> = usable
        .map(|found| {
            let prefix = match &found.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            Interface { ip: found.ip(), name: found.name, prefix }
        })
        .collect();
    let table =
        |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    let gateway = default_v4(&table("route")).or_else(|| default_v6(&table("ipv6_route")));
    rank(&mut interfaces, gateway.as_deref());
    if let Some(skipped) = link_local.first()
        && interfaces.first().is_none_or(|best| best.ip.is_loopback())
    {
        warn!(
            "loopback is the best interface, so other hosts are out of reach: {} has only a link-local address, which weft cannot use; give it another",
            skipped.name
        );
    }
    Ok(interfaces)
}

fn rank(interfaces: &mut [Interface], gateway: Option<&str>) {
    interfaces.sort_by_key(|Interface { name, ip, .. }| {
        let routed = gateway == Some(name);
        let bridge = !routed && BRIDGES.iter().any(|prefix| name.starts_with(prefix));
        (bridge, ip.is_loopback(), !routed, ip.is_ipv6())
    });
}

fn default_v4(table: &str) -> Option<String> {
    cheapest(table, |row| match *row {
        [name, "00000000", _, _, _, _, metric, "00000000", ..] => {
            Some((metric.parse().ok()?, name))
        }
        _ => None,
    })
}

fn default_v6(table: &str) -> Option<String> {
    cheapest(table, |row| match *row {
        [_, "00", _, _, _, metric, _, _, _, name] => {
            Some((u32::from_str_radix(metric, 16).ok()?, name))
        }
        _ => None,
    })
}

/// The device with the lowest metric among the rows that `default` picks. The kernel lists
/// unreachable routes under `lo` or `*`, and those are skipped.
fn cheapest<'a>(
    table: &'a str,
    default: impl Fn(&[&'a str]) -> Option<(u32, &'a str)>,
) -> Option<String> {
    let routes = table.lines().filter_map(|row| default(&Vec::from_iter(row.split_whitespace())));
    routes.filter(|&(_, name)| name != "lo" && name != "*").min().map(|(_, name)| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(gateway: Option<&str>) -> Vec<String> {
        let mut interfaces = [
            ("docker0", "172.17.0.1"),
            ("lo", "127.0.0.1"),
            ("eth0", "fd00::2"),
            ("ib0", "10.0.0.2"),
        ]
        .map(|(name, ip)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            prefix: 8,
        });
        rank(&mut interfaces, gateway);
        interfaces.into_iter().map(|interface| interface.name).collect()
    }

    #[test]
    fn the_default_route_is_first_and_a_container_bridge_last() {
        assert_eq!(ranked(Some("eth0")), ["eth0", "ib0", "lo", "docker0"]);
        assert_eq!(ranked(None), ["ib0", "eth0", "lo", "docker0"]);
    }

    #[test]
    fn the_default_route_is_the_cheapest_that_leads_somewhere() {
        let v4 = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT
                  tun0  00000000 0100080A 0003 0 0 0   00000080 0 0 0
                  wlan0 00000000 0101A8C0 0003 0 0 600 00000000 0 0 0
                  eth0  00000000 0100000A 0003 0 0 90  00000000 0 0 0";
        assert_eq!(default_v4(v4).as_deref(), Some("eth0"));
        let route = |metric, name| format!("0 00 0 00 0 {metric} 1 0 3 {name}\n");
        assert_eq!(default_v6(&route("ffffffff", "lo")), None);
        let v6 = route("00000400", "eth1") + &route("000000ff", "eth2");
        assert_eq!(default_v6(&v6).as_deref(), Some("eth2"));
    }
}
