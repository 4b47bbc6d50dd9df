//! The narrow surroundings of containers and of users who are not root.

use std::io::Write;

use crate::harness::*;

cases! {
    there_need_be_no_dev_shm [Weft, Mounts],
    a_full_dev_shm_does_no_harm [Weft, Mounts],
    long_messages_need_no_cross_memory_attach [Shm],
    a_long_message_arrives_while_its_sender_does_not_poll [Shm],
    without_cross_memory_attach_it_waits_for_its_sender [Shm],
    all_to_all_of_64_with_1024_descriptors [Weft],
    a_sender_out_of_descriptors_is_told_and_recovers [Weft],
    a_server_out_of_descriptors_sleeps_and_recovers [Tcp],
}

fn exchange(ranks: usize, lens: &[usize]) {
    group(ranks, |rank| {
        let node = Node::open();
        all_to_all(&node, rank, lens);
        node.close();
    });
}

fn there_need_be_no_dev_shm() {
    sandbox::cover("/dev", "size=4k");
    assert!(!std::path::Path::new("/dev/shm").exists());
    exchange(3, &[8, LARGE]);
}

fn a_full_dev_shm_does_no_harm() {
    sandbox::cover("/dev/shm", "size=64m");
    let mut filler = std::fs::File::create("/dev/shm/filler").unwrap();
    assert!(filler.write_all(&vec![1; 65 * MIB]).is_err());
    exchange(32, &[8, 20 * KIB]);
}

fn long_messages_need_no_cross_memory_attach() {
    let side = |node: &Node, peer: &Peer| {
        for seed in 0..2 {
            let receive = node.recv(4 * MIB).post();
            node.send(peer.addr, &pattern(seed, 4 * MIB)).done();
            node.wait(&receive).assert_pattern(seed, 4 * MIB);
            sandbox::deny_cross_memory_attach();
        }
    };
    // Denied after the peers have met, and then, since the filter stays, before.
    pair(Setup::default(), side, side);
    pair(Setup::default(), side, side);
}

/// Starts a child that posts a long send, and polls again only when it is told to.
fn spawn_busy_sender(node: &Node) -> Peer<Child> {
    let sender = node.spawn(|node, parent| {
        let send = node.send(parent.addr, &pattern(0, 8 * MIB)).post();
        parent.send(&[]);
        parent.recv();
        node.wait(&send);
    });
    sender.recv();
    sender
}

fn a_long_message_arrives_while_its_sender_does_not_poll() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Node::open();
    for form in [Form::Plain, Form::Vector] {
        let sender = spawn_busy_sender(&node);
        node.recv(8 * MIB).form(form).done().assert_pattern(0, 8 * MIB);
        sender.send(&[]);
        sender.join();
    }
    node.close_logged().assert_stats(&[("pulled_bytes", 16 * MIB)]);
}

fn without_cross_memory_attach_it_waits_for_its_sender() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Node::open();
    let sender = spawn_busy_sender(&node);
    sandbox::deny_cross_memory_attach();
    let receive = node.recv(8 * MIB).post();
    (0..5).for_each(|_| node.settle());
    assert!(!receive.is_done());
    sender.send(&[]);
    node.wait(&receive).assert_pattern(0, 8 * MIB);
    sender.join();
    node.close_logged().assert_stats(&[("pulled_bytes", 0)]);
}

/// Four times as many descriptors are on their way between the ranks as one user may have in flight.
/// Each rank closes as soon as it has finished.
fn all_to_all_of_64_with_1024_descriptors() {
    sandbox::drop_root();
    sandbox::limit_descriptors(Some(1024));
    exchange(64, &[8, 20 * KIB]);
}

fn a_sender_out_of_descriptors_is_told_and_recovers() {
    let node = Node::open();
    let (known, new) = (node.spawn_echo(), node.spawn_echo());
    node.assert_echoes(&known);
    let ((), log) = Log::of(|| {
        sandbox::limit_descriptors(Some(64));
        let _hoard: Vec<_> =
            std::iter::from_fn(|| rustix::io::dup(std::io::stderr()).ok()).collect();
        assert_eq!(node.send(new.addr, b"lost").error(), FI_EMFILE);
        node.assert_echoes(&known);
    });
    log.assert_mentions(&["RLIMIT_NOFILE"]);
    node.assert_echoes(&new);
}

fn a_server_out_of_descriptors_sleeps_and_recovers() {
    const CLIENTS: usize = 200;
    sandbox::load_providers();
    let server = Child::spawn(|parent| {
        sandbox::limit_descriptors(Some(64));
        let node = Setup::blocking().open();
        parent.send(&node.name());
        Log::of(|| {
            node.listen(&parent);
            node.until("a complaint", || Log::so_far().mentions(&["RLIMIT_NOFILE"]));
            node.settle();
            node.assert_sleeps();
            std::fs::File::open("/dev/null").expect("the program's own open");
        });
        parent.send(&[]);
        let mut served: Vec<_> = (0..CLIENTS).map(|_| node.recv(0).any_tag().done().tag).collect();
        served.sort_unstable();
        assert!(served.into_iter().eq(0..CLIENTS as u64));
    });
    let name = server.recv();
    let client = |index| {
        let client = Child::spawn(|parent| {
            let node = Setup::blocking().open();
            let send =
                node.send(node.insert(&name), &[]).tag(index).flags(FI_DELIVERY_COMPLETE).post();
            parent.barrier();
            parent.recv();
            assert_eq!(node.block(&send).error, 0);
        });
        client.barrier();
        client
    };
    let clients: Vec<_> = (0..CLIENTS as u64).map(client).collect();
    server.barrier();
    clients.iter().for_each(|client| client.send(&[]));
    clients.into_iter().for_each(Child::join);
    server.join();
}
