//! The doctor's side of its probes.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::probe::Report;
use crate::traffic::{STATS_ON, Traffic};

/// What the probes get on top of our own environment.
pub(super) type Environment = Vec<(&'static str, String)>;

/// How a probe ended.
pub(super) struct Outcome {
    pub(super) report: Report,
    succeeded: bool,
    /// What it said on stderr, but for its statistics.
    pub(super) remarks: Vec<String>,
    /// The link that its statistics name.
    link: Option<String>,
    /// How many rails brought it pieces.
    pub(super) rails: usize,
    /// Whether it mapped its peer's device memory.
    pub(super) mapped: bool,
}

impl Outcome {
    /// The link that carried its messages.
    pub(super) fn link(self) -> Result<String> {
        ensure!(self.succeeded, "{}", self.remarks.join("\n"));
        self.link.context("no link carried the messages")
    }
}

pub(super) struct Probe {
    process: Child,
    report: Report,
}

impl Probe {
    pub(super) fn start(environment: &Environment, options: &[&str]) -> Result<Self> {
        let mut process = Command::new(env::current_exe()?)
            .arg("probe")
            .args(options)
            // A fuller log would fill the pipe before we read it.
            .envs([("FI_PROVIDER", "weft"), ("FI_LOG_LEVEL", "warn"), ("FI_LOG_PROV", "weft")])
            .envs([STATS_ON])
            .envs(environment.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start a process")?;
        let stdout = BufReader::new(process.stdout.take().expect("it is piped"));
        let report = stdout.lines().find_map(|line| serde_json::from_str(&line.ok()?).ok());
        Ok(Self { process, report: report.unwrap_or_default() })
    }

    /// A probe that has died tells why when it is finished.
    fn introduce(&mut self, peer: SocketAddr) {
        let stdin = self.process.stdin.as_mut().expect("it is piped");
        _ = writeln!(stdin, "{peer}");
    }

    pub(super) fn finish(self) -> Result<Outcome> {
        let output = self.process.wait_with_output()?;
        let (mut traffic, stderr) = (Traffic::default(), String::from_utf8_lossy(&output.stderr));
        let others = stderr.lines().filter(|line| traffic.count(line.as_bytes()).is_none());
        let mut remarks: Vec<_> = others.filter_map(remark).map(str::to_owned).collect();
        let link = traffic.links().next().map(str::to_owned);
        remarks.dedup();
        if output.status.code().is_none() {
            remarks.push(format!("the process ended with {}", output.status));
        }
        let (succeeded, rails) = (output.status.success(), traffic.rails().count());
        let mapped = traffic.has_mapped();
        Ok(Outcome { report: self.report, succeeded, remarks, link, rails, mapped })
    }
}

/// A line without the log's preamble. Of libfabric's own, only those about our file count.
fn remark(line: &str) -> Option<&str> {
    let Some(entry) = line.strip_prefix("libfabric:") else {
        return Some(line.strip_prefix("weft: ").unwrap_or(line));
    };
    let (preamble, text) = entry.split_once("> ")?;
    (preamble.contains(":weft:") || text.contains("libweft")).then_some(text)
}

/// Opens an endpoint, and closes it.
pub(super) fn open(environment: &Environment) -> Result<Outcome> {
    Probe::start(environment, &[])?.finish()
}

/// Has two probes with these options exchange messages. If one fails, the outcome is that one's.
pub(super) fn exchange(environment: &Environment, options: &[&str]) -> Result<Outcome> {
    let start = || Probe::start(environment, options);
    let (mut one, mut other) = (start()?, start()?);
    if let (Some(first), Some(second)) = (one.report.address, other.report.address) {
        one.introduce(second);
        other.introduce(first);
    }
    let mut outcomes = [one.finish()?, other.finish()?];
    outcomes.sort_by_key(|outcome| outcome.succeeded);
    let [worse, _] = outcomes;
    Ok(worse)
}
