//! Local peers beyond the first few, for which an endpoint keeps no socket.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::harness::*;

cases! {
    a_hard_limit_of_256_descriptors_serves_2000_peers [Shm],
    a_sleeper_notices_a_killed_peer [Shm],
    so_it_does_in_another_pid_namespace [Shm, Mounts],
    posting_on_to_a_killed_peer_gives_an_error [Shm],
    a_restarted_peer_is_told_from_the_old [Shm],
    a_sleeper_notices_a_close [Shm],
    a_refusal_is_heard [Shm],
    a_sleeper_hears_all_who_ring_at_once [Shm],
    peers_that_compute_keep_no_other_from_being_woken [Shm],
    first_contact_needs_no_room_for_descriptors_in_flight [Shm],
    a_quiet_peer_gives_its_pages_back [Shm],
}

/// Opens a node that has no lifeline left, because the endpoints of a child hold them.
fn crowded() -> (Node, Peer<Child>) {
    let node = Setup::blocking().open();
    let (crowd, _) = spawn_crowd(&node, 8, |node, via, to| _ = node.send(to, &[]).via(via).done());
    node.barrier(&crowd);
    (0..8).for_each(|_| _ = node.recv(0).done());
    (node, crowd)
}

/// Starts a child with `count` more endpoints, and inserts them. It runs `body` on each in turn,
/// whenever it is told to, and then answers.
fn spawn_crowd(
    node: &Node,
    count: usize,
    body: impl Fn(&Node, &weft_client::Endpoint, fi_addr_t),
) -> (Peer<Child>, Vec<fi_addr_t>) {
    let crowd = node.spawn(|node, parent| {
        let endpoints = Vec::from_iter((0..count).map(|_| node.sibling(&node.cq, &node.cq)));
        endpoints.iter().for_each(|endpoint| parent.send(&endpoint.name().unwrap()));
        while parent.next().is_some() {
            endpoints.iter().for_each(|endpoint| body(&node, endpoint, parent.addr));
            parent.send(&[]);
        }
    });
    let addresses = (0..count).map(|_| node.insert(&crowd.recv())).collect();
    (crowd, addresses)
}

/// The server calls half of them, none of which polls meanwhile, and the other half call it.
fn a_hard_limit_of_256_descriptors_serves_2000_peers() {
    const CROWDS: usize = 20;
    sandbox::set_variable("FI_WEFT_LINKS", "shm");
    let node = Node::open();
    let crowd = |index: usize| {
        spawn_crowd(&node, 100, move |node, endpoint, server| {
            if index.is_multiple_of(2) {
                node.recv(8).via(endpoint).done().assert_pattern(0, 8);
            }
            node.send(server, &pattern(1, 8)).via(endpoint).done();
        })
    };
    let crowds = Vec::from_iter((0..CROWDS).map(crowd));
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
    let before = usage::descriptors().len();
    let called = crowds.iter().step_by(2).flat_map(|it| &it.1);
    called.for_each(|&peer| _ = node.send(peer, &pattern(0, 8)).done());
    assert!(usage::descriptors().len() <= before + 4);

    crowds.iter().for_each(|(crowd, _)| crowd.send(&[]));
    for &peer in crowds.iter().flat_map(|it| &it.1) {
        node.recv(8).from(peer).done().assert_pattern(1, 8);
        node.send(peer, &[]).tag(1).done();
    }
    assert!(usage::descriptors().len() <= before + 4);
}

/// Starts a child that polls until it gets a mark, if it is to, and is killed when it is told.
fn spawn_victim(accepts: bool) -> (Child, Vec<u8>) {
    let victim = Child::spawn(|parent| {
        let node = Node::open();
        parent.send(&node.name());
        accepts.then(|| node.await_mark());
        parent.recv();
        let_it_fall_asleep();
        sandbox::crash();
    });
    let name = victim.recv();
    (victim, name)
}

/// It waits for a send that was never accepted, for one that was, and for a receive.
fn sleep_through_deaths(run: impl FnOnce(&dyn Fn())) {
    let victims = [false, true, true].map(spawn_victim);
    run(&|| {
        let (node, _crowd) = crowded();
        for (index, (victim, name)) in victims.iter().enumerate() {
            let peer = node.insert(name);
            if index > 0 {
                node.send(peer, &[]).tag(1).flags(FI_DELIVERY_COMPLETE).done();
                node.mark(peer);
            }
            let operation = match index {
                2 => node.recv(8).from(peer).post(),
                _ => node.send(peer, &pattern(0, LARGE)).post(),
            };
            victim.send(&[]);
            assert_eq!(node.block(&operation).error, FI_ECONNRESET, "{index}");
        }
    });
}

fn a_sleeper_notices_a_killed_peer() {
    sleep_through_deaths(|sleeper| sleeper());
}

fn so_it_does_in_another_pid_namespace() {
    sleep_through_deaths(|sleeper| {
        let outer = Child::fork(|_| {
            sandbox::hide_processes_from_child();
            Child::fork(|_| sleeper()).join();
        });
        outer.join();
    });
}

fn posting_on_to_a_killed_peer_gives_an_error() {
    let (node, _crowd) = crowded();
    let victim = node.spawn_echo();
    node.assert_echoes(&victim);
    let dead = victim.kill();
    // Too few to fill the ring, so nothing ever waits for the peer.
    let refused = (0..200).any(|_| (node.settle(), node.send(dead, b"anyone?").error() != 0).1);
    assert!(refused);
}

/// There is no progress between one owner's end and the first send to the next.
fn a_restarted_peer_is_told_from_the_old() {
    let (vacancy, (node, _crowd)) = (Vacancy::new(), crowded());
    for life in 0..4 {
        let owner = node.spawn_with(vacancy.setup(), |node, parent| {
            node.recv(8).done().assert_pattern(life, 8);
            node.listen(&parent);
        });
        node.send(owner.addr, &pattern(life, 8)).flags(FI_DELIVERY_COMPLETE).done();
        owner.kill();
    }
}

/// The peer lives on, and may not have accepted. Only a forced close fails a directed receive.
fn a_sleeper_notices_a_close() {
    let (node, _crowd) = crowded();
    for (how, accepts) in Disconnect::BOTH.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let peer = node.spawn(|node, parent| {
            accepts.then(|| node.await_mark());
            parent.recv();
            let_it_fall_asleep();
            node.set_disconnect(how);
            node.close();
            parent.await_death();
        });
        let receive = node.recv(8).from(peer.addr).post();
        let send = node.send(peer.addr, &pattern(0, LARGE)).post();
        node.mark(peer.addr);
        peer.send(&[]);
        assert_eq!(node.block(&send).error, FI_ECONNRESET);
        node.settle();
        assert_eq!(receive.is_done(), how == Disconnect::Force, "{how:?}, {accepts}");
    }
}

fn a_refusal_is_heard() {
    let (node, _crowd) = crowded();
    let setup = Setup { auth_key: Some(b"theirs"), ..Setup::default() };
    let stranger = node.spawn_with(setup, |node, parent| _ = node.listen(&parent));
    let send = node.send(stranger.addr, b"hello").flags(FI_DELIVERY_COMPLETE).post();
    assert_eq!(node.block(&send).error, FI_EACCES);
}

/// More ring than the doorbell's queue holds, and one poll after the wake-up must find them all.
fn a_sleeper_hears_all_who_ring_at_once() {
    const COUNT: usize = 600;
    let node = Setup::blocking().open();
    let send = |node: &Node, via: &_, to| _ = node.send(to, &[]).via(via).done();
    let (crowd, _) = spawn_crowd(&node, COUNT, send);
    node.barrier(&crowd);
    (0..COUNT).for_each(|_| _ = node.recv(0).done());
    let receives = Vec::from_iter((0..COUNT).map(|_| node.recv(0).post()));
    assert_eq!(node.cq.sread(&mut [Default::default()], 20), Err(Error(FI_EAGAIN)));
    crowd.barrier();
    // A read takes 32 entries. Probes would need far more reads to come upon each sender.
    (0..COUNT / 8).for_each(|_| node.progress());
    assert!(receives.iter().all(Ticket::is_done));
}

/// Each unread ring is charged to our socket, whose buffer holds fewer than that.
fn peers_that_compute_keep_no_other_from_being_woken() {
    let node = Node::open();
    let park = |node: &Node, via: &_, _| _ = node.recv(0).via(via).done();
    let (crowd, computing) = spawn_crowd(&node, 600, park);
    let sleeper = node.spawn_with(Setup { wait_obj: FI_WAIT_FD, ..Setup::default() }, |node, _| {
        node.await_mark();
        node.block(&node.recv(0).post());
    });
    computing.iter().for_each(|&peer| _ = node.send(peer, &[]).done());
    crowd.barrier();
    node.mark(sleeper.addr);
    let_it_fall_asleep();
    computing.iter().for_each(|&peer| _ = node.send(peer, &[]).done());
    node.send(sleeper.addr, &[]).flags(FI_DELIVERY_COMPLETE).done();
    sleeper.join();
}

/// Another program of the same user has all that may be in flight, and keeps it so.
fn first_contact_needs_no_room_for_descriptors_in_flight() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    sandbox::drop_root();
    sandbox::limit_descriptors(Some(64));
    let node = Node::open();
    let peers = [(); 6].map(|()| node.spawn_echo());
    let ((socket, _never_read), file) = (UnixStream::pair().unwrap(), std::io::stderr());
    let pass = || {
        let (mut space, files) = ([MaybeUninit::uninit(); 64], [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)
    };
    let refusal = std::iter::repeat_with(pass).find_map(Result::err);
    assert_eq!(refusal, Some(rustix::io::Errno::TOOMANYREFS));
    peers.iter().for_each(|peer| node.assert_echoes(peer));
    node.close_logged().assert_stats(&[("peers", peers.len())]);
}

fn a_quiet_peer_gives_its_pages_back() {
    const COUNT: usize = 30;
    let exchange = |node: &Node, peer: &Peer| {
        // A first send makes progress, and would read what the other side had written by then.
        node.mark(peer.addr);
        node.await_mark();
        let before = usage::shared_memory();
        for round in 0..2 {
            // Neither side reads until both have written, so the payloads fill the data areas.
            peer.barrier();
            let send = |n| node.send(peer.addr, &pattern(n + round, 16 * KIB)).try_post().unwrap();
            let sends = Vec::from_iter((0..COUNT).map(send));
            assert!(usage::shared_memory() >= before + 400 * KIB);
            peer.barrier();
            (0..COUNT).for_each(|n| node.recv(16 * KIB).done().assert_pattern(n + round, 16 * KIB));
            node.wait_all(&sends);
            node.until("the pages", || {
                _ = node.cq.sread(&mut [Default::default()], 100);
                usage::shared_memory() < before + 128 * KIB
            });
            node.barrier(peer);
        }
    };
    pair(Setup::blocking(), exchange, exchange);
}
