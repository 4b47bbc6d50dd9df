//! Peers that come and go.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use weft_transport::*;

use crate::node::{Node, payload, until};
use crate::{LINKS, MODES, nodes};

#[test]
fn a_server_outlives_clients_that_leave_in_every_phase() {
    for link in LINKS {
        let [mut server] = nodes(link);
        for round in 0..60 {
            let (how, polls) = (MODES[round % 2], round / 2 % 6);
            // The server does not read while the client closes, so the deadline may be met.
            let patience = Duration::from_millis(10);
            let mut client =
                Node::with(|config| (config.links, config.close_timeout) = (vec![link], patience));
            client.send(server.address, payload(8), Level::Delivery);
            server.recv(Some(client.address), 8);
            until([&mut server, &mut client], |[_, client]| !client.done.sent.is_empty());
            assert_eq!(server.done.received.pop(), Some(Ok(payload(8))));

            let long = vec![round as u8; 600_000];
            server.recv(Some(client.address), long.len());
            client.recv(None, long.len());
            client.send(server.address, long.clone(), Level::Delivery);
            server.send(client.address, long.clone(), Level::Delivery);
            (0..polls).for_each(|_| _ = (server.progress(), client.progress()));
            client.close(how);
            server.sleep_until(|server| server.peers().is_empty());
            assert!(matches!(server.done.sent.pop(), Some(Ok(()) | Err(Error::Reset))));
            match server.done.received.pop() {
                Some(ended) => assert!(ended == Ok(long) || ended == Err(Error::Reset)),
                None => assert!(server.context.cancel(|_| true).is_some(), "a receive is lost"),
            }
        }
        assert_eq!(server.close(Disconnect::Notify).peers, 0);
    }
}

#[test]
fn all_close_at_once_in_mixed_modes_beside_queued_disconnects() {
    for (round, link) in (0..32).zip(LINKS.into_iter().cycle()) {
        let all = nodes::<4>(link);
        let (addresses, barrier) = (all.each_ref().map(|node| node.address), &Barrier::new(4));
        thread::scope(|scope| {
            for (rank, mut node) in all.into_iter().enumerate() {
                scope.spawn(move || {
                    for address in addresses {
                        node.recv(Some(address), 8);
                        node.inject(address, &payload(8)).unwrap();
                    }
                    node.sleep_until(|node| node.done.received.len() == 4);
                    assert_eq!(node.done.received, vec![Ok(payload(8)); 4]);
                    barrier.wait();
                    let list = node.context.peers().clone();
                    assert!(list.disconnect(addresses[round % 4]));
                    node.progress();
                    node.close(MODES[(round >> 1 >> rank) % 2]);
                    assert_eq!(list.addresses(), []);
                });
            }
        });
    }
}
