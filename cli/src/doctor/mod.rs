//! `weft doctor`.

mod cluster;
mod finding;
mod gpu;
mod launch;
mod limits;
mod mpi;
pub(crate) mod probe;
mod rails;
pub(crate) mod rank;
mod trial;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use weft_client::sys::{FI_MAJOR, FI_MINOR};

use self::finding::{Finding, Status};
use self::trial::{Environment, Outcome};
use crate::launcher::Launcher;
use crate::library;
use crate::settings::{self, Flags};

const LINKS: &str = "FI_WEFT_LINKS";

const INSTALL_LIBFABRIC: &str = "install libfabric 1.17 or later";

const MEND: &str = "mend what is named here; `man fi_weft` describes every variable";

const NOTES: &str = "\
With a launcher it starts three short jobs as `weft run` would, and checks each host, each pair of
hosts, and the MPI. This command must be at the same path on every host.

The exit status is 1 if a check fails. Warnings leave it 0.

Examples:
  weft doctor
  weft doctor -- mpirun -np 2 --host a,b";

#[derive(Debug, clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Options {
    /// Prints the findings as JSON
    #[arg(long)]
    json: bool,

    /// Checks only that messages travel between buffers on a GPU, even without FI_WEFT_HMEM
    #[arg(long, conflicts_with = "launcher")]
    gpu: bool,

    #[command(flatten)]
    flags: Flags,

    /// A launcher and its options, without a program
    #[arg(trailing_var_arg = true)]
    launcher: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let findings = match options.launcher.as_slice() {
        [] => examine(options.gpu)?,
        launcher => cluster::examine(launcher, &options.flags)?,
    };
    let ok = findings.iter().all(|finding| finding.status != Status::Failed);
    let mut stdout = io::stdout();
    if options.json {
        writeln!(stdout, "{:#}", serde_json::json!({ "ok": ok, "findings": findings }))?;
    } else {
        findings.iter().try_for_each(|finding| writeln!(stdout, "{finding}"))?;
    }
    Ok(if ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine(only_gpu: bool) -> Result<Vec<Finding>> {
    if let Err(cause) = weft_client::load() {
        return Ok(vec![Finding::failed("libfabric", cause, INSTALL_LIBFABRIC)]);
    }
    let mut environment = Environment::new();
    let (loading, opened) = provider(&mut environment)?;
    if only_gpu && opened.report.library.is_some() {
        return Ok(vec![gpu::check(&environment, true)]);
    }
    let mut findings = vec![libfabric(), loading];
    if opened.report.library.is_some() {
        findings.extend(variables(&opened));
    }
    let works = opened.report.address.is_some();
    if works {
        findings.push(interface(&opened.report.interfaces));
        findings.extend(links(&environment));
        findings.extend(rails::check(&environment));
        findings.push(gpu::check(&environment, false));
    }
    findings.extend(limits::check());
    findings.extend(works.then(|| exchange(&environment)));
    Ok(findings)
}

fn libfabric() -> Finding {
    let version = weft_client::version();
    let (major, minor) = (FI_MAJOR(version), FI_MINOR(version));
    let file = library::loaded_libfabric().unwrap_or_else(|| "an unknown file".into());
    let detail = format!("{major}.{minor}, from {}", file.display());
    if (major, minor) < (1, 17) {
        return Finding::warning("libfabric", detail, INSTALL_LIBFABRIC);
    }
    Finding::ok("libfabric", detail)
}

/// Loads weft as any program would, or else as `weft run` would, which it adds to `environment`.
fn provider(environment: &mut Environment) -> Result<(Finding, Outcome)> {
    const CHECK: &str = "provider";
    let mut opened = trial::open(environment)?;
    if let Some(file) = &opened.report.library {
        return Ok((Finding::ok(CHECK, format!("libfabric loads {}", file.display())), opened));
    }
    match library::search_path() {
        Ok(None) => {}
        Ok(Some(path)) => {
            let remedy = format!("use `weft run`, or export {}={path}", library::PATH);
            environment.push((library::PATH, path));
            opened = trial::open(environment)?;
            if let Some(file) = &opened.report.library {
                let detail = format!("libfabric loads {}, but only if told where", file.display());
                return Ok((Finding::warning(CHECK, detail, remedy), opened));
            }
        }
        Err(error) => return Ok((Finding::failed(CHECK, "not found", error.to_string()), opened)),
    }
    let detail = format!("libfabric cannot load it\n{}", opened.remarks.join("\n"));
    Ok((Finding::failed(CHECK, detail, "build and install weft anew on this system"), opened))
}

fn variables(opened: &Outcome) -> Vec<Finding> {
    const CHECK: &str = "settings";
    let mut findings = conflicts(&Flags::default(), &Launcher::default());
    let remarks = opened.remarks.join("\n");
    if opened.report.address.is_none() {
        findings.push(Finding::failed(CHECK, remarks, MEND));
    } else if !remarks.is_empty() {
        findings.push(Finding::warning(CHECK, remarks, MEND));
    }
    findings
}

fn conflicts(flags: &Flags, launcher: &Launcher) -> Vec<Finding> {
    let warn =
        |it| Finding::warning("settings", format!("{it} may take jobs off weft"), "unset it");
    settings::conflicts(flags, launcher).into_iter().map(warn).collect()
}

fn interface(interfaces: &[String]) -> Finding {
    const CHECK: &str = "interface";
    let (best, others) = interfaces.split_first().expect("an endpoint has opened on one");
    if best.starts_with("lo ") {
        let remedy = "for jobs on several hosts, set FI_WEFT_IFACE to a network that they share";
        return Finding::warning(CHECK, format!("{best}, which no other host can reach"), remedy);
    }
    if others.is_empty() {
        return Finding::ok(CHECK, best);
    }
    Finding::ok(CHECK, format!("{best}; FI_WEFT_IFACE can choose {}", others.join(", ")))
}

/// Tries alone each link that the user allows.
fn links(environment: &Environment) -> impl Iterator<Item = Finding> {
    let allowed = env::var(LINKS).unwrap_or_default().to_lowercase();
    let links = [
        ("shm", "peers on this host", "allow memfd_create and abstract UNIX sockets"),
        ("verbs", "peers on the RDMA network", "give the RDMA port the address of FI_WEFT_IFACE"),
        ("tcp", "any peer", "set FI_WEFT_PORTS to a range that the firewall lets through"),
    ];
    links.into_iter().map(move |(link, peers, remedy)| {
        if !allowed.trim().is_empty() && !allowed.contains(link) {
            return Finding::ok(link, format!("unused: {LINKS} leaves it out"));
        }
        if link == "verbs" && !limits::has_rdma_device() {
            return Finding::ok(link, "unused: there is no RDMA device");
        }
        let only = [environment.as_slice(), &[(LINKS, link.into())]].concat();
        match trial::exchange(&only, &[]).and_then(Outcome::link) {
            Ok(_) => Finding::ok(link, format!("works, and can serve {peers}")),
            Err(error) => Finding::warning(link, format!("{error:#}"), remedy),
        }
    })
}

fn exchange(environment: &Environment) -> Finding {
    const CHECK: &str = "exchange";
    let [small, large] = probe::SIZES;
    match trial::exchange(environment, &[]).and_then(Outcome::link) {
        Ok(link) => Finding::ok(
            CHECK,
            format!("two processes traded {small} and {large} bytes over {link}"),
        ),
        Err(error) => Finding::failed(CHECK, format!("{error:#}"), MEND),
    }
}
