//! Scale: gigabytes, a thousand peers, and ten thousand lives.

#![allow(unsafe_code)]

use crate::harness::*;

cases! {
    messages_of_2_and_4_gib,
    a_sleeping_sender_of_4_gib [Shm],
    a_thousand_peers [Weft],
    endpoints_512_all_communicate [Weft],
    a_server_outlives_10000_clients [Weft],
    simultaneous_closes_10000 [Weft],
    removals_beside_simultaneous_closes_10000 [Weft],
}

const GIB: usize = 1 << 30;

/// The next entry of a transfer that does not go through the node's accounts.
fn await_entry(node: &Node) -> fi_cq_tagged_entry {
    let mut entry = [fi_cq_tagged_entry::default()];
    until("a completion", || match node.cq.read(&mut entry) {
        Err(Error(FI_EAGAIN)) => false,
        read => read.map(|_| true).unwrap_or_else(|_| panic!("{:?}", node.cq.read_error())),
    });
    entry[0]
}

/// Runs `meanwhile` between posting the send and polling for it.
fn send_sparse(node: &Node, dest: fi_addr_t, len: usize, meanwhile: impl FnOnce()) {
    let payload = Sparse::filled(len);
    // SAFETY: the buffer outlives the wait.
    let send = || unsafe { node.endpoint.send(payload.prefix(len), dest, 1) };
    node.until("room to send", || send().is_ok());
    meanwhile();
    await_entry(node);
}

fn receive_sparse(node: &Node, len: usize) {
    let mut buffer = Sparse::new(len);
    // SAFETY: the buffer outlives the wait.
    unsafe { node.endpoint.recv(buffer.prefix(len + 100), FI_ADDR_UNSPEC, 2) }.unwrap();
    assert_eq!(await_entry(node).len, len);
    buffer.assert_filled(len);
}

fn messages_of_2_and_4_gib() {
    const LENS: [usize; 3] = [2 * GIB - 1, 2 * GIB + 1, 4 * GIB + 1];
    pair(
        Setup::default(),
        |node, peer| LENS.into_iter().for_each(|len| send_sparse(node, peer.addr, len, || ())),
        |node, _| LENS.into_iter().for_each(|len| receive_sparse(node, len)),
    );
}

/// One `process_vm_readv` moves less than 2 GiB.
fn a_sleeping_sender_of_4_gib() {
    pair(
        Setup::default(),
        |node, peer| send_sparse(node, peer.addr, 4 * GIB + 1, || peer.barrier()),
        |node, peer| {
            receive_sparse(node, 4 * GIB + 1);
            peer.barrier();
        },
    );
}

/// Each peer sleeps between its turns. Half connect to the server, and it connects to the rest.
fn a_thousand_peers() {
    const PEERS: usize = 1000;
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let setup = Setup::blocking();
    let server = setup.open();
    sandbox::set_variable("FI_WEFT_STATS", "0");
    let peer = |index: usize| {
        server.spawn(move |node, server| {
            let call = || {
                assert_eq!(node.block(&node.send(server.addr, &pattern(index, 8)).post()).error, 0)
            };
            let calls_first = index.is_multiple_of(2);
            calls_first.then(call);
            server.recv();
            node.block(&node.recv(8).post()).assert_pattern(!index, 8);
            (!calls_first).then(call);

            let unmatched = node.send(server.addr, &[0; 20 * KIB]).tag(1).post();
            server.barrier();
            assert_eq!(node.block(&unmatched).error, FI_ECONNRESET);
        })
    };
    let peers: Vec<_> = (0..PEERS).map(|index| (peer(index), server.progress()).0).collect();
    peers.iter().for_each(|peer| peer.send(&[]));
    let answer =
        |(index, peer): (usize, &Peer<Child>)| server.send(peer.addr, &pattern(!index, 8)).post();
    server.wait_all(&peers.iter().enumerate().map(answer).collect::<Vec<_>>());
    for (index, peer) in peers.iter().enumerate() {
        server.recv(8).from(peer.addr).done().assert_pattern(index, 8);
        server.listen(peer);
    }
    server.close_logged().assert_stats(&[("peers", PEERS), ("notices_sent", PEERS)]);
    peers.iter().for_each(|peer| peer.send(&[]));
    peers.into_iter().for_each(Peer::join);
}

/// Each endpoint talks to those at a distance of each power of two, as a barrier does.
fn endpoints_512_all_communicate() {
    const TOTAL: usize = 512;
    group(8, |rank| {
        let nodes: Vec<_> = (0..TOTAL / rank.count).map(|_| Node::open()).collect();
        let names = rank.gather(&nodes.iter().flat_map(Node::name).collect::<Vec<_>>()).concat();
        let names: Vec<_> = names.chunks(names.len() / TOTAL).collect();
        let progress = || nodes.iter().for_each(Node::progress);

        let mut receives = Vec::new();
        for (own, node) in (rank.index * nodes.len()..).zip(&nodes) {
            for distance in (0..TOTAL.ilog2()).map(|power| 1 << power) {
                let (dest, tag) = (node.insert(names[(own + distance) % TOTAL]), distance as u64);
                receives.push((
                    node,
                    node.recv(8).tag(tag).post(),
                    (own + TOTAL - distance) % TOTAL,
                ));
                node.send(dest, &pattern(own, 8)).tag(tag).post();
            }
        }
        until("all messages", || (progress(), receives.iter().all(|(_, r, _)| r.is_done())).1);
        receives.iter().for_each(|(node, r, source)| node.wait(r).assert_pattern(*source, 8));
        rank.barrier(progress);
    });
}

/// Serves `count` clients. Every other one is killed, with a send to it unmatched.
fn serve(server: &Node, count: usize) {
    const SPAWNERS: usize = 4;
    let (name, setup) = (server.name(), Setup::blocking());
    let client = |killed: bool| {
        let node = setup.open();
        let (server, answer) = (node.insert(&name), node.recv(8).post());
        node.send(server, &node.name()).data(u64::from(killed)).post();
        assert_eq!(node.block(&answer).bytes, b"served");
        if killed {
            sandbox::crash();
        }
        node.close();
    };
    let spawner = |_| {
        for n in 0..count / SPAWNERS {
            let mut process = Child::fork(|_| client(n % 2 == 1));
            assert_eq!(process.wait().success(), n % 2 == 0);
        }
    };
    let spawners = [(); SPAWNERS].map(|()| Child::spawn(spawner));
    let mut unmatched = std::collections::VecDeque::new();
    for _ in 0..count {
        let request = server.block(&server.recv(64).post());
        let client = server.insert(&request.bytes);
        if request.data == 1 {
            unmatched.push_back(server.send(client, &[0; 20 * KIB]).tag(1).post());
        }
        server.send(client, b"served").done();
        server.av.remove(client).unwrap();
        while unmatched.front().is_some_and(Ticket::is_done) {
            assert_eq!(server.outcome(&unmatched.pop_front().unwrap()).error, FI_ECONNRESET);
        }
    }
    spawners.into_iter().for_each(Child::join);
    unmatched.iter().for_each(|send| assert_eq!(server.outcome(send).error, FI_ECONNRESET));
    server.settle();
}

fn a_server_outlives_10000_clients() {
    sandbox::unset_variable("FI_LOG_LEVEL");
    let server = Setup::blocking().open();
    serve(&server, 200);
    let before = usage::Holdings::now();
    serve(&server, 10_000);
    before.assert_no_growth();
}

/// Two processes meet, talk, leave traffic of some kind in flight, and close at the same moment.
fn close_together(removes: bool) {
    const ROUNDS: usize = 10_000;
    sandbox::load_providers();
    let side = |pipe: &Pipe, index: usize| {
        let mut random = Random::new(index);
        let mut round = |round: usize| {
            let node = Node::open();
            node.set_disconnect(random.pick(&Disconnect::BOTH));
            pipe.send(&node.name());
            let peer = node.insert(&pipe.recv());
            // One side calls, or the other, or both at once.
            let (calls, is_called) = (round % 3 != index, round % 3 != 1 - index);
            let greeting = is_called.then(|| node.recv(8).post());
            calls.then(|| node.send(peer, &pattern(round, 8)).done());
            greeting.inspect(|greeting| node.wait(greeting).assert_pattern(round, 8));

            node.recv(40 * KIB).tag(1).post();
            let payload = pattern(round, random.pick(&[8, 16 * KIB, 40 * KIB]));
            pipe.barrier();
            _ = node.send(peer, &payload).tag(1).try_post();
            (0..random.below(4)).for_each(|_| node.progress());
            if removes {
                node.av.remove(peer).unwrap();
                (0..random.below(2)).for_each(|_| node.progress());
            }
            node.close();
        };
        (0..100).for_each(&mut round);
        let before = usage::Holdings::now();
        (100..ROUNDS).for_each(round);
        before.assert_no_growth();
    };
    let other = Child::spawn(|parent| side(&parent, 1));
    side(&other, 0);
    other.join();
}

fn simultaneous_closes_10000() {
    close_together(false);
}

fn removals_beside_simultaneous_closes_10000() {
    close_together(true);
}
