//! `weft run`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::settings;

/// The status when the command was never tried. This and the next two are those of `env`.
pub(crate) const FAILED: u8 = 125;
const NOT_RUNNABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

const NOTES: &str = "\
It sets what libfabric, Open MPI 4 and 5, and MPICH need, and has the launcher pass every FI_
variable to remote ranks. Your own settings are kept, with a warning for any that may take the job
off weft. The exit status is the command's.

Examples:
  weft run -- mpirun -np 4 ./app
  FI_WEFT_STATS=1 weft run -- mpirun -np 4 ./app
  eval \"$(weft run --print)\"";

#[derive(Debug, clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Options {
    /// Prints what it would set, for a shell, and runs nothing
    #[arg(short, long, visible_alias = "dry-run")]
    print: bool,

    /// The command and its arguments
    #[arg(required_unless_present = "print", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Becomes the command, which so gets our signals and gives its own exit status.
pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let additions = settings::additions()?;
    let words: Vec<_> = options.command.iter().map(|it| it.to_string_lossy().into()).collect();
    for setting in settings::conflicts(&words) {
        eprintln!("weft: warning: your {setting} may take the job off weft; remove it to be sure");
    }

    let Some((program, arguments)) = options.command.split_first().filter(|_| !options.print)
    else {
        for (name, value) in &additions {
            writeln!(io::stdout(), "export {name}={}", shlex::try_quote(value)?)?;
        }
        return Ok(ExitCode::SUCCESS);
    };
    if let Some(device) = mpich_device(program).filter(|device| !device.contains("ofi")) {
        eprintln!(
            "weft: warning: this MPICH is built for {device}; use one for ch4:ofi to run on weft"
        );
    }
    let error = Command::new(program).args(arguments).envs(additions).exec();
    let (status, remedy) = match error.kind() {
        ErrorKind::NotFound => (NOT_FOUND, "add its folder to PATH, or give its whole path"),
        _ => (NOT_RUNNABLE, "check that it is a program that you may execute"),
    };
    eprintln!("weft: cannot run {}: {error}; {remedy}", program.display());
    Ok(status.into())
}

/// What MPICH was built on, if `program` is its launcher. Some devices ignore all our settings.
fn mpich_device(program: &OsStr) -> Option<String> {
    let launcher = if program.as_encoded_bytes().contains(&b'/') {
        program.into()
    } else {
        let path = env::var_os("PATH")?;
        env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())?
    };
    let launcher = launcher.canonicalize().ok().filter(|file| file.ends_with("mpiexec.hydra"))?;
    let version = Command::new(launcher.with_file_name("mpichversion")).output().ok()?.stdout;
    let version = String::from_utf8(version).ok()?;
    version.lines().find_map(|line| Some(line.strip_prefix("MPICH Device:")?.trim().to_owned()))
}
