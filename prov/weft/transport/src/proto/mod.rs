//! The protocols, which are the same over every link. They have no I/O, no clock and no `unsafe`.
//!
//! Each keeps its own state for a connection, and borrows that connection's [`io::FrameIo`] to read
//! and write frames. [`send`] chooses the protocol of an operation, and keeps operations in order.

#![forbid(unsafe_code)]

pub(crate) mod am;
pub(crate) mod backlog;
pub(crate) mod cma;
pub(crate) mod device;
pub(crate) mod eager;
pub(crate) mod flow;
pub(crate) mod io;
pub(crate) mod long_eager;
mod order;
mod region;
pub(crate) mod rma;
pub(crate) mod rndv;
pub(crate) mod send;
pub(crate) mod stripe;
