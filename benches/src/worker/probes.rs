//! What a worker measures alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use weft_client::sys::*;
use weft_client::{Error, Object};

use super::domain::Domain;
use super::endpoint::Endpoint;
use super::jobs::cpu_seconds;
use crate::{procfs, strace};

fn own(field: &str) -> Result<f64> {
    procfs::bytes("/proc/self/smaps_rollup", field)
}

pub(super) fn memory() -> Result<Vec<f64>> {
    Ok(vec![own("Pss")?, own("Pss_Anon")? + own("Pss_Shmem")?])
}

pub(super) fn insert_unused(endpoint: &Endpoint, count: u32) -> Result<Vec<f64>> {
    const AF_INET: [u8; 2] = 2_u16.to_ne_bytes();
    let mut address = endpoint.name()?;
    ensure!(address.starts_with(&AF_INET), "only IPv4 addresses can be made up");

    let before = own("Anonymous")?;
    strace::mark();
    let start = Instant::now();
    for host in 0..count {
        // From 127.1.0.0 on, which is still loopback.
        address[4..8].copy_from_slice(&(0x7f01_0000 + host).to_be_bytes());
        endpoint.domain.av.insert(&address).context("fi_av_insert")?;
    }
    let seconds = start.elapsed().as_secs_f64();
    strace::mark();
    let bytes = own("Anonymous")? - before;
    Ok(vec![bytes / f64::from(count), seconds / f64::from(count)])
}

pub(super) fn block(endpoint: &Endpoint, ms: i32) -> Result<f64> {
    let start = Instant::now();
    let used = cpu_seconds(|| match endpoint.cq.sread(&mut [Default::default()], ms) {
        Err(Error(FI_EAGAIN | FI_ETIMEDOUT)) => Ok(()),
        other => bail!("fi_cq_sread gave {other:?}"),
    })?;
    Ok(used / start.elapsed().as_secs_f64())
}

/// The peer is not polling, so no send succeeds between the signal and its death.
pub(super) fn kill(endpoint: &mut Endpoint, pid: u32) -> Result<f64> {
    const LIMIT: Duration = Duration::from_secs(1);
    let pid = Pid::from_raw(pid.try_into()?).context("no such process")?;
    let start = Instant::now();
    kill_process(pid, Signal::KILL)?;

    let mut in_flight = false;
    while start.elapsed() < LIMIT {
        let step = match in_flight {
            false => endpoint.send_for_delivery(endpoint.peers[0]),
            true => endpoint.cq.read(&mut [Default::default()]).map(drop),
        };
        match step {
            Ok(()) => in_flight = !in_flight,
            Err(Error(FI_EAGAIN)) if in_flight => {}
            Err(Error(FI_EAGAIN)) => endpoint.poll()?,
            Err(error @ Error(FI_EBADFLAGS | FI_EINVAL | FI_ENOSYS)) => {
                bail!("fi_tsendmsg: {error}")
            }
            Err(_) => return Ok(start.elapsed().as_secs_f64()),
        }
    }
    bail!("no error within {} s", LIMIT.as_secs())
}

pub(super) fn close(endpoint: Endpoint) -> Result<Vec<f64>> {
    let Endpoint { region, raw, cq, domain, .. } = endpoint;
    drop(region);
    let Domain { av, raw: domain, fabric, info: _info, .. } =
        Arc::into_inner(domain).context("the domain has other endpoints")?;
    let start = Instant::now();
    raw.close().map_err(Error::from).context("closing the endpoint")?;
    let endpoint_time = start.elapsed();
    let close_parents = || -> weft_client::Result {
        cq.close()?;
        av.close()?;
        domain.close()?;
        Ok(fabric.close()?)
    };
    close_parents().context("closing the endpoint's parents")?;
    Ok(vec![endpoint_time.as_secs_f64(), start.elapsed().as_secs_f64()])
}
