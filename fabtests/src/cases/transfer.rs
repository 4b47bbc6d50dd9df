//! Messages arrive whole, in every call form and at every size where the protocol changes.

use crate::harness::*;

cases! {
    untagged_into_posted_receives [Caps(FI_MSG)],
    untagged_before_their_receives [Caps(FI_MSG)],
    tagged_into_posted_receives [Caps(FI_TAGGED)],
    tagged_before_their_receives [Caps(FI_TAGGED)],
    every_short_length,
    to_oneself,
    with_no_buffer_at_all,
    both_ways_at_once,
    a_long_message_is_truncated [Weft],
    a_first_send_is_taken_at_once [Weft],
    a_batch_leaves_with_its_last_send_whoever_that_is_for [Weft],
}

/// Each edge of weft's protocols, and a byte to either side.
fn sizes() -> impl Iterator<Item = usize> {
    let edges = [0, 32, 4 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB, 512 * KIB];
    edges.into_iter().flat_map(|edge: usize| edge.saturating_sub(1)..=edge + 1).chain([MIB + 3])
}

/// One message of a sweep.
#[derive(Debug)]
struct Step {
    seed: usize,
    len: usize,
    send: Form,
    recv: Form,
    tag: Option<u64>,
    data: Option<u64>,
}

impl Step {
    /// Every size, with every form of send and of receive. Tags and data use all their bits.
    fn all(node: &Node, tagged: bool) -> Vec<Self> {
        use Form::*;
        let sends = [Plain, Vector, Msg, Inject].map(|form| (form, false));
        let sends = sends.into_iter().chain([Plain, Msg, Inject].map(|form| (form, true)));
        let mut steps = Vec::new();
        for (send, with_data) in sends {
            for len in sizes().filter(|&len| send != Inject || len <= node.info.tx().inject_size) {
                for recv in [Plain, Vector, Msg] {
                    let seed = steps.len();
                    let tag = tagged.then_some(!(seed as u64));
                    let data = with_data.then_some(0x8000_0001_0000_0000 | seed as u64);
                    steps.push(Self { seed, len, send, recv, tag, data });
                }
            }
        }
        steps
    }

    fn post_send(&self, node: &Node, dest: fi_addr_t) -> Ticket {
        let payload = pattern(self.seed, self.len);
        node.send(dest, &payload).tag(self.tag).data(self.data).form(self.send).post()
    }

    /// Half of the receives have room to spare.
    fn post_recv(&self, node: &Node) -> Ticket {
        node.recv(self.len + self.seed % 2 * 100).tag(self.tag).form(self.recv).post()
    }

    fn kind(&self) -> u64 {
        if self.tag.is_some() { FI_TAGGED } else { FI_MSG }
    }

    fn check_send(&self, done: &Done) {
        if self.send != Form::Inject {
            let flags = done.flags & (FI_SEND | FI_RECV | self.kind());
            assert_eq!(flags, FI_SEND | self.kind(), "{self:?}");
        }
    }

    fn check_recv(&self, done: &Done) {
        assert!(done.bytes == pattern(self.seed, self.len), "{self:?} came wrong");
        assert_eq!(
            done.flags & (FI_SEND | FI_RECV | self.kind()),
            FI_RECV | self.kind(),
            "{self:?}"
        );
        assert_eq!(
            (done.flags & FI_REMOTE_CQ_DATA != 0).then_some(done.data),
            self.data,
            "{self:?}"
        );
        assert_eq!(self.tag.map(|_| done.tag), self.tag, "{self:?}");
    }
}

fn sweep(tagged: bool, posted: bool) {
    pair(
        Setup::default(),
        |node, peer| {
            for step in Step::all(node, tagged) {
                if posted {
                    node.await_mark();
                }
                let send = step.post_send(node, peer.addr);
                if !posted {
                    node.mark(peer.addr);
                }
                step.check_send(&node.wait(&send));
            }
        },
        |node, peer| {
            for step in Step::all(node, tagged) {
                if !posted {
                    node.await_mark();
                }
                let receive = step.post_recv(node);
                if posted {
                    node.mark(peer.addr);
                }
                step.check_recv(&node.wait(&receive));
            }
        },
    );
}

fn untagged_into_posted_receives() {
    sweep(false, true);
}

fn untagged_before_their_receives() {
    sweep(false, false);
}

fn tagged_into_posted_receives() {
    sweep(true, true);
}

fn tagged_before_their_receives() {
    sweep(true, false);
}

/// The messages start and end at every place in a ring.
fn every_short_length() {
    const LONGEST: usize = 4200;
    pair(
        Setup::default(),
        |node, peer| {
            (0..LONGEST).for_each(|len| _ = node.send(peer.addr, &pattern(len, len)).done())
        },
        |node, _| (0..LONGEST).for_each(|len| node.recv(len).done().assert_pattern(len, len)),
    );
}

fn to_oneself() {
    let node = Node::open();
    let myself = node.insert(&node.name());
    for step in [true, false].into_iter().flat_map(|tagged| Step::all(&node, tagged)) {
        let early = (step.seed / 3 % 2 == 0).then(|| step.post_recv(&node));
        let send = step.post_send(&node, myself);
        node.progress();
        step.check_recv(&node.wait(&early.unwrap_or_else(|| step.post_recv(&node))));
        step.check_send(&node.wait(&send));
    }
}

/// Open MPI acknowledges a synchronous send so.
#[allow(unsafe_code)]
fn with_no_buffer_at_all() {
    pair(
        Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() },
        |node, peer| {
            let message = weft_client::Message { addr: peer.addr, tag: 3, ..Default::default() };
            // SAFETY: there is no buffer.
            node.until("room to send", || unsafe { node.endpoint.tsendmsg(&message, 0) }.is_ok());
        },
        |node, _| assert_eq!(node.recv(8).tag(3).flags(FI_COMPLETION).done().len, 0),
    );
}

fn both_ways_at_once() {
    let side = |node: &Node, peer: &Peer| {
        let receives: Vec<_> = sizes().map(|len| node.recv(len).post()).collect();
        let send = |len| node.send(peer.addr, &pattern(len, len)).post();
        node.wait_all(&sizes().map(send).collect::<Vec<_>>());
        sizes().zip(receives).for_each(|(len, r)| node.wait(&r).assert_pattern(len, len));
    };
    pair(Setup::default(), side, side);
}

fn a_long_message_is_truncated() {
    let steps = || {
        let rooms = |len: usize| [0, len / 2, len - 1].map(|room| (len, room));
        let cuts = sizes().filter(|&len| len > 0).flat_map(rooms);
        cuts.flat_map(|(len, room)| [(len, room, true), (len, room, false)])
    };
    pair(
        Setup::default(),
        |node, peer| {
            for (len, _, _) in steps() {
                node.await_mark();
                let send = node.send(peer.addr, &pattern(len, len)).tag(u64::MAX).data(9).post();
                node.mark(peer.addr);
                node.wait(&send);
            }
        },
        |node, peer| {
            for (len, room, posted) in steps() {
                let post = || node.recv(room).tag(u64::MAX).form(Form::Vector).post();
                let early = posted.then(post);
                node.mark(peer.addr);
                node.await_mark();
                let done = node.outcome(&early.unwrap_or_else(post));
                let found = (done.error, done.overflow, done.tag, done.data);
                assert_eq!(found, (FI_ETRUNC, len - room, u64::MAX, 9), "{len} into {room}");
                done.assert_pattern(len, room);
            }
        },
    );
}

fn a_first_send_is_taken_at_once() {
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        parent.recv();
        node.recv(LARGE).done().assert_pattern(0, LARGE);
    });
    let send = node.send(peer.addr, &pattern(0, LARGE)).try_post().unwrap();
    peer.send(&[]);
    node.wait(&send);
    peer.join();
}

/// The sender makes no call after the last, which alone lacks `FI_MORE`.
fn a_batch_leaves_with_its_last_send_whoever_that_is_for() {
    const LENS: [usize; 5] = [0, 8, 4 * KIB, 5 * KIB, 8];
    let node = Node::open();
    let receive = |node: Node, parent: Peer| {
        node.await_mark();
        node.mark(parent.addr);
        for _ in 0..2 {
            LENS.into_iter().for_each(|len| node.recv(len).done().assert_pattern(len, len));
            parent.send(&[]);
        }
        node.listen(&parent);
    };
    let peers = [(); 2].map(|()| node.spawn(receive));
    for peer in &peers {
        node.mark(peer.addr);
        node.await_mark();
    }
    for last in &peers {
        let mut sends = Vec::new();
        for len in LENS {
            for peer in &peers {
                let payload = pattern(len, len);
                sends.push(node.send(peer.addr, &payload).flags(FI_MORE).try_post().unwrap());
            }
        }
        node.endpoint.tinject(&[], last.addr, 1).unwrap();
        peers.iter().for_each(|peer| _ = peer.recv());
        sends.iter().for_each(|send| assert_eq!(node.wait(send).flags, FI_MSG | FI_SEND));
    }
    peers.iter().for_each(|peer| peer.send(&[]));
    peers.into_iter().for_each(|peer| peer.join());
}
