//! The TCP link through the transport's own API, on loopback. What needs a network to cut is in
//! `fabtests/net`.

mod choice;
mod close;
mod log;
mod node;
mod strangers;
mod traffic;
