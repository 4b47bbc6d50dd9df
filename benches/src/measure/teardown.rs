//! Closing, and the death of a peer.

use anyhow::Context;

use crate::Options;
use crate::contest::Trial;
use crate::crew::Crew;
use crate::options::{PeerState, name};
use crate::protocol::Request;
use crate::report::{Metric, Scale, Unit};

/// Rank 0 has traded a message with each peer. It has not polled since they entered their state.
pub(crate) fn close(options: &Options, peers: usize, state: PeerState) -> Trial<'_> {
    let metrics = ["endpoint", "all objects"].map(|what| {
        Metric::new(format!("{what}, peers {}", name(state)), Unit::Milliseconds).with_worst()
    });
    Trial::new(Scale::Peers(peers), metrics, move |contestant| {
        let mut crew = Crew::new(options, contestant).start(peers)?;
        match state {
            PeerState::Polling => drop(crew.ask(1..peers + 1, &Request::Poll)?),
            PeerState::Idle => {}
            PeerState::Dead => crew.kill(1..peers + 1)?,
        }
        let figures = crew.ask(0..1, &Request::Close).context("in close")?;
        crew.finish().map(|()| figures)
    })
    .max_rounds(if peers > 100 { 3 } else { usize::MAX })
}

pub(crate) fn kill(options: &Options) -> Trial<'_> {
    let metric = Metric::new("until a send fails", Unit::Milliseconds).with_worst();
    Trial::new(None, [metric], |contestant| {
        let mut crew = Crew::new(options, contestant).start(1)?;
        let figures = crew.ask(0..1, &Request::Kill { pid: crew.pid(1) })?;
        crew.finish().map(|()| figures)
    })
}
