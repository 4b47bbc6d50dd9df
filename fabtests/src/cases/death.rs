//! A killed peer gives errors, for itself alone, and leaves nothing.

use std::time::Duration;

use crate::harness::*;

cases! {
    sends_end_once_in_every_phase [Weft],
    receives_end_once_in_every_phase [Weft],
    posting_on_gives_a_hard_error [Weft],
    what_had_arrived_is_delivered [Shm],
    one_of_eight_clients_dies_alone [Weft],
    many_peers_die_at_once [Weft],
    a_restarted_peer_is_reached_without_removal [Weft],
    a_port_that_is_inserted_again_reaches_its_new_owner [Weft],
    so_does_one_whose_old_owners_call_is_yet_to_be_accepted [Weft],
    survivors_lose_nothing_while_a_rank_restarts [Weft],
    killed_ranks_leave_no_port [Weft],
    killed_ranks_leave_no_file_or_segment [Weft, Mounts],
}

const LONG: usize = 32 * MIB;

/// How far the victim has come when it is killed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// It has never polled.
    Unmet,
    /// It has stopped polling, and its link is full.
    Asleep,
    /// It has read all, and posted no receive.
    Unmatched,
    /// It has begun to receive.
    Receiving,
}

fn sends_end_once_in_every_phase() {
    let node = Node::open();
    let bystander = node.spawn_echo();
    for phase in [Phase::Unmet, Phase::Asleep, Phase::Unmatched, Phase::Receiving] {
        let victim = node.spawn(|node, parent| {
            if phase != Phase::Unmet {
                node.await_mark();
            }
            parent.send(&[]);
            if matches!(phase, Phase::Unmatched | Phase::Receiving) {
                node.await_mark();
            }
            if phase == Phase::Receiving {
                node.recv(LONG).tag(1).post();
                (0..3).for_each(|_| node.progress());
            }
            parent.send(&[]);
            parent.await_death();
        });
        if phase != Phase::Unmet {
            node.mark(victim.addr);
        }
        node.listen(&victim);

        let send =
            |len, tag, level| node.send(victim.addr, &pattern(0, len)).tag(tag).flags(level).post();
        let failing = [send(LARGE, 2, 0), send(8, 2, FI_MATCH_COMPLETE)];
        let mut others = vec![send(LONG, 1, 0), send(8, 2, FI_DELIVERY_COMPLETE)];
        others.extend((0..200).map(|_| send(16 * KIB, 2, 0)));
        if matches!(phase, Phase::Unmatched | Phase::Receiving) {
            node.mark(victim.addr);
        }
        node.listen(&victim);
        // Over a wire the connect takes time, and a peer that died before it would refuse.
        if phase == Phase::Unmet {
            node.settle();
        }
        victim.kill();

        failing
            .iter()
            .for_each(|send| assert_eq!(node.outcome(send).error, FI_ECONNRESET, "{phase:?}"));
        for send in &others {
            assert!(matches!(node.outcome(send).error, 0 | FI_ECONNRESET), "{phase:?}");
        }
        node.assert_echoes(&bystander);
    }
}

fn receives_end_once_in_every_phase() {
    // A direct copy is over in the call that matches it, so only a stream can be cut short.
    sandbox::set_variable("FI_WEFT_CMA", "no");
    sandbox::set_variable("FI_WEFT_HMEM_DIRECT_MIN", "1G");
    receives_end_once(FI_ECONNRESET);
    // Cross-memory calls do not reach a device.
    if target().link == "shm" && !target().meets(Gpu) {
        sandbox::unset_variable("FI_WEFT_CMA");
        receives_end_once(0);
    }
}

fn receives_end_once(matched_error: i32) {
    let node = Node::open();
    let (bystander, wildcard) = (node.spawn_echo(), node.recv(8).post());
    let victim = node.spawn(|node, parent| {
        (1..=3).for_each(|tag| _ = node.send(parent.addr, &pattern(0, LONG)).tag(tag).post());
        node.mark(parent.addr);
        parent.await_death();
    });
    node.await_mark();
    let claim = node.recv(0).tag(1).flags(FI_PEEK | FI_CLAIM).post();
    node.wait(&claim);
    let [directed, matched] =
        [(8, 9), (LONG, 2)].map(|(len, tag)| node.recv(len).tag(tag).from(victim.addr).post());
    let dead = victim.kill();

    assert_eq!(node.outcome(&directed).error, FI_ECONNRESET);
    assert_eq!(node.outcome(&matched).error, matched_error);
    assert_eq!(node.recv(LONG).tag(1).flags(FI_CLAIM).context_of(&claim).error(), FI_ECONNRESET);

    // The RTS that nothing had matched is either forgotten, or fails its receive.
    let late = node.recv(LONG).tag(3).from(dead).post();
    node.settle();
    _ = node.endpoint.cancel(late.context());
    assert!(matches!(node.outcome(&late).error, FI_ECANCELED | FI_ECONNRESET));
    node.assert_echoes(&bystander);
    assert!(!wildcard.is_done());
}

/// The operations of 128 dying peers and of a survivor lie mixed in the same queues.
fn many_peers_die_at_once() {
    const ENDPOINTS: usize = 16;
    let node = Node::open();
    let survivor = node.spawn(|node, parent| {
        node.mark(parent.addr);
        node.listen(&parent);
        (0..4).for_each(|tag| _ = node.send(parent.addr, &pattern(0, 8)).tag(tag).done());
        (0..4).for_each(|tag| _ = node.recv(8).tag(tag).done());
        node.listen(&parent);
    });
    node.await_mark();
    let spawn_victim = |()| {
        node.spawn(|node, parent| {
            let endpoints = [(); ENDPOINTS].map(|()| node.sibling(&node.cq, &node.cq));
            for endpoint in &endpoints {
                parent.send(&endpoint.name().unwrap());
                node.send(parent.addr, &[]).via(endpoint).done();
            }
            parent.await_death();
        })
    };
    let (victims, mut dying) = ([(); 8].map(spawn_victim), Vec::new());
    for victim in victims.iter().flat_map(|victim| [victim; ENDPOINTS]) {
        let peer = node.insert(&node.listen(victim));
        node.recv(0).from(peer).done();
        dying.push(peer);
    }

    let post = |peer, tag| {
        let send = node.send(peer, &pattern(0, 8)).tag(tag).flags(FI_MATCH_COMPLETE).post();
        [send, node.recv(8).from(peer).tag(tag).post()]
    };
    let (mut failing, mut spared) = (Vec::new(), Vec::new());
    for tag in 0..4 {
        failing.extend(dying.iter().flat_map(|&peer| post(peer, tag)));
        spared.extend(post(survivor.addr, tag));
    }
    node.settle();
    victims.into_iter().for_each(|victim| _ = victim.kill());

    failing.iter().for_each(|operation| assert_eq!(node.outcome(operation).error, FI_ECONNRESET));
    node.settle();
    assert!(!spared.iter().any(Ticket::is_done));
    survivor.send(&[]);
    node.wait_all(&spared);
    survivor.send(&[]);
    survivor.join();
}

fn posting_on_gives_a_hard_error() {
    let node = Node::open();
    for form in [Form::Plain, Form::Inject] {
        let victim = node.spawn_echo();
        node.assert_echoes(&victim);
        let (dead, mut error) = (victim.kill(), 0);
        let send = node.send(dead, b"anyone?").form(form);
        node.until("an error", || (error = send.error(), error != 0).1);
        assert!(matches!(error, FI_ECONNRESET | FI_ECONNREFUSED), "{}", Error(error));
        node.until("a refusal", || send.error() == FI_ECONNREFUSED);
    }
}

fn what_had_arrived_is_delivered() {
    let node = Node::open();
    let victim = node.spawn(|node, parent| {
        (0..8).for_each(|n| _ = node.send(parent.addr, &pattern(n, 500)).done());
        parent.send(&[]);
        parent.await_death();
    });
    victim.recv();
    let dead = victim.kill();
    (0..8).for_each(|n| node.recv(500).from(dead).done().assert_pattern(n, 500));
}

fn one_of_eight_clients_dies_alone() {
    const ROUNDS: usize = 10;
    let node = Node::open();
    let client = |index: usize| {
        node.spawn(move |node, parent| {
            (0..ROUNDS)
                .for_each(|n| _ = node.send(parent.addr, &pattern(index + n, 2 * MIB)).done());
            parent.await_death();
        })
    };
    let mut clients: Vec<_> = (0..8).map(client).collect();
    for round in 0..ROUNDS {
        let receives: Vec<_> =
            clients.iter().map(|c| node.recv(2 * MIB).from(c.addr).post()).collect();
        if round == ROUNDS / 2 {
            node.progress();
            clients.pop().unwrap().kill();
            assert!(matches!(node.outcome(&receives[7]).error, 0 | FI_ECONNRESET));
        }
        for (index, receive) in receives[..clients.len()].iter().enumerate() {
            node.wait(receive).assert_pattern(index + round, 2 * MIB);
        }
    }
}

/// Each life answers what it hears first, and dies with later messages unread.
fn a_restarted_peer_is_reached_without_removal() {
    let (vacancy, node) = (Vacancy::new(), Node::open());
    let setup = vacancy.setup();
    let server = node.insert(&vacancy.name);
    for life in 0..6 {
        let process = node.spawn_with(setup, |node, parent| {
            let heard = node.recv(8).done().bytes;
            node.send(parent.addr, &heard).done();
            parent.await_death();
        });
        // Unless the death has been noticed, one send may go to the old life, and fail.
        let greeting = pattern(life, 8);
        let greet = || node.send(server, &greeting).flags(FI_DELIVERY_COMPLETE).error();
        assert!(greet() == 0 || (life % 2 == 1 && greet() == 0), "life {life}");
        node.recv(8).done().assert_pattern(life, 8);

        node.send(server, b"old news").done();
        let unmatched = node.send(server, &pattern(0, LARGE)).post();
        process.kill();
        if life % 2 == 1 {
            assert_eq!(node.outcome(&unmatched).error, FI_ECONNRESET);
        }
    }
}

/// There is no progress between one owner's end and the first send to the next.
fn a_port_that_is_inserted_again_reaches_its_new_owner() {
    let (vacancy, node) = (Vacancy::new(), Node::open());
    for life in 0..6 {
        let owner = node.spawn_with(vacancy.setup(), |node, parent| {
            node.recv(8).done().assert_pattern(life, 8);
            node.listen(&parent);
        });
        let error = node.send(owner.addr, &pattern(life, 8)).flags(FI_DELIVERY_COMPLETE).error();
        assert_eq!(error, 0, "life {life}");
        if life % 2 == 0 {
            owner.send(&[]);
            owner.join();
        } else {
            owner.kill();
        }
    }
}

fn so_does_one_whose_old_owners_call_is_yet_to_be_accepted() {
    for killed in [false, true] {
        let (vacancy, node) = (Vacancy::new(), Node::open());
        let old = node.spawn_with(vacancy.setup(), |node, parent| {
            node.send(parent.addr, b"farewell").flags(FI_INJECT_COMPLETE).done();
            parent.send(&[]);
            parent.recv();
        });
        old.recv();
        if killed {
            old.kill();
        } else {
            old.send(&[]);
            old.join();
        }
        let new = node.spawn_with(vacancy.setup(), |node, parent| {
            node.recv(8).done().assert_pattern(1, 8);
            node.listen(&parent);
        });
        node.send(new.addr, &pattern(1, 8)).flags(FI_DELIVERY_COMPLETE).done();
        new.send(&[]);
        new.join();
    }
}

/// A rank that greets everyone dies and restarts, while the others make first contact again and again.
fn survivors_lose_nothing_while_a_rank_restarts() {
    const NOISE: u64 = 1 << 40;
    let vacancy = Vacancy::new();
    let setup = vacancy.setup();
    group(4, |rank| {
        for _ in 0..20 {
            let node = Node::open();
            let names = rank.gather(&node.name());
            let restarted = (rank.index == 0).then(|| {
                Child::spawn(|_| {
                    let node = setup.open();
                    let greet = |name: &Vec<u8>| {
                        _ = node.send(node.insert(name), &[0; 20 * KIB]).tag(NOISE).attempt()
                    };
                    names.iter().for_each(greet);
                    (0..100).for_each(|_| node.progress());
                    sandbox::crash();
                })
            });
            let noise = node.recv(20 * KIB).tag(NOISE).post();
            let failing = node.send(node.insert(&vacancy.name), &pattern(0, LARGE)).attempt();
            all_to_all(&node, rank, &[8, 20 * KIB, 8]);
            failing.iter().for_each(|send| assert_ne!(node.outcome(send).error, 0));
            restarted.into_iter().for_each(Child::kill);
            rank.barrier(|| node.progress());
            _ = node.endpoint.cancel(noise.context());
            node.outcome(&noise);
        }
    });
}

/// Kills four ranks at moments from their start to the midst of their traffic. Their addresses must
/// be free for the next four.
fn killed_ranks_leave_no_port() {
    let vacancies = [(); 4].map(|()| Vacancy::new());
    let rank = |vacancy: &Vacancy| {
        Child::spawn(|_| {
            let node = vacancy.setup().open();
            let all = vacancies.each_ref().map(|other| node.insert(&other.name));
            for dest in all.into_iter().cycle() {
                node.recv(LARGE).post();
                _ = node.send(dest, &pattern(0, LARGE)).try_post();
                (0..100).for_each(|_| node.progress());
            }
        })
    };
    for moment in 0..40 {
        let ranks = vacancies.each_ref().map(rank);
        std::thread::sleep(Duration::from_micros(10 * moment * moment));
        ranks.into_iter().for_each(Child::kill);
    }
    vacancies.iter().for_each(|vacancy| vacancy.setup().open().close());
}

fn killed_ranks_leave_no_file_or_segment() {
    const FOLDERS: [&str; 3] = ["/dev/shm", "/tmp", "/run"];
    sandbox::load_providers();
    FOLDERS.iter().for_each(|folder| sandbox::cover(folder, "size=64m"));
    std::env::set_current_dir("/tmp").unwrap();
    killed_ranks_leave_no_port();
    for folder in FOLDERS {
        let left: Vec<_> = std::fs::read_dir(folder).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }
    let segments = std::fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    assert_eq!(segments.lines().nth(1), None);
}
