//! Workers: who owns the data path, and who makes progress.
//!
//! A *worker* is a set of endpoints, completion queues and counters that are bound to one another.
//! It has one lock, which guards them all. Each object opens as a worker of its own, and binding
//! merges two. So threads whose endpoints share no queue or counter share no lock.
//!
//! An enabled endpoint is *awake*, and then each poll of its worker polls it, or it is *parked*:
//! armed as for a sleep, and watched by the domain's [`scheduler`]. A poll costs by the awake ones.
//!
//! Programs expect a read of any queue to move the whole domain. So a poll now and then
//! [sweeps](progress) the domain, for parked endpoints with events and awake ones that no one polls.
//!
//! Locks are taken in this order: an event queue's domains; the domain's RMA targets; a worker; and
//! then those that are held only briefly. While it holds one worker's lock, a thread only tries
//! another's, except in a merge.

mod backoff;
pub(crate) mod counter;
pub(crate) mod cq;
pub(crate) mod domain;
pub(crate) mod endpoint;
pub(crate) mod eq;
mod progress;
mod scheduler;
mod slot;
mod slots;
pub(crate) mod srx;
pub(crate) mod standby;
mod state;
#[cfg(test)]
mod tests;
mod throttle;
pub(crate) mod wait;
pub(crate) mod wait_fd;
