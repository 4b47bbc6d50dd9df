//! The real [`Ucm`](crate::ucm::Ucm) over a datagram network that exists only in memory.
//!
//! The [`world`] drives each machine as the verbs link does. Its [`net`] loses, repeats and
//! reorders datagrams, and the [`oracle`] holds each datagram and event to what really happened.

mod all_to_all;
mod cases;
mod history;
mod net;
mod oracle;
mod schedule;
mod world;
