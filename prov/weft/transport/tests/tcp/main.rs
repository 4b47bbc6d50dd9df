//! The TCP link through the transport's own API, on loopback. What needs a network to cut is in
//! `fabtests/net`.

mod bad_peers;
mod choice;
mod close;
mod log;
mod node;
mod rails;
mod traffic;
