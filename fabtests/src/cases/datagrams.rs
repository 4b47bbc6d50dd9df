//! `FI_EP_DGRAM`. weft loses no datagram between live peers, which the manual does not promise.

use crate::harness::*;

cases! {
    they_travel_whole_in_every_form [Weft],
    a_long_one_is_truncated [Weft],
    they_arrive_after_their_sender_has_gone [Weft],
    a_dead_peer_stalls_nothing [Weft],
}

fn setup() -> Setup {
    Setup { ep_type: FI_EP_DGRAM, order: 0, ..Setup::default() }
}

fn they_travel_whole_in_every_form() {
    let messages = |node: &Node| {
        assert_eq!(node.info.ep().r#type, FI_EP_DGRAM);
        let longest = node.info.ep().max_msg_size.min(LARGE);
        let forms = [Form::Plain, Form::Vector, Form::Msg].into_iter();
        forms
            .flat_map(move |form| [(form, 0), (form, longest)])
            .chain([(Form::Inject, 100)])
            .enumerate()
    };
    pair(
        setup(),
        |node, peer| {
            for (n, (form, len)) in messages(node) {
                node.listen(peer);
                node.send(peer.addr, &pattern(n, len)).form(form).done();
            }
        },
        |node, peer| {
            for (n, (_, len)) in messages(node) {
                let receive = node.recv(len).post();
                peer.send(&[]);
                let done = node.wait(&receive);
                done.assert_pattern(n, len);
                assert_eq!(done.source, peer.addr);
            }
        },
    );
}

fn a_long_one_is_truncated() {
    let node = setup().open();
    let receive = node.recv(10).post();
    node.send(node.insert(&node.name()), &pattern(0, 25)).done();
    let done = node.outcome(&receive);
    assert_eq!((done.error, done.overflow), (FI_ETRUNC, 15));
    done.assert_pattern(0, 10);
}

fn they_arrive_after_their_sender_has_gone() {
    let node = setup().open();
    let receive = node.recv(8).post();
    let sender = node.spawn(|node, parent| {
        node.send(parent.addr, &pattern(0, 8)).form(Form::Inject).post();
        node.close();
    });
    sender.join();
    node.wait(&receive).assert_pattern(0, 8);
}

fn a_dead_peer_stalls_nothing() {
    let node = setup().open();
    let (victim, bystander) = (node.spawn_echo(), node.spawn_echo());
    node.assert_echoes(&victim);
    let dead = victim.kill();
    for _ in 0..100 {
        let error = node.send(dead, &[0; KIB]).error();
        assert!(matches!(error, 0 | FI_ECONNRESET | FI_ECONNREFUSED), "{}", Error(error));
    }
    node.assert_echoes(&bystander);
}
