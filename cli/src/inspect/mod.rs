//! `weft inspect`.

mod process;
mod snapshot;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use weft_transport::{Error, Inspection};

use self::process::Process;
use self::snapshot::Endpoint;
use crate::text;

/// How long the process gets to call libfabric.
const PATIENCE: Duration = Duration::from_millis(700);

/// Each question takes two descriptors, so a process with very many endpoints is asked in turns.
const AT_ONCE: usize = 256;

const NOT_POLLED: &str = "the program is not polling it";

const NOTES: &str = "\
The process answers from within libfabric, so it must be polling or waiting there, as a rank is that
hangs in an MPI call. It must be your own, and on this host. The exit status is 1 if it cannot answer.";

#[derive(Debug, clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Options {
    /// Prints the answer as JSON
    #[arg(long)]
    json: bool,

    /// The process
    pid: u32,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let pid = options.pid;
    let process = Process::find(pid)?;
    let names = process.listeners()?;
    process.join_network()?;
    let endpoints: Vec<_> = names.chunks(AT_ONCE).flat_map(ask).collect();
    if !endpoints.iter().any(Endpoint::has_answered) {
        // It may have ended or stopped meanwhile.
        Process::find(pid)?.listeners()?;
        match endpoints.iter().filter_map(Endpoint::failure).find(|&cause| cause != NOT_POLLED) {
            Some(cause) => bail!("process {pid} is on weft, but gave no answer: {cause}"),
            None => bail!(
                "process {pid} is on weft, but made no libfabric call in {PATIENCE:?}: it is \
                 computing, or is blocked outside libfabric, where a debugger will find it"
            ),
        }
    }

    let mut stdout = io::stdout();
    if options.json {
        let all = serde_json::json!({ "pid": pid, "name": process.name, "endpoints": endpoints });
        writeln!(stdout, "{all:#}")?;
    } else {
        writeln!(stdout, "process {pid} ({})", text::escaped(&process.name))?;
        endpoints.iter().try_for_each(|endpoint| write!(stdout, "\n{endpoint}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// All are asked before any is awaited, so that they share one deadline.
fn ask(names: &[String]) -> Vec<Endpoint> {
    let inspections = Vec::from_iter(names.iter().map(|name| Inspection::request(name)));
    let deadline = Instant::now() + PATIENCE;
    let answer = |(name, inspection): (&String, Result<Inspection, Error>)| {
        let address = name.split('/').nth(1).unwrap_or_default();
        match inspection.and_then(|it| it.answer(deadline)) {
            Ok(text) => Endpoint::parse(address, &text),
            Err(Error::TimedOut) => Endpoint::failed(address, NOT_POLLED.into()),
            Err(error) => Endpoint::failed(address, error.to_string()),
        }
    };
    names.iter().zip(inspections).map(answer).collect()
}
