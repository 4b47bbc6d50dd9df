//! The initiator's side of remote memory access.

use weft_sys::*;

use crate::atomic::Atomic;
use crate::error::{ensure, ensure_flags};
use crate::op::Lent;
use crate::port::Port;
use crate::state::State;
use crate::transfer::{Call, ensure_carried, ensure_fits, ensure_injectable};
use crate::work::{Transfer, Trigger};
use crate::{Provider, RecvOp, Result, SendOp};

/// A place in a peer's memory. A provider carries it to the peer as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The key of the region.
    pub key: u64,
    /// The place within it.
    pub offset: u64,
}

/// An operation on a peer's memory, which ends once it has taken effect.
///
/// Its [`SendOp`] ends as a send does, and then its [`RecvOp`] in
/// [`Completions::fetched`](crate::Completions::fetched).
#[derive(Debug)]
pub enum Rma {
    /// Copies to the target.
    Write {
        /// The bytes.
        op: SendOp,
        /// Remote CQ data.
        data: Option<u64>,
    },
    /// Copies from the target.
    Read {
        /// It is filled.
        op: RecvOp,
    },
    /// Has the target call [`Completions::atomic`](crate::Completions::atomic).
    Atomic {
        /// Which operation, on which datatype.
        code: u32,
        /// Its input.
        operands: SendOp,
        /// Room for its output.
        result: Option<RecvOp>,
        /// Remote CQ data.
        data: Option<u64>,
    },
}

/// What a call on remote memory has besides its [`Call`].
#[derive(Clone, Copy)]
pub(crate) struct Remote<'a> {
    pub(crate) verb: Verb<'a>,
    pub(crate) target: Target,
    /// The bytes at the target, for a call that gives them.
    pub(crate) room: Option<usize>,
    pub(crate) data: Option<u64>,
    /// Whether it is one of the inject calls, which leave no entry and must not wait in a queue.
    pub(crate) inject: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Verb<'a> {
    Write,
    Read,
    /// With the room for its result, if it fetches. The lengths have been checked.
    Atomic(Atomic, Option<Lent<'a>>),
}

impl<P: Provider> State<P> {
    #[inline(always)]
    pub(crate) fn rma(
        &mut self,
        key: usize,
        call: Call<'_>,
        remote: Remote<'_>,
        trigger: Option<Trigger>,
    ) -> Result<()> {
        let Remote { verb, target, room, data, inject } = remote;
        let port = &mut self.ports[key];
        let kind = match verb {
            Verb::Write => FI_RMA | FI_WRITE,
            Verb::Read => FI_RMA | FI_READ,
            Verb::Atomic(_, None) => FI_ATOMIC | FI_WRITE,
            Verb::Atomic(_, Some(_)) => FI_ATOMIC | FI_READ,
        };
        port.ensure_open(FI_TRANSMIT, kind, "access memory in that way")?;
        let idle = FI_MORE | FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_REMOTE_CQ_DATA;
        ensure_flags(call.flags, P::CAPABILITIES.tx_flags() | idle)?;
        ensure_carried::<P>(data)?;

        let Port { outlet, tx, max_msg_size, .. } = port;
        let report = if inject { 0 } else { tx.flags(call.flags, trigger) & FI_COMPLETION };
        let (context, flags) = (call.context, kind | report);
        let mut buffers = call.buffers.check(&mut outlet.pool)?;
        let len = buffers.len();
        ensure_fits(len, *max_msg_size)?;
        ensure!(room.is_none_or(|room| len <= room), INVAL, "rma_iov is shorter than {len} bytes");
        if call.flags & FI_INJECT != 0 && !matches!(verb, Verb::Read) {
            let arrays =
                if let Verb::Atomic(atomic, _) = verb { atomic.inputs().max(1) } else { 1 };
            ensure_injectable::<P>(len / arrays)?;
            buffers = buffers.copied(&mut outlet.pool);
        }
        let fetch = |buffers| RecvOp { buffers, context, tag: 0, flags: flags as u32, account: 0 };
        let rma = match verb {
            Verb::Write => Rma::Write { op: SendOp { buffers, context, flags }, data },
            Verb::Read => Rma::Read { op: fetch(buffers) },
            Verb::Atomic(atomic, result) => {
                let result = result.map(|lent| lent.check(&mut outlet.pool)).transpose()?;
                // The operation ends with its result, so the operands have no event of their own.
                let flags = if result.is_some() { 0 } else { flags };
                let operands = SendOp { buffers, context, flags };
                Rma::Atomic { code: atomic.code(), operands, result: result.map(fetch), data }
            }
        };
        self.submit(key, call, Transfer::Rma { target, rma, inject }, trigger)
    }
}
