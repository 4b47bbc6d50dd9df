//! Connected endpoints, and their events.

use std::ffi::c_int;

use weft_client::sys::*;
use weft_client::{Endpoint, Error, Event, Info, Listener, Object};

use super::{Child, Node, Pipe, Setup, until};

/// A connected endpoint ignores the address that a call gives.
pub(crate) const PEER: fi_addr_t = FI_ADDR_UNSPEC;

impl Setup {
    /// A node of `FI_EP_MSG`. Its own endpoint can connect, and others can accept beside it.
    pub(crate) fn connected() -> Self {
        let caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
        Self { caps, ep_type: FI_EP_MSG, ..Self::with(FI_RMA) }
    }
}

impl Node {
    /// Listens on any port.
    pub(crate) fn listener(&self) -> Listener {
        self.listener_for(&self.info).expect("listening")
    }

    pub(crate) fn listener_for(&self, info: &Info) -> Result<Listener, Error> {
        let listener = Listener::open(&self.fabric, info)?;
        listener.bind(self.eq(), 0)?;
        listener.listen().map(|()| listener)
    }

    /// Starts a child with a node like this one, and gives it the listener's name.
    pub(crate) fn spawn_client(
        &self,
        listener: &Listener,
        body: impl FnOnce(Node, &[u8], Pipe),
    ) -> Child {
        let (name, setup) = (listener.name().expect("fi_getname"), self.setup);
        Child::spawn(|parent| body(setup.open(), &name, parent))
    }

    /// The next event, or the code and the data of an error. It reads no queue but the event queue.
    #[track_caller]
    pub(crate) fn next_event(&self) -> Result<Event, (c_int, Vec<u8>)> {
        let mut read = Err(Error(FI_EAGAIN));
        until("an event", || {
            read = self.eq().read(0);
            !matches!(read, Err(Error(FI_EAGAIN)))
        });
        read.map_err(|error| {
            assert_eq!(error, Error(FI_EAVAIL));
            let (entry, data) = self.eq().read_error().expect("fi_eq_readerr");
            (entry.err, data)
        })
    }

    /// The next event, which must be of this kind and concern this object.
    #[track_caller]
    pub(crate) fn expect_event(&self, kind: u32, object: &impl Object) -> Event {
        let event = self.next_event().expect("an event");
        assert_eq!((event.kind, event.fid), (kind, object.fid()));
        event
    }

    #[track_caller]
    pub(crate) fn assert_no_event(&self) {
        self.settle();
        assert_eq!(self.eq().read(0).map(|event| event.kind), Err(Error(FI_EAGAIN)));
    }

    /// Connects the node's own endpoint.
    #[track_caller]
    pub(crate) fn connect(&self, name: &[u8]) {
        self.endpoint.connect(name, &[]).expect("fi_connect");
        self.expect_event(FI_CONNECTED, &self.endpoint);
    }

    /// Opens the endpoint that can accept a request.
    #[track_caller]
    pub(crate) fn endpoint_for(&self, request: &Event) -> Endpoint {
        let info = request.info.as_ref().expect("a request");
        let endpoint = Endpoint::open(&self.domain, info).expect("fi_endpoint");
        self.adopt(&endpoint).expect("enabling");
        endpoint
    }

    /// Waits for a request, and accepts it.
    #[track_caller]
    pub(crate) fn accept(&self, listener: &Listener) -> Endpoint {
        let endpoint = self.endpoint_for(&self.expect_event(FI_CONNREQ, listener));
        endpoint.accept(&[]).expect("fi_accept");
        self.expect_event(FI_CONNECTED, &endpoint);
        endpoint
    }
}
