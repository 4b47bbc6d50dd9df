//! `FI_HMEM`: when it is offered, and what is refused. The other cases take device buffers too, with
//! `FABTESTS_MEMORY`.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::{null_mut, slice_from_raw_parts_mut};

use crate::harness::gpu::{Allocator, stand_in};
use crate::harness::*;

cases! {
    it_is_offered_only_if_switched_on_and_asked_for [Gpu],
    a_job_of_host_buffers_never_calls_the_driver [StandIn],
    only_cudas_memory_is_registered_as_such [Gpu],
    a_descriptor_must_be_of_its_buffer [Gpu],
    atomics_take_no_device_memory [Gpu],
    one_call_takes_host_and_device_buffers [Gpu],
    a_descriptor_may_stand_in_place_of_its_list [Gpu],
    a_read_sees_what_the_program_last_wrote [Gpu],
    more_messages_wait_than_there_are_pinned_pieces [Gpu],
    the_options_say_what_it_needs [Gpu],
}

fn it_is_offered_only_if_switched_on_and_asked_for() {
    let ask = |caps, mr_mode| {
        let mut hints = target().hints(caps);
        hints.domain_mut().mr_mode = mr_mode;
        hints.query().get().map(|info| (info.caps & FI_HMEM, info.domain().mr_mode))
    };
    sandbox::set_variable("FI_WEFT_HMEM", "yes");
    assert_eq!(ask(FI_TAGGED | FI_HMEM, FI_MR_HMEM), Ok((FI_HMEM, FI_MR_HMEM)));
    let keyed = FI_MR_HMEM | FI_MR_PROV_KEY;
    assert_eq!(ask(FI_TAGGED | FI_HMEM, keyed | FI_MR_LOCAL), Ok((FI_HMEM, keyed)));
    assert_eq!(ask(FI_TAGGED | FI_HMEM, 0), Err(Error(FI_ENODATA)));
    assert_eq!([ask(FI_TAGGED, FI_MR_HMEM), ask(0, FI_MR_HMEM)], [Ok((0, 0)); 2]);

    let plain = Setup { memory: false, ..Setup::default() }.open();
    let info = Setup::for_gpu(0).info();
    assert_refused(FI_EINVAL, "its domain did not", || {
        weft_client::Endpoint::open(&plain.domain, &info)
    });
    sandbox::unset_variable("FI_WEFT_HMEM");
    assert_eq!(ask(FI_TAGGED | FI_HMEM, FI_MR_HMEM), Err(Error(FI_ENODATA)));
}

/// That holds even for a receiver whose sender has device buffers.
fn a_job_of_host_buffers_never_calls_the_driver() {
    pair(
        Setup::for_gpu(FI_RMA),
        |node, peer| {
            let buffer = node.on_gpu(Allocator::Plain, 2 * MIB, &pattern(0, 2 * MIB));
            node.send(peer.addr, &[]).using(&buffer).done();
            node.recv(0).using(&buffer).done();
        },
        |node, peer| {
            let _region = node.register(&[0; 8]);
            node.recv(2 * MIB).done().assert_pattern(0, 2 * MIB);
            node.send(peer.addr, &pattern(1, 2 * MIB)).done();
            assert_eq!(stand_in::calls(), 0);
        },
    );
}

fn only_cudas_memory_is_registered_as_such() {
    let (node, host) = (Setup::for_gpu(0).open(), vec![0; 64]);
    let register = |memory, iface| gpu::register(&node.domain, &[piece(memory)], iface, FI_SEND, 0);
    // Before the program has used CUDA, and after.
    assert_refused(FI_EINVAL, "is not CUDA's", || register(&host[..], FI_HMEM_CUDA));
    let buffer = node.on_gpu(Allocator::Plain, 64, &[]);
    assert_refused(FI_EINVAL, "is not CUDA's", || register(&host[..], FI_HMEM_CUDA));
    for iface in [FI_HMEM_ROCR, 99] {
        assert_refused(FI_ENOSYS, "no driver for iface", || register(buffer.memory.raw(), iface));
    }
    let too_long = slice_from_raw_parts_mut(buffer.memory.raw().cast::<u8>(), 1 << 44);
    assert_refused(FI_EINVAL, "run past", || register(too_long, FI_HMEM_CUDA));
    register(&host[..], FI_HMEM_SYSTEM).unwrap();
}

fn a_descriptor_must_be_of_its_buffer() {
    let node = Setup::for_gpu(FI_RMA).open();
    let myself = node.insert(&node.name());
    let [open, closed] = [(); 2].map(|()| node.on_gpu(Allocator::Plain, 64, &pattern(0, 64)));
    let stale = closed.desc();
    closed.close_region();
    let at = Remote { peer: myself, addr: 0, key: KEY };
    for post in [node.send(myself, &[]), node.recv(0), node.write(at, &[]), node.read(at, 0)] {
        for form in [Form::Plain, Form::Vector, Form::Msg] {
            let post = |desc| post.clone().form(form).lending(closed.memory.raw(), desc).try_post();
            assert_refused(FI_EINVAL, "no open region's", || post(stale));
            assert_refused(FI_EINVAL, "outside the region", || post(open.desc()));
        }
    }
    node.send(myself, &[]).using(&open).done();
    node.recv(64).done().assert_pattern(0, 64);
}

fn atomics_take_no_device_memory() {
    let node = Setup::for_gpu(FI_RMA | FI_ATOMIC).open();
    let at = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    let (region, buffer) =
        (node.register_on_gpu(&[7; 8]), node.on_gpu(Allocator::Plain, 8, &[1; 8]));
    let (ep, mut word) = (node.endpoint.as_raw(), 0u64);
    let (host, device) =
        (((&raw mut word).cast(), null_mut()), (buffer.memory.raw().cast(), buffer.desc()));
    for [a, b, c] in [[device, host, host], [host, device, host], [host, host, device]] {
        // SAFETY: the endpoint is open, and each array has one word.
        let swap = || match unsafe {
            let call = (*(*ep).atomic).compwrite.unwrap();
            call(
                ep,
                a.0,
                1,
                a.1,
                b.0,
                b.1,
                c.0,
                c.1,
                at.peer,
                0,
                KEY,
                FI_UINT64,
                FI_CSWAP,
                null_mut(),
            )
        } {
            0 => Ok(()),
            code => Err(Error(-code as c_int)),
        };
        assert_refused(FI_EOPNOTSUPP, "cannot be in device memory", swap);
    }
    // The initiator cannot know what the target's memory is.
    let (error, log) = Log::of(|| node.atomic(at, SUM, &[1; 8]).error());
    assert_eq!((error, region.contents()), (FI_EACCES, vec![7; 8]));
    log.assert_mentions(&["device memory", "atomic"]);
}

fn one_call_takes_host_and_device_buffers() {
    let node = Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::for_gpu(0) }.open();
    let (myself, ep) = (node.insert(&node.name()), node.endpoint.as_raw());
    let (head, mut tail) = (pattern(0, 100), vec![0; 100]);
    let [from, to] = [1, 2].map(|seed| node.on_gpu(Allocator::Plain, MIB, &pattern(seed, MIB)));
    let (sent, room) = (
        [piece(&head[..]), piece(from.memory.raw())],
        [piece(to.memory.raw()), piece(&raw mut tail[..])],
    );
    // SAFETY: the endpoint is open, and the buffers outlive the later receive, which completes behind these.
    unsafe {
        let (sendv, recvv) = ((*(*ep).msg).sendv.unwrap(), (*(*ep).msg).recvv.unwrap());
        assert_eq!(
            recvv(ep, room.as_ptr(), [to.desc(), null_mut()].as_mut_ptr(), 2, myself, null_mut()),
            0
        );
        assert_eq!(
            sendv(ep, sent.as_ptr(), [null_mut(), from.desc()].as_mut_ptr(), 2, myself, null_mut()),
            0
        );
    }
    node.send(myself, &[]).flags(FI_COMPLETION).done();
    node.recv(0).flags(FI_COMPLETION).done();
    assert!([to.contents(), tail].concat() == [head, pattern(1, MIB)].concat());
}

/// Open MPI's `MPI_Mrecv` makes this mistake.
fn a_descriptor_may_stand_in_place_of_its_list() {
    let node = Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::for_gpu(0) }.open();
    let (myself, ep) = (node.insert(&node.name()), node.endpoint.as_raw());
    let to = node.on_gpu(Allocator::Plain, 64, &[0; 64]);
    let (room, list) = (piece(to.memory.raw()), to.desc().cast());
    // SAFETY: the endpoint is open, and the buffer outlives the later receive, which completes behind this.
    let code =
        unsafe { (*(*ep).msg).recvv.unwrap()(ep, &raw const room, list, 1, myself, null_mut()) };
    assert_eq!(code, 0);
    node.send(myself, &pattern(0, 64)).flags(FI_COMPLETION).done();
    node.send(myself, &[]).flags(FI_COMPLETION).done();
    node.recv(0).flags(FI_COMPLETION).done();
    assert_eq!(to.contents(), pattern(0, 64));
}

/// The target keeps a piece of the last read, which must not serve the next.
fn a_read_sees_what_the_program_last_wrote() {
    let node = Setup::for_gpu(FI_RMA).open();
    let at = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    let region = node.register_on_gpu(&[0; 64]);
    for byte in 1..4 {
        region.fill(byte);
        assert_eq!(node.read(at, 64).done().bytes, [byte; 64]);
    }
}

fn more_messages_wait_than_there_are_pinned_pieces() {
    const LEN: usize = 200 * KIB;
    let buffers = |node: &Node, first: usize| {
        Vec::from_iter(
            (0..50).map(|n| node.on_gpu(Allocator::Plain, LEN, &pattern(first + n, LEN))),
        )
    };
    let side = |node: &Node, peer: &Peer| {
        let (from, to) = (buffers(node, 0), buffers(node, 50));
        let send = |it| node.send(peer.addr, &[]).using(it).flags(FI_MATCH_COMPLETE).post();
        let sends = Vec::from_iter(from.iter().map(send));
        node.barrier(peer);
        for (seed, buffer) in to.iter().enumerate() {
            node.recv(0).using(buffer).done();
            assert!(buffer.contents() == pattern(seed, LEN), "message {seed}");
        }
        node.wait_all(&sends);
    };
    pair(Setup::for_gpu(0), side, side);
}

fn the_options_say_what_it_needs() {
    let node = Setup::for_gpu(0).open();
    let ep = &node.endpoint;
    assert_eq!(ep.typed_option::<u8>(FI_OPT_CUDA_API_PERMITTED), Ok(1));
    assert_eq!(ep.set_typed_option(FI_OPT_CUDA_API_PERMITTED, true), Ok(()));
    assert_refused(FI_EOPNOTSUPP, "CUDA's own", || {
        ep.set_typed_option(FI_OPT_CUDA_API_PERMITTED, false)
    });
    assert_refused(FI_EINVAL, "a bool", || ep.set_option(FI_OPT_CUDA_API_PERMITTED, 1));

    assert_eq!(ep.typed_option(FI_OPT_FI_HMEM_P2P), Ok(FI_HMEM_P2P_ENABLED));
    let set = |value: c_int| ep.set_typed_option(FI_OPT_FI_HMEM_P2P, value);
    assert_refused(FI_EOPNOTSUPP, "staged", || set(FI_HMEM_P2P_REQUIRED));
    assert_refused(FI_EINVAL, "no value", || set(-1));
    assert_eq!(set(FI_HMEM_P2P_PREFERRED), Ok(()));
    assert_eq!(ep.typed_option(FI_OPT_FI_HMEM_P2P), Ok(FI_HMEM_P2P_PREFERRED));
}
