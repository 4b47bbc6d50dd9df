//! Sockets that wait for an event or a time, whichever comes first.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::time::Instant;

use hashbrown::HashMap;

/// Entries that are found both by descriptor and in order of time. Every peer may have one at once,
/// as a job starts or ends, so neither an event nor a timer may cost a scan.
pub(super) struct TimedMap<T> {
    entries: BTreeMap<(Instant, RawFd), T>,
    times: HashMap<RawFd, Instant>,
}

impl<T> Default for TimedMap<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), times: HashMap::new() }
    }
}

impl<T> TimedMap<T> {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Adds an entry, or replaces the one that `fd` has.
    pub(super) fn insert(&mut self, fd: RawFd, time: Instant, value: T) {
        self.remove(fd);
        self.times.insert(fd, time);
        self.entries.insert((time, fd), value);
    }

    pub(super) fn remove(&mut self, fd: RawFd) -> Option<(Instant, T)> {
        let time = self.times.remove(&fd)?;
        Some((time, self.entries.remove(&(time, fd))?))
    }

    /// The times and descriptors, earliest first.
    pub(super) fn keys(&self) -> impl Iterator<Item = (Instant, RawFd)> {
        self.entries.keys().copied()
    }

    pub(super) fn earliest(&self) -> Option<Instant> {
        self.keys().next().map(|(time, _)| time)
    }

    pub(super) fn pop_earliest(&mut self) -> Option<(Instant, T)> {
        let (_, fd) = self.keys().next()?;
        self.remove(fd)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn entries_leave_by_descriptor_or_in_order_of_time() {
        let (mut map, start) = (TimedMap::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (fd, seconds) in [(3, 2), (4, 1), (5, 1), (6, 0), (6, 3)] {
            map.insert(fd, at(seconds), fd);
        }
        assert_eq!((map.len(), map.earliest()), (4, Some(at(1))));
        assert_eq!([map.remove(4), map.remove(4)], [Some((at(1), 4)), None]);
        let rest = Vec::from_iter(std::iter::from_fn(|| map.pop_earliest()));
        assert_eq!(rest, [(at(1), 5), (at(2), 3), (at(3), 6)]);
    }
}
