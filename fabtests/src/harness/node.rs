//! An endpoint that keeps account of its operations.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{c_int, c_uint};
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::time::Duration;

use weft_client::sys::*;
use weft_client::{Error, Info, Object, Query, Stack};

use super::operation::{Done, Post, Ticket};
use super::{Deadline, Log, Pipe, patience, target, until, usage};

/// The tag of [`Node::mark`].
const MARK: u64 = 0x6d61_726b;

/// How to open a [`Node`].
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) caps: u64,
    pub(crate) threading: c_uint,
    pub(crate) av_type: c_uint,
    /// The default flags of sends and receives.
    pub(crate) op_flags: u64,
    /// Flags for binding the queue, besides both directions.
    pub(crate) bind_flags: u64,
    pub(crate) cq_size: usize,
    pub(crate) wait_obj: c_uint,
    pub(crate) listen: Option<SocketAddr>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            caps: target().caps,
            threading: FI_THREAD_DOMAIN,
            av_type: FI_AV_TABLE,
            op_flags: 0,
            bind_flags: 0,
            cq_size: 0,
            wait_obj: FI_WAIT_NONE,
            listen: None,
        }
    }
}

impl Setup {
    #[track_caller]
    pub(crate) fn info(self) -> Info {
        let mut hints = target().hints(self.caps);
        hints.domain_mut().threading = self.threading;
        hints.domain_mut().av_type = self.av_type;
        hints.tx_mut().msg_order = FI_ORDER_SAS;
        hints.rx_mut().msg_order = FI_ORDER_SAS;
        hints.tx_mut().op_flags = self.op_flags;
        hints.rx_mut().op_flags = self.op_flags & FI_COMPLETION;
        let Some(address) = self.listen else { return hints.query().get().expect("fi_getinfo") };
        let (node, service) = (address.ip().to_string(), address.port().to_string());
        let (node, service) = (Some(&*node), Some(&*service));
        Query { node, service, flags: FI_SOURCE, ..hints.query() }.get().expect("fi_getinfo")
    }

    pub(crate) fn try_open(self) -> Result<Node, Error> {
        let cq = fi_cq_attr { size: self.cq_size, wait_obj: self.wait_obj, ..Default::default() };
        let stack = Stack::open_with(self.info(), cq, FI_TRANSMIT | FI_RECV | self.bind_flags)?;
        Ok(Node { stack, setup: self, pending: RefCell::default() })
    }

    #[track_caller]
    pub(crate) fn open(self) -> Node {
        self.try_open().expect("opening an endpoint")
    }
}

/// How weft's close leaves its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disconnect {
    Force = 0,
    Notify = 1,
}

impl Disconnect {
    pub(crate) const BOTH: [Self; 2] = [Self::Notify, Self::Force];

    /// `FI_WEFT_VAL_DISCONNECT`.
    pub(crate) const NAME: c_int = (0x3ef << 16) | (1 << 31) | 1;
}

/// An endpoint that owns the buffers of its operations, and panics if one ends twice.
pub(crate) struct Node {
    /// Closes before the buffers are freed.
    stack: Stack,
    pub(super) setup: Setup,
    /// The operations that have not ended, by context.
    pub(super) pending: RefCell<HashMap<usize, Ticket>>,
}

impl Node {
    #[track_caller]
    pub(crate) fn open() -> Self {
        Setup::default().open()
    }

    pub(crate) fn name(&self) -> Vec<u8> {
        self.endpoint.name().expect("fi_getname")
    }

    #[track_caller]
    pub(crate) fn insert(&self, name: &[u8]) -> fi_addr_t {
        self.av.insert(name).expect("fi_av_insert")
    }

    pub(crate) fn set_disconnect(&self, mode: Disconnect) {
        // SAFETY: the value is an int.
        unsafe { self.domain.set_val(Disconnect::NAME, mode as c_int) }.expect("fi_set_val");
    }

    /// Starts to describe an untagged send.
    pub(crate) fn send<'a>(&'a self, dest: fi_addr_t, payload: &'a [u8]) -> Post<'a> {
        Post::send(self, dest, payload)
    }

    /// Starts to describe an untagged receive from anyone.
    pub(crate) fn recv(&self, len: usize) -> Post<'_> {
        Post::recv(self, len)
    }

    /// Sends a message that follows all earlier ones to `dest`.
    #[track_caller]
    pub(crate) fn mark(&self, dest: fi_addr_t) {
        self.send(dest, &[]).tag(MARK).done();
    }

    /// Waits for a mark. What its sender sent before has then arrived.
    #[track_caller]
    pub(crate) fn await_mark(&self) {
        self.recv(0).tag(MARK).done();
    }

    /// Reads the completion queue once.
    #[track_caller]
    pub(crate) fn progress(&self) {
        self.read(None);
    }

    /// Reads the completion queue once, blocking for up to `limit` if there is one.
    #[track_caller]
    fn read(&self, limit: Option<Duration>) {
        let mut entries = [fi_cq_tagged_entry::default(); 32];
        let mut sources = [FI_ADDR_NOTAVAIL; 32];
        let result = match limit {
            Some(limit) => {
                self.cq.sread_from(&mut entries, &mut sources, limit.as_millis() as c_int)
            }
            None => self.cq.read_from(&mut entries, &mut sources),
        };
        match result {
            Ok(count) => {
                for (entry, source) in entries[..count].iter().zip(sources) {
                    self.record(entry, Done { source, ..Done::of(entry) });
                }
            }
            Err(Error(FI_EAVAIL)) => {
                let failure = self.cq.read_error().expect("fi_cq_readerr");
                let fi_cq_err_entry { op_context, flags, len, buf, data, tag, .. } = failure;
                let entry = fi_cq_tagged_entry { op_context, flags, len, buf, data, tag };
                assert!(failure.err != 0, "an error entry has no error");
                let (error, overflow) = (failure.err.abs(), failure.olen);
                self.record(&entry, Done { error, overflow, ..Done::of(&entry) });
            }
            Err(Error(FI_EAGAIN)) => {}
            Err(error) => panic!("fi_cq_readfrom: {error}"),
        }
    }

    /// Hands an entry to its operation.
    #[track_caller]
    fn record(&self, entry: &fi_cq_tagged_entry, done: Done) {
        let context = entry.op_context as usize;
        let mut pending = self.pending.borrow_mut();
        let Some(ticket) = pending.get(&context) else {
            panic!("no operation awaits {entry:?}, with error {}", done.error);
        };
        if ticket.record(entry, done) {
            pending.remove(&context);
        }
    }

    /// Makes progress until `done` holds.
    #[track_caller]
    pub(crate) fn until(&self, awaited: &str, mut done: impl FnMut() -> bool) {
        until(awaited, || {
            done() || {
                self.progress();
                done()
            }
        });
    }

    /// Makes progress for long enough that an entry which is due would show.
    #[track_caller]
    pub(crate) fn settle(&self) {
        for _ in 0..20 {
            (0..100).for_each(|_| self.progress());
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    /// The operation's next entry, of success or failure.
    #[track_caller]
    pub(crate) fn outcome(&self, ticket: &Ticket) -> Done {
        self.until("a completion", || ticket.is_done());
        ticket.take()
    }

    /// As [`Node::outcome`], by `fi_cq_sread`. A wakeup that is missed fails the case.
    #[track_caller]
    pub(crate) fn block(&self, ticket: &Ticket) -> Done {
        let deadline = Deadline::start();
        while !ticket.is_done() {
            self.read(Some(patience()));
            deadline.check("a wakeup");
        }
        ticket.take()
    }

    /// Checks that an `fi_cq_sread` with nothing to do leaves the processor alone.
    #[track_caller]
    pub(crate) fn assert_sleeps(&self) {
        let (nap, before) = (patience() / 60, usage::cpu_time());
        assert_eq!(
            self.cq.sread(&mut [Default::default()], nap.as_millis() as _),
            Err(Error(FI_EAGAIN))
        );
        let used = usage::cpu_time() - before;
        assert!(used < nap / 20, "a sleep of {nap:?} used the processor for {used:?}");
    }

    /// The operation's next entry, which must be of success.
    #[track_caller]
    pub(crate) fn wait(&self, ticket: &Ticket) -> Done {
        let done = self.outcome(ticket);
        assert!(done.error == 0, "the operation failed: {}", Error(done.error));
        done
    }

    #[track_caller]
    pub(crate) fn wait_all(&self, tickets: &[Ticket]) {
        for ticket in tickets {
            self.wait(ticket);
        }
    }

    /// As [`Pipe::recv`], making progress.
    #[track_caller]
    pub(crate) fn listen(&self, pipe: &Pipe) -> Vec<u8> {
        self.until("the other process", || pipe.is_ready());
        pipe.recv()
    }

    /// As [`Pipe::barrier`], making progress.
    #[track_caller]
    pub(crate) fn barrier(&self, pipe: &Pipe) {
        pipe.send(&[]);
        self.listen(pipe);
    }

    /// Closes every object.
    #[track_caller]
    pub(crate) fn close(self) {
        self.stack.close().expect("closing");
    }

    /// Closes every object, and returns what that logged.
    #[track_caller]
    pub(crate) fn close_logged(self) -> Log {
        Log::of(|| self.close()).1
    }

    /// Gives up the objects, and the operations whose buffers must outlive the endpoint.
    pub(crate) fn into_parts(self) -> (Stack, Vec<Ticket>) {
        (self.stack, self.pending.into_inner().into_values().collect())
    }
}

impl Deref for Node {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

/// Reads a name that is a `sockaddr`.
pub(crate) fn socket_address(name: &[u8]) -> SocketAddr {
    let ip: IpAddr = match c_int::from(u16::from_ne_bytes([name[0], name[1]])) {
        libc::AF_INET => <[u8; 4]>::try_from(&name[4..8]).unwrap().into(),
        libc::AF_INET6 => <[u8; 16]>::try_from(&name[8..24]).unwrap().into(),
        family => panic!("the name is of address family {family}"),
    };
    SocketAddr::new(ip, u16::from_be_bytes([name[2], name[3]]))
}
