//! Futures are dropped at every point of a transfer, while peers close and die.
//!
//! One thread runs a hub and its peers. The seed chooses each step: a driver's turn, a poll, a new
//! operation, a drop or a departure. A future is polled only once it is woken, so a lost wake-up
//! is a hang.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use fastrand::Rng;
use weft_transport::aio::{Driver, Endpoint, Error, Filter, Region, Rights};
use weft_transport::{Address, Disconnect, LinkKind};

use crate::{LINKS, SIZES, config, payload};

const SEEDS: u64 = 60;
const STEPS: usize = 600;
const PEERS: usize = 3;
const REGION: usize = 300_000;

/// A buffer that is counted while it lives.
struct Counted(Vec<u8>, #[allow(dead_code, reason = "it is held")] Arc<()>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// A send, a call or a remote access: it ends if messages and requests are taken.
    Finite,
    /// The hub's, from anyone or from one peer.
    Receive(Option<Address>),
    /// The next request of the endpoint at this address.
    Serve(Address),
}

struct Task {
    kind: Kind,
    future: Pin<Box<dyn Future<Output = ()>>>,
    woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// What has become of the messages to the hub, by number.
#[derive(Default)]
struct Books {
    started: BTreeMap<u64, Address>,
    sent: BTreeSet<u64>,
    received: Vec<(Address, u64)>,
    served: BTreeSet<u64>,
    left: BTreeSet<String>,
    replies: usize,
}

impl Books {
    #[track_caller]
    fn assert_explains(&self, error: Error, me: Address) {
        let has_left = |it: Address| self.left.contains(&it.to_string());
        let explained = match error {
            Error::PeerLost { peer, .. } => has_left(peer),
            _ => error == Error::Closed && has_left(me),
        };
        assert!(explained, "{me}: {error}");
    }
}

struct World {
    rng: Rng,
    link: LinkKind,
    /// The first is the hub, which stays.
    nodes: Vec<(Endpoint, Driver)>,
    gone: Vec<Endpoint>,
    region: Region,
    tasks: Vec<Task>,
    books: Rc<RefCell<Books>>,
    buffers: Arc<()>,
    numbers: u64,
    /// With one receive at a time, each peer's messages must come in order.
    one_receiver: bool,
}

impl World {
    fn new(seed: u64, link: LinkKind) -> Self {
        let nodes = vec![Self::node(link, 0)];
        let region = nodes[0].0.expose(payload(0, REGION), Rights::ReadWrite);
        let (gone, tasks, books, buffers, numbers) = Default::default();
        let (rng, one_receiver) = (Rng::with_seed(seed), seed.is_multiple_of(2));
        let mut world =
            Self { rng, link, nodes, gone, region, tasks, books, buffers, numbers, one_receiver };
        (0..PEERS).for_each(|_| world.join());
        world
    }

    /// Each has an IP address of its own, so that none is taken for another that has left.
    fn node(link: LinkKind, index: usize) -> (Endpoint, Driver) {
        let mut config = config(link);
        config.listen.set_ip([127, 0, 1, index as u8 + 1].into());
        config.close_timeout = Duration::from_millis(10);
        Endpoint::with_driver(&config).unwrap()
    }

    fn join(&mut self) {
        self.nodes.push(Self::node(self.link, self.nodes.len() + self.gone.len()));
    }

    fn leave(&mut self) {
        let (endpoint, _) = &self.nodes[self.rng.usize(1..self.nodes.len())];
        let (endpoint, how) =
            (endpoint.clone(), [Disconnect::Notify, Disconnect::Force][self.rng.usize(..2)]);
        self.books.borrow_mut().left.insert(endpoint.address().to_string());
        endpoint.blocking_close(how);
        self.nodes.retain(|it| it.0.address() != endpoint.address());
        self.gone.push(endpoint);
        self.join();
    }

    fn spawn(&mut self, kind: Kind, future: impl Future<Output = ()> + 'static) {
        self.tasks.push(Task {
            kind,
            future: Box::pin(future),
            woken: Arc::new(Flag(true.into())),
        });
        self.poll(self.tasks.len() - 1);
    }

    fn poll(&mut self, index: usize) {
        let Task { future, woken, .. } = &mut self.tasks[index];
        let waker = Waker::from(woken.clone());
        if woken.0.swap(false, Relaxed)
            && future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready()
        {
            self.tasks.remove(index);
        }
    }

    fn buffer(&mut self) -> (u64, Counted) {
        self.numbers += 1;
        let len = SIZES[self.rng.usize(..SIZES.len())];
        (self.numbers, Counted(payload(self.numbers, len), self.buffers.clone()))
    }

    fn peer(&mut self) -> Endpoint {
        self.nodes[self.rng.usize(1..self.nodes.len())].0.clone()
    }

    fn send(&mut self) {
        let (peer, hub, books) = (self.peer(), self.nodes[0].0.address(), self.books.clone());
        let (number, buffer) = self.buffer();
        books.borrow_mut().started.insert(number, peer.address());
        self.spawn(Kind::Finite, async move {
            let back = match peer.send(hub, number, buffer).await {
                Ok(buffer) => (books.borrow_mut().sent.insert(number), buffer).1,
                Err(failed) => {
                    (books.borrow().assert_explains(failed.error, peer.address()), failed.buffer).1
                }
            };
            assert_eq!(number_of(&back.0), number);
        });
    }

    fn receive(&mut self, source: Option<Address>) {
        if self.one_receiver && self.tasks.iter().any(|it| matches!(it.kind, Kind::Receive(_))) {
            return;
        }
        let (hub, books, room) =
            (self.nodes[0].0.clone(), self.books.clone(), vec![1; self.rng.usize(..3) * 600]);
        self.spawn(Kind::Receive(source), async move {
            match hub.recv_into(source.map_or(Filter::ANY, |it| Filter::ANY.source(it)), room).await
            {
                Ok(message) => {
                    assert_eq!(number_of(&message.bytes), message.tag);
                    assert!(source.is_none_or(|it| it == message.source));
                    books.borrow_mut().received.push((message.source, message.tag));
                }
                Err(failed) => books.borrow().assert_explains(failed.error, hub.address()),
            }
        });
    }

    fn call(&mut self) {
        let mut pair = [self.peer(), self.nodes[0].0.clone()];
        self.rng.shuffle(&mut pair);
        let ([from, to], books, (number, buffer)) = (pair, self.books.clone(), self.buffer());
        self.spawn(Kind::Finite, async move {
            match from.call(to.address(), number, buffer).await {
                Ok((reply, buffer)) => {
                    assert!(reply == buffer.0);
                    books.borrow_mut().replies += 1;
                }
                // A task that serves may be dropped, but only one that got this request can tell so.
                Err(it) if it.error == Error::Unanswered => {
                    assert!(books.borrow().served.contains(&number))
                }
                Err(failed) => books.borrow().assert_explains(failed.error, from.address()),
            }
        });
    }

    fn serve(&mut self, node: usize) {
        let (server, books, count) =
            (self.nodes[node].0.clone(), self.books.clone(), self.buffers.clone());
        self.spawn(Kind::Serve(server.address()), async move {
            let served = async {
                let mut request = server.accept().await?;
                assert!(books.borrow_mut().served.insert(request.method()), "a request came twice");
                let body = request.body().await?;
                assert_eq!(number_of(&body), request.method());
                Ok(request.reply(Counted(body, count)).await.map(drop)?)
            };
            served
                .await
                .unwrap_or_else(|error| books.borrow().assert_explains(error, server.address()));
        });
    }

    /// Writes put back what the region has, so every read knows what to expect.
    fn access(&mut self) {
        let (peer, key, books) = (self.peer(), self.region.key(), self.books.clone());
        let bytes = payload(0, SIZES[self.rng.usize(..SIZES.len())]);
        let (writes, bytes) = (self.rng.bool(), Counted(bytes, self.buffers.clone()));
        self.spawn(Kind::Finite, async move {
            let len = bytes.0.len();
            let result = match writes {
                true => peer
                    .write(key, 0, bytes)
                    .await
                    .map(drop)
                    .map_err(|it| (it.error, it.buffer.0.len())),
                false => match peer.read(key, 0, vec![1; len]).await {
                    Ok(read) => {
                        assert!(read == bytes.0);
                        Ok(())
                    }
                    Err(failed) => Err((failed.error, failed.buffer.len())),
                },
            };
            if let Err((error, returned)) = result {
                books.borrow().assert_explains(error, peer.address());
                assert_eq!(returned, len);
            }
        });
    }

    fn step(&mut self) {
        let (node, task) =
            (self.rng.usize(..self.nodes.len()), self.rng.choice(0..self.tasks.len()));
        match (self.rng.u32(..100), task) {
            (..35, _) => _ = self.nodes[node].1.turn(Waker::noop()),
            (..60, Some(task)) => self.poll(task),
            (..70, Some(task)) => _ = self.tasks.remove(task),
            (..78, _) => self.send(),
            (..83, _) => self.receive(None),
            (..86, _) => {
                let source = self.peer().address();
                self.receive(Some(source));
            }
            (..91, _) => self.call(),
            (..96, _) => self.serve(node),
            (..99, _) => self.access(),
            _ => self.leave(),
        }
    }

    /// The messages that must arrive: all of a peer that stayed, and over shared memory all that
    /// completed. A network may lose what a closed socket had yet to send.
    fn missing(&self) -> Vec<u64> {
        let books = self.books.borrow();
        let received: BTreeSet<_> = books.received.iter().map(|it| it.1).collect();
        let is_owed = |(number, from): &(&u64, &Address)| {
            !books.left.contains(&from.to_string())
                || self.link == LinkKind::Shm && books.sent.contains(number)
        };
        books
            .started
            .iter()
            .filter(is_owed)
            .map(|it| *it.0)
            .filter(|it| !received.contains(it))
            .collect()
    }

    /// Takes all messages and requests, until only the tasks that wait for more of those are left.
    fn settle(&mut self) {
        let stays = |books: &Books, it: Address| !books.left.contains(&it.to_string());
        let deadline = Instant::now() + Duration::from_secs(60);
        self.tasks.retain(
            |it| !matches!(it.kind, Kind::Receive(Some(it)) if stays(&self.books.borrow(), it)),
        );
        loop {
            for node in 0..self.nodes.len() {
                self.nodes[node].1.turn(Waker::noop());
                if !self.tasks.iter().any(|it| it.kind == Kind::Serve(self.nodes[node].0.address()))
                {
                    self.serve(node);
                }
            }
            if !self.tasks.iter().any(|it| it.kind == Kind::Receive(None)) {
                self.receive(None);
            }
            (0..self.tasks.len()).rev().for_each(|task| self.poll(task));
            let waits_for_more = |task: &Task| match task.kind {
                Kind::Serve(at) => stays(&self.books.borrow(), at),
                kind => kind == Kind::Receive(None),
            };
            if self.tasks.iter().all(waits_for_more) && self.missing().is_empty() {
                self.tasks.clear();
                let endpoints = self.nodes.iter().map(|it| &it.0).chain(&self.gone);
                if endpoints.map(Endpoint::operations).sum::<usize>() == 0 {
                    return;
                }
            }
            let kinds = self.tasks.iter().map(|it| it.kind);
            assert!(
                Instant::now() < deadline,
                "{:?} hang, and {:?} are lost",
                kinds.collect::<Vec<_>>(),
                self.missing()
            );
        }
    }

    fn audit(&self) {
        assert_eq!(Arc::strong_count(&self.buffers), 1, "a buffer has leaked");
        let (books, mut seen) = (self.books.borrow(), BTreeSet::new());
        for (at, &(source, number)) in books.received.iter().enumerate() {
            assert!(books.started[&number] == source && seen.insert(number), "{number} came twice");
            let overtook = |earlier: &(Address, u64)| earlier.0 == source && earlier.1 > number;
            assert!(
                !self.one_receiver || !books.received[..at].iter().any(overtook),
                "{number} was overtaken"
            );
        }
    }
}

/// The number of a payload, which must be whole.
#[track_caller]
fn number_of(bytes: &[u8]) -> u64 {
    let number = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    assert!(SIZES.contains(&bytes.len()) && bytes == payload(number, bytes.len()));
    number
}

/// `WEFT_SIM_SCHEDULES` sets the number of seeds.
#[test]
fn nothing_is_lost_doubled_or_leaked() {
    let seeds = std::env::var("WEFT_SIM_SCHEDULES").map_or(SEEDS, |it| it.parse().unwrap());
    for link in LINKS {
        let (mut messages, mut replies) = (0, 0);
        for seed in 0..seeds {
            println!("{link}, seed {seed}");
            let mut world = World::new(seed, link);
            (0..STEPS).for_each(|_| world.step());
            world.settle();
            world.audit();
            messages += world.books.borrow().received.len() as u64;
            replies += world.books.borrow().replies as u64;
        }
        assert!(messages > seeds && replies > seeds, "{messages} messages, {replies} replies");
    }
}
