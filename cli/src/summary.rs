//! `weft run --summary`: stays beside the job, and picks the statistics out of its stderr.
//!
//! That stream is the one way back from a rank that every launcher has.

use std::ffi::c_int;
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::low_level::emulate_default_handler;

use crate::settings;
use crate::traffic::{STATS_ON, Traffic};

const FORWARDED: [c_int; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

/// How long an unfinished line, such as a prompt or a progress bar, is held back.
const HOLD: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Far longer than a line of statistics.
const MAX_HELD: usize = 4096;

const NOTHING: &str = "\
weft: warning: weft carried nothing, or no process that closed its endpoints has its stderr here. \
MPICH keeps traffic within a host to itself, unless you pass --mpich-nolocal. \
`weft doctor -- mpirun ...` tells whether an MPI bypasses weft";

pub(crate) struct Supervisor {
    signals: SignalsInfo<WithRawSiginfo>,
}

pub(crate) struct Job {
    process: Child,
    /// `None` once all its writers have closed it.
    stderr: Option<PipeReader>,
    /// What has come of the last line.
    held: Vec<u8>,
    traffic: Traffic,
    /// Whether the user asked to see the statistics too.
    show_lines: bool,
    /// Whether what was passed on ends amid a line.
    amid_line: bool,
}

impl Supervisor {
    /// The job's end interrupts our wait by `SIGCHLD`. A signal that is ignored, as under `nohup`,
    /// gets no handler, so that the job inherits that.
    pub(crate) fn new() -> Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
        let ignored = u64::from_str_radix(ignored.unwrap_or("0").trim(), 16)?;
        let heeded = FORWARDED.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0);
        Ok(Self { signals: SignalsInfo::new(heeded.chain([SIGCHLD]))? })
    }

    pub(crate) fn start(&self, mut command: Command) -> io::Result<Job> {
        let (reader, writer) = io::pipe()?;
        Ok(Job {
            process: command.stderr(writer).spawn()?,
            stderr: Some(reader),
            held: Vec::new(),
            traffic: Traffic::default(),
            show_lines: settings::is_on(STATS_ON.0),
            amid_line: false,
        })
    }

    /// Relays until the job ends, prints the table, and ends as the job did.
    pub(crate) fn finish(mut self, mut job: Job) -> Result<ExitCode> {
        let status = loop {
            self.forward_signals(&job.process);
            if let Some(status) = job.process.try_wait()? {
                break status;
            }
            job.relay()?;
        };
        job.drain()?;
        let carried = job.traffic.links().next().is_some();
        let summary = match carried {
            true => format!("weft carried:\n{}", job.traffic),
            false => format!("{NOTHING}\n"),
        };
        job.pass_on(if job.amid_line { b"\n" } else { b"" });
        job.pass_on(summary.as_bytes());
        mirror(status)
    }

    /// The terminal signals the job itself, and a launcher takes a second interrupt for an order to
    /// skip its cleanup. So only what a process sent, which has no positive code, is passed on.
    fn forward_signals(&mut self, process: &Child) {
        let sent = self.signals.pending().filter(|it| it.si_code <= 0 && it.si_signo != SIGCHLD);
        for signal in sent.filter_map(|it| Signal::from_named_raw(it.si_signo)) {
            // It fails only if the job has changed its user.
            _ = kill_process(Pid::from_child(process), signal);
        }
    }
}

impl Job {
    /// Passes on what the job writes within [`HOLD`].
    fn relay(&mut self) -> io::Result<()> {
        let mut watched =
            Vec::from_iter(self.stderr.iter().map(|it| PollFd::new(it, PollFlags::IN)));
        match poll(&mut watched, Some(&HOLD)) {
            Ok(0) => self.release(),
            Ok(_) => self.read(1 << 16)?,
            Err(rustix::io::Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(())
    }

    /// Passes on what is in the pipe now. A daemon of the job's may keep it open for ever.
    fn drain(&mut self) -> io::Result<()> {
        let waiting = self.stderr.as_ref().map_or(Ok(0), rustix::io::ioctl_fionread)?;
        if waiting > 0 {
            self.read(waiting as usize)?;
        }
        self.release();
        Ok(())
    }

    fn read(&mut self, most: usize) -> io::Result<()> {
        let Some(stderr) = &mut self.stderr else { return Ok(()) };
        let mut text = std::mem::take(&mut self.held);
        let held = text.len();
        text.resize(held + most, 0);
        let read = stderr.read(&mut text[held..])?;
        text.truncate(held + read);
        if read == 0 {
            self.stderr = None;
        }

        let mut shown = Vec::new();
        for line in text.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            if !matches!(line.last(), Some(b'\n' | b'\r')) && line.len() <= MAX_HELD {
                self.held = line.to_vec();
                break;
            }
            match self.traffic.count(line).filter(|_| !self.show_lines) {
                Some([]) => {}
                Some(before) => shown.extend([before, b"\n"].concat()),
                None => shown.extend(line),
            }
        }
        self.pass_on(&shown);
        Ok(())
    }

    fn release(&mut self) {
        let held = std::mem::take(&mut self.held);
        self.pass_on(&held);
    }

    /// A closed stderr is no reason to abandon the job.
    fn pass_on(&mut self, text: &[u8]) {
        self.amid_line = text.last().map_or(self.amid_line, |&last| last != b'\n');
        _ = io::stderr().write_all(text);
    }
}

fn mirror(status: ExitStatus) -> Result<ExitCode> {
    if let Some(signal) = status.signal() {
        // Where a signal cannot be raised again, the shell's convention stands for it.
        _ = emulate_default_handler(signal);
        return Ok(ExitCode::from(128 + signal as u8));
    }
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}
