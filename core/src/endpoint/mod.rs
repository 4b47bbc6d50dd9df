//! The framework's side of an endpoint: it checks each call, and makes an operation of it.
//!
//! A call takes the first of these paths that does not decline it:
//!
//! 1. `try_inject` and `try_recv` go straight to the provider's own fast path, and make no calls.
//! 2. The `_plain` functions serve one buffer, for a peer that the endpoint has used before.
//! 3. Anything else, every error included, is prepared as a [`Transfer`](transfer::Transfer), which
//!    can start at once or wait for a trigger.

pub(crate) mod call;
pub(crate) mod limits;
pub(crate) mod probe;
pub(crate) mod recv;
pub(crate) mod rma;
pub(crate) mod segments;
pub(crate) mod send;
pub(crate) mod srx;
pub(crate) mod state;
pub(crate) mod transfer;
