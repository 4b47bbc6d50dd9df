//! Closing, and the death of a peer.

use anyhow::Context;

use crate::Options;
use crate::benchmark::Trial;
use crate::options::{PeerState, name};
use crate::protocol::Request;
use crate::report::{Metric, Scale, Unit};
use crate::workers::Workers;

/// Rank 0 has traded a message with each peer. It has not polled since they entered their state.
pub(crate) fn close(options: &Options, peers: usize, state: PeerState) -> Trial<'_> {
    let metrics = ["endpoint", "all objects"].map(|what| {
        Metric::new(format!("{what}, peers {}", name(state)), Unit::Milliseconds).with_worst()
    });
    Trial::new(Scale::Peers(peers), metrics, move |provider| {
        let mut workers = Workers::new(options, provider).start(peers)?;
        match state {
            PeerState::Polling => drop(workers.ask(1..peers + 1, &Request::Poll)?),
            PeerState::Idle => {}
            PeerState::Dead => workers.kill(1..peers + 1)?,
        }
        workers.finish_with(&Request::Close).context("in close")
    })
    .max_rounds(if peers > 100 { 3 } else { 5 })
}

pub(crate) fn kill(options: &Options) -> Trial<'_> {
    let metric = Metric::new("until a send fails", Unit::Milliseconds).with_worst();
    Trial::new(None, [metric], |provider| {
        let workers = Workers::new(options, provider).start(1)?;
        let pid = workers.pid(1);
        workers.finish_with(&Request::Kill { pid })
    })
}
