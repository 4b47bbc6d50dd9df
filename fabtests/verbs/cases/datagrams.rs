//! Connections that are managed by datagrams, and hold no socket.

use crate::harness::*;
use crate::machine::*;

cases! {
    a_peer_at_rest_holds_no_descriptor,
    more_peers_than_descriptors_meet_at_once,
    connections_come_and_go_with_a_fifth_of_the_datagrams_lost,
    notify_is_a_datagram_to_each_peer_and_force_is_none,
    bad_datagrams_are_dropped_and_counted,
    a_peer_that_computes_while_it_is_asked_is_waited_for,
    a_stopped_peer_lives_and_its_death_wakes_a_sleeper,
    a_forked_child_does_not_hide_its_parents_death,
    a_dead_peer_does_not_hold_up_a_close,
    a_restarted_peer_takes_the_place_of_the_dead_one,
}

fn a_peer_at_rest_holds_no_descriptor() {
    let node = Node::open();
    let few = Crowd::meet(&node, 2, |_, pipe| pipe.await_death());
    let with_two = usage::descriptors().len();
    drop(few);
    node.until("their QPs to go", || connected_qps() == 0);
    let _many = Crowd::meet(&node, 32, |_, pipe| pipe.await_death());
    assert_eq!(connected_qps(), 2 * 32);
    // A probe that is slow to be answered takes one for a moment.
    node.until("no more descriptors", || usage::descriptors().len() <= with_two);
}

/// Half of them call the node, while that calls them all.
fn more_peers_than_descriptors_meet_at_once() {
    const PEERS: usize = 40;
    let node = Node::open();
    let crowd = Crowd::spawn(&node, PEERS, |members, pipe| {
        let greet = |(node, parent): &(Node, _)| node.send(*parent, &[]).post();
        let _sends: Vec<_> = members.iter().step_by(2).map(greet).collect();
        pipe.send(&[]);
        listen_all(members, &pipe);
    });
    sandbox::limit_descriptors(Some(usage::descriptors().len() as u64 + 20));
    crowd.process.recv();
    let call = |&dest| node.send(dest, &[]).flags(FI_DELIVERY_COMPLETE).post();
    node.wait_all(&crowd.addresses.iter().map(call).collect::<Vec<_>>());
    (0..PEERS / 2).for_each(|_| _ = node.recv(0).done());
}

fn connections_come_and_go_with_a_fifth_of_the_datagrams_lost() {
    const PEERS: usize = 24;
    sandbox::set_variable("FI_WEFT_STATS", "1");
    pretend("lossy");
    let node = Node::open();
    let crowd = Crowd::meet(&node, PEERS, |members, pipe| {
        let leave = |(n, (node, parent)): (usize, (Node, _))| {
            node.endpoint.inject(&pattern(n, 100), parent).unwrap();
            count(&node.close_logged(), "datagrams_sent")
        };
        pipe.send_number(members.drain(..).enumerate().map(leave).sum::<usize>() as u64);
    });
    let sent = crowd.process.recv_number() as usize;
    let await_more = |(n, &source)| {
        node.recv(100).from(source).done().assert_pattern(n, 100);
        node.recv(8).from(source).post()
    };
    let survivors: Vec<_> = crowd.addresses.iter().enumerate().map(await_more).collect();
    node.until("their QPs to go", || connected_qps() == 0);
    node.settle();
    assert!(survivors.iter().all(|receive| !receive.is_done()), "a close was taken for a crash");
    let log = node.close_logged();
    log.assert_stats(&[("peers", 0), ("notices_received", PEERS)]);
    assert!(count(&log, "datagrams_received") < sent, "nothing was lost");
}

fn notify_is_a_datagram_to_each_peer_and_force_is_none() {
    const PEERS: usize = 3;
    for (mode, datagrams) in [(Disconnect::Notify, PEERS), (Disconnect::Force, 0)] {
        let node = Node::open();
        let crowd = Crowd::meet(&node, PEERS, |_members, pipe| pipe.await_death());
        crowd.process.stop();
        node.set_disconnect(mode);
        let before = counter("rdma_recvs");
        node.close_promptly();
        // Each peer's device has received the last frame, and the datagram.
        assert_eq!(counter("rdma_recvs") - before, 2 * datagrams, "{mode:?}");
    }
}

fn bad_datagrams_are_dropped_and_counted() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Node::open();
    let peer = with_variables(&[("FABTESTS_DEVICE", "garbled")], || spawn_met_echo(&node));
    node.assert_echoes(&peer);
    let log = node.close_logged();
    log.assert_stats(&[("datagrams_dropped", 3)]);
    assert_eq!(log.messages().count(), 0, "{log:?}");
}

/// It computes for longer than all tries together would take.
fn a_peer_that_computes_while_it_is_asked_is_waited_for() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Setup::blocking().open();
    let peer = node.spawn(|node, parent| {
        node.mark(parent.addr);
        parent.recv();
        node.listen(&parent);
    });
    node.await_mark();
    assert_eq!(node.cq.sread(&mut [Default::default()], 6000), Err(Error(FI_EAGAIN)));
    peer.send(&[]);
    node.until("the sockets to go", || sockets() == 0);
    assert_eq!(connected_qps(), 2);
    assert!(count(&node.close_logged(), "datagrams_sent") < 12, "it kept asking");
}

fn a_stopped_peer_lives_and_its_death_wakes_a_sleeper() {
    let node = Setup::blocking().open();
    let peer = spawn_met(&node, |_node, parent| parent.await_death());
    let directed = node.recv(8).from(peer.addr).post();
    peer.stop();
    let before = counter("rcvd_pkts");
    assert_eq!(node.cq.sread(&mut [Default::default()], 1000), Err(Error(FI_EAGAIN)));
    assert!(counter("rcvd_pkts") > before, "it was never probed");

    // The device's own verdict would be logged.
    let (done, log) = Log::of(|| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let_it_fall_asleep();
                peer.kill();
            });
            node.block(&directed)
        })
    });
    assert_eq!(done.error, FI_ECONNRESET);
    assert!(!log.mentions(&["queue pair"]), "{log:?}");
}

fn a_forked_child_does_not_hide_its_parents_death() {
    let node = Node::open();
    let peer = spawn_met(&node, |_node, parent| {
        let _child = Child::fork(|_| {
            sandbox::die_with_parent(false);
            parent.send(&[]);
            std::thread::sleep(2 * patience());
        });
        parent.await_death();
    });
    let directed = node.recv(8).from(peer.addr).post();
    peer.recv();
    peer.kill();
    assert_eq!(connected_qps(), 2, "the child does not hold the QP");
    assert_eq!(node.outcome(&directed).error, FI_ECONNRESET);
}

fn a_dead_peer_does_not_hold_up_a_close() {
    sandbox::forbid_close_timeout();
    let node = Node::open();
    let dead = spawn_met(&node, |_node, parent| parent.await_death()).kill();
    let before = counter("retry_exceeded_err");
    node.endpoint.inject(b"in vain", dead).unwrap();
    node.close_promptly();
    assert_eq!(counter("retry_exceeded_err"), before, "it waited for the device to give up");
}

fn a_restarted_peer_takes_the_place_of_the_dead_one() {
    let node = Node::open();
    let first = spawn_met(&node, |_node, parent| parent.await_death());
    let listen = Some(socket_address(&first.name));
    first.kill();
    let second = node.spawn_with(Setup { listen, ..Setup::default() }, |node, parent| {
        node.mark(parent.addr);
        parent.send(&[]);
        node.echo(&parent);
    });
    second.recv();
    let ((), log) = Log::of(|| {
        node.await_mark();
        node.assert_echoes(&second);
    });
    assert!(!log.mentions(&["two processes"]) && !log.mentions(&["queue pair"]), "{log:?}");
}
