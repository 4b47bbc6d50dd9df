//! A message transport on the model of PSM2.
//!
//! A [`Context`] listens at an [`Address`] and sends to [`EpAddr`]s. It connects on first use,
//! matches messages with receives by tag, and runs the handlers of [`ActiveMessage`]s. Everyone it
//! has sent to or heard from is in its [`PeerList`], and it leaves them all by one of the two paths
//! of [`Disconnect`].
//!
//! Nothing happens in the background: operations move when the owner calls
//! [`progress`](Context::progress), and end in its [`Completions`]. For futures, turn on the
//! `tokio` feature, and see the module `aio`.
//!
//! ```
//! use weft_transport::*;
//!
//! struct Inbox(Option<Vec<u8>>);
//!
//! impl Completions<Vec<u8>, Vec<u8>> for Inbox {
//!     fn sent(&mut self, _: Vec<u8>, result: Result<(), Error>) {
//!         result.expect("the receiver is there");
//!     }
//!
//!     fn received(&mut self, mut buffer: Vec<u8>, result: Result<&Envelope, Error>) {
//!         buffer.truncate(result.expect("the sender is there").len);
//!         self.0 = Some(buffer);
//!     }
//! }
//!
//! let (config, inbox) = (Config::new([127, 0, 0, 1].into()), &mut Inbox(None));
//! let (mut sender, mut receiver) = (Context::open(&config)?, Context::open(&config)?);
//!
//! let (queue, tag) = (Queue::Tagged, 7);
//! receiver.recv(Selector { queue, tag, ignore: 0, source: None }, vec![0; 64], inbox);
//! let to = &mut EpAddr::new(receiver.address());
//! sender.post_send(to, Label { queue, tag, data: None }, b"hello".into(), Level::Inject, inbox)?;
//! while inbox.0.is_none() {
//!     sender.progress(inbox);
//!     receiver.progress(inbox);
//! }
//! assert_eq!(inbox.0.as_deref(), Some(&b"hello"[..]));
//! sender.close(Disconnect::Notify);
//! # Ok::<(), Error>(())
//! ```

mod address;
#[cfg(feature = "aio")]
pub mod aio;
mod buffer;
pub mod cm;
mod config;
mod context;
mod device;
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
#[cfg(feature = "serde")]
mod serialize;
#[cfg(test)]
mod sim;
mod stats;
mod sync;
mod table;
mod throttle;
mod tracked;
#[cfg(any(test, feature = "verbs"))]
mod ucm;
mod wire;

pub use address::{Address, EpAddr};
pub use buffer::{MemoryKind, RecvBuffer, Registration, SendBuffer};
pub use config::{Config, Disconnect, MAX_RAILS, Rail, RdmaDevice, Thresholds};
pub use context::Context;
pub use device::{Allocation, Import, MAX_HANDLE};
pub use error::{Error, Rejected};
pub use link::Inspection;
pub use link::api::MAX_INLINE;
pub use link::handshake::JobKey;
pub use link::interface::{Interface, interfaces};
pub use matching::Claim;
pub use memory::{Access, Lease, MAX_ATOMIC, Memory, Right, Rma, RmaRequest, Target, Window};
pub use message::{Completions, Envelope, Label, Level, Queue, Selector, Sender, Wait};
pub use peer::list::PeerList;
pub use proto::am::{ActiveMessage, Token};
pub use room::Room;
pub use stats::{Counters, LinkKind, Stats};
pub use tracked::Tracked;
pub use wire::{MAX_EAGER, MAX_INJECT};

/// The guide's programs are tests too.
#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../README.md")]
struct Guide;

/// The former name of [`RmaRequest`].
#[deprecated(note = "renamed to `RmaRequest`")]
pub type Visit = RmaRequest;
