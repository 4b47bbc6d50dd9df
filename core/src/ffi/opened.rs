//! The fabrics and domains that are open. `fi_getinfo` names them in its results, so that the
//! libraries of one program can share them, and takes them as hints.

use std::process;
use std::ptr::{self, null_mut};
use std::sync::Mutex;

use weft_sys::*;

use super::info::Info;
use crate::error::error;
use crate::sync::lock;
use crate::{Interface, Result};

/// Oldest first.
static OPEN: Mutex<Vec<Opened>> = Mutex::new(Vec::new());

/// A fabric, or one of its domains.
#[derive(Clone)]
struct Opened {
    /// A forked child may not use the objects that it inherits.
    process: u32,
    fabric: usize,
    fabric_name: String,
    domain: Option<OpenDomain>,
}

#[derive(Clone)]
pub(super) struct OpenDomain {
    pub(super) fid: usize,
    pub(super) name: String,
    /// What a domain settles for all its users.
    pub(super) terms: Terms,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Terms {
    automatic: bool,
    format: u32,
    mr_mode: i32,
    auth_key: Option<Vec<u8>>,
}

impl Terms {
    /// Those of a domain that is opened with `info`, in that `format` and `mr_mode`.
    pub(super) fn of(info: &Info, format: u32, mr_mode: i32) -> Self {
        let automatic = info.attrs.domain.data_progress == FI_PROGRESS_AUTO;
        Self { automatic, format, mr_mode, auth_key: info.domain_key.clone() }
    }
}

pub(super) fn add(fabric: usize, fabric_name: String, domain: Option<OpenDomain>) {
    lock(&OPEN).push(Opened { process: process::id(), fabric, fabric_name, domain });
}

/// Forgets the fabric or the domain at `fid`.
pub(super) fn remove(fid: usize) {
    lock(&OPEN).retain(|it| it.domain.as_ref().map_or(it.fabric, |domain| domain.fid) != fid);
}

/// The open objects that a query's hints allow.
pub(super) struct Candidates {
    opened: Vec<Opened>,
    fabric_hinted: bool,
    domain_hinted: bool,
}

impl Candidates {
    /// A hint may be stale, or another provider's object, so it is looked up and never dereferenced.
    pub(super) fn new(fabric: *mut fid_fabric, domain: *mut fid_domain) -> Self {
        let process = process::id();
        let allowed = |it: &&Opened| {
            it.process == process
                && [0, it.fabric].contains(&fabric.addr())
                && [0, it.domain.as_ref().map_or(0, |it| it.fid)].contains(&domain.addr())
        };
        let opened = lock(&OPEN).iter().filter(allowed).cloned().collect();
        Self { opened, fabric_hinted: !fabric.is_null(), domain_hinted: !domain.is_null() }
    }

    /// The fabric and the domain that a result for `interface` names, each of which may be null. It
    /// is an error if the hints name one that cannot serve it.
    pub(super) fn serving(
        &self,
        interface: &Interface,
        terms: &Terms,
    ) -> Result<(*mut fid_fabric, *mut fid_domain)> {
        let mut opened = self.opened.iter().filter(|it| it.fabric_name == interface.fabric);
        let serves = |it: &&OpenDomain| it.name == interface.domain && it.terms == *terms;
        let domain =
            opened.clone().find_map(|it| Some((it.fabric, it.domain.as_ref().filter(serves)?.fid)));
        let at = ptr::with_exposed_provenance_mut::<fid>;
        let unfit = |field: &str| error!(NODATA, "{field} is not open here as the hints ask");
        match (domain, opened.next()) {
            (Some((fabric, domain)), _) => Ok((at(fabric).cast(), at(domain).cast())),
            _ if self.domain_hinted => Err(unfit("domain_attr.domain")),
            (_, Some(first)) => Ok((at(first.fabric).cast(), null_mut())),
            _ if self.fabric_hinted => Err(unfit("fabric_attr.fabric")),
            _ => Ok((null_mut(), null_mut())),
        }
    }
}
