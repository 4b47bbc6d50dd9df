//! Messages whose bytes wait at the sender until their receive is known.
//!
//! The sender offers (`Rts`), the receiver clears (`Cts`), and the bytes stream through the channel
//! (`Data`), which keeps both processors copying. If the sender is not polling, a local receiver
//! pulls from the message's end instead, until the two meet, and then says that it is `Done`.
//! Where the link can fetch what the sender exposes, that and `Done` take the place of the stream.
//!
//! While a local receiver has its receives posted in time, the stream's first bytes follow the offer
//! at once, as its *lead*. A lead that finds no receive is dropped, and its bytes travel again.

mod receiver;
mod sender;
#[cfg(all(test, not(loom)))]
mod tests;

pub(super) use self::receiver::{Inbound, Occasion};
pub(super) use self::sender::Outbound;
