//! Memory regions, as messages use them.

#![allow(unsafe_code)]

use weft_client::{Mr, Result, call};

use crate::harness::*;

cases! {
    every_call_form_keeps_its_key,
    a_key_is_free_again_after_close,
    a_descriptor_may_accompany_a_send,
    the_whole_address_space_can_be_registered [Weft],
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
