//! Connections from programs that are not peers, and peers that misbehave, cost only themselves.

#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{self, SendFlags, SocketAddrAny, SocketType, sockopt};

use crate::harness::*;

cases! {
    junk_at_a_listener_is_dropped [Weft],
    silence_and_half_a_greeting_block_nobody [Weft],
    more_silent_callers_than_descriptors_block_nobody [Weft],
    a_corrupt_ring_costs_that_peer_alone [Shm],
    another_user_is_refused_both_ways [Shm, Root],
    only_the_same_auth_key_is_let_in [Weft],
}

/// Opens a node, and finds the addresses at which it listens among this process's own sockets.
fn open_with_listeners() -> (Node, Vec<SocketAddrAny>) {
    let before = usage::descriptors();
    let node = Node::open();
    let opened = usage::descriptors().into_iter().filter(|fd| !before.contains(fd));
    // SAFETY: the node keeps its descriptors open, and they are only asked about.
    let opened = opened.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
    let listeners = opened.filter(|fd| sockopt::socket_acceptconn(fd) == Ok(true));
    let addresses: Vec<_> = listeners.map(|fd| net::getsockname(fd).unwrap()).collect();
    assert!(!addresses.is_empty(), "the endpoint has no listening socket");
    (node, addresses)
}

fn call(listener: &SocketAddrAny, words: &[u8]) -> OwnedFd {
    let socket = net::socket(listener.address_family(), SocketType::STREAM, None).unwrap();
    net::connect(&socket, listener).unwrap();
    assert_eq!(net::send(&socket, words, SendFlags::NOSIGNAL), Ok(words.len()));
    socket
}

fn junk_at_a_listener_is_dropped() {
    let (node, listeners) = open_with_listeners();
    let echo = node.spawn_echo();
    node.assert_echoes(&echo);
    let stray = node.recv(8).any_tag().post();
    let ((), log) = Log::of(|| {
        let random = (0..20).map(|seed| pattern(seed, 4 * KIB));
        for junk in random.chain([vec![0; 4 * KIB], vec![0xff; 4 * KIB]]) {
            for listener in &listeners {
                let socket = call(listener, &junk);
                let hung_up = || {
                    let read = net::recv(&socket, &mut [0; 256], net::RecvFlags::DONTWAIT);
                    matches!(read, Ok((0, _)) | Err(rustix::io::Errno::CONNRESET))
                };
                node.until("the endpoint to hang up", hung_up);
            }
        }
    });
    assert!(log.messages().next().is_some(), "nothing was logged");
    assert!(!stray.is_done());
    node.endpoint.cancel(stray.context()).unwrap();
    node.assert_echoes(&echo);
    node.assert_echoes(&node.spawn_echo());
}

fn silence_and_half_a_greeting_block_nobody() {
    let (node, listeners) = open_with_listeners();
    let before = usage::descriptors().len();
    let calls = |listener| [&b""[..], b"w", b"weft"].map(|words| call(listener, words));
    let connections: Vec<_> = listeners.iter().flat_map(calls).collect();
    node.settle();

    let newcomer = node.spawn(|node, parent| {
        node.send(parent.addr, b"let me in").flags(FI_DELIVERY_COMPLETE).done();
    });
    assert_eq!(node.recv(9).done().bytes, b"let me in");
    newcomer.join();
    drop(connections);
    // With its first TCP peer, an endpoint sets one aside for its close.
    node.until("the descriptors to be freed", || usage::descriptors().len() <= before + 1);
}

fn more_silent_callers_than_descriptors_block_nobody() {
    // No caller leaves by the timeout.
    sandbox::set_variable("FI_WEFT_CONN_TIMEOUT", "1000");
    let (node, listeners) = open_with_listeners();
    let strangers = Child::spawn(|parent| {
        let calls = listeners.iter().flat_map(|it| (0..200).map(|_| call(it, b"")));
        let _connections: Vec<_> = calls.collect();
        parent.send(&[]);
        parent.await_death();
    });
    sandbox::limit_descriptors(Some(128));
    node.listen(&strangers);
    node.settle();
    node.assert_echoes(&node.spawn_echo());
    let newcomer = node.spawn(|node, parent| node.mark(parent.addr));
    node.await_mark();
    newcomer.join();
}

/// The vandal overwrites all the memory that it shares, with zeros, ones or noise.
fn a_corrupt_ring_costs_that_peer_alone() {
    let node = Node::open();
    let echo = node.spawn_echo();
    node.assert_echoes(&echo);
    for seed in 0..20 {
        let vandal = node.spawn(|node, parent| {
            // What it inherited is its parent's, and not its own to spoil.
            let inherited = usage::shared_mappings();
            node.send(parent.addr, &pattern(0, LARGE)).done();
            node.await_mark();
            let mut own = usage::shared_mappings();
            own.retain(|mapping| !inherited.contains(mapping));
            assert!(!own.is_empty());
            parent.barrier();
            for mapping in own {
                let len = mapping.len();
                let junk = if seed < 2 { vec![0xff * seed as u8; len] } else { pattern(seed, len) };
                // SAFETY: the mapping is writable, and this process never uses its node again.
                unsafe { (mapping.start as *mut u8).copy_from_nonoverlapping(junk.as_ptr(), len) };
            }
            parent.send(&[]);
            parent.await_death();
        });
        node.recv(LARGE).done();
        node.mark(vandal.addr);
        let unmatched = node.send(vandal.addr, &pattern(0, LARGE)).post();
        node.barrier(&vandal);
        node.listen(&vandal);

        let later: Vec<_> =
            (0..10).flat_map(|_| node.send(vandal.addr, &[0; 4 * KIB]).try_post()).collect();
        node.assert_echoes(&echo);
        vandal.kill();
        assert_ne!(node.outcome(&unmatched).error, 0);
        later.iter().for_each(|send| _ = node.outcome(send));
    }
    node.assert_echoes(&echo);
    node.close();
}

fn another_user_is_refused_both_ways() {
    sandbox::set_variable("FI_WEFT_LINKS", "shm");
    let assert_barred = |node: &Node, pipe: &Pipe| {
        pipe.send(&node.name());
        let (other, stray) = (node.insert(&pipe.recv()), node.recv(8).post());
        let (error, log) = Log::of(|| node.send(other, b"secret").error());
        assert_eq!(error, FI_EACCES);
        log.assert_mentions(&["user"]);
        node.barrier(pipe);
        node.settle();
        assert!(!stray.is_done());
    };
    let stranger = Child::spawn(|parent| {
        sandbox::drop_root();
        assert_barred(&Node::open(), &parent);
    });
    assert_barred(&Node::open(), &stranger);
    stranger.join();
}

fn only_the_same_auth_key_is_let_in() {
    let node = Setup { auth_key: Some(b"ours"), ..Setup::default() }.open();
    let receive = node.recv(8).post();
    for auth_key in [None, Some(&b"theirs"[..])] {
        let stranger = node.spawn_with(Setup { auth_key, ..Setup::default() }, |node, parent| {
            let send = node.send(parent.addr, b"stranger").flags(FI_DELIVERY_COMPLETE);
            assert_eq!(send.error(), FI_EACCES);
        });
        node.until("the stranger", || stranger.is_ready());
        stranger.join();
    }
    let _peer = node.spawn(|node, parent| {
        node.send(parent.addr, b"peer").flags(FI_DELIVERY_COMPLETE).done();
    });
    assert_eq!(node.wait(&receive).bytes, b"peer");
}
