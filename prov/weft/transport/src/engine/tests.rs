//! Which way a long message takes over shared memory.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use crate::engine::Engine;
use crate::link::Links;
use crate::{
    Address, Completions, Config, Disconnect, Envelope, EpAddr, Error, Label, Level, LinkKind,
    Queue, Rma, Selector, Target, Thresholds,
};

const KIB: usize = 1 << 10;

#[derive(Default)]
struct Ended {
    sends: usize,
    receives: Vec<Vec<u8>>,
}

impl Completions<Vec<u8>, Vec<u8>> for Ended {
    fn sent(&mut self, _: Vec<u8>, result: Result<(), Error>) {
        result.unwrap();
        self.sends += 1;
    }

    fn received(&mut self, buffer: Vec<u8>, result: Result<&Envelope, Error>) {
        result.unwrap();
        self.receives.push(buffer);
    }
}

struct Node {
    engine: Engine<Links, Vec<u8>, Vec<u8>>,
    ended: Ended,
    now: Instant,
}

fn message(len: usize) -> Vec<u8> {
    (0..len).map(|n| ((n + len) % 251) as u8).collect()
}

impl Node {
    fn open() -> Self {
        Self::with(|_| {})
    }

    fn with(change: fn(&mut Thresholds)) -> Self {
        let (now, mut config) = (Instant::now(), Config::new(Ipv4Addr::LOCALHOST.into()));
        config.links = vec![LinkKind::Shm];
        change(&mut config.thresholds);
        let engine = Engine::new(Links::open(&config).unwrap(), &config, now);
        Self { engine, ended: Ended::default(), now }
    }

    fn poll(&mut self) {
        self.engine.housekeep(self.now, &mut self.ended);
        while self.engine.poll(&|| self.now, &mut self.ended) {}
    }

    fn send(&mut self, to: &Self, len: usize) {
        self.send_to(to.engine.link().address(), len);
    }

    fn send_to(&mut self, to: Address, len: usize) {
        let to = &mut EpAddr::new(to);
        let label = Label { queue: Queue::Untagged, tag: 0, data: None };
        self.engine.send(to, label, message(len), Level::Inject, &mut self.ended).unwrap();
    }

    fn recv(&mut self, room: usize) {
        let any = Selector { queue: Queue::Untagged, tag: 0, ignore: 0, source: None };
        self.engine.recv(any, vec![0; room], &mut self.ended);
    }

    /// Polls both sides until a message of `len` bytes has ended on both, in as much `room`.
    fn finish(&mut self, sender: &mut Self, len: usize, room: usize) {
        for _ in 0..8 {
            self.poll();
            sender.poll();
        }
        assert_eq!(std::mem::take(&mut sender.ended.sends), 1);
        assert!(std::mem::take(&mut self.ended.receives) == [&message(len)[..room]]);
    }

    /// Takes a message whose receive is posted in time.
    fn expect(&mut self, sender: &mut Self, len: usize) {
        self.recv(len);
        sender.send(self, len);
        self.finish(sender, len, len);
    }

    fn cma_bytes(mut self) -> usize {
        self.engine.close(Disconnect::Force)[&LinkKind::Shm].pulled_bytes as usize
    }
}

#[test]
fn a_long_message_needs_no_second_call_of_its_sender() {
    let (mut sender, mut receiver) = (Node::open(), Node::open());
    for len in [16 * KIB + 1, 5000 * KIB] {
        receiver.recv(len);
        sender.send(&receiver, len);
        receiver.poll();
        assert_eq!((receiver.ended.receives.len(), sender.ended.sends), (1, 0));
        receiver.finish(&mut sender, len, len);
    }
    assert_eq!(receiver.cma_bytes(), 5016 * KIB + 1);
}

#[test]
fn requests_for_help_do_not_fill_the_ring_of_a_sender_that_computes() {
    let (mut sender, mut receiver) = (Node::open(), Node::open());
    for _ in 0..250 {
        receiver.recv(64 * KIB);
        sender.send(&receiver, 64 * KIB);
    }
    receiver.poll();
    assert_eq!(receiver.ended.receives.len(), 250);
}

#[test]
fn a_side_that_forbids_cma_gets_and_sends_streams() {
    let mut nodes = [Node::open(), Node::with(|it| it.cma = false)];
    for _ in 0..2 {
        let [sender, receiver] = &mut nodes;
        receiver.expect(sender, 300 * KIB);
        nodes.reverse();
    }
    assert_eq!(nodes.map(Node::cma_bytes), [0, 0]);
}

#[test]
fn the_senders_thresholds_choose_the_way() {
    let mut sender = Node::with(|it| (it.max_eager, it.min_cma) = (KIB, 8 * KIB));
    let mut receiver = Node::open();
    for (len, eager) in [(KIB, true), (KIB + 1, false), (8 * KIB - 1, false), (8 * KIB, false)] {
        sender.send(&receiver, len);
        assert_eq!(sender.ended.sends, usize::from(eager));
        receiver.recv(len);
        receiver.finish(&mut sender, len, len);
    }
    assert_eq!(receiver.cma_bytes(), 8 * KIB);
}

#[test]
fn a_message_to_oneself_goes_straight_to_its_receive_unless_it_would_overtake() {
    let mut node = Node::open();
    let address = node.engine.link().address();
    for len in [KIB, 300 * KIB] {
        node.recv(len);
        node.send_to(address, len);
        assert!(node.ended.receives.pop() == Some(message(len)));
    }
    (0..2).for_each(|_| node.recv(KIB));
    [8, KIB].into_iter().for_each(|len| node.send_to(address, len));
    assert_eq!(node.ended.receives.len(), 0);
    node.poll();
    assert!(node.ended.receives[0][..8] == message(8) && node.ended.receives[1] == message(KIB));
    assert_eq!((node.ended.sends, node.cma_bytes()), (4, 0));
}

#[test]
fn an_access_that_stays_unread_rings_the_doorbell_of_a_target_that_has_not_parked() {
    let (mut initiator, mut target) = (Node::open(), Node::open());
    target.expect(&mut initiator, 8);
    let to = &mut EpAddr::new(target.engine.link().address());
    let write = Rma::Write { buffer: message(8), data: None };
    initiator.engine.rma(to, Target { key: 0, offset: 0 }, write, &mut initiator.ended).unwrap();
    let rung = [0, 10, 20].map(|micros| {
        initiator.now += Duration::from_micros(micros);
        initiator.poll();
        let doorbell = target.engine.link().doorbell().unwrap();
        poll(&mut [PollFd::new(&doorbell, PollFlags::IN)], Some(&Default::default())) == Ok(1)
    });
    assert_eq!(rung, [false, false, true]);
}
