//! Who is in the peer list, and what each way of leaving it does to the other side.

use weft_transport::*;

use crate::node::{Node, payload, until};
use crate::{LINKS, MODES, nodes, restartable};

/// A server that never names its client, and that client, which waits for a word from it.
fn server_and_client(link: LinkKind) -> [Node; 2] {
    introduce(nodes(link))
}

fn introduce([mut server, mut client]: [Node; 2]) -> [Node; 2] {
    server.recv(None, 8);
    client.send(server.address, payload(8), Level::Delivery);
    client.recv(Some(server.address), 8);
    until([&mut server, &mut client], |[_, client]| !client.done.sent.is_empty());
    assert_eq!(server.done.received.pop(), Some(Ok(payload(8))));
    [server, client]
}

#[test]
fn a_source_that_was_never_named_is_in_the_list_until_close() {
    for (link, how) in LINKS.into_iter().flat_map(|link| MODES.map(|how| (link, how))) {
        let [server, client] = server_and_client(link);
        let list = server.context.peers().clone();
        assert_eq!(list.addresses(), [client.address]);
        assert_eq!(server.close(how).peers, 1);
        assert_eq!(list.addresses(), []);
        assert!(!list.disconnect(client.address));
    }
}

#[test]
fn notify_tells_such_a_source_and_leaves_its_receives_posted() {
    for link in LINKS {
        let [server, mut client] = server_and_client(link);
        assert_eq!(server.close(Disconnect::Notify).notices_sent, 1);
        client.sleep_until(|client| client.peers().is_empty());
        assert_eq!(client.done.received, []);
        assert!(client.context.cancel(|_| true).is_some());
        assert_eq!(client.close(Disconnect::Notify).notices_received, 1);
    }
}

#[test]
fn force_tells_it_nothing_and_fails_the_receives_directed_at_the_closer() {
    for link in LINKS {
        let [server, mut client] = server_and_client(link);
        client.recv(None, 8);
        assert_eq!(server.close(Disconnect::Force).notices_sent, 0);
        client.sleep_until(|client| client.peers().is_empty());
        assert_eq!(client.done.received, [Err(Error::Reset)]);
        assert!(client.context.cancel(|_| true).is_some());
        assert_eq!(client.close(Disconnect::Notify).notices_received, 0);
    }
}

#[test]
fn a_source_that_is_still_pending_gets_its_notice_too() {
    let [server, mut client] = nodes(LinkKind::Shm);
    client.inject(server.address, b"unheard").unwrap();
    client.recv(Some(server.address), 8);
    assert_eq!(server.close(Disconnect::Notify).notices_sent, 1);
    client.sleep_until(|client| client.peers().is_empty());
    assert_eq!(client.done.received, []);
}

#[test]
fn a_disconnect_message_from_a_stranger_follows_its_data() {
    for link in LINKS {
        let [mut server, mut client] = nodes(link);
        let address = client.address;
        client.inject(server.address, b"only").unwrap();
        client.close(Disconnect::Notify);
        (0..2).for_each(|_| server.recv(Some(address), 8));
        server.sleep_until(|server| !server.done.received.is_empty() && server.peers().is_empty());
        assert_eq!(server.done.received, [Ok(b"only".into())]);
        assert_eq!(server.close(Disconnect::Notify).notices_received, 1);
    }
}

#[test]
fn a_late_disconnect_message_does_not_harm_the_next_incarnation() {
    for link in LINKS {
        let [server] = nodes(link);
        let [mut server, old] = introduce([server, restartable(link, 5)]);
        let address = old.address;
        old.close(Disconnect::Notify);
        let mut new =
            Node::with(|config| (config.links, config.listen) = (vec![link], address.into()));
        new.send(server.address, payload(9), Level::Delivery);
        server.recv(Some(address), 9);
        until([&mut server, &mut new], |[_, new]| !new.done.sent.is_empty());
        assert_eq!(server.done.received, [Ok(payload(9))]);
        assert_eq!(server.peers(), [address]);
        assert_eq!(server.reach(&mut new), [link]);
    }
}

#[test]
fn disconnects_that_are_repeated_or_cross_are_harmless() {
    for link in LINKS {
        let [mut server, mut client] = server_and_client(link);
        (0..3).for_each(|_| assert!(server.context.peers().disconnect(client.address)));
        assert!(client.context.peers().disconnect(server.address));
        until([&mut server, &mut client], |both| both.iter().all(|node| node.peers().is_empty()));
        assert!(!server.context.peers().disconnect(client.address));
        assert_eq!(client.done.received, []);

        // The address is as good as new, and so is the receive.
        server.send(client.address, payload(8), Level::Delivery);
        until([&mut server, &mut client], |[server, _]| !server.done.sent.is_empty());
        assert_eq!(client.done.received, [Ok(payload(8))]);
        let [server, client] = [server, client].map(|node| node.close(Disconnect::Force));
        assert!(server.notices_sent <= 1 && server.notices_sent + client.notices_sent >= 1);
    }
}

#[test]
fn a_long_message_is_read_by_cma_before_its_sender_closes_or_not_at_all() {
    for how in MODES {
        let [mut sender, mut receiver] = nodes(LinkKind::Shm);
        (0..2).for_each(|_| sender.send(receiver.address, payload(1 << 20), Level::Delivery));
        receiver.recv(None, 1 << 20);
        until([&mut receiver], |[receiver]| !receiver.done.received.is_empty());
        sender.close(how);
        receiver.recv(None, 1 << 20);
        receiver.sleep_until(|receiver| receiver.done.received.len() == 2);
        assert!(receiver.done.received == [Ok(payload(1 << 20)), Err(Error::Reset)]);
    }
}
