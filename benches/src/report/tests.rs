use serde_json::{Value, json};

use super::units::figure;
use super::*;

fn measured(samples: &[f64]) -> Outcome {
    Outcome::measured(samples.to_vec())
}

fn missing() -> Outcome {
    Outcome::Missing { reason: "absent".into() }
}

fn failed(reason: &str) -> Outcome {
    Outcome::Failed { reason: reason.into() }
}

/// The subject `a` and its baselines `b` and `c`, with a row for each size.
fn table(metric: Metric, rows: Vec<(usize, [Outcome; 3])>) -> Table {
    let names = ["a", "b", "c"].map(String::from).to_vec();
    let row = |(size, outcomes): (usize, [Outcome; 3])| {
        Row::new(metric.clone(), Some(Scale::Bytes(size)), outcomes.into(), &names, 1)
    };
    let rows = rows.into_iter().map(row).collect();
    Table::new("test", "Test", names, 1, rows)
}

fn latencies() -> Table {
    let rows = vec![
        (8, [measured(&[1e-6, 2e-6, 3e-6]), measured(&[8e-6; 3]), measured(&[4e-6; 3])]),
        (1024, [measured(&[5e-6]), measured(&[1e-5]), missing()]),
        (1 << 20, [measured(&[2e-3]), failed("hung"), failed("hung")]),
    ];
    table(Metric::new("one way", Unit::Microseconds), rows)
}

fn report(table: Table) -> Report {
    Report { tables: vec![table], ..Report::new(3) }
}

#[test]
fn text_shows_medians_ratios_and_absences() {
    let expected = "\
Test
                          a            b             c              ratio   to
  one way: 8 B    µs   2.00         8.00          4.00   0.50 (0.38-0.62)    c
  one way: 1 KiB  µs   5.00         10.0   missing [1]   0.50 (0.50-0.50)    b
  one way: 1 MiB  µs   2000   failed [2]    failed [2]                  -    -
  [1] absent
  [2] hung
";
    assert_eq!(latencies().to_string(), expected);
}

#[test]
fn the_best_baseline_of_a_rate_is_the_highest() {
    let outcomes = [6e6, 3e6, 2e6].map(|rate| measured(&[rate]));
    let table = table(Metric::new("rate", Unit::MillionsPerSecond), vec![(8, outcomes)]);
    assert_eq!(table.rows[0].best_baseline.as_deref(), Some("b"));
    assert_eq!(table.rows[0].ratios[0].unwrap().median, 2.0);
}

#[test]
fn the_worst_time_is_shown_where_asked_for() {
    let outcomes = [measured(&[1e-3, 9e-3, 2e-3]), missing(), missing()];
    let table = table(Metric::new("close", Unit::Milliseconds).with_worst(), vec![(0, outcomes)]);
    assert!(table.to_string().contains("2.00 / 9.00"), "{table}");
}

#[test]
fn json_keeps_every_sample() {
    let parsed: Value = serde_json::from_str(&report(latencies()).json()).unwrap();
    let rows = &parsed["tables"][0]["rows"];
    assert_eq!((&rows[0]["bytes"], &rows[0]["unit"]), (&json!(8), &json!("µs")));
    assert_eq!(rows[0]["outcomes"][0]["samples"], json!([1.0, 2.0, 3.0]));
    assert_eq!(rows[0]["ratios"][0]["median"], json!(0.5));
    assert_eq!(rows[1]["outcomes"][2], json!({"status": "missing", "reason": "absent"}));
    assert_eq!(rows[2]["outcomes"][1], json!({"status": "failed", "reason": "hung"}));
}

#[test]
fn only_a_subject_that_failed_or_is_missing_fails_the_report() {
    assert_eq!(report(latencies()).unmeasured_subject(), None);
    for (subject, reason) in [(failed("hung"), "hung"), (missing(), "absent")] {
        let outcomes = [subject, measured(&[1.0]), missing()];
        let table = table(Metric::new("one way", Unit::Microseconds), vec![(8, outcomes)]);
        let expected = format!("test: a was not measured: {reason}");
        assert_eq!(report(table).unmeasured_subject(), Some(expected));
    }
}

#[test]
fn a_page_gets_a_column_for_each_machine() {
    let page = "\
Text | with a bar.

| Benchmark | Work | Old |
|---|---|---|
| `test` | one way: 8 B | stale |
| `test` | one way: 1 MiB | |
| `other` | one way: 8 B | kept |

| Setting | When |
|---|---|
";
    let filled = "\
Text | with a bar.

| Benchmark | Work | Old | New |
|---|---|---|---|
| `test` | one way: 8 B | stale | 2.00 µs; 0.50 (0.38-0.62) of `c` |
| `test` | one way: 1 MiB |  | 2000 µs |
| `other` | one way: 8 B | kept |  |

| Setting | When |
|---|---|
";
    assert_eq!(markdown::fill(page, "New", &[latencies()]), filled);
    assert_eq!(markdown::fill(filled, "New", &[latencies()]), filled);
    let refreshed = markdown::fill(page, "Old", &[latencies()]);
    assert!(!refreshed.contains("stale") && refreshed.contains("| kept |"), "{refreshed}");
}

#[test]
fn a_plot_has_a_point_for_each_median() {
    let svg = plot::draw(&latencies()).unwrap().unwrap();
    assert_eq!(svg.matches("<circle").count(), 6);
    for label in ["lower is better", "8 B", "1 KiB", "1 MiB", "µs"] {
        assert!(svg.contains(label), "{label}");
    }
}

#[test]
fn one_size_makes_no_plot() {
    let outcomes = [1.0, 2.0, 3.0].map(|seconds| measured(&[seconds]));
    let table = table(Metric::new("one way", Unit::Microseconds), vec![(8, outcomes)]);
    assert_eq!(plot::draw(&table).unwrap(), None);
}

#[test]
fn figures_have_three_digits() {
    let values = [0.0, 0.06789, 0.9996, 4.651, 99.96, 12345.6];
    assert_eq!(values.map(figure), ["0", "0.0679", "1.00", "4.65", "100", "12346"]);
}

#[test]
fn sizes_are_exact() {
    let sizes = [0, 1000, 1025, 1536 << 10, 64 << 20].map(|size| Scale::Bytes(size).to_string());
    assert_eq!(sizes, ["0 B", "1000 B", "1025 B", "1536 KiB", "64 MiB"]);
}
