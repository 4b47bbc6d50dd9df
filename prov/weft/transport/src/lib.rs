//! A message transport on the model of PSM2.
//!
//! A [`Context`] listens at an [`Address`] and sends to [`EpAddr`]s. It connects on first use,
//! matches messages with receives by tag, and runs the handlers of [`ActiveMessage`]s. Everyone it
//! has sent to or heard from is in its [`PeerList`], and it leaves them all by one of the two paths
//! of [`Disconnect`].
//!
//! Nothing happens in the background: operations move when the owner calls
//! [`progress`](Context::progress), and end in its [`Completions`].

mod address;
mod buffer;
pub mod cm;
mod config;
mod context;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod link;
mod memory;
mod message;
mod pace;
mod protocol;
#[cfg(test)]
mod sim;
mod stats;
mod sync;
mod table;
mod throttle;

pub use address::{Address, EpAddr};
pub use buffer::{RecvBuffer, SendBuffer};
pub use config::{Config, Disconnect, RdmaDevice};
pub use context::Context;
pub use error::Error;
pub use link::handshake::JobKey;
pub use link::interface::{Interface, interfaces};
pub use memory::{Access, MAX_ATOMIC, Memory, Rma, Target, Visit};
pub use message::{Completions, Envelope, Label, Level, Queue, Selector, Wait};
pub use protocol::am::{ActiveMessage, Token};
pub use protocol::mailbox::Claim;
pub use protocol::peers::PeerList;
pub use protocol::wire::{MAX_EAGER, MAX_INJECT};
pub use stats::{Counters, LinkKind, Stats};
