//! Where processes run.

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The processors that this thread may use, at least two. `taskset` chooses them.
pub(crate) fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect();
    ensure!(
        cpus.len() >= 2,
        "measuring needs two processors; allow more, as with `taskset -c 0,1`"
    );
    Ok(cpus)
}

/// How many processors to plan for. With only one, each run reports the error of [`allowed`].
pub(crate) fn count() -> usize {
    allowed().map_or(2, |cpus| cpus.len())
}

/// Keeps this thread on one processor.
pub(crate) fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("pinning to processor {cpu}"))
}
