//! Event queues. One belongs to a fabric, and takes events from endpoints of any worker or domain.

use std::collections::VecDeque;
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

#[derive(Debug, Default)]
pub(crate) struct EventQueue {
    pub(crate) events: Mutex<VecDeque<Event>>,
    pub(crate) waiters: Waiters,
}

impl EventQueue {
    pub(crate) fn push(&self, event: Event) {
        lock(&self.events).push_back(event);
        self.waiters.wake();
    }
}
