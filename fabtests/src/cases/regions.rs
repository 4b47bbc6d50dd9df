//! Memory regions, as peers reach them: keys, addressing and segments.

#![allow(unsafe_code)]

use weft_client::Mr;

use crate::harness::*;

cases! {
    chosen_keys_tell_regions_apart [Caps(FI_RMA)],
    provider_keys_and_virtual_addresses [Weft],
    provider_keys_cannot_be_predicted [Weft],
    segments_are_one_range [Weft],
    the_whole_address_space_is_reached_by_address [Weft],
    every_endpoint_of_the_domain_serves_it [Weft],
    a_region_keeps_its_domain_open [Caps(FI_RMA)],
}

const BOTH: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

fn chosen_keys_tell_regions_apart() {
    const KEYS: [u64; 5] = [0, 1, 1 << 32, 1 << 63, u64::MAX - 1];
    pair(
        Setup::with(FI_RMA),
        |node, peer| {
            node.listen(peer);
            for (n, key) in KEYS.into_iter().enumerate() {
                node.read(Remote { key, ..peer.at(0) }, 64).done().assert_pattern(n, 64);
            }
            peer.send(&[]);
        },
        |node, peer| {
            let register = |n| node.register_as(&pattern(n, 64), KEYS[n], BOTH, 1);
            let _regions: Vec<_> = (0..KEYS.len()).map(register).collect();
            node.barrier(peer);
        },
    );
}

fn provider_keys_and_virtual_addresses() {
    let basic = Setup { mr_mode: FI_MR_BASIC, ..Setup::with(FI_RMA) };
    assert_eq!(basic.info().domain().mr_mode, FI_MR_BASIC);
    assert_basic(FI_MR_BASIC);
    assert_basic(FI_MR_PROV_KEY | FI_MR_VIRT_ADDR);
}

/// The same key is asked for twice, and is no matter.
fn assert_basic(mr_mode: i32) {
    let node = Setup { mr_mode, ..Setup::with(FI_RMA | FI_ATOMIC) }.open();
    let (host, start) = node.spawn_host_of(|node| {
        let (first, second) = (node.register(&[0; 8]), node.register(&[0; 64]));
        assert_ne!(first.mr().key(), second.mr().key());
        second
    });
    let at = |offset: i64| Remote { addr: start.addr.wrapping_add_signed(offset), ..start };
    node.write(at(56), &[1; 8]).done();
    node.atomic(at(0), SUM, &[2; 8]).done();
    for outside in [at(-1), at(57), Remote { addr: 0, ..start }] {
        assert_eq!(node.write(outside, &[3; 8]).error(), FI_EACCES);
    }
    assert_eq!(node.inspect(&host), [&[2; 8][..], &[0; 48], &[1; 8]].concat());
}

/// A counter, or one sequence for all processes, would repeat a step between keys.
fn provider_keys_cannot_be_predicted() {
    let keys = |node: &Node| Vec::from_iter((0..64).map(|_| node.register(&[0; 8]).mr().key()));
    let node = Setup { mr_mode: FI_MR_BASIC, ..Setup::with(FI_RMA) }.open();
    let ours = keys(&node);
    let peer =
        node.spawn(|node, parent| keys(&node).iter().for_each(|&key| parent.send_number(key)));
    let all = [ours, Vec::from_iter((0..64).map(|_| peer.recv_number()))].concat();
    let steps = all.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
    assert_eq!(std::collections::HashSet::<u64>::from_iter(steps).len(), all.len() - 1);
    assert_eq!(all.iter().fold(0, |bits, key| bits | key), u64::MAX);
}

fn segments_are_one_range() {
    let node = Setup::with(FI_RMA | FI_ATOMIC).open();
    let segments = node.info.domain().mr_iov_limit;
    assert!(segments > 1);
    // The short one's first segments are empty or end within a word.
    for len in [8, 40, LARGE] {
        let (host, _) =
            node.spawn_host_of(|node| node.register_as(&pattern(0, len), KEY, BOTH, segments));
        node.read(host.at(0), len).form(Form::Vector).done().assert_pattern(0, len);
        let mut model = pattern(0, len);
        model[1..len - 1].copy_from_slice(&pattern(1, len - 2));
        node.write(host.at(1), &model[1..len - 1]).form(Form::Vector).done();

        let (words, flip) = (len.min(40), Atomic { op: FI_BXOR, ..SUM });
        assert_eq!(node.fetch(host.at(0), flip, &vec![0xff; words]).done().bytes, model[..words]);
        model[..words].iter_mut().for_each(|byte| *byte = !*byte);
        assert_eq!(node.write(host.at(len - 1), &[0; 2]).error(), FI_EACCES);
        assert!(node.inspect(&host) == model, "{len} bytes");
    }
}

/// MPICH's dynamic windows.
fn the_whole_address_space_is_reached_by_address() {
    const ALL: u64 = 9;
    let node = Setup::with(FI_RMA | FI_ATOMIC).open();
    let (host, start) = node.spawn_host_of(|node| {
        let everything = std::ptr::slice_from_raw_parts(std::ptr::null(), usize::MAX);
        // SAFETY: the parent reaches only the memory that is exposed below.
        std::mem::forget(unsafe { Mr::register(&node.domain, everything, BOTH, ALL) }.unwrap());
        node.register(&pattern(0, LARGE))
    });
    let start = Remote { key: ALL, ..start };
    node.read(start, LARGE).done().assert_pattern(0, LARGE);
    node.write(start, &pattern(1, LARGE)).done();
    node.fetch(start, SUM, &[0; 8]).done().assert_pattern(1, 8);
    assert_eq!(node.write(Remote { addr: u64::MAX - 3, ..start }, &[0; 8]).error(), FI_EACCES);
    assert!(node.inspect(&host) == pattern(1, LARGE));
}

fn every_endpoint_of_the_domain_serves_it() {
    let node = Setup::with(FI_RMA).open();
    let _region = node.register(&pattern(0, 64));
    let later = node.sibling(&node.cq, &node.cq);
    let start = Remote { peer: node.insert(&later.name().unwrap()), addr: 0, key: KEY };
    node.read(start, 64).done().assert_pattern(0, 64);
}

fn a_region_keeps_its_domain_open() {
    let node = Setup::with(FI_RMA).open();
    let mut region = node.register(&[0; 8]);
    let (stack, _) = node.into_parts();
    drop((stack.endpoint, stack.cq, stack.av));
    let refusal = stack.domain.close().unwrap_err();
    assert_eq!(refusal.error, Error(FI_EBUSY));
    region.close();
    refusal.object.close().unwrap();
}
