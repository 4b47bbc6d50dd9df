//! What cases are written with: processes, endpoints, bounded waits and captured logs.

mod buffer;
mod calls;
mod case;
mod connection;
mod element;
pub(crate) mod fault;
pub(crate) mod gpu;
mod group;
mod hold;
mod host;
mod log;
pub(crate) mod meter;
mod misuse;
mod node;
mod operation;
mod pattern;
mod peer;
mod pipe;
mod process;
mod region;
mod runner;
pub(crate) mod sandbox;
mod setup;
mod sparse;
mod target;
mod threaded;
mod ticket;
pub(crate) mod usage;
mod vacancy;
mod wait;

pub(crate) use weft_client::sys::*;
pub(crate) use weft_client::{Atomic, Error, Object, Remote};

pub(crate) use buffer::piece;
pub(crate) use case::Need::*;
pub(crate) use case::{Case, cases};
pub(crate) use connection::PEER;
pub(crate) use element::{SUM, element_size};
pub(crate) use group::{all_to_all, group};
pub(crate) use hold::holding_first_write;
pub(crate) use log::Log;
pub(crate) use misuse::{amid_traffic, assert_refused};
pub(crate) use node::{Disconnect, Node, socket_address};
pub(crate) use operation::{Form, Post};
pub(crate) use pattern::{Random, pattern};
pub(crate) use peer::{Peer, pair};
pub(crate) use pipe::{Pipe, readable};
pub(crate) use process::Child;
pub(crate) use region::{KEY, Region};
pub(crate) use runner::run;
pub(crate) use setup::Setup;
pub(crate) use sparse::Sparse;
pub(crate) use target::target;
pub(crate) use threaded::{Dedicated, Flow, complete};
pub(crate) use ticket::{Done, Ticket};
pub(crate) use vacancy::Vacancy;
pub(crate) use wait::{
    Deadline, assert_sleeps, assert_waits_out_its_limit, let_it_fall_asleep, patience, patience_ms,
    straddle_sleep, until,
};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// A message size that weft sends only once its receive is posted.
pub(crate) const LARGE: usize = 600 * KIB;
