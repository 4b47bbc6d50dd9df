//! The standby thread, which makes progress for remote access and under `FI_PROGRESS_AUTO`.

use std::time::Duration;

use crate::harness::*;

cases! {
    there_is_a_thread_only_on_request [Weft],
    the_first_remote_region_starts_it [Weft],
    a_variable_turns_it_off_or_on [Weft],
    a_target_that_has_stopped_polling_is_served [Weft],
    it_seldom_wakes_while_the_program_polls [Weft],
    without_a_thread_progress_stays_manual [Weft],
    the_thread_is_joined_at_close [Weft],
    the_thread_sleeps_when_idle [Weft],
    the_thread_takes_no_signal [Weft],
    a_target_needs_no_call [Weft],
    an_initiator_needs_no_call [Weft],
    no_wakeup_is_missed [Weft],
    a_sleeper_gets_what_the_thread_completed [Weft],
    it_shares_the_domain_with_a_busy_program [Weft],
    close_stops_it_in_mid_transfer [Weft],
    a_program_may_exit_while_it_runs [Weft],
}

fn automatic() -> Setup {
    Setup { progress: FI_PROGRESS_AUTO, ..Setup::with(FI_RMA | FI_ATOMIC) }
}

fn manual() -> Setup {
    Setup { progress: FI_PROGRESS_MANUAL, ..automatic() }
}

/// Starts a child with automatic progress that lends its memory, and makes no call until it is killed.
/// A process with a thread cannot fork, so the parent's progress is manual.
fn spawn_idler(node: &Node, contents: &[u8]) -> Peer<Child> {
    let idler = node.spawn_with(automatic(), |node, parent| {
        let _region = node.register(contents);
        parent.send(&[]);
        parent.await_death();
    });
    idler.recv();
    idler
}

fn there_is_a_thread_only_on_request() {
    sandbox::load_providers();
    let before = usage::threads();
    for progress in [FI_PROGRESS_UNSPEC, FI_PROGRESS_MANUAL] {
        let node = Setup { progress, threading: FI_THREAD_SAFE, ..automatic() }.open();
        node.mark(node.insert(&node.name()));
        assert_eq!(
            (node.info.domain().data_progress, usage::threads()),
            (FI_PROGRESS_MANUAL, before)
        );
    }
    let node = automatic().open();
    assert_eq!(
        (node.info.domain().data_progress, usage::threads()),
        (FI_PROGRESS_AUTO, before + 1)
    );
}

fn the_first_remote_region_starts_it() {
    let node = manual().open();
    let local = node.register_as(&[0; 8], KEY, FI_SEND | FI_READ, 1);
    assert_eq!(usage::threads(), 1);
    let remote = [1, 2].map(|key| node.register_as(&[0; 8], key, FI_REMOTE_READ, 1));
    assert_eq!(usage::threads(), 2);
    drop((local, remote));
    node.close();
    until("the thread's end", || usage::threads() == 1);
}

fn a_variable_turns_it_off_or_on() {
    sandbox::set_variable("FI_WEFT_STANDBY", "no");
    let node = manual().open();
    let _region = node.register(&[0; 8]);
    assert_eq!(usage::threads(), 1);
    sandbox::set_variable("FI_WEFT_STANDBY", "yes");
    let idler = node.spawn(|node, parent| {
        node.recv(LARGE).post();
        parent.await_death();
    });
    node.send(idler.addr, &pattern(0, LARGE)).flags(FI_DELIVERY_COMPLETE).done();
}

/// The target goes back and forth between polling and waiting outside the library.
fn a_target_that_has_stopped_polling_is_served() {
    let (node, mut random) = (manual().open(), Random::new(0));
    let target = node.spawn(|node, parent| {
        let _region = node.register(&[0; LARGE]);
        while parent.next().is_some() {
            node.await_mark();
            parent.send(&[]);
        }
    });
    for round in 0..100 {
        node.write(target.at(8), &pattern(round, LARGE - 8)).done();
        node.read(target.at(8), LARGE - 8).done().assert_pattern(round, LARGE - 8);
        target.send(&[]);
        node.mark(target.addr);
        node.listen(&target);
        straddle_sleep(&mut random);
        let done = node.fetch(target.at(0), SUM, &1_u64.to_ne_bytes()).done();
        assert_eq!(done.bytes, (round as u64).to_ne_bytes());
    }
}

fn it_seldom_wakes_while_the_program_polls() {
    let node = manual().open();
    let (_region, own) = (node.register(&[0; 8]), node.insert(&node.name()));
    let wakeups = || usage::of_threads("voluntary_ctxt_switches")[1].parse::<usize>().unwrap();
    node.read(Remote { peer: own, addr: 0, key: KEY }, 8).done();
    let before = wakeups();
    // It may wake by the clock, or when this thread loses its core, but not by the message.
    const MESSAGES: usize = 100_000;
    for _ in 0..MESSAGES {
        node.mark(own);
        node.await_mark();
    }
    let woken = wakeups() - before;
    assert!(woken < MESSAGES / 10, "it woke {woken} times");
}

fn without_a_thread_progress_stays_manual() {
    let node = manual().open();
    let own = node.insert(&node.name());
    let refusal = libc::SECCOMP_RET_ERRNO | libc::EAGAIN as u32;
    sandbox::filter(&[libc::SYS_clone, libc::SYS_clone3], refusal, 0);
    let (_region, log) = Log::of(|| node.register(&pattern(0, 8)));
    log.assert_mentions(&["standby thread", "only while the program polls"]);
    node.read(Remote { peer: own, addr: 0, key: KEY }, 8).done().assert_pattern(0, 8);
}

fn the_thread_is_joined_at_close() {
    let live = |round: usize| {
        let node = automatic().open();
        node.set_disconnect(Disconnect::BOTH[round % 2]);
        node.send(node.insert(&node.name()), &[0; 20 * KIB]).post();
        let threads = usage::threads();
        node.close();
        assert_eq!(usage::threads(), threads - 1);
    };
    (0..10).for_each(live);
    let before = usage::Holdings::now();
    (0..50).for_each(live);
    before.assert_no_growth();
}

/// It has a live peer, an unmatched send, a directed receive and entries that nobody has read.
fn the_thread_sleeps_when_idle() {
    let side = |node: &Node, peer: &Peer| {
        node.mark(peer.addr);
        node.await_mark();
        node.send(peer.addr, &pattern(0, LARGE)).tag(1).post();
        node.recv(8).from(peer.addr).tag(2).post();
        node.send(peer.addr, b"word").post();
        node.recv(4).post();
        peer.barrier();
        let_it_fall_asleep();
        let (before, start) = (usage::sleeps(), std::time::Instant::now());
        assert_sleeps(|nap| std::thread::sleep(Duration::from_millis(nap as u64)));
        let (wakeups, took) = (usage::sleeps() - before, start.elapsed());
        // It looks for dead peers every 50 ms.
        assert!(wakeups as u128 <= took.as_millis() / 25, "it woke {wakeups} times in {took:?}");
    };
    pair(automatic(), side, side);
}

/// A signal that the program blocks, in order to read it later, must not go to weft's thread.
fn the_thread_takes_no_signal() {
    let node = automatic().open();
    node.mark(node.insert(&node.name()));
    let [own, thread] = &usage::of_threads("SigBlk")[..] else { panic!("there is no thread") };
    let blocked =
        |mask: &str, signal| u64::from_str_radix(mask, 16).unwrap() >> (signal - 1) & 1 == 1;
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGALRM, libc::SIGUSR1] {
        assert_eq!((blocked(own, signal), blocked(thread, signal)), (false, true), "{signal}");
    }
}

fn a_target_needs_no_call() {
    const LEN: usize = 4 * MIB;
    let node = manual().open();
    let idler = spawn_idler(&node, &pattern(0, LEN));
    let_it_fall_asleep();
    node.read(idler.at(0), LEN).done().assert_pattern(0, LEN);
    node.write(idler.at(0), &pattern(1, LEN)).done();
    node.fetch(idler.at(0), SUM, &[0; 8]).done().assert_pattern(1, 8);
    node.send(idler.addr, b"word").flags(FI_DELIVERY_COMPLETE).done();
}

/// Each post finds the thread asleep, and leaves it all the work, a triggered send too.
fn an_initiator_needs_no_call() {
    const LEN: usize = 8 * MIB;
    sandbox::set_variable("FI_WEFT_STANDBY", "no");
    let node = manual().open();
    let region = node.register(&vec![0; LEN]);
    let setup = Setup { caps: automatic().caps | FI_TRIGGER, counters: &[FI_WRITE], ..automatic() };
    let initiator = node.spawn_with(setup, |node, parent| {
        let_it_fall_asleep();
        node.send(parent.addr, &pattern(0, LEN)).post();
        parent.recv();
        let_it_fall_asleep();
        node.send(parent.addr, b"written").after(&node.counters[0], 1).post();
        node.write(parent.at(0), &pattern(1, LEN)).post();
        parent.await_death();
    });
    node.recv(LEN).done().assert_pattern(0, LEN);
    initiator.send(&[]);
    assert_eq!(node.recv(7).done().bytes, b"written");
    assert!(region.contents() == pattern(1, LEN));
}

fn no_wakeup_is_missed() {
    let (node, mut random) = (manual().open(), Random::new(0));
    let idler = spawn_idler(&node, &[0; 8]);
    for round in 0..1000_u64 {
        straddle_sleep(&mut random);
        let done = node.fetch(idler.at(0), SUM, &1_u64.to_ne_bytes()).done();
        assert_eq!(done.bytes, round.to_ne_bytes());
    }
}

/// The thread and the sleeper wait for the same events, and either may take one.
fn a_sleeper_gets_what_the_thread_completed() {
    let side = |by_descriptor: bool| {
        move |node: &Node, peer: &Peer| {
            let mut random = Random::new(by_descriptor.into());
            for round in 0..300 {
                let receive = node.recv(8).post();
                straddle_sleep(&mut random);
                node.send(peer.addr, &pattern(round, 8)).form(Form::Inject).post();
                if by_descriptor {
                    node.wait_by_descriptor(&node.cq, || (node.progress(), receive.is_done()).1);
                }
                node.block(&receive).assert_pattern(round, 8);
            }
        }
    };
    pair(Setup { wait_obj: FI_WAIT_FD, ..automatic() }, side(true), side(false));
}

/// The program has promised `FI_THREAD_DOMAIN`, and that must not cost the lock against the thread.
fn it_shares_the_domain_with_a_busy_program() {
    group(3, |rank| {
        let node = automatic().open();
        all_to_all(&node, rank, &[8, 20 * KIB, 4 * KIB, 0].repeat(200));
        rank.gather(&[]);
    });
}

fn close_stops_it_in_mid_transfer() {
    const LEN: usize = 32 * MIB;
    let (node, payload) = (manual().open(), vec![1; LEN]);
    for mode in Disconnect::BOTH {
        let target = node.spawn_with(automatic(), |node, parent| {
            node.set_disconnect(mode);
            let region = node.register(&vec![0; LEN]);
            parent.send(&[]);
            until("the write", || region.first_word() != 0);
            let (stack, _) = node.into_parts();
            stack.endpoint.close().unwrap();
            let at_close = region.contents();
            parent.recv();
            assert!(region.contents() == at_close, "it was written after close");
        });
        target.recv();
        assert!(matches!(node.write(target.at(0), &payload).error(), 0 | FI_ECONNRESET));
        target.send(&[]);
        target.join();
    }
}

/// libfabric unloads its providers at exit, whatever is still open.
fn a_program_may_exit_while_it_runs() {
    let node = manual().open();
    for _ in 0..10 {
        let target = node.spawn_with(automatic(), |node, parent| {
            let region = node.register(&[0; LARGE]);
            parent.send(&[]);
            until("a write", || region.first_word() != 0);
            std::process::exit(0);
        });
        target.recv();
        node.until("the exit", || node.write(target.at(0), &[1; LARGE]).error() != 0);
        target.join();
    }
}
