//! Active messages: requests, replies, and handlers that disconnect.

use std::sync::mpsc::{self, Receiver};

use weft_transport::*;

use crate::node::{Node, payload, until};
use crate::{LINKS, log, nodes};

const ASK: u8 = 3;
const ANSWER: u8 = 200;

fn message(handler: u8, payload: &[u8]) -> ActiveMessage<'_> {
    ActiveMessage { handler, args: [payload.len() as u64, u64::MAX], payload }
}

/// Has `node` run `handler` for `index`, and gives what each run returns.
fn handle<T: Send + 'static>(
    node: &mut Node,
    index: u8,
    mut handler: impl FnMut(&mut Token, ActiveMessage<'_>) -> T + Send + 'static,
) -> Receiver<T> {
    let (results, receiver) = mpsc::channel();
    node.context.register(index, move |token, message| _ = results.send(handler(token, message)));
    receiver
}

fn ask(client: &mut Node, server: &Node, payload: &[u8]) -> Result<(), Error> {
    client.context.request(&mut EpAddr::new(server.address), message(ASK, payload))
}

fn next<T>(results: &Receiver<T>, nodes: [&mut Node; 2]) -> T {
    let mut result = None;
    until(nodes, |_| {
        result = results.try_recv().ok();
        result.is_some()
    });
    result.unwrap()
}

#[test]
fn a_request_is_answered_once_and_a_reply_never() {
    for link in LINKS {
        let [mut server, mut client] = nodes(link);
        let list = server.context.peers().clone();
        let asked = handle(&mut server, ASK, move |token, request| {
            assert_eq!(request, message(ASK, request.payload));
            let too_long = token.reply(message(ANSWER, &[0; MAX_INJECT + 1]));
            let replies = [(); 2].map(|()| token.reply(message(ANSWER, request.payload)));
            (list.addresses() == [token.source()], too_long, replies)
        });
        let answered = handle(&mut client, ANSWER, |token, reply| {
            (token.source(), reply.payload.to_vec(), token.reply(message(ASK, &[])))
        });
        for len in [0, 1, 33, MAX_INJECT] {
            ask(&mut client, &server, &payload(len)).unwrap();
            let reply = next(&answered, [&mut server, &mut client]);
            assert_eq!(reply, (server.address, payload(len), Err(Error::NoRequest)));
            let expected = (true, Err(Error::TooLong), [Ok(()), Err(Error::NoRequest)]);
            assert_eq!(asked.try_recv(), Ok(expected));
        }
        assert_eq!(ask(&mut client, &server, &payload(MAX_INJECT + 1)), Err(Error::TooLong));
    }
}

#[test]
fn replies_that_find_no_room_wait_in_order() {
    let [mut server, mut client] = nodes(LinkKind::Shm);
    let asked =
        handle(&mut server, ASK, |token, request| token.reply(message(ANSWER, request.payload)));
    let answered = handle(&mut client, ANSWER, |_, reply| reply.payload.len());
    for len in 0..1000 {
        ask(&mut client, &server, &payload(len)).unwrap();
        until([&mut server], |_| asked.try_recv().is_ok());
    }
    (0..1000).for_each(|len| assert_eq!(next(&answered, [&mut server, &mut client]), len));
}

#[test]
fn a_handler_queues_a_disconnect_that_follows_its_reply() {
    for link in LINKS {
        let [mut server, mut client] = nodes(link);
        let list = server.context.peers().clone();
        let asked = handle(&mut server, ASK, move |token, _| {
            let queued = list.disconnect(token.source());
            token.reply(message(ANSWER, b"farewell")).unwrap();
            (queued, list.addresses().len())
        });
        let answered = handle(&mut client, ANSWER, |_, reply| reply.payload.to_vec());
        client.recv(Some(server.address), 8);
        ask(&mut client, &server, &[]).unwrap();
        until([&mut server, &mut client], |[_, client]| client.peers().is_empty());
        assert_eq!(asked.try_recv(), Ok((true, 1)));
        assert_eq!(answered.try_recv(), Ok(b"farewell".into()));
        assert_eq!((server.peers(), &client.done.received), (vec![], &vec![]));
        assert_eq!(client.close(Disconnect::Force).notices_received, 1);
    }
}

#[test]
fn requests_for_no_handler_are_dropped_and_logged_once() {
    let [mut server, mut client] = nodes(LinkKind::Shm);
    let answered = handle(&mut server, ANSWER, |_, message| message.payload.to_vec());
    client.recv(Some(server.address), 8);
    (0..2).for_each(|_| ask(&mut client, &server, &payload(100)).unwrap());
    client.context.request(&mut EpAddr::new(server.address), message(ANSWER, b"next")).unwrap();
    assert_eq!(next(&answered, [&mut server, &mut client]), b"next");
    assert_eq!((server.peers(), &client.done.received), (vec![client.address], &vec![]));
    log::expect(&[&client.address.to_string(), "not registered"]);
}

#[test]
fn no_handler_runs_during_close() {
    for how in crate::MODES {
        let [mut server, mut client] = nodes(LinkKind::Shm);
        let asked = handle(&mut server, ASK, |_, _| ());
        ask(&mut client, &server, &[]).unwrap();
        next(&asked, [&mut server, &mut client]);
        ask(&mut client, &server, &[]).unwrap();
        server.close(how);
        assert_eq!(asked.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}
