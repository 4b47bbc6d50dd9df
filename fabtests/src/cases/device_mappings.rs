//! A local receiver maps a sender's device memory, and gives it back.

use crate::harness::gpu::{Allocator, OnGpu, free_bytes, stand_in};
use crate::harness::*;

cases! {
    the_statistics_tell_the_path [Gpu],
    an_endpoint_can_forbid_mappings [Gpu, Shm],
    an_allocation_is_mapped_once [StandIn, Shm],
    a_part_of_an_allocation_is_found [Gpu, Shm],
    a_new_allocation_is_not_taken_for_the_old_one [Gpu, Shm],
    every_ending_frees_the_memory [Gpu, Shm],
    the_cache_is_bounded_by_bytes [Gpu, Shm],
    the_cache_is_bounded_by_number [Gpu, Shm],
    a_message_outlives_the_eviction_of_its_allocation [Gpu, Shm],
    a_loop_never_runs_out_of_memory [Gpu],
    the_importer_outlives_a_killed_exporter [Gpu, Shm],
    a_copy_that_outlasts_its_senders_close_is_not_delivered [StandIn, Shm],
}

const LEN: usize = 4 * MIB;
const MAPPABLE: [Allocator; 2] = [Allocator::Plain, Allocator::Virtual(2 * MIB)];

/// Sends a message from each of `kinds` to a receiver with device memory. Returns the bytes that were
/// staged, and those that were mapped.
fn paths(prepare: [fn(&Node); 2], kinds: &[(Allocator, usize)]) -> (usize, usize) {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let count =
        |node: Node, name| node.close_logged().stats().unwrap().get(name).map_or(0, |it| *it);
    let (ours, theirs) = Pipe::pair();
    let open = |pipe: &Pipe| {
        let node = Setup::for_gpu(0).open();
        pipe.send(&node.name());
        (node.insert(&pipe.recv()), node)
    };
    // The case may go on to fork, so it leaves the GPU to its children.
    let sender = Child::fork(|parent| {
        let (peer, node) = open(&ours);
        prepare[0](&node);
        for &(allocator, len) in kinds {
            node.send(peer, &[]).using(&node.on_gpu(allocator, len, &pattern(len, len))).done();
        }
        node.barrier(&ours);
        parent.send_number(count(node, "staged_bytes") as u64);
    });
    let receiver = Child::fork(|parent| {
        let (_, node) = open(&theirs);
        prepare[1](&node);
        for &(_, len) in kinds {
            let buffer = node.on_gpu(Allocator::Plain, len, &[]);
            node.recv(0).using(&buffer).done();
            assert!(buffer.contents() == pattern(len, len));
        }
        node.barrier(&theirs);
        parent.send_number(count(node, "mapped_bytes") as u64);
    });
    (sender.recv_number() as usize, receiver.recv_number() as usize)
}

fn the_statistics_tell_the_path() {
    let [plain, spanning] = MAPPABLE;
    let kinds =
        [(plain, LEN), (spanning, LEN), (Allocator::Managed, LEN), (plain, 64 * KIB), (plain, 8)];
    let mapped = if target().link == "shm" { 2 * LEN } else { 0 };
    assert_eq!(paths([|_| (); 2], &kinds), (3 * LEN + 64 * KIB + 8 - mapped, mapped));
}

fn an_endpoint_can_forbid_mappings() {
    let forbid = |node: &Node| {
        node.endpoint.set_typed_option(FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_DISABLED).unwrap()
    };
    for prepare in [[forbid, |_: &Node| ()], [|_: &Node| (), forbid]] {
        assert_eq!(paths(prepare, &[(Allocator::Plain, LEN)]), (LEN, 0));
    }
}

/// Host memory is filled by the same mapping, once the receiver has a context.
fn an_allocation_is_mapped_once() {
    pair(
        Setup::for_gpu(0),
        |node, peer| {
            let buffer = node.on_gpu(Allocator::Plain, LEN, &[]);
            for seed in 0..4 {
                buffer.memory.write(0, &pattern(seed, LEN)).unwrap();
                node.send(peer.addr, &[]).using(&buffer).done();
            }
        },
        |node, _| {
            let _context = node.on_gpu(Allocator::Plain, 1, &[]);
            (0..4).for_each(|seed| node.recv(LEN).done().assert_pattern(seed, LEN));
            assert_eq!(stand_in::opened(), 1);
        },
    );
}

fn a_part_of_an_allocation_is_found() {
    let parts = || [(1, MIB), (2 * MIB - 1, 2 * MIB + 2), (5 * MIB, MIB), (3, 6 * MIB - 3)];
    let whole = pattern(0, 6 * MIB);
    pair(
        Setup::for_gpu(0),
        |node, peer| {
            for allocator in MAPPABLE {
                let buffer = node.on_gpu(allocator, whole.len(), &whole);
                for (offset, len) in parts() {
                    node.send(peer.addr, &[])
                        .lending(buffer.part(offset, len), buffer.desc())
                        .done();
                }
            }
        },
        |node, _| {
            for (offset, len) in parts().repeat(MAPPABLE.len()) {
                let buffer = node.on_gpu(Allocator::Plain, len, &[]);
                node.recv(0).using(&buffer).done();
                assert!(buffer.contents() == whole[offset..][..len], "{len} bytes at {offset}");
            }
        },
    );
}

/// The regions stay open, as Open MPI's cache leaves them, so only the driver can tell.
fn a_new_allocation_is_not_taken_for_the_old_one() {
    const ROUNDS: usize = 8;
    pair(
        Setup::for_gpu(0),
        |node, peer| {
            for allocator in MAPPABLE {
                let send = |seed| {
                    let payload = pattern(seed, LEN);
                    let buffer = node.on_gpu(allocator, LEN, &payload);
                    node.send(peer.addr, &[]).using(&buffer).done();
                    (buffer.memory.raw().addr(), buffer.free_under_region())
                };
                let rounds = Vec::from_iter((0..ROUNDS).map(send));
                assert!(rounds.windows(2).any(|it| it[0].0 == it[1].0), "no address came again");
            }
        },
        |node, _| {
            let buffer = node.on_gpu(Allocator::Plain, LEN, &[]);
            for round in 0..ROUNDS * MAPPABLE.len() {
                node.recv(0).using(&buffer).done();
                assert!(buffer.contents() == pattern(round % ROUNDS, LEN), "round {round}");
            }
        },
    );
}

/// Large enough to show amid whatever else the GPU holds.
const HUGE: usize = 1024 * MIB;

/// Sends the start of `buffer`, which has all of it mapped.
fn show(node: &Node, peer: fi_addr_t, buffer: &OnGpu) {
    node.send(peer, &[]).lending(buffer.part(0, MIB), buffer.desc()).done();
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    Region,
    Endpoint(Disconnect),
    Process,
}

/// The exporter makes no call after the ending.
fn every_ending_frees_the_memory() {
    let node = Setup::for_gpu(0).open();
    let [notify, force] = Disconnect::BOTH.map(Ending::Endpoint);
    let endings = [Ending::Region, notify, force, Ending::Process];
    let spawn = |(allocator, ending)| {
        let exporter = node.spawn(move |node, parent| {
            parent.recv();
            let buffer = node.on_gpu(allocator, HUGE, &[]);
            show(&node, parent.addr, &buffer);
            let region = buffer.free_under_region();
            node.barrier(&parent);
            parent.recv();
            match ending {
                Ending::Region => region.close().unwrap(),
                Ending::Endpoint(mode) => {
                    node.set_disconnect(mode);
                    let (stack, _) = node.into_parts();
                    stack.endpoint.close().unwrap();
                    parent.await_death();
                }
                Ending::Process => sandbox::crash(),
            }
            parent.await_death();
        });
        (exporter, ending)
    };
    let ways =
        [Allocator::Plain, Allocator::Virtual(HUGE)].map(|it| endings.map(|ending| (it, ending)));
    let exporters = Vec::from_iter(ways.into_iter().flatten().map(spawn));
    let room = node.on_gpu(Allocator::Plain, MIB, &[]);
    for (exporter, ending) in exporters {
        exporter.send(&[]);
        node.recv(0).using(&room).done();
        node.barrier(&exporter);
        let held = free_bytes();
        exporter.send(&[]);
        node.until(&format!("memory after {ending:?}"), || free_bytes() > held + HUGE * 3 / 4);
    }
}

/// The bytes that stay taken after `count` allocations of `len` have been sent, and then freed unannounced.
fn assert_kept(count: usize, len: usize, expected: usize) {
    pair(
        Setup::for_gpu(0),
        |node, peer| {
            let buffers =
                Vec::from_iter((0..count).map(|_| node.on_gpu(Allocator::Plain, len, &[])));
            buffers.iter().for_each(|buffer| show(node, peer.addr, buffer));
            let regions = Vec::from_iter(buffers.into_iter().map(OnGpu::free_under_region));
            let held = free_bytes();
            drop(regions);
            node.mark(peer.addr);
            node.await_mark();
            let kept = free_bytes().saturating_sub(held);
            assert!(kept.abs_diff(expected) < len / 2, "{kept} bytes were kept");
            node.barrier(peer);
        },
        |node, peer| {
            let room = node.on_gpu(Allocator::Plain, MIB, &[]);
            (0..count).for_each(|_| _ = node.recv(0).using(&room).done());
            node.await_mark();
            node.mark(peer.addr);
            node.barrier(peer);
        },
    );
}

fn the_cache_is_bounded_by_bytes() {
    sandbox::set_variable("FI_WEFT_HMEM_CACHE", "400M");
    assert_kept(8, 128 * MIB, 3 * 128 * MIB);
}

fn the_cache_is_bounded_by_number() {
    assert_kept(80, 16 * MIB, 64 * 16 * MIB);
}

/// Each send evicts the one before, while the receiver has read nothing. A descriptor that was closed
/// then would be the next allocation's by the time that the receiver takes it.
fn a_message_outlives_the_eviction_of_its_allocation() {
    sandbox::set_variable("FI_WEFT_HMEM_CACHE", "4M");
    let buffers = |node: &Node, seeds: [usize; 4]| {
        seeds.map(|seed| node.on_gpu(Allocator::Virtual(LEN), LEN, &pattern(seed, LEN)))
    };
    pair(
        Setup::for_gpu(0),
        |node, peer| {
            let from = buffers(node, [0, 1, 2, 3]);
            node.mark(peer.addr);
            node.listen(peer);
            let sends = from.each_ref().map(|it| node.send(peer.addr, &[]).using(it).post());
            peer.send(&[]);
            node.wait_all(&sends);
        },
        |node, peer| {
            let to = buffers(node, [9; 4]);
            node.await_mark();
            let receives = to.each_ref().map(|it| node.recv(0).using(it).post());
            peer.barrier();
            node.wait_all(&receives);
            assert!(to.iter().zip(0..).all(|(it, seed)| it.contents() == pattern(seed, LEN)));
        },
    );
}

/// The stand-in has room for two of these allocations. It copies too slowly to send all of each.
fn a_loop_never_runs_out_of_memory() {
    const ROUNDS: usize = 1000;
    let len = if std::env::var_os("CUDA_STAND_IN").is_some() { MIB } else { HUGE };
    pair(
        Setup::for_gpu(0),
        |node, peer| {
            for round in 0..ROUNDS {
                let allocator = [Allocator::Plain, Allocator::Virtual(HUGE)][round % 2];
                let buffer = node.on_gpu(allocator, HUGE, &round.to_ne_bytes());
                node.send(peer.addr, &[]).lending(buffer.part(0, len), buffer.desc()).done();
            }
        },
        |node, _| {
            let room = node.on_gpu(Allocator::Plain, len, &[]);
            for round in 0..ROUNDS {
                assert_eq!(node.recv(0).using(&room).done().len, len);
                assert_eq!(room.memory.read(0..8).unwrap(), round.to_ne_bytes());
            }
        },
    );
}

/// One message of each exporter is in memory that is mapped already, and one in memory that is not.
fn the_importer_outlives_a_killed_exporter() {
    let node = Setup::for_gpu(0).open();
    let exporters = [MAPPABLE; 2].concat().into_iter().map(|allocator| {
        node.spawn(move |node, parent| {
            parent.recv();
            let buffers = [0, 1].map(|seed| node.on_gpu(allocator, LEN, &pattern(seed, LEN)));
            node.send(parent.addr, &[]).using(&buffers[0]).done();
            buffers.iter().for_each(|it| _ = node.send(parent.addr, &[]).using(it).post());
            node.mark(parent.addr);
            parent.await_death();
        })
    });
    let (exporters, room) = (Vec::from_iter(exporters), node.on_gpu(Allocator::Plain, LEN, &[]));
    for exporter in exporters {
        let receive = node.recv(0).using(&room).from(exporter.addr);
        exporter.send(&[]);
        receive.done();
        assert!(room.contents() == pattern(0, LEN));
        node.await_mark();
        exporter.kill();
        for seed in 0..2 {
            match receive.error() {
                0 => assert!(room.contents() == pattern(seed, LEN)),
                error => assert_eq!(error, FI_ECONNRESET),
            }
        }
    }
}

fn a_copy_that_outlasts_its_senders_close_is_not_delivered() {
    let node = Setup::for_gpu(0).open();
    for mode in Disconnect::BOTH {
        let receiver = node.spawn(|node, sender| {
            let (room, sender) =
                (node.on_gpu(Allocator::Plain, LEN, &[]), Box::leak(Box::new(sender)));
            sender.send(&node.name());
            stand_in::pause_next_copy(sender);
            assert_eq!(node.recv(0).using(&room).error(), FI_ECONNRESET);
            assert!(room.contents() == pattern(1, LEN), "the copy was over before the close");
        });
        let sender = Setup::for_gpu(0).open();
        sender.set_disconnect(mode);
        let (to, buffer) = (
            sender.insert(&receiver.recv()),
            sender.on_gpu(Allocator::Plain, LEN, &pattern(0, LEN)),
        );
        sender.send(to, &[]).using(&buffer).post();
        sender.barrier(&receiver);
        sender.close_promptly();
        buffer.memory.write(0, &pattern(1, LEN)).unwrap();
        receiver.barrier();
        receiver.join();
    }
}
