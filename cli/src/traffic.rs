//! A job's traffic, added up from the lines that `FI_WEFT_STATS` has its processes print.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use weft_transport::MAX_RAILS;

use crate::text;

pub(crate) const STATS_ON: (&str, &str) = ("FI_WEFT_STATS", "1");

#[derive(Default)]
pub(crate) struct Traffic {
    links: BTreeMap<String, Totals>,
}

#[derive(Default)]
struct Totals {
    /// By host and pid, since a process prints a line for each endpoint.
    processes: BTreeSet<(String, String)>,
    messages: u64,
    bytes: u64,
    rma: u64,
    has_mapped: bool,
    rail_bytes: [u64; MAX_RAILS],
}

impl Traffic {
    /// Counts `line` if it holds statistics, and gives what precedes them: a launcher's label, or
    /// the unfinished line of a rank.
    pub(crate) fn count<'a>(&mut self, line: &'a [u8]) -> Option<&'a [u8]> {
        let start = line.windows(5).rposition(|word| word == b"weft ")?;
        let (link, fields) = str::from_utf8(&line[start + 5..]).ok()?.split_once(' ')?;
        let fields = fields.split_whitespace().filter_map(|field| field.split_once('='));
        let fields = BTreeMap::from_iter(fields);
        let number = |name: &str| fields.get(name)?.parse::<u64>().ok();
        let word = |name| fields.get(name).copied().unwrap_or_default().to_owned();
        let (messages, bytes, rma) = (number("sent")?, number("sent_bytes")?, number("rma_sent")?);

        let totals = self.links.entry(link.to_owned()).or_default();
        totals.processes.insert((word("host"), word("pid")));
        totals.messages = totals.messages.saturating_add(messages);
        totals.bytes = totals.bytes.saturating_add(bytes);
        totals.rma = totals.rma.saturating_add(rma);
        totals.has_mapped |= number("mapped_bytes") > Some(0);
        for (rail, total) in totals.rail_bytes.iter_mut().enumerate() {
            *total = total.saturating_add(number(&format!("rail{rail}_bytes")).unwrap_or(0));
        }
        Some(&line[..start])
    }

    /// The links that carried anything.
    pub(crate) fn links(&self) -> impl Iterator<Item = &str> {
        let busy = self.links.iter().filter(|(_, totals)| totals.messages > 0 || totals.rma > 0);
        busy.map(|(link, _)| link.as_str())
    }

    /// The rails that carried pieces of striped transfers, each with their bytes.
    pub(crate) fn rails(&self) -> impl Iterator<Item = (usize, u64)> {
        let bytes =
            |rail: usize| self.links.values().map(move |totals: &Totals| totals.rail_bytes[rail]);
        let all =
            (0..MAX_RAILS).map(move |rail: usize| (rail, bytes(rail).fold(0, u64::saturating_add)));
        all.filter(|&(_, bytes)| bytes > 0)
    }

    /// Whether any process copied from a peer's device memory.
    pub(crate) fn has_mapped(&self) -> bool {
        self.links.values().any(|totals| totals.has_mapped)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.links.values().fold(0, |sum, totals| sum.saturating_add(totals.bytes))
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.links.iter().map(|(link, totals)| {
            let hosts = BTreeSet::from_iter(totals.processes.iter().map(|(host, _)| host));
            let counts = [hosts.len() as u64, totals.processes.len() as u64];
            let counts = counts.into_iter().chain([totals.messages, totals.bytes, totals.rma]);
            [link.clone()].into_iter().chain(counts.map(|count| count.to_string())).collect()
        });
        let header = ["link", "hosts", "processes", "messages", "bytes", "RMA operations"];
        f.write_str(&text::table(&header, rows))?;
        if self.rails().next().is_some() {
            let rows = self.rails().map(|(rail, bytes)| vec![rail.to_string(), bytes.to_string()]);
            f.write_str(&text::table(&["rail", "striped bytes"], rows))?;
        }
        Ok(())
    }
}
