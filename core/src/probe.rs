//! Probes: tagged receives with `FI_PEEK`, `FI_CLAIM` or `FI_DISCARD`.

use weft_sys::*;

use crate::error::{ensure, error};
use crate::state::State;
use crate::transfer::{Call, receive, source};
use crate::{Completions, Endpoint, Filter, Provider, Result};

impl<P: Provider> State<P> {
    /// Runs one, after making progress if it is a peek.
    #[inline(never)]
    pub(crate) fn probe(&mut self, key: usize, call: Call<'_>, filter: Filter<'_>) -> Result<()> {
        if call.flags & FI_PEEK != 0 {
            let (endpoint, mut done) = self.endpoint(key);
            endpoint.progress(&mut done);
        }
        self.look(key, call, filter)
    }

    /// Runs one among the messages that have arrived.
    pub(crate) fn look(&mut self, key: usize, call: Call<'_>, filter: Filter<'_>) -> Result<()> {
        let flags = self.ports[key].rx.flags(call.flags, None);
        let [peek, claim, discard] = [FI_PEEK, FI_CLAIM, FI_DISCARD].map(|bit| flags & bit != 0);
        let context = call.context;
        ensure!(
            !discard || peek != claim,
            BADFLAGS,
            "FI_DISCARD needs one of FI_PEEK and FI_CLAIM"
        );
        ensure!(!claim || context != 0, INVAL, "FI_CLAIM needs a context");
        let Self { ports, sinks, avs, .. } = self;
        let port = &mut ports[key];

        // A claim is known by its context alone: Open MPI passes any address.
        if !peek {
            let buffers =
                (!discard).then(|| call.buffers.check(&mut port.outlet.pool)).transpose()?;
            let unknown = || error!(INVAL, "no message was claimed with context {context:#x}");
            let (claimed, envelope) = port.claims.remove(&context).ok_or_else(unknown)?;
            let done = &mut Completions { outlet: &mut port.outlet, sinks, avs };
            if let Some(buffers) = buffers {
                done.outlet.hold(FI_RECV, 1);
                port.endpoint.recv_claimed(claimed, receive(buffers, context, filter, flags), done);
            } else {
                port.endpoint.discard(claimed, done);
                done.peeked(context, filter.tag, Some(envelope));
            }
            return Ok(());
        }

        let taken = claim && port.claims.contains_key(&context);
        ensure!(!taken, INVAL, "context {context:#x} has already claimed a message");
        let filter = Filter { source: source(port, avs, call.peer)?, ..filter };
        let done = &mut Completions { outlet: &mut port.outlet, sinks, avs };
        let found = if claim || discard {
            port.endpoint.claim(filter).map(|(claimed, envelope)| {
                if discard {
                    port.endpoint.discard(claimed, done);
                } else {
                    port.claims.insert(context, (claimed, envelope));
                }
                envelope
            })
        } else {
            port.endpoint.peek(filter)
        };
        done.peeked(context, filter.tag, found);
        Ok(())
    }
}
