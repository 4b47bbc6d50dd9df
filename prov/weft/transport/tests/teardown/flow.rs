//! The budget for unexpected messages, and the cap above it.

use weft_transport::*;

use crate::log;
use crate::node::{LABEL, Node, payload, until};

const MIB: usize = 1 << 20;
const BUDGET: usize = 2 * MIB;

/// What a small budget leaves for headers and injects before the cap.
const HEADROOM: usize = 16 * MIB;

/// What a sender may have under way before it hears of any limit.
const WINDOW: usize = MIB;

fn node() -> Node {
    Node::with(|config| (config.links, config.unexpected_budget) = (vec![LinkKind::Shm], BUDGET))
}

/// Polls both until neither has anything to do. Over shared memory, that is for good.
fn settle(one: &mut Node, other: &mut Node) {
    // After `arm`, progress asks the link for events at once.
    let busy = |node: &mut Node| (node.context.arm() == Wait::Busy) | node.progress();
    while busy(one) | busy(other) {}
}

fn numbered(number: usize, len: usize) -> Vec<u8> {
    [&number.to_le_bytes()[..], &vec![0; len - size_of::<usize>()]].concat()
}

/// Receives `count` numbered messages, which must come in order.
fn drain(receiver: &mut Node, sender: &mut Node, count: usize, len: usize) {
    (0..count).for_each(|_| receiver.recv(Some(sender.address), len));
    until([receiver, sender], |[receiver, _]| receiver.done.received.len() == count);
    assert!(receiver.done.received.drain(..).eq((0..count).map(|n| Ok(numbered(n, len)))));
}

#[test]
fn past_the_budget_payloads_wait_and_a_later_message_still_completes() {
    let (mut sender, mut receiver, count, len) = (node(), node(), 2000, 8192);
    sender.send(receiver.address, numbered(0, len), Level::Inject);
    until([&mut receiver], |[receiver]| !receiver.peers().is_empty());
    (1..count).for_each(|n| sender.send(receiver.address, numbered(n, len), Level::Inject));
    settle(&mut sender, &mut receiver);
    let held = sender.done.sent.len() * len;
    assert!((BUDGET - WINDOW..=BUDGET + WINDOW).contains(&held), "{held} bytes are held");

    let (label, to) = (Label { tag: 7, ..LABEL }, &mut EpAddr::new(receiver.address));
    sender.context.send(to, label, payload(len), Level::Inject, &mut sender.done).unwrap();
    let selector = Selector { queue: LABEL.queue, tag: 7, ignore: 0, source: None };
    receiver.context.recv(selector, vec![0; len], &mut receiver.done);
    until([&mut sender, &mut receiver], |[_, receiver]| !receiver.done.received.is_empty());
    assert_eq!(receiver.done.received.pop(), Some(Ok(payload(len))));

    drain(&mut receiver, &mut sender, count, len);
    settle(&mut sender, &mut receiver);
    assert_eq!(sender.done.sent, vec![Ok(()); count + 1]);
    // With the pressure gone, a payload again goes ahead of its receive.
    sender.send(receiver.address, payload(len), Level::Inject);
    assert_eq!(sender.done.sent.len(), count + 2);
    assert_eq!(log::take(), [""; 0]);
}

#[test]
fn past_the_cap_only_the_flooder_is_stalled_and_nothing_is_dropped() {
    let (mut flooder, mut receiver, mut modest) = (node(), node(), node());
    let mut count = 0;
    loop {
        let before = count;
        while flooder.inject(receiver.address, &numbered(count, MAX_INJECT)) != Err(Error::Busy) {
            count += 1;
            assert!(count * MAX_INJECT <= BUDGET + HEADROOM + WINDOW, "the flood is not stalled");
        }
        if count == before {
            break;
        }
        until([&mut receiver], |[receiver]| !receiver.peers().is_empty());
        settle(&mut flooder, &mut receiver);
    }
    assert!(count * MAX_INJECT > HEADROOM, "it was stalled after {count} messages");
    log::expect(&["stalling", &flooder.address.to_string()]);

    // Several windows' worth, so it is given credit.
    for _ in 0..1000 {
        until([&mut modest, &mut receiver], |[modest, receiver]| {
            modest.inject(receiver.address, &payload(MAX_INJECT)).is_ok()
        });
        receiver.recv(Some(modest.address), MAX_INJECT);
        until([&mut receiver], |[receiver]| receiver.done.received.pop().is_some());
    }
    assert_eq!(flooder.inject(receiver.address, &payload(MAX_INJECT)), Err(Error::Busy));

    flooder.send(receiver.address, numbered(count, MAX_INJECT), Level::Inject);
    drain(&mut receiver, &mut flooder, count + 1, MAX_INJECT);
}
