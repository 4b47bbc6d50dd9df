//! Operations that have no connection to wait on, because theirs is being [recycled](super::recycle),
//! or there is no descriptor for it yet.

use hashbrown::HashMap;
use weft_limits::memory;

use super::connect::Connector;
use super::list::Hasher;
use super::table::Connections;
use crate::link::api::Link;
use crate::proto::backlog::{Backlog, Operation};
use crate::proto::rma;
use crate::{Address, Completions, Error, RecvBuffer, SendBuffer};

/// A backlog for each peer. While a peer has one, all its operations join that, which keeps their order.
pub(crate) struct Deferred<S, R>(HashMap<Address, Backlog<S, R>, Hasher>);

impl<S: SendBuffer, R: RecvBuffer> Deferred<S, R> {
    pub(crate) fn new() -> Self {
        Self(HashMap::default())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, peer: Address) -> bool {
        self.0.contains_key(&peer)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Address, &Backlog<S, R>)> {
        self.0.iter().map(|(&peer, backlog)| (peer, backlog))
    }

    /// The backlog of `peer`, which is made if it has none.
    pub(crate) fn backlog(&mut self, peer: Address) -> Result<&mut Backlog<S, R>, Error> {
        memory::ensure()?;
        Ok(self.0.entry(peer).or_insert_with(Backlog::new))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn push(&mut self, peer: Address, operation: Operation<S, R>) -> Result<(), Error> {
        self.backlog(peer)?.push(operation)
    }

    /// Cancels a send that is `wanted`. Returns whether there was one.
    pub(crate) fn cancel(
        &mut self,
        wanted: &impl Fn(&S) -> bool,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let found = self.0.values_mut().find_map(|backlog| backlog.take_send(wanted));
        found.map(|buffer| cq.sent(buffer, Err(Error::Canceled))).is_some()
    }
}

/// Moves each backlog to its peer's connection, if that can be had now, or fails it if that cannot be made.
pub(crate) fn resume<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    connector: &mut Connector,
    cq: &mut impl Completions<S, R>,
) {
    let mut may_connect = true;
    for peer in Vec::from_iter(connections.deferred.0.keys().copied()) {
        let key = match connections.peers.primary(peer) {
            Some(key) => Ok(key),
            None if may_connect => connector.connect(connections, peer),
            None => continue,
        };
        match key {
            Ok(key) => {
                let Some(backlog) = connections.deferred.0.remove(&peer) else { continue };
                match connections.wake(key).filter(|it| !it.is_leaving()) {
                    Some(connection) => connection.append(backlog),
                    None => _ = connections.deferred.0.insert(peer, backlog),
                }
            }
            Err(Error::Busy) => may_connect = false,
            Err(error) => {
                let backlog = connections.deferred.0.remove(&peer).into_iter().flatten();
                backlog.for_each(|operation| fail(operation, error, cq));
            }
        }
    }
}

fn fail<S, R>(operation: Operation<S, R>, error: Error, cq: &mut impl Completions<S, R>) {
    match operation {
        Operation::Send { buffer, .. } => cq.sent(buffer, Err(error)),
        Operation::Rma(request) => rma::complete(request.rma, Err(error), cq),
        Operation::Fence | Operation::Alias(_) | Operation::Striping => {}
    }
}
