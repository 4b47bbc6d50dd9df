//! All that a domain's lock guards.

use std::net::SocketAddr;

use slab::Slab;
use weft_sys::*;

use crate::av::AddressVector;
use crate::backoff::Backoff;
use crate::completions::{Sinks, UNBOUND};
use crate::counter::events_of;
use crate::cq::Entry;
use crate::multi_recv::Owner;
use crate::port::{BOTH, Port, Side};
use crate::shared_rx::SharedRx;
use crate::work::Agenda;
use crate::{CmStep, Completions, Domain, Endpoint, EndpointConfig, Errno, Provider, Result};

pub(crate) type EndpointOf<P> = <<P as Provider>::Domain as Domain>::Endpoint;

/// A domain and its children, which their C objects name by key.
pub(crate) struct State<P: Provider> {
    pub(crate) domain: P::Domain,
    pub(crate) ports: Slab<Port<P>>,
    pub(crate) sinks: Sinks,
    pub(crate) avs: Slab<AddressVector>,
    pub(crate) shared: Slab<SharedRx>,
    pub(crate) agenda: Agenda,
    /// Whether progress may have more to do than to poll. Most programs never give it any.
    pub(crate) has_chores: bool,
    pub(crate) backoff: Backoff,
}

impl<P: Provider> State<P> {
    pub(crate) fn new(domain: P::Domain) -> Self {
        let (ports, sinks, avs, shared, agenda) = Default::default();
        Self {
            domain,
            ports,
            sinks,
            avs,
            shared,
            agenda,
            has_chores: false,
            backoff: Backoff::new(),
        }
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
            self.backoff.reset();
        }
        worked
    }

    #[inline(never)]
    fn chores(&mut self) -> bool {
        self.match_shared() | self.fire()
    }

    /// The provider's endpoint of a port, and where its operations end.
    pub(crate) fn endpoint(&mut self, port: usize) -> (&mut EndpointOf<P>, Completions<'_>) {
        let Port { endpoint, outlet, .. } = &mut self.ports[port];
        (endpoint, Completions { outlet, sinks: &mut self.sinks, avs: &self.avs })
    }

    pub(crate) fn done(&mut self, port: usize) -> Completions<'_> {
        self.endpoint(port).1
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
        for &name in indices {
            // What is unknown now was listed twice.
            let Ok(index) = table.peer(name).map(|peer| peer.index) else { continue };
            table.remove(name)?;
            for (_, port) in self.ports.iter_mut().filter(|(_, port)| port.outlet.av == av) {
                port.endpoint.forget(index);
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
            self.domain.close_endpoints(vec![std::mem::replace(&mut port.endpoint, renamed)]);
        }
        Ok(())
    }

    pub(crate) fn address(&self, port: usize) -> SocketAddr {
        self.ports[port].endpoint.address()
    }

    pub(crate) fn manage(&mut self, port: usize, step: CmStep<'_>) -> Result<()> {
        if matches!(step, CmStep::Shutdown) {
            self.agenda.drop_transfers(port, BOTH);
        }
        let (endpoint, mut done) = self.endpoint(port);
        endpoint.manage(step, &mut done)
    }

    /// Closes the port of an endpoint, or all those of a scalable one.
    pub(crate) fn close_ports(&mut self, ports: &[usize]) {
        let endpoints = ports.iter().map(|&port| self.remove_port(port)).collect();
        self.domain.close_endpoints(endpoints);
    }

    fn remove_port(&mut self, port: usize) -> EndpointOf<P> {
        // The receives of a shared context outlive the endpoint, and so cannot end silently.
        if self.shares_receives(port) && *self.ports[port].outlet.held(FI_RECV) > 0 {
            self.close_side(port, FI_TRANSMIT);
            let (endpoint, mut done) = self.endpoint(port);
            endpoint.abort(&mut done);
        }
        let Port { endpoint, claims, outlet, .. } = self.ports.remove(port);
        drop(claims);
        self.agenda.drop_transfers(port, BOTH);
        self.sinks.ledger.close(Owner::Port(port));
        self.shared.iter_mut().for_each(|(_, shared)| shared.members.retain(|&it| it != port));
        if self.avs.get(outlet.av).is_some_and(|av| av.connection().is_some()) {
            self.avs.remove(outlet.av);
        }
        endpoint
    }

    /// Closes one context of a scalable endpoint. Its twin goes on with the provider's endpoint, so
    /// this side's operations are ended into a queue that no one reads.
    pub(crate) fn close_side(&mut self, key: usize, side: u64) {
        self.agenda.drop_transfers(key, side);
        let Self { ports, sinks, avs, .. } = self;
        let Port { endpoint, outlet, tx, rx, open, contexts, claims, .. } = &mut ports[key];
        (*open, *contexts) = (*open & !side, *contexts & !side);
        let unread = sinks.cqs.insert(Default::default());
        outlet.counters.unbind(events_of(side));
        let done = &mut Completions { outlet, sinks, avs };
        if side == FI_RECV {
            (*rx, done.outlet.rx_cq, done.outlet.rights) = (Side::CLOSED, unread, 0);
            claims.drain().for_each(|(_, (claim, _))| endpoint.discard(claim, done));
            while let Some(op) = endpoint.cancel(|_| true) {
                done.recv_failed(op, Errno::CANCELED.into());
            }
        } else {
            (*tx, done.outlet.tx_cq) = (Side::CLOSED, unread);
        }
        if *done.outlet.held(side) > 0 {
            endpoint.progress(done);
        }
        if *done.outlet.held(side) > 0 {
            endpoint.abort(done);
        }
        *(if side == FI_RECV { &mut outlet.rx_cq } else { &mut outlet.tx_cq }) = UNBOUND;
        sinks.cqs.remove(unread);
    }
}
