//! What a result of `fi_getinfo` says, and that an object opened with it keeps to that.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, without_provenance_mut};

use weft_client::{Av, Endpoint, Info, Query, Stack, call};

use crate::harness::*;

cases! {
    open_objects_are_named_until_they_close [Weft],
    a_domain_that_cannot_meet_the_hints_is_not_named [Weft],
    hints_above_the_defaults_are_granted [Weft],
    a_traffic_class_marks_both_ends_of_a_connection [Weft],
    an_address_that_names_replace_is_ignored [Weft],
    the_nic_describes_the_interface [Weft],
    addresses_may_be_text [Weft],
    narrowed_capabilities_hold [Weft],
    a_target_serves_only_the_kinds_that_it_has [Weft],
    lowered_limits_hold [Weft, Libfabric2],
    a_peer_behind_a_firewall_must_call_first [Weft],
    every_object_can_be_printed [Weft],
}

fn open_objects_are_named_until_they_close() {
    let named = |hints: &Info| {
        let info = hints.query().get().unwrap();
        (info.fabric().fabric, info.domain().domain)
    };
    let (mut hints, [first, second]) = (target().hints(FI_MSG), [Node::open(), Node::open()]);
    hints.domain_mut().mr_mode = Setup::default().mr_mode;
    let objects = |node: &Node| (node.fabric.as_raw(), node.domain.as_raw());
    assert_eq!(named(&hints), objects(&first));
    // SAFETY: the provider only compares the pointer.
    unsafe { hints.edit(|it| it.domain_mut().domain = second.domain.as_raw()) };
    assert_eq!(named(&hints), objects(&second));
    second.close();
    assert_refused(FI_ENODATA, "domain_attr.domain", || hints.query().get());
    first.close();
    assert_eq!(named(&target().hints(FI_MSG)), (null_mut(), null_mut()));
}

/// A library that shares another's domain would otherwise go without the progress that it asked for.
fn a_domain_that_cannot_meet_the_hints_is_not_named() {
    let node = Node::open();
    let info = Setup { progress: FI_PROGRESS_AUTO, ..Setup::default() }.info();
    assert_eq!((info.fabric().fabric, info.domain().domain), (node.fabric.as_raw(), null_mut()));
}

fn hints_above_the_defaults_are_granted() {
    let mut hints = target().hints(FI_RMA);
    let plain = hints.query().get().unwrap();
    assert_eq!((plain.domain().tx_ctx_cnt, plain.ep().auth_key_size), (1024, 0));

    // SAFETY: the provider only copies the handle.
    unsafe { hints.edit(|it| it.handle = without_provenance_mut(8)) };
    hints.tx_mut().tclass = FI_TC_LOW_LATENCY;
    hints.ep_mut().max_order_raw_size = usize::MAX;
    (hints.domain_mut().max_err_data, hints.domain_mut().tx_ctx_cnt) = (4096, 5000);
    let info = hints.query().get().unwrap();
    assert_eq!((info.handle, info.ep().max_order_raw_size), (hints.handle, usize::MAX));
    assert_eq!(info.tx().tclass, FI_TC_LOW_LATENCY);
    assert_eq!((info.domain().max_err_data, info.domain().tx_ctx_cnt), (4096, 5000));
}

fn a_traffic_class_marks_both_ends_of_a_connection() {
    sandbox::set_variable("FI_WEFT_LINKS", "tcp");
    let nodes = [FI_TC_DSCP | 46, FI_TC_SCAVENGER]
        .map(|tclass| Setup { tclass, ..Setup::default() }.open());
    let sent = nodes[0]
        .send(nodes[0].insert(&nodes[1].name()), b"marked")
        .flags(FI_DELIVERY_COMPLETE)
        .post();
    nodes[0].until("the delivery", || {
        nodes[1].progress();
        sent.is_done()
    });
    // SAFETY: the nodes keep their descriptors open. Any other number only makes the call fail.
    let mark = |fd| rustix::net::sockopt::ip_tos(unsafe { BorrowedFd::borrow_raw(fd) }).ok();
    let marks = Vec::from_iter(usage::descriptors().into_iter().filter_map(mark));
    assert!(marks.contains(&(46 << 2)) && marks.contains(&(8 << 2)), "{marks:?}");
}

fn an_address_that_names_replace_is_ignored() {
    let mut hints = target().hints(FI_MSG);
    hints.set_source(&[0; 16]);
    let query = |flags| Query { service: Some("7471"), flags, ..hints.query() }.get();
    assert_eq!(socket_address(query(FI_SOURCE).unwrap().source()).port(), 7471);
    assert_eq!(query(0).err(), Some(Error(FI_ENODATA)));
}

fn the_nic_describes_the_interface() {
    // The copy must stand alone, since its original is freed.
    let info = Setup::default().info().clone();
    // SAFETY: the `nic` and its attributes live as long as the `fi_info`.
    let (name, link) = unsafe {
        let nic = info.nic.as_ref().expect("a nic");
        (CStr::from_ptr((*nic.device_attr).name), *nic.link_attr)
    };
    assert_eq!((name.to_str(), link.state), (Ok(info.domain_name()), FI_LINK_UP));
    let mtu = std::fs::read_to_string(format!("/sys/class/net/{}/mtu", info.domain_name()));
    assert_eq!(mtu.unwrap().trim().parse(), Ok(link.mtu));
}

fn addresses_may_be_text() {
    let node = Node::open();
    let mut hints = target().hints(FI_MSG);
    hints.addr_format = FI_ADDR_STR;
    let stack = Stack::open(hints.query().get().unwrap(), fi_cq_attr::default()).unwrap();
    assert!(stack.info.source().starts_with(b"fi_sockaddr_in"));

    let theirs = CString::new(node.av.describe(&node.name()).unwrap()).unwrap();
    let (theirs, ours) = (theirs.as_bytes_with_nul(), stack.endpoint.name().unwrap());
    let (packed, pointers) = ([theirs, &ours].concat(), [theirs.as_ptr(), ours.as_ptr()]);
    for (n, array) in [packed.as_ptr(), pointers.as_ptr().cast()].into_iter().enumerate() {
        let (av, mut indices) = (stack.av.as_raw(), [0; 2]);
        // SAFETY: both arrays have two addresses, and there is room for their indices.
        let taken = unsafe {
            call!(av => ops.insert(array.cast(), 2, indices.as_mut_ptr(), 0, null_mut()))
        };
        assert_eq!((taken, indices), (Ok(2), [0, 1].map(|it| 2 * n as u64 + it)));
        assert_eq!(indices.map(|index| stack.av.lookup(index).unwrap()), [theirs, &ours]);
    }
    node.until("room to inject", || stack.endpoint.inject(b"text", 0).is_ok());
    let receive = node.recv(4).post();
    node.until("the message", || stack.cq.read(&mut []).is_err() && receive.is_done());
    assert_eq!(node.wait(&receive).bytes, b"text");
}

/// Another endpoint of the node's domain, and a place in the node's region through it.
fn narrowed(node: &Node, narrow: impl FnOnce(&mut Info)) -> (Endpoint, Remote) {
    let mut info = node.info.clone();
    narrow(&mut info);
    let endpoint = Endpoint::open(&node.domain, &info).unwrap();
    node.adopt(&endpoint).unwrap();
    let peer = node.insert(&endpoint.name().unwrap());
    (endpoint, Remote { peer, addr: 0, key: KEY })
}

fn narrowed_capabilities_hold() {
    let node = Setup::with(FI_RMA).open();
    let region = node.register(b"safe");
    let (by_caps, at) =
        narrowed(&node, |info| info.caps = FI_MSG | FI_SEND | FI_RMA | FI_REMOTE_READ);
    assert_eq!(node.write(at, b"harm").error(), FI_EACCES);
    assert_eq!(node.read(at, 4).done().bytes, b"safe");
    assert_refused(FI_EOPNOTSUPP, "receive", || node.recv(4).via(&by_caps).try_post());
    assert_refused(FI_EOPNOTSUPP, "memory", || node.read(at, 4).via(&by_caps).try_post());

    let (_by_side, at) = narrowed(&node, |info| info.rx_mut().caps = FI_MSG | FI_RECV);
    assert_eq!([node.write(at, b"harm").error(), node.read(at, 4).error()], [FI_EACCES; 2]);
    assert_eq!(region.contents(), b"safe");
}

fn a_target_serves_only_the_kinds_that_it_has() {
    let node = Setup::with(FI_RMA | FI_ATOMIC).open();
    let _region = node.register(&[0; 8]);
    for (kind, errors) in [(FI_RMA, [0, FI_EACCES]), (FI_ATOMIC, [FI_EACCES, 0])] {
        let (_endpoint, at) = narrowed(&node, |info| info.caps = kind);
        assert_eq!(
            [node.write(at, &[1; 8]).error(), node.atomic(at, SUM, &[1; 8]).error()],
            errors
        );
    }
}

fn lowered_limits_hold() {
    let node = Setup::with(FI_RMA).open();
    let (_region, myself) = (node.register(&[0; 64]), node.insert(&node.name()));
    let (at, bytes) = (Remote { peer: myself, addr: 0, key: KEY }, [0; 17]);
    let posts = |len| {
        let (send, write) = (node.send(myself, &bytes[..len]), node.write(at, &bytes[..len]));
        let inject = |post: &Post<'_>| post.clone().form(Form::Inject).error();
        let tagged = send.clone().tag(1);
        [
            inject(&send),
            inject(&tagged),
            inject(&write),
            send.error(),
            tagged.error(),
            write.error(),
        ]
    };
    let mut expected = [0; 6];
    assert_eq!(posts(17), expected);
    let injects = [FI_OPT_INJECT_MSG_SIZE, FI_OPT_INJECT_TAGGED_SIZE, FI_OPT_INJECT_RMA_SIZE];
    let others = [FI_OPT_MAX_MSG_SIZE, FI_OPT_MAX_TAGGED_SIZE, FI_OPT_MAX_RMA_SIZE];
    for (n, option) in injects.into_iter().chain(others).enumerate() {
        node.endpoint.set_option(option, 16).unwrap();
        expected[n] = FI_EMSGSIZE;
        assert_eq!(
            (node.endpoint.option(option), posts(16), posts(17)),
            (Ok(16), [0; 6], expected)
        );
    }
    assert_refused(FI_EINVAL, "4096", || node.endpoint.set_option(FI_OPT_INJECT_MSG_SIZE, 4097));
    assert_refused(FI_EOPNOTSUPP, "read only", || node.endpoint.set_option(FI_OPT_CM_DATA_SIZE, 8));
}

fn insert_behind_firewall(av: &Av, name: &[u8]) -> fi_addr_t {
    let (name, mut index) = (name.as_ptr().cast(), 0);
    // SAFETY: there is one address, and room for its index.
    let taken = unsafe {
        call!(av.as_raw() => ops.insert(name, 1, &raw mut index, FI_FIREWALL_ADDR, null_mut()))
    };
    assert_eq!(taken, Ok(1));
    index
}

fn a_peer_behind_a_firewall_must_call_first() {
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        parent.barrier();
        node.mark(parent.addr);
        assert_eq!(node.recv(6).done().bytes, b"answer");
    });
    let hidden = insert_behind_firewall(&node.av, &peer.name);
    for form in [Form::Plain, Form::Inject] {
        let send = node.send(hidden, b"astray").form(form);
        assert_refused(FI_EFIREWALLADDR, "firewall", || send.try_post());
    }
    peer.barrier();
    node.await_mark();
    node.send(hidden, b"answer").done();
    peer.join();
    node.until("the peer's end", || node.send(hidden, b"astray").error() == FI_EFIREWALLADDR);
}

fn every_object_can_be_printed() {
    let node = Node::open();
    for (fid, name) in [(node.domain.fid(), "domain"), (node.cq.fid(), "completion queue")] {
        let mut buffer = [0_u8; 128];
        buffer[0] = b'>';
        // SAFETY: the object is open, and the buffer is a C string with room for 127 more bytes.
        unsafe { call!(fid => ops.tostr(buffer.as_mut_ptr().cast(), 127)) }.unwrap();
        let text = CStr::from_bytes_until_nul(&buffer).unwrap().to_str().unwrap();
        assert_eq!(text, format!(">fid: weft {name} at {fid:p}\n"));
    }
}
