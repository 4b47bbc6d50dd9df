//! Peers: who they are, the connections with them, and how they come and go. There is no I/O, no
//! clock and no `unsafe` here.
//!
//! The locked peer [`list`] has an epaddr context for each peer, which names its [`connection`]s.
//! The data path finds a connection by its index in the [`table`], and takes no lock.

#![forbid(unsafe_code)]

pub(crate) mod close;
pub(crate) mod connect;
pub(crate) mod connection;
pub(crate) mod deferred;
pub(crate) mod list;
pub(crate) mod merge;
pub(crate) mod probe;
pub(crate) mod rails;
pub(crate) mod recycle;
pub(crate) mod table;
pub(crate) mod unreachable;
