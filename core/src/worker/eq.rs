//! An event queue, as the program's threads reach it. It belongs to no worker, so reading it sweeps
//! the domains of the endpoints that are bound to it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::domain::Workers;
use super::endpoint::EndpointHandle;
use super::progress::{self, QUIET};
use super::scheduler::{GRACE, Scheduler, SleepSet};
use super::state::Worker;
use super::wait_fd::WaitFd;
use crate::completion::eq::EventQueue;
use crate::error::{Errno, Result};
use crate::provider::Provider;
use crate::sync::lock;
use crate::sync::wake::WakeFd;

type Domain<P> = Arc<Scheduler<Worker<P>>>;

pub(crate) struct EqHandle<P: Provider> {
    pub(crate) queue: Arc<EventQueue>,
    /// Each domain, with the number of its endpoints that are bound here.
    domains: Mutex<Vec<(Domain<P>, usize)>>,
}

impl<P: Provider> EqHandle<P> {
    pub(crate) fn new() -> Self {
        Self { queue: Arc::default(), domains: Mutex::default() }
    }

    /// Takes the events of `endpoint`, whose C object is at `fid`.
    pub(crate) fn attach(&self, domain: &Workers<P>, endpoint: &EndpointHandle<P>, fid: usize) {
        let mut domains = lock(&self.domains);
        match domains.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &domain.scheduler)) {
            Some((_, endpoints)) => *endpoints += 1,
            None => domains.push((domain.scheduler.clone(), 1)),
        }
        endpoint.with(|endpoint| endpoint.bindings.eq = Some((self.queue.clone(), fid)));
        // Sleepers may have a new domain to watch.
        self.queue.waiters.wake();
    }

    /// Lets go of an endpoint that has closed.
    pub(crate) fn detach(&self, domain: &Workers<P>, fd: Option<&WaitFd>) {
        lock(&self.domains).retain_mut(|(known, endpoints)| {
            *endpoints -= usize::from(Arc::ptr_eq(known, &domain.scheduler));
            if let (0, Some(fd)) = (*endpoints, fd) {
                fd.unwatch(known);
            }
            *endpoints > 0
        });
        // So that a sleeper lets go of the domain's descriptors.
        self.queue.waiters.wake();
    }

    fn domains(&self) -> Vec<Domain<P>> {
        lock(&self.domains).iter().map(|(domain, _)| domain.clone()).collect()
    }

    pub(crate) fn progress(&self) {
        self.domains().iter().for_each(|domain| _ = progress::sweep(domain, QUIET));
    }

    /// Makes `wake` a waiter of the queue and of `domains`. Gives what else to sleep on, unless there
    /// is work or an event.
    fn arm(&self, domains: &[Domain<P>], wake: (&WakeFd, bool)) -> Option<SleepSet> {
        let mut sleep = SleepSet::default();
        for domain in domains {
            if progress::sweep(domain, Duration::ZERO) {
                return None;
            }
            domain.watch(&mut sleep, wake, |_| false);
        }
        lock(&self.queue.events).is_empty().then_some(sleep)
    }

    fn leave(&self, domains: &[Domain<P>], wake: &WakeFd) {
        self.queue.waiters.remove(wake);
        domains.iter().for_each(|domain| _ = domain.waiters.remove(wake));
    }

    /// `fi_eq_sread`: makes progress until `read` gives anything but [`Errno::AGAIN`], a signal is caught,
    /// or time is up.
    pub(crate) fn wait(
        &self,
        mut timeout: Option<Duration>,
        read: impl Fn() -> Result<usize>,
    ) -> Result<usize> {
        let (start, mut wake) = (Instant::now(), None);
        self.progress();
        loop {
            let (result, waited) = (read(), start.elapsed());
            let again = result.as_ref().is_err_and(|error| error.errno() == Errno::AGAIN);
            if !again || timeout.is_some_and(|timeout| waited >= timeout) {
                return result;
            }
            let wake = match &mut wake {
                Some(wake) => wake,
                none => none.insert(WakeFd::new()?),
            };
            self.queue.waiters.add(wake);
            let domains = self.domains();
            let slept =
                self.arm(&domains, (wake, waited >= GRACE)).map_or(Ok(false), |mut sleep| {
                    sleep.at_most(timeout.map(|timeout| timeout - waited));
                    wake.sleep(&sleep.fds, sleep.limit)
                });
            self.leave(&domains, wake);
            if slept? {
                timeout = Some(Duration::ZERO);
            }
        }
    }

    pub(crate) fn trywait(&self, fd: &WaitFd) -> Result<()> {
        // The lock keeps a domain from being detached, and then watched again.
        let bound = lock(&self.domains);
        let domains: Vec<_> = bound.iter().map(|(domain, _)| domain.clone()).collect();
        self.leave(&domains, &fd.wake);
        fd.wake.reset();
        self.queue.waiters.add(&fd.wake);
        let armed =
            self.arm(&domains, (&fd.wake, true)).ok_or(Errno::AGAIN.into()).and_then(|sleep| {
                domains.iter().try_for_each(|domain| fd.watch(domain))?;
                Ok(fd.wake_after(sleep.limit)?)
            });
        armed.inspect_err(|_| self.leave(&domains, &fd.wake))
    }
}
