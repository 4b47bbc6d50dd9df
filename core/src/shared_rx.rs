//! Shared receive contexts. Their receives wait here, and claim the unexpected messages of the
//! endpoints that are bound to them.

use std::collections::VecDeque;

use weft_sys::*;

use crate::error::error;
use crate::multi_recv::Owner;
use crate::op::Pool;
use crate::port::{MIN_MULTI_RECV, Port};
use crate::state::State;
use crate::transfer::{Call, is_special_recv, receive, source};
use crate::{Completions, Endpoint, Errno, Filter, Provider, RecvOp, Result};

#[derive(Debug)]
pub(crate) struct SharedRx {
    /// The untagged and the tagged receives, oldest first.
    posted: [VecDeque<Posted>; 2],
    /// The keys of the ports that are bound to it.
    pub(crate) members: Vec<usize>,
    pub(crate) min_multi_recv: usize,
}

#[derive(Debug)]
struct Posted {
    filter: Filter<'static>,
    from: fi_addr_t,
    op: RecvOp,
}

impl SharedRx {
    pub(crate) fn new() -> Self {
        let (posted, members) = Default::default();
        Self { posted, members, min_multi_recv: MIN_MULTI_RECV }
    }
}

impl<P: Provider> State<P> {
    /// Whether `port` is bound to a shared receive context.
    pub(crate) fn shares_receives(&self, port: usize) -> bool {
        self.shared.iter().any(|(_, shared)| shared.members.contains(&port))
    }

    /// The members that can receive. The first reports what belongs to no endpoint in particular.
    fn receivers(&self, shared: usize) -> impl Iterator<Item = usize> {
        self.shared[shared].members.iter().copied().filter(|&key| self.ports[key].receives())
    }

    fn reporter(&self, shared: usize) -> Result<usize> {
        let none = || error!(OPBADSTATE, "no enabled endpoint is bound to the shared context");
        self.receivers(shared).next().ok_or_else(none)
    }

    pub(crate) fn recv_shared(
        &mut self,
        key: usize,
        call: Call<'_>,
        filter: Filter<'static>,
    ) -> Result<()> {
        let special = is_special_recv::<P>(call.flags, filter.tagged)?;
        if filter.tagged && special {
            return self.probe_shared(key, call, filter);
        }
        // A spill goes back to the endpoint that ends its operation, so it is taken from one too.
        let (first, mut fresh) = (self.receivers(key).next(), Pool::default());
        let pool = match first.map(|port| &mut self.ports[port]) {
            Some(port) => source(port, &self.avs, call.peer).map(|_| &mut port.outlet.pool)?,
            None => &mut fresh,
        };
        let shared = &mut self.shared[key];
        let mut op = receive(call.buffers.check(pool)?, call.context, filter, call.flags);
        if special {
            self.sinks.ledger.open(&mut op, Owner::Shared(key), shared.min_multi_recv, pool)?;
        }
        shared.posted[usize::from(filter.tagged)].push_back(Posted { filter, from: call.peer, op });
        self.has_chores = true;
        self.match_shared();
        Ok(())
    }

    fn probe_shared(&mut self, key: usize, call: Call<'_>, filter: Filter<'_>) -> Result<()> {
        self.progress();
        let Self { shared, ports, avs, .. } = self;
        let holder = shared[key].members.iter().copied().find(|&member| {
            let port = &mut ports[member];
            if call.flags & FI_PEEK == 0 {
                return port.claims.contains_key(&call.context);
            }
            let source = port.receives().then(|| source(port, avs, call.peer).ok()).flatten();
            source.is_some_and(|source| port.endpoint.peek(Filter { source, ..filter }).is_some())
        });
        let port = holder.map_or_else(|| self.reporter(key), Ok)?;
        self.look(port, call, filter)
    }

    /// Gives each receive the oldest message that it matches. Tells whether any had one.
    pub(crate) fn match_shared(&mut self) -> bool {
        let Self { shared, ports, sinks, avs, .. } = self;
        let mut matched = false;
        for (_, SharedRx { posted, members, .. }) in shared {
            for &member in &*members {
                let port = &mut ports[member];
                for (tagged, posted) in [false, true].into_iter().zip(&mut *posted) {
                    let any = Filter { tagged, tag: 0, ignore: u64::MAX, source: None };
                    let mut next = 0;
                    while let Some(Posted { filter, from, op }) = posted.get_mut(next)
                        && port.receives()
                        && port.endpoint.peek(any).is_some()
                    {
                        let filter =
                            source(port, avs, *from).map(|source| Filter { source, ..*filter });
                        let Some((claim, envelope)) =
                            filter.ok().and_then(|it| port.endpoint.claim(it))
                        else {
                            next += 1;
                            continue;
                        };
                        let piece = op.carve(envelope.len);
                        let Some(mut op) = piece.or_else(|| Some(posted.remove(next)?.op)) else {
                            break;
                        };
                        let Port { endpoint, outlet, rx, .. } = port;
                        op.flags |= rx.flags(0, None) as u32;
                        outlet.hold(FI_RECV, 1);
                        endpoint.recv_claimed(claim, op, &mut Completions { outlet, sinks, avs });
                        matched = true;
                    }
                }
            }
            // So that a busy endpoint does not take every receive.
            if matched && !members.is_empty() {
                members.rotate_left(1);
            }
        }
        matched
    }

    pub(crate) fn cancel_shared(&mut self, key: usize, context: usize) -> Result<()> {
        let port = self.reporter(key)?;
        let posted = self.shared[key].posted.iter_mut().find_map(|posted| {
            posted.remove(posted.iter().position(|it| it.op.context == context)?)
        });
        if let Some(Posted { op, .. }) = posted {
            let mut done = self.done(port);
            done.outlet.hold(FI_RECV, 1);
            done.recv_failed(op, Errno::CANCELED.into());
        }
        Ok(())
    }

    pub(crate) fn close_shared(&mut self, key: usize) {
        self.shared.remove(key);
        self.sinks.ledger.close(Owner::Shared(key));
    }
}
