//! The `weft` command.

mod doctor;
mod inspect;
mod key;
mod launcher;
mod library;
mod run;
mod settings;
mod summary;
mod text;
mod traffic;

use std::env;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{self, ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser};

/// Runs jobs on the weft libfabric provider, checks a machine for it, and measures it.
#[derive(Debug, Parser)]
#[command(name = "weft", version, after_help = "`man fi_weft` describes the provider.")]
enum Command {
    /// Runs a command, such as mpirun, on weft
    Run(run::Options),
    /// Checks that weft works here, or on a launcher's hosts, and says what to do if it does not
    Doctor(doctor::Options),
    /// Shows the endpoints, peers and waiting operations of a process
    Inspect(inspect::Options),
    /// Measures weft beside other providers
    Bench(Box<weft_bench::Options>),
    /// One side of the doctor's exchange
    #[command(hide = true)]
    Probe(doctor::probe::Options),
    /// A rank of one of the doctor's jobs
    #[command(hide = true, subcommand)]
    Rank(doctor::rank::Stage),
}

fn main() -> ExitCode {
    let (outcome, failure) = match parse() {
        Command::Run(options) => (run::run(&options), run::FAILED),
        Command::Doctor(options) => (doctor::run(&options), 1),
        Command::Inspect(options) => (inspect::run(&options), 1),
        Command::Bench(options) => (bench(&options), 1),
        Command::Probe(options) => (doctor::probe::serve(&options).map(|()| ExitCode::SUCCESS), 1),
        Command::Rank(stage) => (doctor::rank::serve(&stage).map(|()| ExitCode::SUCCESS), 1),
    };
    outcome.unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        if error.downcast_ref::<io::Error>().is_none_or(|it| it.kind() != ErrorKind::BrokenPipe) {
            eprintln!("weft: {error:#}");
        }
        failure.into()
    })
}

fn parse() -> Command {
    let command = Command::command().mut_subcommand("bench", |bench| {
        let examples = bench.get_after_help().map(ToString::to_string).unwrap_or_default();
        bench.after_help(examples.replace("weft-bench", "weft bench"))
    });
    Command::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

/// The benchmark's workers inherit our environment, so we start anew in one that finds weft. A
/// path that is set stands, since it may be how one contestant differs from another.
fn bench(options: &weft_bench::Options) -> anyhow::Result<ExitCode> {
    if let (None, Ok(Some(path))) = (env::var_os(library::PATH), library::search_path()) {
        let mut again = process::Command::new(env::current_exe()?);
        return Err(again.args(env::args_os().skip(1)).env(library::PATH, path).exec().into());
    }
    weft_client::load().map_err(anyhow::Error::msg)?;
    weft_bench::run(options).map(|()| ExitCode::SUCCESS)
}
