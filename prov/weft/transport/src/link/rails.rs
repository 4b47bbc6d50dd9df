//! Opens the links of a context's further rails.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use tracing::error;

use super::Links;
use super::poller::Owner;
use crate::{Config, Error, LinkKind, MAX_RAILS, Rail};

impl Links {
    /// The rails of `config` that can be opened, with their numbers. Their events make this one's
    /// descriptor readable.
    pub(crate) fn open_rails(&self, config: &Config) -> Vec<(usize, Self)> {
        if config.links == [LinkKind::Shm] {
            return Vec::new();
        }
        let open = |(number, rail): (usize, &Option<Rail>)| {
            let rail = rail.as_ref()?;
            let opened = self.open_rail(rail, config).inspect_err(|error| {
                error!("leaving out rail {number} ({rail}): {error}; check FI_WEFT_RAILS");
            });
            Some((number, opened.ok()?))
        };
        for rail in config.rails.iter().skip(MAX_RAILS - 1).flatten() {
            error!(
                "leaving out the rail {rail}: with the endpoint's own, there are over {MAX_RAILS}"
            );
        }
        (1..MAX_RAILS).zip(&config.rails).filter_map(open).collect()
    }

    fn open_rail(&self, rail: &Rail, config: &Config) -> Result<Self, Error> {
        let mut config = Config { nearest_device: false, is_rail: true, ..config.clone() };
        config.links.retain(|&kind| kind != LinkKind::Shm);
        (config.interface, config.rdma_device) = match rail {
            Rail::Interface(ip) => (*ip, None),
            Rail::Device(device) => {
                config.links.retain(|&kind| kind == LinkKind::Verbs);
                (SocketAddr::from(self.address).ip(), Some(device.clone()))
            }
        };
        if config.links.is_empty() {
            return Err(Error::Os(libc::EPROTONOSUPPORT));
        }
        config.listen = SocketAddr::new(config.interface, 0);
        let links = Self::open(&config)?;
        self.poller.watch(&links, Owner::link(LinkKind::Tcp, links.as_fd()))?;
        Ok(links)
    }
}
