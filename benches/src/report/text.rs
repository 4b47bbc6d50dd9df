//! A table as aligned text.

use std::fmt;

use super::units::figure;
use super::{Metric, Outcome, Row, Table};
use crate::stats::Summary;

/// The label and the unit are aligned to the left, and figures to the right.
const TEXT_COLUMNS: usize = 2;

impl Table {
    fn has_baselines(&self) -> bool {
        self.providers.len() > self.subjects
    }

    fn has_several_baselines(&self) -> bool {
        self.providers.len() > self.subjects + 1
    }

    fn header(&self) -> Vec<String> {
        let mut cells = vec![String::new(); TEXT_COLUMNS];
        cells.extend(self.providers.iter().cloned());
        match &self.providers[..self.subjects] {
            _ if !self.has_baselines() => {}
            [_] => cells.push("ratio".into()),
            subjects => cells.extend(subjects.iter().map(|name| format!("ratio, {name}"))),
        }
        cells.extend(self.has_several_baselines().then(|| "to".into()));
        cells
    }

    /// Adds each new reason for an absent figure to `notes`.
    fn cells<'a>(&self, row: &'a Row, notes: &mut Vec<&'a str>) -> Vec<String> {
        let mut cells = vec![row.metric.label(row.scale), row.metric.unit.symbol().into()];
        let mut noted = |word, reason: &'a str| {
            let known = notes.iter().position(|&note| note == reason);
            notes.extend(known.is_none().then_some(reason));
            format!("{word} [{}]", known.map_or(notes.len(), |index| index + 1))
        };
        cells.extend(row.outcomes.iter().map(|outcome| match outcome {
            Outcome::Measured { summary, .. } => median(&row.metric, summary),
            Outcome::Missing { reason } => noted("missing", reason),
            Outcome::Failed { reason } => noted("failed", reason),
        }));
        if self.has_baselines() {
            cells.extend(row.ratios.iter().map(|ratios| ratios.map_or("-".into(), ratio)));
        }
        if self.has_several_baselines() {
            cells.push(row.best_baseline.clone().unwrap_or("-".into()));
        }
        cells
    }
}

/// The median, and the worst figure if the metric shows it.
pub(super) fn median(metric: &Metric, summary: &Summary) -> String {
    match metric.shows_worst {
        true => format!("{} / {}", figure(summary.median), figure(summary.max)),
        false => figure(summary.median),
    }
}

pub(super) fn ratio(Summary { lower_quartile, median, upper_quartile, .. }: Summary) -> String {
    let decimals = if median < 0.1 { 3 } else { 2 };
    format!("{median:.decimals$} ({lower_quartile:.decimals$}-{upper_quartile:.decimals$})")
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut notes = Vec::new();
        let mut lines = vec![self.header()];
        lines.extend(self.rows.iter().map(|row| self.cells(row, &mut notes)));
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
        let widths: Vec<_> = (0..lines[0].len()).filter_map(width).collect();

        let shows_worst = self.rows.iter().any(|row| row.metric.shows_worst);
        writeln!(f, "{}{}", self.title, if shows_worst { ": median / worst" } else { "" })?;
        for line in &lines {
            for (column, (cell, &width)) in line.iter().zip(&widths).enumerate() {
                match column {
                    ..TEXT_COLUMNS => write!(f, "  {cell:<width$}")?,
                    _ => write!(f, "   {cell:>width$}")?,
                }
            }
            writeln!(f)?;
        }
        notes.iter().zip(1..).try_for_each(|(note, number)| writeln!(f, "  [{number}] {note}"))
    }
}
