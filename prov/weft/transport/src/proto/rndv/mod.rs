//! The rendezvous protocol: a message's bytes stay at the sender until its receive is known.
//!
//! The sender writes RTS, the receiver answers with CTS, and the bytes stream through the channel as
//! `Data` frames, so that both cores copy at once. If the sender is not polling, a local receiver
//! reads the message by CMA instead, from its end until it meets the stream, and then sends `Done`.
//! On a link with RDMA, one RDMA read and `Done` take the place of CTS and the stream.
//!
//! While a local receiver keeps posting its receives in time, the first bytes follow the RTS at
//! once, as an *eager prefix*. A prefix that finds no receive is dropped, and sent again after CTS.

mod receiver;
mod sender;

pub(crate) use self::receiver::{Match, Receiver, StreamPolicy};
pub(crate) use self::sender::Sender;
