//! An endpoint's answer, as tables or as JSON.
//!
//! The answer is text: on each line a kind of record, and fields as `name=value`.

use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::text;

type Record = Map<String, Value>;

const PEER: [&str; 6] = ["address", "link", "sent", "received", "sending", "backlog"];
const OPERATION: [&str; 7] = ["state", "peer", "tag", "ignore", "mpi_tag", "data", "bytes"];

/// Open MPI and MPICH keep a message's MPI tag in these bits of its libfabric tag.
const MPI_TAG: u64 = 0x7fff_ffff;

#[derive(Debug, Default, Serialize)]
pub(super) struct Endpoint {
    address: String,
    /// Why there is no answer.
    error: Option<String>,
    /// How many peers and operations it has in all.
    #[serde(flatten)]
    totals: Record,
    peers: Vec<Record>,
    /// The oldest of each queue.
    operations: Vec<Record>,
}

impl Endpoint {
    pub(super) fn failed(address: &str, cause: String) -> Self {
        Self { address: address.into(), error: Some(cause), ..Self::default() }
    }

    pub(super) fn parse(address: &str, answer: &str) -> Self {
        let mut endpoint = Self { address: address.into(), ..Self::default() };
        for (kind, fields) in answer.lines().filter_map(|line| line.split_once(' ')) {
            let fields = fields.split(' ').filter_map(|field| field.split_once('='));
            let value = |text: &str| text.parse::<u64>().map_or_else(|_| text.into(), Value::from);
            let mut record =
                Record::from_iter(fields.map(|(name, text)| (name.into(), value(text))));
            match kind {
                "endpoint" => {
                    endpoint.address =
                        record.remove("address").as_ref().map_or(address.into(), cell);
                    endpoint.totals = record;
                }
                "peer" => endpoint.peers.push(record),
                state => {
                    record.insert("state".into(), state.into());
                    record.extend(mpi_tag(&record).map(|tag| ("mpi_tag".into(), tag)));
                    endpoint.operations.push(record);
                }
            }
        }
        endpoint
    }

    pub(super) fn failure(&self) -> Option<&str> {
        self.error.as_deref()
    }

    pub(super) fn has_answered(&self) -> bool {
        self.error.is_none()
    }
}

/// Tags come in hexadecimal, and stay text in JSON, whose readers may keep only 53 bits.
fn mpi_tag(operation: &Record) -> Option<Value> {
    let bits =
        |name| u64::from_str_radix(operation.get(name)?.as_str()?.strip_prefix("0x")?, 16).ok();
    let tag = bits("tag")? & MPI_TAG;
    Some(if bits("ignore").unwrap_or(0) & MPI_TAG == 0 { tag.into() } else { "any".into() })
}

fn cell(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn table(f: &mut fmt::Formatter<'_>, columns: &[&str], records: &[Record]) -> fmt::Result {
    if records.is_empty() {
        return Ok(());
    }
    let row =
        |it: &Record| columns.iter().map(|&name| it.get(name).map_or("-".into(), cell)).collect();
    write!(f, "\n{}", text::table(columns, records.iter().map(row)))
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let totals = self.totals.iter().map(|(name, value)| format!("{name}={}", cell(value)));
        let state = self.error.clone().unwrap_or_else(|| Vec::from_iter(totals).join(" "));
        writeln!(f, "{}", text::escaped(&format!("endpoint {}: {state}", self.address)))?;
        table(f, &PEER, &self.peers)?;
        table(f, &OPERATION, &self.operations)
    }
}
