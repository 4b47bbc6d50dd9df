//! Where verbs cannot serve, TCP does, or else the error names the cause.

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::harness::*;
use crate::machine::*;

cases! {
    the_device_follows_the_interface,
    no_device_at_all,
    a_missing_device,
    a_port_that_is_down,
    too_little_locked_memory,
    too_little_locked_memory_for_a_message,
    a_peer_without_verbs,
    a_peer_whose_port_fails_it,
    a_partition_that_the_port_is_not_in,
    a_path_that_carries_no_datagram,
    a_path_that_carries_only_short_packets,
}

fn allow(links: &str) {
    sandbox::set_variable("FI_WEFT_LINKS", links);
}

/// Checks that messages pass, that none went by verbs, and that one line has said why.
#[track_caller]
fn assert_falls_back(node: Node, peers: &[Peer<Child>], cause: &[&str]) {
    let before = counter("rdma_recvs");
    let ((), log) = Log::of(|| {
        (0..2).for_each(|_| peers.iter().for_each(|peer| node.assert_echoes(peer)));
        node.close();
    });
    log.assert_mentions(cause);
    assert_eq!(log.messages().count(), 1, "{log:?}");
    assert_eq!(counter("rdma_recvs"), before);
}

/// `hinder` makes the port unusable for this process.
#[track_caller]
fn assert_obstacle(hinder: impl FnOnce(), error: i32, cause: &[&str]) {
    hinder();
    let (opened, log) = Log::of(|| Setup::default().try_open());
    assert_eq!(opened.err(), Some(Error(error)));
    log.assert_mentions(cause);

    allow("verbs,tcp");
    let node = Node::open();
    let peers = [node.spawn_echo(), node.spawn_echo()];
    assert_falls_back(node, &peers, cause);
}

fn the_device_follows_the_interface() {
    for (interface, device) in [("lo", "rxe1"), ("dummy0", "rxe0")] {
        sandbox::set_variable("FI_WEFT_IFACE", interface);
        let node = Node::open();
        let _peer = spawn_met_echo(&node);
        let pairs = iproute("rdma resource show qp type RC");
        assert_eq!(pairs.lines().filter(|line| line.contains(device)).count(), 2, "{pairs}");
    }
}

fn no_device_at_all() {
    sandbox::cover("/sys/class/infiniband_verbs", "size=4k");
    let (opened, log) = Log::of(|| Setup::default().try_open());
    assert_eq!(opened.err(), Some(Error(FI_ENODEV)));
    log.assert_mentions(&["no InfiniBand or RoCE device"]);
    for links in ["verbs,tcp", "verbs,shm"] {
        allow(links);
        let (node, opening) = Log::of(Node::open);
        let peer = node.spawn_echo();
        let ((), running) = Log::of(|| node.assert_echoes(&peer));
        let warnings = opening.messages().chain(running.messages()).count();
        assert_eq!(warnings, usize::from(links == "verbs,shm"), "{opening:?} {running:?}");
    }
}

fn a_missing_device() {
    let name_it = || sandbox::set_variable("FI_WEFT_DEVICE", "mlx5_9");
    assert_obstacle(name_it, FI_ENODEV, &["no RDMA device mlx5_9"]);
}

fn a_port_that_is_down() {
    let name_it = || sandbox::set_variable("FI_WEFT_DEVICE", "rxe2");
    assert_obstacle(name_it, FI_ENETDOWN, &["port 1 of rxe2 is down"]);
}

fn limit_locked_memory(bytes: usize) {
    let limit = Some(bytes as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
}

fn too_little_locked_memory() {
    // The limit does not bind root.
    sandbox::drop_root();
    assert_obstacle(|| limit_locked_memory(64 * KIB), FI_ENOMEM, &["RLIMIT_MEMLOCK", "64 KiB"]);
}

/// A long message is copied, whichever side cannot register its buffer.
fn too_little_locked_memory_for_a_message() {
    sandbox::drop_root();
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        limit_locked_memory(MIB);
        let ((), log) = Log::of(|| {
            let bytes = node.recv(MIB).done().bytes;
            node.send(parent.addr, &bytes).done();
        });
        log.assert_mentions(&["copying", "RLIMIT_MEMLOCK"]);
        assert_eq!(log.messages().count(), 1, "{log:?}");
        node.close_logged().assert_stats(&[("pulled_bytes", 0)]);
    });
    node.send(peer.addr, &pattern(0, MIB)).done();
    node.recv(MIB).done().assert_pattern(0, MIB);
    peer.join();
}

/// `variables` make verbs unusable for the peer.
fn assert_peer_lacks_verbs(variables: &[(&str, &str)]) {
    let node = Node::open();
    let refusing = with_variables(variables, || {
        node.spawn(|node, parent| {
            let receive = node.recv(8).post();
            node.listen(&parent);
            let send = node.send(parent.addr, b"or back").flags(FI_DELIVERY_COMPLETE).post();
            assert!(node.outcome(&send).error != 0 && !receive.is_done());
            parent.send(&[]);
        })
    });
    let receive = node.recv(8).post();
    let send = node.send(refusing.addr, b"in vain").flags(FI_DELIVERY_COMPLETE);
    let (error, log) = Log::of(|| send.error());
    assert_eq!(error, FI_ECONNREFUSED);
    log.assert_mentions(&["verbs", &socket_address(&refusing.name).to_string()]);
    node.barrier(&refusing);
    refusing.join();
    assert!(!receive.is_done());

    allow("verbs,tcp");
    let node = Node::open();
    let peer = with_variables(variables, || node.spawn_echo());
    assert_falls_back(node, &[peer], &["the peer does not use verbs"]);
}

fn a_peer_without_verbs() {
    assert_peer_lacks_verbs(&[("FI_WEFT_LINKS", "tcp")]);
}

fn a_peer_whose_port_fails_it() {
    assert_peer_lacks_verbs(&[("FI_WEFT_LINKS", "verbs,tcp"), ("FI_WEFT_DEVICE", "rxe2")]);
}

fn a_partition_that_the_port_is_not_in() {
    let name_it = || sandbox::set_variable("FI_WEFT_PKEY", "0x8002");
    assert_obstacle(name_it, FI_ENODEV, &["not in the partition", "FI_WEFT_PKEY"]);
}

/// The packets of one side meet the `fault`: `ours`, or else the peer's.
fn assert_path_fails(fault: &str, ours: bool, cause: &str) {
    allow("verbs,tcp");
    let [own, theirs] = if ours { [fault, ""] } else { ["", fault] };
    pretend(theirs);
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        let ((), log) = Log::of(|| {
            node.until("the path to fail", || Log::so_far().mentions(&["over verbs"]));
        });
        parent.send(log.lines().concat().as_bytes());
        node.echo(&parent);
    });
    pretend(own);
    let (theirs, log) = Log::of(|| {
        node.mark(peer.addr);
        let theirs = String::from_utf8(node.listen(&peer)).unwrap();
        node.assert_echoes(&peer);
        theirs
    });
    assert!(log.mentions(&[cause]) || theirs.contains(cause), "{log:?} {theirs}");
    assert_eq!(connected_qps(), 0);
}

fn a_path_that_carries_no_datagram() {
    assert_path_fails("mute", true, "answers no datagram");
}

fn a_path_that_carries_only_short_packets() {
    [true, false].into_iter().for_each(|ours| assert_path_fails("narrow", ours, "full MTU"));
}
