//! `weft doctor -- LAUNCHER`: what shows only between hosts.
//!
//! A first job surveys the hosts. In a second, each calls the others at the addresses that the
//! first found. If all is well so far, a third uses the MPI.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;

use anyhow::Result;

use super::finding::{Finding, Status};
use super::launch::{Launch, Output};
use super::rank::{Contact, Survey};
use super::{MEND, conflicts, mpi};
use crate::launcher::Launcher;
use crate::settings::{Additions, Flags};
use crate::traffic::STATS_ON;

/// The doctor is run with a few ranks, and vouches for jobs of this many.
const CALLERS: usize = 1024;

/// One rank's survey for each host.
struct Hosts {
    surveys: Vec<Survey>,
    ranks: usize,
}

pub(super) fn examine(command: &[OsString], flags: &Flags) -> Result<Vec<Finding>> {
    let launcher = Launcher::of(command);
    let environment = Additions::new(flags, &launcher, &[STATS_ON])?.variables;
    let launch = Launch { launcher: command, environment };
    let mut findings = conflicts(flags, &launcher);

    let hosts = match Hosts::survey(&launch) {
        Ok(hosts) => hosts,
        Err(failure) => return Ok(findings.into_iter().chain([failure]).collect()),
    };
    let names = list(hosts.surveys.iter().map(|host| host.name.as_str()));
    findings.push(Finding::ok("launcher", format!("started {} ranks on {names}", hosts.ranks)));
    findings.extend(hosts.providers());
    findings.extend(hosts.shared_addresses());
    findings.push(hosts.listen_queues());
    findings.extend(hosts.links(&launch)?);
    if findings.iter().all(|finding| finding.status != Status::Failed) {
        findings.push(hosts.mpi(&launch)?);
    }
    Ok(findings)
}

impl Hosts {
    fn survey(launch: &Launch<'_>) -> Result<Self, Finding> {
        let failed = |detail| {
            let remedy = "give a launcher that works, with its options and without a program, and \
                          install weft at the same path on every host";
            Finding::failed("launcher", detail, remedy)
        };
        let output =
            launch.run(&["survey".into()]).map_err(|error| failed(format!("{error:#}")))?;
        let mut surveys: Vec<Survey> = match output {
            Output { failure: Some(failure), .. } => return Err(failed(failure)),
            Output { reports, .. } if reports.is_empty() => {
                return Err(failed("no rank reported".into()));
            }
            Output { reports, .. } => reports,
        };
        let ranks = surveys.len();
        // A rank whose endpoint did not open speaks for its host.
        surveys.sort_by_key(|it| (it.name.clone(), it.host.clone(), it.address.is_some()));
        surveys.dedup_by(|a, b| a.host == b.host);
        Ok(Self { surveys, ranks })
    }

    fn providers(&self) -> Vec<Finding> {
        const CHECK: &str = "provider";
        let fault = |host: &Survey| {
            let (name, remarks) = (&host.name, host.remarks.join("\n"));
            if !host.has_library {
                let detail = format!("libfabric on {name} does not find weft's library\n{remarks}");
                let remedy = "install the library in the same folder on every host";
                Some(Finding::failed(CHECK, detail, remedy))
            } else if host.address.is_none() {
                Some(Finding::failed(
                    CHECK,
                    format!("no endpoint opens on {name}\n{remarks}"),
                    MEND,
                ))
            } else {
                let detail = format!("on {name}: {remarks}");
                (!remarks.is_empty()).then(|| Finding::warning(CHECK, detail, MEND))
            }
        };
        let mut findings: Vec<_> = self.surveys.iter().filter_map(fault).collect();
        if findings.is_empty() {
            findings.push(Finding::ok(CHECK, "loads on every host"));
        }
        findings
    }

    fn listeners(&self) -> impl Iterator<Item = (&Survey, SocketAddr)> {
        self.surveys.iter().filter_map(|host| Some((host, host.address?)))
    }

    /// The hosts that have an address of their own, and so can be called.
    fn members(&self) -> Vec<(&Survey, SocketAddr)> {
        let holders = grouped(self.listeners().map(|it| (it.1.ip(), it)));
        let mut members: Vec<_> =
            holders.into_values().filter(|it| it.len() == 1).flatten().collect();
        members.sort_by_key(|(host, _)| &host.name);
        members
    }

    fn shared_addresses(&self) -> Vec<Finding> {
        let holders = grouped(self.listeners().map(|(host, at)| (at.ip(), host.name.as_str())));
        let shared = holders.into_iter().filter(|(_, names)| names.len() > 1);
        let finding = |(ip, names)| {
            let remedy =
                "set FI_WEFT_IFACE to the network that joins the hosts, such as 10.1.0.0/16";
            Finding::failed("address", format!("{} share the address {ip}", list(names)), remedy)
        };
        shared.map(finding).collect()
    }

    fn listen_queues(&self) -> Finding {
        const CHECK: &str = "listen queue";
        let needed = self.ranks.max(CALLERS);
        let short = self.surveys.iter().filter_map(|host| {
            let queue = host.listen_queue.filter(|&queue| queue < needed)?;
            Some(format!("{queue} on {}", host.name))
        });
        let short: Vec<_> = short.collect();
        if short.is_empty() {
            return Finding::ok(CHECK, format!("holds {needed} callers or more on every host"));
        }
        Finding::warning(
            CHECK,
            format!("is short: {}. Further callers of a busy rank time out", short.join(", ")),
            format!("as root, run `sysctl net.core.somaxconn={}`", needed.max(4096)),
        )
    }

    fn links(&self, launch: &Launch<'_>) -> Result<Vec<Finding>> {
        const CHECK: &str = "links";
        let members = self.members();
        if members.is_empty() {
            return Ok(Vec::new());
        }
        let orders = members.iter().map(|(host, address)| format!("{}={address}", host.id));
        let output =
            launch.run::<Contact>(&Vec::from_iter(["calls".into()].into_iter().chain(orders)))?;
        let (mut outcomes, mut shares) = (BTreeMap::new(), BTreeMap::new());
        for contact in &output.reports {
            match contact {
                Contact::Made(call) => _ = outcomes.insert((call.from, call.to), &call.outcome),
                Contact::Taken(at, rails) => _ = shares.insert(at, rails),
            }
        }

        let (mut findings, mut failures) = (Vec::new(), Vec::new());
        let silence = Err(output.failure.clone().unwrap_or("the rank did not report".into()));
        for &(caller, from) in &members {
            let mut reached = Vec::new();
            for &(callee, to) in &members {
                let name = if from == to { "itself" } else { &callee.name };
                match outcomes.get(&(from, to)).copied().unwrap_or(&silence) {
                    Ok(link) => reached.push((link, name)),
                    Err(cause) => failures.push(((&callee.name, to), (&caller.name, cause))),
                }
            }
            let ways = grouped(reached).into_iter();
            let ways = Vec::from_iter(ways.map(|(link, to)| format!("{} over {link}", list(to))));
            let detail = format!("{} ({}) reaches {}", caller.name, from.ip(), ways.join("; "));
            findings.extend((!ways.is_empty()).then(|| Finding::ok(CHECK, detail)));
            findings.extend(shares.get(&from).map(|it| it.finding(&format!("to {}", caller.name))));
        }
        findings.extend(grouped(failures).into_iter().map(|((callee, at), calls)| {
            let callers = list(calls.iter().map(|(caller, _)| caller.as_str()));
            Finding::failed(
                CHECK,
                format!("{callers} cannot reach {callee} at {at}\n{}", calls[0].1),
                format!(
                    "if the port is closed, set FI_WEFT_PORTS to a range and open it in the \
                     firewall of {callee}; if the address is wrong, set FI_WEFT_IFACE"
                ),
            )
        }));
        Ok(findings)
    }

    fn mpi(&self, launch: &Launch<'_>) -> Result<Finding> {
        const CHECK: &str = "mpi";
        if self.ranks < 2 {
            return Ok(Finding::warning(CHECK, "not tried with one rank", "start two or more"));
        }
        let output = launch.run::<Result<bool, String>>(&["mpi".into()])?;
        let errors = output.reports.iter().filter_map(|report| report.clone().err());
        if let Some(failure) = errors.chain(output.failure).next() {
            return Ok(Finding::failed(CHECK, failure, MEND));
        }
        if output.reports.contains(&Ok(false)) {
            let remedy = "add its folder to LD_LIBRARY_PATH, or use `weft run --summary`";
            return Ok(Finding::warning(CHECK, "not tried: its library does not load", remedy));
        }
        let remedy = "use an MPI that was built with libfabric (for MPICH, ch4:ofi), and remove \
                      any setting that selects another transport";
        Ok(if output.traffic.bytes() >= mpi::LEN as u64 {
            Finding::ok(
                CHECK,
                format!("weft carries its messages, over {}", list(output.traffic.links())),
            )
        } else if self.surveys.len() > 1 {
            Finding::failed(CHECK, "the MPI bypasses weft", remedy)
        } else {
            let remedy =
                format!("MPICH does so unless you pass --mpich-nolocal. Otherwise {remedy}");
            Finding::warning(CHECK, "the MPI bypasses weft within this host", remedy)
        })
    }
}

fn grouped<K: Ord, V>(pairs: impl IntoIterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    pairs.into_iter().for_each(|(key, value)| groups.entry(key).or_default().push(value));
    groups
}

fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(names).join(", ")
}
