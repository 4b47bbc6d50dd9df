//! Operations on several remote segments.

use crate::harness::*;

cases! {
    a_write_scatters_and_a_read_gathers [Weft],
    an_atomic_spans_them [Weft],
    the_operation_ends_once [Weft],
    too_many_or_too_short_are_refused [Weft],
}

/// Places that run backwards through the host's memory, with gaps. One is empty.
fn places<P>(host: &Peer<P>, len: usize) -> [(Remote, usize); 4] {
    [(5 * len, len / 2), (4 * len, 0), (2 * len, len / 4), (0, len)].map(|(at, n)| (host.at(at), n))
}

/// Puts `bytes` where an operation on `places` would.
fn scatter(memory: &mut [u8], places: &[(Remote, usize)], mut bytes: &[u8]) {
    for &(at, len) in places {
        let piece = bytes.split_off(..len.min(bytes.len())).unwrap();
        memory[at.addr as usize..][..piece.len()].copy_from_slice(piece);
    }
}

fn a_write_scatters_and_a_read_gathers() {
    let (node, mut expected) = (Setup::with(FI_RMA).open(), pattern(0, 6 * MIB));
    let host = node.spawn_host(&expected);
    for (len, flags) in [(MIB, 0), (1000, 0), (500, FI_INJECT), (0, 0)] {
        let (places, payload) = (places(&host, len), pattern(len, len));
        let done = node.write(host.at(0), &payload).flags(flags).over(&places).done();
        assert_eq!(done.flags, FI_RMA | FI_WRITE);
        scatter(&mut expected, &places, &payload);
        node.read(host.at(0), len).over(&places).done().assert_pattern(len, len);
    }
    assert!(node.inspect(&host) == expected);
}

fn an_atomic_spans_them() {
    let (node, mut expected) = (Setup::with(FI_RMA | FI_ATOMIC).open(), vec![0; 6 * 64]);
    let host = node.spawn_host(&expected);
    let (at, places, [first, second]) =
        (host.at(0), places(&host, 64), [1, 2].map(|n| pattern(n, 64)));
    let on_words = |op| Atomic { datatype: FI_UINT64, op };
    node.atomic(at, on_words(FI_SUM), &first).over(&places).done();
    let swap = node.compare(at, on_words(FI_CSWAP), &second, &first);
    assert_eq!(swap.flags(FI_INJECT).over(&places).done().bytes, first);
    assert_eq!(node.fetch(at, on_words(FI_ATOMIC_READ), &first).over(&places).done().bytes, second);
    scatter(&mut expected, &places, &second);
    assert_eq!(node.inspect(&host), expected);
}

fn the_operation_ends_once() {
    let node = Setup { counters: &[FI_WRITE], ..Setup::with(FI_RMA) }.open();
    let _region = node.register(&[0; 16]);
    let at = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    let (good, bad) = ((at, 4), (Remote { key: !KEY, ..at }, 4));
    node.write(at, &[1; 12]).over(&[good; 3]).data(7).done();
    assert_eq!(node.unsolicited().data, 7);
    assert_eq!(node.write(at, &[1; 12]).over(&[bad, bad, good]).error(), FI_EACCES);
    assert_eq!((node.counters[0].read(), node.counters[0].read_errors()), (1, 1));
    // A second entry for either would await no operation, and so fail the case.
    node.settle();
}

fn too_many_or_too_short_are_refused() {
    let node = Setup::with(FI_RMA).open();
    let at = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    assert_eq!(node.info.tx().rma_iov_limit, 4);
    assert_eq!(node.write(at, &[0; 5]).over(&[(at, 1); 5]).error(), FI_EINVAL);
    assert_eq!(node.write(at, &[0; 5]).over(&[(at, 1); 4]).error(), FI_EINVAL);
}
