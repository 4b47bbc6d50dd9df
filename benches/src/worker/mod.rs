//! A process with one endpoint, which does what the driver asks.

mod patterns;
mod port;
mod probes;

use std::io::{stdin, stdout};
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::contestant::Missing;
use crate::cpu;
use crate::protocol::{self, Open, Reply, Request};
use patterns::Player;
use port::Port;

/// Serves requests until the driver hangs up.
pub(crate) fn serve() -> Result<()> {
    // A worker that waits for a dead peer would otherwise spin for ever. Some libraries catch
    // SIGTERM, and deadlock in their handlers.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let reply = match open().and_then(work) {
        Ok(None) => return Ok(()),
        Ok(Some(figures)) => Reply::Figures(figures),
        Err(error) if error.is::<Missing>() => Reply::Missing(error.to_string()),
        Err(error) => Reply::Failed(format!("{error:#}")),
    };
    protocol::write(stdout(), &reply)
}

fn open() -> Result<Port> {
    let open: Open = protocol::read(stdin().lock())?.context("the driver has gone")?;
    let port = Port::open(&open.provider, open.waitable, open.access)?;
    // A setting that nobody reads would put another contestant's figures under this one's name.
    for name in &open.variables {
        let is_known = weft_client::variables().context("fi_getparams")?.contains(name);
        ensure!(
            is_known,
            Missing(format!("nothing reads {name}; `fi_info -e` lists the variables"))
        );
    }
    cpu::pin(open.cpu)?;
    protocol::write(stdout(), &Reply::Opened(port.stack.endpoint.name()?))?;
    Ok(port)
}

/// Returns the figures of a `Close`, if that is what ended the work.
fn work(mut port: Port) -> Result<Option<Vec<f64>>> {
    let mut player = Player::default();
    while let Some(request) = protocol::read(stdin().lock())? {
        let mut figures = Vec::new();
        let polls = matches!(
            request,
            Request::Play { .. }
                | Request::Exchange { .. }
                | Request::Welcome { .. }
                | Request::Poll
        );
        match request {
            Request::Insert(addresses) => addresses.iter().try_for_each(|a| port.insert(a))?,
            Request::Play { pattern, iterations, leads } => {
                let time = player.play(&mut port, pattern, iterations, leads)?;
                figures.extend(leads.then_some(time.as_secs_f64()));
            }
            Request::Exchange { size, iterations } => {
                patterns::exchange(&mut port, size, iterations)?;
            }
            Request::Welcome { skip } => patterns::welcome(&mut port, skip)?,
            Request::Poll | Request::Rest => {}
            Request::Memory => figures = probes::memory()?,
            Request::InsertUnused { count } => figures = probes::insert_unused(&port, count)?,
            Request::Block { ms } => figures.push(probes::block(&port, ms)?),
            Request::Kill { pid } => figures.push(probes::kill(&mut port, pid)?),
            Request::Close => return probes::close(port.stack).map(Some),
        }
        protocol::write(stdout(), &Reply::Figures(figures))?;
        if polls {
            poll_until_asked(&mut port)?;
        }
    }
    Ok(None)
}

fn poll_until_asked(port: &mut Port) -> Result<()> {
    let input = stdin();
    while poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&Timespec::default()))? == 0 {
        port.poll()?;
        thread::yield_now();
    }
    Ok(())
}
