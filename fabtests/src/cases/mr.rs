//! Memory regions, as messages use them.

#![allow(unsafe_code)]

use weft_client::{Mr, Result, call};

use crate::harness::*;

cases! {
    every_call_form_keeps_its_key,
    a_key_is_free_again_after_close,
    a_descriptor_may_accompany_a_send,
    the_whole_address_space_can_be_registered [Weft],
    a_raw_key_maps_to_the_key [Weft],
    a_region_is_served_only_under_its_auth_key [Weft],
    a_sub_region_lies_in_its_base_and_keeps_it_open [Weft, Libfabric2],
}

static MEMORY: [u8; 64] = [7; 64];

fn register(node: &Node, key: u64) -> Result<Mr> {
    // SAFETY: the memory is static, and only read.
    unsafe { Mr::register(&node.domain, &MEMORY[..], FI_SEND | FI_REMOTE_READ, key) }
}

fn every_call_form_keeps_its_key() {
    let node = Node::open();
    let (iov, access, top) = ([piece(&MEMORY[..])], FI_REMOTE_READ, 1 << 63);
    let attr = fi_mr_attr { mr_iov: iov.as_ptr(), iov_count: 1, access, ..Default::default() };
    // SAFETY: the memory is static, and only read.
    let regions = unsafe {
        [
            register(&node, 0),
            Mr::register_vector(&node.domain, &iov, access, top),
            Mr::register_attr(&node.domain, &fi_mr_attr { requested_key: top + 1, ..attr }, 0),
        ]
    };
    assert_eq!(regions.map(|region| region.unwrap().key()), [0, top, top + 1]);
}

fn a_key_is_free_again_after_close() {
    let node = Node::open();
    let first = register(&node, 5).unwrap();
    assert_eq!(register(&node, 5).err(), Some(Error(FI_ENOKEY)));
    first.close().unwrap();
    assert_eq!(register(&node, 5).unwrap().key(), 5);
}

fn a_descriptor_may_accompany_a_send() {
    pair(
        Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() },
        |node, peer| {
            let region = register(node, 1).unwrap();
            let (ep, buf, desc) =
                (node.endpoint.as_raw(), MEMORY.as_ptr().cast(), region.descriptor());
            // SAFETY: the memory is static.
            let send =
                || unsafe { call!(ep => msg.send(buf, 64, desc, peer.addr, std::ptr::null_mut())) };
            node.until("room to send", || send().is_ok());
            node.barrier(peer);
        },
        |node, peer| {
            assert_eq!(node.recv(64).flags(FI_COMPLETION).done().bytes, MEMORY);
            node.barrier(peer);
        },
    );
}

/// MPICH's dynamic windows.
fn the_whole_address_space_can_be_registered() {
    let node = Node::open();
    let everything = std::ptr::slice_from_raw_parts(std::ptr::null(), usize::MAX);
    // SAFETY: nobody accesses the region.
    let region = unsafe { Mr::register(&node.domain, everything, FI_REMOTE_READ, 9) };
    assert_eq!(region.unwrap().key(), 9);
}

fn a_raw_key_maps_to_the_key() {
    let node = Node::open();
    let (region, mut raw, mut size) = (register(&node, KEY).unwrap(), [0; 16], 1);
    let (mut base, mut key) = (7, 0);
    let (base_addr, raw_key, key_size) = (&raw mut base, raw.as_mut_ptr(), &raw mut size);
    let mut attr = fi_mr_raw_attr { flags: 0, base_addr, raw_key, key_size };
    // SAFETY: each command gets its own structure, whose pointers are to live variables.
    unsafe {
        let mut get = || region.control(FI_GET_RAW_MR, (&raw mut attr).cast());
        assert_eq!([get(), get()], [Err(Error(FI_ETOOSMALL)), Ok(())]);
        let mut map =
            fi_mr_map_raw { flags: 0, base_addr: base, raw_key, key_size: size, key: &raw mut key };
        node.domain.control(FI_MAP_RAW_MR, (&raw mut map).cast()).unwrap();
        node.domain.control(FI_UNMAP_KEY, map.key.cast()).unwrap();
    }
    assert_eq!((base, size, key), (0, 8, KEY));
}

fn register_with(node: &Node, memory: &'static [u8], attr: fi_mr_attr) -> Result<Mr> {
    let iov = [piece(memory)];
    let attr = fi_mr_attr { mr_iov: iov.as_ptr(), iov_count: 1, access: FI_REMOTE_READ, ..attr };
    // SAFETY: the memory is static, and only read.
    unsafe { Mr::register_attr(&node.domain, &attr, 0) }
}

fn a_region_is_served_only_under_its_auth_key() {
    let node = Setup { auth_key: Some(b"ours"), ..Setup::with(FI_RMA) }.open();
    let peer = node.insert(&node.name());
    for (key, error) in [(&b"ours"[..], 0), (b"other", FI_EACCES)] {
        let (auth_key, auth_key_size) = (key.as_ptr().cast_mut(), key.len());
        let attr = fi_mr_attr { auth_key, auth_key_size, ..Default::default() };
        let _region = register_with(&node, &MEMORY, attr).unwrap();
        assert_eq!(node.read(Remote { peer, addr: 0, key: 0 }, 64).error(), error);
    }
    let long = fi_mr_attr { auth_key_size: 257, ..Default::default() };
    assert_refused(FI_EINVAL, "auth_key_size", || register_with(&node, &MEMORY, long));
}

fn a_sub_region_lies_in_its_base_and_keeps_it_open() {
    let node = Node::open();
    let base = register_with(&node, &MEMORY[..32], fi_mr_attr::default()).unwrap();
    let attr = fi_mr_attr { base_mr: base.as_raw(), requested_key: 1, ..Default::default() };
    assert_refused(FI_EINVAL, "base_mr", || register_with(&node, &MEMORY[8..33], attr));
    let part = register_with(&node, &MEMORY[8..32], attr).unwrap();
    let refusal = base.close().unwrap_err();
    assert_eq!(refusal.error, Error(FI_EBUSY));
    part.close().and(refusal.object.close()).unwrap();
}
