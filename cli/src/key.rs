//! The user's key for MPI jobs.
//!
//! It belongs to the user and not to the job, so that two jobs can connect and accept. Launchers
//! carry it in the environment, so hosts need not share the file.

use std::env;
use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};
use tempfile::NamedTempFile;

/// The variable that carries it. The provider heeds it only in an MPI process.
pub(crate) const VARIABLE: &str = "FI_WEFT_MPI_KEY";

const MAX_LEN: u64 = 1024;

pub(crate) struct Key {
    pub(crate) secret: String,
    /// Where it is kept, unless it serves one job alone.
    pub(crate) file: Option<PathBuf>,
}

impl Key {
    /// The user's key, made on first use. A job may have queued for hours, so a file that cannot
    /// serve does not stop it: it gets a warning, and a key of its own.
    pub(crate) fn obtain() -> Result<Self> {
        let fresh = random()?;
        Ok(Self::kept(&fresh).unwrap_or_else(|error| {
            eprintln!(
                "weft: warning: {error:#}. This job has a key of its own, so it cannot connect to \
                 your others"
            );
            Self { secret: fresh, file: None }
        }))
    }

    fn kept(fresh: &str) -> Result<Self> {
        let file = path().context("there is no home for the key file; set XDG_CONFIG_HOME")?;
        let shown = file.display();
        if !file.exists() {
            create(&file, fresh).map_err(|error| {
                let remedy = "set XDG_CONFIG_HOME to a folder that you can write";
                anyhow!("cannot write the key file {shown}: {}; {remedy}", error.kind())
            })?;
        }
        let secret = read(&file).map_err(|error| {
            anyhow!("cannot use the key file {shown}: {error}; remove it, and a new one is made")
        })?;
        Ok(Self { secret, file: Some(file) })
    }
}

fn path() -> Option<PathBuf> {
    let named = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(".config")))?.join("weft/key"))
}

fn random() -> Result<String> {
    let mut bytes = [0_u8; 32];
    getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot draw a key")?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}

/// Jobs that start together must agree on one key, so the file appears whole, and the first stays.
fn create(file: &Path, secret: &str) -> io::Result<()> {
    let folder = file.parent().expect("the path ends in a folder and a name");
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = NamedTempFile::new_in(folder)?;
    writeln!(draft, "{secret}")?;
    match draft.persist_noclobber(file) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

fn read(file: &Path) -> Result<String> {
    // A FIFO in its place would block an ordinary open.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(file, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "it is not a plain file");
    ensure!(metadata.uid() == geteuid().as_raw(), "it belongs to another user");
    let mode = metadata.mode() & 0o777;
    ensure!(mode & 0o077 == 0, "others can read or change it (its mode is {mode:03o}, not 600)");
    ensure!(metadata.len() <= MAX_LEN, "it is longer than {MAX_LEN} bytes");

    let mut text = String::new();
    file.take(MAX_LEN).read_to_string(&mut text)?;
    let secret = text.trim_end_matches('\n');
    let sound = !secret.trim().is_empty() && !secret.contains(char::is_control);
    ensure!(sound, "it does not hold one line of text");
    Ok(secret.to_owned())
}
