//! What the command does about GPUs, on the stand-in for the driver.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::{outcome, weft};

/// A folder with the stand-in, and in `memory` its allocations.
fn stand_in() -> TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../fabtests/gpu/stand-in/driver.c");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", source, "-o"]).arg(folder.path().join("libcuda.so.1"));
    assert!(cc.status().unwrap().success());
    fs::create_dir(folder.path().join("memory")).unwrap();
    folder
}

/// The status and the output of `weft`, with `folder` for the driver and with `variables`.
fn said(folder: &TempDir, variables: &[(&str, &str)], arguments: &str) -> (i32, String) {
    let mut command = weft(&Vec::from_iter(arguments.split(' ')));
    command
        .env("LD_LIBRARY_PATH", folder.path())
        .env("CUDA_STAND_IN", folder.path().join("memory"));
    let (status, stdout, stderr) = outcome(command.envs(variables.iter().copied()));
    (status.unwrap(), stdout + &stderr)
}

const ON: (&str, &str) = ("FI_WEFT_HMEM", "yes");

#[test]
fn each_command_uses_the_driver() {
    let folder = stand_in();
    for (variables, arguments, expected) in [
        (&[][..], "doctor --gpu", "local peers map long messages"),
        (&[("FI_WEFT_LINKS", "tcp")], "doctor --gpu", "staged through the host, over tcp"),
        (&[], "doctor", "unused without FI_WEFT_HMEM=yes; the driver has CUDA 12.0"),
        (&[ON], "run --print", "MPIR_CVAR_CH4_OFI_ENABLE_HMEM=1"),
        (&[], "bench gpu -s 1M -r 1 --iterations 2", "FI_WEFT_HMEM_DIRECT_MIN=16G"),
    ] {
        let (status, said) = said(&folder, variables, arguments);
        assert!(status == 0 && said.contains(expected) && !said.contains("missing"), "{said}");
    }
    assert!(!said(&folder, &[], "run --print").1.contains("HMEM"));
}

/// One that was built without CUDA aborts if it is turned on.
#[test]
fn cuda_is_turned_on_only_in_an_open_mpi_that_has_it() {
    let (folder, prefix) = (stand_in(), tempfile::tempdir().unwrap());
    let [bin, plugins] = ["bin", "lib/openmpi"].map(|it| prefix.path().join(it));
    [&bin, &plugins].into_iter().for_each(|it| fs::create_dir_all(it).unwrap());
    fs::copy("/usr/bin/env", bin.join("mpirun")).unwrap();
    let job = format!("run --no-key -- {}/mpirun", bin.display());
    let is_turned_on = || said(&folder, &[ON], &job).1.contains("OMPI_MCA_opal_cuda_support=1");

    assert!(!is_turned_on());
    fs::write(plugins.join("mca_btl_smcuda.so"), "").unwrap();
    assert!(is_turned_on());
}

#[test]
fn a_library_that_is_no_driver_is_named() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libcuda.so.1"), "not a library").unwrap();
    let (status, text) = said(&folder, &[], "doctor --gpu");
    assert!(
        status == 1 && text.contains("no driver of CUDA 12") && text.contains("libcuda"),
        "{text}"
    );
    assert!(!said(&folder, &[ON], "run --print").1.contains("ENABLE_HMEM"));
}
