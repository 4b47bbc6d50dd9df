//! `weft run`.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::launcher::Launcher;
use crate::settings::{self, Additions, Flags};
use crate::summary::Supervisor;
use crate::{key, traffic};

/// The status when the command was never tried. This and the next two are those of `env`.
pub(crate) const FAILED: u8 = 125;
const NOT_RUNNABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Some launchers close every possible descriptor before they start a rank, and a hard limit may be
/// a billion.
const MAX_DESCRIPTORS: u64 = 1 << 16;

const NOTES: &str = "\
It sets what libfabric, Open MPI 4 and 5, MPICH and Intel MPI need, and has the launcher pass every
FI_ variable to remote ranks. The command may be a script that calls the launcher. Your own settings
are kept, with a warning for any that may take the job off weft. The exit status is the command's.
With FI_WEFT_HMEM=yes and a CUDA driver, it has the MPI hand its GPU buffers to weft.
The soft limit on descriptors is raised to the hard one, or to 65,536.

MPI ranks get your key, from ~/.config/weft/key, which is made on first use. FI_WEFT_UUID overrides it.

Examples:
  weft run -- mpirun -np 4 ./app
  weft run --summary -- ./job.sh
  weft run --as-tcp -- ./mercury-server ofi+tcp
  eval \"$(weft run --print)\"";

#[derive(Debug, clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Options {
    /// Prints what it would set, for a shell, and runs nothing
    #[arg(short, long, visible_alias = "dry-run")]
    print: bool,

    /// Ends with a table of the job's traffic by link, on stderr
    #[arg(short, long, conflicts_with = "print")]
    summary: bool,

    #[command(flatten)]
    flags: Flags,

    /// The command and its arguments
    #[arg(required_unless_present = "print", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let launcher = Launcher::of(&options.command);
    let extra = options.summary.then_some(traffic::STATS_ON);
    let additions = Additions::new(&options.flags, &launcher, extra.as_slice())?;
    for setting in settings::conflicts(&options.flags, &launcher) {
        eprintln!("weft: warning: your {setting} may take the job off weft; remove it to be sure");
    }

    let Some((program, arguments)) = options.command.split_first().filter(|_| !options.print)
    else {
        return print(&additions).map(|()| ExitCode::SUCCESS);
    };
    if let Some(device) = launcher.mpich_device_without_libfabric() {
        eprintln!(
            "weft: warning: this MPICH is built for {device}; use one for ch4:ofi to run on weft"
        );
    }
    raise_descriptor_limit();
    let mut command = Command::new(program);
    command.args(arguments).envs(additions.variables);
    let error = if options.summary {
        let supervisor = Supervisor::new()?;
        match supervisor.start(command) {
            Ok(job) => return supervisor.finish(job),
            Err(error) => error,
        }
    } else {
        // We become the command, which so gets our signals and gives its own exit status.
        command.exec()
    };
    let (status, remedy) = match error.kind() {
        ErrorKind::NotFound => (NOT_FOUND, "add its folder to PATH, or give its whole path"),
        _ => (NOT_RUNNABLE, "check that it is a program that you may execute"),
    };
    eprintln!("weft: cannot run {}: {error}; {remedy}", program.display());
    Ok(status.into())
}

/// A network peer takes a descriptor, and the usual soft limit is 1,024. The library never changes
/// a limit, but a job that asks to run on weft may have what the hard one allows.
fn raise_descriptor_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS);
    if current.is_some_and(|current| current < wanted) {
        // If this fails, the job runs within the limit that it has.
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// This output ends up in logs and on command lines, so it names the key's file and not the key.
fn print(additions: &Additions) -> Result<()> {
    for (name, value) in &additions.variables {
        let value = match additions.key_file.as_ref().filter(|_| *name == key::VARIABLE) {
            Some(file) => format!("\"$(cat {})\"", shlex::try_quote(&file.to_string_lossy())?),
            None => shlex::try_quote(value)?.into(),
        };
        writeln!(io::stdout(), "export {name}={value}")?;
    }
    Ok(())
}
