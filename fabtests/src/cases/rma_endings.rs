//! A kill, a close or a closed region, in every phase of an access.

use crate::harness::*;

cases! {
    accesses_end_once_when_the_target_goes [Weft],
    a_target_outlives_its_initiator [Weft],
    one_of_eight_clients_dies_alone [Weft],
    a_region_closes_under_a_write [Weft],
    a_region_closes_under_a_read [Weft],
    a_reused_key_is_not_reached_by_an_old_access [Weft],
    an_inject_arrives_though_its_sender_closes_at_once [Weft],
    a_closed_initiator_is_not_written [Weft],
    a_closed_target_is_not_written [Weft],
    close_waits_for_no_reply [Weft],
}

/// More than any link holds, so that a transfer stalls while either side makes no progress.
const LONG: usize = 32 * MIB;

/// These cases choose the phase of an access by taking turns. So it has to be a stream, which only
/// their own calls move.
fn in_turns() -> Setup {
    sandbox::set_variable("FI_WEFT_CMA", "no");
    sandbox::set_variable("FI_WEFT_RDMA_MIN", "1G");
    sandbox::set_variable("FI_WEFT_STANDBY", "no");
    Setup::with(FI_RMA | FI_ATOMIC)
}

fn open() -> Node {
    in_turns().open()
}

/// Makes progress on one side of a long transfer, in turns with the other, until `begun` holds on
/// either. Neither side runs out of turn, so the transfer is then far from its end.
fn take_turns(node: &Node, other: &Pipe, first: bool, begun: impl Fn() -> bool) {
    let deadline = Deadline::start();
    if first {
        other.send(&[0]);
    }
    while other.recv() == [0] {
        node.progress();
        let begun = begun();
        other.send(&[begun.into()]);
        if begun {
            return;
        }
        deadline.check("the transfer to begin");
    }
}

/// The initiator's half of [`take_turns`], for a write.
fn begin_write(node: &Node, target: &Pipe) {
    take_turns(node, target, true, || false);
}

/// The target's half, for a region that held zeros.
fn admit_write(node: &Node, initiator: &Pipe, region: &Region) {
    take_turns(node, initiator, false, || region.first_word() != 0);
}

/// The initiator's half, for a read.
fn begin_read(node: &Node, target: &Pipe, read: &Ticket) {
    take_turns(node, target, true, || read.has_begun());
}

fn admit_read(node: &Node, initiator: &Pipe) {
    take_turns(node, initiator, false, || false);
}

/// How far the other side has come when it goes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// It has never polled.
    Unmet,
    /// It has polled, but not since the access was posted.
    Asleep,
    Writing,
    Reading,
}

/// Every phase, with a kill and with each path of close.
fn endings() -> impl Iterator<Item = (Phase, Option<Disconnect>)> {
    let ways = [None, Some(Disconnect::Notify), Some(Disconnect::Force)];
    let phases = [Phase::Unmet, Phase::Asleep, Phase::Writing, Phase::Reading];
    phases.into_iter().flat_map(move |phase| ways.map(|way| (phase, way)))
}

/// Closes the endpoint, or else is killed. The process lingers, so that only close tells the peer.
fn go(node: Node, way: Option<Disconnect>, parent: &Pipe) -> ! {
    let Some(mode) = way else { sandbox::crash() };
    node.set_disconnect(mode);
    let (stack, _buffers) = node.into_parts();
    stack.endpoint.close().unwrap();
    parent.send(&[]);
    parent.await_death()
}

fn accesses_end_once_when_the_target_goes() {
    sandbox::set_variable("FI_WEFT_TIMEOUT", "50ms");
    let (node, payload, zeros) = (open(), vec![1; LONG], vec![0; LONG]);
    let bystander = node.spawn_host(&pattern(0, LARGE));
    for (phase, way) in endings() {
        let victim = node.spawn(|node, parent| {
            let region = node.register(&zeros);
            if phase != Phase::Unmet {
                node.await_mark();
            }
            parent.send(&[]);
            match phase {
                Phase::Writing => admit_write(&node, &parent, &region),
                Phase::Reading => admit_read(&node, &parent),
                _ => {}
            }
            parent.recv();
            go(node, way, &parent);
        });
        if phase != Phase::Unmet {
            node.mark(victim.addr);
        }
        node.listen(&victim);

        let at = victim.at(0);
        let long =
            if phase == Phase::Reading { node.read(at, LONG) } else { node.write(at, &payload) };
        let long = long.post();
        let behind = [node.write(at, &[1; 8]), node.read(at, 8), node.fetch(at, SUM, &[1; 8])];
        let behind = behind.map(|access| access.post());
        match phase {
            Phase::Writing => begin_write(&node, &victim),
            Phase::Reading => begin_read(&node, &victim, &long),
            _ => node.settle(),
        }
        victim.send(&[]);
        victim.next();

        for access in behind.iter().chain([&long]) {
            assert_eq!(node.outcome(access).error, FI_ECONNRESET, "{phase:?} {way:?}");
        }
        victim.kill();
        node.read(bystander.at(0), LARGE).done().assert_pattern(0, LARGE);
    }
}

fn a_target_outlives_its_initiator() {
    sandbox::set_variable("FI_WEFT_TIMEOUT", "50ms");
    let (node, payload) = (open(), vec![1; LONG]);
    let bystander = node.spawn_echo();
    for (phase, way) in endings() {
        let region = node.register(&vec![0; LONG]);
        let victim = node.spawn(|node, parent| {
            if phase != Phase::Unmet {
                node.mark(parent.addr);
            }
            parent.recv();
            let at = parent.at(0);
            if phase == Phase::Reading {
                begin_read(&node, &parent, &node.read(at, LONG).post());
            } else {
                node.write(at, &payload).data(1).post();
            }
            if phase == Phase::Writing {
                begin_write(&node, &parent);
            }
            go(node, way, &parent);
        });
        if phase != Phase::Unmet {
            node.await_mark();
        }
        victim.send(&[]);
        match phase {
            Phase::Writing => admit_write(&node, &victim, &region),
            Phase::Reading => admit_read(&node, &victim),
            _ => {}
        }
        victim.next();
        node.settle();
        node.assert_echoes(&bystander);
        victim.kill();
        let contents = region.contents();
        assert!(contents[LONG - 1] == 0, "{phase:?} {way:?}: the write was not cut short");
    }
    // No part of a write made an entry.
    node.close();
}

fn one_of_eight_clients_dies_alone() {
    const SHARE: usize = MIB;
    let node = Setup::with(FI_RMA | FI_ATOMIC).open();
    let region = node.register(&vec![0; 8 + 8 * SHARE]);
    let client = |index: usize| {
        node.spawn(move |node, parent| {
            let share = parent.at(8 + index * SHARE);
            parent.recv();
            for round in 0..6 {
                let write = node.write(share, &pattern(index + round, SHARE)).post();
                let read = node.read(share, SHARE).post();
                if (index, round) == (7, 3) {
                    node.progress();
                    sandbox::crash();
                }
                node.wait(&write);
                node.wait(&read).assert_pattern(index + round, SHARE);
                node.atomic(parent.at(0), SUM, &1_u64.to_ne_bytes()).done();
            }
        })
    };
    let mut clients: Vec<_> = (0..8).map(client).collect();
    clients.iter().for_each(|client| client.send(&[]));
    node.until("the clients", || clients.iter().all(|client| client.is_ready()));
    clients.pop().unwrap().kill();
    clients.into_iter().for_each(Peer::join);
    assert_eq!(region.first_word(), 7 * 6 + 3);
}

/// The target closes its region in the midst of a write, and does `next` with the key.
fn close_under_a_write(next: impl FnOnce(&Node) -> Option<Region>) {
    pair(
        in_turns(),
        |node, peer| {
            peer.recv();
            let write = node.write(peer.at(0), &vec![1; LONG]).data(1).post();
            begin_write(node, peer);
            peer.recv();
            assert_eq!(node.outcome(&write).error, FI_EACCES);
            node.mark(peer.addr);
        },
        |node, peer| {
            let mut region = node.register(&vec![0; LONG]);
            peer.send(&[]);
            admit_write(node, peer, &region);
            region.close();
            let (at_close, successor) = (region.contents(), next(node));
            peer.send(&[]);
            node.await_mark();
            assert!(region.contents() == at_close, "it was written after its close");
            assert!(successor.is_none_or(|it| it.contents() == vec![0; LONG]), "the wrong region");
        },
    );
}

/// The same for a read. The program then reuses the memory, and none of that may be read.
fn close_under_a_read(next: impl FnOnce(&Node) -> Option<Region>) {
    pair(
        in_turns(),
        |node, peer| {
            peer.recv();
            let read = node.read(peer.at(0), LONG).post();
            begin_read(node, peer, &read);
            peer.recv();
            assert_eq!(node.outcome(&read).error, FI_EACCES);
            assert!(!read.snapshot().contains(&2), "it was read after its close");
            node.mark(peer.addr);
        },
        |node, peer| {
            let mut region = node.register(&vec![1; LONG]);
            peer.send(&[]);
            admit_read(node, peer);
            region.close();
            region.fill(2);
            let _successor = next(node);
            peer.send(&[]);
            node.await_mark();
        },
    );
}

fn a_region_closes_under_a_write() {
    close_under_a_write(|_| None);
}

fn a_region_closes_under_a_read() {
    close_under_a_read(|_| None);
}

fn a_reused_key_is_not_reached_by_an_old_access() {
    close_under_a_write(|node| Some(node.register(&vec![0; LONG])));
    close_under_a_read(|node| Some(node.register(&vec![2; LONG])));
}

/// The target does not poll until the sender, whom it does not know, has closed and exited.
fn an_inject_arrives_though_its_sender_closes_at_once() {
    let forced = target().link == "shm";
    for mode in Disconnect::BOTH.into_iter().filter(|&mode| forced || mode == Disconnect::Notify) {
        let node = open();
        let (region, name) = (node.register(&[0; 8 + 8 * 500]), node.name());
        let sender = Child::spawn(|_| {
            let node = open();
            node.set_disconnect(mode);
            let start = Remote { peer: node.insert(&name), addr: 0, key: KEY };
            for n in 0..8 {
                let at = Remote { addr: 8 + n as u64 * 500, ..start };
                node.write(at, &pattern(n, 500)).form(Form::Inject).post();
                node.atomic(start, SUM, &1_u64.to_ne_bytes()).form(Form::Inject).post();
            }
            node.write(start, &[]).data(7).form(Form::Inject).post();
            node.close();
            std::process::exit(0);
        });
        sender.join();
        assert_eq!((node.unsolicited().data, region.first_word()), (7, 8));
        assert!(region.contents()[8..] == (0..8).flat_map(|n| pattern(n, 500)).collect::<Vec<_>>());
    }
}

/// Closes the node's endpoint, and polls its queue until `other` has ended. `look` must not change.
fn assert_still_after_close(node: Node, other: Peer<Child>, look: impl Fn() -> Vec<u8>) {
    let (stack, _buffers) = node.into_parts();
    stack.endpoint.close().unwrap();
    let at_close = look();
    other.send(&[]);
    until("the other side", || {
        assert_eq!(stack.cq.read(&mut [Default::default()]), Err(Error(FI_EAGAIN)));
        other.is_ready()
    });
    other.join();
    assert!(look() == at_close, "it was written after close");
}

fn a_closed_initiator_is_not_written() {
    for mode in Disconnect::BOTH {
        let node = open();
        node.set_disconnect(mode);
        let target = node.spawn(|node, parent| {
            let _region = node.register(&vec![1; LONG]);
            admit_read(&node, &parent);
            parent.recv();
            node.settle();
        });
        let read = node.read(target.at(0), LONG).post();
        let fetch = node.fetch(target.at(0), SUM, &[0; 8]).post();
        begin_read(&node, &target, &read);
        assert_still_after_close(node, target, || [read.snapshot(), fetch.snapshot()].concat());
    }
}

fn a_closed_target_is_not_written() {
    for mode in Disconnect::BOTH {
        let node = open();
        node.set_disconnect(mode);
        let region = node.register(&vec![0; LONG]);
        let initiator = node.spawn(|node, parent| {
            let write = node.write(parent.at(0), &vec![1; LONG]).data(1).post();
            begin_write(&node, &parent);
            parent.recv();
            assert_eq!(node.outcome(&write).error, FI_ECONNRESET);
        });
        admit_write(&node, &initiator, &region);
        assert_still_after_close(node, initiator, || region.contents());
    }
}

fn close_waits_for_no_reply() {
    sandbox::forbid_close_timeout();
    for mode in Disconnect::BOTH {
        let node = open();
        node.set_disconnect(mode);
        let host = node.spawn_host(&[0; LARGE]);
        node.read(host.at(0), 8).done();
        host.stop();
        node.write(host.at(0), &[1; 8]).post();
        node.read(host.at(0), LARGE).post();
        node.fetch(host.at(0), SUM, &[1; 8]).post();
        node.close_promptly();
    }
}
