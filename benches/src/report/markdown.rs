//! Figures in the tables of a Markdown page.
//!
//! The page chooses what is shown. A table whose first two columns are `Benchmark` and `Work` has a
//! row for each figure, named as in the text tables, and a further column for each machine.

use std::collections::HashMap;

use super::text::{median, ratio};
use super::{Row, Table};

const HEADER: &str = "| Benchmark | Work |";

/// The page with the measured figures in the column of `machine`, which is added if it is new.
pub(super) fn fill(page: &str, machine: &str, tables: &[Table]) -> String {
    let figures: HashMap<_, _> = tables.iter().flat_map(figures).collect();
    let lines: Vec<_> = page.lines().collect();
    let blocks = lines.chunk_by(|a, b| a.starts_with('|') && b.starts_with('|'));
    let filled = blocks.map(|block| match block {
        [header, _rule, rows @ ..] if header.starts_with(HEADER) => {
            fill_table(header, rows, machine, &figures)
        }
        other => other.join("\n") + "\n",
    });
    filled.collect()
}

/// The first two cells of a row.
type Key = [String; 2];

fn fill_table(
    header: &str,
    rows: &[&str],
    machine: &str,
    figures: &HashMap<Key, String>,
) -> String {
    let mut header = cells(header);
    let column = header.iter().position(|&name| name == machine).unwrap_or_else(|| {
        header.push(machine);
        header.len() - 1
    });
    let line = |cells: &[&str]| format!("| {} |\n", cells.join(" | "));
    let rows = rows.iter().map(|row| {
        let mut row = cells(row);
        row.resize(header.len(), "");
        if let Some(figure) = figures.get(&[row[0], row[1]].map(str::to_owned)) {
            row[column] = figure;
        }
        line(&row)
    });
    line(&header) + &"|---".repeat(header.len()) + "|\n" + &rows.collect::<String>()
}

fn cells(line: &str) -> Vec<&str> {
    line.trim_matches('|').split('|').map(str::trim).collect()
}

/// A cell for each row and subject. Where there are several subjects, the row's name says which.
fn figures(table: &Table) -> impl Iterator<Item = (Key, String)> {
    let subjects = table.providers[..table.subjects].iter().enumerate();
    subjects.flat_map(move |(subject, name)| {
        let suffix = if table.subjects > 1 { format!(", {name}") } else { String::new() };
        table.rows.iter().map(move |row| {
            let work = row.metric.label(row.scale) + &suffix;
            ([format!("`{}`", table.name), work], cell(row, subject))
        })
    })
}

fn cell(row: &Row, subject: usize) -> String {
    let Some(summary) = row.outcomes[subject].summary() else { return "not measured".into() };
    let figure = format!("{} {}", median(&row.metric, summary), row.metric.unit.symbol());
    match row.ratios[subject].zip(row.best_baseline.as_ref()) {
        Some((ratios, baseline)) => format!("{figure}; {} of `{baseline}`", ratio(ratios)),
        None => figure,
    }
}
