//! The method: in each round, each provider has one run.

use std::io::{IsTerminal, stderr};
use std::time::Instant;

use anyhow::Result;

use crate::provider::{Missing, Provider};
use crate::report::{Metric, Outcome, Row, Scale, Table};

/// One run on a provider, which gives a figure for each row of its trial.
type Run<'a> = Box<dyn Fn(&Provider) -> Result<Vec<f64>> + 'a>;

/// One piece of work, and the rows that it fills.
pub(crate) struct Trial<'a> {
    rows: Vec<(Metric, Option<Scale>)>,
    run: Run<'a>,
    max_rounds: usize,
}

impl<'a> Trial<'a> {
    pub(crate) fn new(
        scale: impl Into<Option<Scale>>,
        metrics: impl Into<Vec<Metric>>,
        run: impl Fn(&Provider) -> Result<Vec<f64>> + 'a,
    ) -> Self {
        let scale = scale.into();
        Self::with_rows(metrics.into().into_iter().map(|metric| (metric, scale)).collect(), run)
    }

    /// For a run that covers several scales.
    pub(crate) fn with_rows(
        rows: Vec<(Metric, Option<Scale>)>,
        run: impl Fn(&Provider) -> Result<Vec<f64>> + 'a,
    ) -> Self {
        Self { rows, run: Box::new(run), max_rounds: usize::MAX }
    }

    /// For runs that take seconds.
    pub(crate) fn max_rounds(self, max_rounds: usize) -> Self {
        Self { max_rounds, ..self }
    }
}

/// The providers of a benchmark. Each subject is compared with the best of the baselines.
pub(crate) struct Comparison {
    pub(crate) subjects: Vec<Provider>,
    pub(crate) baselines: Vec<Provider>,
}

/// Trials on the same providers, which become one table.
pub(crate) struct Benchmark<'a> {
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) comparison: Comparison,
    pub(crate) trials: Vec<Trial<'a>>,
}

impl Benchmark<'_> {
    pub(crate) fn run(&self, rounds: usize, progress: &mut Progress) -> Table {
        let Comparison { subjects, baselines } = &self.comparison;
        let providers: Vec<_> = subjects.iter().chain(baselines).collect();
        let names: Vec<_> = providers.iter().map(ToString::to_string).collect();
        let subjects = subjects.len();
        let mut rows = Vec::new();
        for trial in &self.trials {
            let (metric, scale) = &trial.rows[0];
            progress.begin(format!("{}: {}", self.name, metric.label(*scale)));
            let results = alternate(trial, &providers, rounds, |round| progress.round(round));
            for (index, (metric, scale)) in trial.rows.iter().enumerate() {
                let outcomes = results.iter().map(|result| outcome(result, index)).collect();
                rows.push(Row::new(metric.clone(), *scale, outcomes, &names, subjects));
            }
        }
        progress.clear();
        Table::new(&self.name, &self.title, names, subjects, rows)
    }
}

/// Each provider's figures by round, or its first error, after which it is not run again.
fn alternate(
    trial: &Trial,
    providers: &[&Provider],
    rounds: usize,
    mut on_round: impl FnMut(usize),
) -> Vec<Result<Vec<Vec<f64>>>> {
    let mut results: Vec<Result<Vec<_>>> = providers.iter().map(|_| Ok(Vec::new())).collect();
    let mut order: Vec<_> = (0..providers.len()).collect();
    for round in 0..rounds.min(trial.max_rounds) {
        on_round(round);
        for &index in &order {
            let Ok(runs) = &mut results[index] else { continue };
            match (trial.run)(providers[index]) {
                Ok(figures) => runs.push(figures),
                Err(error) => results[index] = Err(error),
            }
        }
        // The order may bias the figures, so each round reverses it.
        order.reverse();
    }
    results
}

fn outcome(result: &Result<Vec<Vec<f64>>>, metric: usize) -> Outcome {
    match result {
        Ok(runs) => Outcome::measured(runs.iter().map(|figures| figures[metric]).collect()),
        Err(error) if error.is::<Missing>() => Outcome::Missing { reason: error.to_string() },
        Err(error) => Outcome::Failed { reason: format!("{error:#}") },
    }
}

/// Shows progress on standard error. A terminal gets one line that is rewritten. A log gets a line
/// for each trial, from the twentieth second on.
pub(crate) struct Progress {
    start: Instant,
    begun: usize,
    total: usize,
    label: String,
}

impl Progress {
    pub(crate) fn new(trials: usize) -> Self {
        Self { start: Instant::now(), begun: 0, total: trials, label: String::new() }
    }

    fn begin(&mut self, label: String) {
        self.begun += 1;
        self.label = label;
    }

    fn round(&self, round: usize) {
        let Self { start, begun, total, label } = self;
        let seconds = start.elapsed().as_secs();
        let line = format!("[{begun}/{total}, {}:{:02}] {label}", seconds / 60, seconds % 60);
        if stderr().is_terminal() {
            self.clear();
            eprint!("{line}, round {}", round + 1);
        } else if round == 0 && seconds >= 20 {
            eprintln!("{line}");
        }
    }

    fn clear(&self) {
        if stderr().is_terminal() {
            eprint!("\r\x1b[K");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use anyhow::bail;

    use super::*;
    use crate::report::Unit;

    #[test]
    fn runs_alternate_and_stop_at_a_providers_first_error() {
        let runs = RefCell::new(String::new());
        let trial = Trial::new(None, [Metric::new("time", Unit::Microseconds)], |provider| {
            runs.borrow_mut().push_str(&provider.name);
            match (provider.name.as_str(), runs.borrow().len()) {
                ("m", _) => bail!(Missing("absent".into())),
                ("f", 5..) => bail!("broken"),
                (_, run) => Ok(vec![run as f64]),
            }
        });
        let providers = ["a", "m", "f", "b"].map(Provider::new);
        let results = alternate(&trial, &providers.each_ref(), 3, |_| {});

        assert_eq!(*runs.borrow(), "amfbbfaab");
        let expected = [
            Outcome::measured(vec![1., 7., 8.]),
            Outcome::Missing { reason: "absent".into() },
            Outcome::Failed { reason: "broken".into() },
            Outcome::measured(vec![4., 5., 9.]),
        ];
        assert_eq!(results.iter().map(|result| outcome(result, 0)).collect::<Vec<_>>(), expected);
    }
}
