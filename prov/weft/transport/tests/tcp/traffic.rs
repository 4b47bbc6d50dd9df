//! Messages between living peers.

use std::net::Ipv6Addr;
use std::thread;

use weft_transport::*;

use crate::node::{LABEL, Node, payload, until};

const SIZES: [usize; 10] =
    [0, 1, 488, 1024, 1025, 4096, 16 << 10, (16 << 10) + 1, 1 << 20, 24 << 20];

#[test]
fn every_size_arrives_at_every_level_while_both_sides_sleep() {
    let levels = [Level::Inject, Level::Transmit, Level::Delivery, Level::Match];
    let messages = levels.into_iter().flat_map(|level| SIZES.map(|len| (len, level)));
    let count = messages.clone().count();
    let (a, b) = (Node::new(), Node::new());
    thread::scope(|scope| {
        for (to, mut node) in [b.address, a.address].into_iter().zip([a, b]) {
            let messages = messages.clone();
            scope.spawn(move || {
                for (len, level) in messages.clone() {
                    node.recv(Some(to), len);
                    node.send(to, payload(len), level);
                }
                node.sleep_until(|node| {
                    node.done.sent.len() + node.done.received.len() == 2 * count
                });
                assert_eq!(node.done.sent, vec![Ok(()); count]);
                let mut lens: Vec<_> = messages.map(|(len, _)| len).collect();
                for received in node.done.received {
                    let received = received.unwrap();
                    lens.remove(lens.iter().position(|&len| len == received.len()).unwrap());
                    assert!(received == payload(received.len()));
                }
                node.context.close(Disconnect::Notify);
            });
        }
    });
}

#[test]
fn ipv6_is_reached_from_either_family() {
    let v6 = || Node::with(|config| config.listen.set_ip(Ipv6Addr::LOCALHOST.into()));
    assert_eq!(v6().reach(&mut v6()), [LinkKind::Tcp]);
    assert_eq!(Node::new().reach(&mut v6()), [LinkKind::Tcp]);
}

#[test]
fn delivery_waits_for_the_receiver_and_inject_does_not() {
    let (mut a, mut b) = (Node::new(), Node::new());
    a.send(b.address, payload(8), Level::Inject);
    a.send(b.address, payload(8), Level::Transmit);
    until([&mut a], |[a]| !a.done.sent.is_empty());
    (0..1000).for_each(|_| _ = a.progress());
    assert_eq!(a.done.sent.len(), 1);
    // The receiver's last call is the one that completes its receives.
    (0..2).for_each(|_| b.recv(None, 8));
    until([&mut b], |[b]| b.done.received.len() == 2);
    b.context.close(Disconnect::Force);
    until([&mut a], |[a]| a.done.sent.len() == 2);
    assert_eq!(a.done.sent, [Ok(()); 2]);
}

#[test]
fn a_burst_arrives_though_its_sender_never_calls_again() {
    let (mut a, mut b) = (Node::new(), Node::new());
    for len in 0..200 {
        a.inject(b.address, &payload(len)).unwrap();
        b.recv(None, len);
    }
    b.sleep_until(|b| b.done.received.len() == 200);
    assert_eq!(b.done.received, Vec::from_iter((0..200).map(|len| Ok(payload(len)))));
}

#[test]
fn a_completed_send_needs_no_further_call_of_its_sender() {
    let (mut a, mut b) = (Node::new(), Node::new());
    for len in [5 << 20, 9 << 20, 13 << 20] {
        b.recv(None, len);
        a.send(b.address, payload(len), Level::Inject);
        until([&mut b, &mut a], |[_, a]| a.done.sent.pop().is_some());
        b.sleep_until(|b| !b.done.received.is_empty());
        assert!(b.done.received.pop() == Some(Ok(payload(len))));
    }
}

#[test]
fn a_sleeper_is_woken_when_the_window_opens() {
    const COUNT: usize = 200;
    let (mut a, mut b) = (Node::new(), Node::new());
    (0..COUNT).for_each(|_| a.send(b.address, payload(4096), Level::Inject));
    (0..COUNT).for_each(|_| b.recv(None, 4096));
    assert!(a.done.sent.len() < COUNT);
    thread::scope(|scope| {
        scope.spawn(|| a.sleep_until(|a| a.done.sent.len() == COUNT));
        b.sleep_until(|b| b.done.received.len() == COUNT);
    });
    assert_eq!(a.done.sent, [Ok(()); COUNT]);
}

#[test]
fn a_long_message_travels_while_its_sender_makes_no_call() {
    let (mut a, mut b) = (Node::new(), Node::new());
    a.send(b.address, payload(1), Level::Delivery);
    b.recv(None, 1);
    until([&mut a, &mut b], |[a, _]| a.done.sent.pop().is_some());
    for (len, room, posted) in [
        (64 << 10, 64 << 10, true),
        (64 << 10, 64 << 10, false),
        (300 << 10, 300 << 10, true),
        (300 << 10, 300 << 10, false),
        (300 << 10, 5, true),
    ] {
        b.done.received.clear();
        a.send(b.address, payload(len), Level::Inject);
        if !posted {
            let any = Selector { queue: LABEL.queue, tag: 0, ignore: 0, source: None };
            until([&mut b], |[b]| b.context.peek(&any).is_some());
        }
        b.recv(None, room);
        b.sleep_until(|b| !b.done.received.is_empty());
        assert!(b.done.received == [Ok(payload(len)[..room].to_vec())]);
        until([&mut a, &mut b], |[a, _]| a.done.sent.pop() == Some(Ok(())));
    }
}

#[test]
fn past_the_budget_a_long_message_is_dropped_and_sent_again() {
    const LEN: usize = 300 << 10;
    let (mut a, mut b) = (Node::new(), Node::with(|config| config.unexpected_budget = LEN / 2));
    let any = Selector { queue: LABEL.queue, tag: 0, ignore: 0, source: None };
    a.send(b.address, payload(LEN), Level::Inject);
    until([&mut a, &mut b], |[_, b]| b.context.peek(&any).is_some());
    b.recv(None, LEN);
    assert!(b.done.received.is_empty(), "it was kept");
    until([&mut a, &mut b], |[a, b]| a.done.sent == [Ok(())] && !b.done.received.is_empty());
    assert!(b.done.received == [Ok(payload(LEN))]);
}

#[test]
fn many_busy_peers_are_all_served_in_order() {
    let mut hub = Node::new();
    let mut peers: Vec<_> = (0..24).map(|_| Node::new()).collect();
    for round in 1..40 {
        for peer in &mut peers {
            peer.inject(hub.address, &payload(round)).unwrap();
            hub.recv(Some(peer.address), 64);
        }
        until([&mut hub], |[hub]| hub.done.received.len() == peers.len());
        assert!(hub.done.received.drain(..).all(|received| received == Ok(payload(round))));
    }
}

#[test]
fn a_peer_that_was_busy_for_long_is_still_heard_when_it_has_gone_quiet() {
    let (mut a, mut b) = (Node::new(), Node::new());
    for asleep in [false, true] {
        for _ in 0..100 {
            b.recv(None, 0);
            a.inject(b.address, &[]).unwrap();
            until([&mut a, &mut b], |[_, b]| b.done.received.pop().is_some());
        }
        b.recv(None, 0);
        if asleep {
            assert!(matches!(b.context.arm(), Wait::Sleep(_)));
        } else {
            (0..1000).for_each(|_| _ = b.progress());
        }
        a.inject(b.address, &[]).unwrap();
        b.sleep_until(|b| !b.done.received.is_empty());
        assert_eq!(b.done.received.pop(), Some(Ok(Vec::new())));
    }
}

#[test]
fn a_context_reaches_itself() {
    let mut a = Node::new();
    a.recv(None, 1 << 20);
    a.send(a.address, payload(1 << 20), Level::Delivery);
    until([&mut a], |[a]| a.done.sent == [Ok(())]);
    assert!(a.done.received == [Ok(payload(1 << 20))]);
}

#[test]
fn a_restarted_peer_is_reached_again_and_gets_nothing_old() {
    // An address of its own, so that no other test takes the port in between.
    let mut old = Node::with(|config| config.listen.set_ip([127, 0, 1, 1].into()));
    let (mut a, address) = (Node::new(), old.address);
    a.send(address, payload(1), Level::Delivery);
    until([&mut a, &mut old], |[a, _]| a.done.sent.pop().is_some());
    a.send(address, payload(2), Level::Delivery);
    old.context.close(Disconnect::Force);
    let mut new = Node::with(|config| config.listen = address.into());
    until([&mut a], |[a]| !a.done.sent.is_empty());
    assert_eq!(a.done.sent.pop(), Some(Err(Error::Reset)));
    assert_eq!(a.reach(&mut new), [LinkKind::Tcp]);
}
