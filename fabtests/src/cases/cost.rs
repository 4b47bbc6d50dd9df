//! What the steady small-message path does not do.

#![allow(unsafe_code)]

use crate::harness::*;

cases! {
    small_messages_allocate_nothing [Weft],
    small_messages_make_no_system_call [Shm],
}

const ROUNDS: usize = 10_000;

/// Two endpoints that one thread drives, so that neither is ever idle.
struct Loop {
    nodes: [Node; 2],
    /// Each node's address for the other.
    peers: [fi_addr_t; 2],
}

impl Loop {
    fn warmed_up() -> Self {
        let nodes = [Node::open(), Node::open()];
        let peers = [nodes[0].insert(&nodes[1].name()), nodes[1].insert(&nodes[0].name())];
        let warmed = Self { nodes, peers };
        // Only one side connects, so that the greetings are over when the first message is.
        let receive = warmed.nodes[1].recv(0).post();
        let send = warmed.nodes[0].send(peers[0], &[]).post();
        warmed.nodes[0].until("first contact", || {
            warmed.nodes[1].progress();
            receive.is_done() && send.is_done()
        });
        warmed.run();
        warmed
    }

    /// Each round has two messages: a send to a posted receive, and an unexpected inject.
    fn run(&self) {
        let (payload, mut buffer) = ([7_u8; 8], [0_u8; 8]);
        for round in 0..ROUNDS {
            let (from, to, tag) = (round % 2, 1 - round % 2, round as u64);
            let (sender, receiver) = (&self.nodes[from].endpoint, &self.nodes[to].endpoint);
            // SAFETY: `collect` returns only once the operations have ended.
            unsafe {
                receiver.trecv(&mut buffer[..], self.peers[to], tag, 0, 1).unwrap();
                sender.tinject(&payload, self.peers[from], !tag).unwrap();
                sender.tsend(&payload[..], self.peers[from], tag, 2).unwrap();
                self.collect(2);
                receiver.trecv(&mut buffer[..], FI_ADDR_UNSPEC, !tag, 0, 3).unwrap();
                self.collect(1);
            }
            assert_eq!(std::mem::take(&mut buffer), payload);
        }
    }

    fn collect(&self, mut count: usize) {
        let deadline = Deadline::start();
        for (poll, node) in self.nodes.iter().cycle().enumerate() {
            count -= node.cq.read(&mut [Default::default()]).unwrap_or(0);
            if count == 0 {
                return;
            }
            if poll % 1000 == 999 {
                deadline.check("a completion");
            }
        }
    }
}

fn small_messages_allocate_nothing() {
    let at_first = meter::allocations();
    let steady = Loop::warmed_up();
    let before = meter::allocations();
    assert!(before > at_first, "allocations are not being counted");
    steady.run();
    assert_eq!(meter::allocations() - before, 0);
}

/// Progress looks for new peers now and then, by the clock, and that is all that it may do.
fn small_messages_make_no_system_call() {
    let mut calls = meter::system_calls(Loop::warmed_up, Loop::run);
    // Where the kernel lends no clock to programs, reading it is a call.
    calls.remove(&libc::SYS_clock_gettime);
    let total: usize = calls.values().sum();
    assert!(total < ROUNDS / 10, "for {ROUNDS} rounds, calls by number: {calls:?}");
}
