use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, geteuid, kill_process, waitid};
use serde_json::{Value, json};

use crate::{command, outcome, weft};

/// A process that ends with the test.
struct Target(Child);

impl Target {
    fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Waits for a probe's endpoint to open, and gives its address.
    fn address(&mut self) -> String {
        let report = BufReader::new(self.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        serde_json::from_str::<Value>(&report).unwrap()["address"].as_str().unwrap().to_owned()
    }

    fn inspect(&self, flags: &[&str]) -> (Option<i32>, String, String) {
        outcome(weft(&["inspect", &self.0.id().to_string()]).args(flags))
    }

    #[track_caller]
    fn assert_refused(&self, words: &str) {
        let (status, stdout, stderr) = self.inspect(&[]);
        assert!(status == Some(1) && stdout.is_empty() && stderr.contains(words), "{stderr}");
    }

    fn signal(&self, signal: Signal, effect: WaitIdOptions) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, signal).unwrap();
        waitid(WaitId::Pid(pid), effect | WaitIdOptions::NOWAIT).unwrap();
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The caller sleeps in `fi_cq_sread`, and its callee never polls.
#[test]
fn a_blocked_process_shows_its_peer_and_its_send_on_each_link() {
    for link in ["shm", "tcp"] {
        let settings = [("FI_WEFT_LINKS", link), ("FI_WEFT_UUID", "no matter")];
        let mut callee = Target::start(weft(&["probe"]).envs(settings));
        let peer = callee.address();
        let mut caller = Target::start(weft(&["probe", "--call", &peer]).envs(settings));
        let address = caller.address();

        // It gives its address before it sends, and can answer in between. While it is
        // descheduled it cannot answer at all.
        let look = |_| {
            let all = serde_json::from_str::<Value>(&caller.inspect(&["--json"]).1);
            all.map_or(Value::Null, |mut all| all["endpoints"][0].take())
        };
        let has_sent = |endpoint: &Value| endpoint["operations"][0]["state"] == "sending";
        let endpoint = (0..100).map(look).find(has_sent).expect("its send shows");
        assert_eq!(endpoint["address"], address);
        assert_eq!(
            [&endpoint["peers"][0]["address"], &endpoint["peers"][0]["link"]],
            [&peer, link]
        );
        let send = json!([{ "state": "sending", "peer": peer, "bytes": 1 << 20 }]);
        assert_eq!(endpoint["operations"], send);
        let (_, table, _) =
            (0..100).map(|_| caller.inspect(&[])).find(|it| !it.1.is_empty()).unwrap();
        assert!(table.contains(&format!("  sending  {peer}  ")));
    }
}

#[test]
fn a_process_that_cannot_answer_is_told_from_the_others() {
    let mut idle = Target::start(&mut weft(&["probe"]));
    idle.address();
    idle.assert_refused("is on weft, but made no libfabric call");
    idle.signal(Signal::STOP, WaitIdOptions::STOPPED);
    idle.assert_refused("is stopped");
    idle.signal(Signal::KILL, WaitIdOptions::EXITED);
    idle.assert_refused("is gone");
    idle.0.wait().unwrap();
    idle.assert_refused("is gone");

    Target::start(&mut command("cat")).assert_refused("is not on weft");
    if geteuid().is_root() {
        Target::start(command("/bin/cat").uid(65534)).assert_refused("belongs to another user");
    }
}
