use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::{WEFT, build_folder, command, outcome, weft};

/// Runs the doctor, and gives its exit status and what it said of `check`.
fn finding(doctor: &mut Command, check: &str) -> (i32, String) {
    let (status, stdout, stderr) = outcome(doctor.arg("--json"));
    let report: Value = serde_json::from_str(&stdout).expect(&stderr);
    assert_eq!(report["ok"], status == Some(0));
    let found = report["findings"].as_array().unwrap().iter().find(|it| it["check"] == check);
    let part = |name| found.expect(&stdout)[name].as_str().unwrap_or_default();
    (status.unwrap(), ["status", "detail", "remedy"].map(part).join(" | "))
}

#[test]
fn it_ends_with_an_exchange_on_the_link_that_would_serve() {
    let (status, stdout, _) = outcome(&mut weft(&["doctor"]));
    assert_eq!(status, Some(0), "{stdout}");
    assert!(stdout.ends_with("bytes over shm\n") && !stdout.contains("settings"), "{stdout}");

    let (status, said) = finding(weft(&["doctor"]).env("FI_WEFT_LINKS", "tcp"), "exchange");
    assert!(status == 0 && said.starts_with("ok") && said.contains("over tcp"), "{said}");
}

#[test]
fn a_rail_that_carries_nothing_is_a_warning() {
    let rails = |list| finding(weft(&["doctor"]).env("FI_WEFT_RAILS", list), "rails").1;
    let said = rails("127.0.0.1,::1");
    assert!(said.starts_with("ok | 127.0.0.1, ::1 each carry a share"), "{said}");
    let said = rails("lo,nonesuch0");
    assert!(said.starts_with("warning | only ") && said.contains("the rail nonesuch0"), "{said}");
}

#[test]
fn a_bad_variable_fails_by_name() {
    let (status, said) = finding(weft(&["doctor"]).env("FI_WEFT_TIMEOUT", "soon"), "settings");
    assert!(status == 1 && said.starts_with("failed") && said.contains("TIMEOUT=soon"), "{said}");
}

#[test]
fn a_library_that_libfabric_overlooks_is_a_warning() {
    let folder = build_folder();
    let mut doctor = command(folder.path().join("weft"));
    let (status, said) = finding(doctor.arg("doctor").env("FI_PROVIDER_PATH", "/none"), "provider");
    assert!(status == 0 && said.starts_with("warning") && said.contains("export FI_"), "{said}");
}

#[test]
fn a_library_that_cannot_load_fails() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libweft-fi.so"), "not a library").unwrap();
    let mut doctor = weft(&["doctor"]);
    let (status, said) = finding(doctor.env("FI_PROVIDER_PATH", folder.path()), "provider");
    assert!(status == 1 && said.starts_with("failed | libfabric cannot load it"), "{said}");
}

#[test]
fn a_low_limit_has_a_remedy() {
    let mut doctor = command("sh");
    doctor.args(["-c", r#"ulimit -n 256 && exec "$0" doctor "$@""#, WEFT]);
    let (status, said) = finding(&mut doctor, "descriptors");
    assert!(status == 0 && said.starts_with("warning | 256") && said.contains("nofile"), "{said}");
}

#[test]
fn a_launcher_that_fails_or_is_given_a_program_is_named() {
    for (launcher, detail) in [
        (&["no-such-launcher"][..], "cannot run no-such-launcher"),
        (&["sh", "-c", r"printf 'no\033[2J route\n'; exit 3"], r"no\u{1b}[2J route"),
        (&["env", "true"], "no rank reported"),
    ] {
        let (status, stdout, _) = outcome(weft(&["doctor", "--"]).args(launcher));
        assert!(status == Some(1) && stdout.starts_with("FAILED   launcher"), "{stdout}");
        assert!(stdout.contains(detail) && stdout.contains("without a program"), "{stdout}");
    }
}
