//! What this process holds and has used, as the kernel tells it.

use std::fs;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::{KIB, MIB};

/// What a leak would add to.
#[derive(Debug)]
pub(crate) struct Holdings {
    pub(crate) descriptors: usize,
    mappings: usize,
    memory: usize,
}

impl Holdings {
    pub(crate) fn now() -> Self {
        Self {
            descriptors: descriptors().len(),
            mappings: shared_mappings().len(),
            memory: memory(),
        }
    }

    #[track_caller]
    pub(crate) fn assert_no_growth(&self) {
        let now = Self::now();
        let steady = now.descriptors <= self.descriptors
            && now.mappings <= self.mappings
            && now.memory < self.memory + MIB;
        assert!(steady, "{self:?} became {now:?}");
    }
}

/// The numbers of the open descriptors.
pub(crate) fn descriptors() -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").expect("/proc/self/fd");
    let paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    // The listing's own descriptor has closed by now.
    let open = paths.iter().filter(|path| path.read_link().is_ok());
    open.map(|path| path.file_name().unwrap().to_str().unwrap().parse().unwrap()).collect()
}

/// The address ranges of the writable mappings that other processes can share.
pub(crate) fn shared_mappings() -> Vec<std::ops::Range<usize>> {
    let maps = fs::read_to_string("/proc/self/maps").expect("/proc/self/maps");
    let address = |hex| usize::from_str_radix(hex, 16).expect("an address");
    let ranges = maps.lines().filter_map(|line| line.split_once(" rw-s ")?.0.split_once('-'));
    ranges.map(|(start, end)| address(start)..address(end)).collect()
}

/// The resident memory, in bytes.
pub(crate) fn memory() -> usize {
    kib("VmRSS")
}

/// The part of it that other processes can share.
pub(crate) fn shared_memory() -> usize {
    kib("RssShmem")
}

pub(crate) fn address_space() -> usize {
    kib("VmSize")
}

/// The most resident memory there has been, in bytes.
pub(crate) fn peak_memory() -> usize {
    kib("VmHWM")
}

/// The processor time of the calling thread.
pub(crate) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("a positive time")
}

/// The processor time of all threads.
pub(crate) fn process_cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("a positive time")
}

/// The threads that have not begun to exit. One that has been joined may be listed a moment longer.
pub(crate) fn threads() -> usize {
    const PF_EXITING: u64 = 4;
    let flags = |task: PathBuf| {
        let stat = fs::read_to_string(task.join("stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(6)?.parse::<u64>().ok()
    };
    tasks().filter_map(flags).filter(|flags| flags & PF_EXITING == 0).count()
}

fn tasks() -> impl Iterator<Item = PathBuf> {
    fs::read_dir("/proc/self/task").expect("/proc/self/task").flatten().map(|task| task.path())
}

/// How often the threads have gone to sleep.
pub(crate) fn sleeps() -> usize {
    let counts = of_threads("voluntary_ctxt_switches");
    counts.iter().map(|count| count.parse::<usize>().expect("a count")).sum()
}

/// A field of the status of each thread that has it, the main thread first.
pub(crate) fn of_threads(field: &str) -> Vec<String> {
    tasks().filter_map(|task| read_field(&task.join("status"), field)).collect()
}

/// A field of `/proc/self/status`.
pub(crate) fn status(field: &str) -> String {
    read_field(Path::new("/proc/self/status"), field).expect("a known field")
}

fn read_field(path: &Path, field: &str) -> Option<String> {
    let status = fs::read_to_string(path).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().into())
}

fn kib(field: &str) -> usize {
    status(field).trim_end_matches(" kB").parse::<usize>().expect("a size") * KIB
}
