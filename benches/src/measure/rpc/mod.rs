//! Calls by the transport's async API, beside tokio's own sockets.
//!
//! The server is this program again, and the client a thread of the driver. Each has a processor,
//! and a runtime of one thread.

mod service;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::runtime::{Builder, Runtime};

use self::service::{Carrier, Client};
use super::time_iteration;
use crate::benchmark::Trial;
use crate::provider::Provider;
use crate::report::{Metric, Unit};
use crate::workers::PATIENCE;
use crate::{Options, cpu};

/// Makes this program the server, on the carrier that it names.
pub(crate) const SERVER_VARIABLE: &str = "WEFT_BENCH_RPC_SERVER";

const WINDOW: usize = 64;
const LONG: usize = 1 << 20;
const IDLE: Duration = Duration::from_millis(250);

pub(crate) fn all(options: &Options) -> Vec<Trial<'_>> {
    let timed = |name, unit, size, window, figure: fn(f64) -> f64| {
        Trial::new(None, [Metric::new(name, unit)], move |provider| {
            with_client(provider, |runtime, client| {
                let run = |count| {
                    let start = Instant::now();
                    let calls = async {
                        tokio::time::timeout(
                            PATIENCE + 4 * options.time,
                            client.calls(size, window, count),
                        )
                        .await
                    };
                    runtime.block_on(calls).context("the calls hung")??;
                    Ok(start.elapsed().as_secs_f64())
                };
                time_iteration(options, run).map(figure)
            })
        })
    };
    let idle = |provider: &_| {
        with_client(provider, |runtime, client| {
            runtime.block_on(async {
                let before = client.server_time().await?;
                tokio::time::sleep(IDLE).await;
                Ok((client.server_time().await? - before).div_duration_f64(IDLE))
            })
        })
    };
    vec![
        timed("a call of 8 B", Unit::Microseconds, 8, 1, |s| s),
        timed("64 calls in flight", Unit::MillionsPerSecond, 8, WINDOW, |s| WINDOW as f64 / s),
        timed("a call of 1 MiB", Unit::GigabytesPerSecond, LONG, 1, |s| LONG as f64 / s),
        Trial::new(None, [Metric::new("an idle server's share of a core", Unit::Percent)], idle)
            .max_rounds(3),
    ]
}

fn runtime(processor: usize) -> Result<Runtime> {
    cpu::pin(cpu::allowed()?[processor])?;
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// Prints its address, and serves until it is killed.
pub(crate) fn serve(carrier: &str) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let (carrier, runtime) = (carrier.parse()?, runtime(1)?);
    runtime.block_on(runtime.spawn(service::serve(carrier)))?
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn with_client(
    provider: &Provider,
    measure: impl FnOnce(&Runtime, &mut Client) -> Result<f64> + Send,
) -> Result<Vec<f64>> {
    let carrier: Carrier = provider.to_string().parse()?;
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(SERVER_VARIABLE, provider.to_string());
    let mut server = Server(command.stdout(Stdio::piped()).spawn()?);
    let address = server.0.stdout.take().and_then(|out| BufReader::new(out).lines().next());
    let address = address.context("the server did not start; look above for what it printed")??;
    let client = || {
        let runtime = runtime(0)?;
        let mut client = runtime.block_on(Client::connect(carrier, &address))?;
        measure(&runtime, &mut client).map(|figure| vec![figure])
    };
    thread::scope(|scope| scope.spawn(client).join().expect("the client does not panic"))
}
