use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{outcome, weft};

fn job(script: &str) -> Command {
    weft(&["run", "--summary", "--", "sh", "-c", script])
}

const RANKS: &str = r#"exec >&2
    echo first
    echo "weft shm peers=1 sent=2 sent_bytes=30 rma_sent=0 rank=0 host=a pid=1"
    echo "weft shm peers=1 sent=1 sent_bytes=400 rma_sent=5 rank=0 host=a pid=1"
    echo "50% weft shm peers=1 sent=4 sent_bytes=1000 rma_sent=1 rank=1 host=b pid=1"
    printf 'weft \033[2J peers=1 sent=1 sent_bytes=1 rma_sent=0\n'
    printf 'weft is \377 no statistic'
    exit 3"#;

#[test]
fn statistics_become_one_table_and_the_rest_passes() {
    let output = job(RANKS).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    let table = r"weft carried:
  link       hosts  processes  messages  bytes  RMA operations
  \u{1b}[2J  1      1          1         1      0
  shm        2      2          7         1430   6
";
    let expected = [b"first\n50% \nweft is \xff no statistic\n", table.as_bytes()].concat();
    assert_eq!(output.stderr.escape_ascii().to_string(), expected.escape_ascii().to_string());

    let asked = job(RANKS).env("FI_WEFT_STATS", "1").output().unwrap().stderr;
    assert_eq!(String::from_utf8_lossy(&asked).matches("peers=1").count(), 4);
}

#[test]
fn a_job_that_weft_did_not_carry_gets_a_warning() {
    let (status, stdout, stderr) = outcome(&mut job("echo out"));
    assert_eq!((status, stdout.as_str()), (Some(0), "out\n"));
    assert!(stderr.starts_with("weft: warning: weft carried nothing"), "{stderr}");
    assert_eq!(outcome(&mut weft(&["run", "--summary", "no-such-program"])).0, Some(127));
}

#[test]
fn a_prompt_is_shown_and_a_signal_reaches_the_job() {
    let mut running =
        job("printf ready >&2; exec sleep 60").stderr(Stdio::piped()).spawn().unwrap();
    let mut prompt = [0; 5];
    running.stderr.as_mut().unwrap().read_exact(&mut prompt).unwrap();
    assert_eq!(&prompt, b"ready");
    kill_process(Pid::from_child(&running), Signal::TERM).unwrap();
    assert_eq!(running.wait().unwrap().signal(), Some(15));
}

#[test]
fn a_daemon_that_keeps_stderr_open_is_not_awaited() {
    let mut job = job("exec 3<&0; cat <&3 & echo started");
    let mut running = job.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let _keeps_the_daemon = running.stdin.take();
    let started = BufReader::new(running.stdout.take().unwrap()).lines().next();
    assert_eq!(started.unwrap().unwrap(), "started");
    assert!(running.wait().unwrap().success());
}
