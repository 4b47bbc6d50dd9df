//! `FI_EP_MSG`: shutdown, close and death, in every state of a connection.

use crate::harness::*;

cases! {
    every_ending_gives_one_event_and_ends_each_operation [Weft],
    what_was_sent_arrives_before_the_end [Weft],
    shutdown_is_done_with_its_operations_when_it_returns [Weft],
    both_sides_shut_down_at_once [Weft],
    a_client_dies_before_it_is_answered [Weft],
    a_listener_goes_before_it_answers [Weft],
    close_waits_for_no_reply [Weft],
    no_event_names_a_closed_endpoint [Weft],
    connections_leak_nothing [Weft],
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Shutdown,
    Close(Disconnect),
    Kill,
}

const ENDINGS: [Ending; 4] = [
    Ending::Shutdown,
    Ending::Close(Disconnect::Notify),
    Ending::Close(Disconnect::Force),
    Ending::Kill,
];

/// Ends the node's connection. The process lingers, and makes no more progress.
fn end(node: Node, ending: Ending, parent: &Pipe) -> ! {
    match ending {
        Ending::Shutdown => node.endpoint.shutdown().unwrap(),
        Ending::Close(mode) => {
            node.set_disconnect(mode);
            node.close();
        }
        Ending::Kill => sandbox::crash(),
    }
    parent.send(&[]);
    parent.await_death()
}

fn every_ending_gives_one_event_and_ends_each_operation() {
    let node = Setup::connected().open();
    let listener = node.listener();
    let _bystander = node.spawn_client(&listener, |node, server, _| {
        node.connect(server);
        loop {
            node.recv(0).done();
        }
    });
    let beside = node.accept(&listener);
    for ending in ENDINGS {
        let client = node.spawn_client(&listener, |node, server, parent| {
            node.connect(server);
            parent.barrier();
            end(node, ending, &parent);
        });
        let accepted = node.accept(&listener);
        node.listen(&client);
        let failing = [
            node.send(PEER, &pattern(0, LARGE)).via(&accepted).post(),
            node.read(Remote { peer: PEER, addr: 0, key: KEY }, 8).via(&accepted).post(),
        ];
        client.send(&[]);
        node.expect_event(FI_SHUTDOWN, &accepted);
        failing.iter().for_each(|it| assert_ne!(node.outcome(it).error, 0, "{ending:?}"));
        assert_ne!(node.send(PEER, b"anyone?").via(&accepted).error(), 0, "{ending:?}");
        node.assert_no_event();
        node.send(PEER, &[]).via(&beside).flags(FI_DELIVERY_COMPLETE).done();
    }
}

/// The server does not poll until the client has ended.
fn what_was_sent_arrives_before_the_end() {
    let node = Setup::connected().open();
    let listener = node.listener();
    for ending in &ENDINGS[..if target().link == "shm" { 4 } else { 2 }] {
        let client = node.spawn_client(&listener, |node, server, parent| {
            node.connect(server);
            parent.barrier();
            (0..8).for_each(|n| _ = node.send(PEER, &pattern(n, 500)).form(Form::Inject).post());
            end(node, *ending, &parent);
        });
        let accepted = node.accept(&listener);
        let receives = [(); 8].map(|()| node.recv(500).via(&accepted).post());
        node.listen(&client);
        client.send(&[]);
        client.next();
        node.expect_event(FI_SHUTDOWN, &accepted);
        receives.iter().enumerate().for_each(|(n, it)| node.wait(it).assert_pattern(n, 500));
    }
}

/// The manual lets each be cancelled or dropped, but not go on.
fn shutdown_is_done_with_its_operations_when_it_returns() {
    let node = Setup::connected().open();
    let listener = node.listener();
    let client = node.spawn_client(&listener, |node, server, parent| {
        node.connect(server);
        parent.barrier();
        _ = node.send(PEER, b"too late").error();
        if let Ok(receive) = node.recv(LARGE).attempt() {
            node.settle();
            _ = node.endpoint.cancel(receive.context());
            // TCP may have had all of it before.
            let done = node.outcome(&receive);
            assert!(done.error != 0 || done.bytes == [1; LARGE], "it was read after the shutdown");
        }
        node.expect_event(FI_SHUTDOWN, &node.endpoint);
    });
    let accepted = node.accept(&listener);
    let posted =
        [node.recv(8).via(&accepted).post(), node.send(PEER, &[1; LARGE]).via(&accepted).post()];
    node.listen(&client);
    accepted.shutdown().unwrap();
    posted[1].scribble();
    posted.iter().for_each(|_| node.progress());
    let (ended, untouched) = (posted.each_ref().map(Ticket::is_done), posted[0].snapshot());
    client.send(&[]);
    node.until("the client", || client.is_ready());
    client.join();
    assert_eq!((posted.each_ref().map(Ticket::is_done), posted[0].snapshot()), (ended, untouched));
    posted.iter().filter(|it| it.is_done()).for_each(|it| assert_ne!(node.outcome(it).error, 0));
}

fn both_sides_shut_down_at_once() {
    const ROUNDS: usize = 50;
    fn finish(node: &Node, endpoint: &weft_client::Endpoint, other: &Pipe, round: usize) {
        node.barrier(other);
        node.send(PEER, &[1; 20 * KIB]).via(endpoint).post();
        other.barrier();
        // In some rounds a side has already heard of the other's shutdown.
        (0..round % 3).for_each(|_| node.progress());
        endpoint.shutdown().unwrap();
        node.expect_event(FI_SHUTDOWN, endpoint);
        node.barrier(other);
        assert!(node.eq().read(0).is_err(), "a second event");
        other.barrier();
    }
    let node = Setup::connected().open();
    let listener = node.listener();
    let client = node.spawn_client(&listener, |_, server, parent| {
        for round in 0..ROUNDS {
            let node = Setup::connected().open();
            node.connect(server);
            finish(&node, &node.endpoint, &parent, round / 3);
            node.close();
        }
    });
    (0..ROUNDS).for_each(|round| finish(&node, &node.accept(&listener), &client, round));
    client.join();
}

fn a_client_dies_before_it_is_answered() {
    let node = Setup::connected().open();
    let listener = node.listener();
    for (accepts, noticed) in [(false, false), (false, true), (true, false), (true, true)] {
        let client = node.spawn_client(&listener, |node, server, _| node.connect(server));
        let request = node.expect_event(FI_CONNREQ, &listener);
        client.kill();
        if noticed {
            node.assert_no_event();
        }
        if !accepts {
            listener.reject(request.info.unwrap(), b"too late").unwrap();
            continue;
        }
        let accepted = node.endpoint_for(&request);
        // It fails at the call, or in the queue, or else it connects and then ends.
        if accepted.accept(&[]).is_ok() && node.next_event().is_ok_and(|it| it.kind == FI_CONNECTED)
        {
            node.expect_event(FI_SHUTDOWN, &accepted);
        }
        node.assert_no_event();
    }
    let client = node.spawn_client(&listener, |node, server, _| node.connect(server));
    node.expect_event(FI_SHUTDOWN, &node.accept(&listener));
    client.join();
}

fn a_listener_goes_before_it_answers() {
    for (killed, read) in [(false, false), (false, true), (true, false), (true, true)] {
        let server = Child::spawn(|parent| {
            let node = Setup::connected().open();
            let listener = node.listener();
            parent.send(&listener.name().unwrap());
            if read {
                node.expect_event(FI_CONNREQ, &listener);
            }
            parent.recv();
            if killed {
                sandbox::crash();
            }
            listener.close().unwrap();
            parent.await_death();
        });
        let node = Setup::connected().open();
        node.endpoint.connect(&server.recv(), &[]).unwrap();
        node.assert_no_event();
        server.send(&[]);
        let (error, _) = node.next_event().unwrap_err();
        assert!(matches!(error, FI_ECONNREFUSED | FI_ECONNRESET), "{}", Error(error));
        node.assert_no_event();
    }
}

fn close_waits_for_no_reply() {
    sandbox::forbid_close_timeout();
    for mode in Disconnect::BOTH {
        let node = Setup::connected().open();
        node.set_disconnect(mode);
        let listener = node.listener();
        let client = || {
            node.spawn_client(&listener, |node, server, parent| {
                node.connect(server);
                parent.await_death();
            })
        };
        let (connected, accepted) = (client(), node.accept(&listener));
        let (waiting, _request) = (client(), node.expect_event(FI_CONNREQ, &listener));
        connected.stop();
        waiting.stop();
        node.send(PEER, &[1; LARGE]).via(&accepted).post();
        let deadline = Deadline::start();
        accepted.shutdown().unwrap();
        accepted.close().unwrap();
        listener.close().unwrap();
        node.close();
        deadline.check("close");
    }
}

/// A program would follow the event's pointer.
fn no_event_names_a_closed_endpoint() {
    let node = Setup::connected().open();
    let listener = node.listener();
    let client = node.spawn_client(&listener, |node, server, _| node.connect(server));
    let accepted = node.endpoint_for(&node.expect_event(FI_CONNREQ, &listener));
    accepted.accept(&[]).unwrap();
    node.until("the client", || {
        (node.eq().read(FI_PEEK).is_ok(), client.is_ready()) == (true, true)
    });
    node.settle();
    accepted.close().unwrap();
    node.assert_no_event();
    client.join();
}

fn connections_leak_nothing() {
    let node = Setup::connected().open();
    let listener = node.listener();
    let live = |round: usize| {
        let client = node.spawn_client(&listener, |node, server, parent| {
            node.endpoint.connect(server, &[]).unwrap();
            if node.next_event().is_ok() {
                end(node, ENDINGS[round % 4], &parent);
            }
        });
        if round.is_multiple_of(5) {
            listener.reject(node.expect_event(FI_CONNREQ, &listener).info.unwrap(), &[]).unwrap();
        } else {
            node.expect_event(FI_SHUTDOWN, &node.accept(&listener));
        }
        node.until("the client", || (_ = node.eq().read(0), client.is_ready()).1);
        client.kill();
    };
    let rest = || (0..2).for_each(|_| node.assert_no_event());
    (0..20).for_each(live);
    rest();
    let before = usage::Holdings::now();
    (0..60).for_each(live);
    rest();
    before.assert_no_growth();
}
