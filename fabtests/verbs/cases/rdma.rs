//! Registrations, and the reads and writes that need no call of the target's.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{self, null_mut};

use weft_client::Object;

use crate::harness::*;
use crate::machine::*;

cases! {
    a_long_write_and_read_reach_a_stopped_target,
    counters_and_data_follow_the_bytes,
    a_wrong_key_or_range_fails_alone,
    a_closed_region_is_not_reached_by_its_old_window,
    a_region_closes_under_the_device,
    a_refresh_fails_no_access,
    regions_are_pinned_only_if_their_program_allows_it,
    a_closed_endpoint_is_not_reached,
    a_registered_buffer_is_registered_once,
    so_it_is_in_a_list_of_one [Libfabric2],
    a_variable_says_which_other_buffers_are,
}

/// The shortest buffer that these cases have registered without a descriptor.
const LEN: usize = 32 * KIB;

fn open(setup: Setup) -> Node {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    sandbox::set_variable("FI_WEFT_REGISTER_MIN", &LEN.to_string());
    setup.open()
}

fn open_rma() -> Node {
    open(Setup::with(FI_RMA))
}

/// Starts a target with a region of `len` zeros, whose window `node` has used twice. It then runs `body`.
fn spawn_target(node: &Node, len: usize, body: impl FnOnce(Node, Peer, Region)) -> Peer<Child> {
    let target = node.spawn(|node, parent| {
        let region = node.register(&vec![0; len]);
        parent.send(&[]);
        node.await_mark();
        node.listen(&parent);
        body(node, parent, region);
    });
    target.recv();
    node.write(target.at(0), &[0; LEN]).done();
    node.mark(target.addr);
    // This one waits to hear that the message was handled.
    node.write(target.at(0), &[0; LEN]).done();
    target.send(&[]);
    target
}

/// Closes the node, and checks its statistics, in which a count of 0 is left out.
#[track_caller]
fn assert_counted(node: Node, expected: &[(&str, usize)]) {
    let log = node.close_logged();
    let stats = log.stats().expect("a line of statistics");
    for (name, value) in expected {
        assert_eq!(stats.get(name).unwrap_or(&0), value, "{name}");
    }
}

fn a_long_write_and_read_reach_a_stopped_target() {
    const LONG: usize = MIB + 1;
    let node = open_rma();
    let target = spawn_target(&node, 1 + LONG, |node, parent, region| {
        parent.recv();
        assert!(region.contents()[1..] == pattern(1, LONG));
        drop(region);
        assert_counted(node, &[("registrations", 1), ("rma_received", 0)]);
    });
    target.stop();
    let (write, read) =
        (node.write(target.at(1), &pattern(1, LONG)).post(), node.read(target.at(1), LONG).post());
    node.wait(&read).assert_pattern(1, LONG);
    node.wait(&write);
    target.resume();
    target.send(&[]);
    target.join();
    assert_counted(node, &[("rdma_bytes", 2 * LEN + 2 * LONG)]);
}

fn counters_and_data_follow_the_bytes() {
    let counters = &[FI_REMOTE_WRITE, FI_REMOTE_READ];
    let node = open(Setup { counters, ..Setup::with(FI_RMA | FI_RMA_EVENT) });
    let target = spawn_target(&node, 4 * LEN, |node, parent, region| {
        for n in 0..4 {
            let done = node.unsolicited();
            assert_eq!((done.data, done.len), (n as u64, LEN));
            assert!(region.contents()[n * LEN..][..LEN] == pattern(n, LEN));
        }
        node.listen(&parent);
        assert_eq!([0, 1].map(|n| node.counters[n].read()), [6, 1]);
    });
    let write = |n| node.write(target.at(n * LEN), &pattern(n, LEN)).data(n as u64).post();
    let writes = [0, 1, 2, 3].map(write);
    node.read(target.at(3 * LEN), LEN).done().assert_pattern(3, LEN);
    node.wait_all(&writes);
    target.send(&[]);
    target.join();
    assert_counted(node, &[("rdma_bytes", 7 * LEN)]);
}

fn a_wrong_key_or_range_fails_alone() {
    let node = open_rma();
    let target = spawn_target(&node, LEN, |node, parent, region| {
        node.listen(&parent);
        assert!(region.contents() == pattern(2, LEN));
    });
    let start = target.at(0);
    let wrong =
        [Remote { key: KEY + 1, ..start }, target.at(1), Remote { addr: u64::MAX, ..start }];
    let round = |n: usize| {
        let good = node.write(start, &pattern(n, LEN)).post();
        let bad = [node.write(wrong[n], &[9; LEN]).post(), node.read(wrong[n], LEN).post()];
        (good, bad, node.read(start, LEN).post())
    };
    for (n, (write, bad, read)) in [0, 1, 2].map(round).into_iter().enumerate() {
        node.wait(&write);
        assert_eq!(bad.map(|it| node.outcome(&it).error), [FI_EACCES; 2]);
        node.wait(&read).assert_pattern(n, LEN);
    }
    target.send(&[]);
    target.join();
    assert_counted(node, &[("rdma_bytes", 8 * LEN)]);
}

/// The initiator does not poll while the region closes, so its device uses a key that has gone.
fn a_closed_region_is_not_reached_by_its_old_window() {
    let node = open_rma();
    let target = spawn_target(&node, LEN, |node, parent, mut first| {
        parent.recv();
        first.close();
        let mut second = node.register(&[0; LEN]);
        parent.send(&[]);
        node.listen(&parent);
        second.close();
        parent.send(&[]);
        node.await_mark();
        assert!(first.contents() == [0; LEN] && second.contents() == pattern(2, LEN));
    });
    target.send(&[]);
    target.recv();
    // The first goes again as frames, and the second by a new queue.
    node.wait_all(&[1, 2].map(|n| node.write(target.at(0), &pattern(n, LEN)).post()));
    target.send(&[]);
    target.recv();
    assert_eq!(node.write(target.at(0), &[9; LEN]).error(), FI_EACCES);
    node.mark(target.addr);
    target.join();
    assert_counted(node, &[("rdma_bytes", 3 * LEN)]);
}

/// The device may be done before the close, and either way the memory must then stay as it is.
fn a_region_closes_under_the_device() {
    const LONG: usize = 3 * MIB;
    let node = open_rma();
    let target = spawn_target(&node, LONG, |node, parent, mut region| {
        until("the write to begin", || region.first_word() != 0);
        region.close();
        let at_close = region.contents();
        node.await_mark();
        assert!(region.contents() == at_close, "it was written after its close");
        parent.send(&at_close[LONG - 1..]);
    });
    let error = node.write(target.at(0), &vec![1; LONG]).error();
    node.mark(target.addr);
    assert_eq!(error, if node.listen(&target) == [1] { 0 } else { FI_EACCES });
    target.join();
}

/// It comes once the first of the device's pieces is complete, or else before the report is read.
fn regions_are_pinned_only_if_their_program_allows_it() {
    for (mr_mode, by_rdma) in [(0, 0), (FI_MR_ALLOCATED, 2 * LEN)] {
        let setup = Setup { mr_mode, ..Setup::with(FI_RMA) };
        assert_eq!(setup.info().domain().mr_mode, mr_mode);
        let node = open(setup);
        let target = spawn_target(&node, LEN, |node, parent, _region| _ = node.listen(&parent));
        assert_counted(node, &[("rdma_bytes", by_rdma)]);
        target.send(&[]);
        target.join();
    }
}

fn a_refresh_fails_no_access() {
    const LONG: usize = 3 * MIB;
    sandbox::set_variable("FI_WEFT_STANDBY", "no");
    let node = open_rma();
    let target = spawn_target(&node, LONG, |node, parent, region| {
        let later = ptr::with_exposed_provenance::<u8>(region.address() as usize + MIB + LEN);
        // SAFETY: the byte is in the region, which lives.
        until("the second piece", || unsafe { later.read_volatile() } != 0);
        // SAFETY: weft does not read the argument.
        unsafe { region.mr().control(FI_REFRESH, null_mut()) }.unwrap();
        assert_eq!(node.unsolicited().data, 7);
        assert!(region.contents() == vec![1; LONG]);
        node.listen(&parent);
    });
    node.write(target.at(0), &vec![1; LONG]).data(7).done();
    target.send(&[]);
    target.join();
}

fn a_closed_endpoint_is_not_reached() {
    let node = open_rma();
    for mode in Disconnect::BOTH {
        let target = spawn_target(&node, LEN, |node, parent, region| {
            node.set_disconnect(mode);
            parent.recv();
            let (stack, _buffers) = node.into_parts();
            stack.endpoint.close().unwrap();
            parent.send(&[]);
            parent.recv();
            assert!(region.contents() == [0; LEN]);
        });
        target.send(&[]);
        target.recv();
        assert_eq!(node.write(target.at(0), &[1; LEN]).error(), FI_ECONNRESET);
        target.send(&[]);
        target.join();
    }
}

/// Runs operations one at a time on the memory of a region, with its descriptor.
struct Named<'a> {
    node: &'a Node,
    start: *mut c_void,
    len: usize,
    desc: *mut c_void,
}

impl<'a> Named<'a> {
    fn new(node: &'a Node, region: &Region, len: usize) -> Self {
        let start = ptr::with_exposed_provenance_mut(region.address() as usize);
        Self { node, start, len, desc: region.mr().descriptor() }
    }

    fn run(&self, post: impl Fn(*mut fid_ep) -> isize) {
        assert_eq!(post(self.node.endpoint.as_raw()), 0);
        until("its completion", || match self.node.cq.read(&mut [Default::default()]) {
            Err(Error(FI_EAGAIN)) => false,
            read => read.unwrap() == 1,
        });
    }

    fn send(&self, to: fi_addr_t) {
        let Self { start, len, desc, .. } = *self;
        // SAFETY: the endpoint is open, and the memory outlasts the operation, which `run` awaits.
        self.run(|ep| unsafe { (*(*ep).msg).send.unwrap()(ep, start, len, desc, to, null_mut()) });
    }

    /// Sends to `peer`, or else receives, by the call that takes a list.
    fn as_list(&self, peer: Option<fi_addr_t>) {
        let (iov, mut desc) = (iovec { iov_base: self.start, iov_len: self.len }, self.desc);
        let (iov, desc, addr) = (&raw const iov, &raw mut desc, peer.unwrap_or(FI_ADDR_UNSPEC));
        // SAFETY: as in `send`, and both lists have one element.
        self.run(|ep| unsafe {
            let call = if peer.is_some() { (*(*ep).msg).sendv } else { (*(*ep).msg).recvv };
            call.unwrap()(ep, iov, desc, 1, addr, null_mut())
        });
    }

    fn recv(&self) {
        let (&Self { start, len, desc, .. }, any) = (self, FI_ADDR_UNSPEC);
        // SAFETY: as in `send`.
        self.run(|ep| unsafe { (*(*ep).msg).recv.unwrap()(ep, start, len, desc, any, null_mut()) });
    }

    fn write(&self, Remote { peer, addr, key }: Remote) {
        let Self { start, len, desc, .. } = *self;
        // SAFETY: as in `send`.
        self.run(|ep| unsafe {
            (*(*ep).rma).write.unwrap()(ep, start, len, desc, peer, addr, key, null_mut())
        });
    }
}

fn a_registered_buffer_is_registered_once() {
    const COUNT: usize = 1000;
    const SIZE: usize = 17 * KIB;
    let (node, local) = (open_rma(), FI_SEND | FI_RECV | FI_WRITE);
    let peer = spawn_met(&node, |node, parent| {
        let (inbox, window) =
            (node.register_as(&[0; SIZE], 0, local, 1), node.register(&[0; SIZE]));
        for n in 0..COUNT {
            Named::new(&node, &inbox, SIZE).recv();
            assert!(inbox.contents() == [n as u8; SIZE]);
        }
        node.listen(&parent);
        assert!(window.contents() == inbox.contents());
        node.listen(&parent);
        drop((inbox, window));
        assert_counted(node, &[("registrations", 2), ("pulled_bytes", COUNT * SIZE)]);
    });
    let mut outbox = node.register_as(&[0; SIZE], 0, local, 1);
    for n in 0..COUNT {
        outbox.fill(n as u8);
        Named::new(&node, &outbox, SIZE).send(peer.addr);
    }
    Named::new(&node, &outbox, SIZE).write(peer.at(0));
    peer.send(&[]);
    let before = resources("mr");
    outbox.close();
    assert_eq!(resources("mr"), before - 2);
    peer.send(&[]);
    peer.join();
    // One is for all the sends, and one for the write.
    assert_counted(node, &[("registrations", 2), ("rdma_bytes", SIZE)]);
}

/// The messages are too short to be registered for themselves.
fn so_it_is_in_a_list_of_one() {
    const SIZE: usize = LEN - 1;
    let node = open_rma();
    let peer = spawn_met(&node, |node, parent| {
        let inbox = node.register_as(&[0; SIZE], 0, FI_RECV, 1);
        (0..3).for_each(|_| Named::new(&node, &inbox, SIZE).as_list(None));
        assert!(inbox.contents() == pattern(0, SIZE));
        node.barrier(&parent);
        drop(inbox);
        assert_counted(node, &[("registrations", 1), ("pulled_bytes", 3 * SIZE)]);
    });
    let outbox = node.register_as(&pattern(0, SIZE), 0, FI_SEND, 1);
    (0..3).for_each(|_| Named::new(&node, &outbox, SIZE).as_list(Some(peer.addr)));
    node.barrier(&peer);
    peer.join();
    drop(outbox);
    assert_counted(node, &[("registrations", 1)]);
}

fn a_variable_says_which_other_buffers_are() {
    let node = open(Setup::default());
    let peer = spawn_met(&node, |node, parent| {
        [LEN - 1, LEN, LEN - 1]
            .into_iter()
            .for_each(|len| node.recv(len).done().assert_pattern(0, len));
        node.barrier(&parent);
        assert_counted(node, &[("registrations", 1), ("pulled_bytes", LEN)]);
    });
    [LEN - 1, LEN].into_iter().for_each(|len| _ = node.send(peer.addr, &pattern(0, len)).done());

    // A descriptor counts for nothing if the buffer is not in its region.
    let [own, other] = [0, 1].map(|n| node.register_as(&pattern(n, LEN), 0, FI_SEND, 1));
    Named { desc: other.mr().descriptor(), ..Named::new(&node, &own, LEN - 1) }.send(peer.addr);
    node.barrier(&peer);
    peer.join();
    drop((own, other));
    assert_counted(node, &[("registrations", 1)]);
}
