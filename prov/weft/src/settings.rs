//! The `FI_WEFT_` variables.

pub(crate) mod rails;

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use weft_core::{Errno, Interface, Param, Params, Result, Standby};
use weft_transport::{Config, Disconnect, JobKey, LinkKind, MAX_EAGER, RdmaDevice};

use crate::mpi;

/// No time is longer, so that none overflows a deadline.
const MAX_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

const POSITIVE_TIME: &str = "a time above 0, such as 500ms or 5s (a bare number is seconds)";

const SIZE: &str = "a number of bytes, which may end in K, M or G";
const BOOLEAN: &str = "yes (or on, true, 1) and no (or off, false, 0)";

pub(crate) const PARAMS: &[Param] = &[
    Param {
        name: "disconnect",
        help: "How a closing endpoint leaves its peers: with a message to each, or in bulk with none",
        accepts: "notify (or yes, 1) and force (or no, 0)",
        default: "notify",
    },
    Param {
        name: "timeout",
        help: "The one deadline of a close, spent only while accepted bytes have yet to leave",
        accepts: "a time, such as 500ms or 5s (a bare number is seconds)",
        default: "5s",
    },
    Param {
        name: "conn_timeout",
        help: "When to give up on a host that does not answer, or on an unfinished handshake",
        accepts: POSITIVE_TIME,
        default: "10s",
    },
    Param {
        name: "peer_timeout",
        help: "When to give up on a connected host that has gone silent",
        accepts: "a time of at least 3s, such as 4500ms or 60s (a bare number is seconds)",
        default: "30s",
    },
    Param {
        name: "links",
        help: "The links that endpoints may use, best first",
        accepts: "shm, verbs and tcp, each at most once, with commas between",
        default: "shm,verbs,tcp",
    },
    Param {
        name: "device",
        help: "The RDMA device of the verbs link, and perhaps its port, GID index and largest MTU",
        accepts: "NAME[:PORT[:GID_INDEX[:MTU]]], such as mlx5_0 or mlx5_0:1:3:1024",
        default: "the interface's own, else an InfiniBand port that is up",
    },
    Param {
        name: "pkey",
        help: "The InfiniBand partition",
        accepts: "a partition key, such as 0x8001",
        default: "the first of which the port is a full member",
    },
    Param {
        name: "sl",
        help: "The service level of verbs packets; over RoCE, their priority",
        accepts: "a number from 0 to 15",
        default: "0",
    },
    Param {
        name: "tclass",
        help: "The traffic class of verbs packets; over RoCE v2, the IP header's byte of DSCP and ECN",
        accepts: "a number from 0 to 255",
        default: "the endpoint's, else 106 over RoCE v2, else 0",
    },
    Param {
        name: "iface",
        help: "The network interface that endpoints take their address from",
        accepts: "the name of an interface that is up, or its address or subnet, such as 10.1.0.0/16; a link-local address does not count",
        default: "the default route's, else the best one up, else loopback",
    },
    Param {
        name: "rails",
        help: "The interfaces or RDMA devices over which long transfers are striped, in the same order on every host",
        accepts: "up to four names, addresses or subnets of interfaces, or RDMA devices, with commas between",
        default: "only the endpoint's own",
    },
    Param {
        name: "stripe_min",
        help: "The shortest transfer that is striped, of those above 16K; its pieces are half as long",
        accepts: SIZE,
        default: "512K",
    },
    Param {
        name: "ports",
        help: "The ports that endpoints listen on, unless the program names one",
        accepts: "a port or a range of them from 1 to 65535, such as 7000-7099",
        default: "any",
    },
    Param {
        name: "uuid",
        help: "The job key, which peers must share; an auth_key overrides it",
        accepts: "any text, such as a UUID",
        default: "the launcher's key, if it sets one",
    },
    Param {
        name: "mpi_key",
        help: "The job key of MPI processes, and of no others; `weft run` sets it, and uuid overrides it",
        accepts: "any text",
        default: "none",
    },
    Param {
        name: "unexpected_budget",
        help: "The memory for an endpoint's unexpected messages, past which they wait at their senders",
        accepts: SIZE,
        default: "64M",
    },
    Param {
        name: "unexpected_cap",
        help: "The most memory for them, injects and headers included, past which a sender that floods is stalled",
        accepts: SIZE,
        default: "16 times the budget",
    },
    Param {
        name: "eager_max",
        help: "The longest message that is sent in one frame, before its receive is known",
        accepts: "a number of bytes up to 16K",
        default: "16K",
    },
    Param {
        name: "tcp_eager_max",
        help: "The longest message above 16K whose bytes TCP sends before its receive is known",
        accepts: "a number of bytes up to 1G, which may end in K, M or G",
        default: "2M",
    },
    Param {
        name: "cma",
        help: "Whether local peers copy long transfers between their buffers, by cross-memory calls",
        accepts: BOOLEAN,
        default: "yes",
    },
    Param {
        name: "cma_min",
        help: "The shortest transfer that goes by cross-memory calls, of those not sent in one frame",
        accepts: SIZE,
        default: "16K",
    },
    Param {
        name: "split_min",
        help: "The shortest of those transfers of which both sides copy a part",
        accepts: SIZE,
        default: "16K",
    },
    Param {
        name: "rdma_min",
        help: "The shortest remote read or write that goes by RDMA, of those above 16K",
        accepts: SIZE,
        default: "16K",
    },
    Param {
        name: "register_min",
        help: "The shortest buffer that is registered with the RDMA device for one transfer, if it has no descriptor",
        accepts: SIZE,
        default: "256K",
    },
    Param {
        name: "hmem",
        help: "Whether FI_HMEM is offered for CUDA memory, if the driver is installed; it has not run on a GPU",
        accepts: BOOLEAN,
        default: "no",
    },
    Param {
        name: "hmem_direct_min",
        help: "The shortest message in device memory that a local peer maps and copies itself",
        accepts: SIZE,
        default: "512K",
    },
    Param {
        name: "hmem_cache",
        help: "The most device memory of this process that one local peer keeps mapped, unless one message needs more",
        accepts: SIZE,
        default: "4G",
    },
    Param {
        name: "ptracer",
        help: "Whether the process lets the user's others reach its memory, where Yama would forbid that",
        accepts: BOOLEAN,
        default: "no",
    },
    Param {
        name: "recycle",
        help: "Whether idle TCP peers are disconnected when descriptors run out",
        accepts: BOOLEAN,
        default: "yes",
    },
    Param {
        name: "standby",
        help: "When a thread makes progress while the program makes no call",
        accepts: "rma (once peers may reach a region), yes (or on, true, 1) and no (or off, false, 0)",
        default: "rma",
    },
    Param {
        name: "stats",
        help: "Whether a closing endpoint prints the counters of each link that it used to stderr",
        accepts: BOOLEAN,
        default: "no",
    },
    Param {
        name: "quiet",
        help: "Whether failures, such as a lost peer, are kept off stderr",
        accepts: BOOLEAN,
        default: "no",
    },
];

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) disconnect: Disconnect,
    pub(crate) standby: Standby,
    pub(crate) stats: bool,
    pub(crate) quiet: bool,
    pub(crate) hmem: bool,
    /// For every endpoint, but for its address and its own key.
    pub(crate) config: Config,
}

impl Settings {
    pub(crate) fn read(params: &Params) -> Result<Self> {
        let mut config = Config::new(Ipv4Addr::LOCALHOST.into());
        let at_least = |least| move |value: &str| time(value).filter(|&time| time >= least);
        set(&mut config.close_timeout, params.parse("timeout", time)?);
        set(
            &mut config.connect_timeout,
            params.parse("conn_timeout", at_least(Duration::from_nanos(1)))?,
        );
        // The kernel asks an idle host once a second at most, and one lost packet proves nothing.
        set(
            &mut config.peer_timeout,
            params.parse("peer_timeout", at_least(Duration::from_secs(3)))?,
        );
        set(&mut config.links, params.parse("links", links)?);
        set(&mut config.unexpected_budget, params.parse("unexpected_budget", size)?);
        // Injects and headers cannot wait at their senders, and a stall may be a deadlock.
        let budget = config.unexpected_budget;
        let cap = budget.saturating_mul(16).max(budget.saturating_add(16 << 20));
        config.unexpected_cap = Some(params.parse("unexpected_cap", size)?.unwrap_or(cap));
        let eager_max = |value: &str| size(value).filter(|&size| size <= MAX_EAGER);
        set(&mut config.thresholds.max_eager, params.parse("eager_max", eager_max)?);
        let tcp_eager_max = |value: &str| size(value).filter(|&size| size <= 1 << 30);
        set(&mut config.thresholds.max_long_eager, params.parse("tcp_eager_max", tcp_eager_max)?);
        set(&mut config.thresholds.cma, params.parse("cma", boolean)?);
        set(&mut config.thresholds.min_cma, params.parse("cma_min", size)?);
        set(&mut config.thresholds.min_split, params.parse("split_min", size)?);
        set(&mut config.thresholds.min_rdma, params.parse("rdma_min", size)?);
        set(&mut config.thresholds.min_registered, params.parse("register_min", size)?);
        set(&mut config.thresholds.min_mapped, params.parse("hmem_direct_min", size)?);
        set(&mut config.thresholds.min_stripe, params.parse("stripe_min", size)?);
        set(&mut config.thresholds.max_mapped, params.parse("hmem_cache", size)?);
        set(&mut config.any_ptracer, params.parse("ptracer", boolean)?);
        config.recycles = params.parse("recycle", boolean)?.unwrap_or(true);
        config.rdma_device = params.parse("device", RdmaDevice::parse)?;
        config.nearest_device = params.get("iface").is_none();
        // The high bit says only whether the port is a full member.
        let pkey = |value: &str| number(value).filter(|key: &u16| key & 0x7fff != 0);
        config.partition_key = params.parse("pkey", pkey)?;
        set(&mut config.service_level, params.parse("sl", |it| number(it).filter(|&sl| sl < 16))?);
        config.traffic_class = params.parse("tclass", number)?;
        config.ports = params.parse("ports", ports)?;
        let key = params.get("uuid").map(str::to_owned).or_else(|| mpi::key(params));
        set(&mut config.key, key.map(|key| JobKey::new(key.to_lowercase().as_bytes())));
        let disconnect = params.parse("disconnect", disconnect)?.unwrap_or_default();
        config.expects_notice = disconnect == Disconnect::Notify;
        Ok(Self {
            disconnect,
            standby: params.parse("standby", standby)?.unwrap_or(Standby::ForRemoteAccess),
            stats: params.parse("stats", boolean)?.unwrap_or(false),
            quiet: params.parse("quiet", boolean)?.unwrap_or(false),
            hmem: params.parse("hmem", boolean)?.unwrap_or(false),
            config,
        })
    }
}

fn set<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}

fn time(value: &str) -> Option<Duration> {
    let (number, per_second) = match value.strip_suffix("ms") {
        Some(number) => (number, 1000.0),
        None => (value.strip_suffix('s').unwrap_or(value), 1.0),
    };
    let seconds = number.trim_end().parse::<f64>().ok()? / per_second;
    Some(Duration::try_from_secs_f64(seconds).ok()?.min(MAX_TIME))
}

fn size(value: &str) -> Option<usize> {
    let units = [('k', 1 << 10), ('m', 1 << 20), ('g', 1 << 30)];
    let scaled = units.iter().find_map(|&(suffix, unit)| Some((value.strip_suffix(suffix)?, unit)));
    let (number, unit) = scaled.unwrap_or((value, 1));
    number.trim_end().parse::<usize>().ok()?.checked_mul(unit)
}

fn number<T: TryFrom<u32>>(value: &str) -> Option<T> {
    let (digits, radix) = value.strip_prefix("0x").map_or((value, 10), |digits| (digits, 16));
    u32::from_str_radix(digits, radix).ok()?.try_into().ok()
}

fn links(value: &str) -> Option<Vec<LinkKind>> {
    let mut unnamed = LinkKind::ALL.to_vec();
    let take = |name: &str| {
        let at = unnamed.iter().position(|link| link.to_string() == name.trim())?;
        Some(unnamed.remove(at))
    };
    value.split(',').map(take).collect()
}

fn ports(value: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = value.split_once('-').unwrap_or((value, value));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (0 < first && first <= last).then_some(first..=last)
}

pub(crate) fn boolean(value: &str) -> Option<bool> {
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

fn standby(value: &str) -> Option<Standby> {
    match value {
        "rma" => Some(Standby::ForRemoteAccess),
        _ => boolean(value).map(|on| if on { Standby::Always } else { Standby::Never }),
    }
}

/// The interfaces that `FI_WEFT_IFACE` allows, best first. The rails lead, in their order.
pub(crate) fn interfaces(params: &Params) -> Result<Vec<Interface>> {
    let mut found = weft_transport::interfaces()?;
    params.parse("iface", |wanted| {
        found.retain(|interface| rails::is_named(interface, wanted));
        (!found.is_empty()).then_some(())
    })?;
    let named = rails::names(params)?;
    found.sort_by_key(|it| named.iter().take_while(|name| !rails::is_named(it, name)).count());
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

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Config> {
        let params = Params::new("weft", PARAMS, |asked| (asked == name).then(|| value.to_owned()));
        Settings::read(&params).map(|settings| settings.config)
    }

    #[test]
    fn values_take_their_units() {
        for (value, millis) in [("250ms", 250), (" 2 S", 2000), ("1.5", 1500), ("0", 0)] {
            assert_eq!(read("timeout", value).unwrap().close_timeout.as_millis(), millis);
        }
        assert_eq!(read("unexpected_budget", "3M").unwrap().unexpected_budget, 3 << 20);
        assert_eq!(read("ports", "7000 - 7009").unwrap().ports, Some(7000..=7009));
        assert_eq!(read("links", "TCP, shm").unwrap().links, [LinkKind::Tcp, LinkKind::Shm]);
    }

    #[test]
    fn the_defaults_that_are_listed_are_those_that_hold() {
        let unset = format!("{:?}", read("", "").unwrap());
        for param in PARAMS.iter().filter(|param| {
            !["device", "pkey", "tclass", "iface", "rails", "ports", "unexpected_cap"]
                .contains(&param.name)
        }) {
            assert_eq!(format!("{:?}", read(param.name, param.default).unwrap()), unset);
        }
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        let bad: [(_, &[_]); 11] = [
            ("pkey", &["0", "0x8000", "0x10001", "full"]),
            ("sl", &["16", "-1"]),
            ("tclass", &["256"]),
            ("device", &[":1", "a:0", "a:b", "a:1:256", "a:1:0:1500", "a:1:0:256:1"]),
            ("timeout", &["-1", "nan", "inf", "5m", "ms"]),
            ("conn_timeout", &["0"]),
            ("eager_max", &["16385"]),
            ("peer_timeout", &["2999ms"]),
            ("links", &["udp", "shm,", "tcp,tcp"]),
            ("ports", &["0", "9-8", "65536", "1-2-3"]),
            ("unexpected_budget", &["-1", "1t", "99999999999g"]),
        ];
        for (name, values) in bad {
            for value in values {
                let error = read(name, value).unwrap_err().to_string();
                assert!(error.starts_with(&format!("FI_WEFT_{}=", name.to_uppercase())), "{error}");
            }
        }
    }
}
