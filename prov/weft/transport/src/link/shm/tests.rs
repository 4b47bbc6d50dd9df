//! Whatever a peer does to the memory that it shares costs that peer alone.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::layout::{CLOSED, CURSOR, DATA_SIZE, MAX_PAYLOAD, SLOT_HEADER, SLOTS};
use super::segment::{self, Arena, RING_SIZE, Ring};
use super::socket::UnixSocket;
use super::{ShmChannel, presence};
use crate::link::Links;
use crate::link::api::{Channel, End, Link};
use crate::link::channel::AnyChannel;
use crate::link::handshake::refusal_byte;
use crate::link::listener::ListenSocket;
use crate::table::Key;
use crate::wire::{Header, MAX_EAGER, Opcode};
use crate::{
    Address, Completions, Config, Context, Disconnect, Envelope, EpAddr, Error, Label, Level,
    LinkKind, Queue, Selector,
};

const LABEL: Label = Label { queue: Queue::Untagged, tag: 0, data: None };

/// How each operation ended, with its buffer.
type Ended = Vec<Result<Vec<u8>, Error>>;

impl Completions<Vec<u8>, Vec<u8>> for Ended {
    fn sent(&mut self, buffer: Vec<u8>, result: Result<(), Error>) {
        self.push(result.map(|()| buffer));
    }

    fn received(&mut self, buffer: Vec<u8>, result: Result<&Envelope, Error>) {
        self.push(result.map(|_| buffer));
    }
}

/// A context with two peers: one that is sound, and one whose end the test works directly.
struct Scene {
    context: Context<Vec<u8>, Vec<u8>>,
    ended: Ended,
    sound: Context<Vec<u8>, Vec<u8>>,
    channel: ShmChannel,
    links: Links,
}

impl Scene {
    fn new() -> Self {
        let mut config = Config::new(Ipv4Addr::LOCALHOST.into());
        config.links = vec![LinkKind::Shm];
        let [context, mut sound] = [(); 2].map(|()| Context::open(&config).unwrap());
        sound.inject(&mut EpAddr::new(context.address()), LABEL, b"before").unwrap();
        let mut links = Links::open(&config).unwrap();
        let Ok(AnyChannel::Shm(channel)) = links.connect(context.address(), Key::from_bits(0))
        else {
            panic!("the context is not reached through shared memory");
        };
        let mut scene = Self { context, ended: Vec::new(), sound, channel, links };
        scene.until(|scene| scene.context.peers().addresses().len() == 2);
        scene.receive(scene.links.address());
        scene
    }

    fn receive(&mut self, from: Address) {
        let selector = Selector { queue: LABEL.queue, tag: 0, ignore: 0, source: Some(from) };
        self.context.recv(selector, vec![0; 6], &mut self.ended);
    }

    fn until(&mut self, done: impl Fn(&Self) -> bool) {
        let began = Instant::now();
        while !done(self) {
            assert!(began.elapsed() < Duration::from_secs(60), "it hangs");
            self.context.progress(&mut self.ended);
        }
    }

    /// The ring that the context reads.
    fn ring(&self) -> Ring<'_> {
        self.channel.segment.outbound()
    }

    fn write(&mut self, header: Header, payload: &[u8]) {
        self.channel.write(header, payload, Level::Inject).unwrap();
    }

    /// Publishes a first frame whose payload is said to be at `position`.
    fn forge(&self, len: usize, position: usize) {
        self.ring()
            .write(SLOTS + SLOT_HEADER, Header::labelled(Opcode::Eager, &LABEL, len).as_bytes());
        self.ring().word(SLOTS).store((position as u64) << 32 | 1, Release);
    }

    /// Waits until the peer is dropped, checks that the other is unharmed, and says what ended.
    fn outcome(&mut self) -> Ended {
        self.until(|scene| scene.context.peers().addresses() == [scene.sound.address()]);
        let ended = std::mem::take(&mut self.ended);
        self.sound.inject(&mut EpAddr::new(self.context.address()), LABEL, b"after.").unwrap();
        (0..2).for_each(|_| self.receive(self.sound.address()));
        self.until(|scene| scene.ended.len() == 2);
        assert_eq!(self.ended, [Ok(b"before".into()), Ok(b"after.".into())]);
        ended
    }
}

#[test]
fn a_stamp_out_of_turn() {
    let mut scene = Scene::new();
    scene.ring().word(SLOTS).store(7, Release);
    assert_eq!(scene.outcome(), [Err(Error::Protocol)]);
}

#[test]
fn a_payload_out_of_bounds() {
    for (len, position) in [(MAX_PAYLOAD + 1, 0), (u32::MAX as usize, 0), (128, DATA_SIZE - 64)] {
        let mut scene = Scene::new();
        scene.forge(len, position);
        assert_eq!(scene.outcome(), [Err(Error::Protocol)]);
    }
}

#[test]
fn a_cursor_ahead_of_the_writer() {
    for cursor in [2, 64 << 32] {
        let mut scene = Scene::new();
        scene.channel.segment.inbound().word(CURSOR).store(cursor, Release);
        let to = &mut EpAddr::new(scene.links.address());
        scene.context.send(to, LABEL, vec![1], Level::Delivery, &mut scene.ended).unwrap();
        assert_eq!(scene.outcome(), [Err(Error::Protocol), Err(Error::Protocol)]);
    }
}

#[test]
fn frames_that_make_no_sense() {
    let frames = [
        Header::read_from_bytes(&[0; size_of::<Header>()]).unwrap(),
        Header::new(Opcode::Eager, 0, [0; 2], MAX_EAGER + 1),
        Header::new(Opcode::Rts, 0, [0; 2], 3),
        Header::new(Opcode::Cts, 0, [5, 0], 8),
        Header::new(Opcode::Credit, 0, [u64::MAX, 1], 0),
        Header::new(Opcode::Merge, 9, [0; 2], 0),
        Header::new(Opcode::Ack, 0, [1, 0], 0),
        Header::new(Opcode::Disconnect, 0, [1, 0], 0),
    ];
    for header in frames {
        let mut scene = Scene::new();
        scene.write(header, &vec![1; header.len()]);
        assert_eq!(scene.outcome(), [Err(Error::Protocol)], "{header:?}");
    }
}

#[test]
fn a_segment_full_of_noise() {
    for seed in 0..32 {
        let (mut scene, mut noise) = (Scene::new(), vec![0; RING_SIZE]);
        fastrand::Rng::with_seed(seed).fill(&mut noise);
        scene.channel.segment.outbound().write(0, &noise);
        scene.channel.segment.inbound().write(0, &noise);
        // Half of the time the first stamp is good, and the noise is taken for a frame.
        scene.ring().word(SLOTS).store(1 + seed % 2, Release);
        assert_eq!(scene.outcome(), [Err(Error::Protocol)]);
    }
}

#[test]
fn what_follows_a_disconnect_message_is_ignored() {
    let mut scene = Scene::new();
    (0..3).for_each(|_| scene.write(Header::new(Opcode::Disconnect, 0, [0; 2], 0), &[]));
    scene.write(Header::labelled(Opcode::Eager, &LABEL, 4), b"late");
    assert_eq!(scene.outcome(), []);
    assert_eq!(scene.context.close(Disconnect::Notify)[&LinkKind::Shm].notices_received, 1);
}

#[test]
fn a_refusal_needs_no_mapping() {
    let file = segment::create().unwrap();
    let callers = Arena::default().map(&file).unwrap();
    segment::write_unmapped(&file, CLOSED, refusal_byte(Error::OtherKey).into()).unwrap();
    assert!(matches!(presence::end(&callers), Some(End::Unreached(Error::OtherKey))));
}

#[test]
fn an_eviction_spares_a_memfd_that_has_just_arrived() {
    let listener = UnixSocket::new().unwrap();
    rustix::net::bind(&listener, &rustix::net::SocketAddrUnix::new_unnamed()).unwrap();
    listener.listen().unwrap();
    let (name, file) = (rustix::net::getsockname(&listener).unwrap(), segment::create().unwrap());
    for has_sent in [false, true] {
        let caller = UnixSocket::new().unwrap();
        rustix::net::connect(&caller, &name).unwrap();
        let mut pending = ListenSocket::accept(&listener).unwrap();
        if has_sent {
            caller.send_file(file.as_fd()).unwrap();
        }
        assert_eq!(UnixSocket::shut_out(&mut pending), !has_sent);
        assert_eq!(caller.send_file(file.as_fd()), Err(rustix::io::Errno::PIPE));
    }
}
