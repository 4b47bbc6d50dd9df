//! Waiting on any queue or counter moves every endpoint of the domain, whatever it is bound to.

#![allow(unsafe_code)]

use std::thread;

use weft_client::{Fabric, Waitable};

use crate::harness::*;

cases! {
    every_kind_of_wait_moves_an_unrelated_endpoint [Weft],
    it_moves_each_of_hundreds_of_idle_endpoints [Weft],
    it_takes_over_from_a_thread_that_stops_polling [Weft],
    it_takes_over_from_a_thread_that_has_exited [Weft],
}

/// A call by which a program waits.
#[derive(Clone, Copy, Debug)]
enum Call {
    CqRead,
    CqSread,
    CqDescriptor,
    CounterRead,
    CounterWait,
}

impl Call {
    const ALL: [Self; 5] =
        [Self::CqRead, Self::CqSread, Self::CqDescriptor, Self::CounterRead, Self::CounterWait];

    /// Waits for the first message to `observer`, with calls on its queue or counter alone.
    fn for_message(self, fabric: &Fabric, observer: &Dedicated) {
        let Dedicated { endpoint, cq, counter, .. } = observer;
        // SAFETY: the buffer is empty.
        unsafe { endpoint.recv(&mut [], FI_ADDR_UNSPEC, 1) }.unwrap();
        let (mut entry, awaited) = ([Default::default()], format!("{self:?}"));
        match self {
            Self::CqRead => until(&awaited, || cq.read(&mut entry) == Ok(1)),
            Self::CqSread => assert_eq!(cq.sread(&mut entry, patience_ms()), Ok(1)),
            Self::CqDescriptor => until(&awaited, || {
                if fabric.trywait(cq).is_ok() {
                    assert!(readable(cq.wait_fd().unwrap(), patience()), "a wakeup was missed");
                }
                cq.read(&mut entry) == Ok(1)
            }),
            Self::CounterRead => until(&awaited, || counter.read() == 1),
            Self::CounterWait => counter.wait(1, patience_ms()).unwrap(),
        }
    }
}

/// Starts a child that runs `prelude`, trades the long messages of [`post_transfers`] with the
/// node's endpoint, and only then sends to `observer`.
fn spawn_partner(
    node: &Node,
    observer: &Dedicated,
    prelude: impl FnOnce(&Node, &Peer),
) -> Peer<Child> {
    let observer = observer.name();
    node.spawn(|node, parent| {
        prelude(&node, &parent);
        node.listen(&parent);
        node.recv(LARGE).done().assert_pattern(0, LARGE);
        let_it_fall_asleep();
        node.send(parent.addr, &pattern(1, LARGE)).flags(FI_DELIVERY_COMPLETE).done();
        node.send(node.insert(&observer), &[]).done();
        node.listen(&parent);
    })
}

/// Posts a send and a receive that both need the endpoint to be polled. A send in pieces cannot be
/// read by its receiver alone.
fn post_transfers(node: &Node, partner: &Peer<Child>) -> [Ticket; 2] {
    let send = node.send(partner.addr, &pattern(0, LARGE)).form(Form::Vector).post();
    let receive = node.recv(LARGE).post();
    partner.send(&[]);
    [send, receive]
}

fn check_transfers(node: &Node, partner: Peer<Child>, [send, receive]: [Ticket; 2]) {
    node.wait(&send);
    node.wait(&receive).assert_pattern(1, LARGE);
    partner.send(&[]);
    partner.join();
}

/// Runs `prelude` in a partner and `before` here, and then leaves the node's endpoint to `wait`.
fn assert_moves(
    node: &Node,
    wait: Call,
    prelude: impl FnOnce(&Node, &Peer),
    before: impl FnOnce(&Peer<Child>),
) {
    let observer = Dedicated::open(node);
    let partner = spawn_partner(node, &observer, prelude);
    before(&partner);
    let transfers = post_transfers(node, &partner);
    wait.for_message(&node.fabric, &observer);
    check_transfers(node, partner, transfers);
}

fn every_kind_of_wait_moves_an_unrelated_endpoint() {
    for threading in [FI_THREAD_DOMAIN, FI_THREAD_SAFE] {
        for wait in Call::ALL {
            assert_moves(&Setup { threading, ..Setup::default() }.open(), wait, |_, _| (), |_| ());
        }
    }
}

fn it_moves_each_of_hundreds_of_idle_endpoints() {
    let node = Node::open();
    let idle: Vec<_> = (0..300).map(|_| Dedicated::open(&node)).collect();
    let names: Vec<_> = idle.iter().map(Dedicated::name).collect();
    // Each kind of wait meets endpoints that were never used.
    for (wait, names) in Call::ALL.into_iter().zip(names.chunks(60)) {
        let reach_all = |node: &Node, _: &Peer| {
            let send = |name: &Vec<u8>| {
                node.send(node.insert(name), b"word").flags(FI_DELIVERY_COMPLETE).post()
            };
            node.wait_all(&names.iter().map(send).collect::<Vec<_>>());
        };
        assert_moves(&node, wait, reach_all, |_| ());
    }
}

fn ping_pong(node: &Node, parent: &Peer) {
    Flow::new(&node.endpoint, &node.cq, parent.addr).ping_pong(false);
}

/// The wait begins while the other thread still polls, so it must notice that thread's silence.
fn it_takes_over_from_a_thread_that_stops_polling() {
    for threading in [FI_THREAD_COMPLETION, FI_THREAD_SAFE] {
        for wait in Call::ALL {
            let node = Setup { threading, ..Setup::default() }.open();
            let (observer, fabric) = (Dedicated::open(&node), &node.fabric);
            let partner = spawn_partner(&node, &observer, ping_pong);
            let transfers = thread::scope(|scope| {
                scope.spawn(|| wait.for_message(fabric, &observer));
                let_it_fall_asleep();
                Flow::new(&node.endpoint, &node.cq, partner.addr).ping_pong(true);
                post_transfers(&node, &partner)
            });
            check_transfers(&node, partner, transfers);
        }
    }
}

fn it_takes_over_from_a_thread_that_has_exited() {
    for wait in Call::ALL {
        let node = Node::open();
        assert_moves(&node, wait, ping_pong, |partner| {
            let flow = Flow::new(&node.endpoint, &node.cq, partner.addr);
            thread::scope(|scope| scope.spawn(|| flow.ping_pong(true)).join().unwrap());
        });
    }
}
