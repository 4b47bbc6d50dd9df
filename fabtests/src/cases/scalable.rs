//! Scalable endpoints.

use weft_client::{Cq, Endpoint, Object, rx_addr};

use crate::harness::*;

cases! {
    every_context_reaches_every_context [Weft],
    a_plain_endpoint_talks_with_one [Weft],
    the_last_of_the_most_contexts_is_reached [Weft],
    each_context_has_its_own_queue [Weft],
    each_context_has_its_own_thread [Weft],
    the_orders_of_both_mpis_work [Weft],
    what_does_not_exist_is_refused [Weft],
    the_source_of_a_query_is_a_peer_and_is_disconnected [Weft],
    first_contact_arrives_after_its_sender_has_gone [Weft],
    a_killed_one_fails_the_sends_of_every_context [Weft],
    a_context_closes_alone [Weft],
    no_context_waits_for_a_peer_that_does_not_read [Tcp],
    reopening_leaks_nothing [Weft],
    a_context_has_the_attributes_that_it_reports [Weft],
    one_side_may_be_shared [Weft],
    a_first_send_to_a_later_context_finds_that_its_peer_has_restarted [Weft],
}

const CONTEXTS: usize = 3;
const BITS: i32 = 8;

fn setup() -> Setup {
    let av = fi_av_attr { rx_ctx_bits: BITS, ..Default::default() };
    Setup { av, ..Setup::with(FI_RMA | FI_NAMED_RX_CTX) }
}

fn context(address: fi_addr_t, index: usize) -> fi_addr_t {
    rx_addr(address, index, BITS)
}

/// Opens a transmit or a receive context, binds it to `queue`, and enables it.
fn open_context(whole: &Endpoint, side: u64, index: usize, queue: &impl Object) -> Endpoint {
    let context = match side {
        FI_TRANSMIT => whole.tx_context(index, None).unwrap(),
        _ => whole.rx_context(index, None).unwrap(),
    };
    context.bind(queue, side).and(context.enable()).unwrap();
    context
}

/// A scalable endpoint in a node's domain, whose contexts report to the node's queue.
struct Scalable {
    tx: Vec<Endpoint>,
    rx: Vec<Endpoint>,
    whole: Endpoint,
}

impl Scalable {
    /// Opens it, bound to the vector and without contexts.
    fn bare(node: &Node, contexts: usize) -> Endpoint {
        let mut hints = node.info.clone();
        (hints.ep_mut().tx_ctx_cnt, hints.ep_mut().rx_ctx_cnt) = (contexts, contexts);
        let whole = Endpoint::open_scalable(&node.domain, &hints.query().get().unwrap()).unwrap();
        whole.bind(&node.av, 0).unwrap();
        whole
    }

    fn open(node: &Node) -> Self {
        let whole = Self::bare(node, CONTEXTS);
        let all = |side| (0..CONTEXTS).map(|n| open_context(&whole, side, n, &node.cq)).collect();
        let (tx, rx) = (all(FI_TRANSMIT), all(FI_RECV));
        whole.enable().unwrap();
        Self { tx, rx, whole }
    }

    /// Opens one, tells its name over the pipe, and inserts the name that comes back.
    fn meet(node: &Node, other: &Pipe) -> (Self, fi_addr_t) {
        let scalable = Self::open(node);
        other.send(&scalable.whole.name().unwrap());
        (scalable, node.insert(&other.recv()))
    }

    fn close(self) {
        let all = self.tx.into_iter().chain(self.rx).chain([self.whole]);
        all.for_each(|part| part.close().unwrap());
    }
}

fn every_context_reaches_every_context() {
    let side = |node: &Node, peer: &Peer| {
        let region = node.register(&[0; CONTEXTS * CONTEXTS]);
        let (ours, theirs) = Scalable::meet(node, peer);
        let routes = || (0..CONTEXTS * CONTEXTS).map(|n| (n, n / CONTEXTS, n % CONTEXTS));
        let mut sends = Vec::new();
        for (n, from, to) in routes() {
            let (dest, tx) = (context(theirs, to), &ours.tx[from]);
            let send = |len| node.send(dest, &pattern(n, len)).via(tx).tag(from as u64).post();
            sends.extend([8, LARGE].map(send));
            sends.push(node.write(Remote { peer: dest, ..peer.at(n) }, &[1]).via(tx).post());
        }
        for (n, from, to) in routes().rev() {
            for len in [8, LARGE] {
                let done = node.recv(len).via(&ours.rx[to]).from(theirs).tag(from as u64).done();
                done.assert_pattern(n, len);
                assert_eq!(done.source & u64::MAX >> BITS, theirs);
            }
        }
        node.wait_all(&sends);
        node.barrier(peer);
        assert_eq!(region.contents(), [1; CONTEXTS * CONTEXTS]);
        ours.close();
    };
    pair(setup(), side, side);
}

fn a_plain_endpoint_talks_with_one() {
    let node = setup().open();
    let scalable = Scalable::open(&node);
    let (plain, whole) = (node.insert(&node.name()), node.insert(&scalable.whole.name().unwrap()));
    for n in 0..CONTEXTS {
        node.send(context(whole, n), &pattern(n, 8)).done();
        let done = node.recv(8).via(&scalable.rx[n]).done();
        done.assert_pattern(n, 8);
        assert_eq!(done.source, plain);
        node.send(plain, &pattern(n, 9)).via(&scalable.tx[n]).done();
        node.recv(9).from(whole).done().assert_pattern(n, 9);
    }
}

fn each_context_has_its_own_thread() {
    let side = |first| {
        move |node: &Node, peer: &Peer| {
            let queues =
                [(); CONTEXTS].map(|()| <Cq>::open(&node.domain, Default::default()).unwrap());
            let whole = Scalable::bare(node, CONTEXTS);
            let all =
                |side| (0..CONTEXTS).map(|n| open_context(&whole, side, n, &queues[n])).collect();
            let ours = Scalable { tx: all(FI_TRANSMIT), rx: all(FI_RECV), whole };
            ours.whole.enable().unwrap();
            peer.send(&ours.whole.name().unwrap());
            let theirs = node.insert(&peer.recv());
            std::thread::scope(|scope| {
                for (n, queue) in queues.iter().enumerate() {
                    let (tx, rx) = ((&ours.tx[n], queue), (&ours.rx[n], queue));
                    let flow = Flow { tx, rx, peer: context(theirs, n), tag: n as u64 };
                    scope.spawn(move || flow.ping_pong(first));
                }
            });
            node.barrier(peer);
            ours.close();
        }
    };
    for threading in [FI_THREAD_COMPLETION, FI_THREAD_SAFE] {
        pair(Setup { threading, ..setup() }, side(true), side(false));
    }
}

fn the_last_of_the_most_contexts_is_reached() {
    let node = setup().open();
    let most = node.info.domain().max_ep_rx_ctx;
    assert_eq!((most, node.info.domain().max_ep_tx_ctx), (1 << BITS, most));
    let whole = Scalable::bare(&node, most);
    let last = open_context(&whole, FI_RECV, most - 1, &node.cq);
    whole.enable().unwrap();
    node.send(context(node.insert(&whole.name().unwrap()), most - 1), b"last").done();
    assert_eq!(node.recv(4).via(&last).done().bytes, b"last");
}

fn each_context_has_its_own_queue() {
    let node = setup().open();
    let queues = [(); 2 * CONTEXTS]
        .map(|()| Cq::<fi_cq_msg_entry>::open(&node.domain, Default::default()).unwrap());
    let whole = Scalable::bare(&node, CONTEXTS);
    let open =
        |(n, queue): (usize, _)| open_context(&whole, [FI_TRANSMIT, FI_RECV][n % 2], n / 2, queue);
    let contexts: Vec<_> = queues.iter().enumerate().map(open).collect();
    whole.enable().unwrap();
    let myself = node.insert(&whole.name().unwrap());
    let post = |n: usize| match n % 2 {
        0 => node.send(context(myself, (n / 2 + 1) % CONTEXTS), &[1]).via(&contexts[n]).post(),
        _ => node.recv(1).via(&contexts[n]).post(),
    };
    let posted: Vec<_> = (0..contexts.len()).map(post).collect();
    for (queue, ticket) in queues.iter().zip(&posted) {
        let mut entries = [fi_cq_msg_entry::default(); 2];
        until("an entry", || queue.read(&mut entries) == Ok(1));
        assert_eq!(entries[0].op_context as usize, ticket.context());
    }
}

/// MPICH enables the whole first. Open MPI's BTL gives empty attributes, has no bits for contexts in
/// its addresses, and binds no queue to the receive context, which only serves RMA.
fn the_orders_of_both_mpis_work() {
    let node = Setup::with(FI_RMA).open();
    let (_region, whole) = (node.register(&pattern(0, LARGE)), Scalable::bare(&node, CONTEXTS));
    whole.enable().unwrap();
    let tx = whole.tx_context(0, Some(Default::default())).unwrap();
    let rx = whole.rx_context(0, Some(Default::default())).unwrap();
    tx.bind(&node.cq, FI_TRANSMIT).and(tx.enable()).and(rx.enable()).unwrap();
    let at = Remote { peer: node.insert(&whole.name().unwrap()), addr: 0, key: KEY };
    node.read(at, LARGE).via(&tx).done().assert_pattern(0, LARGE);
}

fn what_does_not_exist_is_refused() {
    let node = setup().open();
    let Scalable { tx, rx, whole } = Scalable::open(&node);
    let myself = node.insert(&whole.name().unwrap());
    assert_eq!(whole.tx_context(CONTEXTS, None).err(), Some(Error(FI_EINVAL)));
    assert_eq!(whole.rx_context(CONTEXTS, None).err(), Some(Error(FI_EINVAL)));
    assert!(node.endpoint.tx_context(0, None).is_err());
    for endpoint in [&whole, &rx[0]] {
        assert!(node.send(myself, b"astray").via(endpoint).try_post().is_err());
    }
    assert!(node.recv(8).via(&tx[0]).try_post().is_err());
    let absent = node.send(context(myself, CONTEXTS), b"astray").via(&tx[0]);
    assert_ne!(absent.flags(FI_DELIVERY_COMPLETE).error(), 0);

    let refusal = whole.close().unwrap_err();
    assert_eq!(refusal.error, Error(FI_EBUSY));
    let scalable = Scalable { tx, rx, whole: refusal.object };
    node.send(myself, b"proper").via(&scalable.tx[0]).done();
    assert_eq!(node.recv(6).via(&scalable.rx[0]).done().bytes, b"proper");
    scalable.close();
}

/// The server never inserts the client, nor sends to it. The client has had to ask where the last
/// context is, and all that it made for that must go when the server closes.
fn the_source_of_a_query_is_a_peer_and_is_disconnected() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    sandbox::set_variable("FI_WEFT_TIMEOUT", &(2 * patience().as_secs()).to_string());
    for mode in Disconnect::BOTH {
        let notices = |peers| if mode == Disconnect::Notify { peers } else { 0 };
        let server = Child::spawn(|client| {
            let node = setup().open();
            node.set_disconnect(mode);
            let scalable = Scalable::open(&node);
            client.send(&scalable.whole.name().unwrap());
            node.recv(5).via(&scalable.rx[CONTEXTS - 1]).done();
            node.listen(&client);
            let deadline = Deadline::start();
            let ((), log) = Log::of(|| scalable.close());
            deadline.check("close");
            let peers = log.stats().expect("statistics")["peers"];
            log.assert_stats(&[("notices_sent", notices(peers))]);
            client.send_number(peers as u64);
            client.await_death();
        });
        let node = setup().open();
        let dest = context(node.insert(&server.recv()), CONTEXTS - 1);
        node.send(dest, b"hello").flags(FI_DELIVERY_COMPLETE).done();
        let unmatched = node.send(dest, &pattern(0, LARGE)).tag(1).post();
        server.send(&[]);
        let peers = server.recv_number() as usize;
        assert!(peers > 0, "the server did not register the client");
        assert_eq!(node.outcome(&unmatched).error, FI_ECONNRESET);
        node.settle();
        node.close_logged().assert_stats(&[("peers", 0), ("notices_received", notices(peers))]);
    }
}

fn first_contact_arrives_after_its_sender_has_gone() {
    let node = setup().open();
    let ours = Scalable::open(&node);
    let name = ours.whole.name().unwrap();
    let sender = Child::spawn(|_| {
        let node = setup().open();
        let (theirs, dest) = (Scalable::open(&node), node.insert(&name));
        for (n, tx) in theirs.tx.iter().enumerate() {
            node.send(context(dest, n), &pattern(n, 500)).via(tx).form(Form::Inject).post();
        }
        theirs.close();
        std::process::exit(0);
    });
    node.until("the sender", || sender.is_ready());
    sender.join();
    for (n, rx) in ours.rx.iter().enumerate() {
        node.recv(500).via(rx).done().assert_pattern(n, 500);
    }
}

/// If it has never polled, the sends are still waiting to learn of its contexts.
fn a_killed_one_fails_the_sends_of_every_context() {
    let node = setup().open();
    for polls in [false, true] {
        let victim = node.spawn(|node, parent| {
            let _scalable = Scalable::meet(&node, &parent);
            if polls {
                node.listen(&parent);
            }
            parent.await_death();
        });
        let (ours, theirs) = Scalable::meet(&node, &victim);
        let dest = |n| context(theirs, (n + 1) % CONTEXTS);
        for (n, tx) in ours.tx.iter().enumerate().filter(|_| polls) {
            node.send(dest(n), &[]).via(tx).flags(FI_DELIVERY_COMPLETE).done();
        }
        let send = |(n, tx)| node.send(dest(n), &pattern(0, LARGE)).via(tx).post();
        let sends: Vec<_> = ours.tx.iter().enumerate().map(send).collect();
        node.settle();
        victim.kill();
        sends.iter().for_each(|send| assert_eq!(node.outcome(send).error, FI_ECONNRESET));
        let again = node.send(dest(0), &[]).via(&ours.tx[0]);
        node.until("a refusal", || again.error() == FI_ECONNREFUSED);
        ours.close();
    }
}

/// Its operations end in silence, and its buffers are the program's again.
fn a_context_closes_alone() {
    let node = setup().open();
    let mut scalable = Scalable::open(&node);
    let (plain, whole) = (node.insert(&node.name()), node.insert(&scalable.whole.name().unwrap()));
    let (tx, rx) = (scalable.tx.pop().unwrap(), scalable.rx.remove(1));
    let dropped =
        [node.recv(8).via(&rx).post(), node.send(plain, &pattern(0, LARGE)).via(&tx).post()];
    node.settle();
    tx.close().and(rx.close()).unwrap();
    dropped[1].scribble();
    let untouched = dropped[0].snapshot();

    _ = node.send(context(whole, 1), b"too late").error();
    let late = node.recv(LARGE).post();
    node.settle();
    _ = node.endpoint.cancel(late.context());
    // TCP may have had all of it before.
    let late = node.outcome(&late);
    assert!(late.error != 0 || late.bytes == pattern(0, LARGE), "it was read after the close");
    assert!(!dropped.iter().any(Ticket::is_done) && dropped[0].snapshot() == untouched);

    node.send(context(whole, 2), b"others").via(&scalable.tx[1]).done();
    assert_eq!(node.recv(6).via(&scalable.rx[1]).done().bytes, b"others");
}

fn no_context_waits_for_a_peer_that_does_not_read() {
    const MANY: usize = 12;
    sandbox::forbid_close_timeout();
    let node = setup().open();
    let peer = node.spawn(|node, parent| {
        (0..MANY).for_each(|_| _ = node.recv(0).done());
        parent.send(&[]);
        parent.await_death();
    });
    let whole = Scalable::bare(&node, MANY);
    let all: Vec<_> = (0..MANY).map(|n| open_context(&whole, FI_TRANSMIT, n, &node.cq)).collect();
    all.iter().for_each(|tx| _ = node.send(peer.addr, &[]).via(tx).done());
    node.listen(&peer);
    for tx in &all {
        let full = || tx.inject(&[0; 4 * KIB], peer.addr) == Err(Error(FI_EAGAIN));
        node.until("the link to fill", || full() && (node.settle(), full()).1);
    }
    let deadline = Deadline::start();
    all.into_iter().chain([whole]).for_each(|part| part.close().unwrap());
    deadline.check("close");
}

fn reopening_leaks_nothing() {
    let node = setup().open();
    let live = |round: usize| {
        node.set_disconnect(Disconnect::BOTH[round % 2]);
        let scalable = Scalable::open(&node);
        let myself = node.insert(&scalable.whole.name().unwrap());
        for (n, rx) in scalable.rx.iter().enumerate() {
            node.send(context(myself, n), &[]).via(&scalable.tx[round % CONTEXTS]).done();
            node.recv(0).via(rx).done();
        }
        scalable.close();
        node.av.remove(myself).unwrap();
    };
    (0..10).for_each(live);
    let before = usage::Holdings::now();
    (0..50).for_each(live);
    before.assert_no_growth();
}

#[allow(unsafe_code)]
fn a_context_has_the_attributes_that_it_reports() {
    let node = setup().open();
    let (region, whole) = (node.register(b"safe"), Scalable::bare(&node, 1));
    let mut attr = fi_rx_attr { caps: FI_RMA | FI_REMOTE_READ, ..Default::default() };
    let (sep, mut raw) = (whole.as_raw(), std::ptr::null_mut());
    // SAFETY: the endpoint is open, and the context that it gives is closed at once.
    unsafe {
        weft_client::call!(sep => ops.rx_ctx(0, &raw mut attr, &raw mut raw, std::ptr::null_mut()))
            .unwrap();
        weft_client::call!(raw.cast::<fid>() => ops.close()).unwrap();
    }
    assert_eq!((attr.size, attr.iov_limit), (node.info.rx().size, 4));
    assert_eq!(attr.caps & (FI_MSG | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE), FI_REMOTE_READ);

    let context = whole.rx_context(0, Some(attr)).unwrap();
    context.enable().unwrap();
    let at = Remote { peer: node.insert(&whole.name().unwrap()), addr: 0, key: KEY };
    assert_eq!([node.read(at, 4).error(), node.write(at, b"harm").error()], [0, FI_EACCES]);
    assert_eq!(region.contents(), b"safe");
}

fn one_side_may_be_shared() {
    let node = setup().open();
    let mut info = node.info.clone();
    (info.ep_mut().tx_ctx_cnt, info.ep_mut().rx_ctx_cnt) = (FI_SHARED_CONTEXT, 2);
    let shared = weft_client::SharedTx::open(&node.domain, *info.tx()).unwrap();
    let whole = Endpoint::open_scalable(&node.domain, &info).unwrap();
    whole.bind(&node.av, 0).and(whole.bind(&shared, 0)).unwrap();
    let [tx, rx] =
        [(FI_TRANSMIT, 0), (FI_RECV, 1)].map(|(side, n)| open_context(&whole, side, n, &node.cq));
    let myself = node.insert(&whole.name().unwrap());
    node.send(context(myself, 1), b"round").via(&tx).done();
    assert_eq!(node.recv(5).via(&rx).done().bytes, b"round");
}

fn a_first_send_to_a_later_context_finds_that_its_peer_has_restarted() {
    let (node, vacancy) = (setup().open(), Vacancy::new());
    let listen = vacancy.setup().listen;
    for life in 0..3 {
        let peer = Child::spawn(|parent| {
            let node = setup().open();
            let mut hints = Setup { listen, ..setup() }.info();
            (hints.ep_mut().tx_ctx_cnt, hints.ep_mut().rx_ctx_cnt) = (2, 2);
            let whole = Endpoint::open_scalable(&node.domain, &hints).unwrap();
            whole.bind(&node.av, 0).unwrap();
            let rx = [0, 1].map(|n| open_context(&whole, FI_RECV, n, &node.cq));
            parent.send(&[]);
            node.recv(8).via(&rx[1]).done().assert_pattern(life, 8);
            parent.recv();
            rx.into_iter().chain([whole]).for_each(|part| part.close().unwrap());
        });
        peer.recv();
        // The node has made no progress since the earlier life ended.
        let address = node.insert(&vacancy.name);
        node.send(context(address, 1), &pattern(life, 8)).flags(FI_DELIVERY_COMPLETE).done();
        node.av.remove(address).unwrap();
        peer.send(&[]);
        peer.join();
        let_it_fall_asleep();
    }
}
