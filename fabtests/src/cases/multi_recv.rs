//! One buffer for many messages.

use crate::harness::*;

cases! {
    messages_fill_posted_buffers [Caps(FI_MULTI_RECV)],
    waiting_messages_fill_a_new_buffer [Caps(FI_MULTI_RECV)],
    a_buffer_stays_until_its_room_is_below_the_minimum [Weft],
    the_release_follows_every_piece [Weft],
    a_release_is_reported_without_completions [Weft],
    a_buffer_can_be_cancelled [Weft],
}

fn post(node: &Node, len: usize, minimum: usize) -> Ticket {
    node.endpoint.set_option(FI_OPT_MIN_MULTI_RECV, minimum).unwrap();
    assert_eq!(node.endpoint.option(FI_OPT_MIN_MULTI_RECV), Ok(minimum));
    node.recv(len).flags(FI_MULTI_RECV).post()
}

/// The messages of a buffer, up to its release.
fn drain(node: &Node, buffer: &Ticket) -> Vec<Done> {
    let mut messages = Vec::new();
    loop {
        let done = node.wait(buffer);
        let released = done.flags & FI_MULTI_RECV != 0;
        messages.extend((done.flags & FI_RECV != 0).then_some(done));
        if released {
            return messages;
        }
    }
}

fn send_all(node: &Node, peer: &Peer, lens: &[usize]) {
    node.barrier(peer);
    let send = |(n, &len)| node.send(peer.addr, &pattern(n, len)).data(n as u64).post();
    let sends: Vec<_> = lens.iter().enumerate().map(send).collect();
    node.mark(peer.addr);
    node.wait_all(&sends);
}

fn fill(posted: bool) {
    // Some providers fix the minimum when the endpoint is enabled.
    let minimum = |node: &Node| node.endpoint.option(FI_OPT_MIN_MULTI_RECV).unwrap().max(1);
    pair(
        Setup::default(),
        |node, peer| send_all(node, peer, &[minimum(node); 12]),
        |node, peer| {
            let len = minimum(node);
            let post_all = || [(); 3].map(|()| node.recv(4 * len).flags(FI_MULTI_RECV).post());
            let early = posted.then(post_all);
            node.barrier(peer);
            node.await_mark();
            for (index, buffer) in early.unwrap_or_else(post_all).iter().enumerate() {
                let messages = drain(node, buffer);
                assert_eq!(messages.len(), 4);
                (4 * index..).zip(messages).for_each(|(n, done)| done.assert_pattern(n, len));
            }
        },
    );
}

fn messages_fill_posted_buffers() {
    fill(true);
}

fn waiting_messages_fill_a_new_buffer() {
    fill(false);
}

fn a_buffer_stays_until_its_room_is_below_the_minimum() {
    pair(
        Setup::default(),
        |node, peer| send_all(node, peer, &[896, 0, 1, 5]),
        |node, peer| {
            let buffer = post(node, 1024, 128);
            node.barrier(peer);
            let lens: Vec<_> = drain(node, &buffer).iter().map(|done| done.len).collect();
            assert_eq!(lens, [896, 0, 1]);
            node.recv(5).done().assert_pattern(3, 5);
        },
    );
}

/// The last piece is short, and so is complete before the long ones that precede it.
fn the_release_follows_every_piece() {
    const LENS: [usize; 4] = [LARGE, 64, LARGE, 64];
    pair(
        Setup::default(),
        |node, peer| send_all(node, peer, &LENS),
        |node, peer| {
            let buffer = post(node, LENS.iter().sum(), 1);
            node.barrier(peer);
            let mut messages = drain(node, &buffer);
            messages.sort_by_key(|done| done.data);
            assert_eq!(messages.len(), LENS.len());
            messages.iter().enumerate().for_each(|(n, done)| done.assert_pattern(n, LENS[n]));
        },
    );
}

fn a_release_is_reported_without_completions() {
    pair(
        Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() },
        |node, peer| {
            (0..4).for_each(|_| _ = node.send(peer.addr, &[1; 64]).form(Form::Inject).post())
        },
        |node, _| assert_ne!(node.wait(&post(node, 256, 64)).flags & FI_MULTI_RECV, 0),
    );
}

fn a_buffer_can_be_cancelled() {
    pair(
        Setup::default(),
        |node, peer| (0..2).for_each(|_| send_all(node, peer, &[64])),
        |node, peer| {
            let buffer = post(node, 1024, 64);
            node.barrier(peer);
            node.wait(&buffer).assert_pattern(0, 64);
            node.endpoint.cancel(buffer.context()).unwrap();
            let done = node.outcome(&buffer);
            assert_eq!((done.error, done.flags & FI_MULTI_RECV), (FI_ECANCELED, FI_MULTI_RECV));
            node.barrier(peer);
            node.recv(64).done().assert_pattern(0, 64);
        },
    );
}
