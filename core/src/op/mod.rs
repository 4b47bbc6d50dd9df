//! What the framework hands to a provider: operations, their buffers, and their headers.

pub(crate) mod buffers;
pub(crate) mod cm;
pub(crate) mod iov;
pub(crate) mod loan;
pub(crate) mod message;
pub(crate) mod rma;
pub(crate) mod transfer;
