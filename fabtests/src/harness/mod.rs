//! What cases are written with: processes, endpoints, bounded waits and captured logs.

mod buffer;
mod case;
mod group;
mod log;
pub(crate) mod meter;
mod misuse;
mod node;
mod operation;
mod pattern;
mod peer;
mod pipe;
mod process;
mod runner;
pub(crate) mod sandbox;
mod sparse;
mod target;
pub(crate) mod usage;
mod vacancy;
mod wait;

pub(crate) use weft_client::sys::*;
pub(crate) use weft_client::{Error, Object, Waitable};

pub(crate) use buffer::piece;
pub(crate) use case::Need::*;
pub(crate) use case::{Case, cases};
pub(crate) use group::{all_to_all, group};
pub(crate) use log::Log;
pub(crate) use misuse::{amid_traffic, assert_refused};
pub(crate) use node::{Disconnect, Node, Setup, socket_address};
pub(crate) use operation::{Done, Form, Ticket};
pub(crate) use pattern::{Random, pattern};
pub(crate) use peer::{Peer, pair};
pub(crate) use pipe::{Pipe, readable};
pub(crate) use process::Child;
pub(crate) use runner::run;
pub(crate) use sparse::Sparse;
pub(crate) use target::target;
pub(crate) use vacancy::Vacancy;
pub(crate) use wait::{Deadline, patience, until};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// A message size that weft sends only once its receive is posted.
pub(crate) const LARGE: usize = 300 * KIB;
