//! The limits of a process: weft works within each, or refuses and names it.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use rustix::process::Resource;
use weft_client::{Mr, Stack};

use crate::harness::*;

cases! {
    a_first_peer_takes_little_address_space [Weft],
    a_message_waits_until_there_is_address_space_for_its_sender [Shm],
    a_message_waits_until_there_is_a_descriptor_for_its_sender [Shm],
    idle_connections_make_way_for_more_peers_than_descriptors [Tcp],
    sends_past_the_limit_fail_if_no_peer_makes_way [Tcp],
    receives_are_refused_without_memory [Weft],
    sends_are_refused_without_memory [Shm],
    long_sends_are_refused_without_memory [Shm],
    regions_are_refused_without_memory [Weft, Caps(FI_RMA)],
    addresses_are_refused_without_memory [Weft],
    unexpected_messages_wait_at_their_sender_without_memory [Weft],
    a_limit_on_file_size_raises_no_signal [Shm],
    a_line_that_cannot_be_written_raises_no_signal [Weft],
    closed_standard_streams_stay_closed [Weft],
    a_stack_of_16_kib_is_enough [Weft],
}

/// A child that sends a mark, closes and exits, all before this node has made any progress.
fn hear_from_departed(node: &Node) {
    node.spawn(|node, parent| node.mark(parent.addr)).join();
}

fn a_first_peer_takes_little_address_space() {
    let node = Node::open();
    let peer = node.spawn_echo();
    sandbox::limit_growth(8 * MIB);
    node.assert_echoes(&peer);
}

/// Runs `starve`, and checks that the node names `limit`, and hears its peer when that has ended.
fn waits_out<T>(limit: &str, starve: impl FnOnce() -> T, relieve: impl FnOnce(T)) {
    let node = Setup::blocking().open();
    node.assert_sleeps();
    hear_from_departed(&node);
    Log::of(|| {
        let shortage = starve();
        node.until("a complaint", || Log::so_far().mentions(&[limit]));
        node.assert_sleeps();
        relieve(shortage);
    });
    node.await_mark();
}

fn a_message_waits_until_there_is_address_space_for_its_sender() {
    let relieve = |()| sandbox::limit(Resource::As, None);
    waits_out("RLIMIT_AS", || sandbox::limit_growth(MIB / 2), relieve);
}

fn a_message_waits_until_there_is_a_descriptor_for_its_sender() {
    for spare in 0..2 {
        let hoard = || {
            sandbox::limit_descriptors(Some(64));
            let all = std::iter::from_fn(|| rustix::io::dup(std::io::stderr()).ok());
            Vec::from_iter(all).split_off(spare)
        };
        waits_out("RLIMIT_NOFILE", hoard, drop);
    }
}

/// All call at once, and none closes. Then all are answered at once, and the whole is repeated. Each side has
/// receives directed at the other throughout, which must outlive the connections.
fn idle_connections_make_way_for_more_peers_than_descriptors() {
    const PEERS: usize = 200;
    const ROUNDS: usize = 3;
    let node = Node::open();
    let crowd = node.spawn(|node, parent| {
        let endpoints = Vec::from_iter((0..PEERS).map(|_| node.sibling(&node.cq, &node.cq)));
        endpoints.iter().for_each(|endpoint| parent.send(&endpoint.name().unwrap()));
        parent.recv();
        for round in 0..ROUNDS {
            let call = |endpoint| {
                let send = |n| node.send(parent.addr, &pattern(round + n, 8)).via(endpoint).post();
                (node.recv(8).from(parent.addr).via(endpoint).post(), [0, 1].map(send))
            };
            for (answer, sends) in Vec::from_iter(endpoints.iter().map(call)) {
                node.wait_all(&sends);
                node.wait(&answer).assert_pattern(round, 8);
            }
        }
        node.barrier(&parent);
    });
    let peers = Vec::from_iter((0..PEERS).map(|_| node.insert(&crowd.recv())));
    let ((), log) = Log::of(|| {
        sandbox::limit_descriptors(Some(80));
        crowd.send(&[]);
        for round in 0..ROUNDS {
            let expect = |&peer| [(); 2].map(|()| node.recv(8).from(peer).post());
            for receives in Vec::from_iter(peers.iter().map(expect)) {
                (0..2).for_each(|n| node.wait(&receives[n]).assert_pattern(round + n, 8));
            }
            std::fs::File::open("/dev/null").expect("the program's own open");
            let answer = |&peer| node.send(peer, &pattern(round, 8)).post();
            node.wait_all(&Vec::from_iter(peers.iter().map(answer)));
        }
        node.barrier(&crowd);
    });
    log.assert_mentions(&["RLIMIT_NOFILE"]);
    crowd.join();
}

/// The peers accept nobody until the sends have ended, so none can be asked to disconnect. The
/// last send is cancelled while it waits.
fn sends_past_the_limit_fail_if_no_peer_makes_way() {
    const PEERS: usize = 100;
    sandbox::set_variable("FI_WEFT_CONN_TIMEOUT", "4");
    let node = Node::open();
    let crowd = node.spawn(|node, parent| {
        let endpoints = Vec::from_iter((0..PEERS).map(|_| node.sibling(&node.cq, &node.cq)));
        endpoints.iter().for_each(|endpoint| parent.send(&endpoint.name().unwrap()));
        let completed = parent.recv();
        completed.iter().for_each(|&n| _ = node.recv(0).via(&endpoints[usize::from(n)]).done());
    });
    let peers = Vec::from_iter((0..PEERS).map(|_| node.insert(&crowd.recv())));
    sandbox::limit_descriptors(Some(80));
    let (errors, log) = Log::of(|| {
        let sends = Vec::from_iter(peers.iter().map(|&peer| node.send(peer, &[]).post()));
        node.endpoint.cancel(sends[PEERS - 1].context()).unwrap();
        Vec::from_iter(sends.iter().map(|send| node.outcome(send).error))
    });
    log.assert_mentions(&["RLIMIT_NOFILE"]);
    assert_eq!(BTreeSet::from_iter(&errors), BTreeSet::from([&0, &FI_EMFILE, &FI_ECANCELED]));
    crowd.send(&Vec::from_iter((0..PEERS as u8).filter(|&n| errors[usize::from(n)] == 0)));
    crowd.join();
}

/// Repeats `call` in little memory, until it is refused. With more memory it must work again.
fn exhaust(mut call: impl FnMut(u64) -> Result<(), Error>) -> u64 {
    let (count, log) = Log::of(|| {
        sandbox::limit_growth(8 * MIB);
        let (count, error) = (0..).find_map(|n| Some((n, call(n).err()?))).unwrap();
        sandbox::limit(Resource::As, None);
        assert_eq!(error, Error(FI_ENOMEM));
        count
    });
    log.assert_mentions(&["RLIMIT_AS"]);
    assert!(count > 1000, "only {count} calls were accepted");
    call(count).expect("the call with memory to spare");
    count + 1
}

/// The contexts of the queue's next `count` entries.
fn contexts(node: &Node, count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(|_| {
        let mut entry = [fi_cq_tagged_entry::default()];
        until("an entry", || node.cq.read(&mut entry).is_ok());
        entry[0].op_context as u64
    })
}

fn receives_are_refused_without_memory() {
    let node = Node::open();
    // SAFETY: the buffer is empty.
    let post = |n| unsafe { node.endpoint.recv(&mut [][..], FI_ADDR_UNSPEC, n as usize) };
    let count = exhaust(post);
    let _sender = node.spawn(|node, parent| {
        (0..count).for_each(|_| _ = node.send(parent.addr, &[]).form(Form::Inject).post());
        node.listen(&parent);
    });
    assert!(contexts(&node, count).eq(0..count));
}

/// The sender never reads its queue, so its completions pile up.
fn sends_are_refused_without_memory() {
    let node = Node::open();
    let receiver = node.spawn(|node, parent| _ = node.listen(&parent));
    let count = exhaust(|n| {
        let mut result = Ok(());
        until("room to send", || {
            // SAFETY: the buffer is empty.
            result = unsafe { node.endpoint.send(&[][..], receiver.addr, n as usize) };
            result != Err(Error(FI_EAGAIN))
        });
        result
    });
    assert!(contexts(&node, count).eq(0..count));
}

/// No receive ever matches them, so their sender has to remember them all.
fn long_sends_are_refused_without_memory() {
    let (node, payload) = (Node::open(), [0; 20 * KIB]);
    let receiver = node.spawn(|node, parent| _ = node.listen(&parent));
    exhaust(|n| {
        // SAFETY: the payload is never written, and outlives the endpoint.
        unsafe { node.endpoint.send(&payload[..], receiver.addr, n as usize) }
    });
    node.close();
}

fn regions_are_refused_without_memory() {
    let (node, memory) = (Setup::with(FI_RMA).open(), [0_u8; 8]);
    let mut regions = Vec::with_capacity(MIB);
    exhaust(|key| {
        // SAFETY: the memory outlives the regions.
        let region = unsafe { Mr::register(&node.domain, &memory[..], FI_REMOTE_READ, key) };
        region.map(|region| regions.push(region))
    });
}

fn addresses_are_refused_without_memory() {
    let node = Node::open();
    let name = |n: u64| {
        let mut name = node.name();
        name[2..4].copy_from_slice(&(1 + (n % 60_000) as u16).to_be_bytes());
        name
    };
    let count = exhaust(|n| node.av.insert(&name(n)).map(drop).map_err(|_| Error(FI_ENOMEM)));
    assert_eq!(node.av.lookup(count - 1), Ok(name(count - 1)));
}

fn unexpected_messages_wait_at_their_sender_without_memory() {
    const COUNT: usize = 32 * MIB / (4 * KIB);
    let node = Node::open();
    let _sender = node.spawn(|node, parent| {
        for n in 0..COUNT {
            node.send(parent.addr, &pattern(n, 4 * KIB)).form(Form::Inject).post();
        }
        node.listen(&parent);
    });
    Log::of(|| {
        sandbox::limit_growth(8 * MIB);
        node.until("a complaint", || Log::so_far().mentions(&["RLIMIT_AS"]));
    });
    // Receiving is what ends this shortage.
    (0..COUNT).for_each(|n| node.recv(4 * KIB).done().assert_pattern(n, 4 * KIB));
}

/// A segment is a file, so this peer can be reached only by TCP.
fn a_limit_on_file_size_raises_no_signal() {
    let node = Node::open();
    let peer = node.spawn_echo();
    let ((), log) = Log::of(|| {
        sandbox::limit(Resource::Fsize, Some(64 * KIB));
        node.assert_echoes(&peer);
    });
    log.assert_mentions(&["falling back", "RLIMIT_FSIZE"]);
}

fn a_line_that_cannot_be_written_raises_no_signal() {
    sandbox::unset_variable("FI_LOG_LEVEL");
    sandbox::set_default_action(libc::SIGPIPE);
    let (_, broken) = std::io::pipe().unwrap();
    let full = rustix::fs::memfd_create("full", rustix::fs::MemfdFlags::empty()).unwrap();
    sandbox::limit(Resource::Fsize, Some(0));
    for stream in [broken.as_fd(), full.as_fd()] {
        rustix::stdio::dup2_stderr(stream).unwrap();
        let (vacancy, node) = (Vacancy::new(), Node::open());
        assert_ne!(node.send(node.insert(&vacancy.name), b"anyone?").error(), 0);
    }
}

fn closed_standard_streams_stay_closed() {
    let node = Node::open();
    let (name, setup) = (node.name(), Setup { wait_obj: FI_WAIT_FD, ..Setup::default() });
    let daemon = Child::spawn(|parent| {
        // SAFETY: this process does not use its standard streams again.
        (0..3).for_each(|fd| _ = unsafe { libc::close(fd) });
        let node = setup.open();
        parent.send(&node.name());
        node.await_mark();
        node.mark(node.insert(&name));
        assert_eq!(node.cq.sread(&mut [Default::default()], 5), Err(Error(FI_EAGAIN)));
        assert!(usage::descriptors().iter().all(|&fd| fd > 2));
    });
    node.mark(node.insert(&daemon.recv()));
    node.await_mark();
    daemon.join();
}

/// The bytes of stack that `work` takes.
fn stack_used(work: &mut dyn FnMut()) -> usize {
    const PAINT: u8 = 0x5a;
    thread_local!(static WORK: std::cell::Cell<*mut ()> = const { std::cell::Cell::new(std::ptr::null_mut()) });
    extern "C" fn run() {
        // SAFETY: it points to `work`, whose frame waits for this function.
        unsafe { (*WORK.get().cast::<&mut dyn FnMut()>())() }
    }
    let (mut stack, mut work) = (vec![PAINT; MIB], work);
    WORK.set((&raw mut work).cast());
    // SAFETY: both contexts and the stack stay in place until `run` has returned to this frame.
    unsafe {
        let [mut outer, mut inner]: [libc::ucontext_t; 2] = std::mem::zeroed();
        libc::getcontext(&raw mut inner);
        (inner.uc_stack.ss_sp, inner.uc_stack.ss_size) = (stack.as_mut_ptr().cast(), MIB);
        inner.uc_link = &raw mut outer;
        libc::makecontext(&raw mut inner, run, 0);
        libc::swapcontext(&raw mut outer, &raw const inner);
    }
    stack.iter().skip_while(|&&byte| byte == PAINT).count()
}

/// A user-level thread of Argobots has that much.
fn a_stack_of_16_kib_is_enough() {
    let node = Node::open();
    let peer = node.spawn_echo();
    let (mut info, mut stack) = (Some(Setup::default().info()), None);
    let used = [
        stack_used(&mut || stack = Stack::open(info.take().unwrap(), Default::default()).ok()),
        stack_used(&mut || node.assert_echoes(&peer)),
        stack_used(&mut || stack.take().unwrap().close().unwrap()),
    ];
    assert!(used.iter().all(|&used| used <= 16 * KIB), "to open, talk and close: {used:?}");
}
