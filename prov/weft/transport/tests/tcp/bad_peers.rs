//! Peers that do not keep to the protocol.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use weft_transport::*;

use crate::log;
use crate::node::{HANG, Node, payload, until};

const HANDSHAKE: usize = 84;

/// What a context says to a callee, if it has no key.
fn handshake() -> Vec<u8> {
    handshake_of(Node::new())
}

fn handshake_of(mut client: Node) -> Vec<u8> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    client.inject(listener.local_addr().unwrap().into(), &[]).unwrap();
    let mut handshake = vec![0; HANDSHAKE];
    listener.accept().unwrap().0.read_exact(&mut handshake).unwrap();
    drop(client);
    log::take();
    handshake
}

fn frame(opcode: u8, len: u32, arg: u64) -> Vec<u8> {
    [&[opcode, 0, 0, 0][..], &len.to_le_bytes(), &arg.to_le_bytes(), &[0; 8]].concat()
}

fn connect(node: &Node, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(SocketAddr::from(node.address)).unwrap();
    stream.write_all(bytes).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

/// Gives what `node` said before it hung up.
fn dropped(node: &mut Node, mut stream: TcpStream) -> Vec<u8> {
    let mut said = Vec::new();
    until([node], |_| {
        !stream.read_to_end(&mut said).is_err_and(|e| e.kind() == std::io::ErrorKind::WouldBlock)
    });
    said
}

#[test]
fn a_bad_handshake_costs_that_connection_and_one_line() {
    let mut node = Node::with(|config| config.connect_timeout = Duration::from_millis(50));
    let good = handshake();
    let cases: [(&[u8], _, _); 5] = [
        (b"GET / HTTP/1.1\r\n\r\n", 3, "protocol"),
        (b"weft\xff\xff", 2, "version"),
        (&[&good[..HANDSHAKE - 1], &[!good[HANDSHAKE - 1]]].concat(), 5, "job key"),
        (&good[..HANDSHAKE / 2], 1, "in time"),
        (b"", 1, "in time"),
    ];
    for (bytes, refusal, word) in cases {
        let stream = connect(&node, bytes);
        let from = stream.local_addr().unwrap().to_string();
        assert_eq!(dropped(&mut node, stream), [refusal]);
        log::expect(&[&from, word]);
    }
    Node::new().reach(&mut node);
}

#[test]
fn a_bad_frame_costs_that_connection_and_one_line() {
    let mut node = Node::new();
    let cases = [
        (frame(200, 0, 0), "unknown opcode"),
        (frame(1, u32::MAX, 0), "impossible length"),
        ([frame(1, 20_000, 0), vec![0; 20_000]].concat(), "too long"),
        (frame(0x84, u32::MAX, 77), "no CTS"),
        (frame(5, 0, 77), "answers no RTS"),
        ([frame(1, 0, 0), frame(14, 18, 0), vec![1; 18]].concat(), "changed the source"),
        (frame(0x20, 0, 1 << 40), "cursor"),
        (frame(0x22, 0, 0), "a link that we lack"),
        (frame(0x81, 8, 0), "unknown opcode"),
    ];
    for (bytes, word) in cases {
        let stream = connect(&node, &[handshake(), bytes].concat());
        dropped(&mut node, stream);
        log::expect(&["dropping 127.0.0.1:", word]);
    }
    Node::new().reach(&mut node);
}

/// A peer, and a handshake that names its address but comes from another context.
fn peer_and_impostor(impostors_key: &[u8]) -> (Node, Vec<u8>) {
    loop {
        let earlier = Node::with(|config| config.key = JobKey::new(impostors_key));
        let (address, handshake) = (earlier.address, handshake_of(earlier));
        // Another test may take the port in between.
        if let Ok(peer) = Node::try_with(|config| config.listen = address.into()) {
            return (peer, handshake);
        }
    }
}

#[test]
fn a_caller_that_names_a_living_peer_gets_none_of_its_messages() {
    let (mut node, (mut peer, handshake)) = (Node::new(), peer_and_impostor(b""));
    let deliver = |node: &mut Node, peer: &mut Node, len| {
        peer.recv(None, len);
        node.send(peer.address, payload(len), Level::Inject);
        until([node, peer], |[_, peer]| !peer.done.received.is_empty());
        assert_eq!(peer.done.received.pop(), Some(Ok(payload(len))));
    };
    deliver(&mut node, &mut peer, 8);
    deliver(&mut peer, &mut node, 8);

    node.recv(None, 0);
    let mut impostor = connect(&node, &[handshake, frame(1, 0, 0)].concat());
    until([&mut node], |[node]| !node.done.received.is_empty());
    log::expect(&["two processes claim", &peer.address.to_string()]);
    deliver(&mut node, &mut peer, 1000);
    let cursor = frame(0, 0, 0).len();
    assert_eq!(impostor.read(&mut [0; 2000]).unwrap(), 1 + HANDSHAKE + cursor);
}

#[test]
fn a_wrong_key_under_a_peers_address_spares_the_receives_that_wait_for_it() {
    let (mut node, (mut peer, handshake)) = (Node::new(), peer_and_impostor(b"wrong"));
    node.recv(Some(peer.address), 8);
    let stream = connect(&node, &handshake);
    assert_eq!(dropped(&mut node, stream), [5]);
    let address = node.address;
    until([&mut node, &mut peer], |[_, peer]| peer.context.peers().contains(address));
    peer.inject(address, &payload(8)).unwrap();
    until([&mut node, &mut peer], |[node, _]| !node.done.received.is_empty());
    assert_eq!(node.done.received, [Ok(payload(8))]);
}

#[test]
fn a_peer_may_trickle() {
    let mut node = Node::new();
    node.recv(None, 100);
    let mut stream = connect(&node, &[]);
    stream.set_nodelay(true).unwrap();
    for byte in [handshake(), frame(1, 100, 0), payload(100)].concat() {
        assert!(node.done.received.is_empty());
        stream.write_all(&[byte]).unwrap();
        node.context.arm();
        node.progress();
    }
    node.sleep_until(|node| !node.done.received.is_empty());
    assert_eq!(node.done.received, [Ok(payload(100))]);
}

#[test]
fn the_oldest_of_too_many_pending_connections_is_evicted() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let mut node = Node::with(|config| config.connect_timeout = 2 * HANG);
    let oldest = connect(&node, &[]);
    let _others: Vec<_> = (0..1024).map(|_| (connect(&node, &[]), node.progress())).collect();
    assert_eq!(dropped(&mut node, oldest), [1]);
    log::expect(&["too many"]);
    Node::new().reach(&mut node);
}

#[test]
fn a_flood_of_junk_does_not_flood_the_log() {
    let mut node = Node::new();
    for _ in 0..200 {
        let stream = connect(&node, b"junk");
        dropped(&mut node, stream);
    }
    assert!((10..100).contains(&log::take().len()));
}

#[test]
fn a_listener_that_is_not_weft_fails_the_send() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let answers: [(&[u8], _); 3] = [
        (b"SSH-2.0-x\r\n", Error::Refused),
        (b"\x02", Error::Version),
        (b"\0junk", Error::Protocol),
    ];
    for (answer, error) in answers {
        let mut node = Node::new();
        node.send(listener.local_addr().unwrap().into(), payload(8), Level::Transmit);
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(answer).unwrap();
        node.sleep_until(|node| !node.done.sent.is_empty());
        assert_eq!(node.done.sent, [Err(error)]);
    }
}
