//! Who sent it: unknown sources, users' identifiers, shared vectors and insertion by name.

use std::ffi::CString;
use std::net::SocketAddr;

use weft_client::Av;

use crate::harness::*;

cases! {
    an_unknown_source_is_an_error_that_names_it [Weft],
    an_identifier_given_at_insertion_is_the_source [Weft],
    an_identifier_can_be_set_later [Weft],
    a_host_is_inserted_by_name [Weft],
    a_range_is_inserted_by_node_and_then_by_service [Weft],
    a_named_vector_is_shared_between_processes [Weft],
    a_named_vector_goes_with_its_last_user [Weft],
    a_silent_receive_reports_an_unknown_sender [Weft],
}

fn an_unknown_source_is_an_error_that_names_it() {
    let node = Setup::with(FI_SOURCE_ERR).open();
    for len in [8, LARGE] {
        let client = node.spawn(|node, parent| {
            node.send(parent.addr, &pattern(0, len)).tag(3).data(4).done();
            node.await_mark();
            node.send(parent.addr, &[]).done();
        });
        node.av.remove(client.addr).unwrap();
        let first = node.outcome(&node.recv(len).any_tag().post());
        assert_eq!((first.error, first.tag, first.data), (FI_EADDRNOTAVAIL, 3, 4));
        first.assert_pattern(0, len);
        assert_eq!(first.error_data, client.name);

        let learnt = node.insert(&first.error_data);
        node.mark(learnt);
        assert_eq!(node.recv(0).done().source, learnt);
        client.join();
    }
}

/// The source that a node reports for a message to itself at `index`, by a receive directed there.
fn reported(node: &Node, index: fi_addr_t) -> fi_addr_t {
    node.send(index, &[]).done();
    node.recv(0).from(index).done().source
}

fn an_identifier_given_at_insertion_is_the_source() {
    let node = Setup::with(FI_AV_USER_ID).open();
    let index = node.av.insert_as(&node.name(), 0xfeed_0000_0007).unwrap();
    assert_eq!((index, reported(&node, index)), (0, 0xfeed_0000_0007));
    node.av.remove(index).unwrap();
    assert_eq!(reported(&node, node.insert(&node.name())), 0);
}

fn an_identifier_can_be_set_later() {
    let av = fi_av_attr { flags: FI_AV_USER_ID, ..Default::default() };
    let node = Setup { av, ..Setup::with(FI_AV_USER_ID) }.open();
    let index = node.insert(&node.name());
    assert_eq!(reported(&node, index), FI_ADDR_NOTAVAIL);
    for identifier in [41, 42] {
        node.av.set_user_id(index, identifier).unwrap();
        assert_eq!(reported(&node, index), identifier);
    }
    assert_eq!(node.av.set_user_id(index + 1, 43), Err(Error(FI_EINVAL)));
}

fn a_host_is_inserted_by_name() {
    let node = Node::open();
    let port = socket_address(&node.name()).port().to_string();
    let index = node.av.insert_service("localhost", &port).unwrap();
    assert_eq!((node.av.lookup(index), reported(&node, index)), (Ok(node.name()), index));
}

/// Inserting sends nothing.
fn a_range_is_inserted_by_node_and_then_by_service() {
    let node = Node::open();
    let indices = node.av.insert_range(("127.0.0.255", 2), ("5000", 2)).unwrap();
    assert_eq!(indices, [0, 1, 2, 3]);
    let expected = ["127.0.0.255:5000", "127.0.0.255:5001", "127.0.1.0:5000", "127.0.1.0:5001"];
    for (index, address) in indices.into_iter().zip(expected) {
        let address: SocketAddr = address.parse().unwrap();
        assert_eq!(socket_address(&node.av.lookup(index).unwrap()), address);
    }
    // Ports do not wrap around.
    let beyond = node.av.insert_range(("127.0.0.1", 1), ("65535", 2));
    assert!(beyond.is_err() || beyond.is_ok_and(|indices| indices[1] == FI_ADDR_NOTAVAIL));
}

/// A name that no other run of the suite has.
fn unique_name() -> CString {
    CString::new(format!("fabtests-{}", std::process::id())).unwrap()
}

fn sharing(name: &CString, flags: u64) -> Setup {
    let av = fi_av_attr { name: name.as_ptr(), count: 16, flags, ..Default::default() };
    Setup { av, ..Setup::with(FI_SHARED_AV) }
}

/// The creator is blocked outside libfabric while the other opens it.
fn a_named_vector_is_shared_between_processes() {
    let name = unique_name();
    let node = sharing(&name, 0).open();
    let reader = Child::spawn(|parent| {
        let node = sharing(&name, FI_READ).open();
        assert!(node.av.insert(&node.name()).is_err(), "it is open for reading alone");
        parent.send(&node.name());
        let inserted = parent.recv();
        assert_eq!(node.av.lookup(0), Ok(inserted));
        node.send(0, b"shared").done();
        assert_eq!(node.recv(0).done().source, 0);
    });
    let readers_name = reader.recv();
    assert_eq!([node.name(), readers_name].map(|name| node.insert(&name)), [0, 1]);
    reader.send(&node.name());
    let greeting = node.recv(6).done();
    assert_eq!((&greeting.bytes[..], greeting.source), (&b"shared"[..], 1));
    node.send(1, &[]).done();
    reader.join();
}

fn a_named_vector_goes_with_its_last_user() {
    let (name, node) = (unique_name(), Setup::with(FI_SHARED_AV).open());
    let read = || Av::open(&node.domain, sharing(&name, FI_READ).av).and_then(|av| av.lookup(0));
    for killed in [false, true] {
        let creator = Child::spawn(|parent| {
            let node = sharing(&name, 0).open();
            assert_eq!(node.insert(&node.name()), 0);
            parent.send(&node.name());
            parent.recv();
            node.close();
            parent.send(&[]);
            parent.await_death();
        });
        let inserted = creator.recv();
        assert_eq!(read(), Ok(inserted));
        if killed {
            creator.kill()
        } else {
            creator.barrier()
        }
        assert!(Av::open(&node.domain, sharing(&name, FI_READ).av).is_err());
    }
}

fn a_silent_receive_reports_an_unknown_sender() {
    let node = Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::with(FI_SOURCE_ERR) }.open();
    let peer =
        node.spawn_with(Setup::default(), |node, parent| _ = node.send(parent.addr, b"who").done());
    node.av.remove(peer.addr).unwrap();
    let done = node.outcome(&node.recv(3).post());
    assert_eq!(
        (done.error, done.bytes, &done.error_data),
        (FI_EADDRNOTAVAIL, b"who".into(), &peer.name)
    );
    peer.join();
}
