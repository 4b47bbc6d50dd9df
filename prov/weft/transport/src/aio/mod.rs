//! Async messaging: tagged messages, calls and remote memory, between processes and between hosts.
//!
//! An [`Endpoint`] is a handle of one [`Context`](crate::Context). Its [`Driver`] makes the progress,
//! and needs only a waker and one descriptor, so any executor can run it. With the `tokio` feature,
//! `Endpoint::open` spawns it.
//!
//! ```
//! # #[cfg(feature = "tokio")]
//! # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
//! use weft_transport::{Config, aio::{Endpoint, Error}};
//!
//! let config = Config::new([127, 0, 0, 1].into());
//! let (server, client) = (Endpoint::open(&config)?, Endpoint::open(&config)?);
//! let address = server.address();
//! tokio::spawn(async move {
//!     let mut request = server.accept().await?;
//!     let body = request.body().await?;
//!     request.reply(body.to_ascii_uppercase()).await?;
//!     Ok::<(), Error>(())
//! });
//! let (reply, _) = client.call(address, 0, "hello").await?;
//! assert_eq!(reply, b"HELLO");
//! # Ok::<(), Error>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Operations own their buffers, and give them back with the result, or in a [`Failed`]. An operation
//! starts when it is first polled, and its future may be dropped or forgotten at any time:
//!
//! | Dropped | Effect |
//! |---|---|
//! | A send, a reply or a remote access | It goes on, and its buffer is freed when it ends. |
//! | A receive or an accept | The message that it had matched goes to the next one, in its order. |
//! | A call | The request goes on, and the reply is discarded. |

mod buffer;
mod departure;
mod driver;
mod endpoint;
mod error;
mod inbox;
mod message;
mod region;
mod rpc;
mod slots;
mod state;
#[cfg(feature = "tokio")]
mod tokio;
mod transfers;

pub use self::buffer::Buffer;
pub use self::departure::{Departure, Departures};
pub use self::driver::Driver;
pub use self::endpoint::Endpoint;
pub use self::error::{Error, Failed};
pub use self::message::{Filter, Message};
pub use self::region::{ParseKeyError, Region, RegionKey, Rights};
pub use self::rpc::Request;
