//! The driver fails. That ends one operation, or only costs it the direct path.

use std::ffi::{CStr, c_int};

use crate::harness::gpu::{Allocator, OnGpu, stand_in};
use crate::harness::*;

cases! {
    a_failed_mapping_is_staged_with_one_line [StandIn, Shm],
    memory_that_cannot_be_pinned_serves_too [StandIn],
    a_failed_copy_ends_its_send_and_the_receive [StandIn],
    a_failed_copy_ends_its_receive_alone [StandIn],
    a_failed_copy_ends_its_access [StandIn],
    a_failed_context_ends_every_operation_on_it [StandIn],
}

/// Four pieces, in managed memory, which is always staged.
const LEN: usize = 2 * MIB;

const COPY: &CStr = c"cuMemcpyAsync";

/// The lengths of transfers, and how many of the copies of each succeed.
const FAULTS: [(usize, c_int); 5] = [(8, 0), (100 * KIB, 0), (LEN, 0), (LEN, 1), (LEN, 3)];

fn staged(node: &Node, seed: usize, len: usize) -> OnGpu {
    node.on_gpu(Allocator::Managed, len, &pattern(seed, len))
}

/// Sends two messages while `function` fails once on each side. Returns how many lines have `words`.
fn survive(allocator: Allocator, function: &'static CStr, words: &[&str]) -> u64 {
    let side = |node: &Node, peer: &Peer, sends: bool| {
        let buffers =
            [0, 1].map(|n| node.on_gpu(allocator, LEN, &pattern(if sends { n } else { 9 }, LEN)));
        let post = if sends { node.send(peer.addr, &[]) } else { node.recv(0) };
        let transfer = |buffer| {
            stand_in::fail(function, 0);
            post.clone().using(buffer).done();
        };
        let ((), log) = Log::of(|| buffers.iter().for_each(transfer));
        assert!(buffers.iter().zip(0..).all(|(it, seed)| it.contents() == pattern(seed, LEN)));
        log.messages().filter(|line| words.iter().all(|word| line.contains(word))).count() as u64
    };
    let mut lines = 0;
    pair(
        Setup::for_gpu(0),
        |node, peer| peer.send_number(side(node, peer, true)),
        |node, peer| {
            lines = side(node, peer, false)
                + (node.until("a count", || peer.is_ready()), peer.recv_number()).1
        },
    );
    lines
}

fn a_failed_mapping_is_staged_with_one_line() {
    let plain = [c"cuIpcGetMemHandle", c"cuIpcOpenMemHandle_v2"].map(|it| (Allocator::Plain, it));
    let virtual_ = [
        c"cuMemExportToShareableHandle",
        c"cuMemImportFromShareableHandle",
        c"cuMemMap",
        c"cuMemSetAccess",
    ];
    for (allocator, function) in
        plain.into_iter().chain(virtual_.map(|it| (Allocator::Virtual(LEN), it)))
    {
        let name = function.to_str().unwrap();
        // The fault is left armed on the side that does not make the call.
        Child::fork(|_| assert_eq!(survive(allocator, function, &["staging", name]), 1, "{name}"))
            .join();
    }
}

fn memory_that_cannot_be_pinned_serves_too() {
    assert_eq!(survive(Allocator::Managed, c"cuMemHostRegister_v2", &["pageable"]), 2);
}

/// A message that was never begun does not take its receive.
fn a_failed_copy_ends_its_send_and_the_receive() {
    pair(
        Setup::for_gpu(0),
        |node, peer| {
            for (len, spared) in FAULTS {
                let buffer = staged(node, len, len);
                let send = node.send(peer.addr, &[]).using(&buffer);
                stand_in::fail(COPY, spared);
                let (error, log) = Log::of(|| send.error());
                assert_eq!(error, FI_EIO, "{len} {spared}");
                log.assert_mentions(&["cuMemcpyAsync"]);
                send.done();
            }
        },
        |node, _| {
            for (len, _) in FAULTS {
                if len == LEN {
                    assert_eq!(node.recv(len).error(), FI_EIO);
                }
                node.recv(len).done().assert_pattern(len, len);
            }
        },
    );
}

fn a_failed_copy_ends_its_receive_alone() {
    pair(
        Setup::for_gpu(0),
        |node, peer| {
            for (len, _) in FAULTS {
                (0..2).for_each(|seed| _ = node.send(peer.addr, &pattern(seed, len)).done());
            }
        },
        |node, _| {
            for (len, spared) in FAULTS {
                let buffer = staged(node, 9, len);
                stand_in::fail(COPY, spared);
                assert_eq!(node.recv(0).using(&buffer).error(), FI_EIO, "{len} {spared}");
                node.recv(0).using(&buffer).done();
                assert!(buffer.contents() == pattern(1, len));
            }
        },
    );
}

/// A target can only deny what it cannot copy.
fn a_failed_copy_ends_its_access() {
    let node = Setup::for_gpu(FI_RMA).open();
    let at = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    for (len, spared) in FAULTS {
        let (payload, buffer) = (pattern(len, len), staged(&node, len, len));
        let local = [node.write(at, &[]), node.read(at, 0)].map(|it| it.using(&buffer));
        let remote = [node.write(at, &payload), node.read(at, len)];
        for (accesses, error) in [(local, FI_EIO), (remote, FI_EACCES)] {
            let register = if error == FI_EIO { Node::register } else { Node::register_on_gpu };
            let region = register(&node, &vec![0; len]);
            for access in accesses {
                stand_in::fail(COPY, spared);
                assert_eq!([access.error(), access.error()], [error, 0], "{len} {spared}");
            }
            assert!(region.contents() == payload && buffer.contents() == payload);
        }
    }
}

fn a_failed_context_ends_every_operation_on_it() {
    let node = Setup::for_gpu(0).open();
    let myself = node.insert(&node.name());
    let buffers = [8, LEN].map(|len| staged(&node, 0, len));
    stand_in::fail(c"cuStreamSynchronize", 0);
    for buffer in &buffers {
        let receive = node.recv(0).using(buffer).post();
        node.send(myself, &pattern(0, buffer.memory.raw().len())).done();
        assert_eq!(node.outcome(&receive).error, FI_EIO);
    }
    assert_eq!(node.send(myself, &[]).using(&buffers[0]).error(), FI_EIO);
    node.send(myself, b"host").done();
    assert_eq!(node.recv(4).done().bytes, b"host");
}
