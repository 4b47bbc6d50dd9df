//! The rendezvous protocol: a message's bytes stay at the sender until its receive is known.
//!
//! The sender writes RTS, which says where the bytes are if the receiver can reach them. The receiver
//! then chooses one way, by the link:
//!
//! - By [CMA](super::cma), it copies them at once, with the sender's help, and answers `Done`.
//! - By RDMA, it reads them, and answers `Done` when the read has finished.
//! - If the sender has several rails, it [pulls](super::stripe) them in pieces, and answers `Done`.
//! - Otherwise, or if those cannot start, it answers CTS, and they stream as `Data` frames.

mod cancel;
mod receiver;
mod sender;

pub(crate) use self::cancel::on_cancel;
pub(crate) use self::receiver::{Match, Receiver};
pub(crate) use self::sender::Sender;
