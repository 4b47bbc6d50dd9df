//! Runs each case in a process group of its own, and leaves none of it behind.

use std::io::Write;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Failed, Trial};
use rustix::process::{self, Signal, WaitOptions};

use super::log::Capture;
use super::target::Target;
use super::wait::case_limit;
use super::{Case, Child, sandbox};

/// How many of the last lines of a failed case's log are shown.
const SHOWN_LINES: usize = 40;

/// Runs the cases that apply to the provider and that the command line selects.
pub(crate) fn run(modules: &[&'static [Case]]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Only a process with one thread may fork.
    arguments.test_threads = Some(1);

    // Once for all cases, and before the handlers that it may install are removed.
    weft_client::load().expect("the suite needs libfabric");
    sandbox::restore_default_signals();
    sandbox::limit_descriptors(None);
    process::set_child_subreaper(Some(process::getpid())).expect("adopting orphans");
    let target = match Target::find() {
        Ok(target) => target,
        Err(reason) => {
            eprintln!("error: {reason}");
            return ExitCode::FAILURE;
        }
    };

    let applies = |case: &&Case| case.needs.iter().all(|&need| target.meets(need));
    let (cases, others): (Vec<_>, Vec<_>) = modules.iter().copied().flatten().partition(applies);
    if !arguments.list {
        let link = if target.is_weft() { format!(" over {}", target.link) } else { String::new() };
        println!("{}{link}: {} cases do not apply", target.provider, others.len());
    }
    let trial = |case: &'static Case| Trial::test(case.name(), move || run_case(case));
    libtest_mimic::run(&arguments, cases.into_iter().map(trial).collect()).exit_code()
}

fn run_case(case: &Case) -> Result<(), Failed> {
    // The case would print what we left in the buffer, as its own.
    std::io::stdout().flush()?;
    let (stdout, stderr) = (Capture::new(), Capture::new());
    let mut leader = Child::fork(|_| {
        process::setpgid(None, None).expect("making a process group");
        rustix::stdio::dup2_stdout(&stdout).expect("capturing stdout");
        rustix::stdio::dup2_stderr(&stderr).expect("capturing stderr");
        fail_together();
        (case.body)();
        // libfabric's destructor is part of the test.
        std::process::exit(0);
    });

    let ended = leader.ends_within(case_limit());
    // The leader is not yet reaped, so the group's number is still ours.
    let _ = process::kill_process_group(leader.pid(), Signal::KILL);
    let status = leader.wait();
    while process::wait(WaitOptions::empty()).is_ok() {}

    let (printed, log) = (stdout.text(), stderr.text());
    let fault = if !ended {
        format!("still running after {:?}", case_limit())
    } else if log.contains("panicked") {
        "a process panicked".into()
    } else if !status.success() {
        format!("ended with {status}")
    } else if !printed.is_empty() {
        format!("wrote to stdout: {printed}")
    } else {
        return Ok(());
    };
    // libfabric's core warns of each provider that has nothing to offer.
    let lines: Vec<_> = log.lines().filter(|line| !line.contains(":fi_getinfo_()")).collect();
    Err(format!("{fault}\n{}", lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")).into())
}

/// Makes a panic in any process of this case end them all, so that none waits out its patience.
fn fail_together() {
    let group = process::getpid();
    std::panic::set_hook(Box::new(move |panic| {
        super::Log::abandon();
        eprintln!("process {} {panic}", std::process::id());
        let _ = process::kill_process_group(group, Signal::KILL);
    }));
}
