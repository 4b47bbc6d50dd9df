//! The provider's own active messages, and the events that they become.
//!
//! A handler runs in the middle of the context's progress, and cannot use the context. So it only
//! queues an [`Event`], which the endpoint acts on afterwards.

use weft_transport::{Address, Error};

/// The indices of the handlers.
#[repr(u8)]
pub(crate) enum Handler {
    /// Asks a scalable endpoint where its receive contexts are.
    Query,
    /// The reply to that.
    Contexts,
}

pub(crate) enum Event {
    Contexts(Address, Vec<Address>),
    Departed(Address, Option<Error>),
}
