//! All that a domain's lock guards.

use std::net::SocketAddr;

use slab::Slab;
use weft_sys::*;

use crate::av::AddressVector;
use crate::completions::{Owner, Sinks};
use crate::cq::Entry;
use crate::port::{BOTH, Port};
use crate::work::Agenda;
use crate::{Completions, Domain, Endpoint, EndpointConfig, Errno, Provider, Result};

pub(crate) type EndpointOf<P> = <<P as Provider>::Domain as Domain>::Endpoint;

/// The empty polls, some tens of microseconds, after which a peer is likely to be waiting for our core.
const PATIENCE: u32 = 2048;
/// The polls between yields from then on.
const YIELD_EVERY: u32 = 256;

/// A domain and its children, which their C objects name by key.
pub(crate) struct State<P: Provider> {
    pub(crate) domain: P::Domain,
    pub(crate) ports: Slab<Port<P>>,
    pub(crate) sinks: Sinks,
    pub(crate) avs: Slab<AddressVector>,
    pub(crate) agenda: Agenda,
    /// Whether progress may have more to do than to poll. Most programs never give it any.
    pub(crate) has_chores: bool,
    /// The polls since anything was sent, done or read.
    pub(crate) idle_polls: u32,
}

impl<P: Provider> State<P> {
    pub(crate) fn new(domain: P::Domain) -> Self {
        let (ports, sinks, avs, agenda) = Default::default();
        Self { domain, ports, sinks, avs, agenda, has_chores: false, idle_polls: 0 }
    }

    /// Makes progress on every endpoint, and tells whether any had work.
    #[inline(always)]
    pub(crate) fn progress(&mut self) -> bool {
        let Self { ports, sinks, avs, .. } = self;
        let mut worked = false;
        for (_, Port { endpoint, outlet, enabled, .. }) in ports {
            if *enabled {
                worked |= endpoint.progress(&mut Completions { outlet, sinks, avs });
            }
        }
        if self.has_chores {
            worked |= self.chores();
        }
        if worked {
            self.idle_polls = 0;
        }
        worked
    }

    #[inline(never)]
    fn chores(&mut self) -> bool {
        self.fire()
    }

    pub(crate) fn done(&mut self, port: usize) -> Completions<'_> {
        Completions { outlet: &mut self.ports[port].outlet, sinks: &mut self.sinks, avs: &self.avs }
    }

    /// Counts a poll, and tells whether its thread should now give up the core. Where ranks outnumber
    /// cores, a program that only polls would otherwise wait a timeslice for each message.
    #[inline(always)]
    pub(crate) fn should_yield(&mut self, empty: bool) -> bool {
        self.idle_polls = if empty { self.idle_polls + 1 } else { 0 };
        if self.idle_polls < PATIENCE {
            return false;
        }
        self.idle_polls -= YIELD_EVERY;
        true
    }

    /// Reads a completion queue, after making progress unless it can be filled at once.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        cq: usize,
        count: usize,
        each: impl FnMut(usize, &Entry),
    ) -> Result<usize, Errno> {
        // A count of 0 wraps, and so always makes progress.
        if self.sinks.cqs[cq].ready() <= count.wrapping_sub(1) {
            self.progress();
        }
        self.sinks.cqs[cq].read(count, each)
    }

    pub(crate) fn enabled(&mut self) -> impl Iterator<Item = &mut EndpointOf<P>> {
        self.ports.iter_mut().filter(|(_, port)| port.enabled).map(|(_, port)| &mut port.endpoint)
    }

    /// Removes addresses, all of them or none.
    pub(crate) fn remove_addresses(&mut self, av: usize, indices: &[fi_addr_t]) -> Result<()> {
        let table = &mut self.avs[av];
        indices.iter().try_for_each(|&index| table.peer(index).map(drop))?;
        // What fails now was listed twice.
        for &index in indices.iter().filter(|&&index| table.remove(index).is_ok()) {
            for (_, port) in self.ports.iter_mut().filter(|(_, port)| port.outlet.av == av) {
                port.endpoint.forget(index as usize);
            }
        }
        Ok(())
    }

    /// Moves an endpoint that is not yet enabled to another address.
    pub(crate) fn rename(&mut self, port: usize, config: &EndpointConfig<'_>) -> Result<()> {
        let port = &mut self.ports[port];
        port.ensure_disabled(BOTH)?;
        if port.endpoint.address() != config.address {
            let renamed = self.domain.endpoint(config)?;
            self.domain.close_endpoint(std::mem::replace(&mut port.endpoint, renamed));
        }
        Ok(())
    }

    pub(crate) fn address(&self, port: usize) -> SocketAddr {
        self.ports[port].endpoint.address()
    }

    pub(crate) fn close_port(&mut self, port: usize) {
        let Port { endpoint, claims, .. } = self.ports.remove(port);
        drop(claims);
        self.agenda.drop_transfers(port, BOTH);
        self.sinks.ledger.retain(|_, account| account.owner != Owner::Port(port));
        self.domain.close_endpoint(endpoint);
    }
}
