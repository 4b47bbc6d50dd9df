//! Accesses that a target denies, or that the call refuses. Memory is untouched, and all carry on.

use crate::harness::*;

cases! {
    a_wrong_key [Weft],
    a_range_out_of_bounds [Weft],
    a_range_that_overflows [Weft],
    missing_rights [Weft],
    a_closed_region [Weft],
    an_endpoint_that_lends_no_memory [Weft],
    a_denied_inject_is_reported [Weft],
    the_target_logs_why [Weft],
    a_denial_disturbs_no_neighbour [Weft],
    what_the_call_can_know_is_refused_there [Weft],
}

const LEN: usize = LARGE;

fn open() -> Node {
    Setup::with(FI_RMA | FI_ATOMIC).open()
}

/// The errors of a write, a read, an atomic, a fetch and a compare, of up to `len` bytes.
fn errors(node: &Node, at: Remote, len: usize) -> [i32; 5] {
    let (payload, swap) = (pattern(1, len), Atomic { op: FI_CSWAP_NE, ..SUM });
    let words = &payload[..len.min(64)];
    [
        node.write(at, &payload).error(),
        node.read(at, len).error(),
        node.atomic(at, SUM, words).error(),
        node.fetch(at, SUM, words).error(),
        node.compare(at, swap, words, words).error(),
    ]
}

/// Checks that every kind of access to each place is denied, and that the host then works.
fn assert_denied(places: &[(u64, u64, usize)]) {
    let node = open();
    let host = node.spawn_host(&pattern(0, LEN));
    for &(key, addr, len) in places {
        let errors = errors(&node, Remote { peer: host.addr, addr, key }, len);
        assert_eq!(errors, [FI_EACCES; 5], "{len} bytes at {addr:#x} of key {key:#x}");
    }
    assert!(node.inspect(&host) == pattern(0, LEN));
    assert_eq!(errors(&node, host.at(0), LEN), [0; 5]);
}

fn a_wrong_key() {
    let keys = [0, KEY + 1, KEY ^ 1 << 63, KEY ^ 1 << 32, FI_KEY_NOTAVAIL];
    assert_denied(&keys.map(|key| [(key, 0, 8), (key, 0, LEN)]).concat());
}

/// Most begin inside the region, whose part must not be written either.
fn a_range_out_of_bounds() {
    let end = LEN as u64;
    let ranges = [(end, 8), (end - 7, 8), (end - 8, 16), (end - 8, LEN), (1 << 32, 8)];
    assert_denied(&ranges.map(|(addr, len)| (KEY, addr, len)));
}

fn a_range_that_overflows() {
    let ranges =
        [(u64::MAX, 8), (u64::MAX - 7, 8), (u64::MAX - 7, 16), (u64::MAX - 7, LEN), (1 << 63, 8)];
    assert_denied(&ranges.map(|(addr, len)| (KEY, addr, len)));
}

fn missing_rights() {
    const NO: i32 = FI_EACCES;
    let node = open();
    let host =
        |access| node.spawn_host_of(|node| node.register_as(&pattern(0, LEN), KEY, access, 1)).0;
    let (local, readable) = (host(FI_SEND | FI_RECV | FI_READ | FI_WRITE), host(FI_REMOTE_READ));
    let writable = host(FI_REMOTE_WRITE);
    for len in [8, LEN] {
        assert_eq!(errors(&node, local.at(0), len), [NO; 5]);
        assert_eq!(errors(&node, readable.at(0), len), [NO, 0, NO, NO, NO]);
        assert_eq!(errors(&node, writable.at(0), len), [0, NO, 0, NO, NO]);
    }
    let load = Atomic { op: FI_ATOMIC_READ, ..SUM };
    node.fetch(readable.at(0), load, &[0; 8]).done().assert_pattern(0, 8);
    assert!([local, readable].iter().all(|host| node.inspect(host) == pattern(0, LEN)));
}

fn a_closed_region() {
    pair(
        Setup::with(FI_RMA | FI_ATOMIC),
        |node, peer| {
            node.listen(peer);
            node.read(peer.at(0), LEN).done();
            node.barrier(peer);
            [8, LEN]
                .iter()
                .for_each(|&len| assert_eq!(errors(node, peer.at(0), len), [FI_EACCES; 5]));
            node.mark(peer.addr);
        },
        |node, peer| {
            let mut region = node.register(&pattern(0, LEN));
            node.barrier(peer);
            region.close();
            peer.send(&[]);
            node.await_mark();
            assert!(region.contents() == pattern(0, LEN));
        },
    );
}

fn an_endpoint_that_lends_no_memory() {
    let node = open();
    let peer =
        node.spawn_with(Setup::with(FI_RMA | FI_READ | FI_WRITE | FI_RECV), |node, parent| {
            let region = node.register(&pattern(0, LEN));
            parent.send(&[]);
            node.await_mark();
            assert!(region.contents() == pattern(0, LEN));
        });
    peer.recv();
    assert_eq!(errors(&node, peer.at(0), LEN), [FI_EACCES; 5]);
    node.mark(peer.addr);
    peer.join();
}

/// An inject has no entry of success, but fi_msg(3) owes it one of failure.
fn a_denied_inject_is_reported() {
    let node = open();
    let host = node.spawn_host(&[0; 8]);
    node.write(host.at(1), &[1; 8]).form(Form::Inject).post();
    node.atomic(host.at(8), SUM, &[1; 8]).form(Form::Inject).post();
    for kind in [FI_RMA, FI_ATOMIC] {
        let done = node.unsolicited();
        assert_eq!((done.error, done.flags), (FI_EACCES, kind | FI_WRITE));
    }
    assert_eq!(node.inspect(&host), [0; 8]);
}

fn the_target_logs_why() {
    let node = open();
    let region = node.register_as(&[0; 8], KEY, FI_REMOTE_READ, 1);
    let start = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    let denied = [
        (node.read(Remote { key: 0xbad, ..start }, 8), ["key", "0xbad"]),
        (node.read(start, 9), ["range", "9 bytes"]),
        (node.write(start, &[1; 8]).data(1), ["access", "8 bytes"]),
    ];
    for (access, words) in denied {
        let (error, log) = Log::of(|| access.error());
        assert_eq!(error, FI_EACCES);
        log.assert_mentions(&words);
    }
    drop(region);
    // This checks that the denied write's data made no entry.
    node.close();
}

/// Replies may be gathered, and each must still reach its own operation.
fn a_denial_disturbs_no_neighbour() {
    let (node, mut random, mut model) = (open(), Random::new(0), pattern(0, LEN));
    let host = node.spawn_host(&model);
    let mut post = |step| {
        let (len, denied) = (random.pick(&[8, 8, 20 * KIB, LEN]), random.below(3) == 0);
        let at = Remote { key: KEY + u64::from(denied), ..host.at(0) };
        if random.below(2) == 0 {
            return (node.read(at, len).post(), denied, model[..len].to_vec());
        }
        if !denied {
            model[..len].copy_from_slice(&pattern(step, len));
        }
        (node.write(at, &pattern(step, len)).post(), denied, Vec::new())
    };
    let posted: Vec<_> = (0..200).map(&mut post).collect();
    for (step, (ticket, denied, bytes)) in posted.iter().enumerate() {
        let done = node.outcome(ticket);
        assert_eq!(done.error, if *denied { FI_EACCES } else { 0 }, "step {step}");
        assert!(*denied || done.bytes == *bytes, "step {step}");
    }
    assert!(node.inspect(&host) == model);
}

fn what_the_call_can_know_is_refused_there() {
    let (node, messages_only) = (open(), Node::open());
    let host = node.spawn_host(&[0; 8 * KIB]);
    let (at, long) = (host.at(0), vec![1; node.info.tx().inject_size + 1]);
    let stranger = Remote { peer: messages_only.insert(&host.name), ..at };
    let refusals = [
        (FI_EMSGSIZE, "inject_size", node.write(at, &long).form(Form::Inject)),
        (FI_EMSGSIZE, "inject_size", node.write(at, &long).flags(FI_INJECT)),
        (FI_EBADFLAGS, "flags", node.write(at, &[1]).flags(FI_MULTICAST)),
        (FI_EBADFLAGS, "flags", node.read(at, 1).flags(FI_PEEK)),
        (FI_EINVAL, "0x77", node.write(Remote { peer: 0x77, ..at }, &[1])),
        (FI_EOPNOTSUPP, "memory", messages_only.write(stranger, &[1])),
        (FI_EOPNOTSUPP, "memory", messages_only.atomic(stranger, SUM, &[1; 8])),
    ];
    refusals
        .iter()
        .for_each(|(code, cause, post)| assert_refused(*code, cause, || post.try_post()));
    assert_eq!(node.inspect(&host), [0; 8 * KIB]);
}
