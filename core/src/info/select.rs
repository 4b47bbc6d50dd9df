//! Chooses the interfaces that can serve a request, and the addresses that each would use.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use weft_sys::*;

use crate::error::{Result, ensure};

/// A local address that endpoints can have. `fi_getinfo` gives one result for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The name of the fabric, such as the subnet.
    pub fabric: String,
    /// The name of the domain, such as the device.
    pub domain: String,
    /// The address.
    pub address: IpAddr,
}

/// The names and addresses that a program asks for.
#[derive(Debug, Default)]
pub(crate) struct Request {
    pub(crate) fabric: Option<String>,
    pub(crate) domain: Option<String>,
    pub(crate) format: u32,
    /// Any one of these will do, and so for `dest`. An empty list asks for nothing.
    pub(crate) source: Vec<SocketAddr>,
    pub(crate) dest: Vec<SocketAddr>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Choice {
    pub(crate) interface: Interface,
    pub(crate) format: u32,
    pub(crate) source: SocketAddr,
    pub(crate) dest: Option<SocketAddr>,
}

/// At least one choice, best first.
pub(crate) fn select(interfaces: &[Interface], request: &Request) -> Result<Vec<Choice>> {
    let format = request.format;
    ensure!(
        matches!(format, FI_FORMAT_UNSPEC..=FI_SOCKADDR_IN6 | FI_SOCKADDR_IP | FI_ADDR_STR),
        NODATA,
        "addr_format is {format}; supported: FI_SOCKADDR, FI_SOCKADDR_IN and FI_SOCKADDR_IN6"
    );
    let choose = |owns: &dyn Fn(&Interface, IpAddr) -> bool| -> Vec<_> {
        interfaces.iter().filter_map(|interface| request.choose(interface, owns)).collect()
    };
    let mut choices = choose(&|interface, ip| ip.is_unspecified() || ip == interface.address);
    if choices.is_empty() {
        // The host has more addresses than its interfaces list, such as all of 127/8.
        choices = choose(&|_, ip| UdpSocket::bind((ip, 0)).is_ok());
    }
    ensure!(!choices.is_empty(), NODATA, "{}", unmet(interfaces, request));
    choices.sort_by_cached_key(|choice| {
        choice.dest.is_some_and(|dest| route(dest) != Some(choice.interface.address))
    });
    Ok(choices)
}

impl Request {
    fn choose(
        &self,
        interface: &Interface,
        owns: &dyn Fn(&Interface, IpAddr) -> bool,
    ) -> Option<Choice> {
        let named = |wanted: &Option<String>, name| wanted.as_ref().is_none_or(|it| it == name);
        if !named(&self.fabric, &interface.fabric) || !named(&self.domain, &interface.domain) {
            return None;
        }
        let ipv4 = interface.address.is_ipv4();
        let native = if ipv4 { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 };
        let format = match self.format {
            FI_FORMAT_UNSPEC | FI_SOCKADDR_IP => native,
            format if [FI_SOCKADDR, FI_ADDR_STR, native].contains(&format) => format,
            _ => return None,
        };
        let source = match &self.source[..] {
            [] => SocketAddr::new(interface.address, 0),
            any => *any.iter().find(|it| it.is_ipv4() == ipv4 && owns(interface, it.ip()))?,
        };
        let dest = match &self.dest[..] {
            [] => None,
            any => Some(*any.iter().find(|it| it.is_ipv4() == ipv4)?),
        };
        Some(Choice { interface: interface.clone(), format, source, dest })
    }
}

/// The local address that the kernel would use towards `dest`. Nothing is sent.
fn route(dest: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if dest.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(dest).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

fn unmet(interfaces: &[Interface], request: &Request) -> String {
    let wanted = [
        request.fabric.as_ref().map(|name| format!("fabric_attr.name {name}")),
        request.domain.as_ref().map(|name| format!("domain_attr.name {name}")),
        (request.format != FI_FORMAT_UNSPEC).then(|| format!("addr_format {}", request.format)),
        request.source.first().map(|address| format!("src_addr {address}")),
        request.dest.first().map(|address| format!("dest_addr {address}")),
    ];
    let wanted: Vec<_> = wanted.into_iter().flatten().collect();
    let describe = |it: &Interface| format!("{} on {} at {}", it.domain, it.fabric, it.address);
    let offered: Vec<_> = interfaces.iter().map(describe).collect();
    if offered.is_empty() {
        return "there is no usable interface".to_owned();
    }
    format!("no interface has {}; supported: {}", wanted.join(" and "), offered.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn domains(request: Request) -> Result<Vec<(String, String)>> {
        let interfaces = [("eth0", "192.0.2.1"), ("eth1", "2001:db8::1"), ("lo", "127.0.0.1")].map(
            |(name, ip)| Interface {
                fabric: "net".into(),
                domain: name.into(),
                address: ip.parse().unwrap(),
            },
        );
        let choices = select(&interfaces, &request)?.into_iter();
        Ok(choices.map(|choice| (choice.interface.domain, choice.source.to_string())).collect())
    }

    fn at(address: &str) -> Vec<SocketAddr> {
        vec![address.parse().unwrap()]
    }

    #[test]
    fn a_format_selects_its_family() {
        let found = domains(Request { format: FI_SOCKADDR_IN6, ..Request::default() }).unwrap();
        assert_eq!(found, [("eth1".into(), "[2001:db8::1]:0".into())]);
        assert_eq!(
            domains(Request { format: FI_SOCKADDR, ..Request::default() }).unwrap().len(),
            3
        );
        assert!(domains(Request { format: 99, ..Request::default() }).is_err());
    }

    #[test]
    fn a_source_selects_its_interface() {
        let from = |source| domains(Request { source: at(source), ..Request::default() });
        assert_eq!(from("127.0.0.1:9").unwrap(), [("lo".into(), "127.0.0.1:9".into())]);
        assert_eq!(from("0.0.0.0:9").unwrap().len(), 2);
        assert_eq!(from("127.0.0.2:9").unwrap()[0].1, "127.0.0.2:9");
        assert!(from("198.51.100.1:9").unwrap_err().to_string().contains("src_addr 198.51.100.1"));
    }

    #[test]
    fn the_route_to_the_destination_comes_first() {
        let found = domains(Request { dest: at("127.0.0.1:9"), ..Request::default() }).unwrap();
        assert_eq!(found.iter().map(|(name, _)| name).collect::<Vec<_>>(), ["lo", "eth0"]);
    }

    #[test]
    fn an_unknown_name_is_told_the_real_ones() {
        let error = domains(Request { domain: Some("ib0".into()), ..Request::default() });
        let error = error.unwrap_err().to_string();
        assert!(error.contains("domain_attr.name ib0") && error.contains("lo on net"), "{error}");
    }
}
