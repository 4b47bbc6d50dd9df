//! The framework's side of an endpoint: it checks each call, and makes an operation of it.
//!
//! A call takes one of two paths. The `try_` functions of [`send`] and [`recv`] are inlined into the
//! entry points, and serve the plain call to a known peer. They decline anything else, every error
//! included. That is then prepared as a [`Transfer`](transfer::Transfer), which can start at once
//! or wait for a trigger.

pub(crate) mod call;
pub(crate) mod probe;
pub(crate) mod recv;
pub(crate) mod rma;
pub(crate) mod send;
pub(crate) mod srx;
pub(crate) mod state;
pub(crate) mod transfer;
