//! `FI_EP_MSG`: listening, connecting, accepting and rejecting.

use weft_client::{Endpoint, Listener};

use crate::harness::*;

cases! {
    every_kind_of_transfer_crosses_a_connection [Weft],
    connection_data_travels_both_ways [Weft],
    a_rejection_carries_its_reason [Weft],
    where_nothing_listens_is_refused [Weft],
    a_listener_takes_the_port_that_it_is_given [Weft],
    each_side_knows_the_other [Weft],
    connections_are_apart [Weft],
    a_receive_may_precede_the_connection [Weft],
    calls_out_of_turn_are_refused [Weft],
    a_sleeping_listener_is_woken [Weft],
    a_connection_outlives_its_listener [Weft],
}

fn serve() -> (Node, Listener) {
    let node = Setup::connected().open();
    let listener = node.listener();
    (node, listener)
}

fn every_kind_of_transfer_crosses_a_connection() {
    fn exchange(node: &Node, endpoint: &Endpoint, other: &Pipe) {
        let region = node.register(&[0; LARGE]);
        for (len, tag) in [(0, None), (8, Some(1)), (LARGE, None), (LARGE, Some(2))] {
            let send = node
                .send(len as fi_addr_t, &pattern(len, len))
                .via(endpoint)
                .tag(tag)
                .data(9)
                .post();
            let done = node.recv(len).via(endpoint).tag(tag).done();
            done.assert_pattern(len, len);
            assert_eq!(done.data, 9);
            node.wait(&send);
        }
        let at = Remote { peer: PEER, addr: 0, key: KEY };
        node.write(at, &pattern(1, LARGE)).via(endpoint).done();
        node.read(at, LARGE).via(endpoint).done().assert_pattern(1, LARGE);
        node.fetch(at, SUM, &[0; 8]).via(endpoint).done().assert_pattern(1, 8);
        assert_eq!(node.read(Remote { key: 1, ..at }, 8).via(endpoint).error(), FI_EACCES);
        node.barrier(other);
        assert!(region.contents() == pattern(1, LARGE));
    }
    let (node, listener) = &serve();
    let client = node.spawn_client(listener, |node, server, parent| {
        node.connect(server);
        exchange(&node, &node.endpoint, &parent);
    });
    let accepted = node.accept(listener);
    exchange(node, &accepted, &client);
    client.join();
}

/// fi_cm(3) would have excess cut off in silence, but libfabric's own tests demand a refusal.
fn connection_data_travels_both_ways() {
    let (node, listener) = &serve();
    let most = listener.data_size().unwrap();
    assert!(most == 256 && node.endpoint.option(FI_OPT_CM_DATA_SIZE) == Ok(most));
    let excess = pattern(2, most + 1);
    for len in [0, 1, most] {
        let client = node.spawn_client(listener, |node, server, _| {
            assert_refused(FI_EINVAL, "CM_DATA_SIZE", || node.endpoint.connect(server, &excess));
            node.endpoint.connect(server, &pattern(0, len)).unwrap();
            assert_eq!(node.expect_event(FI_CONNECTED, &node.endpoint).data, pattern(1, len));
        });
        let request = node.expect_event(FI_CONNREQ, listener);
        assert_eq!(request.data, pattern(0, len));
        let accepted = node.endpoint_for(&request);
        assert_refused(FI_EINVAL, "CM_DATA_SIZE", || accepted.accept(&excess));
        accepted.accept(&pattern(1, len)).unwrap();
        assert_eq!(node.expect_event(FI_CONNECTED, &accepted).data, []);
        node.expect_event(FI_SHUTDOWN, &accepted);
        client.join();
    }
}

/// The listener closes at once after the last, and the reason must still arrive.
fn a_rejection_carries_its_reason() {
    let node = Setup::connected().open();
    let listener = node.listener();
    let reject = |reason: &'static [u8]| {
        let client = node.spawn_client(&listener, |node, server, _| {
            node.endpoint.connect(server, b"let me in").unwrap();
            assert_eq!(node.next_event().err(), Some((FI_ECONNREFUSED, reason.to_vec())));
            node.assert_no_event();
        });
        listener.reject(node.expect_event(FI_CONNREQ, &listener).info.unwrap(), reason).unwrap();
        client
    };
    let clients = [reject(b""), reject(b"full")];
    listener.close().unwrap();
    clients.into_iter().for_each(Child::join);
    node.assert_no_event();
}

fn where_nothing_listens_is_refused() {
    let (vacancy, node) = (Vacancy::new(), Setup::connected().open());
    node.endpoint.connect(&vacancy.name, &[]).unwrap();
    assert_eq!(node.next_event().err(), Some((FI_ECONNREFUSED, Vec::new())));

    // An endpoint that is there, and is no listener.
    let (unconnected, node) = (Node::open(), Setup::connected().open());
    let receive = unconnected.recv(100).post();
    node.endpoint.connect(&unconnected.name(), b"anyone?").unwrap();
    unconnected.until("the refusal", || matches!(node.eq().read(FI_PEEK), Err(Error(FI_EAVAIL))));
    assert_eq!(node.next_event().err(), Some((FI_ECONNREFUSED, Vec::new())));
    assert!(!receive.is_done());
}

fn a_listener_takes_the_port_that_it_is_given() {
    let (vacancy, node) = (Vacancy::new(), Setup::connected().open());
    let info = Setup { listen: Some(vacancy.address()), ..Setup::connected() }.info();
    for _ in 0..2 {
        let listener = node.listener_for(&info).unwrap();
        assert_eq!(listener.name(), Ok(vacancy.name.clone()));
        assert_eq!(node.listener_for(&info).err(), Some(Error(FI_EADDRINUSE)));
        let client = node.spawn_client(&listener, |node, server, _| node.connect(server));
        node.expect_event(FI_SHUTDOWN, &node.accept(&listener));
        client.join();
    }
}

fn each_side_knows_the_other() {
    let (node, listener) = &serve();
    let client = node.spawn_client(listener, |node, server, parent| {
        node.connect(server);
        parent.send(&[node.name(), node.endpoint.peer_name().unwrap()].concat());
        parent.recv();
    });
    let accepted = node.accept(listener);
    let names = node.listen(&client);
    let (own, peer) = names.split_at(names.len() / 2);
    assert_eq!(accepted.peer_name().unwrap(), own);
    assert!([accepted.name(), listener.name()].contains(&Ok(peer.to_vec())));
}

/// All requests are made before any is accepted, and the last is accepted first.
fn connections_are_apart() {
    let (node, listener) = &serve();
    let client = |index: u8| {
        node.spawn_client(listener, move |node, server, _| {
            node.endpoint.connect(server, &[index]).unwrap();
            node.expect_event(FI_CONNECTED, &node.endpoint);
            node.send(PEER, &[index]).done();
            assert_eq!(node.recv(1).done().bytes, [!index]);
        })
    };
    let clients: Vec<_> = (0..8).map(client).collect();
    let requests: Vec<_> =
        clients.iter().map(|_| node.expect_event(FI_CONNREQ, listener)).collect();
    let accept = |request| {
        let endpoint = node.endpoint_for(request);
        endpoint.accept(&[]).unwrap();
        node.expect_event(FI_CONNECTED, &endpoint);
        endpoint
    };
    let accepted: Vec<_> = requests.iter().rev().map(accept).collect();
    for (request, endpoint) in requests.iter().zip(accepted.iter().rev()) {
        assert_eq!(node.recv(1).via(endpoint).done().bytes, request.data);
        node.send(PEER, &[!request.data[0]]).via(endpoint).done();
    }
    clients.into_iter().for_each(Child::join);
}

/// The server speaks first, as soon as it may.
fn a_receive_may_precede_the_connection() {
    let (node, listener) = &serve();
    let client = node.spawn_client(listener, |node, server, _| {
        let receive = node.recv(5).post();
        node.connect(server);
        assert_eq!(node.wait(&receive).bytes, b"hello");
        node.send(PEER, b"again").done();
    });
    let accepted = node.endpoint_for(&node.expect_event(FI_CONNREQ, listener));
    let receive = node.recv(5).via(&accepted).post();
    accepted.accept(&[]).unwrap();
    node.expect_event(FI_CONNECTED, &accepted);
    node.send(PEER, b"hello").via(&accepted).done();
    assert_eq!(node.wait(&receive).bytes, b"again");
    client.join();
}

fn calls_out_of_turn_are_refused() {
    let (node, listener) = &serve();
    let (name, endpoint) = (listener.name().unwrap(), &node.endpoint);
    assert!(node.send(PEER, b"early").try_post().is_err_and(|error| error != Error(FI_EAGAIN)));
    assert!(endpoint.accept(&[]).is_err() && endpoint.peer_name().is_err());
    let unbound = Listener::open(&node.fabric, &node.info).unwrap();
    assert_eq!(unbound.listen(), Err(Error(FI_ENOEQ)));
    assert!(Node::open().endpoint.connect(&name, &[]).is_err());

    endpoint.connect(&name, &[]).unwrap();
    assert!(endpoint.connect(&name, &[]).is_err());
    let accepted = node.endpoint_for(&node.expect_event(FI_CONNREQ, listener));
    accepted.accept(&[]).unwrap();
    assert!(accepted.accept(&[]).is_err());
    (0..2).for_each(|_| assert_eq!(node.next_event().unwrap().kind, FI_CONNECTED));
    node.send(PEER, b"timely").done();
    assert_eq!(node.recv(6).via(&accepted).done().bytes, b"timely");
    node.assert_no_event();
}

fn a_sleeping_listener_is_woken() {
    let node = Setup { wait_obj: FI_WAIT_FD, ..Setup::connected() }.open();
    let (listener, eq) = (node.listener(), node.eq());
    let by_sread = || {
        let deadline = Deadline::start();
        (eq.sread(patience_ms()), deadline.check("a wakeup")).0.unwrap()
    };
    let by_descriptor = || {
        let wakeups = node.wait_by_descriptor(eq, || eq.read(FI_PEEK).is_ok());
        assert!(wakeups <= 10, "woken {wakeups} times for one event");
        eq.read(0).unwrap()
    };
    for wait in [&by_sread as &dyn Fn() -> _, &by_descriptor] {
        let client = node.spawn_client(&listener, |node, server, parent| {
            let_it_fall_asleep();
            node.connect(server);
            parent.recv();
            let_it_fall_asleep();
            sandbox::crash();
        });
        let accepted = node.endpoint_for(&wait());
        accepted.accept(&[]).unwrap();
        assert_eq!(wait().kind, FI_CONNECTED);
        assert_sleeps(|nap| assert!(eq.sread(nap).is_err()));
        client.send(&[]);
        assert_eq!(wait().kind, FI_SHUTDOWN);
    }
}

fn a_connection_outlives_its_listener() {
    let (node, listener) = serve();
    let client = node.spawn_client(&listener, |node, server, _| {
        node.connect(server);
        node.recv(LARGE).done().assert_pattern(0, LARGE);
        let other = Setup::connected().open();
        other.endpoint.connect(server, &[]).unwrap();
        assert_eq!(other.next_event().unwrap_err().0, FI_ECONNREFUSED);
    });
    let accepted = node.accept(&listener);
    listener.close().unwrap();
    node.send(PEER, &pattern(0, LARGE)).via(&accepted).done();
    node.expect_event(FI_SHUTDOWN, &accepted);
    client.join();
}
