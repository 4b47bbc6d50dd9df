//! Completion queues.

#![allow(unsafe_code)]

use weft_client::{Cq, Entry};

use crate::harness::*;

cases! {
    every_format_holds_its_fields,
    each_direction_has_its_own_queue,
    an_empty_queue_says_again,
    an_error_waits_for_readerr [Weft],
    reads_of_any_count_keep_the_order_around_errors [Weft],
    the_size_is_no_limit [Weft],
    reading_no_entries_makes_progress [Weft],
    reading_any_queue_progresses_the_domain [Weft],
}

const TAG: u64 = 0xfedc_ba98_7654_3210;
const DATA: u64 = 0x0123_4567_89ab_cdef;

/// Sends two messages to an endpoint whose receives report to a queue of `E`, with contexts 1 and 2.
/// Returns the entries, which were read into one array so that their stride counts.
fn received_as<E: Entry>() -> [E; 2] {
    let node = Node::open();
    let mut buffers = [[0_u8; 16]; 2];
    let cq = Cq::<E>::open(&node.domain, fi_cq_attr::default()).unwrap();
    let endpoint = node.sibling(&node.cq, &cq);
    let dest = node.insert(&endpoint.name().unwrap());
    node.insert(&node.name());

    for (context, buffer) in (1..).zip(&mut buffers) {
        // SAFETY: the buffers outlive the endpoint.
        unsafe { endpoint.trecv(&mut buffer[..], FI_ADDR_UNSPEC, TAG, 0, context) }.unwrap();
        node.send(dest, b"hello").tag(TAG).data(DATA).done();
    }
    node.settle();
    let (mut entries, mut count) = ([E::default(); 2], 0);
    node.until("both entries", || {
        count += cq.read(&mut entries[count..]).unwrap_or(0);
        count == 2
    });
    assert_eq!(buffers.map(|buffer| buffer.starts_with(b"hello")), [true; 2]);
    entries
}

fn every_format_holds_its_fields() {
    const FLAGS: u64 = FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA;
    assert_eq!(received_as::<fi_cq_entry>().map(|e| e.op_context as usize), [1, 2]);
    assert_eq!(
        received_as::<fi_cq_msg_entry>().map(|e| (e.op_context as usize, e.flags & FLAGS, e.len)),
        [(1, FLAGS, 5), (2, FLAGS, 5)]
    );
    assert_eq!(
        received_as::<fi_cq_data_entry>().map(|e| (e.op_context as usize, e.len, e.data)),
        [(1, 5, DATA), (2, 5, DATA)]
    );
    assert_eq!(
        received_as::<fi_cq_tagged_entry>().map(|e| (e.op_context as usize, e.data, e.tag)),
        [(1, DATA, TAG), (2, DATA, TAG)]
    );
}

fn each_direction_has_its_own_queue() {
    let node = Node::open();
    let sends = <Cq>::open(&node.domain, fi_cq_attr::default()).unwrap();
    let endpoint = node.sibling(&sends, &node.cq);

    let (dest, arrival) = (node.insert(&node.name()), node.recv(5).post());
    // SAFETY: the payload is static. Its context is null, as that of Open MPI's acknowledgements.
    node.until("room to send", || unsafe { endpoint.send(&b"hello"[..], dest, 0) }.is_ok());
    let mut entry = [fi_cq_tagged_entry::default()];
    node.until("the send's entry", || sends.read(&mut entry) == Ok(1));
    assert!(entry[0].op_context.is_null());
    assert_eq!(entry[0].flags & (FI_SEND | FI_RECV | FI_MSG), FI_SEND | FI_MSG);
    assert_eq!(node.wait(&arrival).bytes, b"hello");
}

fn an_empty_queue_says_again() {
    let node = Node::open();
    let mut entry = [fi_cq_tagged_entry::default()];
    assert_eq!(node.cq.read(&mut entry), Err(Error(FI_EAGAIN)));
    assert_eq!(node.cq.read_from(&mut entry, &mut [0]), Err(Error(FI_EAGAIN)));
    assert_eq!(node.cq.read_error().err(), Some(Error(FI_EAGAIN)));
}

fn an_error_waits_for_readerr() {
    let node = Node::open();
    let cancelled = node.recv(8).post();
    node.endpoint.cancel(cancelled.context()).unwrap();
    let mut entry = [fi_cq_tagged_entry::default()];
    for _ in 0..2 {
        assert_eq!(node.cq.read(&mut entry), Err(Error(FI_EAVAIL)));
    }
    let failure = node.cq.read_error().unwrap();
    assert_eq!((failure.op_context as usize, failure.err), (cancelled.context(), FI_ECANCELED));
    assert!(node.cq.describe(&failure).is_some_and(|text| !text.is_empty()));
    assert_eq!(node.cq.read(&mut entry), Err(Error(FI_EAGAIN)));
}

/// Reads 200 receives, `count` at a time, of which some are truncated. `queued` has them complete
/// before the first read. `fields` gives an entry's context, and its length if the format has one.
fn assert_order<E: Entry>(count: usize, queued: bool, fields: fn(&E) -> (usize, Option<usize>)) {
    const MESSAGES: usize = 200;
    // Errors come first, last, alone and in a row. The others have up to 8 bytes.
    let is_long = |n: usize| matches!(n, 1 | 2 | 9 | 18 | 19 | 20 | 150 | MESSAGES);
    let len = |n: usize| if is_long(n) { 9 } else { n % 9 };
    let node = Node::open();
    let mut buffers = [[0_u8; 8]; MESSAGES];
    let cq = Cq::<E>::open(&node.domain, fi_cq_attr::default()).unwrap();
    let endpoint = node.sibling(&node.cq, &cq);
    let (dest, myself) = (node.insert(&endpoint.name().unwrap()), node.insert(&node.name()));
    node.send(dest, b"connect").flags(FI_DELIVERY_COMPLETE).done();
    for (n, buffer) in (1..).zip(&mut buffers) {
        // SAFETY: the buffers outlive the endpoint, and are read only after their completions.
        unsafe { endpoint.trecv(&mut buffer[..], myself, TAG, 0, n) }.unwrap();
        node.send(dest, &pattern(n, len(n))).tag(TAG).data(DATA).form(Form::Inject).post();
    }
    if queued {
        node.settle();
    }

    let mut next = 1;
    until("every entry", || {
        let (mut entries, mut sources) = (vec![E::default(); count + 1], vec![myself; count]);
        let read = match next % 2 {
            0 => cq.read(&mut entries[..count]),
            _ => (sources.fill(FI_ADDR_NOTAVAIL), cq.read_from(&mut entries, &mut sources)).1,
        };
        assert_eq!(fields(&entries[count]).0, 0, "an entry was written beyond the count");
        match read {
            Ok(found) => {
                for (entry, &source) in entries[..found].iter().zip(&sources) {
                    let (context, found_len) = fields(entry);
                    assert_eq!((context, source, is_long(next)), (next, myself, false));
                    assert!(found_len.is_none_or(|found| found == len(next)));
                    next += 1;
                }
            }
            Err(Error(FI_EAVAIL)) => {
                let failure = cq.read_error().unwrap();
                assert_eq!((failure.op_context as usize, failure.err), (next, FI_ETRUNC));
                assert_eq!((failure.len, failure.olen, is_long(next)), (8, 1, true));
                next += 1;
            }
            Err(error) => assert_eq!(error, Error(FI_EAGAIN)),
        }
        next > MESSAGES
    });
    assert_eq!(cq.read(&mut [E::default()]), Err(Error(FI_EAGAIN)));
    for (n, buffer) in (1..).zip(&buffers) {
        assert!(buffer.starts_with(&pattern(n, len(n).min(8))), "message {n} is wrong");
    }
}

/// MPICH reads 8 entries at a time, and Open MPI 100.
fn reads_of_any_count_keep_the_order_around_errors() {
    for count in [1, 3, 8, 100, 1000] {
        for queued in [false, true] {
            assert_order(count, queued, |e: &fi_cq_entry| (e.op_context.addr(), None));
            assert_order(count, queued, |e: &fi_cq_msg_entry| (e.op_context.addr(), Some(e.len)));
            assert_order(count, queued, |e: &fi_cq_data_entry| (e.op_context.addr(), Some(e.len)));
            assert_order(count, queued, |e: &fi_cq_tagged_entry| {
                (e.op_context.addr(), Some(e.len))
            });
        }
    }
}

/// Open MPI asks for 100 entries, and has thousands outstanding.
fn the_size_is_no_limit() {
    const COUNT: usize = 2000;
    pair(
        Setup { cq_size: 4, ..Setup::default() },
        |node, peer| {
            let sends =
                (0..COUNT).map(|n| node.send(peer.addr, &pattern(n, 8)).try_post().unwrap());
            node.wait_all(&sends.collect::<Vec<_>>());
            node.mark(peer.addr);
        },
        |node, _| {
            node.await_mark();
            let receives: Vec<_> = (0..COUNT).map(|_| node.recv(8).try_post().unwrap()).collect();
            receives.iter().enumerate().for_each(|(n, r)| node.wait(r).assert_pattern(n, 8));
        },
    );
}

/// Checks that calling `progress`, and nothing else, lets a peer's large send complete.
fn assert_progresses(node: &Node, progress: impl Fn()) {
    let arrival = node.recv(LARGE).post();
    let sender = node.spawn(|node, parent| {
        node.send(parent.addr, &pattern(1, LARGE)).flags(FI_DELIVERY_COMPLETE).done();
        parent.send(&[]);
    });
    until("the send", || {
        progress();
        sender.is_ready()
    });
    node.wait(&arrival).assert_pattern(1, LARGE);
    sender.join();
}

fn reading_no_entries_makes_progress() {
    let node = Node::open();
    assert_progresses(&node, || {
        assert!(matches!(node.cq.read(&mut []), Ok(0) | Err(Error(FI_EAGAIN))))
    });
}

fn reading_any_queue_progresses_the_domain() {
    let node = Node::open();
    let unbound = <Cq>::open(&node.domain, fi_cq_attr::default()).unwrap();
    let read = || unbound.read(&mut [Default::default()]);
    assert_progresses(&node, || assert_eq!(read(), Err(Error(FI_EAGAIN))));
}
