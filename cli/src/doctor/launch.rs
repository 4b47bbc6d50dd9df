//! Runs one of the doctor's jobs by the user's launcher.

use std::env;
use std::ffi::OsString;
use std::io::{Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;

use super::rank::MARK;
use super::trial::Environment;
use crate::traffic::Traffic;

/// The time after which a job counts as hung.
const PATIENCE: Duration = Duration::from_secs(60);

/// The time that a launcher gets to end its ranks.
const GRACE: Duration = Duration::from_secs(5);

/// How many of a failed job's lines are shown.
const LINES: usize = 12;

pub(super) struct Launch<'a> {
    pub(super) launcher: &'a [OsString],
    pub(super) environment: Environment,
}

pub(super) struct Output<T> {
    pub(super) reports: Vec<T>,
    pub(super) traffic: Traffic,
    /// How it ended and what it said, unless it succeeded.
    pub(super) failure: Option<String>,
}

impl Launch<'_> {
    /// Runs `weft rank STAGE...` as every rank.
    pub(super) fn run<T: DeserializeOwned>(&self, stage: &[String]) -> Result<Output<T>> {
        let mut log = tempfile::tempfile().context("cannot make a temporary file")?;
        let mut process = Command::new(&self.launcher[0])
            .args(&self.launcher[1..])
            .arg(env::current_exe()?)
            .arg("rank")
            .args(stage)
            .envs(self.environment.iter().cloned())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .spawn()
            .with_context(|| format!("cannot run {}", self.launcher[0].display()))?;
        let ending = match wait(&mut process, PATIENCE)? {
            Some(status) => (!status.success()).then(|| format!("the job ended with {status}")),
            None => {
                stop(&mut process)?;
                Some(format!("the job did not end in {PATIENCE:?}"))
            }
        };

        let mut bytes = Vec::new();
        log.rewind()?;
        log.read_to_end(&mut bytes)?;
        let (mut reports, mut traffic, mut said) = (Vec::new(), Traffic::default(), Vec::new());
        let text = String::from_utf8_lossy(&bytes);
        for line in text.lines() {
            if let Some((_, report)) = line.split_once(MARK) {
                reports.push(serde_json::from_str(report).context("a rank's report is garbled")?);
            } else if traffic.count(line.as_bytes()).is_none() && line.contains(char::is_alphabetic)
            {
                said.push(line);
            }
        }
        // A launcher's own account can be pages long, and would bury the cause.
        said.sort_by_key(|line| !line.contains("weft: "));
        said.truncate(LINES);
        let failure =
            ending.map(|ending| [[ending.as_str()].as_slice(), &said].concat().join("\n"));
        Ok(Output { reports, traffic, failure })
    }
}

fn wait(process: &mut Child, patience: Duration) -> Result<Option<ExitStatus>> {
    let deadline = Instant::now() + patience;
    while process.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(process.try_wait()?)
}

fn stop(process: &mut Child) -> Result<()> {
    kill_process(Pid::from_child(process), Signal::TERM)?;
    if wait(process, GRACE)?.is_none() {
        process.kill()?;
        process.wait()?;
    }
    Ok(())
}
