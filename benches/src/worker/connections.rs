//! Connected endpoints of one domain, which share a completion queue, as a server's do.

#![allow(unsafe_code, reason = "libfabric borrows buffers past the end of a call")]

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use weft_client::sys::*;
use weft_client::{Cq, Domain, Error, Event, EventQueue, Fabric, Info, Listener, Object};

use super::buffer::Buffer;
use super::endpoint::Endpoint;
use crate::provider::Missing;

/// The tag of the listener's name, which travels by the workers' unconnected endpoints.
const NAME: u64 = 0;

/// Room for any socket address.
const MAX_NAME: usize = 128;

/// The fields are in the order in which they close.
pub(super) struct Connections {
    /// Only the first carries messages.
    endpoints: Vec<weft_client::Endpoint>,
    listener: Option<Listener>,
    cq: Cq,
    domain: Domain,
    eq: EventQueue,
    fabric: Fabric,
    info: Info,
    buffer: Buffer,
}

impl Connections {
    /// Makes `count` connections with the peer of `control`, one after the other. Gives the seconds
    /// that one took.
    pub(super) fn make(
        provider: &str,
        control: &mut Endpoint,
        count: usize,
        accepts: bool,
    ) -> Result<(Self, f64)> {
        let mut this = Self::open(provider)?;
        let name = this.meet(control, accepts)?;
        let start = Instant::now();
        for _ in 0..count {
            let request = if accepts { this.event(FI_CONNREQ)?.info } else { None };
            let endpoint = this.endpoint(request.as_ref().unwrap_or(&this.info))?;
            if accepts { endpoint.accept(&[]) } else { endpoint.connect(&name, &[]) }
                .context("connecting")?;
            this.endpoints.push(endpoint);
            this.event(FI_CONNECTED)?;
        }
        Ok((this, start.elapsed().as_secs_f64() / count as f64))
    }

    fn open(provider: &str) -> Result<Self> {
        let mut hints = Info::hints(provider);
        (hints.caps, hints.ep_mut().r#type) = (FI_MSG, FI_EP_MSG);
        hints.domain_mut().threading = FI_THREAD_DOMAIN;
        let info = match hints.query().get() {
            Err(Error(FI_ENODATA)) => bail!(Missing(format!("{provider} has no FI_EP_MSG"))),
            info => info.context("fi_getinfo")?,
        };
        let fabric = Fabric::open(&info).context("fi_fabric")?;
        let eq = EventQueue::open(&fabric, FI_WAIT_UNSPEC, 0).context("fi_eq_open")?;
        let domain = Domain::open(&fabric, &info).context("fi_domain")?;
        let cq = Cq::open(&domain, fi_cq_attr::default()).context("fi_cq_open")?;
        let (endpoints, listener, buffer) = (Vec::new(), None, Buffer::leak(8, 0));
        Ok(Self { endpoints, listener, cq, domain, eq, fabric, info, buffer })
    }

    /// One side listens, and both get its name.
    fn meet(&mut self, control: &mut Endpoint, listens: bool) -> Result<Vec<u8>> {
        let peer = control.peers[0];
        if !listens {
            let name = Buffer::leak(MAX_NAME, 0);
            control.receive(name, peer, NAME)?;
            return control.wait(0).map(|()| name.to_vec());
        }
        let listener = Listener::open(&self.fabric, &self.info).context("fi_passive_ep")?;
        listener.bind(&self.eq, 0).and(listener.listen()).context("fi_listen")?;
        let name = self.listener.insert(listener).name().context("fi_getname")?;
        control.retry(|raw| raw.tinject(&name, peer, NAME))?;
        control.poll().map(|()| name)
    }

    fn endpoint(&self, info: &Info) -> Result<weft_client::Endpoint> {
        let endpoint = weft_client::Endpoint::open(&self.domain, info).context("fi_endpoint")?;
        let bound = endpoint.bind(&self.eq, 0).and(endpoint.bind(&self.cq, FI_TRANSMIT | FI_RECV));
        bound.and(endpoint.enable()).context("fi_enable").map(|()| endpoint)
    }

    fn event(&self, kind: u32) -> Result<Event> {
        let event = again(|| self.eq.read(0)).context("fi_eq_read")?;
        ensure!(event.kind == kind, "event {} came in place of {kind}", event.kind);
        Ok(event)
    }

    /// Round trips of 8 bytes on the first connection.
    pub(super) fn ping_pong(&self, iterations: u64, starts: bool) -> Result<Duration> {
        let (endpoint, mut entry) = (&self.endpoints[0], [fi_cq_tagged_entry::default()]);
        let send = || again(|| endpoint.inject(&[1; 8], FI_ADDR_UNSPEC)).context("fi_inject");
        let start = Instant::now();
        for _ in 0..iterations {
            if starts {
                send()?;
            }
            // SAFETY: a `Buffer` is never freed.
            again(|| unsafe { endpoint.recv(self.buffer.raw(), FI_ADDR_UNSPEC, 1) })?;
            again(|| self.cq.read(&mut entry)).context("fi_cq_read")?;
            if !starts {
                send()?;
            }
        }
        let time = start.elapsed();
        ensure!(self.buffer.holds(1), "a message arrived damaged");
        Ok(time)
    }
}

#[inline(always)]
fn again<T>(mut call: impl FnMut() -> weft_client::Result<T>) -> weft_client::Result<T> {
    loop {
        match call() {
            Err(Error(FI_EAGAIN)) => {}
            result => return result,
        }
    }
}
