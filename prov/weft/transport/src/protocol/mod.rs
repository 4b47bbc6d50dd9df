//! The protocol, which is the same over every link. It has no I/O, no clock and no `unsafe`.
//!
//! A message goes from [`send`] into a [`Channel`](crate::link::api::Channel), and from the peer's
//! [`progress`] through [`dispatch`] to [`recv`]. A long one takes the way of [`rendezvous`].

#![forbid(unsafe_code)]

pub(crate) mod am;
mod answer;
mod close;
mod connect;
mod connection;
mod dispatch;
mod flow;
pub(crate) mod mailbox;
mod matching;
pub(crate) mod peers;
mod pool;
mod progress;
mod recv;
mod rendezvous;
mod rma;
mod send;
pub(crate) mod wire;

use std::time::Instant;

use hashbrown::HashMap;

use self::am::Handlers;
use self::connection::Connection;
use self::mailbox::Mailbox;
use self::peers::PeerList;
use self::progress::Chores;
use crate::link::api::Link;
use crate::table::{Key, Table};
use crate::{Address, Config, Error, Stats};

/// The state of one context. Only its owner changes it.
pub(crate) struct Engine<L: Link, S, R> {
    pub(crate) link: L,
    pub(crate) peers: PeerList,
    pub(crate) handlers: Handlers,
    mailbox: Mailbox<R>,
    connections: Table<Connection<L::Channel, S, R>>,
    /// The connections that are polled, in the order in which they woke.
    polled: Vec<Key>,
    /// Peers whose last connection has ended, but who may have another in the accept queue,
    /// with the source of their messages.
    departing: Vec<(Address, Address)>,
    /// Failed connects that no operation was there to report.
    unreported: HashMap<Address, Error>,
    chores: Chores,
    /// What peers are told to take for the source of our messages.
    pub(crate) alias: Option<Address>,
    /// The counters of connections that have ended.
    stats: Stats,
}

impl<L: Link, S, R> Engine<L, S, R> {
    pub(crate) fn new(link: L, config: &Config, now: Instant) -> Self {
        Self {
            link,
            peers: PeerList::default(),
            handlers: Handlers::default(),
            mailbox: Mailbox::new(config.unexpected_budget),
            connections: Table::default(),
            polled: Vec::new(),
            departing: Vec::new(),
            unreported: HashMap::new(),
            chores: Chores::new(now),
            alias: None,
            stats: Stats::new(),
        }
    }
}
