//! The framework's side of an endpoint: its bindings, defaults and options.

use hashbrown::HashMap;
use weft_sys::*;

use crate::completions::{Outlet, UNBOUND};
use crate::error::{ensure, error};
use crate::state::EndpointOf;
use crate::{Endpoint, Envelope, Error, Provider, Result};

/// A provider's endpoint, and what the program has set on it.
pub(crate) struct Port<P: Provider> {
    pub(crate) endpoint: EndpointOf<P>,
    pub(crate) outlet: Outlet,
    pub(crate) tx: Side,
    pub(crate) rx: Side,
    pub(crate) caps: u64,
    pub(crate) enabled: bool,
    pub(crate) min_multi_recv: usize,
    /// The messages that `FI_CLAIM` has set aside, by context.
    pub(crate) claims: HashMap<usize, (<EndpointOf<P> as Endpoint>::Claim, Envelope)>,
}

/// One direction of an endpoint.
pub(crate) struct Side {
    /// The key of the address vector, but [`UNBOUND`] until this side is enabled: looking it up is
    /// the data path's only check of the state.
    pub(crate) av: usize,
    op_flags: u64,
    /// `FI_COMPLETION`, unless completions are selective.
    implied: u64,
}

impl Side {
    fn new(op_flags: u64) -> Self {
        Self { av: UNBOUND, op_flags, implied: FI_COMPLETION }
    }

    /// The flags of an operation, from those of its call if that takes any.
    #[inline(always)]
    pub(crate) fn flags(&self, given: Option<u64>) -> u64 {
        given.unwrap_or(self.op_flags) | self.implied
    }
}

/// Why a side that is not enabled refuses a transfer.
#[cold]
pub(crate) fn not_ready(enabled: bool, verb: &'static str) -> Error {
    if enabled {
        error!(OPNOTSUPP, "the endpoint was not opened to {verb}")
    } else {
        error!(OPBADSTATE, "the endpoint must be enabled before it can {verb}")
    }
}

impl<P: Provider> Port<P> {
    pub(crate) fn new(endpoint: EndpointOf<P>, caps: u64, tx_flags: u64, rx_flags: u64) -> Self {
        Self {
            endpoint,
            outlet: Outlet::new(caps & FI_SOURCE != 0),
            tx: Side::new(tx_flags),
            rx: Side::new(rx_flags),
            caps,
            enabled: false,
            min_multi_recv: 64,
            claims: HashMap::new(),
        }
    }

    pub(crate) fn ensure_disabled(&self) -> Result<()> {
        ensure!(!self.enabled, OPBADSTATE, "the endpoint is already enabled");
        Ok(())
    }

    pub(crate) fn bind_av(&mut self, av: usize) -> Result<()> {
        self.ensure_disabled()?;
        ensure!(self.outlet.av == UNBOUND, INVAL, "the endpoint already has an address vector");
        self.outlet.av = av;
        Ok(())
    }

    pub(crate) fn bind_cq(&mut self, cq: usize, flags: u64) -> Result<()> {
        self.ensure_disabled()?;
        ensure_flags(flags, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        let directed = flags & (FI_TRANSMIT | FI_RECV) != 0;
        ensure!(directed, BADFLAGS, "a completion queue is bound for FI_TRANSMIT, FI_RECV or both");
        let mut sides = [
            (FI_TRANSMIT, &mut self.outlet.tx_cq, &mut self.tx),
            (FI_RECV, &mut self.outlet.rx_cq, &mut self.rx),
        ];
        let taken = sides.iter().any(|(bit, bound, _)| flags & bit != 0 && **bound != UNBOUND);
        ensure!(!taken, INVAL, "the endpoint already has a completion queue for that direction");
        for (_, bound, side) in sides.iter_mut().filter(|(bit, ..)| flags & bit != 0) {
            **bound = cq;
            side.implied = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    /// No endpoint has remote memory access, so a counter of that stays at 0. MPICH binds one anyway.
    pub(crate) fn bind_counter(&mut self, counter: usize, flags: u64) -> Result<()> {
        self.ensure_disabled()?;
        let rma = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        ensure_flags(flags, FI_SEND | FI_RECV | rma)?;
        let Outlet { tx_counter, rx_counter, .. } = &mut self.outlet;
        let mut sides = [(FI_SEND, tx_counter), (FI_RECV, rx_counter)];
        let taken = sides.iter().any(|(bit, bound)| flags & bit != 0 && **bound != UNBOUND);
        ensure!(!taken, INVAL, "the endpoint already has a counter for that direction");
        for (_, bound) in sides.iter_mut().filter(|(bit, _)| flags & bit != 0) {
            **bound = counter;
        }
        Ok(())
    }

    pub(crate) fn enable(&mut self) -> Result<()> {
        let Outlet { av, tx_cq, rx_cq, .. } = self.outlet;
        let (sends, receives) = (self.caps & FI_SEND != 0, self.caps & FI_RECV != 0);
        ensure!(!sends || tx_cq != UNBOUND, NOCQ, "no completion queue is bound for FI_TRANSMIT");
        ensure!(!receives || rx_cq != UNBOUND, NOCQ, "no completion queue is bound for FI_RECV");
        ensure!(av != UNBOUND, NOAV, "no address vector is bound");
        self.tx.av = if sends { av } else { UNBOUND };
        self.rx.av = if receives { av } else { UNBOUND };
        self.enabled = true;
        Ok(())
    }

    /// `FI_GETOPSFLAG`, for the direction that `flags` names.
    pub(crate) fn op_flags(&mut self, flags: u64) -> Result<u64> {
        Ok(self.side(flags)?.0.op_flags)
    }

    /// `FI_SETOPSFLAG`, for the direction that `flags` names.
    pub(crate) fn set_op_flags(&mut self, flags: u64) -> Result<()> {
        let (side, supported) = self.side(flags)?;
        let flags = flags & !(FI_TRANSMIT | FI_RECV);
        ensure_flags(flags, supported)?;
        side.op_flags = flags;
        Ok(())
    }

    fn side(&mut self, flags: u64) -> Result<(&mut Side, u64)> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&mut self.tx, P::CAPABILITIES.tx_op_flags())),
            FI_RECV => Ok((&mut self.rx, P::CAPABILITIES.rx_op_flags())),
            _ => Err(error!(INVAL, "the flags must name one of FI_TRANSMIT and FI_RECV")),
        }
    }

    /// The value of an option that is a size.
    pub(crate) fn size_option(&self, name: i32) -> Option<usize> {
        let limits = P::CAPABILITIES;
        match name {
            FI_OPT_MIN_MULTI_RECV => Some(self.min_multi_recv),
            FI_OPT_TX_SIZE | FI_OPT_RX_SIZE => Some(limits.queue_size),
            FI_OPT_MAX_MSG_SIZE | FI_OPT_MAX_TAGGED_SIZE => Some(limits.max_msg_size),
            FI_OPT_INJECT_MSG_SIZE | FI_OPT_INJECT_TAGGED_SIZE => Some(limits.inject_size),
            _ => None,
        }
    }

    /// Sets an option that is a size. A limit is fixed, and accepts the promise to stay below it.
    pub(crate) fn set_size_option(&mut self, name: i32, value: usize) -> Result<()> {
        if name == FI_OPT_MIN_MULTI_RECV {
            self.min_multi_recv = value;
        }
        let limit = self.size_option(name).unwrap_or(0);
        ensure!(value <= limit, INVAL, "option {name} is {value}, but can be at most {limit}");
        Ok(())
    }
}

#[inline(always)]
pub(crate) fn ensure_flags(flags: u64, supported: u64) -> Result<()> {
    let others = flags & !supported;
    ensure!(others == 0, BADFLAGS, "the flags {others:#x} are not supported here");
    Ok(())
}
