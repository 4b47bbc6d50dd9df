//! Buffers come back, and say whose they are.

use std::net::Ipv4Addr;

use weft_transport::*;

type Numbered = Tracked<Vec<u8>, usize>;

#[derive(Default)]
struct Done {
    sent: Vec<(usize, Result<(), Error>)>,
    received: Vec<(usize, Vec<u8>)>,
}

impl Completions<Numbered, Numbered> for Done {
    fn sent(&mut self, buffer: Numbered, result: Result<(), Error>) {
        self.sent.push((buffer.token, result));
    }

    fn received(&mut self, Tracked { buffer, token }: Numbered, result: Result<&Envelope, Error>) {
        self.received.push((token, buffer[..result.unwrap().len].into()));
    }
}

const LABEL: Label = Label { queue: Queue::Tagged, tag: 0, data: None };

fn open() -> Context<Numbered, Numbered> {
    let mut config = Config::new(Ipv4Addr::LOCALHOST.into());
    config.links = vec![LinkKind::Shm];
    Context::open(&config).unwrap()
}

#[test]
fn a_full_backlog_gives_the_buffer_back() {
    let (mut sender, idle, done) = (open(), open(), &mut Done::default());
    let to = &mut EpAddr::new(idle.address());
    let numbered = |token| Tracked { buffer: Vec::new(), token };
    let mut post = |token| sender.post_send(to, LABEL, numbered(token), Level::Inject, done).err();
    let (token, rejected) = (0..1 << 17).find_map(|token| Some((token, post(token)?))).unwrap();
    assert_eq!((rejected.error, rejected.buffer.token), (Error::Busy, token));

    let read = Rma::Read { buffer: numbered(7) };
    let rejected = sender.post_rma(to, Target { key: 0, offset: 0 }, read, done).unwrap_err();
    assert!(
        matches!(rejected, Rejected { error: Error::Busy, buffer: Rma::Read { buffer } } if buffer.token == 7)
    );
}

#[test]
fn an_empty_vector_receives_into_its_capacity() {
    for len in [8, 1000, 100_000] {
        let (mut sender, mut receiver, done) = (open(), open(), &mut Done::default());
        let selector = Selector { queue: Queue::Tagged, tag: 0, ignore: 0, source: None };
        receiver.recv(selector, Tracked { buffer: Vec::with_capacity(len), token: 1 }, done);
        let (to, message) =
            (&mut EpAddr::new(receiver.address()), Tracked { buffer: vec![9; len], token: 2 });
        sender.post_send(to, LABEL, message, Level::Inject, done).unwrap();
        let ended = (0..10_000_000).any(|_| {
            sender.progress(done);
            receiver.progress(done);
            done.sent.len() + done.received.len() == 2
        });
        assert!(ended);
        assert_eq!((&done.sent, &done.received), (&vec![(2, Ok(()))], &vec![(1, vec![9; len])]));
    }
}
