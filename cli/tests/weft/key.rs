use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::{WEFT, outcome, weft};

fn run(home: &Path, arguments: &[&str]) -> Command {
    let mut run = weft(&["run"]);
    run.args(arguments).env("HOME", home);
    run
}

/// The key that a job gets, and what is said of it.
fn key(home: &Path) -> (String, String) {
    let (status, stdout, stderr) = outcome(&mut run(home, &["printenv", "FI_WEFT_MPI_KEY"]));
    assert_eq!((status, stdout.len()), (Some(0), 65), "{stdout}{stderr}");
    (stdout, stderr)
}

#[test]
fn a_user_has_one_key_that_nobody_else_can_read() {
    let [home, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let keys = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| key(home.path()))).map(|job| job.join().unwrap())
    });
    let file = home.path().join(".config/weft/key");
    let kept = (fs::read_to_string(&file).unwrap(), String::new());
    assert!(keys.iter().all(|key| *key == kept), "{keys:?}");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
    assert_ne!(key(other.path()), kept);

    let printed = outcome(&mut run(home.path(), &["--print"])).1;
    assert!(printed.contains("FI_WEFT_MPI_KEY") && !printed.contains(kept.0.trim()), "{printed}");
}

#[test]
fn a_file_that_cannot_serve_is_named_and_the_job_is_keyed_all_the_same() {
    let home = tempfile::tempdir().unwrap();
    let (file, (first, _)) = (home.path().join(".config/weft/key"), key(home.path()));
    let assert_named = |cause: &str| {
        let (key, said) = key(home.path());
        assert!(said.contains(file.to_str().unwrap()) && said.contains(cause), "{said}");
        assert_ne!(key, first);
    };
    fs::write(&file, "\n").unwrap();
    assert_named("one line of text; remove it");
    fs::write(&file, &first).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    assert_named("others can read");
    fs::remove_dir_all(home.path().join(".config")).unwrap();
    fs::write(home.path().join(".config"), "").unwrap();
    assert_named("set XDG_CONFIG_HOME");
}

#[test]
fn no_file_is_made_for_a_job_that_needs_none() {
    let home = tempfile::tempdir().unwrap();
    let show = ["printenv", "FI_WEFT_MPI_KEY"];
    assert_eq!(outcome(run(home.path(), &show).env("FI_WEFT_UUID", "mine")).1, "");
    assert_eq!(outcome(run(home.path(), &["--no-key"]).args(show)).1, "");
    let mut nested = run(home.path(), &["--no-key"]);
    assert_eq!(outcome(nested.args(show).env("FI_WEFT_MPI_KEY", "outer")).1, "\n");
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}

/// Whether a probe under `weft run` lets in one that has the key `theirs`.
fn admits(variables: &[(&str, &str)], theirs: &str) -> bool {
    let home = tempfile::tempdir().unwrap();
    let mut listener = run(home.path(), &[WEFT, "probe", "--listen", "1"]);
    let mut listener = listener.envs(variables.to_vec()).stdout(Stdio::piped()).spawn().unwrap();
    let report = BufReader::new(listener.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let mut caller = weft(&["probe", "--call", report["address"].as_str().unwrap()]);
    let (status, _, said) = outcome(caller.env("FI_WEFT_UUID", theirs));
    listener.kill().unwrap();
    listener.wait().unwrap();
    assert!(status == Some(0) || said.contains("another job key"), "{said}");
    status == Some(0)
}

#[test]
fn only_a_rank_is_keyed_and_the_users_own_key_wins() {
    assert!(admits(&[], ""));
    assert!(!admits(&[("PMI_RANK", "0")], ""));
    assert!(admits(&[("PMI_RANK", "0"), ("FI_WEFT_MPI_KEY", "k"), ("FI_WEFT_UUID", "u")], "u"));
}

#[test]
fn libfabrics_log_does_not_show_it() {
    let mut probe = weft(&["probe"]);
    probe.envs([("FI_WEFT_MPI_KEY", "hush-hush"), ("FI_LOG_LEVEL", "debug")]);
    let (status, _, log) = outcome(&mut probe);
    assert!(status == Some(0) && log.contains("iface=lo") && !log.contains("hush-hush"), "{log}");
}
