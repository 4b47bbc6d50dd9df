//! A port: the framework's side of an endpoint, with its bindings and options. A scalable endpoint has
//! one for each index. It has nothing to do with the port of an address.

use hashbrown::HashMap;
use weft_sys::*;

use crate::completions::{Outlet, UNBOUND};
use crate::error::{ensure, ensure_flags, error};
use crate::state::EndpointOf;
use crate::work::Trigger;
use crate::{Endpoint, Envelope, Error, Provider, Result};

/// A provider's endpoint, and what the program has set on it.
pub(crate) struct Port<P: Provider> {
    pub(crate) endpoint: EndpointOf<P>,
    pub(crate) outlet: Outlet,
    pub(crate) tx: Side,
    pub(crate) rx: Side,
    pub(crate) caps: u64,
    /// Whether it makes progress.
    pub(crate) enabled: bool,
    /// The sides that have been enabled. Those of a scalable endpoint are enabled one by one.
    pub(crate) open: u64,
    /// The sides of a scalable endpoint's port that the program has a context for.
    pub(crate) contexts: u64,
    pub(crate) max_msg_size: usize,
    pub(crate) min_multi_recv: usize,
    /// The messages that `FI_CLAIM` has set aside, by context.
    pub(crate) claims: HashMap<usize, (<EndpointOf<P> as Endpoint>::Claim, Envelope)>,
}

/// One direction of an endpoint.
pub(crate) struct Side {
    /// The key of the address vector, but [`UNBOUND`] until this side is enabled: looking it up is
    /// the data path's only check of the state.
    pub(crate) av: usize,
    /// `FI_COMPLETION`, unless completions are selective.
    implied: u64,
}

impl Side {
    pub(crate) const CLOSED: Self = Self { av: UNBOUND, implied: FI_COMPLETION };

    /// The flags of an operation, from those of its call. Deferred work has only those.
    #[inline(always)]
    pub(crate) fn flags(&self, given: u64, trigger: Option<Trigger>) -> u64 {
        if trigger.is_some_and(|it| it.deferred.is_some()) { given } else { given | self.implied }
    }
}

/// The default of `FI_OPT_MIN_MULTI_RECV`.
pub(crate) const MIN_MULTI_RECV: usize = 64;

/// Both sides of an endpoint.
pub(crate) const BOTH: u64 = FI_TRANSMIT | FI_RECV;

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
    pub(crate) fn new(endpoint: EndpointOf<P>, caps: u64) -> Self {
        Self {
            endpoint,
            outlet: Outlet::new(caps),
            tx: Side::CLOSED,
            rx: Side::CLOSED,
            caps,
            enabled: false,
            open: 0,
            contexts: 0,
            max_msg_size: P::CAPABILITIES.max_msg_size,
            min_multi_recv: MIN_MULTI_RECV,
            claims: HashMap::new(),
        }
    }

    pub(crate) fn ensure_disabled(&self, sides: u64) -> Result<()> {
        ensure!(self.open & sides == 0, OPBADSTATE, "the endpoint is already enabled");
        Ok(())
    }

    /// Checks that `side` is enabled, and that the endpoint has all of `caps`.
    #[inline(always)]
    pub(crate) fn ensure_open(&self, side: u64, caps: u64, verb: &'static str) -> Result<()> {
        if self.open & side == 0 || self.caps & caps != caps {
            return Err(not_ready(self.open & side != 0, verb));
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn receives(&self) -> bool {
        self.rx.av != UNBOUND
    }

    #[inline(always)]
    pub(crate) fn ensure_receiving(&self) -> Result<()> {
        if !self.receives() {
            return Err(not_ready(self.open & FI_RECV != 0, "receive"));
        }
        Ok(())
    }

    pub(crate) fn bind_av(&mut self, av: usize) -> Result<()> {
        self.ensure_disabled(BOTH)?;
        ensure!(self.outlet.av == UNBOUND, INVAL, "the endpoint already has an address vector");
        self.outlet.av = av;
        Ok(())
    }

    pub(crate) fn bind_cq(&mut self, cq: usize, flags: u64) -> Result<()> {
        self.ensure_disabled(flags)?;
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

    pub(crate) fn enable(&mut self, sides: u64) -> Result<()> {
        let Outlet { av, tx_cq, rx_cq, .. } = self.outlet;
        let transmits = sides & FI_TRANSMIT != 0 && self.caps & (FI_SEND | FI_READ | FI_WRITE) != 0;
        ensure!(
            !transmits || tx_cq != UNBOUND,
            NOCQ,
            "no completion queue is bound for FI_TRANSMIT"
        );
        // Open MPI enables a receive context without one, to be the target of RMA alone.
        let receives = sides == BOTH && self.caps & FI_RECV != 0;
        ensure!(!receives || rx_cq != UNBOUND, NOCQ, "no completion queue is bound for FI_RECV");
        ensure!(av != UNBOUND, NOAV, "no address vector is bound");
        self.open |= sides;
        let usable = self.open & self.caps;
        self.tx.av = if usable & FI_SEND != 0 { av } else { UNBOUND };
        self.rx.av = if usable & FI_RECV != 0 && rx_cq != UNBOUND { av } else { UNBOUND };
        self.enabled = true;
        Ok(())
    }

    /// The value of an option that is a size.
    pub(crate) fn size_option(&self, name: i32) -> Option<usize> {
        let limits = P::CAPABILITIES;
        match name {
            FI_OPT_MIN_MULTI_RECV => Some(self.min_multi_recv),
            FI_OPT_CM_DATA_SIZE => Some(limits.cm_data_size),
            FI_OPT_TX_SIZE | FI_OPT_RX_SIZE => Some(limits.queue_size),
            FI_OPT_MAX_MSG_SIZE | FI_OPT_MAX_TAGGED_SIZE | FI_OPT_MAX_RMA_SIZE => {
                Some(self.max_msg_size)
            }
            FI_OPT_MAX_ATOMIC_SIZE => Some(limits.max_atomic_size),
            FI_OPT_INJECT_MSG_SIZE..=FI_OPT_INJECT_ATOMIC_SIZE => Some(limits.inject_size),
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
