//! The fast paths of short messages, and what must hold although they skip work.

use weft_transport::*;

use crate::node::{LABEL, Node, payload, until};
use crate::{nodes, restartable};

/// A sender whose epaddr has an open fast path, and its receiver.
fn connected() -> (Node, EpAddr, Node) {
    let [sender] = nodes(LinkKind::Shm);
    connect(sender)
}

fn connect(mut sender: Node) -> (Node, EpAddr, Node) {
    let [mut receiver] = nodes(LinkKind::Shm);
    let mut to = EpAddr::new(receiver.address);
    receiver.recv(None, 0);
    sender.context.inject(&mut to, LABEL, &[]).unwrap();
    until([&mut receiver], |[receiver]| receiver.done.received.pop().is_some());
    (sender, to, receiver)
}

#[test]
fn every_inline_length_arrives_and_is_counted_across_many_windows_of_credit() {
    let (mut sender, mut to, mut receiver) = connected();
    let (rounds, mut fast) = (1000, 0);
    for _ in 0..rounds {
        for len in 0..=32 {
            receiver.recv(Some(sender.address), 32);
            match sender.context.try_inject(&to, LABEL, &payload(len)) {
                true => fast += 1,
                false => sender.context.inject(&mut to, LABEL, &payload(len)).unwrap(),
            }
        }
        until([&mut sender, &mut receiver], |[_, receiver]| receiver.done.received.len() == 33);
        assert!(receiver.done.received.drain(..).eq((0..=32).map(|len| Ok(payload(len)))));
    }
    assert!(fast > 32 * rounds, "only {fast} took the fast path");
    let (sent, received) = (sender.close(Disconnect::Force), receiver.close(Disconnect::Force));
    let expected = (1 + 33 * rounds, (0..=32).sum::<u64>() * rounds);
    assert_eq!((sent.sent, sent.sent_bytes), expected);
    assert_eq!((received.received, received.received_bytes), expected);
}

#[test]
fn the_fast_path_overtakes_no_backlog() {
    let (mut sender, to, receiver) = connected();
    // These fill the ring's data area, and leave it slots to spare.
    (0..40).for_each(|_| sender.send(receiver.address, payload(MAX_EAGER), Level::Inject));
    assert!(sender.done.sent.len() < 40);
    assert!(!sender.context.try_inject(&to, LABEL, &[]));
}

#[test]
fn an_epaddr_of_one_context_does_not_misdirect_another() {
    let ((_, mut to, mut receiver), (mut sender, _, _other)) = (connected(), connected());
    assert!(!sender.context.try_inject(&to, LABEL, &[]));
    sender.context.inject(&mut to, LABEL, &payload(8)).unwrap();
    receiver.recv(Some(sender.address), 8);
    receiver.sleep_until(|receiver| receiver.done.received == [Ok(payload(8))]);
}

#[test]
fn a_restarted_peer_does_not_overtake_what_it_sent_before() {
    let (mut old, _, mut receiver) = connect(restartable(LinkKind::Shm, 6));
    let address = old.address;
    (1..=3).for_each(|len| old.inject(receiver.address, &payload(len)).unwrap());
    old.close(Disconnect::Notify);
    let mut new =
        Node::with(|config| (config.links, config.listen) = (vec![LinkKind::Shm], address.into()));
    new.inject(receiver.address, &payload(4)).unwrap();
    // A first send accepts the pending connections, and reads no frame.
    let [third] = nodes(LinkKind::Shm);
    receiver.inject(third.address, &[]).unwrap();
    for len in 1..=4 {
        receiver.recv(Some(address), 8);
        receiver.sleep_until(|receiver| !receiver.done.received.is_empty());
        assert_eq!(receiver.done.received.pop(), Some(Ok(payload(len))));
    }
}
