//! Several rails, as further addresses of loopback.

use weft_transport::*;

use crate::log;
use crate::node::{Node, payload, until};

const LONG: usize = 8 << 20;

/// Each rail is the last byte of its address, or 0 if it is missing.
fn railed(rails: &[u8]) -> Node {
    let rail = |&it: &u8| (it > 0).then(|| Rail::Interface([127, 0, 0, it].into()));
    Node::with(|config| {
        config.rails = rails.iter().map(rail).collect();
        config.thresholds.min_stripe = 64 << 10;
    })
}

/// Sends a long message and a short one, and says which rails carried pieces.
fn carriers(mut from: Node, mut to: Node) -> [bool; MAX_RAILS] {
    for len in [LONG, 8] {
        to.recv(None, len);
        from.send(to.address, payload(len), Level::Inject);
    }
    until([&mut from, &mut to], |[from, to]| {
        // Loopback never leaves a poll idle, so new channels would be found only now and then.
        from.context.hurry();
        to.context.hurry();
        from.done.sent.len() + to.done.received.len() == 4
    });
    assert_eq!(from.done.sent, [Ok(()), Ok(())]);
    assert!([LONG, 8].iter().all(|&len| to.done.received.contains(&Ok(payload(len)))));
    let bytes = to.context.close(Disconnect::Notify)[&LinkKind::Tcp].rail_bytes;
    assert!([0, LONG as u64].contains(&bytes.iter().sum()), "{bytes:?}");
    bytes.map(|bytes| bytes > 0)
}

#[test]
fn the_rails_that_both_sides_have_carry_a_share() {
    assert_eq!(carriers(railed(&[2, 3, 4]), railed(&[5, 6, 7])), [true; 4]);
    assert_eq!(carriers(railed(&[0, 3, 4]), railed(&[5, 6])), [true, false, true, false]);
    assert_eq!(carriers(railed(&[2]), railed(&[])), [true, false, false, false]);
    assert_eq!(carriers(railed(&[]), railed(&[2])), [false; 4]);
    assert_eq!(log::take(), [""; 0]);
}

#[test]
fn a_rail_that_cannot_be_opened_is_left_out_with_a_line() {
    let rails = [[192, 0, 2, 1], [127, 0, 0, 3]].map(|ip| Some(Rail::Interface(ip.into())));
    let from = Node::with(|config| config.rails = rails.into());
    log::expect(&["leaving out rail 1 (192.0.2.1)"]);
    assert_eq!(carriers(from, railed(&[5, 6])), [true, false, true, false]);
}

#[test]
fn both_sides_may_sleep_while_they_stripe_both_ways() {
    let nodes = [railed(&[2]), railed(&[3])];
    let addresses = [nodes[1].address, nodes[0].address];
    std::thread::scope(|scope| {
        for (mut node, peer) in nodes.into_iter().zip(addresses) {
            scope.spawn(move || {
                for round in 1..=4 {
                    node.recv(None, LONG);
                    node.send(peer, payload(LONG), Level::Inject);
                    node.sleep_until(|it| it.done.sent.len() + it.done.received.len() == 2 * round);
                }
                assert!(node.done.sent.iter().all(Result::is_ok));
                assert!(node.done.received.iter().all(|it| *it == Ok(payload(LONG))));
                assert!(node.context.close(Disconnect::Notify)[&LinkKind::Tcp].rail_bytes[1] > 0);
            });
        }
    });
}

#[test]
fn a_close_amid_the_pieces_fails_the_other_side() {
    for how in [Disconnect::Notify, Disconnect::Force] {
        for sender_closes in [true, false] {
            let (mut from, mut to) = (railed(&[2]), railed(&[3]));
            for len in [LONG, 8 * LONG] {
                to.recv(None, len);
                from.send(to.address, vec![1; len], Level::Inject);
            }
            until([&mut from, &mut to], |[from, _]| !from.done.sent.is_empty());
            let (closer, mut other) = if sender_closes { (from, to) } else { (to, from) };
            closer.context.close(how);
            other.sleep_until(|it| it.done.sent.len() + it.done.received.len() == 2);
            let received = other.done.received.pop().map(|result| result.map(drop));
            assert_eq!(received.or(other.done.sent.pop()), Some(Err(Error::Reset)));
        }
    }
}
