//! Results, which become tables, JSON, plots and the cells of a Markdown page.

mod markdown;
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
             A ratio is the median of the rounds' ratios to the best baseline, with their quartiles.\n"
        )
    }

    pub(crate) fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string")
    }

    /// Why a subject lacks a figure, if one does. A baseline that lacks one is only a result.
    pub(crate) fn unmeasured_subject(&self) -> Option<String> {
        self.tables.iter().find_map(|table| {
            let subjects = &table.providers[..table.subjects];
            let mut outcomes = table.rows.iter().flat_map(|row| row.outcomes.iter().zip(subjects));
            outcomes.find_map(|(outcome, subject)| match outcome {
                Outcome::Measured { .. } => None,
                Outcome::Missing { reason } | Outcome::Failed { reason } => {
                    Some(format!("{}: {subject} was not measured: {reason}", table.name))
                }
            })
        })
    }

    /// Puts the figures into the tables of a page, in the column of this machine.
    pub(crate) fn fill_page(&self, page: &Path, machine: Option<&str>) -> Result<()> {
        let fill = || {
            let text = fs::read_to_string(page)?;
            fs::write(page, markdown::fill(&text, machine.unwrap_or(&self.processor), &self.tables))
        };
        fill().with_context(|| format!("cannot fill the tables of {}", page.display()))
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
    #[serde(rename = "contestants")]
    providers: Vec<String>,
    /// How many of the first providers are subjects. The rest are baselines.
    subjects: usize,
    rows: Vec<Row>,
}

impl Table {
    /// Puts the rows of each metric together.
    pub(crate) fn new(
        name: &str,
        title: &str,
        providers: Vec<String>,
        subjects: usize,
        mut rows: Vec<Row>,
    ) -> Self {
        let metrics: Vec<_> = rows.iter().map(|row| row.metric.clone()).collect();
        rows.sort_by_key(|row| metrics.iter().position(|metric| *metric == row.metric));
        Self { name: name.to_owned(), title: title.to_owned(), providers, subjects, rows }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Row {
    #[serde(flatten)]
    metric: Metric,
    #[serde(flatten)]
    scale: Option<Scale>,
    /// One for each provider, in the metric's unit.
    outcomes: Vec<Outcome>,
    #[serde(rename = "best_peer")]
    best_baseline: Option<String>,
    /// One for each subject: its figures divided by the best baseline's.
    ratios: Vec<Option<Summary>>,
}

impl Row {
    /// Takes outcomes in seconds, bytes and plain fractions.
    pub(crate) fn new(
        metric: Metric,
        scale: Option<Scale>,
        outcomes: Vec<Outcome>,
        providers: &[String],
        subjects: usize,
    ) -> Self {
        let outcomes: Vec<_> = outcomes.into_iter().map(|o| o.convert(metric.unit)).collect();
        let sign = if metric.unit.more_is_better() { -1.0 } else { 1.0 };
        let baselines = outcomes.iter().zip(providers).skip(subjects);
        let best = baselines
            .filter_map(|(outcome, name)| Some((sign * outcome.summary()?.median, outcome, name)))
            .min_by(|a, b| a.0.total_cmp(&b.0));
        let divisors = best.map(|(_, outcome, _)| outcome.samples()).unwrap_or_default();
        let ratio = |subject: &Outcome| Summary::of_ratios(subject.samples(), divisors);
        let ratios = outcomes[..subjects].iter().map(ratio).collect();
        let best_baseline = best.map(|(.., name)| name.clone());
        Self { metric, scale, outcomes, best_baseline, ratios }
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
