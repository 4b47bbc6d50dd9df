//! The command, as a user runs it, on the provider that `make` built.

mod doctor;
mod gpu;
mod inspect;
mod key;
mod run;
mod summary;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const WEFT: &str = env!("CARGO_BIN_EXE_weft");

/// The folder of the library under test.
fn providers() -> PathBuf {
    let built = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/release");
    let path = PathBuf::from(env::var_os("FI_PROVIDER_PATH").unwrap_or(built.into()));
    assert!(path.join("libweft_fi.so").exists(), "run `make`, or set FI_PROVIDER_PATH");
    path
}

/// A command with none of the tester's settings.
fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().envs(env::vars().filter(|(name, _)| name.ends_with("PATH")));
    command.env("FI_PROVIDER_PATH", providers()).env("FI_WEFT_IFACE", "lo");
    command.env("HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

fn weft(arguments: &[&str]) -> Command {
    let mut command = command(WEFT);
    command.args(arguments);
    command
}

/// The exit status, stdout and stderr.
fn outcome(command: &mut Command) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), stdout, stderr)
}

/// The command and the library side by side, as `make` leaves them.
fn build_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::hard_link(WEFT, folder.path().join("weft")).unwrap();
    fs::copy(providers().join("libweft_fi.so"), folder.path().join("libweft_fi.so")).unwrap();
    folder
}

#[test]
fn bench_finds_the_library_and_reaches_its_workers() {
    let folder = build_folder();
    let mut bench = command(folder.path().join("weft"));
    bench.args("bench latency -c weft -s 8 -r 1 --iterations 10".split(' '));
    let (status, stdout, stderr) = outcome(bench.env_remove("FI_PROVIDER_PATH"));
    assert_eq!(status, Some(0), "{stdout}{stderr}");
    assert!(stdout.contains("weft") && !stdout.contains("missing"), "{stdout}");
}
