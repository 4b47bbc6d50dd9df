//! The async API, on tokio and on an executor that a seed directs.

mod seeded;
mod tasks;

use std::net::Ipv4Addr;

use weft_transport::{Config, LinkKind};

const LINKS: [LinkKind; 2] = [LinkKind::Shm, LinkKind::Tcp];

/// One for each protocol: inline, injected, eager and rendezvous.
const SIZES: [usize; 4] = [8, 1000, 10_000, 300_000];

fn config(link: LinkKind) -> Config {
    let mut config = Config::new(Ipv4Addr::LOCALHOST.into());
    config.links = vec![link];
    config
}

/// Bytes that start with `number`, and all depend on it.
fn payload(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = number.to_le_bytes().repeat(len.div_ceil(8));
    bytes.iter_mut().step_by(1021).enumerate().skip(1).for_each(|(at, byte)| *byte ^= at as u8);
    bytes.truncate(len);
    bytes
}
