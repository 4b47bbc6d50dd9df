//! What a close delivers, and how long it may take.

use std::thread;
use std::time::{Duration, Instant};

use weft_transport::*;

use crate::log;
use crate::node::{HANG, Node, payload, until};

fn closing_within(timeout: Duration) -> Node {
    Node::with(|config| config.close_timeout = timeout)
}

/// Injects all that a receiver's kernel takes by itself. Returns how many were accepted.
fn flood(from: &mut Node, to: Address) -> usize {
    std::iter::from_fn(|| from.inject(to, &payload(4096)).ok()).count()
}

fn expect_flood(node: &mut Node, count: usize) {
    (0..count).for_each(|_| node.recv(None, 4096));
    node.sleep_until(|node| node.done.received.len() == count);
    assert!(node.done.received.drain(..).all(|received| received == Ok(payload(4096))));
}

#[test]
fn a_first_inject_outlives_its_sender_in_both_modes() {
    for how in [Disconnect::Notify, Disconnect::Force] {
        let (mut a, mut b) = (Node::new(), Node::new());
        a.inject(b.address, &payload(100)).unwrap();
        a.context.close(how);
        b.recv(Some(a.address), 100);
        b.sleep_until(|b| !b.done.received.is_empty());
        assert_eq!(b.done.received, [Ok(payload(100))]);
        assert_eq!(log::take(), [""; 0]);
    }
}

#[test]
fn a_directed_receive_fails_by_force_and_stays_by_notice() {
    for (how, outcome) in [(Disconnect::Notify, None), (Disconnect::Force, Some(Err(Error::Reset)))]
    {
        let (mut a, mut b) = (Node::new(), Node::new());
        a.send(b.address, payload(1), Level::Delivery);
        until([&mut a, &mut b], |[a, _]| !a.done.sent.is_empty());
        (0..2).for_each(|_| b.recv(Some(a.address), 1));
        a.context.close(how);
        b.sleep_until(|b| b.context.peers().addresses().is_empty());
        assert_eq!(b.done.received.get(1).cloned(), outcome);
    }
}

/// Its first act afterwards resets the connection, and with that goes all that its kernel lacks.
#[test]
fn all_that_was_accepted_reaches_a_peer_that_reads_only_after_the_close() {
    let complete = |a: &mut Node, to| {
        (0..500).for_each(|_| a.send(to, payload(4096), Level::Inject));
        (0..100).for_each(|_| _ = a.progress());
        assert!(a.done.sent.len() < 500, "the window is too wide for this test");
        a.done.sent.len()
    };
    for fill in [flood, complete] {
        let (mut a, mut b) = (closing_within(2 * HANG), Node::new());
        a.send(b.address, payload(1), Level::Delivery);
        b.recv(None, 1);
        until([&mut a, &mut b], |[a, _]| a.done.sent.pop().is_some());
        b.done.received.clear();
        flood(&mut b, a.address);
        let (count, address, start) = (fill(&mut a, b.address), a.address, Instant::now());
        a.context.close(Disconnect::Notify);
        assert!(count > 0 && start.elapsed() < HANG);
        assert_eq!(log::take(), [""; 0]);
        _ = b.inject(address, &[]);
        expect_flood(&mut b, count);
        // The loss of that last inject is logged.
        drop(b);
        log::take();
    }
}

#[test]
fn peers_that_never_read_hold_up_no_close() {
    let mut closers = [(); 3].map(|()| closing_within(2 * HANG));
    let mut peers = [(); 8].map(|()| Node::new());
    let counts = peers.each_ref().map(|to| closers.each_mut().map(|it| flood(it, to.address)));
    let start = Instant::now();
    Context::close_all(closers.map(|node| node.context).into(), Disconnect::Notify);
    assert!(start.elapsed() < HANG);
    for (peer, counts) in peers.iter_mut().zip(counts) {
        expect_flood(peer, counts.iter().sum());
    }
    assert_eq!(log::take(), [""; 0]);
}

#[test]
fn close_does_not_wait_for_a_send_that_has_not_completed() {
    // The sender's kernel takes all of the second, and the receiver's does not.
    for (len, level) in [(64 << 20, Level::Inject), (512 << 10, Level::Delivery)] {
        let (mut a, mut b) = (closing_within(2 * HANG), Node::new());
        a.send(b.address, payload(len), level);
        b.recv(None, len);
        // Each side takes one turn. A message that went eagerly leaves its sender nothing to do.
        for node in [&mut b, &mut a] {
            let start = Instant::now();
            while !node.progress() && start.elapsed() < Duration::from_millis(200) {}
        }
        while a.progress() {}
        let start = Instant::now();
        a.context.close(Disconnect::Notify);
        assert!(start.elapsed() < HANG);
        b.sleep_until(|b| !b.done.received.is_empty());
        // The kernel may still send it all.
        let whole = level == Level::Delivery && b.done.received == [Ok(payload(len))];
        assert!(whole || b.done.received == [Err(Error::Reset)]);
    }
}

#[test]
fn two_that_close_with_full_queues_do_not_wait_for_each_other() {
    for _ in 0..20 {
        let (mut a, mut b) = (closing_within(2 * HANG), closing_within(2 * HANG));
        flood(&mut a, b.address);
        flood(&mut b, a.address);
        let start = Instant::now();
        thread::scope(|scope| {
            for node in [a, b] {
                scope.spawn(|| node.context.close(Disconnect::Notify));
            }
        });
        assert!(start.elapsed() < HANG);
    }
}

#[test]
fn a_disconnect_of_one_peer_delivers_without_blocking() {
    let (mut a, mut b) = (closing_within(HANG), Node::new());
    let count = flood(&mut a, b.address);
    assert!(a.context.peers().disconnect(b.address));
    until([&mut a], |[a]| a.context.peers().addresses().is_empty());
    (0..count).for_each(|_| b.recv(None, 4096));
    until([&mut a, &mut b], |[_, b]| b.done.received.len() == count);
    assert!(b.done.received.iter().all(|received| *received == Ok(payload(4096))));
}

#[test]
fn a_sender_learns_that_its_receiver_closed_without_reading() {
    let (mut a, b) = (Node::new(), Node::new());
    a.inject(b.address, &payload(100)).unwrap();
    b.context.close(Disconnect::Notify);
    a.sleep_until(|a| a.context.peers().addresses().is_empty());
    log::expect(&[&b.address.to_string(), "124 bytes unread"]);
}
