//! Which way a long message takes over shared memory. Time stands still unless a test moves it.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use crate::engine::Engine;
use crate::link::Links;
use crate::{
    Completions, Config, Disconnect, Envelope, EpAddr, Error, Label, Level, LinkKind, Queue,
    Selector,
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
        let (now, mut config) = (Instant::now(), Config::new(Ipv4Addr::LOCALHOST.into()));
        config.links = vec![LinkKind::Shm];
        let engine = Engine::new(Links::open(&config).unwrap(), &config, now);
        Self { engine, ended: Ended::default(), now }
    }

    fn poll(&mut self) {
        self.engine.housekeep(self.now, &mut self.ended);
        while self.engine.poll(&|| self.now, &mut self.ended) {}
    }

    fn send(&mut self, to: &Self, len: usize) {
        let to = &mut EpAddr::new(to.engine.link().address());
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
fn a_message_within_the_prefix_needs_no_second_call_of_its_sender() {
    let (mut sender, mut receiver) = (Node::open(), Node::open());
    receiver.expect(&mut sender, 20 * KIB);
    for len in [16 * KIB + 1, 128 * KIB] {
        receiver.recv(len);
        sender.send(&receiver, len);
        receiver.poll();
        assert_eq!((receiver.ended.receives.len(), sender.ended.sends), (1, 0));
        receiver.finish(&mut sender, len, len);
    }
    assert_eq!(receiver.cma_bytes(), 0);
}

#[test]
fn a_stream_goes_on_behind_its_prefix() {
    let (mut sender, mut receiver) = (Node::open(), Node::open());
    for len in [20 * KIB, 128 * KIB + 1, 1024 * KIB] {
        receiver.expect(&mut sender, len);
    }
    assert_eq!(receiver.cma_bytes(), 0);
}

#[test]
fn a_prefix_that_finds_no_receive_or_too_little_room_is_sent_again() {
    let (mut sender, mut receiver) = (Node::open(), Node::open());
    for len in [64 * KIB, 300 * KIB] {
        receiver.expect(&mut sender, 20 * KIB);
        sender.send(&receiver, len);
        receiver.poll();
        sender.poll();
        assert_eq!(sender.ended.sends, 0);
        receiver.recv(len);
        receiver.finish(&mut sender, len, len);

        receiver.expect(&mut sender, 20 * KIB);
        receiver.recv(30 * KIB);
        sender.send(&receiver, len);
        receiver.finish(&mut sender, len, 30 * KIB);
    }
    assert_eq!(receiver.cma_bytes(), 0);
}

#[test]
fn a_prefix_that_is_cut_short_ends_though_its_sender_never_falls_silent() {
    let (mut sender, mut receiver) = (Node::open(), Node::open());
    receiver.expect(&mut sender, 20 * KIB);
    for len in [16 * KIB; 28].into_iter().chain([128 * KIB]) {
        receiver.recv(len);
        sender.send(&receiver, len);
    }
    for _ in 0..8 {
        receiver.now += Duration::from_micros(5);
        receiver.poll();
        sender.send(&receiver, 8);
    }
    assert!(receiver.ended.receives.last() == Some(&message(128 * KIB)));
    assert!((1..128 * KIB).contains(&receiver.cma_bytes()));
}

#[test]
fn so_it_does_if_each_of_those_messages_takes_the_last_receive() {
    let (mut sender, mut receiver) = (Node::open(), Node::open());
    receiver.expect(&mut sender, 20 * KIB);
    for len in [16 * KIB; 28].into_iter().chain([128 * KIB]) {
        receiver.recv(len);
        sender.send(&receiver, len);
    }
    for _ in 0..16 {
        receiver.now += Duration::from_micros(5);
        receiver.recv(8);
        sender.send(&receiver, 8);
        receiver.engine.poll(&|| receiver.now, &mut receiver.ended);
    }
    assert!(receiver.ended.receives.contains(&message(128 * KIB)));
}

#[test]
fn senders_that_take_turns_are_read_by_cma_and_one_that_stays_is_streamed() {
    let (mut senders, mut receiver) = ([Node::open(), Node::open()], Node::open());
    for (sender, len) in [(0, 20), (1, 21), (0, 22), (0, 23), (0, 24)] {
        receiver.expect(&mut senders[sender], len * KIB);
    }
    assert_eq!(receiver.cma_bytes(), (21 + 22) * KIB);
}
