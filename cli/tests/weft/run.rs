use std::os::unix::process::ExitStatusExt;

use crate::{build_folder, command, outcome, weft};

#[test]
fn the_status_is_the_commands() {
    assert_eq!(outcome(&mut weft(&["run", "--", "sh", "-c", "exit 42"])).0, Some(42));
    assert_eq!(weft(&["run", "sh", "-c", "kill $$"]).status().unwrap().signal(), Some(15));
    assert_eq!(outcome(&mut weft(&["run", "--", "/"])).0, Some(126));
    let (status, _, stderr) = outcome(&mut weft(&["run", "--", "no-such-program"]));
    assert_eq!(status, Some(127));
    assert!(stderr.contains("cannot run no-such-program"), "{stderr}");
}

#[test]
fn what_is_printed_is_what_is_set() {
    let environment = |script: &str| {
        let (_, stdout, stderr) = outcome(command("sh").args(["-c", script, crate::WEFT]));
        assert_eq!(stderr, "");
        stdout
    };
    let set = environment(r#""$0" run -- env | sort"#);
    assert!(set.contains("FI_PROVIDER=weft\n"), "{set}");
    assert_eq!(set, environment(r#"eval "$("$0" run --print -- false)"; env | sort"#));
    assert_eq!(set, environment(r#""$0" run -- "$0" run -- env | sort"#));
}

#[test]
fn a_setting_against_weft_is_kept_with_a_warning() {
    let mut run = weft(&["run", "--", "printenv", "FI_PROVIDER"]);
    let (_, stdout, stderr) = outcome(run.env("FI_PROVIDER", "tcp"));
    assert_eq!(stdout, "tcp\n");
    assert!(stderr.contains("FI_PROVIDER=tcp may take the job off weft"), "{stderr}");

    for (arguments, named) in [
        ("--mca pml ob1", "OMPI_MCA_pml=ob1"),
        ("-x FI_PROVIDER=weft,tcp", "FI_PROVIDER=weft,tcp"),
        ("-genv MPIR_CVAR_CH4_NETMOD ucx", "MPIR_CVAR_CH4_NETMOD=ucx"),
    ] {
        let stderr = outcome(weft(&["run", "--", "true"]).args(arguments.split(' '))).2;
        assert!(stderr.contains(named), "{arguments}: {stderr}");
    }
    assert_eq!(outcome(&mut weft(&["run", "--", "true", "--mca", "btl", "self"])).2, "");
}

#[test]
fn the_users_path_is_extended() {
    let folder = build_folder();
    let mut run = command(folder.path().join("weft"));
    run.args(["run", "--", "printenv", "FI_PROVIDER_PATH"]).env("FI_PROVIDER_PATH", "/others");
    let ours = folder.path().canonicalize().unwrap();
    assert_eq!(outcome(&mut run).1, format!("/others:{}\n", ours.display()));
}

#[test]
fn an_mpich_without_libfabric_gets_a_warning() {
    for (device, warned) in [("ch3:nemesis", true), ("ch4:ofi", false)] {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let script = r#"printf '#!/bin/sh\necho "MPICH Device:  %s"\n' "$1" >mpichversion &&
            chmod +x mpichversion && cp mpichversion mpiexec.hydra && ln -s mpiexec.hydra mpirun &&
            PATH=$PWD exec "$0" run -- mpirun"#;
        let mut shell = command("sh");
        shell.current_dir(&folder).args(["-c", script, crate::WEFT, device]);
        let (status, _, stderr) = outcome(&mut shell);
        assert_eq!((status, stderr.contains(device)), (Some(0), warned), "{stderr}");
    }
}
