//! Whether each rail of `FI_WEFT_RAILS` carries its share of a long message.

use serde::{Deserialize, Serialize};

use super::finding::Finding;
use super::trial::{self, Environment, Outcome};
use crate::settings;

const CHECK: &str = "rails";

/// Small pieces, so that the probe's one message outlasts the connects on the further rails.
pub(super) fn fine_stripes() -> (&'static str, String) {
    ("FI_WEFT_STRIPE_MIN", "16K".into())
}

/// What the rails of one endpoint brought it.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Shares {
    names: Vec<String>,
    /// How many carried anything.
    used: usize,
    remarks: Vec<String>,
}

fn names() -> Option<Vec<String>> {
    let list = settings::own("FI_WEFT_RAILS").filter(|list| list.contains(','))?;
    Some(list.split(',').map(|name| name.trim().to_owned()).collect())
}

impl Shares {
    /// `None` unless there are several rails.
    pub(super) fn of(receiver: Outcome) -> Option<Self> {
        Some(Self { names: names()?, used: receiver.rails, remarks: receiver.remarks })
    }

    /// `whence` says where the messages came from.
    pub(super) fn finding(&self, whence: &str) -> Finding {
        let (names, used, all) = (self.names.join(", "), self.used, self.names.len());
        if used >= all {
            return Finding::ok(CHECK, format!("{names} each carry a share {whence}"));
        }
        Finding::warning(
            CHECK,
            format!("only {used} of {names} carry a share {whence}\n{}", self.remarks.join("\n")),
            "give FI_WEFT_RAILS networks that join all hosts, in the same order on each",
        )
    }
}

/// Tries the rails between two processes of this host.
pub(super) fn check(environment: &Environment) -> Option<Finding> {
    names()?;
    let links = settings::own(super::LINKS).unwrap_or("verbs,tcp".into());
    let links =
        Vec::from_iter(links.split(',').filter(|it| !it.trim().eq_ignore_ascii_case("shm")));
    if links.is_empty() {
        return Some(Finding::ok(CHECK, format!("unused: {} allows no network", super::LINKS)));
    }
    let remote = [(super::LINKS, links.join(",")), fine_stripes()];
    Some(match trial::exchange(&[environment.as_slice(), &remote].concat(), &[]) {
        Ok(outcome) => Shares::of(outcome)?.finding("within this host"),
        Err(error) => Finding::failed(CHECK, format!("{error:#}"), super::MEND),
    })
}
