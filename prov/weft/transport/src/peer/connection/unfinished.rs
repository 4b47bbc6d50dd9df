//! The operations that outlive their connection.

use crate::proto::rma;
use crate::{Completions, Envelope, Error, Rma};

/// The buffers that a connection leaves. A device may reach them until the channel is detached.
pub(crate) struct Unfinished<S, R> {
    pub(super) sends: Vec<S>,
    pub(super) rmas: Vec<Rma<S, R>>,
    pub(super) receives: Vec<R>,
    /// The receives whose completions waited for one of those.
    pub(super) whole: Vec<(R, Envelope)>,
}

impl<S, R> Unfinished<S, R> {
    /// Fails the operations. Returns whether this side had initiated any of them.
    pub(in crate::peer) fn fail(self, error: Error, cq: &mut impl Completions<S, R>) -> bool {
        let initiated = !self.sends.is_empty() || !self.rmas.is_empty();
        self.sends.into_iter().for_each(|buffer| cq.sent(buffer, Err(error)));
        self.rmas.into_iter().for_each(|operation| rma::complete(operation, Err(error), cq));
        self.receives.into_iter().for_each(|buffer| cq.received(buffer, Err(error)));
        self.whole.into_iter().for_each(|(buffer, envelope)| cq.received(buffer, Ok(&envelope)));
        initiated
    }
}
