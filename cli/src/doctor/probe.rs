//! A process that opens weft for the doctor, which so can vary the environment and outlive a crash.
//!
//! It prints a [`Report`]. Then, unless its options give it another part, it reads its peer's
//! address, and trades messages with that peer.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::ptr::slice_from_raw_parts_mut;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use weft_client::sys::*;
use weft_client::{Error, Info, Mr, Stack};
use weft_cuda::tool::{Allocator, Gpu};

use crate::library;

/// One message that is eager, and one that waits for its receive.
pub(super) const SIZES: [usize; 2] = [8, 1 << 20];

/// Longer than weft tries to connect, so that its own error is the one shown.
const PATIENCE: Duration = Duration::from_secs(15);

/// The same for a call, which has a shorter timeout. Weft itself keeps trying a host that answers.
const CALL_PATIENCE: Duration = Duration::from_secs(7);

/// How much later than its callers a launcher may start a listener.
const SKEW: Duration = Duration::from_secs(5);

/// How many hosts one host calls at once.
pub(super) const CALLS_AT_ONCE: usize = 32;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Sends a long message to the probe that listens there
    #[arg(long)]
    call: Option<SocketAddr>,

    /// Receives so many calls
    #[arg(long)]
    listen: Option<usize>,

    /// Trades a long message between buffers on a GPU
    #[arg(long)]
    gpu: bool,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub(super) struct Report {
    /// The provider's library, if libfabric loaded it.
    pub(super) library: Option<PathBuf>,
    /// The interfaces that it offers, best first.
    pub(super) interfaces: Vec<String>,
    /// The endpoint's name, if one opened.
    pub(super) address: Option<SocketAddr>,
}

pub(crate) fn serve(options: &Options) -> Result<()> {
    weft_client::load().map_err(anyhow::Error::msg)?;
    let messages = SIZES.map(|size| Vec::from_iter((0..size).map(|at| (at % 251) as u8)));
    let mut rooms = SIZES.map(|size| vec![0; size]);

    let mut report = Report::default();
    let stack = open(&mut report, options.gpu);
    println!("{}", serde_json::to_string(&report)?);
    let stack = stack?;
    // Each takes the endpoint, so that it closes before the buffers go.
    match (options.call, options.listen) {
        (Some(peer), _) => call(stack, peer, &messages[1]),
        (_, Some(calls)) => listen(stack, calls, &mut rooms[1]),
        _ if options.gpu => trade_on_gpu(stack, &messages[1]),
        _ => trade(stack, &messages, &mut rooms),
    }
}

fn trade(stack: Stack, messages: &[Vec<u8>], rooms: &mut [Vec<u8>]) -> Result<()> {
    let Some(line) = io::stdin().lines().next() else { return Ok(()) };
    let peer = insert(&stack, line?.parse()?)?;
    for (message, room) in messages.iter().zip(&mut *rooms) {
        #[allow(unsafe_code, reason = "libfabric borrows the buffers")]
        // SAFETY: the buffers are borrowed until this returns, and by then the endpoint has closed.
        unsafe {
            stack.endpoint.recv(room.as_mut_slice(), FI_ADDR_UNSPEC, 0).context("fi_recv")?;
            stack.endpoint.send(message.as_slice(), peer, 0).context("fi_send")?;
        }
    }
    let deadline = Instant::now() + PATIENCE;
    (0..2 * messages.len()).try_for_each(|_| complete(&stack, deadline))?;
    stack.close().context("fi_close")?;
    ensure!(rooms == messages, "a message arrived damaged");
    Ok(())
}

#[allow(unsafe_code, reason = "libfabric borrows the buffer")]
fn trade_on_gpu(stack: Stack, message: &[u8]) -> Result<()> {
    let Some(line) = io::stdin().lines().next() else { return Ok(()) };
    let (peer, len) = (insert(&stack, line?.parse()?)?, message.len());
    let memory = Box::leak(Box::new(Gpu::open()?.allocate(2 * len, Allocator::Plain)?));
    memory.write(0, message)?;
    let iov = iovec { iov_base: memory.raw().cast(), iov_len: 2 * len };
    let (access, iface) = (FI_SEND | FI_RECV, FI_HMEM_CUDA);
    let attr = fi_mr_attr { mr_iov: &iov, iov_count: 1, access, iface, ..Default::default() };
    let half = |n| slice_from_raw_parts_mut(memory.raw().cast::<u8>().wrapping_add(n * len), len);
    // SAFETY: the memory is never freed.
    let region = unsafe {
        let region = Mr::register_attr(&stack.domain, &attr, 0).context("fi_mr_regattr")?;
        let endpoint = stack.endpoint.described(region.descriptor());
        endpoint.recv(half(1), FI_ADDR_UNSPEC, 0).context("fi_recv")?;
        endpoint.send(half(0), peer, 0).context("fi_send")?;
        region
    };
    let deadline = Instant::now() + PATIENCE;
    (0..2).try_for_each(|_| complete(&stack, deadline))?;
    drop(region);
    stack.close().context("fi_close")?;
    ensure!(memory.read(len..2 * len)? == message, "a message arrived damaged");
    Ok(())
}

fn call(stack: Stack, peer: SocketAddr, message: &[u8]) -> Result<()> {
    let (peer, start) = (insert(&stack, peer)?, Instant::now());
    loop {
        #[allow(unsafe_code, reason = "libfabric borrows the buffer")]
        // SAFETY: the buffer is borrowed until this returns, and by then the endpoint has closed.
        unsafe { stack.endpoint.send(message, peer, 0) }.context("fi_send")?;
        match complete(&stack, Instant::now() + CALL_PATIENCE) {
            Err(error) if start.elapsed() < SKEW && is_refusal(&error) => thread::sleep(SKEW / 50),
            outcome => return outcome.and_then(|()| stack.close().context("fi_close")),
        }
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error(FI_ECONNREFUSED | FI_EHOSTUNREACH)))
}

/// A call that fails is reported by its caller, so this only stays for as long as one may come.
fn listen(stack: Stack, calls: usize, room: &mut [u8]) -> Result<()> {
    let deadline = Instant::now() + SKEW * (1 + calls.div_ceil(CALLS_AT_ONCE) as u32);
    for _ in 0..calls {
        #[allow(unsafe_code, reason = "libfabric borrows the buffer")]
        // SAFETY: the buffer is borrowed until this returns, and by then the endpoint has closed.
        // Each receive has ended before the next is posted.
        unsafe { stack.endpoint.recv(&raw mut *room, FI_ADDR_UNSPEC, 0) }.context("fi_recv")?;
        if complete(&stack, deadline).is_err() && Instant::now() >= deadline {
            break;
        }
    }
    stack.close().context("fi_close")
}

fn insert(stack: &Stack, peer: SocketAddr) -> Result<fi_addr_t> {
    let (node, service) = (peer.ip().to_string(), peer.port().to_string());
    stack.av.insert_service(&node, &service).with_context(|| format!("cannot insert {peer}"))
}

fn open(report: &mut Report, gpu: bool) -> Result<Stack> {
    let mut hints = Info::hints("weft");
    hints.caps = FI_MSG;
    if gpu {
        hints.caps |= FI_HMEM;
        hints.domain_mut().mr_mode = FI_MR_HMEM;
    }
    hints.ep_mut().r#type = FI_EP_RDM;
    hints.tx_mut().op_flags = FI_DELIVERY_COMPLETE;
    let offers = hints.query().all();
    report.library = library::loaded_weft();
    let offers = offers.context("fi_getinfo")?;
    let describe = |info: &Info| format!("{} ({})", info.domain_name(), info.fabric_name());
    report.interfaces = offers.iter().map(describe).collect();

    let best = offers.into_iter().next().context("fi_getinfo gave nothing")?;
    let cq = fi_cq_attr { wait_obj: FI_WAIT_UNSPEC, ..Default::default() };
    let stack = Stack::open(best, cq).context("cannot open an endpoint")?;
    let name = stack.av.describe(&stack.endpoint.name().context("fi_getname")?);
    report.address = name.and_then(|name| name.split_once("://")?.1.parse().ok());
    Ok(stack)
}

/// Waits for one operation to end.
fn complete(stack: &Stack, deadline: Instant) -> Result<()> {
    loop {
        match stack.cq.sread(&mut [Default::default()], 100) {
            Ok(_) => return Ok(()),
            Err(Error(FI_EAGAIN)) => {}
            Err(Error(FI_EAVAIL)) => {
                return Err(Error(stack.cq.read_error()?.err)).context("a transfer failed");
            }
            Err(error) => bail!("fi_cq_read: {error}"),
        }
        ensure!(Instant::now() < deadline, "a message did not arrive in time");
    }
}
