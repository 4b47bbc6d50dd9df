//! What a program on tokio sees.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use tokio::task::{JoinSet, spawn, yield_now};
use tokio::time::{sleep, timeout};
use weft_transport::aio::{Endpoint, Error, Filter, RegionKey, Rights};
use weft_transport::{Address, Disconnect, LinkKind};

use crate::{LINKS, SIZES, config, payload};

/// No link sends this much before its receive is known.
const LONG: usize = 3 << 20;

/// Runs `test` with two endpoints on each link, on a runtime with several threads.
fn on_each_link<F: Future<Output = ()> + Send + 'static>(test: impl Fn(Endpoint, Endpoint) -> F) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    for link in LINKS {
        runtime.block_on(async {
            let [one, other] = [(); 2].map(|()| Endpoint::open(&config(link)).unwrap());
            timeout(Duration::from_secs(60), spawn(test(one, other)))
                .await
                .expect("it hangs")
                .unwrap();
        });
    }
}

/// Starts an operation that must not end at once.
async fn start(mut future: Pin<&mut impl Future>) {
    assert!(poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx).is_pending())).await);
}

fn is_lost(error: Error, peer: Address) -> bool {
    matches!(error, Error::PeerLost { peer: it, .. } if it == peer)
}

#[test]
fn calls_of_any_size_get_their_own_replies_in_any_order() {
    on_each_link(|server, client| async move {
        let (mut calls, mut requests) = (JoinSet::new(), Vec::new());
        for (number, len) in (0..).zip([0, 3 << 20].into_iter().chain(SIZES.repeat(8))) {
            let (client, to) = (client.clone(), server.address());
            calls.spawn(async move {
                let (reply, sent) =
                    client.call(to, number, Bytes::from(payload(number, len))).await.unwrap();
                assert!(reply == sent && sent.len() == len);
            });
            requests.push(server.accept().await.unwrap());
        }
        for mut request in requests.into_iter().rev() {
            let (len, body) = (request.body_len(), request.body().await.unwrap());
            assert!(body == payload(request.method(), len));
            request.reply(body).await.unwrap();
        }
        calls.join_all().await;
    });
}

#[test]
fn a_body_need_not_be_taken_nor_a_request_answered() {
    on_each_link(|server, client| async move {
        let to = server.address();
        let calls = spawn(async move {
            let (reply, _) = client.call(to, 0, payload(0, 1 << 20)).await.unwrap();
            let failed = client.call(to, 0, payload(1, 1 << 20)).await.unwrap_err();
            assert!(
                (reply, failed.error, failed.buffer)
                    == (payload(2, 1 << 20), Error::Unanswered, payload(1, 1 << 20))
            );
        });
        server.accept().await.unwrap().reply(payload(2, 1 << 20)).await.unwrap();
        drop(server.accept().await.unwrap());
        calls.await.unwrap();
    });
}

#[test]
fn a_receive_that_loses_a_select_loses_no_message() {
    on_each_link(|receiver, sender| async move {
        let (to, messages) = (receiver.address(), || (0..).zip(SIZES.repeat(10)));
        let sender = spawn(async move {
            for (number, len) in messages() {
                sender.send(to, number, payload(number, len)).await.unwrap();
            }
            sender
        });
        for (number, len) in messages() {
            let message = loop {
                tokio::select! {
                    message = receiver.recv(Filter::ANY) => break message.unwrap(),
                    () = yield_now() => {}
                }
            };
            assert!((message.tag, message.bytes) == (number, payload(number, len)));
        }
        sender.await.unwrap();
    });
}

#[test]
fn sleeping_endpoints_wake_and_filters_choose() {
    on_each_link(|receiver, sender| async move {
        for tag in [0x10, 0x21, 0x30] {
            sleep(Duration::from_millis(5)).await;
            sender.send(receiver.address(), tag, "text").await.unwrap();
        }
        let room = Vec::<u8>::with_capacity(64);
        let place = room.as_ptr().addr();
        let message = receiver.recv_into(0x30, room).await.unwrap();
        assert_eq!((&message.bytes[..], message.bytes.as_ptr().addr()), (&b"text"[..], place));
        let odd = Filter::tag(1).ignoring(0xf0).source(sender.address());
        assert_eq!(receiver.recv(odd).await.unwrap().tag, 0x21);
        assert_eq!(receiver.recv(Filter::ANY).await.unwrap().tag, 0x10);
    });
}

#[test]
fn a_peer_that_leaves_ends_all_that_awaits_it() {
    for how in [Disconnect::Notify, Disconnect::Force] {
        on_each_link(|stays, leaves| async move {
            let (peer, mut departures) = (leaves.address(), stays.departures());
            leaves.send(stays.address(), 1, "last words").await.unwrap();
            let mut call = pin!(stays.call(peer, 0, "call"));
            let mut send = pin!(stays.send(peer, 0, vec![7; LONG]));
            let mut recv = pin!(stays.recv_into(Filter::tag(0).source(peer), vec![8]));
            leaves.send(stays.address(), 2, "").await.unwrap();
            stays.recv(2).await.unwrap();
            start(call.as_mut()).await;
            start(send.as_mut()).await;
            start(recv.as_mut()).await;
            let request = leaves.accept().await.unwrap();
            leaves.close(how).await;

            let (call, send, recv) =
                (call.await.unwrap_err(), send.await.unwrap_err(), recv.await.unwrap_err());
            assert!([call.error, send.error, recv.error].iter().all(|&it| is_lost(it, peer)));
            assert_eq!((call.buffer, send.buffer.len(), recv.buffer), ("call", LONG, vec![8]));
            let departure = departures.next().await.unwrap();
            assert_eq!(
                (departure.peer, departure.cause.is_none()),
                (peer, how == Disconnect::Notify)
            );
            assert_eq!(stays.recv(Filter::ANY.source(peer)).await.unwrap().bytes, b"last words");
            assert!(is_lost(stays.recv(Filter::ANY.source(peer)).await.unwrap_err(), peer));
            assert_eq!(request.reply("late").await.unwrap_err().error, Error::Closed);
        });
    }
}

#[test]
fn a_close_ends_its_own_futures_and_gives_their_buffers_back() {
    on_each_link(|closes, other| async move {
        let mut departures = closes.departures();
        let mut send = pin!(closes.send(other.address(), 0, vec![7; LONG]));
        let (mut recv, mut accept) = (pin!(closes.recv_into(0, vec![8])), pin!(closes.accept()));
        start(send.as_mut()).await;
        start(recv.as_mut()).await;
        start(accept.as_mut()).await;
        closes.close(Disconnect::Notify).await;
        let (send, recv) = (send.await.unwrap_err(), recv.await.unwrap_err());
        assert_eq!([send.error, recv.error, accept.await.unwrap_err()], [Error::Closed; 3]);
        assert_eq!(
            (send.buffer.len(), recv.buffer, departures.next().await),
            (LONG, vec![8], None)
        );
    });
}

#[test]
fn a_forgotten_future_holds_up_nothing_else() {
    on_each_link(|receiver, sender| async move {
        let mut send = Box::pin(sender.send(receiver.address(), 0, payload(1, LONG)));
        start(send.as_mut()).await;
        std::mem::forget(send);
        assert!(receiver.recv(0).await.unwrap().bytes == payload(1, LONG));
    });
}

#[test]
fn regions_allow_only_their_range_and_rights() {
    on_each_link(|owner, peer| async move {
        let open = owner.expose(vec![0; 1 << 20], Rights::ReadWrite);
        let sealed = owner.expose(b"sealed".into(), Rights::Read);
        let key: RegionKey = open.key().to_string().parse().unwrap();
        peer.write(key, 3, payload(1, 500_000)).await.unwrap();
        assert!(
            peer.read(key, 3, Vec::with_capacity(500_000)).await.unwrap() == payload(1, 500_000)
        );
        sealed.write(0, b"h").unwrap();
        assert_eq!(peer.read(sealed.key(), 0, vec![0; 4]).await.unwrap(), b"heal");

        let denials = [
            peer.write(sealed.key(), 0, "x").await.unwrap_err().error,
            peer.write(key, 1 << 20, "x").await.unwrap_err().error,
            peer.read(key, usize::MAX, vec![0; 2]).await.unwrap_err().error,
            sealed.read(5, &mut [0; 2]).unwrap_err(),
        ];
        assert_eq!(denials, [Error::Denied; 4]);
        assert!(open.into_bytes()[3..][..500_000] == payload(1, 500_000));
        let failed = peer.read(key, 0, vec![9]).await.unwrap_err();
        assert_eq!((failed.error, failed.buffer), (Error::Denied, vec![9]));
    });
}

#[tokio::test]
async fn addresses_and_keys_serialize_as_their_text() {
    let endpoint = Endpoint::open(&config(LinkKind::Shm)).unwrap();
    let both = (endpoint.address(), endpoint.expose(vec![], Rights::Read).key());
    let json = serde_json::to_string(&both).unwrap();
    assert_eq!(json, format!(r#"["{}","{}"]"#, both.0, both.1));
    assert_eq!(serde_json::from_str::<(Address, RegionKey)>(&json).unwrap(), both);
    for bad in ["", "127.0.0.1:1", "127.0.0.1:1/abc", "host/0123456789abcdef"] {
        assert!(bad.parse::<RegionKey>().is_err(), "{bad}");
    }
}

#[tokio::test]
async fn too_long_a_message_is_refused_and_the_next_is_not() {
    let mut limited = config(LinkKind::Shm);
    limited.max_message = 100_000;
    let [receiver, sender] = [(); 2].map(|()| Endpoint::open(&limited).unwrap());
    for (len, expected) in [(100_001, Err(Error::TooLong(100_001))), (100_000, Ok(100_000))] {
        let (sent, received) =
            tokio::join!(sender.send(receiver.address(), 0, vec![0; len]), receiver.recv(0));
        assert_eq!((sent.is_ok(), received.map(|it| it.bytes.len())), (true, expected));
    }
}

#[tokio::test]
async fn a_receiver_that_takes_nothing_holds_its_sender_back() {
    let mut small = config(LinkKind::Shm);
    small.unexpected_budget = 1 << 20;
    let [receiver, sender] = [(); 2].map(|()| Endpoint::open(&small).unwrap());
    let mut sent = 0;
    let send = |tag| {
        timeout(Duration::from_millis(200), sender.send(receiver.address(), tag, [0; 10_000]))
    };
    while send(sent).await.is_ok() {
        sent += 1;
        assert!(sent < 1000, "10 MB were accepted against a budget of 1 MiB");
    }
    for tag in 0..=sent {
        assert_eq!(receiver.recv(Filter::ANY).await.unwrap().tag, tag);
    }
}

#[tokio::test]
async fn a_call_ends_if_its_server_restarts_unseen() {
    let (client, mut driver) = Endpoint::with_driver(&config(LinkKind::Shm)).unwrap();
    // On an address of its own, no other test can take the port between its two lives.
    let mut same = config(LinkKind::Shm);
    same.listen.set_ip([127, 0, 1, 4].into());
    let server = Endpoint::open(&same).unwrap();
    let mut call = pin!(client.call(server.address(), 0, ""));
    start(call.as_mut()).await;
    let _request = server.accept().await.unwrap();
    server.blocking_close(Disconnect::Force);

    same.listen = server.address().into();
    let restarted = Endpoint::open(&same).unwrap();
    restarted.send(client.address(), 0, "again").await.unwrap();
    spawn(async move {
        while driver.turn(std::task::Waker::noop()).is_some() {
            yield_now().await;
        }
    });
    let failed = timeout(Duration::from_secs(60), call).await.expect("it hangs").unwrap_err();
    assert!(is_lost(failed.error, server.address()));
    assert_eq!(client.recv(0).await.unwrap().bytes, b"again");
}

/// The driver is spinning on another thread when the handle goes.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn dropping_the_last_handle_closes_before_it_returns() {
    let (receiver, mut same) =
        (Endpoint::open(&config(LinkKind::Shm)).unwrap(), config(LinkKind::Shm));
    same.listen.set_ip([127, 0, 1, 3].into());
    for _ in 0..50 {
        let sender = Endpoint::open(&same).unwrap();
        same.listen = sender.address().into();
        sender.send(receiver.address(), 0, "last words").await.unwrap();
    }
}
