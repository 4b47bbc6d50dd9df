//! What `/proc` says of a process: whether it can be asked, and at which sockets.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::geteuid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// The flags of a listening socket in `/proc/net/unix`.
const LISTENING: &str = "00010000";

pub(super) struct Process {
    pid: u32,
    pub(super) name: String,
    stopped: bool,
}

impl Process {
    /// A living process of our own user.
    pub(super) fn find(pid: u32) -> Result<Self> {
        let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let state = field("State:").and_then(|state| state.chars().next());
        ensure!(!matches!(state, None | Some('Z' | 'X')), "process {pid} is gone");

        let user = field("Uid:").and_then(|ids| ids.split_whitespace().nth(1)).unwrap_or_default();
        ensure!(
            user == geteuid().as_raw().to_string(),
            "process {pid} belongs to another user; run this as user {user}"
        );
        let name = field("Name:").unwrap_or_default().to_owned();
        Ok(Self { pid, name, stopped: matches!(state, Some('T' | 't')) })
    }

    fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.pid).into()
    }

    /// The abstract names at which its endpoints listen. It is an error if none could answer.
    pub(super) fn listeners(&self) -> Result<Vec<String>> {
        let pid = self.pid;
        let unreadable = || format!("cannot read the sockets of process {pid}");
        let descriptors = fs::read_dir(self.path("fd")).with_context(unreadable)?;
        let own: HashSet<_> =
            descriptors.flatten().flat_map(|fd| fs::read_link(fd.path())).collect();
        let sockets = fs::read(self.path("net/unix")).with_context(unreadable)?;
        let listener = |row: &str| match Vec::from_iter(row.split_whitespace())[..] {
            [_, _, _, LISTENING, _, _, inode, name] if name.starts_with("@weft/") => {
                own.contains(&PathBuf::from(format!("socket:[{inode}]"))).then(|| name[1..].into())
            }
            _ => None,
        };
        let mut names =
            Vec::from_iter(String::from_utf8_lossy(&sockets).lines().filter_map(listener));
        names.sort();
        if names.is_empty() {
            bail!(
                "process {pid} is not on weft: it has no open endpoint. Name a rank, not its launcher"
            );
        }
        ensure!(!self.stopped, "process {pid} is stopped, and cannot answer until it is continued");
        Ok(names)
    }

    /// Abstract names belong to a network namespace, so this thread must be in the process's.
    pub(super) fn join_network(&self) -> Result<()> {
        let (pid, theirs) = (self.pid, File::open(self.path("ns/net"))?);
        if theirs.metadata()?.ino() == fs::metadata("/proc/self/ns/net")?.ino() {
            return Ok(());
        }
        move_into_link_name_space(theirs.as_fd(), Some(LinkNameSpaceType::Network)).with_context(
            || format!("process {pid} is in another network namespace; run this in its container"),
        )
    }
}
