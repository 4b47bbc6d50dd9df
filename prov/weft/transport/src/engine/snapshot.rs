//! What an [`Inspection`](crate::Inspection) is told. It is read from the queues when asked for, so
//! the data path keeps nothing for it.

use std::fmt::{Result, Write};

use super::Engine;
use crate::link::api::{Channel, Link};
use crate::proto::backlog::{Backlog, Operation};
use crate::{Address, Label, Queue, RecvBuffer, SendBuffer};

/// How many operations of each queue are shown.
const OLDEST: usize = 16;

const QUEUES: [Queue; 2] = [Queue::Tagged, Queue::Untagged];

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    pub(crate) fn snapshot(&self, address: Address, out: &mut String) -> Result {
        let matcher = &self.rx.matcher;
        let posted: usize = QUEUES.iter().map(|&queue| matcher.receives(queue).count()).sum();
        let (peers, unexpected) = (self.peers().addresses().len(), matcher.unexpected_count());
        writeln!(
            out,
            "endpoint address={address} peer_count={peers} posted={posted} unexpected={unexpected}"
        )?;

        for queue in QUEUES {
            for (selector, buffer) in matcher.receives(queue).take(OLDEST) {
                let peer = selector.source.map_or("any".into(), |source| source.to_string());
                let label = fields(Label { queue, tag: selector.tag, data: None });
                write!(out, "posted peer={peer} bytes={}{label}", buffer.capacity())?;
                match queue {
                    Queue::Tagged => writeln!(out, " ignore={:#x}", selector.ignore)?,
                    Queue::Untagged => writeln!(out)?,
                }
            }
            for message in matcher.arrivals(queue).take(OLDEST) {
                let label = fields(Label { queue, tag: message.tag, data: message.data });
                writeln!(out, "unexpected peer={} bytes={}{label}", message.source, message.len)?;
            }
        }
        self.snapshot_connections(out)
    }

    fn snapshot_connections(&self, out: &mut String) -> Result {
        for (peer, connection) in self.connections.iter() {
            let (io, sends) = (&connection.io, &connection.sends);
            let (link, rendezvous) = (io.channel.kind(), sends.rndv.lengths());
            write!(out, "peer address={peer} link={link}")?;
            write!(out, " sent={} received={}", io.counters.sent, io.counters.received)?;
            writeln!(out, " sending={} backlog={}", rendezvous.len(), sends.backlog().len())?;
            for len in rendezvous.into_iter().take(OLDEST) {
                writeln!(out, "sending peer={peer} bytes={len}")?;
            }
            write_backlog(peer, sends.backlog(), out)?;
        }
        let mut deferred = self.connections.deferred.iter();
        deferred.try_for_each(|(peer, backlog)| write_backlog(peer, backlog, out))
    }
}

fn write_backlog<S: SendBuffer, R>(
    peer: Address,
    backlog: &Backlog<S, R>,
    out: &mut String,
) -> Result {
    backlog.iter().take(OLDEST).try_for_each(|operation| match operation {
        Operation::Send { label, buffer, .. } => {
            writeln!(out, "backlog peer={peer} bytes={}{}", buffer.size(), fields(*label))
        }
        _ => writeln!(out, "backlog peer={peer}"),
    })
}

fn fields(Label { queue, tag, data }: Label) -> String {
    let tag = (queue == Queue::Tagged).then(|| format!(" tag={tag:#x}"));
    tag.into_iter().chain(data.map(|data| format!(" data={data}"))).collect()
}
