//! Transmit and receive contexts that endpoints share.

use weft_client::{Cq, Endpoint, SharedTx};

use crate::harness::*;

cases! {
    endpoints_that_share_a_transmit_context_keep_their_names [Weft],
    any_endpoint_takes_a_shared_receive [Weft],
    a_shared_receive_finds_what_came_before_it [Weft],
    the_oldest_of_thousands_that_matches_is_taken [Weft],
    thousands_that_came_first_are_taken_in_order [Weft],
    a_shared_receive_completes_at_its_endpoint [Weft],
    shared_receives_outlive_an_endpoint_and_a_peer [Weft],
    a_shared_receive_fails_if_its_endpoint_closes_under_it [Weft],
    connections_share_receives [Weft],
    a_context_in_use_stays_open [Weft],
    a_receive_is_cancelled_before_any_endpoint_is_bound [Weft],
}

fn shared_rx(node: &Node) -> Endpoint {
    Endpoint::open_shared_rx(&node.domain, *node.info.rx()).unwrap()
}

/// Opens an endpoint that is bound to `context` alone.
fn sharer(node: &Node, context: &impl Object, side: u64) -> Endpoint {
    let mut hints = node.info.clone();
    let ep = hints.ep_mut();
    *(if side == FI_RECV { &mut ep.rx_ctx_cnt } else { &mut ep.tx_ctx_cnt }) = FI_SHARED_CONTEXT;
    let endpoint = Endpoint::open(&node.domain, &hints.query().get().unwrap()).unwrap();
    endpoint.bind(context, 0).unwrap();
    endpoint
}

/// Two enabled endpoints that share `context`, and their addresses.
fn sharers(node: &Node, context: &impl Object, side: u64) -> ([Endpoint; 2], [fi_addr_t; 2]) {
    let endpoints = [(); 2].map(|()| sharer(node, context, side));
    endpoints.iter().for_each(|endpoint| node.adopt(endpoint).unwrap());
    let addresses = endpoints.each_ref().map(|endpoint| node.insert(&endpoint.name().unwrap()));
    (endpoints, addresses)
}

fn endpoints_that_share_a_transmit_context_keep_their_names() {
    let node = Setup::with(FI_RMA).open();
    let (host, myself) = (node.spawn_host(&pattern(0, LARGE)), node.insert(&node.name()));
    let context = SharedTx::open(&node.domain, *node.info.tx()).unwrap();
    let (endpoints, addresses) = sharers(&node, &context, FI_TRANSMIT);
    // Each closes in its turn, and the next goes on.
    for (endpoint, address) in endpoints.into_iter().zip(addresses) {
        node.read(host.at(0), LARGE).via(&endpoint).done().assert_pattern(0, LARGE);
        node.send(address, b"there").done();
        assert_eq!(node.recv(5).via(&endpoint).done().bytes, b"there");
        node.send(myself, b"back").via(&endpoint).form(Form::Inject).post();
        endpoint.close().unwrap();
        assert_eq!(node.recv(4).done().source, address);
    }
}

fn any_endpoint_takes_a_shared_receive() {
    let node = Node::open();
    let context = shared_rx(&node);
    let (_endpoints, addresses) = sharers(&node, &context, FI_RECV);
    let messages = || [8, 8, LARGE, LARGE, 0, 20 * KIB].into_iter().enumerate();
    let receives: Vec<_> = messages().map(|(_, len)| node.recv(len).via(&context).post()).collect();
    for (n, len) in messages() {
        node.send(addresses[n % 2], &pattern(n, len)).done();
        node.wait(&receives[n]).assert_pattern(n, len);
    }
    let cancelled = node.recv(8).via(&context).post();
    context.cancel(cancelled.context()).unwrap();
    assert_eq!(node.outcome(&cancelled).error, FI_ECANCELED);
}

fn a_shared_receive_finds_what_came_before_it() {
    let node = Node::open();
    let context = shared_rx(&node);
    let (_endpoints, addresses) = sharers(&node, &context, FI_RECV);
    let messages = || [8, 8, LARGE, LARGE].into_iter().enumerate();
    let send =
        |(n, len): (usize, _)| node.send(addresses[n % 2], &pattern(n, len)).tag(n as u64).post();
    let sends: Vec<_> = messages().map(send).collect();
    node.settle();
    for (n, len) in messages().rev() {
        node.recv(len).via(&context).tag(n as u64).done().assert_pattern(n, len);
    }
    node.wait_all(&sends);
}

/// Exact, masked and directed receives wait together, and some are cancelled meanwhile.
fn the_oldest_of_thousands_that_matches_is_taken() {
    let (node, mut random) = (Node::open(), Random::new(0));
    let (context, other) = (shared_rx(&node), node.sibling(&node.cq, &node.cq));
    let (_endpoints, addresses) = sharers(&node, &context, FI_RECV);
    let senders = [&node.endpoint, &other].map(|it| (it, node.insert(&it.name().unwrap())));
    let post = |_| {
        let (tag, ignore) = (random.below(256) as u64, random.pick(&[0, 0, 0, 0x0f, 0xf0]));
        let source = random.pick(&[FI_ADDR_UNSPEC, senders[0].1, senders[1].1]);
        (
            tag,
            ignore,
            source,
            node.recv(8).via(&context).tag(tag).ignore(ignore).from(source).post(),
        )
    };
    let mut posted: Vec<_> = (0..3000).map(post).collect();
    while !posted.is_empty() {
        let chosen = random.below(posted.len());
        if random.below(4) == 0 {
            let (.., receive) = posted.remove(chosen);
            context.cancel(receive.context()).unwrap();
            assert_eq!(node.outcome(&receive).error, FI_ECANCELED);
            continue;
        }
        let (tag, _, source, _) = posted[chosen];
        let (sender, from) = senders[usize::from(source == senders[1].1)];
        let oldest = posted.iter().position(|&(wanted, ignore, source, _)| {
            (wanted ^ tag) & !ignore == 0 && [FI_ADDR_UNSPEC, from].contains(&source)
        });
        node.send(random.pick(&addresses), &pattern(chosen, 8)).via(sender).tag(tag).done();
        node.wait(&posted.remove(oldest.unwrap()).3).assert_pattern(chosen, 8);
    }
}

/// Each endpoint has tags of its own, since messages to different endpoints have no order.
fn thousands_that_came_first_are_taken_in_order() {
    const TAGS: usize = 50;
    const COUNT: usize = 40 * TAGS;
    let node = Node::open();
    let context = shared_rx(&node);
    let (_endpoints, addresses) = sharers(&node, &context, FI_RECV);
    let send = |n: usize| node.send(addresses[n % 2], &pattern(n, 8)).tag((n % TAGS) as u64).post();
    let sends: Vec<_> = (0..COUNT).map(send).collect();
    node.settle();
    for tag in (0..TAGS).rev() {
        for n in (tag..COUNT).step_by(TAGS) {
            node.recv(8).via(&context).tag(tag as u64).done().assert_pattern(n, 8);
        }
    }
    node.wait_all(&sends);
}

fn a_shared_receive_completes_at_its_endpoint() {
    let node = Node::open();
    let queues =
        [(); 2].map(|()| Cq::<fi_cq_msg_entry>::open(&node.domain, Default::default()).unwrap());
    let context = shared_rx(&node);
    let endpoints = queues.each_ref().map(|queue| {
        let endpoint = sharer(&node, &context, FI_RECV);
        endpoint.bind(&node.av, 0).and(endpoint.bind(queue, FI_TRANSMIT | FI_RECV)).unwrap();
        endpoint.enable().map(|()| endpoint).unwrap()
    });
    for n in [1, 0] {
        let receive = node.recv(8).via(&context).post();
        node.send(node.insert(&endpoints[n].name().unwrap()), &[]).done();
        let mut entry = [fi_cq_msg_entry::default()];
        until("an entry", || queues[n].read(&mut entry) == Ok(1));
        assert_eq!(entry[0].op_context as usize, receive.context());
    }
}

fn shared_receives_outlive_an_endpoint_and_a_peer() {
    for mode in Disconnect::BOTH {
        let node = Node::open();
        node.set_disconnect(mode);
        let context = shared_rx(&node);
        let ([first, _second], addresses) = sharers(&node, &context, FI_RECV);
        let receives = [(); 2].map(|()| node.recv(8).via(&context).post());
        let name = first.name().unwrap();
        let victim = node.spawn(|node, _| {
            node.send(node.insert(&name), b"victim").flags(FI_DELIVERY_COMPLETE).done();
            sandbox::crash();
        });
        assert_eq!(node.wait(&receives[0]).bytes, b"victim");
        node.until("the death", || victim.is_ready());
        node.settle();
        first.close().unwrap();
        node.send(addresses[1], b"spared").done();
        assert_eq!(node.wait(&receives[1]).bytes, b"spared");
    }
}

fn a_shared_receive_fails_if_its_endpoint_closes_under_it() {
    // A stream moves only while its sender polls.
    sandbox::set_variable("FI_WEFT_CMA", "no");
    sandbox::set_variable("FI_WEFT_TCP_EAGER_MAX", "0");
    let node = Node::open();
    let context = shared_rx(&node);
    let ([first, _second], _) = sharers(&node, &context, FI_RECV);
    let receives = [LARGE, 8].map(|len| node.recv(len).via(&context).post());
    let name = first.name().unwrap();
    let _sender = node.spawn(|node, parent| {
        let dest = node.insert(&name);
        node.send(dest, b"connect").flags(FI_DELIVERY_COMPLETE).tag(1).done();
        node.send(dest, &pattern(0, LARGE)).form(Form::Vector).post();
        node.send(dest, b"behind").form(Form::Inject).done();
        parent.await_death();
    });
    assert_eq!(node.wait(&receives[1]).bytes, b"behind");
    first.close().unwrap();
    assert_eq!(node.outcome(&receives[0]).error, FI_ECONNRESET);
}

fn connections_share_receives() {
    let node = Setup::connected().open();
    let (context, listener) = (shared_rx(&node), node.listener());
    let receives = [(); 2].map(|()| node.recv(LARGE).via(&context).post());
    for (n, receive) in receives.iter().enumerate() {
        let client = node.spawn_client(&listener, |node, server, _| {
            node.connect(server);
            node.send(FI_ADDR_UNSPEC, &pattern(n, LARGE)).done();
        });
        let mut info = node.expect_event(FI_CONNREQ, &listener).info.unwrap();
        info.ep_mut().rx_ctx_cnt = FI_SHARED_CONTEXT;
        let accepted = Endpoint::open(&node.domain, &info).unwrap();
        accepted.bind(&context, 0).and(node.adopt(&accepted)).and(accepted.accept(&[])).unwrap();
        node.expect_event(FI_CONNECTED, &accepted);
        node.wait(receive).assert_pattern(n, LARGE);
        node.expect_event(FI_SHUTDOWN, &accepted);
        client.join();
    }
}

fn a_context_in_use_stays_open() {
    fn assert_busy(node: &Node, context: impl Object, side: u64) {
        let endpoint = sharer(node, &context, side);
        let refusal = context.close().unwrap_err();
        assert_eq!(refusal.error, Error(FI_EBUSY));
        endpoint.close().unwrap();
        refusal.object.close().unwrap();
    }
    let node = Node::open();
    assert_busy(&node, SharedTx::open(&node.domain, *node.info.tx()).unwrap(), FI_TRANSMIT);
    assert_busy(&node, shared_rx(&node), FI_RECV);
    node.close();
}

fn a_receive_is_cancelled_before_any_endpoint_is_bound() {
    let node = Node::open();
    let context = shared_rx(&node);
    let [cancelled, kept] = [(); 2].map(|()| node.recv(4).via(&context).post());
    context.cancel(cancelled.context()).unwrap();
    let (_endpoints, addresses) = sharers(&node, &context, FI_RECV);
    assert_eq!(node.outcome(&cancelled).error, FI_ECANCELED);
    node.send(addresses[1], b"kept").done();
    assert_eq!(node.wait(&kept).bytes, b"kept");
}
