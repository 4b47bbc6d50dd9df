//! Threads in a ring, each of which sends to the next from an endpoint and a queue of its own.

use std::ffi::c_uint;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use anyhow::Result;

use super::buffer::Buffer;
use super::domain::Domain;
use super::endpoint::Endpoint;
use crate::cpu;
use crate::protocol::{Setup, window};

/// Gives the slowest thread's seconds for `windows` windows of 8 bytes.
pub(super) fn time_ring(
    provider: &str,
    cpus: &[usize],
    threading: c_uint,
    shared: bool,
    windows: u64,
) -> Result<f64> {
    let open_domain = || Domain::open(provider, Setup { threading, ..Setup::PLAIN });
    let common = shared.then(open_domain).transpose()?;
    let open = |_| Endpoint::open(&common.as_ref().map(Arc::clone).map_or_else(open_domain, Ok)?);
    let mut endpoints = cpus.iter().map(open).collect::<Result<Vec<_>>>()?;
    connect(&mut endpoints, shared)?;

    let barrier = &Barrier { threads: cpus.len(), arrivals: AtomicUsize::new(0) };
    thread::scope(|scope| {
        let spawn = |(endpoint, &cpu)| {
            // A thread that failed would leave the others waiting, so it ends the process.
            scope.spawn(move || {
                run(endpoint, cpu, windows, barrier).unwrap_or_else(|e| super::fail(&e))
            })
        };
        let threads: Vec<_> = endpoints.iter_mut().zip(cpus).map(spawn).collect();
        let times = threads.into_iter().map(|thread| thread.join().expect("no thread panics"));
        Ok(times.fold(0.0, f64::max))
    })
}

/// Gives each endpoint two peers: the previous one in the ring, then the next.
fn connect(endpoints: &mut [Endpoint], share_a_vector: bool) -> Result<()> {
    let names = endpoints.iter().map(Endpoint::name).collect::<Result<Vec<_>>>()?;
    let (count, mut addresses) = (names.len(), Vec::new());
    for (index, endpoint) in endpoints.iter_mut().enumerate() {
        if index == 0 || !share_a_vector {
            addresses = names.iter().map(|name| endpoint.insert(name)).collect::<Result<_>>()?;
        }
        endpoint.peers = [index + count - 1, index + 1].map(|n| addresses[n % count]).into();
    }
    Ok(())
}

fn run(endpoint: &mut Endpoint, cpu: usize, windows: u64, barrier: &Barrier) -> Result<f64> {
    /// Enough windows to connect, and to touch every page of a ring.
    const WARM_UP: u64 = 16;
    cpu::pin(cpu)?;
    let (outgoing, incoming) = (Buffer::leak(8, 1), Buffer::leak(8, 0));
    let (previous, next) = (endpoint.peers[0], endpoint.peers[1]);
    let mut pass = |windows, phase| -> Result<f64> {
        let start = Instant::now();
        for _ in 0..windows {
            (0..window(8)).try_for_each(|_| endpoint.receive(incoming, previous, 0))?;
            (0..window(8)).try_for_each(|_| endpoint.send(outgoing, next, 0))?;
            endpoint.wait(0)?;
        }
        let seconds = start.elapsed().as_secs_f64();
        barrier.wait(phase, endpoint).map(|()| seconds)
    };
    pass(WARM_UP, 1)?;
    pass(windows, 2)
}

/// A barrier whose threads poll while they wait, since their last sends may need it.
struct Barrier {
    threads: usize,
    arrivals: AtomicUsize,
}

impl Barrier {
    /// `phase` counts this thread's calls, from 1.
    fn wait(&self, phase: usize, endpoint: &mut Endpoint) -> Result<()> {
        self.arrivals.fetch_add(1, Relaxed);
        while self.arrivals.load(Relaxed) < phase * self.threads {
            endpoint.poll()?;
        }
        Ok(())
    }
}
