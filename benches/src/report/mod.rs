//! Results, which become tables, JSON and plots.

mod plot;
#[cfg(test)]
mod tests;
mod text;
mod units;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use weft_client::sys::{FI_MAJOR, FI_MINOR};

use crate::stats::Summary;
pub(crate) use units::{Metric, Scale, Unit};

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    libfabric: String,
    processor: String,
    rounds: usize,
    pub(crate) tables: Vec<Table>,
}

impl Report {
    pub(crate) fn new(rounds: usize) -> Self {
        let version = weft_client::version();
        let libfabric = format!("{}.{}", FI_MAJOR(version), FI_MINOR(version));
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpuinfo.lines().find_map(|l| l.strip_prefix("model name")?.split_once(": "));
        let processor = model.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned();
        Self { libfabric, processor, rounds, tables: Vec::new() }
    }

    pub(crate) fn heading(&self) -> String {
        let Self { libfabric, processor, rounds, .. } = self;
        format!(
            "libfabric {libfabric} on {processor}. Medians of alternating runs, up to {rounds} each.\n\
             A ratio is the median of the rounds' ratios to the best peer, with their quartiles.\n"
        )
    }

    pub(crate) fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string")
    }

    /// A peer that fails is a result. A subject that fails is an error.
    pub(crate) fn has_failed_subject(&self) -> bool {
        self.tables.iter().any(|table| {
            let mut outcomes = table.rows.iter().flat_map(|row| &row.outcomes[..table.subjects]);
            outcomes.any(|outcome| matches!(outcome, Outcome::Failed { .. }))
        })
    }

    /// Writes `results.txt`, `results.json`, and a plot for each table that has a curve.
    pub(crate) fn write(&self, directory: &Path) -> Result<()> {
        let write = |name: &str, text: String| {
            let written = fs::create_dir_all(directory).and(fs::write(directory.join(name), text));
            written.with_context(|| {
                format!(
                    "cannot write {name} in {}; give --out a folder that you may write",
                    directory.display()
                )
            })
        };
        let tables = self.tables.iter().map(|table| format!("\n{table}"));
        write("results.txt", self.heading() + &tables.collect::<String>())?;
        write("results.json", self.json() + "\n")?;
        for table in &self.tables {
            if let Some(svg) = plot::draw(table)? {
                write(&format!("{}.svg", table.name), svg)?;
            }
        }
        Ok(())
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Table {
    name: String,
    title: String,
    contestants: Vec<String>,
    /// How many of the first contestants are subjects. The rest are their peers.
    subjects: usize,
    rows: Vec<Row>,
}

impl Table {
    /// Puts the rows of each metric together.
    pub(crate) fn new(
        name: &str,
        title: &str,
        contestants: Vec<String>,
        subjects: usize,
        mut rows: Vec<Row>,
    ) -> Self {
        let metrics: Vec<_> = rows.iter().map(|row| row.metric.clone()).collect();
        rows.sort_by_key(|row| metrics.iter().position(|metric| *metric == row.metric));
        Self { name: name.to_owned(), title: title.to_owned(), contestants, subjects, rows }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Row {
    #[serde(flatten)]
    metric: Metric,
    #[serde(flatten)]
    scale: Option<Scale>,
    /// One for each contestant, in the metric's unit.
    outcomes: Vec<Outcome>,
    best_peer: Option<String>,
    /// One for each subject: its figures divided by the best peer's.
    ratios: Vec<Option<Summary>>,
}

impl Row {
    /// Takes outcomes in seconds, bytes and plain fractions.
    pub(crate) fn new(
        metric: Metric,
        scale: Option<Scale>,
        outcomes: Vec<Outcome>,
        contestants: &[String],
        subjects: usize,
    ) -> Self {
        let outcomes: Vec<_> = outcomes.into_iter().map(|o| o.convert(metric.unit)).collect();
        let sign = if metric.unit.more_is_better() { -1.0 } else { 1.0 };
        let peers = outcomes.iter().zip(contestants).skip(subjects);
        let best = peers
            .filter_map(|(outcome, name)| Some((sign * outcome.summary()?.median, outcome, name)))
            .min_by(|a, b| a.0.total_cmp(&b.0));
        let divisors = best.map(|(_, outcome, _)| outcome.samples()).unwrap_or_default();
        let ratio = |subject: &Outcome| Summary::of_ratios(subject.samples(), divisors);
        let ratios = outcomes[..subjects].iter().map(ratio).collect();
        let best_peer = best.map(|(.., name)| name.clone());
        Self { metric, scale, outcomes, best_peer, ratios }
    }
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
pub(crate) enum Outcome {
    Measured {
        #[serde(flatten)]
        summary: Summary,
        /// In the order of the rounds.
        samples: Vec<f64>,
    },
    Missing {
        reason: String,
    },
    Failed {
        reason: String,
    },
}

impl Outcome {
    pub(crate) fn measured(samples: Vec<f64>) -> Self {
        Self::Measured { summary: Summary::of(&samples).expect("a round has run"), samples }
    }

    fn convert(self, unit: Unit) -> Self {
        match self.samples() {
            [] => self,
            samples => Self::measured(samples.iter().map(|&value| unit.convert(value)).collect()),
        }
    }

    fn summary(&self) -> Option<&Summary> {
        match self {
            Self::Measured { summary, .. } => Some(summary),
            Self::Missing { .. } | Self::Failed { .. } => None,
        }
    }

    fn samples(&self) -> &[f64] {
        match self {
            Self::Measured { samples, .. } => samples,
            Self::Missing { .. } | Self::Failed { .. } => &[],
        }
    }
}
