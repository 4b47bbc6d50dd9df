//! A failure is put into each allocation and system call of two endpoints' lives, in turn.

use std::time::{Duration, Instant};

use crate::harness::fault::{self, Fault};
use crate::harness::*;

cases! {
    each_allocation_may_fail [Weft],
    memory_may_run_out_at_each_allocation [Weft],
    each_system_call_may_lack_memory [Weft],
    each_system_call_may_be_missing [Weft],
}

/// How long a shortage lasts, once a wait has met it.
const SHORTAGE: Duration = Duration::from_millis(1);

/// Two endpoints open, exchange a message each way, and close. Any call or operation may fail, but
/// none may hang. Returns whether all succeeded.
fn live(fault: &Fault, passes: usize, failures: usize) -> bool {
    let setup = Setup::blocking();
    let infos = [(); 2].map(|()| setup.info());
    fault.arm(passes, failures);
    let [Ok(one), Ok(other)] = infos.map(|info| setup.try_open_with(info)) else { return false };
    let until = |awaited, done: &dyn Fn() -> bool| {
        let start = Instant::now();
        until(awaited, || {
            if fault.has_struck() && start.elapsed() > SHORTAGE {
                fault.disarm();
            }
            [&one, &other].into_iter().for_each(Node::progress);
            done()
        });
    };
    let pass = |from: &Node, to: &Node| {
        let dest = from.av.insert(&to.name()).ok()?;
        let receive = to.recv(100).try_post().ok()?;
        let payload = pattern(passes, 100);
        let send = from.send(dest, &payload).flags(FI_DELIVERY_COMPLETE).try_post().ok()?;
        until("the send to end", &|| send.is_done());
        (from.outcome(&send).error == 0).then_some(())?;
        until("the message", &|| receive.is_done());
        to.wait(&receive).assert_pattern(passes, 100);
        Some(())
    };
    let passed = pass(&one, &other).and_then(|()| pass(&other, &one));
    [one, other].into_iter().for_each(Node::close);
    passed.is_some()
}

fn fail_in_turn(fault: &Fault, failures: usize) {
    assert!(live(fault, 0, 0));
    let (before, mut refusals) = (usage::Holdings::now(), 0);
    for passes in 0.. {
        let succeeded = live(fault, passes, failures);
        if !fault.disarm() {
            assert!(succeeded && passes > 20, "after {passes} passes");
            break;
        }
        refusals += usize::from(!succeeded);
    }
    assert!(refusals > 0 || failures == 1, "no failure had any effect");
    before.assert_no_growth();
}

fn each_allocation_may_fail() {
    fail_in_turn(&fault::ALLOCATIONS, 1);
}

fn memory_may_run_out_at_each_allocation() {
    fail_in_turn(&fault::ALLOCATIONS, usize::MAX);
}

fn each_system_call_may_lack_memory() {
    fault::intercept_calls(|| libc::ENOMEM);
    fail_in_turn(&fault::CALLS, 1);
}

fn each_system_call_may_be_missing() {
    fault::intercept_calls(|| libc::ENOSYS);
    fail_in_turn(&fault::CALLS, 1);
}
