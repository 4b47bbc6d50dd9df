//! Calls that must be refused, and must harm nothing.

use weft_client::{Error, Result};

use super::{LARGE, Log, Node, pattern};

/// Checks that `call` gives the error `code`, and logs a line that has `cause`.
#[track_caller]
pub(crate) fn assert_refused<T>(code: i32, cause: &str, call: impl FnOnce() -> Result<T>) {
    let (result, log) = Log::of(call);
    assert_eq!(result.err(), Some(Error(code)));
    log.assert_mentions(&[cause]);
}

/// Runs `misuse` on a node that has a posted receive, an unexpected message and an unmatched send,
/// with the address of their peer. Afterwards all three must complete, and nothing else.
pub(crate) fn amid_traffic(misuse: impl FnOnce(&Node, u64)) {
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        node.send(parent.addr, b"unexpected").tag(1).done();
        node.mark(parent.addr);
        node.await_mark();
        node.recv(LARGE).any_tag().done().assert_pattern(0, LARGE);
        node.send(parent.addr, b"awaited").tag(2).done();
        let strays = [node.recv(8).post(), node.recv(8).any_tag().post()];
        node.settle();
        assert!(!strays.iter().any(|stray| stray.is_done()), "a refused send arrived");
    });
    let posted = node.recv(7).tag(2).post();
    let unmatched = node.send(peer.addr, &pattern(0, LARGE)).tag(3).post();
    node.await_mark();

    misuse(&node, peer.addr);

    node.mark(peer.addr);
    node.wait(&unmatched);
    assert_eq!(node.wait(&posted).bytes, b"awaited");
    assert_eq!(node.recv(10).tag(1).done().bytes, b"unexpected");
    peer.join();
    node.close();
}
