//! Control calls beside transfers. fi_domain(3) makes them thread safe at every threading level,
//! unless the program asks for `FI_PROGRESS_CONTROL_UNIFIED`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use weft_client::{Endpoint, Stack};

use crate::harness::*;

cases! {
    addresses_come_and_go [Weft],
    regions_come_and_go [Weft],
    a_closed_region_is_written_no_more [Weft],
    endpoints_queues_and_counters_come_and_go [Weft],
    endpoints_come_and_go_on_the_busy_queue [Weft],
    unified_progress_is_granted [Weft, Libfabric2],
}

/// How many rounds of transfers and of control calls must each have passed.
const ROUNDS: usize = 40;

fn open() -> Node {
    Setup { threading: FI_THREAD_DOMAIN, ..Setup::with(FI_RMA) }.open()
}

/// Repeats `transfers` in this thread and `control` in another, until each has had [`ROUNDS`].
/// Each is given its own round, and `control` also the count of the transfers' rounds.
fn side_by_side(
    node: &Node,
    transfers: impl Fn(usize),
    control: impl Fn(&Stack, usize, &AtomicUsize) + Sync,
) {
    let (stack, transferred): (&Stack, _) = (node, AtomicUsize::new(0));
    thread::scope(|scope| {
        let controller = scope.spawn(|| {
            let rounds = (0..).take_while(|&round| round.min(transferred.load(SeqCst)) < ROUNDS);
            rounds.for_each(|round| control(stack, round, &transferred));
        });
        while !controller.is_finished() {
            transfers(transferred.load(SeqCst));
            transferred.fetch_add(1, SeqCst);
        }
    });
}

/// Runs `control` beside transfers that look up addresses, sources and a region.
fn beside_traffic(control: impl Fn(&Stack, usize) + Sync) {
    let node = open();
    let (echo, myself, _region) =
        (node.spawn_echo(), node.insert(&node.name()), node.register(&[0; 8]));
    let at = Remote { peer: myself, addr: 0, key: KEY };
    let transfers = |_| {
        for n in 0..50 {
            let receive = node.recv(8).from(myself).tag(1).post();
            node.send(myself, &pattern(n, 8)).tag(1).form(Form::Inject).post();
            let done = node.wait(&receive);
            assert_eq!((done.source, done.bytes), (myself, pattern(n, 8)));
            node.write(at, &pattern(n, 8)).done();
            node.read(at, 8).done().assert_pattern(n, 8);
        }
        node.assert_echoes(&echo);
    };
    side_by_side(&node, transfers, |stack, round, _| control(stack, round));
}

/// Each of the first rounds inserts more than the last, so that the vector's tables keep growing.
fn addresses_come_and_go() {
    beside_traffic(|stack, round| {
        let own = stack.endpoint.name().unwrap();
        let insert = |host: usize| {
            // From 127.1.0.0 on, which is loopback. Nothing is sent to these.
            let mut name = own.clone();
            name[4..8].copy_from_slice(&(0x7f01_0000 + host as u32).to_be_bytes());
            (stack.av.insert(&name).unwrap(), name)
        };
        let inserted: Vec<_> = (0..20 * round.min(ROUNDS)).map(insert).collect();
        for (index, name) in inserted {
            assert_eq!(stack.av.lookup(index), Ok(name));
            stack.av.remove(index).unwrap();
        }
    });
}

fn regions_come_and_go() {
    beside_traffic(|stack, round| {
        let register = |key| Region::register(&stack.domain, &[0; 8], key, FI_REMOTE_WRITE, 1);
        let mut regions: Vec<_> = (0..20 * round.min(ROUNDS) as u64).map(register).collect();
        for (region, key) in regions.iter_mut().zip(0..) {
            assert_eq!((region.mr().key(), region.first_word()), (key, 0));
            region.close();
        }
    });
}

fn a_closed_region_is_written_no_more() {
    let node = open();
    let at = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    let write = |round| {
        assert!(matches!(node.write(at, &pattern(round, LARGE)).error(), 0 | FI_EACCES));
    };
    side_by_side(&node, write, |stack, _, writes| {
        let mut region = Region::register(&stack.domain, &[0; LARGE], KEY, FI_REMOTE_WRITE, 1);
        until("a write", || region.first_word() != 0);
        region.close();
        let (contents, at_close) = (region.contents(), writes.load(SeqCst));
        until("two more writes", || writes.load(SeqCst) >= at_close + 2);
        assert!(region.contents() == contents, "it was written after close");
    });
}

fn endpoints_queues_and_counters_come_and_go() {
    beside_traffic(|stack, _| {
        for opened in [(); 4].map(|()| Dedicated::open(stack)) {
            stack.av.remove(opened.addr).unwrap();
            opened.close();
        }
    });
}

fn endpoints_come_and_go_on_the_busy_queue() {
    beside_traffic(|stack, _| {
        let endpoint = Endpoint::open(&stack.domain, &stack.info).unwrap();
        endpoint.bind(&stack.av, 0).unwrap();
        endpoint.bind(&stack.cq, FI_TRANSMIT | FI_RECV).unwrap();
        endpoint.enable().unwrap();
        endpoint.close().unwrap();
    });
}

/// libfabric 2 has one field for the progress model, `data_progress`. Programs also ask in the other.
fn unified_progress_is_granted() {
    let fields: [fn(&mut fi_domain_attr) -> &mut u32; 2] =
        [|attr| &mut attr.data_progress, |attr| &mut attr.control_progress];
    sandbox::load_providers();
    let threads = usage::threads();
    for field in fields {
        for threading in [FI_THREAD_DOMAIN, FI_THREAD_COMPLETION, FI_THREAD_SAFE] {
            let mut hints = target().hints(FI_TAGGED);
            hints.domain_mut().threading = threading;
            *field(hints.domain_mut()) = FI_PROGRESS_CONTROL_UNIFIED;
            let mut info = hints.query().get().unwrap();
            assert_eq!(*field(info.domain_mut()), FI_PROGRESS_CONTROL_UNIFIED);

            let stack = Stack::open(info, Default::default()).unwrap();
            let myself = stack.av.insert(&stack.endpoint.name().unwrap()).unwrap();
            Flow::new(&stack.endpoint, &stack.cq, myself).loop_back(0);
            assert_eq!(usage::threads(), threads, "it implies manual progress");
            stack.close().unwrap();
        }
    }
}
