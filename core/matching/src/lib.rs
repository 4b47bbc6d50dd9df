//! Tag matching: [`Posted`] receives wait for messages, and [`Unexpected`] messages for receives.
//!
//! The oldest match always wins. Both queues try their oldest entry first, which is all that most
//! programs need, and scan while they are short. A long queue is searched through a hash index. The
//! search builds that index, so a program that matches in order never pays for it.
//!
//! The type `A` names the source of a message.

#![forbid(unsafe_code)]

mod fifo;
mod index;
mod pattern;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub use pattern::Pattern;
pub use posted::Posted;
pub use unexpected::Unexpected;
