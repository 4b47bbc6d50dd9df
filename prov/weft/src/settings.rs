//! The `FI_WEFT_` variables.

use std::net::IpAddr;

use ipnet::IpNet;
use weft_core::{Errno, Interface, Param, Params, Result};
use weft_transport::Disconnect;

pub(crate) const PARAMS: &[Param] = &[
    Param {
        name: "disconnect",
        help: "How a closing endpoint leaves its peers: with a message to each, or in bulk with none",
        accepts: "notify (or yes, 1) and force (or no, 0)",
        default: "notify",
    },
    Param {
        name: "iface",
        help: "The network interface that endpoints take their address from",
        accepts: "the name of an interface that is up, or its address or subnet, such as 10.1.0.0/16",
        default: "the best one",
    },
    Param {
        name: "stats",
        help: "Whether a closing endpoint prints the counters of each link that it used to stderr",
        accepts: "yes (or on, true, 1) and no (or off, false, 0)",
        default: "no",
    },
];

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) disconnect: Disconnect,
    pub(crate) stats: bool,
}

impl Settings {
    pub(crate) fn read(params: &Params) -> Result<Self> {
        Ok(Self {
            disconnect: params.parse("disconnect", disconnect)?.unwrap_or_default(),
            stats: params.parse("stats", boolean)?.unwrap_or(false),
        })
    }
}

fn boolean(value: &str) -> Option<bool> {
    match value {
        "1" | "yes" | "on" | "true" => Some(true),
        "0" | "no" | "off" | "false" => Some(false),
        _ => None,
    }
}

fn disconnect(value: &str) -> Option<Disconnect> {
    match (value, boolean(value)) {
        ("notify", _) | (_, Some(true)) => Some(Disconnect::Notify),
        ("force", _) | (_, Some(false)) => Some(Disconnect::Force),
        _ => None,
    }
}

/// The interfaces that `FI_WEFT_IFACE` allows, best first.
pub(crate) fn interfaces(params: &Params) -> Result<Vec<Interface>> {
    let mut found = weft_transport::interfaces()?;
    params.parse("iface", |wanted| {
        let subnet = wanted.parse().or_else(|_| wanted.parse::<IpAddr>().map(IpNet::from)).ok();
        found.retain(|interface| {
            interface.name.eq_ignore_ascii_case(wanted)
                || subnet.is_some_and(|net| net.contains(&interface.ip))
        });
        (!found.is_empty()).then_some(())
    })?;
    if found.is_empty() {
        return Err(Errno::NODATA.because("no network interface is up, not even loopback"));
    }
    let describe = |interface: weft_transport::Interface| {
        let subnet = IpNet::new(interface.ip, interface.prefix).unwrap_or(interface.ip.into());
        Interface {
            fabric: subnet.trunc().to_string(),
            domain: interface.name,
            address: interface.ip,
        }
    };
    Ok(found.into_iter().map(describe).collect())
}
