//! Messages whose instructions callgrind counts.
//!
//! One thread drives both ends, so no poll waits for a peer, and the count does not depend on how
//! the two are scheduled.

use anyhow::Result;
use weft_client::Error;
use weft_client::sys::FI_EAGAIN;

use super::buffer::Buffer;
use super::domain::Domain;
use super::endpoint::Endpoint;
use crate::callgrind;
use crate::protocol::Setup;

/// Passes windows back and forth between two domains, and marks the start and the end.
pub(super) fn run(provider: &str, setup: Setup, window: usize, messages: usize) -> Result<()> {
    let open = || Endpoint::open(&Domain::open(provider, setup)?);
    let (mut sender, mut receiver) = (&mut open()?, &mut open()?);
    sender.insert(&receiver.name()?)?;
    receiver.insert(&sender.name()?)?;
    connect(sender, receiver)?;
    connect(receiver, sender)?;

    let (outgoing, incoming) = (Buffer::leak(8, 1), Buffer::leak(8, 0));
    // The first pass warms up, and the second is counted.
    for _ in 0..2 {
        for _ in 0..messages / window {
            (0..window).try_for_each(|_| receiver.receive(incoming, receiver.peers[0], 0))?;
            (0..window).try_for_each(|_| sender.send(outgoing, sender.peers[0], 0))?;
            receiver.wait(0)?;
            std::mem::swap(&mut sender, &mut receiver);
        }
        callgrind::mark();
    }
    Ok(())
}

/// A first send may need both sides to poll, which `Endpoint::send` would not do.
fn connect(sender: &mut Endpoint, receiver: &mut Endpoint) -> Result<()> {
    receiver.receive(Buffer::empty(), receiver.peers[0], 0)?;
    let mut is_sent = false;
    while receiver.pending > 0 {
        is_sent = is_sent
            || match sender.raw.tinject(&[], sender.peers[0], 0) {
                Err(Error(FI_EAGAIN)) => false,
                result => result.map(|()| true)?,
            };
        sender.poll()?;
        receiver.poll()?;
    }
    Ok(())
}
