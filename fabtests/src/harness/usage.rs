//! What this process holds and has used, as the kernel tells it.

use std::fs;
use std::os::fd::RawFd;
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

/// The most resident memory there has been, in bytes.
pub(crate) fn peak_memory() -> usize {
    kib("VmHWM")
}

/// The processor time of the calling thread.
pub(crate) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("a positive time")
}

/// A field of `/proc/self/status`.
pub(crate) fn status(field: &str) -> String {
    let status = fs::read_to_string("/proc/self/status").expect("/proc/self/status");
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.expect("a known field").trim().into()
}

fn kib(field: &str) -> usize {
    status(field).trim_end_matches(" kB").parse::<usize>().expect("a size") * KIB
}
