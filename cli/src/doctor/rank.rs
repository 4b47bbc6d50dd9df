//! The ranks of the doctor's jobs.
//!
//! MPI itself may be what is broken, and hosts need share no files. So a rank takes its orders on
//! its command line, and reports by marked lines on stdout.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::mpi;
use super::probe::CALLS_AT_ONCE;
use super::rails::{Shares, fine_stripes};
use super::trial::{self, Probe};
use crate::settings;

/// Begins a report, behind whatever label the launcher gives the line.
pub(super) const MARK: &str = "weft-doctor-report ";

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Stage {
    /// Reports a [`Survey`]
    Survey,
    /// If it is a member, listens at its address, and reports its [`Contact`]s
    Calls {
        /// ID=ADDRESS, one for each host
        members: Vec<String>,
    },
    /// Passes a message round by MPI, and reports whether that worked
    Mpi,
}

/// What a rank finds on its host.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Survey {
    pub(super) name: String,
    pub(super) host: String,
    /// Finds the same rank again in the next job.
    pub(super) id: String,
    pub(super) has_library: bool,
    /// Where an endpoint listened, if one opened.
    pub(super) address: Option<SocketAddr>,
    pub(super) remarks: Vec<String>,
    pub(super) listen_queue: Option<usize>,
}

/// What a member says of the calls.
#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Contact {
    Made(Call),
    /// What the rails brought to its listener at that address.
    Taken(SocketAddr, Shares),
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Call {
    pub(super) from: SocketAddr,
    pub(super) to: SocketAddr,
    /// The link that served, or why none did.
    pub(super) outcome: Result<String, String>,
}

pub(crate) fn serve(stage: &Stage) -> Result<()> {
    match stage {
        Stage::Survey => report(&survey()?),
        Stage::Calls { members } => calls(members),
        Stage::Mpi => report(&mpi::exercise().map_err(|error| format!("{error:#}"))),
    }
}

fn report(what: &impl Serialize) -> Result<()> {
    println!("{MARK}{}", serde_json::to_string(what)?);
    Ok(())
}

/// Containers may share a host's name, so a host is a network namespace of one running kernel.
fn host() -> Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{boot:.8}.{}", fs::metadata("/proc/self/ns/net")?.ino()))
}

fn id() -> Result<String> {
    let variables = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];
    let rank = variables.into_iter().find_map(settings::own);
    Ok(format!("{}.{}", host()?, rank.unwrap_or_default()))
}

fn survey() -> Result<Survey> {
    let opened = trial::open(&Vec::new())?;
    let queue = fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap_or_default();
    Ok(Survey {
        name: rustix::system::uname().nodename().to_string_lossy().into(),
        host: host()?,
        id: id()?,
        has_library: opened.report.library.is_some(),
        address: opened.report.address,
        remarks: opened.remarks,
        listen_queue: queue.trim().parse().ok(),
    })
}

/// Each call has an endpoint of its own. With one for all, a connection that came in would serve
/// the way out too, and hide a port that is closed.
fn calls(members: &[String]) -> Result<()> {
    let parse = |member: &String| {
        let (id, address) = member.split_once('=')?;
        Some((id.to_owned(), address.parse::<SocketAddr>().ok()?))
    };
    let (members, us): (Vec<_>, _) = (members.iter().filter_map(parse).collect(), id()?);
    let Some(&(_, from)) = members.iter().find(|(id, _)| *id == us) else { return Ok(()) };

    let at_our_port = vec![("FI_WEFT_PORTS", from.port().to_string()), fine_stripes()];
    let listener = Probe::start(&at_our_port, &["--listen", &members.len().to_string()])?;
    let at_any_port = vec![
        ("FI_WEFT_PORTS", String::new()),
        ("FI_WEFT_CONN_TIMEOUT", "5s".into()),
        fine_stripes(),
    ];
    for batch in members.chunks(CALLS_AT_ONCE) {
        std::thread::scope(|scope| {
            let call = |to: SocketAddr| {
                let link =
                    Probe::start(&at_any_port, &["--call", &to.to_string()])?.finish()?.link();
                let outcome = link.map_err(|error| format!("{error:#}"));
                report(&Contact::Made(Call { from, to, outcome }))
            };
            let calls = Vec::from_iter(batch.iter().map(|&(_, to)| scope.spawn(move || call(to))));
            calls.into_iter().try_for_each(|call| call.join().expect("a call does not panic"))
        })?;
    }
    let shares = Shares::of(listener.finish()?).filter(|_| members.len() > 1);
    shares.map_or(Ok(()), |shares| report(&Contact::Taken(from, shares)))
}
