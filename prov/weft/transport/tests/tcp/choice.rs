//! Links, ports and keys.

use std::net::SocketAddr;

use LinkKind::{Shm, Tcp};
use weft_transport::*;

use crate::log;
use crate::node::{Node, payload, until};

fn on(links: &[LinkKind]) -> Node {
    Node::with(|config| config.links = links.to_vec())
}

#[test]
fn the_first_link_that_both_have_is_taken() {
    assert_eq!(on(&[Shm, Tcp]).reach(&mut on(&[Tcp, Shm])), [Shm]);
    assert_eq!(on(&[Tcp, Shm]).reach(&mut on(&[Shm, Tcp])), [Tcp]);
    assert_eq!(on(&[Shm, Tcp]).reach(&mut on(&[Tcp])), [Tcp]);
    assert_eq!(on(&[Tcp, Shm]).reach(&mut on(&[Shm])), [Shm]);
}

#[test]
fn a_peer_with_no_link_in_common_refuses() {
    for (ours, theirs) in [(Shm, Tcp), (Tcp, Shm)] {
        let (mut a, b) = (on(&[ours]), on(&[theirs]));
        a.send(b.address, payload(8), Level::Inject);
        until([&mut a], |[a]| !a.done.sent.is_empty());
        assert_eq!(a.done.sent, [Err(Error::Refused)]);
        log::expect(&[&b.address.to_string(), "nothing listens"]);
    }
}

#[test]
fn an_address_is_held_whatever_links_are_on() {
    for (first, second) in [(Shm, Shm), (Shm, Tcp), (Tcp, Shm), (Tcp, Tcp)] {
        let holder = on(&[first]);
        let rival = Node::try_with(|config| {
            (config.links, config.listen) = (vec![second], holder.address.into());
        });
        assert_eq!(rival.err(), Some(Error::Os(libc::EADDRINUSE)));
    }
}

#[test]
fn a_range_of_ports_is_used_up_and_no_further() {
    let open = || {
        Node::try_with(|config| {
            config.listen.set_ip([127, 0, 1, 2].into());
            config.ports = Some(21731..=21733);
        })
    };
    let nodes = [(); 3].map(|()| open().unwrap());
    let mut ports = nodes.each_ref().map(|node| SocketAddr::from(node.address).port());
    ports.sort_unstable();
    assert_eq!(ports, [21731, 21732, 21733]);
    assert_eq!(open().err(), Some(Error::Os(libc::EADDRINUSE)));
}

#[test]
fn only_the_same_key_gets_past_the_handshake() {
    for &link in &[Shm, Tcp] {
        let keyed = |key: &str| {
            Node::with(|config| {
                (config.links, config.key) = (vec![link], JobKey::new(key.as_bytes()))
            })
        };
        for (ours, theirs) in [("one", "two"), ("", "two"), ("one", "")] {
            let (mut a, mut b) = (keyed(ours), keyed(theirs));
            b.recv(None, 8);
            a.send(b.address, payload(8), Level::Delivery);
            until([&mut a, &mut b], |[a, _]| !a.done.sent.is_empty());
            assert_eq!(a.done.sent, [Err(Error::OtherKey)], "over {link}");

            // With nothing pending, it is the next operation that fails.
            a.inject(b.address, &[]).unwrap();
            until([&mut a, &mut b], |[a, _]| a.context.peers().addresses().is_empty());
            assert_eq!(a.inject(b.address, &[]), Err(Error::OtherKey));
            assert!(b.done.received.is_empty() && b.context.peers().addresses().is_empty());
        }
        assert_eq!(keyed("one").reach(&mut keyed("one")), [link]);
    }
}
