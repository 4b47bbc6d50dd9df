//! Tells the user of failures.
//!
//! libfabric logs nothing by default, so a job that fails would show no cause. Every `error!` event of
//! a provider therefore becomes a line on stderr, unless libfabric's log takes it.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fmt, process};

use crate::sync::lock;

/// The variables by which MPI launchers tell a process its rank.
const RANKS: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"];

/// The most lines in a period. One failure is often seen by thousands of ranks.
const LINES: usize = 5;
const PERIOD: Duration = Duration::from_secs(60);

static QUIET: AtomicBool = AtomicBool::new(false);

/// Stops or resumes the lines that `error!` events print on stderr, for the whole process.
pub fn set_quiet(quiet: bool) {
    QUIET.store(quiet, Ordering::Relaxed);
}

/// Who this process is within its job. It displays as `rank 3 on HOST (pid 1234)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Process {
    /// The rank that an MPI launcher gave it.
    pub rank: Option<u32>,
    /// The host's name, as one word.
    pub host: String,
    /// Its id on that host.
    pub pid: u32,
}

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        let name = rustix::system::uname();
        let name = name.nodename().to_string_lossy();
        Self {
            rank: RANKS.iter().find_map(|variable| env::var(variable).ok()?.parse().ok()),
            host: name.replace(|c: char| !c.is_ascii_graphic(), "?"),
            pid: process::id(),
        }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, host, pid } = self;
        match rank {
            Some(rank) => write!(f, "rank {rank} on {host} (pid {pid})"),
            None => write!(f, "pid {pid} on {host}"),
        }
    }
}

/// The line to print for a failure, unless it is to be left out.
pub(crate) fn line(message: &str) -> Option<String> {
    static LIMITER: Mutex<Limiter> = Mutex::new(Limiter { recent: VecDeque::new(), omitted: 0 });
    if QUIET.load(Ordering::Relaxed) {
        return None;
    }
    let omitted = match lock(&LIMITER).admit(message, Instant::now())? {
        0 => String::new(),
        count => format!(" ({count} earlier lines were left out)"),
    };
    Some(format!("{}: {}{omitted}", Process::current(), escaped(message)))
}

/// A message may quote a peer, which must not be able to forge a line or drive the terminal.
fn escaped(message: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_debug().collect() } else { String::from(c) };
    message.chars().map(escape).collect()
}

struct Limiter {
    /// The messages that were printed within the last period, oldest first.
    recent: VecDeque<(Instant, String)>,
    omitted: u64,
}

impl Limiter {
    /// If `message` may be printed, the number of those left out before it. A repeat, as from a
    /// program that retries, says nothing new, and is not counted.
    fn admit(&mut self, message: &str, now: Instant) -> Option<u64> {
        self.recent.retain(|&(printed, _)| now - printed < PERIOD);
        if self.recent.iter().any(|(_, earlier)| earlier == message) {
            return None;
        }
        if self.recent.len() == LINES {
            self.omitted += 1;
            return None;
        }
        self.recent.push_back((now, message.to_owned()));
        Some(std::mem::take(&mut self.omitted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_and_floods_are_left_out_for_a_period() {
        let (mut limiter, now) = (Limiter { recent: VecDeque::new(), omitted: 0 }, Instant::now());
        assert_eq!((0..9).filter_map(|_| limiter.admit("same", now)).count(), 1);
        assert_eq!((0..9).filter_map(|n| limiter.admit(&n.to_string(), now)).count(), LINES - 1);
        assert_eq!(limiter.admit("same", now + PERIOD), Some(10 - LINES as u64));
    }

    #[test]
    fn a_message_stays_one_line_of_text() {
        assert_eq!(escaped("it's\n\x1b[2J"), r"it's\n\u{1b}[2J");
    }
}
