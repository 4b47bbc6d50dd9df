//! Jobs whose cost should be proportional to their size. They are timed in processor seconds.

#![allow(unsafe_code, reason = "libfabric borrows contexts past the end of a call")]

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use weft_client::sys::*;
use weft_client::{Counter, Message, Object};

use super::buffer::Buffer;
use super::endpoint::Endpoint;
use crate::protocol::Job;
use crate::provider::Missing;

// Tags. A job's own count up from `FIRST`.
const NAME: u64 = 0;
const UNMATCHED: u64 = 1;
const FIRST: u64 = 2;

pub(super) fn cpu_seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let before = used()?;
    work()?;
    Ok((used()? - before).as_secs_f64())
}

pub(super) fn time(endpoint: &mut Endpoint, job: Job, count: usize) -> Result<f64> {
    match job {
        Job::Triggers => triggers(endpoint, count),
        Job::SharedReceives => shared_receives(endpoint, count as u64),
        Job::Cancels => cancels(endpoint, count),
    }
}

/// Connects the endpoint to itself, and returns its address.
fn connect_to_self(endpoint: &mut Endpoint) -> Result<fi_addr_t> {
    let myself = endpoint.insert(&endpoint.name()?)?;
    endpoint.receive(Buffer::empty(), myself, NAME)?;
    endpoint.send(Buffer::empty(), myself, NAME)?;
    endpoint.wait(0).map(|()| myself)
}

fn triggers(endpoint: &mut Endpoint, count: usize) -> Result<f64> {
    let myself = connect_to_self(endpoint)?;
    cpu_seconds(|| {
        let mut counters = Vec::new();
        for _ in 0..count {
            let counter =
                Counter::open(&endpoint.domain.raw, FI_WAIT_NONE).context("fi_cntr_open")?;
            let trigger = [counter.as_raw().expose_provenance(), 1, 0];
            let context = fi_triggered_context { event_type: FI_TRIGGER_THRESHOLD, trigger };
            let context = Box::into_raw(Box::new(context)).expose_provenance();
            let message = Message { addr: myself, tag: FIRST, context, ..Default::default() };
            endpoint.receive(Buffer::empty(), myself, FIRST)?;
            endpoint.pending += 1;
            // SAFETY: the message has no buffer, and its context is never freed.
            endpoint.retry(|raw| unsafe { raw.tsendmsg(&message, FI_TRIGGER | FI_COMPLETION) })?;
            counters.push(counter);
        }
        counters.iter().try_for_each(|counter| counter.add(1)).context("fi_cntr_add")?;
        endpoint.wait(0)?;
        drop(counters);
        Ok(())
    })
}

fn shared_receives(sender: &mut Endpoint, count: u64) -> Result<f64> {
    let domain = sender.domain.clone();
    let offers_it = domain.info.domain().max_ep_srx_ctx > 0;
    ensure!(offers_it, Missing("the provider has no shared receive contexts".into()));
    let mut info = domain.info.clone();
    info.ep_mut().rx_ctx_cnt = FI_SHARED_CONTEXT;
    let context = weft_client::Endpoint::open_shared_rx(&domain.raw, *info.rx())?;
    let raw = weft_client::Endpoint::open(&domain.raw, &info).context("fi_endpoint")?;
    raw.bind(&context, 0).context("binding the shared context")?;
    let mut receiver = Endpoint::enable(&domain, raw)?;
    let peer = sender.insert(&receiver.name()?)?;

    let mut exchange = |tags: std::ops::Range<u64>| {
        for tag in tags.clone() {
            receiver.pending += 1;
            // SAFETY: the buffer is empty.
            receiver.retry(|_| unsafe { context.trecv(&mut [], FI_ADDR_UNSPEC, tag, 0, 1) })?;
        }
        sender.send(Buffer::empty(), peer, UNMATCHED)?;
        for tag in tags.rev() {
            sender.send(Buffer::empty(), peer, tag)?;
            receiver.poll()?;
        }
        while receiver.pending > 0 {
            sender.poll().and(receiver.poll())?;
        }
        Ok(())
    };
    exchange(NAME..NAME + 1)?;
    cpu_seconds(|| exchange(FIRST..FIRST + count))
}

fn cancels(endpoint: &mut Endpoint, count: usize) -> Result<f64> {
    cpu_seconds(|| {
        for context in 1..=count {
            let tag = FIRST + context as u64;
            endpoint.pending += 1;
            // SAFETY: the buffer is empty.
            endpoint.retry(|raw| unsafe { raw.trecv(&mut [], FI_ADDR_UNSPEC, tag, 0, context) })?;
        }
        (1..=count)
            .rev()
            .try_for_each(|context| endpoint.raw.cancel(context))
            .context("fi_cancel")?;
        endpoint.wait_for_failures()
    })
}

/// Opens `count` more endpoints, each of which sends its name to the first one's peer.
pub(super) fn register(first: &Endpoint, count: usize) -> Result<Vec<Endpoint>> {
    let register = |_| {
        let mut endpoint = Endpoint::open(&first.domain)?;
        let name = endpoint.name()?;
        endpoint.retry(|raw| raw.tinject(&name, first.peers[0], NAME))?;
        Ok(endpoint)
    };
    (0..count).map(register).collect()
}

/// Inserts the endpoints of [`register`], and posts receives that only their deaths can end.
pub(super) fn await_registered(
    endpoint: &mut Endpoint,
    peers: usize,
    receives: usize,
) -> Result<()> {
    let name = Buffer::leak(endpoint.name()?.len(), 0);
    let insert = |_| {
        endpoint.receive(name, FI_ADDR_UNSPEC, NAME)?;
        endpoint.wait(0)?;
        endpoint.insert(&name.to_vec())
    };
    let peers = (0..peers).map(insert).collect::<Result<Vec<_>>>()?;
    let mut sources = std::iter::repeat_n(peers, receives).flatten();
    sources.try_for_each(|peer| endpoint.receive(Buffer::empty(), peer, FIRST))
}
