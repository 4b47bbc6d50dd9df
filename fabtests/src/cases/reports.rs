//! Failures show their cause on stderr, with libfabric's log off as it is by default.

use crate::harness::*;

cases! {
    an_answer_to_a_peer_that_has_gone_is_no_loss [Weft],
    an_orderly_job_prints_nothing [Weft],
    a_killed_peer_is_named_with_the_rank_and_host [Weft],
    a_peer_that_leaves_a_message_unread_is_named [Weft],
    retries_print_one_line_and_a_variable_silences_it [Weft],
    a_full_range_of_ports_is_named [Weft],
    a_fall_to_the_network_is_named [Shm, Root],
    statistics_end_with_the_rank_host_and_pid [Weft],
    a_wrong_key_fails_directed_receives_on_both_sides [Weft],
}

fn open_as_rank_7() -> Node {
    sandbox::unset_variable("FI_LOG_LEVEL");
    sandbox::set_variable("PMI_RANK", "7");
    Node::open()
}

fn host() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().to_owned()
}

/// The log has one line, which says who printed it, and has all of `words`.
#[track_caller]
fn assert_says(log: &Log, words: &[&str]) {
    let who = format!("weft: rank 7 on {} (pid {}): ", host(), std::process::id());
    let [line] = log.lines()[..] else { panic!("not one line: {log:?}") };
    assert!(line.starts_with(&who) && words.iter().all(|word| line.contains(word)), "{line}");
}

fn address(peer: &Peer<Child>) -> String {
    socket_address(&peer.name).to_string()
}

fn an_orderly_job_prints_nothing() {
    for disconnect in ["notify", "force"] {
        Child::spawn(|_| {
            sandbox::set_variable("FI_WEFT_DISCONNECT", disconnect);
            let node = open_as_rank_7();
            let peer = node.spawn(|node, parent| {
                node.await_mark();
                node.barrier(&parent);
                assert_eq!(node.close_logged().lines(), [""; 0]);
            });
            let ((), log) = Log::of(|| {
                node.send(peer.addr, &[]).tag(1).flags(FI_DELIVERY_COMPLETE).done();
                node.mark(peer.addr);
                node.barrier(&peer);
                peer.join();
                node.settle();
                node.close();
            });
            assert_eq!(log.lines(), [""; 0]);
        })
        .join();
    }
}

/// The peer asks for an acknowledgement, and has closed by the time that is written.
fn an_answer_to_a_peer_that_has_gone_is_no_loss() {
    sandbox::set_variable("FI_WEFT_DISCONNECT", "force");
    let node = open_as_rank_7();
    let peer = node.spawn(|node, parent| {
        node.send(parent.addr, &[]).tag(1).flags(FI_DELIVERY_COMPLETE).done();
        node.barrier(&parent);
        parent.recv();
        node.send(parent.addr, &[]).flags(FI_DELIVERY_COMPLETE).post();
        node.close();
    });
    node.barrier(&peer);
    peer.send(&[]);
    peer.join();
    let ((), log) = Log::of(|| (node.settle(), node.close()).1);
    assert_eq!(log.lines(), [""; 0]);
}

fn a_killed_peer_is_named_with_the_rank_and_host() {
    let node = open_as_rank_7();
    let echo = node.spawn_echo();
    node.assert_echoes(&echo);
    let (name, waiting) = (address(&echo), node.recv(8).from(echo.addr).post());
    let (_, log) = Log::of(|| (echo.kill(), node.outcome(&waiting)));
    assert_says(&log, &[&name, "died", "its own output"]);
}

fn a_peer_that_leaves_a_message_unread_is_named() {
    let node = open_as_rank_7();
    let peer = node.spawn(|node, parent| {
        node.await_mark();
        parent.barrier();
        parent.recv();
        node.close();
    });
    node.mark(peer.addr);
    node.barrier(&peer);
    node.send(peer.addr, b"in vain").done();
    let name = address(&peer);
    let ((), log) = Log::of(|| {
        peer.send(&[]);
        peer.join();
        node.until("a line", || !Log::so_far().lines().is_empty());
    });
    assert_says(&log, &[&name, "unread", "lost"]);
}

fn retries_print_one_line_and_a_variable_silences_it() {
    sandbox::unset_variable("FI_LOG_LEVEL");
    let vacancy = Vacancy::new();
    for quiet in ["no", "yes"] {
        Child::spawn(|_| {
            sandbox::set_variable("FI_WEFT_QUIET", quiet);
            let (node, at) = (open_as_rank_7(), vacancy.address());
            let nobody = node.av.insert_service(&at.ip().to_string(), &at.port().to_string());
            let retry = |_| assert_eq!(node.send(nobody.unwrap(), &[]).error(), FI_ECONNREFUSED);
            let ((), log) = Log::of(|| (0..50).for_each(retry));
            match quiet {
                "no" => assert_says(&log, &[&at.to_string(), "nothing listens", "FI_WEFT_IFACE"]),
                _ => assert_eq!(log.lines(), [""; 0]),
            }
        })
        .join();
    }
}

fn a_full_range_of_ports_is_named() {
    let node = open_as_rank_7();
    sandbox::set_variable("FI_WEFT_PORTS", &socket_address(&node.name()).port().to_string());
    let (second, log) = Log::of(|| Setup::default().try_open());
    assert!(second.is_err());
    assert_says(&log, &["no port is free", "FI_WEFT_PORTS"]);
}

fn a_fall_to_the_network_is_named() {
    sandbox::set_variable("FI_WEFT_LINKS", "shm,tcp");
    let node = open_as_rank_7();
    let other = Child::spawn(|parent| {
        sandbox::drop_root();
        let node = Node::open();
        parent.send(&node.name());
        node.await_mark();
        node.barrier(&parent);
        parent.await_death();
    });
    let addr = node.insert(&other.recv());
    let ((), log) = Log::of(|| {
        node.mark(addr);
        node.barrier(&other);
    });
    assert_says(&log, &["falling back to tcp", "another user"]);
}

fn statistics_end_with_the_rank_host_and_pid() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = open_as_rank_7();
    let echo = node.spawn_echo();
    node.assert_echoes(&echo);
    let log = node.close_logged();
    // Only a device's counters come between the fields that every line has and these.
    let last = if target().link == "verbs" { "" } else { " rma_received=0" };
    let end = format!("{last} rank=7 host={} pid={}", host(), std::process::id());
    assert!(matches!(log.lines()[..], [line] if line.ends_with(&end)), "{log:?}");
}

/// Only the child sends. Each side's second receive is posted after the refusal.
fn a_wrong_key_fails_directed_receives_on_both_sides() {
    let node = Setup { auth_key: Some(b"ours"), ..Setup::blocking() }.open();
    let theirs = Setup { auth_key: Some(b"theirs"), ..Setup::blocking() };
    let peer = node.spawn_with(theirs, |node, parent| {
        let first = node.recv(8).from(parent.addr).post();
        node.send(parent.addr, b"refused").post();
        assert_eq!(node.block(&first).error, FI_EACCES);
        assert_eq!(node.block(&node.recv(8).from(parent.addr).post()).error, FI_EACCES);
        node.barrier(&parent);
    });
    let anyone = node.recv(8).post();
    for _ in 0..2 {
        assert_eq!(node.block(&node.recv(8).from(peer.addr).post()).error, FI_EACCES);
    }
    node.barrier(&peer);
    assert!(!anyone.is_done());
    peer.join();
}
