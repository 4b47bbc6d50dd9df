//! Shared receive contexts.
//!
//! A provider knows nothing of them. To it, every message of a member endpoint is unexpected. After
//! each poll of a member, the context claims those messages, and matches them in queues of its own.

use std::collections::BTreeSet;
use std::mem;
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use weft_matching::{Pattern, Posted, Unexpected};
use weft_sys::*;

use super::call::Call;
use super::probe::{Found, probe_with};
use super::recv;
use super::state::{EndpointId, EndpointState, MIN_MULTI_RECV};
use crate::completion::multi_recv::MultiRecvs;
use crate::error::{Errno, Error, Result, error};
use crate::hmem::table::Hmem;
use crate::op::buffers::Pool;
use crate::op::message::{Envelope, Filter, Identity, identity};
use crate::op::transfer::RecvOp;
use crate::provider::{ClaimOf, Endpoint, Provider};
use crate::sync::lock;

/// The way to a context's endpoints, which all belong to its worker.
pub(crate) trait Members<P: Provider> {
    fn member(&mut self, id: EndpointId) -> &mut EndpointState<P>;
}

/// For a search that can find only one endpoint's messages.
impl<P: Provider> Members<P> for EndpointState<P> {
    fn member(&mut self, _: EndpointId) -> &mut Self {
        self
    }
}

struct Message<P: Provider> {
    member: EndpointId,
    envelope: Envelope,
    claim: ClaimOf<P>,
}

impl<P: Provider> Message<P> {
    fn is_of(&self, member: Option<EndpointId>) -> bool {
        member.is_none_or(|id| id == self.member)
    }
}

type Messages<P> = Unexpected<Identity, Message<P>>;

/// What a receive matches, and the member whose messages alone it may take, if any.
type Search<'a> = (&'a Pattern<Identity>, Option<EndpointId>);

pub(crate) struct SharedRx<P: Provider> {
    /// Both have an untagged and a tagged queue.
    posted: [Posted<Identity, RecvOp>; 2],
    unexpected: [Messages<P>; 2],
    /// Receives that were posted while no member could look up their source.
    unresolved: Vec<(Filter<'static>, fi_addr_t, RecvOp)>,
    /// Receives that were cancelled while no member had a queue to report that to.
    cancelled: Vec<RecvOp>,
    /// The members that are enabled to receive.
    receivers: BTreeSet<EndpointId>,
    /// The member that has the message which each context has claimed.
    claims: HashMap<usize, EndpointId>,
    pub(crate) multi_recvs: Arc<Mutex<MultiRecvs>>,
    pub(crate) min_multi_recv: usize,
    hmem: Option<Hmem>,
}

impl<P: Provider> SharedRx<P> {
    pub(crate) fn new(hmem: Option<Hmem>) -> Self {
        let (posted, unexpected, unresolved, cancelled, receivers, claims) = Default::default();
        let (multi_recvs, min_multi_recv) =
            (Mutex::new(MultiRecvs::shared()).into(), MIN_MULTI_RECV);
        Self {
            posted,
            unexpected,
            unresolved,
            cancelled,
            receivers,
            claims,
            multi_recvs,
            min_multi_recv,
            hmem,
        }
    }

    pub(crate) fn add_receiver(&mut self, id: EndpointId, endpoint: &mut EndpointState<P>) {
        self.receivers.insert(id);
        self.cancelled.drain(..).for_each(|op| fail(endpoint, op, Errno::CANCELED.into()));
    }

    /// Drops a member that closes, and its messages.
    pub(crate) fn remove(&mut self, id: EndpointId, endpoint: &EndpointState<P>) {
        self.receivers.remove(&id);
        endpoint.claims.keys().for_each(|context| _ = self.claims.remove(context));
        for queue in &mut self.unexpected {
            while queue.take_by_id(id.0, |message| message.member.0).is_some() {}
        }
    }

    /// The oldest member. It looks up sources, and reports what belongs to no endpoint in particular.
    fn first<'a>(&mut self, members: &'a mut impl Members<P>) -> Option<&'a mut EndpointState<P>> {
        let first = members.member(*self.receivers.first()?);
        self.resolve_with(first);
        Some(first)
    }

    /// No message can be waiting for these receives, since there has been no member to take one.
    fn resolve_with(&mut self, endpoint: &mut EndpointState<P>) {
        for (filter, from, op) in mem::take(&mut self.unresolved) {
            match pattern(endpoint, filter, from) {
                Ok(pattern) => self.posted[usize::from(filter.tagged)].push(pattern, op),
                Err(error) => fail(endpoint, op, error),
            }
        }
    }

    /// Matches the messages that a member has taken in. Tells whether there were any.
    pub(crate) fn collect(&mut self, member: EndpointId, endpoint: &mut EndpointState<P>) -> bool {
        let mut any = false;
        for tagged in [false, true] {
            let everything = Filter { tagged, tag: 0, ignore: u64::MAX, source: None };
            // Without memory for a message, it stays with its member.
            while endpoint.receives()
                && self.unexpected[usize::from(tagged)].reserve().is_ok()
                && let Some((claim, envelope)) = endpoint.provider.claim(everything)
            {
                any = true;
                self.resolve_with(endpoint);
                let (queue, source) = (usize::from(tagged), identity(&envelope.source));
                match self.posted[queue].take(envelope.tag, &source, |op| op.carve(envelope.len)) {
                    Some(op) => deliver(endpoint, claim, op),
                    None => {
                        let message = Message { member, envelope, claim };
                        self.unexpected[queue].push(envelope.tag, source, message);
                    }
                }
            }
        }
        any
    }

    pub(crate) fn recv(
        &mut self,
        members: &mut impl Members<P>,
        call: Call<'_>,
        filter: Filter<'static>,
    ) -> Result<()> {
        recv::check_flags::<P>(call, filter)?;
        self.posted[usize::from(filter.tagged)].reserve()?;
        let (mut first, mut fresh) = (self.first(members), Pool::default());
        let pattern = first.as_mut().map(|it| pattern(it, filter, call.peer)).transpose()?;
        // An operation's memory goes back to the pool of an endpoint, so it is taken from one too.
        let pool = first.map_or(&mut fresh, |endpoint| &mut endpoint.bindings.pool);
        let buffers = call.buffers.check(pool, &self.hmem)?;
        let mut op = recv::operation(call, filter, buffers, call.flags & FI_COMPLETION);
        if call.flags & FI_MULTI_RECV != 0 {
            lock(&self.multi_recvs).open(&mut op, self.min_multi_recv, pool)?;
        }
        let queue = usize::from(filter.tagged);
        match pattern {
            Some(pattern) => {
                if let Some(op) =
                    match_unexpected(&mut self.unexpected[queue], members, (&pattern, None), op)
                {
                    self.posted[queue].push(pattern, op);
                }
            }
            None => self.unresolved.push((filter, call.peer, op)),
        }
        Ok(())
    }

    pub(crate) fn probe(
        &mut self,
        members: &mut impl Members<P>,
        call: Call<'_>,
        filter: Filter<'_>,
    ) -> Result<()> {
        let first = self.first(members).ok_or_else(no_member)?;
        let from = if call.flags & FI_PEEK != 0 { call.peer } else { FI_ADDR_UNSPEC };
        let (pattern, messages) = (pattern(first, filter, from)?, &mut self.unexpected[1]);
        let holder = match call.flags & FI_PEEK {
            0 => self.claims.get(&call.context).copied(),
            _ => messages.peek(&pattern).map(|(.., message)| message.member),
        };
        let id = holder.or(self.receivers.first().copied()).ok_or_else(no_member)?;
        let endpoint = members.member(id);
        probe_with(endpoint, call, filter, |_, _, take| find(messages, (&pattern, None), take))?;
        if endpoint.claims.contains_key(&call.context) {
            self.claims.insert(call.context, id);
        } else if call.flags & FI_PEEK == 0 {
            self.claims.remove(&call.context);
        }
        Ok(())
    }

    pub(crate) fn cancel(&mut self, members: &mut impl Members<P>, context: usize) {
        let first = self.first(members);
        let cancel =
            |queue: &mut Posted<_, RecvOp>| queue.cancel(context as u64, |op| op.context as u64);
        let op = self.posted.iter_mut().find_map(cancel).or_else(|| {
            let at = self.unresolved.iter().position(|(.., op)| op.context == context)?;
            Some(self.unresolved.remove(at).2)
        });
        match (op, first) {
            (Some(op), Some(first)) => fail(first, op, Errno::CANCELED.into()),
            (op, _) => self.cancelled.extend(op),
        }
    }

    /// Matches a receive that was posted to a member itself with the messages that the context has
    /// claimed from that member. Returns it if it is still to be posted.
    pub(crate) fn recv_at_member(
        &mut self,
        (id, endpoint): (EndpointId, &mut EndpointState<P>),
        (filter, from): (Filter<'_>, fi_addr_t),
        op: RecvOp,
    ) -> Option<RecvOp> {
        // Posting it reports a bad source.
        let Ok(pattern) = pattern(endpoint, filter, from) else { return Some(op) };
        let messages = &mut self.unexpected[usize::from(filter.tagged)];
        match_unexpected(messages, endpoint, (&pattern, Some(id)), op)
    }

    /// The same for a probe.
    pub(crate) fn probe_at_member(
        &mut self,
        (id, endpoint): (EndpointId, &mut EndpointState<P>),
        call: Call<'_>,
        filter: Filter<'_>,
    ) -> Result<()> {
        probe_with(endpoint, call, filter, |_, Filter { tag, ignore, source, .. }, take| {
            let pattern = Pattern { tag, ignore, source: source.map(|it| identity(it.address)) };
            find(&mut self.unexpected[1], (&pattern, Some(id)), take)
        })
    }
}

fn no_member() -> Error {
    error!(OPBADSTATE, "no enabled endpoint is bound to the shared context")
}

fn pattern<P: Provider>(
    endpoint: &mut EndpointState<P>,
    Filter { tag, ignore, .. }: Filter<'_>,
    from: fi_addr_t,
) -> Result<Pattern<Identity>> {
    let source = endpoint.resolve_source(from)?.map(|peer| identity(&peer.address));
    Ok(Pattern { tag, ignore, source })
}

fn find<P: Provider>(
    messages: &mut Messages<P>,
    (pattern, only): Search<'_>,
    take: bool,
) -> Found<P> {
    match take {
        true => messages
            .take_where(pattern, |it| it.is_of(only))
            .map(|(.., it)| (it.envelope, Some(it.claim))),
        false => {
            messages.peek_where(pattern, |it| it.is_of(only)).map(|(.., it)| (it.envelope, None))
        }
    }
}

/// Gives `op` the oldest message that matches, or as many as a multi-receive buffer takes. Returns it
/// if it still has room.
fn match_unexpected<P: Provider>(
    messages: &mut Messages<P>,
    members: &mut impl Members<P>,
    (pattern, only): Search<'_>,
    mut op: RecvOp,
) -> Option<RecvOp> {
    while let Some((.., Message { member, envelope, claim })) =
        messages.take_where(pattern, |it| it.is_of(only))
    {
        let Some(piece) = op.carve(envelope.len) else {
            deliver(members.member(member), claim, op);
            return None;
        };
        deliver(members.member(member), claim, piece);
    }
    Some(op)
}

fn deliver<P: Provider>(endpoint: &mut EndpointState<P>, claim: ClaimOf<P>, mut op: RecvOp) {
    let (provider, mut done) = endpoint.split();
    if u64::from(op.flags) & FI_TRIGGER == 0 {
        op.flags |= done.bindings.rx.completion_flag as u32;
    }
    // It is never refused.
    _ = done.lend(FI_RECV, op, |op, done| {
        provider.recv_claimed(claim, op, done);
        Ok(())
    });
}

fn fail<P: Provider>(endpoint: &mut EndpointState<P>, mut op: RecvOp, error: Error) {
    let (_, mut done) = endpoint.split();
    op.buffers.lend(&mut done.bindings.rx.loans);
    done.recv_failed(op, error);
}
