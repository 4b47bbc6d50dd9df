//! A process that opens weft for the doctor, which so can vary the environment and outlive a crash.
//!
//! It prints a [`Report`], reads its peer's address, and trades messages with that peer.

use std::io;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use weft_client::sys::*;
use weft_client::{Error, Info, Stack};

use crate::library;

/// One message that is eager, and one that waits for its receive.
pub(super) const SIZES: [usize; 2] = [8, 1 << 20];

/// Longer than weft tries to connect, so that its own error is the one shown.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Debug, Default, Deserialize, Serialize)]
pub(super) struct Report {
    /// The provider's library, if libfabric loaded it.
    pub(super) library: Option<PathBuf>,
    /// The interfaces that it offers, best first.
    pub(super) interfaces: Vec<String>,
    /// The endpoint's name, if one opened.
    pub(super) address: Option<Vec<u8>>,
}

pub(crate) fn serve() -> Result<()> {
    let messages = SIZES.map(|size| Vec::from_iter((0..size).map(|at| (at % 251) as u8)));
    let mut rooms = SIZES.map(|size| vec![0; size]);

    let mut report = Report::default();
    let stack = open(&mut report);
    println!("{}", serde_json::to_string(&report)?);
    let stack = stack?;
    let Some(line) = io::stdin().lines().next() else { return Ok(()) };
    let peer: Vec<u8> = serde_json::from_str(&line?)?;
    // libfabric takes an address without its length.
    ensure!(report.address.is_some_and(|own| own.len() == peer.len()), "that is no address");
    let peer = stack.av.insert(&peer).context("fi_av_insert")?;

    for (message, room) in messages.iter().zip(&mut rooms) {
        #[allow(unsafe_code, reason = "libfabric borrows the buffers")]
        // SAFETY: the buffers outlive the endpoint, and are left alone until it has closed.
        unsafe {
            stack.endpoint.recv(room.as_mut_slice(), FI_ADDR_UNSPEC, 0).context("fi_recv")?;
            stack.endpoint.send(message.as_slice(), peer, 0).context("fi_send")?;
        }
    }
    complete(&stack, 2 * SIZES.len())?;
    stack.close().context("fi_close")?;
    ensure!(rooms == messages, "a message arrived damaged");
    Ok(())
}

fn open(report: &mut Report) -> Result<Stack> {
    let mut hints = Info::hints("weft");
    hints.caps = FI_MSG;
    hints.ep_mut().r#type = FI_EP_RDM;
    let offers = hints.query().all();
    report.library = library::loaded_weft();
    let offers = offers.context("fi_getinfo")?;
    let describe = |info: &Info| format!("{} ({})", info.domain_name(), info.fabric_name());
    report.interfaces = offers.iter().map(describe).collect();

    let best = offers.into_iter().next().context("fi_getinfo gave nothing")?;
    let stack = Stack::open(best, fi_cq_attr::default()).context("cannot open an endpoint")?;
    report.address = Some(stack.endpoint.name().context("fi_getname")?);
    Ok(stack)
}

fn complete(stack: &Stack, mut count: usize) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while count > 0 {
        ensure!(Instant::now() < deadline, "the messages did not arrive in {PATIENCE:?}");
        match stack.cq.read(&mut [Default::default()]) {
            Ok(read) => count -= read,
            Err(Error(FI_EAGAIN)) => thread::yield_now(),
            Err(Error(FI_EAVAIL)) => {
                bail!("a transfer failed: {}", Error(stack.cq.read_error()?.err))
            }
            Err(error) => bail!("fi_cq_read: {error}"),
        }
    }
    Ok(())
}
