//! Addresses in their C form, and by name.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::{ptr, slice};

use libc::{AF_INET, AF_INET6, sockaddr_in, sockaddr_in6};
use weft_sys::*;

use super::host::c_string;
use super::info::invalid;
use super::string;
use crate::error::{ensure, error};
use crate::{Errno, Result};

const LEN_V4: usize = size_of::<sockaddr_in>();
const LEN_V6: usize = size_of::<sockaddr_in6>();

/// The schemes of the manual's string form.
const SCHEMES: [&str; 3] = ["fi_sockaddr_in://", "fi_sockaddr_in6://", "fi_sockaddr://"];

fn encode(address: SocketAddr) -> Vec<u8> {
    let port = &address.port().to_be_bytes()[..];
    let family = |family: c_int| (family as libc::sa_family_t).to_ne_bytes();
    match address {
        SocketAddr::V4(v4) => [&family(AF_INET), port, &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            let (flow, scope) = (v6.flowinfo().to_ne_bytes(), v6.scope_id().to_ne_bytes());
            [&family(AF_INET6), port, &flow, &v6.ip().octets(), &scope].concat()
        }
    }
}

/// Reads an address of at most `len` bytes.
///
/// # Safety
///
/// `address` is null, or readable to the end of its family's structure or for `len` bytes.
unsafe fn decode(address: *const u8, len: usize) -> Result<SocketAddr> {
    ensure!(!address.is_null(), INVAL, "the address is null");
    ensure!(len >= LEN_V4, INVAL, "an address of {len} bytes is too short");
    // SAFETY: `address` is not null, and only its family's structure is read, within `len`.
    unsafe {
        match c_int::from(address.cast::<libc::sa_family_t>().read_unaligned()) {
            AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                Ok((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            AF_INET6 => {
                ensure!(len >= LEN_V6, INVAL, "an IPv6 address does not fit in {len} bytes");
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Ok(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            family => Err(error!(INVAL, "address family {family} is neither AF_INET nor AF_INET6")),
        }
    }
}

/// The form of a domain's addresses.
#[derive(Clone, Copy)]
pub(super) struct Format {
    ipv4: bool,
    /// With `FI_SOCKADDR`, each address has the size of its own family.
    mixed: bool,
    /// `FI_ADDR_STR`.
    text: bool,
}

impl Format {
    pub(super) fn new(format: u32, ipv4: bool) -> Self {
        let text = format == FI_ADDR_STR;
        Self { ipv4, mixed: text || format == FI_SOCKADDR, text }
    }

    pub(super) fn encode(self, address: SocketAddr) -> Vec<u8> {
        if self.text {
            c_string(&to_string(address)).into_bytes_with_nul()
        } else {
            encode(address)
        }
    }

    /// Reads an address of either family, and of at most `len` bytes.
    ///
    /// # Safety
    ///
    /// `address` is null, or readable to its own end or for `len` bytes.
    pub(super) unsafe fn read(self, address: *const u8, len: usize) -> Result<SocketAddr> {
        if !self.text || address.is_null() {
            // SAFETY: `address` is null, or readable to the end of its structure or for `len` bytes.
            return unsafe { decode(address, len) };
        }
        // SAFETY: the text is readable up to its NUL or for `len` bytes, whichever comes first.
        let text = unsafe { slice::from_raw_parts(address, libc::strnlen(address.cast(), len)) };
        let text = String::from_utf8_lossy(text);
        ensure!(Uri::parse(&text).is_some(), INVAL, "{text:?} is no address in FI_ADDR_STR");
        Ok(resolve(Some(&c_string(&text)), None, FI_NUMERICHOST).map_err(invalid)?[0])
    }

    /// Reads an array of `count` addresses.
    ///
    /// The manual has `FI_ADDR_STR` in an array of pointers, but stock providers, and so programs,
    /// have the texts end to end. A pointer's seventh byte is 0, and any text is longer, so both work.
    ///
    /// # Safety
    ///
    /// `array` has `count` addresses in this format, while the result lives.
    pub(super) unsafe fn decode_all(
        self,
        mut array: *const u8,
        count: usize,
    ) -> impl Iterator<Item = Result<SocketAddr>> {
        // SAFETY: a text or a pointer is there, and the count stops at the first NUL.
        let is_text = || unsafe { libc::strnlen(array.cast(), 7) == 7 };
        let pointers = self.text && count > 0 && !is_text();
        // SAFETY: `array` moves from each element to the next, and each is an address or points to one.
        (0..count).map(move |_| unsafe {
            let (address, size) = match pointers {
                true => (self.decode(array.cast::<*const u8>().read()).0, size_of::<*const u8>()),
                false => self.decode(array),
            };
            array = array.add(size);
            address
        })
    }

    pub(super) fn admits(self, address: &SocketAddr) -> bool {
        self.mixed || address.is_ipv4() == self.ipv4
    }

    pub(super) fn check(self, address: SocketAddr) -> Result<SocketAddr> {
        ensure!(self.admits(&address), INVAL, "{address} is not in the domain's address format");
        Ok(address)
    }

    /// Reads an element of an array, and gives its size too.
    ///
    /// # Safety
    ///
    /// `address` is null, or an address in this format.
    pub(super) unsafe fn decode(self, address: *const u8) -> (Result<SocketAddr>, usize) {
        if self.text && !address.is_null() {
            // SAFETY: an address in this format is a C string.
            let len = unsafe { libc::strlen(address.cast()) };
            // SAFETY: it has that many bytes.
            return (unsafe { self.read(address, len) }, len + 1);
        }
        let size = |ipv4| if ipv4 { LEN_V4 } else { LEN_V6 };
        // SAFETY: `address` is null or a whole address in this format, which is at most that size.
        let decoded = unsafe { decode(address, size(self.ipv4 && !self.mixed)) };
        let decoded = decoded.and_then(|address| self.check(address));
        let ipv4 = decoded.as_ref().map_or(self.ipv4, SocketAddr::is_ipv4);
        (decoded, size(ipv4))
    }
}

/// The manual's string form.
pub(super) fn to_string(address: SocketAddr) -> String {
    format!("{}{address}", SCHEMES[usize::from(address.is_ipv6())])
}

/// The parts of the manual's string form, `scheme://[node][:[service]][/...][?...]`.
struct Uri<'a> {
    family: c_int,
    node: &'a str,
    service: &'a str,
}

impl<'a> Uri<'a> {
    /// Further fields and keys belong to other kinds of network, and name no part of these addresses.
    fn parse(text: &'a str) -> Option<Self> {
        let mut schemes = SCHEMES.into_iter().zip([AF_INET, AF_INET6, libc::AF_UNSPEC]);
        let (rest, family) =
            schemes.find_map(|(it, family)| Some((text.strip_prefix(it)?, family)))?;
        let rest = rest.split(['/', '?']).next()?;
        let (node, service) = match rest.strip_prefix('[') {
            Some(rest) => rest.split_once("]:").or(rest.strip_suffix(']').zip(Some("")))?,
            None => rest.split_once(':').unwrap_or((rest, "")),
        };
        Some(Self { family, node, service })
    }
}

/// The addresses of `node` and `service`, of which there is at least one. With no node, `FI_SOURCE`
/// gives the wildcard, and its absence gives loopback. The node may be a whole address as text.
pub(super) fn resolve(
    node: Option<&CStr>,
    service: Option<&CStr>,
    flags: u64,
) -> Result<Vec<SocketAddr>> {
    let Some(uri) = node.and_then(|node| Uri::parse(node.to_str().ok()?)) else {
        return look_up(node, service, libc::AF_UNSPEC, flags);
    };
    let [node, own] = [uri.node, uri.service].map(|it| (!it.is_empty()).then(|| c_string(it)));
    look_up(node.as_deref(), own.as_deref().or(service).or(Some(c"0")), uri.family, flags)
}

fn look_up(
    node: Option<&CStr>,
    service: Option<&CStr>,
    family: c_int,
    flags: u64,
) -> Result<Vec<SocketAddr>> {
    let text = |name: Option<&CStr>| name.unwrap_or_default().to_string_lossy().into_owned();
    let (node_text, service_text) = (text(node), text(service));
    let unknown = |why: &dyn std::fmt::Display| {
        Errno::NODATA
            .because(format!("cannot resolve node {node_text:?}, service {service_text:?}: {why}"))
    };
    // The resolver would wrap such a number around.
    if service_text.parse::<i64>().is_ok_and(|port| u16::try_from(port).is_err()) {
        return Err(unknown(&"the port is out of range"));
    }

    let flag = |ours: u64, theirs: c_int| if flags & ours != 0 { theirs } else { 0 };
    let pointer = |name: Option<&CStr>| name.map_or(ptr::null(), CStr::as_ptr);
    let mut addresses = Vec::new();
    // SAFETY: zero is a valid `addrinfo`. The list is walked as `getaddrinfo` made it, then freed.
    unsafe {
        let hints = libc::addrinfo {
            ai_flags: flag(FI_SOURCE, libc::AI_PASSIVE)
                | flag(FI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: family,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let mut list = ptr::null_mut();
        let code = libc::getaddrinfo(pointer(node), pointer(service), &hints, &mut list);
        if code != 0 {
            return Err(unknown(&text(string(libc::gai_strerror(code)))));
        }
        let mut next = list;
        while let Some(entry) = next.as_ref() {
            addresses.extend(decode(entry.ai_addr.cast(), entry.ai_addrlen as usize));
            next = entry.ai_next;
        }
        libc::freeaddrinfo(list);
    }
    if addresses.is_empty() { Err(unknown(&"it has no IP address")) } else { Ok(addresses) }
}

/// The node that is `n` after `first`, which is an IP address or a name that ends in a number.
pub(super) fn nth_node(first: &str, n: usize) -> Result<String> {
    let next = || match first.parse() {
        _ if n == 0 => Some(first.to_owned()),
        Ok(IpAddr::V4(ip)) => {
            Some(Ipv4Addr::from(ip.to_bits().checked_add(n.try_into().ok()?)?).to_string())
        }
        Ok(IpAddr::V6(ip)) => {
            Some(Ipv6Addr::from(ip.to_bits().checked_add(n as u128)?).to_string())
        }
        Err(_) => {
            let stem = first.trim_end_matches(|c: char| c.is_ascii_digit());
            let number = first[stem.len()..].parse::<usize>().ok()?.checked_add(n)?;
            Some(format!("{stem}{number:0width$}", width = first.len() - stem.len()))
        }
    };
    next().ok_or_else(|| error!(INVAL, "no node is {n} after {first}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: &[u8]) -> Result<SocketAddr> {
        // SAFETY: the slice is readable for its length.
        unsafe { decode(bytes.as_ptr(), bytes.len()) }
    }

    #[test]
    fn addresses_survive_both_forms() {
        for (text, len) in [("192.0.2.1:258", 16), ("[fe80::1%3]:258", 28)] {
            let address = text.parse().unwrap();
            let bytes = encode(address);
            assert_eq!((bytes.len(), decoded(&bytes)), (len, Ok(address)));
            assert!(decoded(&bytes[..len - 1]).is_err());
            let name = c_string(&to_string(address));
            assert_eq!(resolve(Some(&name), None, 0), Ok(vec![address]));
        }
        assert!(decoded(&[0; 28]).is_err());
    }

    #[test]
    fn a_service_alone_is_the_wildcard_or_loopback() {
        let has = |flags, text: &str| {
            resolve(None, Some(c"9"), flags).unwrap().contains(&text.parse().unwrap())
        };
        assert!(has(FI_SOURCE, "0.0.0.0:9") && has(0, "127.0.0.1:9"));
    }

    #[test]
    fn any_part_of_the_string_form_may_be_missing() {
        for (text, address) in [
            (c"fi_sockaddr://192.0.2.1:7/field?qos=3", "192.0.2.1:7"),
            (c"fi_sockaddr_in://192.0.2.1", "192.0.2.1:0"),
            (c"fi_sockaddr_in://:7", "0.0.0.0:7"),
            (c"fi_sockaddr_in6://[::1]", "[::1]:0"),
            (c"fi_sockaddr_in6://", "[::]:0"),
        ] {
            assert_eq!(resolve(Some(text), None, FI_SOURCE), Ok(vec![address.parse().unwrap()]));
        }
        for bad in [c"fi_sockaddr_in6://192.0.2.1:7", c"fi_sockaddr://[::1", c"fi_sockaddr://:1:2"]
        {
            assert!(resolve(Some(bad), None, FI_NUMERICHOST).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn nodes_are_counted_by_address_or_by_suffix() {
        for (first, third) in [("10.1.1.255", "10.1.2.1"), ("::ffff", "::1:1"), ("n008", "n010")] {
            assert_eq!(nth_node(first, 2).unwrap(), third);
        }
        assert!(nth_node("host", 1).is_err() && nth_node("255.255.255.255", 1).is_err());
    }

    #[test]
    fn bad_names_are_refused() {
        assert!(resolve(Some(c"localhost"), None, FI_NUMERICHOST).is_err());
        assert!(resolve(Some(c"127.0.0.1"), Some(c"65536"), 0).is_err());
    }
}
