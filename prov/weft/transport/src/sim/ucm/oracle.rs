//! What has really happened to each end of each connection, and so what a machine may say and send.

use std::time::Instant;

use zerocopy::little_endian::U32;

use super::net::{Kind, Node, Packet};
use crate::ucm::{Event, Id};

/// Connection `n` has the ends `2n`, which invites, and `2n + 1`. An end's number is also its terms.
pub(super) type End = usize;

pub(super) fn other(end: End) -> End {
    end ^ 1
}

fn invites(end: End) -> bool {
    end.is_multiple_of(2)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its invitation has yet to be read.
    #[default]
    Unopened,
    Opened,
    /// Its QP is connected, and the other may not be.
    Replying,
    Ready,
    Disconnecting,
    Gone(Cause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The driver removed it, or went away.
    Removed,
    Unreachable,
    Disconnected,
    /// Its own disconnect was answered, crossed, had nobody to tell, or reached its deadline.
    Answered,
    Crossed,
    Untold,
    Expired,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record {
    pub(super) node: u32,
    pub(super) id: u32,
    pub(super) phase: Phase,
    pub(super) was_ready: bool,
    had_qp: bool,
    /// The deadline of its disconnect, and whether that has been sent.
    deadline: Option<Instant>,
    told: bool,
    /// Whether its driver is seeking evidence.
    silent: bool,
    /// The requests or replies that it may send before it needs more.
    tries_left: u8,
}

impl Record {
    pub(super) fn is_held(&self) -> bool {
        !matches!(self.phase, Phase::Unopened | Phase::Gone(_))
    }
}

/// One incarnation of a node.
#[derive(Default)]
pub(super) struct Life {
    /// By id. Each incarnation counts from 0, so that an earlier one's datagrams have its ids.
    pub(super) ends: Vec<u32>,
    held: usize,
    replies_owed: usize,
}

#[derive(Default)]
pub(super) struct Oracle {
    pub(super) records: Vec<Record>,
    pub(super) lives: Vec<Life>,
    /// Whether the network has ever lacked a path.
    pub(super) was_cut: bool,
}

impl Oracle {
    /// Returns the end that invites.
    pub(super) fn new_connection(&mut self, from: Node, to: Node) -> End {
        self.records
            .extend([from, to].map(|node| Record { node: node as u32, ..Record::default() }));
        self.records.len() - 2
    }

    pub(super) fn open(&mut self, life: usize, end: End) -> Id {
        let (life, record) = (&mut self.lives[life], &mut self.records[end]);
        (record.id, record.phase) = (life.ends.len() as u32, Phase::Opened);
        record.tries_left = 3;
        life.ends.push(end as u32);
        life.held += 1;
        Id(record.id.into())
    }

    pub(super) fn end(&self, [life, id]: [usize; 2]) -> End {
        self.lives[life].ends[id] as End
    }

    pub(super) fn disconnect(&mut self, end: End, deadline: Instant) {
        let record = &mut self.records[end];
        record.phase = Phase::Disconnecting;
        record.deadline = Some(record.deadline.map_or(deadline, |it| it.min(deadline)));
    }

    pub(super) fn peer_polled(&mut self, end: End) {
        (self.records[end].silent, self.records[end].tries_left) = (false, 1);
    }

    pub(super) fn free(&mut self, life: usize, end: End, cause: Cause) {
        self.records[end].phase = Phase::Gone(cause);
        self.lives[life].held -= 1;
    }

    pub(super) fn sent(&mut self, life: usize, to: Node, packet: &Packet, now: Instant) {
        let (end, kind) = (self.end(packet.from()), packet.kind());
        assert_eq!(self.end(packet.to()), other(end), "{kind:?} is for another connection");
        assert_eq!(self.records[other(end)].node as Node, to, "{kind:?} goes to another node");
        let record = &mut self.records[end];
        if matches!(kind, Kind::Request | Kind::Reply) {
            record.tries_left = record.tries_left.checked_sub(1).expect("a try without evidence");
        }
        let in_turn = match kind {
            Kind::Request => record.phase == Phase::Opened && !invites(end),
            Kind::Reply => record.phase == Phase::Replying,
            Kind::Ready => record.phase == Phase::Ready && !invites(end),
            Kind::Disconnect => {
                let late = record.told && record.deadline <= Some(now);
                record.told = true;
                record.phase == Phase::Disconnecting && !late
            }
            Kind::DisconnectReply => {
                let owed = &mut self.lives[life].replies_owed;
                *owed = owed.checked_sub(1).expect("a reply answers no disconnect");
                !record.is_held()
            }
        };
        assert!(in_turn, "end {end} sent {kind:?} as {record:?}");
    }

    /// Checks that a datagram had the one event that it should, or none. Returns its end if that
    /// is now gone.
    pub(super) fn received(
        &mut self,
        life: usize,
        packet: &Packet,
        event: Option<Event<U32>>,
    ) -> Option<End> {
        let (end, kind) = (self.end(packet.to()), packet.kind());
        self.lives[life].replies_owed += usize::from(kind == Kind::Disconnect);
        let record = &mut self.records[end];
        let (id, terms) = (Id(record.id.into()), U32::new(other(end) as u32));
        let (expected, phase) = match (kind, record.phase) {
            (_, Phase::Gone(_)) => (None, record.phase),
            (Kind::Request, Phase::Opened) => (Some(Event::Requested(id, terms)), Phase::Replying),
            (Kind::Reply, Phase::Opened) => (Some(Event::Replied(id, terms)), Phase::Ready),
            (Kind::Ready, Phase::Replying) => (Some(Event::Ready(id)), Phase::Ready),
            (Kind::Disconnect, Phase::Disconnecting) => {
                (Some(Event::Released(id)), Phase::Gone(Cause::Crossed))
            }
            (Kind::Disconnect, _) => {
                (Some(Event::Disconnected(id)), Phase::Gone(Cause::Disconnected))
            }
            (Kind::DisconnectReply, _) => (Some(Event::Released(id)), Phase::Gone(Cause::Answered)),
            _ => (None, record.phase),
        };
        assert_eq!(event, expected, "end {end} read {kind:?} as {record:?}");
        event?;
        if let Phase::Gone(cause) = phase {
            self.free(life, end, cause);
            return Some(end);
        }
        (record.phase, record.had_qp, record.silent) = (phase, true, false);
        record.was_ready = phase == Phase::Ready;
        assert!(!record.was_ready || self.records[other(end)].had_qp, "end {end} is ready early");
        None
    }

    /// Checks an event that no datagram caused, and returns its end.
    pub(super) fn timed_out(&mut self, life: usize, event: Event<U32>, now: Instant) -> End {
        let (Event::Silent(id) | Event::Unreachable(id) | Event::Released(id)) = event else {
            panic!("{event:?} came from a timer");
        };
        let end = self.end([life, id.0 as usize]);
        let record = &mut self.records[end];
        let asking = if invites(end) { Phase::Replying } else { Phase::Opened };
        let asks = record.phase == asking && !record.silent;
        let leaves = record.phase == Phase::Disconnecting;
        match event {
            Event::Silent(_) if asks && record.tries_left == 0 => record.silent = true,
            Event::Unreachable(_) if asks && record.tries_left > 0 && self.was_cut => {
                self.free(life, end, Cause::Unreachable)
            }
            Event::Released(_) if leaves && invites(end) && !record.had_qp => {
                self.free(life, end, Cause::Untold)
            }
            Event::Released(_) if leaves && record.told && record.deadline <= Some(now) => {
                self.free(life, end, Cause::Expired)
            }
            _ => panic!("end {end} reported {event:?} as {record:?}"),
        }
        end
    }

    /// Checks a machine that has nothing more to do now against the ends that it should hold.
    pub(super) fn audit(
        &self,
        life: usize,
        [connections, timers, replies]: [usize; 3],
        now: Instant,
    ) {
        let life = &self.lives[life];
        assert_eq!((connections, replies, life.replies_owed), (life.held, 0, 0));
        let mut waiting = 0;
        for &end in &life.ends {
            let record = &self.records[end as End];
            waiting += usize::from(match record.phase {
                Phase::Opened => !invites(end as End) && !record.silent,
                Phase::Replying => !record.silent,
                Phase::Disconnecting => {
                    assert!(record.told && record.deadline > Some(now), "end {end} is {record:?}");
                    true
                }
                _ => false,
            });
        }
        assert_eq!(timers, waiting, "each end that awaits an answer has one timer");
    }
}
