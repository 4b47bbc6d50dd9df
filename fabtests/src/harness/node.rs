//! An endpoint that keeps account of its operations.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::rc::Weak;
use std::time::Duration;

use weft_client::sys::*;
use weft_client::{Counter, Endpoint, Error, EventQueue, Mr, Object, Result, Stack, Waitable};

use super::{Deadline, Done, Log, Pipe, Setup, Ticket, assert_sleeps, patience, readable, until};

/// The tag of [`Node::mark`].
const MARK: u64 = 0x6d61_726b;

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
    /// Closes before the buffers are freed. Only a node that is ending has none.
    stack: Option<Stack>,
    /// One for each of [`Setup::counters`].
    pub(crate) counters: Vec<Counter>,
    /// Connected endpoints are bound to this, and not to the vector.
    pub(super) eq: Option<EventQueue>,
    pub(super) setup: Setup,
    /// The operations that have not ended, by context.
    pub(super) pending: RefCell<HashMap<usize, Ticket>>,
    /// Entries of RMA and atomics that have no context: a peer's data, or a failed inject.
    unsolicited: RefCell<VecDeque<Done>>,
    pub(super) device_regions: RefCell<Vec<Weak<RefCell<Option<Mr>>>>>,
}

impl Node {
    pub(super) fn new(stack: Stack, setup: Setup) -> Self {
        let (counters, eq, pending, unsolicited, device_regions) = Default::default();
        Self { stack: Some(stack), counters, eq, setup, pending, unsolicited, device_regions }
    }

    /// Binds an endpoint of this domain as the node's own is bound, and enables it.
    pub(crate) fn adopt(&self, endpoint: &Endpoint) -> Result {
        match &self.eq {
            Some(eq) => endpoint.bind(eq, 0),
            None => endpoint.bind(&self.av, 0),
        }?;
        endpoint.bind(&self.cq, FI_TRANSMIT | FI_RECV | self.setup.bind_flags)?;
        endpoint.enable()
    }

    /// Opens and enables another endpoint on the node's vector, which reports to these queues.
    #[track_caller]
    pub(crate) fn sibling(&self, sends: &impl Object, receives: &impl Object) -> Endpoint {
        let endpoint = Endpoint::open(&self.domain, &self.info).expect("fi_endpoint");
        endpoint.bind(&self.av, 0).expect("binding the vector");
        endpoint.bind(sends, FI_TRANSMIT).and(endpoint.bind(receives, FI_RECV)).expect("binding");
        endpoint.enable().map(|()| endpoint).expect("fi_enable")
    }

    pub(crate) fn eq(&self) -> &EventQueue {
        self.eq.as_ref().expect("the node is of FI_EP_MSG")
    }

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
        self.collect(None);
    }

    /// Reads the completion queue once, blocking for up to `limit` if there is one.
    #[track_caller]
    fn collect(&self, limit: Option<Duration>) {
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
                let (failure, error_data) = self.cq.read_error_data().expect("fi_cq_readerr");
                let fi_cq_err_entry { op_context, flags, len, buf, data, tag, .. } = failure;
                let entry = fi_cq_tagged_entry { op_context, flags, len, buf, data, tag };
                assert!(failure.err != 0, "an error entry has no error");
                let (error, overflow) = (failure.err.abs(), failure.olen);
                self.record(&entry, Done { error, overflow, error_data, ..Done::of(&entry) });
            }
            Err(Error(FI_EAGAIN)) => {}
            Err(error) => panic!("fi_cq_readfrom: {error}"),
        }
    }

    /// Hands an entry to its operation.
    #[track_caller]
    fn record(&self, entry: &fi_cq_tagged_entry, done: Done) {
        let context = entry.op_context as usize;
        if context == 0 && entry.flags & (FI_RMA | FI_ATOMIC) != 0 {
            return self.unsolicited.borrow_mut().push_back(done);
        }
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

    /// The next entry that belongs to no posted operation.
    #[track_caller]
    pub(crate) fn unsolicited(&self) -> Done {
        self.until("an unsolicited entry", || !self.unsolicited.borrow().is_empty());
        self.unsolicited.borrow_mut().pop_front().expect("an entry")
    }

    /// As [`Node::outcome`], by `fi_cq_sread`. A wakeup that is missed fails the case.
    #[track_caller]
    pub(crate) fn block(&self, ticket: &Ticket) -> Done {
        let deadline = Deadline::start();
        while !ticket.is_done() {
            self.collect(Some(patience()));
            deadline.check("a wakeup");
        }
        ticket.take()
    }

    /// Checks that an `fi_cq_sread` with nothing to do leaves the processor alone.
    #[track_caller]
    pub(crate) fn assert_sleeps(&self) {
        let mut entries = [Default::default()];
        assert_sleeps(|nap| assert_eq!(self.cq.sread(&mut entries, nap), Err(Error(FI_EAGAIN))));
    }

    /// Waits as an event loop does, until `poll` finds it done. Returns how often it was woken.
    #[track_caller]
    pub(crate) fn wait_by_descriptor(
        &self,
        object: &impl Waitable,
        mut poll: impl FnMut() -> bool,
    ) -> usize {
        let (deadline, mut wakeups) = (Deadline::start(), 0);
        while !poll() {
            match self.fabric.trywait(object) {
                Ok(()) => {
                    assert!(readable(object.wait_fd().unwrap(), patience()), "a wakeup was missed");
                    wakeups += 1;
                }
                Err(error) => assert_eq!(error, Error(FI_EAGAIN)),
            }
            deadline.check("an event");
        }
        wakeups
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
    pub(crate) fn close(mut self) {
        assert!(self.unsolicited.borrow().is_empty(), "unexpected: {:?}", self.unsolicited);
        self.close_objects().expect("closing");
    }

    /// Closes every object, in less time than counts as a hang.
    #[track_caller]
    pub(crate) fn close_promptly(self) {
        let deadline = Deadline::start();
        self.close();
        deadline.check("close");
    }

    fn close_objects(&mut self) -> Result {
        let Some(Stack { endpoint, cq, av, domain, fabric, .. }) = self.stack.take() else {
            return Ok(());
        };
        endpoint.close()?;
        self.device_regions.take().iter().filter_map(Weak::upgrade).for_each(|it| _ = it.take());
        self.counters.drain(..).try_for_each(Counter::close)?;
        self.eq.take().map(EventQueue::close).transpose()?;
        cq.close()?;
        av.close()?;
        domain.close()?;
        Ok(fabric.close()?)
    }

    /// Closes every object, and returns what that logged.
    #[track_caller]
    pub(crate) fn close_logged(self) -> Log {
        Log::of(|| self.close()).1
    }

    /// Gives up the objects, and the operations whose buffers must outlive the endpoint.
    pub(crate) fn into_parts(mut self) -> (Stack, Vec<Ticket>) {
        (self.stack.take().expect("a stack"), self.pending.take().into_values().collect())
    }
}

impl Deref for Node {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        self.stack.as_ref().expect("a stack")
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.close_objects();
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
