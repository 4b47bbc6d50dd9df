//! The doctor's side of its probes.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};

use super::probe::Report;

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
}

struct Probe {
    process: Child,
    report: Report,
}

impl Probe {
    fn start(environment: &Environment) -> Result<Self> {
        let mut process = Command::new(env::current_exe()?)
            .arg("probe")
            // A fuller log would fill the pipe before we read it.
            .envs([("FI_PROVIDER", "weft"), ("FI_LOG_LEVEL", "warn"), ("FI_LOG_PROV", "weft")])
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
    fn introduce(&mut self, peer: &[u8]) {
        let stdin = self.process.stdin.as_mut().expect("it is piped");
        _ = writeln!(stdin, "{}", serde_json::Value::from(peer));
    }

    fn finish(self) -> Result<Outcome> {
        let output = self.process.wait_with_output()?;
        let (mut remarks, mut link) = (Vec::new(), None);
        for line in String::from_utf8_lossy(&output.stderr).lines() {
            match line.strip_prefix("weft ").and_then(|line| line.split_once(" peers=")) {
                Some((name, _)) => link = Some(name.to_owned()),
                None => remarks.extend(remark(line).map(str::to_owned)),
            }
        }
        remarks.dedup();
        if output.status.code().is_none() {
            remarks.push(format!("the process ended with {}", output.status));
        }
        Ok(Outcome { report: self.report, succeeded: output.status.success(), remarks, link })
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
    Probe::start(environment)?.finish()
}

/// Has two processes trade messages, and names the link that carried them.
pub(super) fn exchange(environment: &Environment) -> Result<String> {
    let mut environment = environment.clone();
    environment.push(("FI_WEFT_STATS", "1".into()));
    let (mut one, mut other) = (Probe::start(&environment)?, Probe::start(&environment)?);
    if let (Some(first), Some(second)) = (one.report.address.clone(), other.report.address.clone())
    {
        one.introduce(&second);
        other.introduce(&first);
    }
    let outcomes = [one.finish()?, other.finish()?];
    if let Some(failed) = outcomes.iter().find(|outcome| !outcome.succeeded) {
        bail!("{}", failed.remarks.join("\n"));
    }
    outcomes.into_iter().find_map(|outcome| outcome.link).context("no link carried the messages")
}
