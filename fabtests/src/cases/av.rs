//! Address vectors.

#![allow(unsafe_code)]

use std::ptr::null_mut;

use weft_client::call;

use crate::harness::*;

cases! {
    both_kinds_carry_messages,
    a_table_numbers_its_addresses_in_order,
    lookup_returns_what_was_inserted,
    a_table_needs_no_place_for_its_indices [Weft],
    a_removed_index_is_reused [Weft],
    an_address_is_shown_as_text [Weft],
    short_buffers_learn_the_length [Weft],
    inserting_costs_no_connection [Weft],
    a_reused_index_reaches_its_new_address [Weft],
    removal_drops_nothing_that_was_accepted [Weft],
}

fn both_kinds_carry_messages() {
    for av_type in [FI_AV_MAP, FI_AV_TABLE] {
        let node = Setup { av_type, ..Setup::default() }.open();
        let peers = [node.spawn_echo(), node.spawn_echo()];
        peers.iter().for_each(|peer| node.assert_echoes(peer));
    }
}

fn a_table_numbers_its_addresses_in_order() {
    let nodes = [(); 4].map(|()| Node::open());
    let indices = nodes.each_ref().map(|other| nodes[0].insert(&other.name()));
    assert_eq!(indices, [0, 1, 2, 3]);
}

fn lookup_returns_what_was_inserted() {
    for av_type in [FI_AV_MAP, FI_AV_TABLE] {
        let nodes = [(); 3].map(|()| Setup { av_type, ..Setup::default() }.open());
        let names = nodes.each_ref().map(Node::name);
        let mut indices = [FI_ADDR_NOTAVAIL; 3];
        assert_eq!(nodes[0].av.insert_many(&names.concat(), &mut indices), Ok(3));
        // Some providers leave out the prefix of a name that is text.
        for (index, name) in indices.into_iter().zip(names) {
            let found = nodes[0].av.lookup(index).unwrap();
            assert!(!found.is_empty() && name.ends_with(&found), "{found:?} for {name:?}");
        }
    }
}

fn a_table_needs_no_place_for_its_indices() {
    let (node, other) = (Node::open(), Node::open());
    let names = [node.name(), other.name()].concat();
    // SAFETY: there are two whole addresses.
    let taken = unsafe {
        call!(node.av.as_raw() => ops.insert(names.as_ptr().cast(), 2, null_mut(), 0, null_mut()))
    };
    assert_eq!(taken, Ok(2));
    assert_eq!(node.av.lookup(1), Ok(other.name()));
}

fn a_removed_index_is_reused() {
    let nodes = [(); 4].map(|()| Node::open());
    let av = &nodes[0].av;
    nodes[..3].iter().for_each(|other| _ = nodes[0].insert(&other.name()));
    av.remove(1).unwrap();
    assert_eq!(av.lookup(1), Err(Error(FI_EINVAL)));
    assert_eq!(av.insert(&nodes[3].name()), Ok(1));
    assert_eq!(av.lookup(1), Ok(nodes[3].name()));
}

fn an_address_is_shown_as_text() {
    let node = Node::open();
    let text = node.av.describe(&node.name()).unwrap();
    assert!(text.ends_with(&format!("://{}", socket_address(&node.name()))), "{text}");
}

fn short_buffers_learn_the_length() {
    let node = Node::open();
    let (name, index) = (node.name(), node.insert(&node.name()));
    assert!(name.len() <= 56, "the NCCL plugin takes no longer name");

    let mut len = 0;
    // SAFETY: the length says that there is no buffer.
    let asked = unsafe { call!(node.endpoint.as_raw() => cm.getname(null_mut(), &raw mut len)) };
    assert_eq!((asked, len), (Err(Error(FI_ETOOSMALL)), name.len()));

    let (mut short, mut len) = ([0xee_u8; 8], 4);
    let out = short.as_mut_ptr().cast();
    // SAFETY: the buffer has room for `len` bytes.
    unsafe { call!(node.av.as_raw() => ops.lookup(index, out, &raw mut len)) }.unwrap();
    assert_eq!((&short[..4], &short[4..], len), (&name[..4], &[0xee; 4][..], name.len()));
}

fn inserting_costs_no_connection() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Node::open();
    let (talker, silent) = (node.spawn_echo(), Node::open());
    node.assert_echoes(&talker);
    let before = usage::descriptors();
    node.insert(&silent.name());
    node.settle();
    assert!(usage::descriptors().iter().all(|fd| before.contains(fd)));
    node.close_logged().assert_stats(&[("peers", 1)]);
}

fn a_reused_index_reaches_its_new_address() {
    let node = Node::open();
    let old = node.spawn_echo();
    node.assert_echoes(&old);
    node.av.remove(old.addr).unwrap();
    let new = node.spawn_echo();
    assert_eq!(new.addr, old.addr);
    node.assert_echoes(&new);
}

fn removal_drops_nothing_that_was_accepted() {
    const ROUNDS: usize = 500;
    let len = |round| [0, 100, 16 * KIB, 40 * KIB][round % 4];
    pair(
        Setup::default(),
        |node, peer| {
            node.av.remove(peer.addr).unwrap();
            let send = |round| {
                let dest = node.insert(&peer.name);
                let ticket = node.send(dest, &pattern(round, len(round))).post();
                node.av.remove(dest).unwrap();
                if round % 3 == 0 {
                    node.progress();
                }
                ticket
            };
            node.wait_all(&(0..ROUNDS).map(send).collect::<Vec<_>>());
        },
        |node, _| {
            for round in 0..ROUNDS {
                node.recv(40 * KIB).done().assert_pattern(round, len(round));
            }
        },
    );
}
