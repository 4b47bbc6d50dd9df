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
fn the_soft_limit_on_descriptors_is_raised() {
    let script = r#"ulimit -Sn 100 && ulimit -Hn 900 && exec "$0" run -- sh -c 'ulimit -Sn'"#;
    assert_eq!(outcome(command("sh").args(["-c", script, crate::WEFT])).1, "900\n");
}

/// Loading it can take 0.2 s.
#[test]
fn libfabric_is_not_loaded() {
    let loaded = outcome(weft(&["run", "--print"]).env("LD_DEBUG", "files")).2;
    assert!(loaded.contains("file=libc.so") && !loaded.contains("file=libfabric"), "{loaded}");
}

/// Runs `script` in an empty folder, with the command as `$0`.
fn in_a_folder(script: &str, argument: &str) -> (Option<i32>, String, String) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    outcome(command("sh").current_dir(&folder).args(["-c", script, crate::WEFT, argument]))
}

#[test]
fn an_mpich_without_libfabric_gets_a_warning() {
    for (device, warned) in [("ch3:nemesis", true), ("ch4:ucx", true), ("ch4:ucx,ofi", false)] {
        let script = r#"printf '#!/bin/sh\necho "options: --with-device=%s"\n' "$1" >mpiexec.hydra &&
            chmod +x mpiexec.hydra && ln -s mpiexec.hydra mpirun && touch mpichversion &&
            PATH=$PWD exec "$0" run -- mpirun"#;
        let (status, _, stderr) = in_a_folder(script, device);
        assert_eq!((status, stderr.contains(device)), (Some(0), warned), "{stderr}");
    }
}

#[test]
fn mpich_keeps_its_nodes_unless_told() {
    let nolocal = |flags: &[&str]| outcome(weft(flags).args(["printenv", "MPIR_CVAR_NOLOCAL"])).1;
    assert_eq!([nolocal(&["run"]), nolocal(&["run", "--mpich-nolocal"])], ["", "1\n"]);
}

#[test]
fn cm_is_forced_only_where_no_job_can_ask_for_ulfm() {
    for (launcher, pml) in [
        ("./mpirun", "cm\n"),
        ("./mpirun OMPI_MCA_mpi_ft_enable=1", ""),
        ("./mpirun ignored=--with-ft", ""),
        ("script/mpirun", ""),
    ] {
        let script = r#"cp "$(command -v env)" mpirun && mkdir script &&
            printf '#!/bin/sh\nexec "$@"\n' >script/mpirun && chmod +x script/mpirun &&
            exec "$0" run -- $1 printenv OMPI_MCA_pml"#;
        let (_, stdout, stderr) = in_a_folder(script, launcher);
        assert_eq!((stdout.as_str(), stderr.as_str()), (pml, ""), "{launcher}");
    }
}
