//! Where the receive contexts of scalable endpoints are.
//!
//! Context 0 has the endpoint's address, and answers a query with the ports of all. Whoever asked stays
//! its peer, and so learns when the endpoint closes and the answer is out of date.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use weft_core::{Completions, Errno, Peer, Result};
use weft_transport::{ActiveMessage, Address, EpAddr, Error, Label, Level, Rma, Target};

use crate::convert::{Context, Done, RecvBuf, SendBuf};
use crate::errno;
use crate::event::Handler;

/// The most operations that wait for one answer. A new connection has room for them all.
const MAX_WAITING: usize = 1 << 15;

/// Has `context` answer queries with `ports`.
pub(crate) fn publish(context: &mut Context, ports: impl Iterator<Item = u16>) {
    let payload: Vec<u8> = ports.flat_map(u16::to_be_bytes).collect();
    context.register(Handler::Query as u8, move |token, _| {
        // It fails only for a query that came as a reply, and so wants none.
        _ = token.reply(ActiveMessage {
            handler: Handler::Contexts as u8,
            args: [0; 2],
            payload: &payload,
        });
    });
}

/// The addresses in an answer from `first`.
pub(crate) fn decode(first: Address, payload: &[u8]) -> Vec<Address> {
    let ip = SocketAddr::from(first).ip();
    payload
        .as_chunks()
        .0
        .iter()
        .map(|&port| SocketAddr::new(ip, u16::from_be_bytes(port)).into())
        .collect()
}

/// An operation that can wait.
pub(crate) enum Operation {
    Send(Label, SendBuf, Level),
    Rma(Target, Rma<SendBuf, RecvBuf>),
    Fence,
}

impl Operation {
    fn start(
        self,
        to: &mut EpAddr,
        context: &mut Context,
        done: &mut Completions<'_>,
    ) -> Result<(), Error> {
        match self {
            Self::Send(label, op, level) => {
                context.send(to, label, op, level, &mut Done::new(done))
            }
            Self::Rma(target, rma) => context.rma(to, target, rma, &mut Done::new(done)),
            Self::Fence => context.fence(to),
        }
    }

    fn fail(self, error: &weft_core::Error, done: &mut Completions<'_>) {
        let (input, output) = match self {
            Self::Send(_, buffer, _) | Self::Rma(_, Rma::Write { buffer, .. }) => {
                (Some(buffer), None)
            }
            Self::Rma(_, Rma::Read { buffer }) => (None, Some(buffer)),
            Self::Rma(_, Rma::Atomic { operands, result, .. }) => (Some(operands), result),
            Self::Fence => (None, None),
        };
        if let Some(SendBuf(op)) = input {
            done.send_failed(op, error.clone());
        }
        if let Some(RecvBuf(op)) = output {
            done.fetched(op, Err(error.clone()));
        }
    }
}

enum Entry {
    /// With the operations that wait for the answer, and the context of each.
    Asked(Vec<(usize, Operation)>),
    Known(Vec<EpAddr>),
    /// The query failed with nothing waiting, so the next call is told.
    Failed(Error),
}

#[derive(Default)]
pub(crate) struct Directory {
    entries: HashMap<Address, Entry>,
    /// The queries that have yet to enter a link.
    unsent: HashSet<Address>,
}

fn no_such(peer: Address, index: usize) -> weft_core::Error {
    Errno::ADDRNOTAVAIL.because(format_args!("{peer} has no receive context {index}"))
}

impl Directory {
    /// The epaddr of a receive context. With [`Errno::AGAIN`] it has been asked for, and is not known yet.
    pub(crate) fn epaddr(&mut self, to: Peer<'_>) -> Result<&mut EpAddr> {
        let peer = Address::from(*to.address);
        if let Some(&Entry::Failed(error)) = self.entries.get(&peer) {
            self.entries.remove(&peer);
            return Err(errno::explain(error));
        }
        match self.entry(peer) {
            Entry::Known(epaddrs) => {
                epaddrs.get_mut(to.context).ok_or_else(|| no_such(peer, to.context))
            }
            _ => Err(Errno::AGAIN.into()),
        }
    }

    fn entry(&mut self, peer: Address) -> &mut Entry {
        let entry = self.entries.entry(peer).or_insert(Entry::Failed(Error::Reset));
        if let Entry::Failed(_) = entry {
            *entry = Entry::Asked(Vec::new());
            self.unsent.insert(peer);
        }
        entry
    }

    /// Starts an operation now, or once its context is known.
    pub(crate) fn submit(
        &mut self,
        to: Peer<'_>,
        operation: Operation,
        context: &mut Context,
        done: &mut Completions<'_>,
    ) -> Result<()> {
        let peer = Address::from(*to.address);
        match self.entry(peer) {
            Entry::Known(epaddrs) => {
                let epaddr =
                    epaddrs.get_mut(to.context).ok_or_else(|| no_such(peer, to.context))?;
                operation.start(epaddr, context, done).map_err(errno::explain)
            }
            Entry::Asked(waiting) if waiting.len() < MAX_WAITING => {
                waiting.push((to.context, operation));
                self.send_queries(context, done);
                Ok(())
            }
            _ => Err(Errno::AGAIN.into()),
        }
    }

    /// Sends the queries that wait. Returns whether any failed.
    pub(crate) fn send_queries(
        &mut self,
        context: &mut Context,
        done: &mut Completions<'_>,
    ) -> bool {
        if self.unsent.is_empty() {
            return false;
        }
        let query = ActiveMessage { handler: Handler::Query as u8, args: [0; 2], payload: &[] };
        let mut failed = false;
        for peer in std::mem::take(&mut self.unsent) {
            match context.request(&mut EpAddr::new(peer), query) {
                Ok(()) => {}
                Err(Error::Busy) => _ = self.unsent.insert(peer),
                Err(error) => {
                    self.forget(peer, error, done);
                    failed = true;
                }
            }
        }
        failed
    }

    pub(crate) fn learn(
        &mut self,
        peer: Address,
        addresses: &[Address],
        context: &mut Context,
        done: &mut Completions<'_>,
    ) {
        let Some(Entry::Asked(waiting)) = self.entries.get_mut(&peer) else { return };
        let mut epaddrs: Vec<_> = addresses.iter().copied().map(EpAddr::new).collect();
        for (index, operation) in waiting.drain(..) {
            match epaddrs.get_mut(index) {
                // Only a full backlog refuses, which `MAX_WAITING` rules out.
                Some(epaddr) => _ = operation.start(epaddr, context, done),
                None => operation.fail(&no_such(peer, index), done),
            }
        }
        self.entries.insert(peer, Entry::Known(epaddrs));
    }

    /// An orderly departure may be that of a recycled connection, so a query that had yet to leave is
    /// still made.
    pub(crate) fn departed(
        &mut self,
        peer: Address,
        loss: Option<Error>,
        done: &mut Completions<'_>,
    ) {
        if loss.is_some() || !self.unsent.contains(&peer) {
            self.forget(peer, loss.unwrap_or(Error::Reset), done);
        }
    }

    /// Drops what is known of a peer that has gone, and fails what waited for it.
    fn forget(&mut self, peer: Address, error: Error, done: &mut Completions<'_>) {
        self.unsent.remove(&peer);
        if let Some(Entry::Asked(waiting)) = self.entries.remove(&peer) {
            if waiting.is_empty() {
                self.entries.insert(peer, Entry::Failed(error));
            }
            let error = errno::explain(error);
            waiting.into_iter().for_each(|(_, operation)| operation.fail(&error, done));
        }
    }

    /// Fails all that waits.
    pub(crate) fn abort(&mut self, done: &mut Completions<'_>) {
        for entry in self.entries.values_mut() {
            if let Entry::Asked(waiting) = entry {
                waiting.drain(..).for_each(|(_, it)| it.fail(&Errno::CANCELED.into(), done));
            }
        }
    }
}
