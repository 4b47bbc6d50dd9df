//! Blocking: `fi_cq_sread`, `fi_cq_signal` and the wait descriptor.

use crate::harness::*;

cases! {
    sread_times_out,
    sread_is_woken_by_a_signal,
    sread_is_woken_by_an_error_entry [Weft],
    sread_really_sleeps [Weft],
    sread_is_woken_by_a_first_contact_and_by_a_known_peer,
    no_wakeup_is_missed,
    every_object_can_wait_by_yielding [Weft],
    a_sleeping_sender_is_woken_by_room_and_by_replies [Weft],
    a_sleeper_is_woken_by_the_death_of_its_peer [Weft],
    the_wait_descriptor_is_quiet_until_a_message_comes [Weft],
    the_wait_descriptor_carries_a_long_exchange [Weft],
    a_caught_signal_ends_a_blocking_read_but_no_counter_wait [Weft],
    an_unspecified_wait_object_has_a_descriptor [Weft],
}

fn blocking() -> Setup {
    Setup { threading: FI_THREAD_SAFE, ..Setup::blocking() }
}

fn sread_times_out() {
    let node = blocking().open();
    let sread = |ms| node.cq.sread(&mut [Default::default()], ms);
    assert_waits_out_its_limit(|ms| assert_eq!(sread(ms), Err(Error(FI_EAGAIN))));
}

fn sread_is_woken_by_a_signal() {
    let node = blocking().open();
    let cq = &node.cq;
    std::thread::scope(|scope| {
        let sleeper = scope.spawn(|| cq.sread(&mut [Default::default()], -1));
        let_it_fall_asleep();
        cq.signal().unwrap();
        until("the sleeper", || sleeper.is_finished());
        assert!(matches!(sleeper.join().unwrap(), Err(Error(FI_EAGAIN | FI_ECANCELED))));
    });
}

fn sread_is_woken_by_an_error_entry() {
    let node = blocking().open();
    let (cq, receive) = (&node.cq, node.recv(8).post());
    std::thread::scope(|scope| {
        let sleeper = scope.spawn(|| cq.sread(&mut [Default::default()], -1));
        let_it_fall_asleep();
        node.endpoint.cancel(receive.context()).unwrap();
        until("the sleeper", || sleeper.is_finished());
        assert_eq!(sleeper.join().unwrap(), Err(Error(FI_EAVAIL)));
    });
}

/// It has a live peer, an unmatched send and a directed receive, all of which need watching.
fn sread_really_sleeps() {
    let node = blocking().open();
    let peer = node.spawn_echo();
    node.assert_echoes(&peer);
    node.send(peer.addr, &pattern(0, LARGE)).post();
    node.recv(8).from(peer.addr).post();
    node.assert_sleeps();
}

fn sread_is_woken_by_a_first_contact_and_by_a_known_peer() {
    const LENS: [usize; 3] = [8, 8, LARGE];
    let node = blocking().open();
    let peer = node.spawn(|node, parent| {
        for len in LENS {
            node.listen(&parent);
            let_it_fall_asleep();
            node.send(parent.addr, &pattern(len, len)).done();
        }
        node.listen(&parent);
    });
    for len in LENS {
        let receive = node.recv(len).post();
        peer.send(&[]);
        node.block(&receive).assert_pattern(len, len);
    }
    peer.send(&[]);
    peer.join();
}

fn no_wakeup_is_missed() {
    let side = |first: bool| {
        move |node: &Node, peer: &Peer| {
            let mut random = Random::new(first.into());
            for round in 0..2000 {
                let receive = node.recv(8).post();
                if !first {
                    node.block(&receive).assert_pattern(round, 8);
                }
                straddle_sleep(&mut random);
                node.send(peer.addr, &pattern(round, 8)).form(Form::Inject).post();
                if first {
                    node.block(&receive).assert_pattern(round, 8);
                }
            }
        }
    };
    pair(blocking(), side(true), side(false));
}

fn every_object_can_wait_by_yielding() {
    let node = Setup { wait_obj: FI_WAIT_YIELD, counters: &[FI_RECV], ..Setup::connected() }.open();
    let (listener, limit) = (node.listener(), patience_ms());
    let _client = node.spawn_client(&listener, |node, server, parent| {
        node.connect(server);
        assert_eq!((node.recv(4).post(), node.counters[0].wait(1, limit)).1, Ok(()));
        node.send(FI_ADDR_UNSPEC, b"pong").done();
        parent.await_death();
    });
    let accepted = node.endpoint_for(&node.eq().sread(limit).unwrap());
    accepted.accept(&[]).unwrap();
    assert_eq!(node.eq().sread(limit).unwrap().kind, FI_CONNECTED);
    node.send(FI_ADDR_UNSPEC, b"ping").via(&accepted).post();
    assert_eq!(node.block(&node.recv(4).via(&accepted).post()).bytes, b"pong");
}

fn a_sleeping_sender_is_woken_by_room_and_by_replies() {
    let lens = || [16 * KIB; 600].into_iter().chain([8, 8 * MIB]);
    pair(
        blocking(),
        |node, peer| {
            let level = |len| if len == 8 { FI_DELIVERY_COMPLETE } else { 0 };
            let send = |len| node.send(peer.addr, &pattern(len, len)).flags(level(len)).post();
            let sends: Vec<_> = lens().map(send).collect();
            peer.send(&[]);
            sends.iter().for_each(|send| assert_eq!(node.block(send).error, 0));
        },
        |node, peer| {
            peer.recv();
            for (n, len) in lens().enumerate() {
                if n == 0 || len != 16 * KIB {
                    let_it_fall_asleep();
                }
                node.block(&node.recv(len).post()).assert_pattern(len, len);
            }
        },
    );
}

fn a_sleeper_is_woken_by_the_death_of_its_peer() {
    let node = blocking().open();
    let peer = node.spawn(|node, _| {
        node.await_mark();
        let_it_fall_asleep();
        sandbox::crash();
    });
    let send = node.send(peer.addr, &pattern(0, LARGE)).post();
    node.mark(peer.addr);
    assert_eq!(node.block(&send).error, FI_ECONNRESET);
}

/// Returns how often it was woken.
fn wait_by_descriptor(node: &Node, ticket: &Ticket) -> usize {
    node.wait_by_descriptor(&node.cq, || (node.progress(), ticket.is_done()).1)
}

fn the_wait_descriptor_is_quiet_until_a_message_comes() {
    let node = Setup { wait_obj: FI_WAIT_FD, ..blocking() }.open();
    let peer = node.spawn(|node, parent| {
        for _ in 0..2 {
            parent.recv();
            (0..4).for_each(|_| let_it_fall_asleep());
            node.send(parent.addr, b"word").done();
        }
        parent.recv();
    });
    for _ in 0..2 {
        let receive = node.recv(4).post();
        peer.send(&[]);
        let wakeups = wait_by_descriptor(&node, &receive);
        assert!(wakeups <= 10, "woken {wakeups} times for one message");
        assert_eq!(node.wait(&receive).bytes, b"word");
    }
}

fn the_wait_descriptor_carries_a_long_exchange() {
    const LEN: usize = 64 * MIB;
    pair(
        Setup { wait_obj: FI_WAIT_FD, ..blocking() },
        |node, peer| {
            let send = node.send(peer.addr, &pattern(0, LEN)).post();
            wait_by_descriptor(node, &send);
            node.wait(&send);
        },
        |node, _| {
            let receive = node.recv(LEN).post();
            wait_by_descriptor(node, &receive);
            node.wait(&receive).assert_pattern(0, LEN);
        },
    );
}

fn a_caught_signal_ends_a_blocking_read_but_no_counter_wait() {
    let node = Setup { counters: &[FI_RECV], ..blocking() }.open();
    let eq = weft_client::EventQueue::open(&node.fabric, FI_WAIT_UNSPEC, 0).unwrap();
    let deadline = Deadline::start();
    sandbox::amid_signals(|| {
        assert_eq!(node.cq.sread(&mut [Default::default()], patience_ms()), Err(Error(FI_EAGAIN)));
        assert_eq!(eq.sread(patience_ms()).err(), Some(Error(FI_EAGAIN)));
        let wait = |ms| assert_eq!(node.counters[0].wait(1, ms), Err(Error(FI_ETIMEDOUT)));
        assert_waits_out_its_limit(wait);
    });
    deadline.check("a signal");
}

fn an_unspecified_wait_object_has_a_descriptor() {
    let node = blocking().open();
    let receive = node.recv(4).post();
    let peer = node.spawn(|node, parent| {
        let_it_fall_asleep();
        node.send(parent.addr, b"wake").done();
    });
    node.wait_by_descriptor(&node.cq, || {
        node.progress();
        receive.is_done()
    });
    peer.join();
}
