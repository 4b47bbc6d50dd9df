//! The driver's side of the worker processes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::BufReader;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

use crate::protocol::{self, Address, Open, Reply, Request, Setup};
use crate::provider::{Missing, Provider};
use crate::{Options, cpu, procfs};

/// Makes this program a worker.
pub(crate) const WORKER_VARIABLE: &str = "WEFT_BENCH_WORKER";

/// Workers that are silent for this long, beyond the length of a run, have hung.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// No more workers are started once the machine has this little memory left.
const MEMORY_RESERVE: f64 = 1e9;

const DIED: &str = "a worker has died, or did not start; look above for what it printed";

struct Worker {
    process: Child,
    control: UnixStream,
    address: Address,
}

impl Worker {
    /// Waits for the process to end, and tells whether it succeeded or else was killed. It is not
    /// reaped, so that its pid cannot be reused before its files in /dev/shm are removed.
    fn wait(&self) -> Result<bool> {
        let pid = WaitId::Pid(Pid::from_child(&self.process));
        let status = waitid(pid, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
        Ok(status.is_some_and(|status| {
            status.exit_status() == Some(0)
                || status.terminating_signal() == Some(Signal::KILL.as_raw())
        }))
    }
}

/// One provider's workers, by rank. Rank 0 measures, and has a processor to itself.
pub(crate) struct Workers<'a> {
    options: &'a Options,
    provider: &'a Provider,
    setup: Setup,
    /// The command under which the two measuring processes run, if any.
    wrap: Vec<OsString>,
    /// The first rank that is there only to be a peer, and is never measured.
    bystanders: usize,
    ranks: Vec<Worker>,
}

impl<'a> Workers<'a> {
    pub(crate) fn new(options: &'a Options, provider: &'a Provider) -> Self {
        Self {
            options,
            provider,
            setup: Setup::PLAIN,
            wrap: options.wrap.iter().flat_map(|w| w.split_whitespace()).map(Into::into).collect(),
            bystanders: usize::MAX,
            ranks: Vec::new(),
        }
    }

    pub(crate) fn with(mut self, setup: Setup) -> Self {
        self.setup = setup;
        self
    }

    /// Runs the measuring processes under this command, and not that of `--wrap`.
    pub(crate) fn under(mut self, command: impl Into<Vec<OsString>>) -> Self {
        self.wrap = command.into();
        self
    }

    /// Starts rank 0 and its first `peers` peers.
    pub(crate) fn start(mut self, peers: usize) -> Result<Self> {
        self.bystanders = 2;
        self.launch(1)?;
        self.add_peers(0..1, peers)?;
        Ok(self)
    }

    /// Gives both of a pair one more peer, which has settings of its own.
    pub(crate) fn joined_by(mut self, provider: &'a Provider) -> Result<Self> {
        self.provider = provider;
        self.add_peers(0..2, 1)?;
        Ok(self)
    }

    /// Starts `count` workers, and connects each to the `servers` by a message each way. The servers
    /// must already have inserted every earlier worker. Afterwards nobody polls.
    fn add_peers(&mut self, servers: Range<usize>, count: usize) -> Result<()> {
        // Workers that wait for an answer would starve those that are still starting.
        const BATCH: usize = 32;
        for done in (0..count).step_by(BATCH) {
            let ranks = self.launch(BATCH.min(count - done))?;
            self.ask(servers.clone(), &Request::Insert(self.addresses(ranks.clone())))?;
            self.ask(ranks.clone(), &Request::Insert(self.addresses(servers.clone())))?;
            self.tell(servers.clone(), &Request::AnswerExchange { skip: ranks.start - 1 })?;
            self.tell(ranks.clone(), &Request::Exchange { size: 0, iterations: 1 })?;
            self.replies(servers.clone().chain(ranks.clone()))?;
            self.ask(ranks, &Request::Idle)?;
            self.ask(servers.clone(), &Request::Idle)?;
        }
        Ok(())
    }

    /// Starts workers that know of no peer, and returns their ranks.
    pub(crate) fn launch(&mut self, count: usize) -> Result<Range<usize>> {
        let available = procfs::bytes("/proc/meminfo", "MemAvailable")?;
        let running = self.ranks.len();
        ensure!(
            running < 2 || available > MEMORY_RESERVE,
            "out of memory at {running} processes; ask for fewer with --peers"
        );

        let cpus = cpu::allowed()?;
        let ranks = running..running + count;
        for rank in ranks.clone() {
            let cpu = if rank == 0 { cpus[0] } else { cpus[1 + (rank - 1) % (cpus.len() - 1)] };
            self.ranks.push(self.spawn(rank)?);
            let provider = self.provider.name.clone();
            let open =
                Open { provider, variables: self.provider.variables(), cpu, setup: self.setup };
            protocol::write(&self.ranks[rank].control, &open)?;
        }
        self.replies(ranks.clone())?;
        Ok(ranks)
    }

    fn spawn(&self, rank: usize) -> Result<Worker> {
        let mut command = match self.options.remote.as_deref().filter(|_| rank > 0) {
            Some(launcher) => self.remote_command(launcher)?,
            None => self.local_command(rank)?,
        };
        if rank >= self.bystanders {
            // With stock tcp's usual buffers, a thousand processes need 17 GiB.
            command.env("FI_TCP_MAX_RX_SIZE", "128");
        }

        let (control, theirs) = UnixStream::pair()?;
        control.set_read_timeout(Some(PATIENCE))?;
        let theirs = OwnedFd::from(theirs);
        let process = command.stdin(theirs.try_clone()?).stdout(theirs).spawn();
        let process = process.with_context(|| {
            format!("cannot start {}; check --wrap or --remote", command.get_program().display())
        })?;
        Ok(Worker { process, control, address: Address::new() })
    }

    fn local_command(&self, rank: usize) -> Result<Command> {
        let wrap = self.wrap.iter().filter(|_| rank < 2);
        let mut words = wrap.map(Into::into).chain([env::current_exe()?]);
        let mut command = Command::new(words.next().expect("the last word is always there"));
        command.args(words).args(env::args_os().skip(1)).env(WORKER_VARIABLE, "1");
        command.envs(self.provider.environment(self.options.remote.is_none()));
        Ok(command)
    }

    /// A launcher such as ssh drops the environment, so `env` sets it. It may also pass the words
    /// through a shell, so the options, which a worker does not read, are left out.
    fn remote_command(&self, launcher: &str) -> Result<Command> {
        let mut words = launcher.split_whitespace();
        let mut command = Command::new(
            words.next().context("--remote is empty; give it a command, such as 'ssh HOST'")?,
        );
        let inherited = env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, _)| name.starts_with("FI_") || name == "LD_LIBRARY_PATH");
        let variables = inherited.chain(self.provider.environment(false));
        command
            .args(words)
            .arg("env")
            .args(variables.map(|(name, value)| format!("{name}={value}")));
        command.arg(format!("{WORKER_VARIABLE}=1")).arg(env::current_exe()?);
        command.args(env::args_os().skip(1).take_while(|word| !word.as_bytes().starts_with(b"-")));
        Ok(command)
    }

    pub(crate) fn addresses(&self, ranks: Range<usize>) -> Vec<Address> {
        self.ranks[ranks].iter().map(|worker| worker.address.clone()).collect()
    }

    pub(crate) fn pid(&self, rank: usize) -> u32 {
        self.ranks[rank].process.id()
    }

    /// Sends a request, whose replies the caller collects.
    pub(crate) fn tell(&self, ranks: Range<usize>, request: &Request) -> Result<()> {
        self.ranks[ranks]
            .iter()
            .try_for_each(|worker| protocol::write(&worker.control, request).context(DIED))
    }

    /// Sends a request, and returns the figures of all replies.
    pub(crate) fn ask(&mut self, ranks: Range<usize>, request: &Request) -> Result<Vec<f64>> {
        self.tell(ranks.clone(), request)?;
        self.replies(ranks)
    }

    /// Takes replies as they come, since a worker that fails leaves its peer waiting for ever.
    pub(crate) fn replies(&mut self, ranks: impl Iterator<Item = usize>) -> Result<Vec<f64>> {
        let mut awaited: Vec<usize> = ranks.collect();
        let mut figures = Vec::new();
        while !awaited.is_empty() {
            let rank = awaited.swap_remove(self.first_ready(&awaited)?);
            let worker = &mut self.ranks[rank];
            match protocol::read(BufReader::new(&worker.control)).context(DIED)? {
                Some(Reply::Opened(address)) => worker.address = address,
                Some(Reply::Figures(more)) => figures.extend(more),
                Some(Reply::Missing(reason)) => bail!(Missing(reason)),
                Some(Reply::Failed(reason)) => bail!(reason),
                None => bail!(DIED),
            }
        }
        Ok(figures)
    }

    fn first_ready(&self, ranks: &[usize]) -> Result<usize> {
        let watch = |&rank: &usize| PollFd::new(&self.ranks[rank].control, PollFlags::IN);
        let mut watched: Vec<_> = ranks.iter().map(watch).collect();
        let limit = PATIENCE + 4 * self.options.time;
        poll(&mut watched, Some(&limit.try_into()?))?;
        let ready = watched.iter().position(|fd| !fd.revents().is_empty());
        ready.with_context(|| format!("hung for {} s", limit.as_secs()))
    }

    /// Has rank 0 do something alone, lets the workers exit, and returns its figures.
    pub(crate) fn finish_with(mut self, request: &Request) -> Result<Vec<f64>> {
        let figures = self.ask(0..1, request)?;
        self.finish().map(|()| figures)
    }

    /// Kills workers, and returns once they are dead.
    pub(crate) fn kill(&mut self, ranks: Range<usize>) -> Result<()> {
        let killed = &mut self.ranks[ranks];
        killed.iter_mut().try_for_each(|worker| worker.process.kill())?;
        killed.iter().try_for_each(|worker| worker.wait().map(drop))
    }

    /// Lets the workers close their objects and exit, which a profiler needs.
    pub(crate) fn finish(self) -> Result<()> {
        self.ranks.iter().try_for_each(|worker| worker.control.shutdown(Shutdown::Write))?;
        for worker in &self.ranks {
            match protocol::read(BufReader::new(&worker.control))
                .context("a worker hung at exit")?
            {
                Some(Reply::Failed(reason)) => bail!(reason),
                _ => ensure!(worker.wait()?, "a worker crashed at exit"),
            }
        }
        Ok(())
    }

    /// Stock shm names its files `PID:...`, and leaves those of a killed process behind.
    fn remove_leftovers(&self) {
        let pids: HashSet<_> = self.ranks.iter().map(|w| w.process.id().to_string()).collect();
        for entry in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
            let name = entry.file_name();
            let owner = name.to_str().and_then(|name| name.split_once(':'));
            if owner.is_some_and(|(pid, _)| pids.contains(pid)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Drop for Workers<'_> {
    fn drop(&mut self) {
        let _ = self.kill(0..self.ranks.len());
        self.remove_leftovers();
        for worker in &mut self.ranks {
            let _ = worker.process.wait();
        }
    }
}
