//! A handler that learns its sources, and each way of closing.
//!
//! A server is told no address. Its handler learns those of two clients, one of which then closes
//! by notice, and the other by force. All three contexts live in one thread.

use std::net::Ipv4Addr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use weft_transport::{
    ActiveMessage, Address, Completions, Config, Disconnect, Envelope, EpAddr, Error, Queue,
    Selector,
};

type Context = weft_transport::Context<Vec<u8>, Vec<u8>>;

/// The index of the server's handler.
const HELLO: u8 = 0;

/// What a context has been told.
#[derive(Default)]
struct Events {
    departures: Vec<(Address, Option<Error>)>,
    failed_receives: Vec<Error>,
}

impl Completions<Vec<u8>, Vec<u8>> for Events {
    fn sent(&mut self, _: Vec<u8>, _: Result<(), Error>) {}

    fn received(&mut self, _: Vec<u8>, result: Result<&Envelope, Error>) {
        self.failed_receives.extend(result.err());
    }

    fn departed(&mut self, peer: Address, cause: Option<Error>) {
        self.departures.push((peer, cause));
    }
}

fn main() -> Result<(), Error> {
    let config = Config::new(Ipv4Addr::LOCALHOST.into());
    let (mut server, mut events) = (Context::open(&config)?, Events::default());
    let (learn, learnt) = mpsc::channel();
    server.register(HELLO, move |token, message| {
        println!("{} says {}", token.source(), message.payload.escape_ascii());
        learn.send(token.source()).expect("main outlives the server");
    });

    for how in [Disconnect::Notify, Disconnect::Force] {
        // The first message connects. Over shared memory, it need not wait for the server.
        let mut client = Context::open(&config)?;
        let hello = ActiveMessage { handler: HELLO, args: [0; 2], payload: b"hello" };
        client.request(&mut EpAddr::new(server.address()), hello)?;

        let source = until(&mut server, &mut events, |_| learnt.try_recv().ok());
        assert_eq!(source, client.address());
        assert_eq!(server.peers().addresses(), [source]);

        // A receive that only this client could meet.
        let selector = Selector { queue: Queue::Tagged, tag: 7, ignore: 0, source: Some(source) };
        server.recv(selector, vec![0; 8], &mut events);

        // Neither way waits for the server, which is not even polling now.
        client.close(how);
        let departure = until(&mut server, &mut events, |events| events.departures.pop());
        assert_eq!(server.peers().addresses(), []);
        match how {
            Disconnect::Notify => {
                assert_eq!(departure, (source, None));
                assert!(server.cancel(|_| true).is_some());
                println!("{source} left by notice, and the receive stayed posted");
            }
            Disconnect::Force => {
                assert_eq!(departure, (source, Some(Error::Reset)));
                assert_eq!(events.failed_receives, [Error::Reset]);
                println!("{source} left by force, and the receive failed: {}", Error::Reset);
            }
        }
    }
    server.close(Disconnect::Notify);
    Ok(())
}

/// Makes progress until `found` gives something.
fn until<T>(
    context: &mut Context,
    events: &mut Events,
    mut found: impl FnMut(&mut Events) -> Option<T>,
) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        context.progress(events);
        if let Some(value) = found(events) {
            return value;
        }
        assert!(Instant::now() < deadline, "nothing happened");
    }
}

#[test]
fn it_runs() -> Result<(), Error> {
    main()
}
