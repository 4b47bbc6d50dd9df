//! `FI_WEFT_RAILS`: the interfaces and RDMA devices that share long transfers.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use tracing::error;
use weft_core::{Params, Result};
use weft_transport::{Config, Interface, MAX_RAILS, Rail, RdmaDevice};

/// Whether `wanted` is the name, the address or a subnet of `interface`.
pub(super) fn is_named(interface: &Interface, wanted: &str) -> bool {
    let subnet = wanted.parse().or_else(|_| wanted.parse::<IpAddr>().map(IpNet::from));
    interface.name.eq_ignore_ascii_case(wanted)
        || subnet.is_ok_and(|net| net.contains(&interface.ip))
}

/// The names in the variable.
pub(super) fn names(params: &Params) -> Result<Vec<String>> {
    let split = |value: &str| {
        let names = Vec::from_iter(value.split(',').map(|name| name.trim().to_owned()));
        let is_new = |(at, name): (_, &String)| !name.is_empty() && !names[..at].contains(name);
        (names.len() <= MAX_RAILS && names.iter().enumerate().all(is_new)).then_some(names)
    };
    Ok(params.parse("rails", split)?.unwrap_or_default())
}

/// Gives `config` the rails other than its own interface.
pub(crate) fn choose(params: &Params, config: &mut Config) -> Result<()> {
    let names = names(params)?;
    if names.is_empty() {
        return Ok(());
    }
    let mut interfaces = weft_transport::interfaces()?;
    interfaces.sort_by_key(|interface| interface.ip != config.interface);
    let find = |name: &String| {
        let interface = interfaces.iter().find(|interface| is_named(interface, name));
        let exists = |it: &RdmaDevice| Path::new("/sys/class/infiniband").join(it.name()).exists();
        let device = || RdmaDevice::parse(name).filter(exists).map(Rail::Device);
        let rail = interface.map(|interface| Rail::Interface(interface.ip)).or_else(device);
        if rail.is_none() {
            error!(
                "leaving out the rail {name}: it is no interface that is up, and no RDMA device; check FI_WEFT_RAILS"
            );
        }
        rail
    };
    arrange(names.iter().map(find).collect(), config);
    Ok(())
}

/// Rails are paired with the peer's by their order, so one that is missing keeps its place.
fn arrange(mut rails: Vec<Option<Rail>>, config: &mut Config) {
    if let (Some(Rail::Device(first)), None) = (&rails[0], &config.rdma_device) {
        config.rdma_device = Some(first.clone());
    }
    let own =
        [Some(Rail::Interface(config.interface)), config.rdma_device.clone().map(Rail::Device)];
    let at = rails.iter().position(|rail| rail.is_some() && own.contains(rail));
    if at.is_some() || rails[0].is_none() {
        rails.swap(0, at.unwrap_or(0));
        rails.remove(0);
    }
    (config.rails, config.nearest_device) = (rails, false);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rail is the last byte of an interface's address, or 0 if it is missing.
    fn further(own: u8, rails: &[u8]) -> Vec<Option<Rail>> {
        let mut config = Config::new([10, 0, 0, own].into());
        arrange(listed(rails), &mut config);
        config.rails
    }

    fn listed(rails: &[u8]) -> Vec<Option<Rail>> {
        rails.iter().map(|&it| (it > 0).then(|| Rail::Interface([10, 0, 0, it].into()))).collect()
    }

    #[test]
    fn the_endpoints_own_rail_is_not_a_further_one_and_the_rest_keep_their_places() {
        assert_eq!(further(1, &[1, 2, 3]), listed(&[2, 3]));
        assert_eq!(further(2, &[1, 2, 3]), listed(&[1, 3]));
        assert_eq!(further(1, &[1, 0, 3]), listed(&[0, 3]));
        assert_eq!(further(9, &[0, 2, 3]), listed(&[2, 3]));
        assert_eq!(further(9, &[1, 2]), listed(&[1, 2]));
    }

    #[test]
    fn a_device_that_comes_first_is_the_endpoints_own() {
        let [first, second] = ["ib0", "ib1"].map(|name| RdmaDevice::parse(name).unwrap());
        let mut config = Config::new([10, 0, 0, 1].into());
        arrange([&first, &second].map(|it| Some(Rail::Device(it.clone()))).into(), &mut config);
        assert_eq!(
            (config.rdma_device, config.rails),
            (Some(first), vec![Some(Rail::Device(second))])
        );
    }
}
