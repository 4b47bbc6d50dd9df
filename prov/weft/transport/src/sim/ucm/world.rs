//! Endpoints that drive their machines as the verbs link does.
//!
//! A connection has a socket until both its ends are ready. That is reliable, but only a program
//! that polls reads it. Afterwards the only evidence of a peer is whether its QP answers a probe.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::net::{Faults, LEN, Net, Node, Packet};
use super::oracle::{Cause, End, Life, Oracle, Phase, other};
use crate::ucm::{Event, Id, Invitation, Output, Ucm};

pub(super) const JOB_KEY: &[u8] = b"the job's key";

/// The time that one round of all nodes takes.
pub(super) const ROUND: Duration = Duration::from_micros(50);

/// A world that takes more rounds than this to come to rest never will.
const MAX_ROUNDS: usize = 2000;

/// What a node does, or what is done to it. A number picks one of the ends that it holds.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Invite(Node),
    /// Reads all that has come, and sends up to that many datagrams.
    Progress(usize),
    /// Waits for the answer up to that long, as the next does.
    Disconnect(usize, Duration),
    CloseByNotify(Duration),
    /// A forced close, or a death.
    Vanish,
    /// Gives a connection up, as when its QP cannot be connected.
    Remove(usize),
    /// Probes each of its connected QPs.
    Probe,
    Restart,
    Compute(bool),
    /// Whether datagrams fail to reach it.
    Cut(bool),
    /// It receives a damaged copy of a datagram that is on the wire.
    Damaged,
    Carry(usize),
    Wait(Duration),
}

enum Frame {
    Invitation(Invitation<U32>),
    Ping,
    Pong,
    HangUp,
}

struct Endpoint {
    ucm: Ucm<U32, U32>,
    life: usize,
    sockets: VecDeque<(End, Frame)>,
    computing: bool,
    closing: bool,
}

pub(super) struct World {
    endpoints: Vec<Option<Endpoint>>,
    pub(super) net: Net,
    pub(super) oracle: Oracle,
    pub(super) now: Instant,
    /// The damaged datagrams that were dropped.
    pub(super) dropped: u64,
}

impl World {
    pub(super) fn new(nodes: usize, faults: Faults, seed: u64) -> Self {
        let mut world = Self {
            endpoints: (0..nodes).map(|_| None).collect(),
            net: Net::new(nodes, faults, seed),
            oracle: Oracle::default(),
            now: Instant::now(),
            dropped: 0,
        };
        (0..nodes).for_each(|node| world.act(node, Action::Restart));
        world
    }

    pub(super) fn act(&mut self, node: Node, action: Action) {
        match (action, &mut self.endpoints[node]) {
            (Action::Carry(count), _) => self.net.carry(count),
            (Action::Wait(time), _) => self.now += time,
            (Action::Cut(cut), _) => {
                self.net.cut[node] = cut;
                self.oracle.was_cut |= cut;
            }
            (Action::Restart, None) => self.start(node),
            (Action::Vanish, Some(_)) => self.vanish(node),
            (Action::Compute(computing), Some(it)) => it.computing = computing && !it.closing,
            (_, None | Some(Endpoint { computing: true, .. })) | (Action::Restart, _) => {}
            (Action::Progress(room), _) => self.progress(node, room),
            (Action::Probe, _) => self.probe(node),
            (Action::Damaged, _) => self.receive_damaged(node),
            (_, Some(Endpoint { closing: true, .. })) => {}
            (Action::Invite(to), _) => self.invite(node, to),
            (Action::Remove(pick), _) => {
                self.pick(node, pick).into_iter().for_each(|it| self.remove(it))
            }
            (Action::Disconnect(pick, patience), _) => {
                self.pick(node, pick).into_iter().for_each(|end| self.disconnect(end, patience));
            }
            (Action::CloseByNotify(patience), Some(it)) => {
                it.closing = true;
                self.held(node).into_iter().for_each(|end| self.disconnect(end, patience));
            }
        }
    }

    /// Gives each node a turn.
    pub(super) fn round(&mut self) {
        for node in 0..self.endpoints.len() {
            self.act(node, Action::Progress(usize::MAX));
            self.net.carry(usize::MAX);
        }
        self.now += ROUND;
    }

    /// Runs until nothing more will happen, and sleeps only as long as the machines ask.
    pub(super) fn settle(&mut self) {
        for _ in 0..MAX_ROUNDS {
            self.round();
            let soonest = (0..self.endpoints.len()).filter_map(|node| self.timeout(node)).min();
            match soonest {
                _ if !self.net.wire.is_empty() => {}
                Some(time) => self.now += time,
                None => return,
            }
        }
        panic!("the world does not come to rest");
    }

    /// Lets all poll until they are at rest. Then each connection must be ready at both ends, or,
    /// after a probe, gone at both.
    pub(super) fn conclude(&mut self) {
        for action in [Action::Compute(false), Action::Probe] {
            (0..self.endpoints.len()).for_each(|node| self.act(node, action));
            self.settle();
        }
        for pair in self.oracle.records.chunks(2) {
            let ready = pair.iter().all(|it| it.phase == Phase::Ready);
            assert!(ready || !pair.iter().any(|it| it.is_held()), "{pair:?} is left");
        }
    }

    /// How soon a node has work, unless it computes.
    pub(super) fn timeout(&self, node: Node) -> Option<Duration> {
        let it = self.endpoints[node].as_ref().filter(|it| !it.computing)?;
        let has_input = !it.sockets.is_empty() || !self.net.queues[node].is_empty();
        if has_input { Some(Duration::ZERO) } else { it.ucm.timeout(self.now) }
    }

    /// What its machine holds, or `None` if it has closed.
    pub(super) fn footprint(&self, node: Node) -> Option<[usize; 3]> {
        self.endpoints[node].as_ref().map(|it| it.ucm.footprint())
    }

    pub(super) fn phases(&self) -> Vec<Phase> {
        self.oracle.records.iter().map(|record| record.phase).collect()
    }

    fn endpoint(&mut self, node: Node) -> &mut Endpoint {
        self.endpoints[node].as_mut().expect("it is open")
    }

    fn locate(&self, end: End) -> (Node, Id) {
        let record = &self.oracle.records[end];
        (record.node as Node, Id(record.id.into()))
    }

    fn held(&mut self, node: Node) -> Vec<End> {
        let life = self.endpoint(node).life;
        let ends = self.oracle.lives[life].ends.iter().map(|&end| end as End);
        ends.filter(|&end| self.oracle.records[end].is_held()).collect()
    }

    fn pick(&mut self, node: Node, pick: usize) -> Option<End> {
        let held = self.held(node);
        Some(held[pick.checked_rem(held.len())?])
    }

    fn start(&mut self, node: Node) {
        let life = self.oracle.lives.len();
        self.oracle.lives.push(Life::default());
        self.net.queues[node].clear();
        let (ucm, sockets) =
            (Ucm::new(U32::new(node as u32), life as u64, JOB_KEY), VecDeque::new());
        self.endpoints[node] =
            Some(Endpoint { ucm, life, sockets, computing: false, closing: false });
    }

    fn vanish(&mut self, node: Node) {
        let held = self.held(node);
        let Endpoint { life, sockets, .. } = self.endpoints[node].take().expect("it is open");
        self.net.queues[node] = VecDeque::new();
        for end in held {
            self.oracle.free(life, end, Cause::Removed);
            self.hang_up(end);
        }
        let unread = sockets.into_iter().filter(|(_, frame)| matches!(frame, Frame::Invitation(_)));
        unread.for_each(|(end, _)| self.hang_up(end));
    }

    fn invite(&mut self, node: Node, to: Node) {
        if self.endpoints[to].is_some() {
            let (end, life) = (self.oracle.new_connection(node, to), self.endpoint(node).life);
            let id = self.oracle.open(life, end);
            let invitation = self.endpoint(node).ucm.invite(id, U32::new(end as u32));
            self.write(end, Frame::Invitation(invitation));
        }
    }

    fn disconnect(&mut self, end: End, patience: Duration) {
        let ((node, id), now) = (self.locate(end), self.now);
        self.endpoint(node).ucm.disconnect(id, now, now + patience);
        self.oracle.disconnect(end, now + patience);
    }

    fn remove(&mut self, end: End) {
        let (node, id) = self.locate(end);
        let endpoint = self.endpoint(node);
        endpoint.ucm.remove(id);
        let life = endpoint.life;
        self.oracle.free(life, end, Cause::Removed);
        self.hang_up(end);
    }

    /// A peer's device answers for as long as it has the QP, whatever its program does.
    fn probe(&mut self, node: Node) {
        self.read_datagrams(node);
        for end in self.held(node) {
            let records = &self.oracle.records;
            if records[end].was_ready && !records[other(end)].is_held() {
                self.remove(end);
            }
        }
    }

    fn write(&mut self, from: End, frame: Frame) {
        let (node, _) = self.locate(other(from));
        if let Some(peer) = &mut self.endpoints[node] {
            peer.sockets.push_back((other(from), frame));
        }
    }

    fn hang_up(&mut self, end: End) {
        if ![end, other(end)].iter().all(|&end| self.oracle.records[end].was_ready) {
            self.write(end, Frame::HangUp);
        }
    }

    fn progress(&mut self, node: Node, room: usize) {
        self.read_datagrams(node);
        for (end, frame) in mem::take(&mut self.endpoint(node).sockets) {
            self.read_frame(end, frame);
        }
        let (life, now, sent) = (self.endpoint(node).life, self.now, self.net.sent);
        while self.net.sent - sent < room as u64 {
            match self.endpoint(node).ucm.poll(now) {
                Some(Output::Send(to, datagram)) => {
                    let packet = Packet(datagram.as_bytes().try_into().unwrap());
                    self.oracle.sent(life, to.get() as Node, &packet, now);
                    self.net.send(to.get() as Node, packet);
                }
                Some(Output::Event(event)) => {
                    let end = self.oracle.timed_out(life, event, now);
                    match event {
                        Event::Silent(_) => self.write(end, Frame::Ping),
                        _ => self.hang_up(end),
                    }
                }
                None => return self.finish_progress(node),
            }
        }
    }

    fn finish_progress(&mut self, node: Node) {
        let Endpoint { ucm, life, closing, .. } =
            self.endpoints[node].as_ref().expect("it is open");
        self.oracle.audit(*life, ucm.footprint(), self.now);
        assert_ne!(ucm.timeout(self.now), Some(Duration::ZERO), "its driver would spin");
        if *closing && ucm.timeout(self.now).is_none() {
            assert_eq!(ucm.footprint(), [0; 3], "a close has left something");
            self.vanish(node);
        }
    }

    fn read_frame(&mut self, end: End, frame: Frame) {
        let ((node, id), now) = (self.locate(end), self.now);
        let Endpoint { life, closing, .. } = *self.endpoint(node);
        match frame {
            Frame::Invitation(_) if closing => self.hang_up(end),
            Frame::Invitation(invitation) => {
                let id = self.oracle.open(life, end);
                self.endpoint(node).ucm.request(id, &invitation, U32::new(end as u32), now);
            }
            _ if !self.oracle.records[end].is_held() => {}
            Frame::Ping => self.write(end, Frame::Pong),
            Frame::Pong => {
                self.oracle.peer_polled(end);
                self.endpoint(node).ucm.peer_polled(id, now);
            }
            Frame::HangUp => self.remove(end),
        }
    }

    fn read_datagrams(&mut self, node: Node) {
        let (life, now) = (self.endpoint(node).life, self.now);
        for packet in mem::take(&mut self.net.queues[node]) {
            let event = self.endpoint(node).ucm.receive(&packet.0, now).expect("it is sound");
            if let Some(gone) = self.oracle.received(life, &packet, event) {
                self.hang_up(gone);
            }
        }
    }

    fn receive_damaged(&mut self, node: Node) {
        let Some(&(_, mut packet)) = self.net.wire.iter().find(|&&(to, _)| to == node) else {
            return;
        };
        let (rng, now) = (&mut self.net.rng, self.now);
        let len = if rng.bool() { LEN } else { rng.usize(..LEN) };
        packet.0[rng.usize(..LEN)] ^= rng.u8(1..);
        assert!(self.endpoint(node).ucm.receive(&packet.0[..len], now).is_err());
        self.dropped += 1;
    }
}
