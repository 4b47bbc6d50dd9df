//! weft is a good guest in its process: signals, threads, `fork` and `exit`.

#![allow(unsafe_code)]

use crate::harness::*;

cases! {
    signals_and_threads_are_left_alone [Weft],
    a_dead_peer_raises_no_sigpipe [Weft],
    descriptors_close_on_exec [Weft],
    exit_with_everything_open_is_clean [Weft],
    exit_while_threads_poll_is_clean [Weft],
    a_forked_child_that_exits_harms_no_transfer [Weft],
    a_forked_child_that_closes_harms_no_transfer [Weft],
    a_lingering_child_hides_no_death [Weft],
    a_lingering_child_hides_no_close [Weft],
}

/// Each signal's handler and flags, the blocked signals, and the number of threads.
fn footprint() -> (Vec<(usize, i32)>, String, String) {
    let disposition = |signal| {
        // SAFETY: the structure is plain numbers, and the call only fills it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            (action.sa_sigaction, action.sa_flags)
        }
    };
    let dispositions = (1..=libc::SIGRTMAX()).map(disposition).collect();
    (dispositions, usage::status("SigBlk"), usage::status("Threads"))
}

fn signals_and_threads_are_left_alone() {
    sandbox::set_default_action(libc::SIGPIPE);
    let before = footprint();
    let node =
        Setup { wait_obj: FI_WAIT_UNSPEC, threading: FI_THREAD_SAFE, ..Setup::default() }.open();
    node.assert_echoes(&node.spawn_echo());
    assert_eq!(node.cq.sread(&mut [Default::default()], 5), Err(Error(FI_EAGAIN)));
    assert_eq!(footprint(), before);
    node.close();
    assert_eq!(footprint(), before);
}

/// The peer dies asleep, so that the next send to it would ring its doorbell.
fn a_dead_peer_raises_no_sigpipe() {
    let node = Setup::blocking().open();
    let [first, second] = [(); 2].map(|()| {
        let peer = node.spawn(|node, _| _ = node.block(&node.recv(8).tag(9).post()));
        node.send(peer.addr, b"hello").flags(FI_DELIVERY_COMPLETE).done();
        node.settle();
        peer
    });
    let dead = first.kill();
    sandbox::set_default_action(libc::SIGPIPE);
    (0..100).for_each(|_| _ = node.endpoint.inject(b"anyone?", dead));
    assert_ne!(node.send(dead, &pattern(0, LARGE)).error(), 0);
    second.kill();
    node.close();
}

fn descriptors_close_on_exec() {
    sandbox::load_providers();
    let before = usage::descriptors();
    let node = Setup::blocking().open();
    let (callee, caller) = (
        node.spawn_echo(),
        node.spawn(|node, parent| {
            node.mark(parent.addr);
            parent.await_death();
        }),
    );
    node.assert_echoes(&callee);
    node.await_mark();
    node.send(caller.addr, &pattern(0, LARGE)).post();
    assert_eq!(node.cq.sread(&mut [Default::default()], 10), Err(Error(FI_EAGAIN)));
    for fd in usage::descriptors().into_iter().filter(|fd| !before.contains(fd)) {
        // SAFETY: this only reads the descriptor's flags.
        assert_eq!(unsafe { libc::fcntl(fd, libc::F_GETFD) }, libc::FD_CLOEXEC, "descriptor {fd}");
    }
}

fn exit_with_everything_open_is_clean() {
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        node.await_mark();
        node.send(parent.addr, &pattern(0, LARGE)).post();
        node.recv(8).tag(9).post();
        std::process::exit(0);
    });
    let unmatched = node.send(peer.addr, &pattern(0, LARGE)).post();
    node.mark(peer.addr);
    peer.join();
    assert_eq!(node.outcome(&unmatched).error, FI_ECONNRESET);
}

/// libfabric unloads its providers at exit, whoever is still inside them.
fn exit_while_threads_poll_is_clean() {
    for _ in 0..10 {
        Child::spawn(|_| {
            let setup =
                Setup { threading: FI_THREAD_SAFE, wait_obj: FI_WAIT_UNSPEC, ..Setup::default() };
            let node = setup.open();
            let (cq, ep, myself) = (&node.cq, &node.endpoint, node.insert(&node.name()));
            std::thread::scope(|scope| {
                let forever = |call: &dyn Fn()| std::iter::repeat_with(call).for_each(drop);
                scope.spawn(move || forever(&|| _ = cq.read(&mut [Default::default()])));
                scope.spawn(move || forever(&|| _ = cq.sread(&mut [Default::default()], 1)));
                // A refused call logs, and so calls back into libfabric.
                scope.spawn(move || forever(&|| _ = ep.inject(&[], myself + 1)));
                std::thread::sleep(std::time::Duration::from_millis(3));
                std::process::exit(0);
            })
        })
        .join();
    }
}

/// Forks while long messages are under way in both directions, and has the child run `in_child`.
fn fork_mid_transfer(in_child: fn(Node)) {
    const LEN: usize = 16 * MIB;
    let post =
        |node: &Node, dest| [node.recv(LEN).post(), node.send(dest, &pattern(0, LEN)).post()];
    let finish = |node: &Node, [receive, send]: [Ticket; 2]| {
        node.wait(&receive).assert_pattern(0, LEN);
        node.wait(&send);
    };
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        node.await_mark();
        let tickets = post(&node, parent.addr);
        node.mark(parent.addr);
        finish(&node, tickets);
        node.echo(&parent);
    });
    node.mark(peer.addr);
    let tickets = post(&node, peer.addr);
    node.await_mark();

    let mut node = Some(node);
    Child::fork(|_| in_child(node.take().unwrap())).join();
    let node = node.unwrap();
    finish(&node, tickets);
    node.assert_echoes(&peer);

    let newcomer = node.spawn(|node, parent| node.mark(parent.addr));
    node.await_mark();
    newcomer.join();
}

fn a_forked_child_that_exits_harms_no_transfer() {
    fork_mid_transfer(|_node| std::process::exit(0));
}

/// As a child does whose program closes its objects from an exit handler.
fn a_forked_child_that_closes_harms_no_transfer() {
    fork_mid_transfer(Node::close);
}

/// The peer forks a child that outlives it with all its descriptors, and then runs `leave`.
fn leave_behind_a_child(leave: fn(Node)) {
    let node = Node::open();
    let peer = node.spawn(|node, _| {
        node.await_mark();
        let child = Child::fork(|pipe| {
            sandbox::die_with_parent(false);
            pipe.send(&[]);
            pipe.await_death();
        });
        child.recv();
        // The runner ends it with the case.
        std::mem::forget(child);
        leave(node);
    });
    let unmatched = node.send(peer.addr, &pattern(0, LARGE)).post();
    node.mark(peer.addr);
    assert_eq!(node.outcome(&unmatched).error, FI_ECONNRESET);
}

fn a_lingering_child_hides_no_death() {
    leave_behind_a_child(|_node| sandbox::crash());
}

fn a_lingering_child_hides_no_close() {
    leave_behind_a_child(|node| {
        node.set_disconnect(Disconnect::Force);
        node.close();
        std::thread::sleep(2 * patience());
    });
}
