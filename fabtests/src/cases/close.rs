//! What close promises: accepted means delivered, it is bounded, and nothing happens after it.

use std::time::{Duration, Instant};

use crate::harness::*;

cases! {
    first_contact_arrives_after_its_sender_has_gone [Weft],
    forced_first_contact_arrives_too [Shm],
    completed_sends_arrive_though_input_was_unread [Weft],
    one_deadline_covers_stopped_and_dead_peers [Weft],
    it_waits_for_no_reply [Weft],
    it_does_not_wait_for_a_stopped_peer_and_loses_nothing [Weft],
    both_sides_close_with_full_queues [Weft],
    nothing_is_written_or_reported_afterwards [Weft],
    nothing_read_afterwards_is_delivered [Weft],
    reopening_leaks_nothing_and_hears_no_old_message [Weft],
}

/// The receiver neither polls nor knows the sender until that has sent, closed and exited.
fn first_contact(mode: Disconnect) {
    for form in [Form::Plain, Form::Inject] {
        let node = Node::open();
        let name = node.name();
        let sender = Child::spawn(|parent| {
            let node = Node::open();
            node.set_disconnect(mode);
            let dest = node.insert(&name);
            (0..8).for_each(|n| _ = node.send(dest, &pattern(n, 500)).tag(1).form(form).done());
            parent.send(&node.name());
            node.close();
            std::process::exit(0);
        });
        let source = sender.recv();
        sender.join();
        if form == Form::Inject {
            node.settle();
        }
        let source = node.insert(&source);
        (0..8).for_each(|n| node.recv(500).tag(1).from(source).done().assert_pattern(n, 500));
    }
}

fn first_contact_arrives_after_its_sender_has_gone() {
    first_contact(Disconnect::Notify);
}

fn forced_first_contact_arrives_too() {
    first_contact(Disconnect::Force);
}

fn completed_sends_arrive_though_input_was_unread() {
    const COUNT: usize = 300;
    let len = |n: usize| [LARGE, 8, 16 * KIB, 16 * KIB, 4 * KIB][n % 5];
    let node = Node::open();
    for _ in 0..10 {
        let sender = node.spawn(|node, parent| {
            let send = |n| node.send(parent.addr, &pattern(n, len(n))).post();
            node.wait_all(&(0..COUNT).map(send).collect::<Vec<_>>());
            node.close();
            std::process::exit(0);
        });
        for n in 0..COUNT {
            // The sender may have gone.
            _ = node.endpoint.tinject(&[0; 100], sender.addr, 1);
            node.recv(len(n)).done().assert_pattern(n, len(n));
        }
        sender.join();
    }
}

/// Injects to a peer that does not read, until the link takes no more.
fn fill(node: &Node, dest: fi_addr_t) {
    let full = || node.endpoint.inject(&[0; 4 * KIB], dest) == Err(Error(FI_EAGAIN));
    node.until("the link to fill", || full() && (node.settle(), full()).1);
}

fn spawn_stopped(node: &Node) -> Peer<Child> {
    let peer = node.spawn_echo();
    node.assert_echoes(&peer);
    peer.stop();
    peer
}

fn one_deadline_covers_stopped_and_dead_peers() {
    const PEERS: u32 = 24;
    let deadline = patience() / 60;
    sandbox::set_variable("FI_WEFT_TIMEOUT", &format!("{}ms", deadline.as_millis()));
    for mode in Disconnect::BOTH {
        let node = Node::open();
        node.set_disconnect(mode);
        let mut peers: Vec<_> = (0..PEERS + 8).map(|_| spawn_stopped(&node)).collect();
        for peer in &peers {
            node.send(peer.addr, &pattern(0, LARGE)).post();
            fill(&node, peer.addr);
        }
        peers.drain(..8).for_each(|peer| _ = peer.kill());
        let start = Instant::now();
        node.close();
        assert!(start.elapsed() < deadline * PEERS / 2, "{mode:?} took {:?}", start.elapsed());
    }
}

/// Everything accepted has left, and the sends that are left await replies that will not come.
fn it_waits_for_no_reply() {
    sandbox::forbid_close_timeout();
    for mode in Disconnect::BOTH {
        let node = Node::open();
        node.set_disconnect(mode);
        let (stopped, idle, unmet) = (spawn_stopped(&node), node.spawn_echo(), node.spawn_echo());
        node.assert_echoes(&idle);
        for peer in [&stopped, &idle, &unmet] {
            node.send(peer.addr, &pattern(0, LARGE)).post();
            node.send(peer.addr, b"word").flags(FI_DELIVERY_COMPLETE).post();
        }
        node.close_promptly();
    }
}

/// The peer's first act afterwards is to write, which resets a connection that has been closed.
fn it_does_not_wait_for_a_stopped_peer_and_loses_nothing() {
    sandbox::forbid_close_timeout();
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        node.await_mark();
        node.mark(parent.addr);
        let count = parent.recv_number() as usize;
        _ = node.endpoint.inject(&[0; 8], parent.addr);
        (0..count).for_each(|n| node.recv(4 * KIB).done().assert_pattern(n, 4 * KIB));
    });
    node.mark(peer.addr);
    node.await_mark();
    peer.stop();
    let send = |n| node.send(peer.addr, &pattern(n, 4 * KIB)).post();
    let sends: Vec<_> = (0..500).map(send).collect();
    node.until("the first send", || sends[0].is_done());
    node.settle();
    let completed = sends.iter().take_while(|send| send.is_done()).count();
    node.close_promptly();
    peer.resume();
    peer.send_number(completed as u64);
    peer.join();
}

/// Each side's unsent bytes can leave only if the other drains its input while it closes.
fn both_sides_close_with_full_queues() {
    sandbox::forbid_close_timeout();
    group(2, |rank| {
        for modes in [[0, 0], [0, 1], [1, 1]] {
            let node = Node::open();
            node.set_disconnect(Disconnect::BOTH[modes[rank.index]]);
            all_to_all(&node, rank, &[8]);
            rank.barrier(|| node.progress());
            rank.gather(&[]);
            let other = 1 - rank.index as fi_addr_t;
            while node.endpoint.inject(&[0; 4 * KIB], other).is_ok() {}
            (0..50).for_each(|_| _ = node.send(other, &[0; 16 * KIB]).try_post());
            rank.gather(&[]);
            node.close_promptly();
        }
    });
}

const LONG: usize = 32 * MIB;

fn nothing_is_written_or_reported_afterwards() {
    for (mode, polls) in Disconnect::BOTH.into_iter().flat_map(|mode| [(mode, 0), (mode, 5)]) {
        let node = Node::open();
        node.set_disconnect(mode);
        let receives = [node.recv(LONG).post(), node.recv(8).post()];
        let sender = node.spawn(|node, parent| {
            let send = node.send(parent.addr, &pattern(0, LONG)).post();
            node.mark(parent.addr);
            node.listen(&parent);
            node.outcome(&send);
            assert_ne!(node.send(parent.addr, b"too late").flags(FI_DELIVERY_COMPLETE).error(), 0);
        });
        node.await_mark();
        (0..polls).for_each(|_| node.progress());

        let (stack, _buffers) = node.into_parts();
        stack.endpoint.close().unwrap();
        let at_close = receives.each_ref().map(Ticket::snapshot);
        // Entries from before the close may still wait.
        while stack.cq.read(&mut [Default::default()]).is_ok() {}
        sender.send(&[]);
        until("the sender", || {
            assert_eq!(stack.cq.read(&mut [Default::default()]), Err(Error(FI_EAGAIN)));
            sender.is_ready()
        });
        sender.join();
        assert!(receives.each_ref().map(Ticket::snapshot) == at_close, "{mode:?}");
    }
}

/// The sender closes and reuses its buffer: before the receive is posted, or while it is served.
fn nothing_read_afterwards_is_delivered() {
    let (node, payload) = (Node::open(), pattern(0, LONG));
    for (round, mode) in Disconnect::BOTH.repeat(6).into_iter().enumerate() {
        let sender = node.spawn(|node, parent| {
            node.set_disconnect(mode);
            let send = node.send(parent.addr, &payload).post();
            node.mark(parent.addr);
            parent.recv();
            std::thread::sleep(Duration::from_millis(round as u64));
            node.close();
            send.scribble();
            parent.send(&[]);
            parent.await_death();
        });
        node.await_mark();
        let early = (round >= 2).then(|| node.recv(LONG).post());
        sender.send(&[]);
        if early.is_some() {
            node.listen(&sender)
        } else {
            sender.recv()
        };

        let receive = early.unwrap_or_else(|| node.recv(LONG).post());
        node.settle();
        _ = node.endpoint.cancel(receive.context());
        let done = node.outcome(&receive);
        assert!(done.error != 0 || (round >= 2 && done.bytes == payload), "round {round}");
    }
}

fn reopening_leaks_nothing_and_hears_no_old_message() {
    const ROUNDS: usize = 1000;
    let vacancy = Vacancy::new();
    let setup = vacancy.setup();
    let partner = Child::spawn(|parent| {
        let node = Node::open();
        parent.send(&node.name());
        let dest = node.insert(&vacancy.name);
        for round in 0..ROUNDS {
            node.recv(8).done().assert_pattern(round, 8);
            // The second is left unread, for a later life to stumble on.
            let answers = [(); 2].map(|()| node.send(dest, &pattern(round, 8)).post());
            node.wait_all(&answers);
            parent.send(&[]);
        }
    });
    let name = partner.recv();
    let live = |round| {
        let node = setup.open();
        node.set_disconnect(Disconnect::BOTH[round % 2]);
        node.send(node.insert(&name), &pattern(round, 8)).done();
        node.recv(8).done().assert_pattern(round, 8);
        node.listen(&partner);
        node.close();
    };
    (0..100).for_each(live);
    let before = usage::Holdings::now();
    (100..ROUNDS).for_each(live);
    before.assert_no_growth();
    partner.join();
}
