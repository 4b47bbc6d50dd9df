//! `FI_EP_MSG` as servers use it: behind a forwarded port, and with many connections.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use weft_client::{Endpoint, Info, Listener};

use crate::harness::*;

cases! {
    a_connection_crosses_a_forwarded_port [Weft],
    a_connection_costs_one_descriptor_and_no_wakeup [Weft],
    a_sender_that_sleeps_for_room_is_woken [Weft],
    a_caller_with_another_key_is_refused [Weft],
    a_silent_caller_holds_up_no_other [Weft],
    a_request_goes_with_whoever_was_to_answer_it [Weft],
    a_request_may_be_answered_while_its_listener_closes [Weft],
    an_endpoint_takes_over_a_listeners_address [Weft],
}

/// Relays one connection to `server`, as `ssh -L` does. Returns the relay, and its own name.
fn forward(server: &[u8]) -> (Child, Vec<u8>) {
    let to = socket_address(server);
    let relay = Child::spawn(move |parent| {
        let port = TcpListener::bind((to.ip(), 0)).unwrap();
        parent.send(&port.local_addr().unwrap().port().to_be_bytes());
        let (near, far) = (port.accept().unwrap().0, TcpStream::connect(to).unwrap());
        let copy = |mut from: &TcpStream, mut to: &TcpStream| {
            _ = io::copy(&mut from, &mut to);
            _ = to.shutdown(Shutdown::Write);
        };
        thread::scope(|scope| {
            scope.spawn(|| copy(&near, &far));
            copy(&far, &near);
        });
    });
    let name = [&server[..2], &relay.recv(), &server[4..]].concat();
    (relay, name)
}

/// The client knows no other address, and the link shows that it found no shorter way.
fn a_connection_crosses_a_forwarded_port() {
    sandbox::set_variable("FI_WEFT_LINKS", "shm,tcp");
    let node = Setup::connected().open();
    let listener = node.listener();
    let (relay, name) = forward(&listener.name().unwrap());
    let client = node.spawn_client(&listener, |node, _, parent| {
        node.connect(&name);
        assert_eq!(node.endpoint.peer_name(), Ok(name.clone()));
        node.recv(LARGE).done().assert_pattern(0, LARGE);
        node.send(PEER, &pattern(1, LARGE)).done();
        parent.send(&node.name());
        node.expect_event(FI_SHUTDOWN, &node.endpoint);
    });
    let accepted = node.accept(&listener);
    node.send(PEER, &pattern(0, LARGE)).via(&accepted).done();
    node.recv(LARGE).via(&accepted).done().assert_pattern(1, LARGE);
    assert_ne!(accepted.peer_name().unwrap(), node.listen(&client));
    relay.kill();
    node.expect_event(FI_SHUTDOWN, &accepted);
    client.join();
}

/// Opens another endpoint of the node's, and has it call.
fn call(node: &Node, listener: &Listener) -> Endpoint {
    let endpoint = Endpoint::open(&node.domain, &node.info).unwrap();
    node.adopt(&endpoint).unwrap();
    endpoint.connect(&listener.name().unwrap(), &[]).map(|()| endpoint).unwrap()
}

/// Both ends of a connection within the node.
fn pair(node: &Node, listener: &Listener) -> [Endpoint; 2] {
    let caller = call(node, listener);
    let accepted = node.accept(listener);
    node.expect_event(FI_CONNECTED, &caller);
    [caller, accepted]
}

fn a_connection_costs_one_descriptor_and_no_wakeup() {
    const CONNECTIONS: usize = 50;
    // A verbs endpoint has its device's descriptors too.
    if target().link == "verbs" {
        sandbox::set_variable("FI_WEFT_LINKS", "tcp");
    }
    let node = Setup { wait_obj: FI_WAIT_FD, ..Setup::connected() }.open();
    let listener = node.listener();
    let _first = pair(&node, &listener);
    let before = usage::descriptors().len();
    let pairs: Vec<_> = (0..CONNECTIONS).map(|_| pair(&node, &listener)).collect();
    assert_eq!(usage::descriptors().len() - before, 2 * CONNECTIONS);

    // On a wire that takes time, the handshakes' last packets have yet to arrive.
    assert!(node.eq().sread(100).is_err());
    // Any timer of an endpoint would end this sleep, and begin another.
    node.assert_no_event();
    let before = usage::sleeps();
    assert!(node.eq().sread(300).is_err());
    let sleeps = usage::sleeps() - before;
    assert!(sleeps <= 3, "an idle server went to sleep {sleeps} times");

    for [caller, accepted] in &pairs {
        let receive = node.recv(2).via(accepted).post();
        node.send(PEER, b"hi").via(caller).done();
        node.wait_by_descriptor(&node.cq, || (node.progress(), receive.is_done()).1);
    }
}

/// The message is more than any link holds, and its receiver is slow to take it.
fn a_sender_that_sleeps_for_room_is_woken() {
    const LEN: usize = 16 * MIB;
    let node = Setup { wait_obj: FI_WAIT_FD, ..Setup::connected() }.open();
    let listener = node.listener();
    let client = node.spawn_client(&listener, |node, server, _| {
        node.connect(server);
        let region = node.register(&vec![0; LEN]);
        node.send(PEER, &[]).done();
        let_it_fall_asleep();
        node.recv(0).done();
        assert!(region.contents() == pattern(0, LEN));
    });
    let accepted = node.accept(&listener);
    node.recv(0).via(&accepted).done();
    let at = Remote { peer: PEER, addr: 0, key: KEY };
    let write = node.write(at, &pattern(0, LEN)).via(&accepted).post();
    node.wait_by_descriptor(&node.cq, || (node.progress(), write.is_done()).1);
    node.send(PEER, &[]).via(&accepted).done();
    client.join();
}

fn a_caller_with_another_key_is_refused() {
    let keyed = |key| Setup { auth_key: Some(key), ..Setup::connected() }.open();
    let (node, stranger) = (keyed(b"ours"), keyed(b"theirs"));
    let listener = node.listener();
    stranger.endpoint.connect(&listener.name().unwrap(), &[]).unwrap();
    // On a wire that takes time, the request leaves only when its caller polls.
    until("the refusal", || {
        node.assert_no_event();
        stranger.eq().read(0).err() != Some(Error(FI_EAGAIN))
    });
    assert_eq!(stranger.next_event().err(), Some((FI_EACCES, Vec::new())));
    pair(&node, &listener);

    // Nor can an endpoint with another key answer.
    let _caller = call(&node, &listener);
    let mut info = node.expect_event(FI_CONNREQ, &listener).info.unwrap();
    info.set_auth_key(b"theirs");
    assert_eq!(Endpoint::open(&node.domain, &info).err(), Some(Error(FI_EACCES)));
}

fn a_silent_caller_holds_up_no_other() {
    sandbox::set_variable("FI_WEFT_LINKS", "tcp");
    let node = Setup::connected().open();
    let listener = node.listener();
    let address = socket_address(&listener.name().unwrap());
    let _callers = [&b""[..], b"wef", b"GET / HTTP/1.0\r\n\r\n"].map(|bytes| {
        let mut caller = TcpStream::connect(address).unwrap();
        io::Write::write_all(&mut caller, bytes).map(|()| caller).unwrap()
    });
    node.assert_no_event();
    pair(&node, &listener);
}

fn a_request_goes_with_whoever_was_to_answer_it() {
    let node = Setup::connected().open();
    let listener = node.listener();
    let _caller = call(&node, &listener);
    node.endpoint_for(&node.expect_event(FI_CONNREQ, &listener)).close().unwrap();
    assert_eq!(node.next_event().unwrap_err().0, FI_ECONNREFUSED);

    let caller = call(&node, &listener);
    let accepted = node.endpoint_for(&node.expect_event(FI_CONNREQ, &listener));
    listener.close().unwrap();
    accepted.accept(&[]).unwrap();
    node.expect_event(FI_CONNECTED, &accepted);
    node.expect_event(FI_CONNECTED, &caller);
}

/// Whichever comes first, the caller gets an answer.
fn a_request_may_be_answered_while_its_listener_closes() {
    let node = Setup { threading: FI_THREAD_SAFE, ..Setup::connected() }.open();
    for _ in 0..100 {
        let listener = node.listener();
        let _caller = call(&node, &listener);
        let info = node.expect_event(FI_CONNREQ, &listener).info.unwrap();
        let opened = thread::scope(|scope| {
            scope.spawn(|| listener.close().unwrap());
            Endpoint::open(&node.domain, &info)
        });
        assert!(matches!(opened, Ok(_) | Err(Error(FI_EINVAL))), "{opened:?}");
        drop(opened);
        assert_eq!(node.next_event().unwrap_err().0, FI_ECONNREFUSED);
    }
}

#[allow(unsafe_code)]
fn set_handle(info: &mut Info, listener: &Listener) {
    // SAFETY: `fi_freeinfo` ignores the handle, and the callers use the info only while it is open.
    unsafe { info.edit(|info| info.handle = listener.fid()) };
}

fn an_endpoint_takes_over_a_listeners_address() {
    let node = Setup::connected().open();
    let (server, reserved) = (node.listener(), Listener::open(&node.fabric, &node.info).unwrap());
    let (name, mut hints) = (reserved.name().unwrap(), node.info.clone());
    set_handle(&mut hints, &reserved);
    let mut info = hints.query().get().unwrap();
    assert_eq!(info.handle, reserved.fid());
    let endpoint = Endpoint::open(&node.domain, &info).unwrap();
    reserved.close().unwrap();
    assert_eq!(endpoint.name(), Ok(name.clone()));

    node.adopt(&endpoint).unwrap();
    endpoint.connect(&server.name().unwrap(), &[]).unwrap();
    let accepted = node.accept(&server);
    assert_eq!((accepted.peer_name(), accepted.name()), (Ok(name), server.name()));

    // One that listens keeps its address.
    set_handle(&mut info, &server);
    assert_eq!(Endpoint::open(&node.domain, &info).err(), Some(Error(FI_EOPBADSTATE)));
}
