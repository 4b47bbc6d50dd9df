//! What a program asks of an endpoint's transmissions, beyond the provider's defaults.

use weft_sys::*;

/// The choices that [`Endpoint::set_service`](crate::Endpoint::set_service) passes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Service {
    /// The differentiated services code point of its traffic class, for its packets. The default is 0.
    pub dscp: u8,
}

impl Service {
    /// The service of a transmit side whose attributes have been negotiated.
    pub(crate) fn of(tx: &fi_tx_attr) -> Self {
        Self { dscp: dscp(tx.tclass).unwrap_or(0) }
    }
}

/// The code point of a traffic class. A label has that of the nearest service class in RFC 4594.
pub(super) fn dscp(class: u32) -> Option<u8> {
    match class {
        FI_TC_UNSPEC | FI_TC_BEST_EFFORT => Some(0),
        FI_TC_SCAVENGER => Some(8),
        FI_TC_BULK_DATA => Some(10),
        FI_TC_LOW_LATENCY => Some(18),
        FI_TC_DEDICATED_ACCESS => Some(32),
        FI_TC_NETWORK_CTRL => Some(48),
        _ => (class & !0x3f == FI_TC_DSCP).then_some(class as u8),
    }
}
