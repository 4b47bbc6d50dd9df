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
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod link;
mod matching;
mod memory;
mod message;
mod outline;
mod peer;
mod poll_throttle;
mod proto;
mod room;
#[cfg(test)]
mod sim;
mod stats;
mod sync;
mod table;
mod throttle;
mod tracked;
mod wire;

pub use address::{Address, EpAddr};
pub use buffer::{MemoryKind, RecvBuffer, Registration, SendBuffer};
pub use config::{Config, Disconnect, RdmaDevice, Thresholds};
pub use context::Context;
pub use error::{Error, Rejected};
pub use link::Inspection;
pub use link::api::MAX_INLINE;
pub use link::handshake::JobKey;
pub use link::interface::{Interface, interfaces};
pub use matching::Claim;
pub use memory::{Access, MAX_ATOMIC, Memory, Rma, RmaRequest, Target};
pub use message::{Completions, Envelope, Label, Level, Queue, Selector, Sender, Wait};
pub use peer::list::PeerList;
pub use proto::am::{ActiveMessage, Token};
pub use room::Room;
pub use stats::{Counters, LinkKind, Stats};
pub use tracked::Tracked;
pub use wire::{MAX_EAGER, MAX_INJECT};

/// The former name of [`RmaRequest`].
#[deprecated(note = "renamed to `RmaRequest`")]
pub type Visit = RmaRequest;
