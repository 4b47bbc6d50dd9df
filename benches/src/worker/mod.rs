//! A process that opens an endpoint, and then does what the driver asks.

mod buffer;
mod connections;
mod domain;
mod endpoint;
mod gpu;
mod jobs;
mod patterns;
mod probes;
mod profile;
mod threads;

use std::io::{stdin, stdout};
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::cpu;
use crate::protocol::{self, Open, Reply, Request};
use crate::provider::Missing;
use connections::Connections;
use domain::Domain;
use endpoint::Endpoint;
use patterns::Runner;

/// Serves requests until the driver hangs up.
pub(crate) fn serve() -> Result<()> {
    // A worker that waits for a dead peer would otherwise spin for ever. Some libraries catch
    // SIGTERM, and deadlock in their handlers.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let open: Open = protocol::read(stdin().lock())?.context("the driver has gone")?;
    match open_endpoint(&open).and_then(|endpoint| work(&open.provider, endpoint)) {
        Ok(None) => Ok(()),
        Ok(Some(figures)) => protocol::write(stdout(), &Reply::Figures(figures)),
        Err(error) => fail(&error),
    }
}

/// Tells the driver, and exits.
fn fail(error: &anyhow::Error) -> ! {
    let reply = match error.is::<Missing>() {
        true => Reply::Missing(error.to_string()),
        false => Reply::Failed(format!("{error:#}")),
    };
    std::process::exit(protocol::write(stdout(), &reply).is_err().into())
}

fn open_endpoint(open: &Open) -> Result<Endpoint> {
    let endpoint = Endpoint::open(&Domain::open(&open.provider, open.setup)?)?;
    // A misspelt setting would have no effect, and the figures would be labelled as if it had.
    for name in &open.variables {
        let is_known = weft_client::variables().context("fi_getparams")?.contains(name);
        ensure!(
            is_known,
            Missing(format!("nothing reads {name}; `fi_info -e` lists the variables"))
        );
    }
    cpu::pin(open.cpu)?;
    protocol::write(stdout(), &Reply::Opened(endpoint.name()?))?;
    Ok(endpoint)
}

/// Returns the figures of a `Close`, if that is what ended the work.
fn work(provider: &str, mut endpoint: Endpoint) -> Result<Option<Vec<f64>>> {
    let mut runner = Runner::default();
    let mut other_endpoints = Vec::new();
    while let Some(request) = protocol::read(stdin().lock())? {
        let mut figures = Vec::new();
        let polls = matches!(
            request,
            Request::Run { .. }
                | Request::Exchange { .. }
                | Request::AnswerExchange { .. }
                | Request::Register { .. }
                | Request::Poll
        );
        match request {
            Request::Insert(addresses) => {
                addresses.iter().try_for_each(|a| endpoint.insert(a).map(drop))?
            }
            Request::Run { pattern, iterations, measures } => {
                let time = runner.run(&mut endpoint, pattern, iterations, measures)?;
                figures.extend(measures.then_some(time.as_secs_f64()));
            }
            Request::Exchange { size, iterations } => {
                patterns::exchange(&mut endpoint, size, iterations)?;
            }
            Request::AnswerExchange { skip } => patterns::answer_exchange(&mut endpoint, skip)?,
            Request::Poll | Request::Idle => {}
            Request::Memory => figures = probes::memory()?,
            Request::InsertUnused { count } => figures = probes::insert_unused(&endpoint, count)?,
            Request::Block { ms } => figures.push(probes::block(&endpoint, ms)?),
            Request::Kill { pid } => figures.push(probes::kill(&mut endpoint, pid)?),
            Request::OpenIdle { count } => {
                for _ in 0..count {
                    other_endpoints.push(Endpoint::open(&endpoint.domain)?);
                }
            }
            Request::Connect { count, accepts } => {
                let (made, seconds) = Connections::make(provider, &mut endpoint, count, accepts)?;
                runner.connections = Some(made);
                figures.extend((!accepts).then_some(seconds));
            }
            Request::Threads { cpus, threading, shared, windows } => {
                figures.push(threads::time_ring(provider, &cpus, threading, shared, windows)?);
            }
            Request::Profile { setup, window, messages } => {
                profile::run(provider, setup, window, messages)?;
            }
            Request::Time { job, count } => figures.push(jobs::time(&mut endpoint, job, count)?),
            Request::Register { count } => {
                other_endpoints.extend(jobs::register(&endpoint, count)?)
            }
            Request::AwaitRegistered { peers, receives } => {
                jobs::await_registered(&mut endpoint, peers, receives)?;
            }
            Request::AwaitFailures => {
                figures.push(jobs::cpu_seconds(|| endpoint.wait_for_failures())?);
            }
            Request::Close => return probes::close(endpoint).map(Some),
        }
        protocol::write(stdout(), &Reply::Figures(figures))?;
        if polls {
            poll_until_asked(&mut endpoint)?;
        }
    }
    Ok(None)
}

fn poll_until_asked(endpoint: &mut Endpoint) -> Result<()> {
    let input = stdin();
    while poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&Timespec::default()))? == 0 {
        endpoint.poll()?;
        thread::yield_now();
    }
    Ok(())
}
