//! Event queues. One belongs to a fabric, and takes events from endpoints of any worker or domain.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use crate::op::cm::CmEvent;
use crate::sync::lock;
use crate::sync::wake::Waiters;

#[derive(Debug)]
pub(crate) enum Event {
    /// By `fi_eq_write`.
    Written(u32, Vec<u8>),
    /// Of the object at the address `fid`. A request's `fi_info` is made when it is first read.
    Cm { fid: usize, event: CmEvent, info: usize },
}

/// The unread events. A server may close many endpoints that have some, so they are indexed by object.
#[derive(Debug, Default)]
pub(crate) struct Events {
    /// By serial number.
    all: BTreeMap<u64, Event>,
    by_fid: BTreeSet<(usize, u64)>,
    pushed: u64,
}

impl Events {
    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(crate) fn front(&self) -> Option<&Event> {
        self.all.values().next()
    }

    pub(crate) fn front_mut(&mut self) -> Option<&mut Event> {
        self.all.values_mut().next()
    }

    fn push_back(&mut self, event: Event) {
        self.pushed += 1;
        if let Event::Cm { fid, .. } = event {
            self.by_fid.insert((fid, self.pushed));
        }
        self.all.insert(self.pushed, event);
    }

    pub(crate) fn pop_front(&mut self) {
        if let Some((serial, Event::Cm { fid, .. })) = self.all.pop_first() {
            self.by_fid.remove(&(fid, serial));
        }
    }

    /// Takes out the oldest event of the object at `fid`.
    pub(crate) fn pop_of(&mut self, fid: usize) -> Option<Event> {
        let entry = *self.by_fid.range((fid, 0)..=(fid, u64::MAX)).next()?;
        self.by_fid.remove(&entry);
        self.all.remove(&entry.1)
    }
}

#[derive(Debug, Default)]
pub(crate) struct EventQueue {
    pub(crate) events: Mutex<Events>,
    pub(crate) waiters: Waiters,
}

impl EventQueue {
    pub(crate) fn push(&self, event: Event) {
        lock(&self.events).push_back(event);
        self.waiters.wake();
    }
}
