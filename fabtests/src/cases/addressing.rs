//! Finding a peer by `node` and `service`.

use std::net::{Ipv4Addr, SocketAddr};

use weft_client::Query;

use crate::harness::*;

cases! {
    a_client_finds_its_server_by_node_and_service [Weft],
    a_wildcard_listener_is_reached_by_its_interface [Weft],
    a_source_address_in_the_hints_is_kept [Weft],
    a_port_in_use_is_refused_and_free_after_close [Weft],
    a_service_that_is_no_port_finds_nothing [Weft],
    a_send_to_where_nothing_listens_is_refused [Weft],
}

/// Serves two clients at `listen`: one that resolves `address` by `fi_getinfo`, one by its vector.
fn serve(listen: SocketAddr, address: SocketAddr) {
    let server = Setup { listen: Some(listen), ..Setup::default() }.open();
    assert_eq!(socket_address(&server.name()), address);
    let (host, port) = (address.ip().to_string(), address.port().to_string());
    let clients = Child::spawn(|_| {
        let hints = target().hints(target().caps);
        let query = Query { node: Some(&host), service: Some(&port), ..hints.query() };
        let info = query.get().unwrap();
        assert_eq!(socket_address(info.destination()), address);

        let (first, second) = (Node::open(), Node::open());
        first.send(first.insert(info.destination()), b"resolved").done();
        second.send(second.av.insert_service(&host, &port).unwrap(), b"inserted").done();
    });
    let mut greetings = [(); 2].map(|()| server.recv(8).done().bytes);
    greetings.sort();
    assert_eq!(greetings, [b"inserted", b"resolved"]);
    clients.join();
}

fn a_client_finds_its_server_by_node_and_service() {
    let vacancy = Vacancy::new();
    serve(vacancy.address(), vacancy.address());
}

fn a_wildcard_listener_is_reached_by_its_interface() {
    let vacancy = Vacancy::new();
    serve((Ipv4Addr::UNSPECIFIED, vacancy.address().port()).into(), vacancy.address());
}

fn a_source_address_in_the_hints_is_kept() {
    let vacancy = Vacancy::new();
    let mut hints = target().hints(FI_MSG);
    hints.addr_format = FI_SOCKADDR;
    hints.set_source(&vacancy.name);
    let stack = weft_client::Stack::open(hints.query().get().unwrap(), fi_cq_attr::default());
    assert_eq!(stack.unwrap().endpoint.name(), Ok(vacancy.name.clone()));
}

fn a_port_in_use_is_refused_and_free_after_close() {
    let vacancy = Vacancy::new();
    let setup = vacancy.setup();
    for _ in 0..3 {
        let server = setup.open();
        let (second, log) = Log::of(|| setup.try_open());
        assert_eq!(second.err(), Some(Error(FI_EADDRINUSE)));
        log.assert_mentions(&[&vacancy.address().port().to_string()]);
        let client = server.spawn_echo();
        server.assert_echoes(&client);
        server.close();
    }
}

fn a_service_that_is_no_port_finds_nothing() {
    let hints = target().hints(FI_MSG);
    for service in ["70000", "no-such-service"] {
        let query = Query { node: Some("127.0.0.1"), service: Some(service), ..hints.query() };
        assert_eq!(query.get().err(), Some(Error(FI_ENODATA)), "{service}");
    }
}

fn a_send_to_where_nothing_listens_is_refused() {
    let (vacancy, node) = (Vacancy::new(), Node::open());
    let nobody = node.insert(&vacancy.name);
    let ((), log) = Log::of(|| {
        for len in [8, LARGE] {
            assert_eq!(node.send(nobody, &pattern(0, len)).error(), FI_ECONNREFUSED);
        }
    });
    log.assert_mentions(&[&vacancy.address().to_string()]);

    let latecomer = vacancy.setup();
    let server =
        node.spawn_with(latecomer, |node, _| assert_eq!(node.recv(3).done().bytes, b"now"));
    node.send(nobody, b"now").done();
    server.join();
}
