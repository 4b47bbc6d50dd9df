//! The method: contestants take turns, round after round.

use std::io::{IsTerminal, stderr};
use std::time::Instant;

use anyhow::Result;

use crate::contestant::{Contestant, Missing};
use crate::report::{Metric, Outcome, Row, Scale, Table};

/// A contestant's turn, which gives one figure for each of its trial's metrics.
type Turn<'a> = Box<dyn Fn(&Contestant) -> Result<Vec<f64>> + 'a>;

/// One piece of work at one scale.
pub(crate) struct Trial<'a> {
    scale: Option<Scale>,
    metrics: Vec<Metric>,
    turn: Turn<'a>,
    max_rounds: usize,
}

impl<'a> Trial<'a> {
    pub(crate) fn new(
        scale: impl Into<Option<Scale>>,
        metrics: impl Into<Vec<Metric>>,
        turn: impl Fn(&Contestant) -> Result<Vec<f64>> + 'a,
    ) -> Self {
        Self {
            scale: scale.into(),
            metrics: metrics.into(),
            turn: Box::new(turn),
            max_rounds: usize::MAX,
        }
    }

    /// For turns that take seconds to set up.
    pub(crate) fn max_rounds(self, max_rounds: usize) -> Self {
        Self { max_rounds, ..self }
    }
}

/// Who takes part. Each subject is compared with the best of the peers.
pub(crate) struct Field {
    pub(crate) subjects: Vec<Contestant>,
    pub(crate) peers: Vec<Contestant>,
}

/// What becomes one table.
pub(crate) struct Contest<'a> {
    pub(crate) name: String,
    pub(crate) title: String,
    pub(crate) field: Field,
    pub(crate) trials: Vec<Trial<'a>>,
}

impl Contest<'_> {
    pub(crate) fn hold(&self, rounds: usize, progress: &mut Progress) -> Table {
        let contestants: Vec<_> = self.field.subjects.iter().chain(&self.field.peers).collect();
        let names: Vec<_> = contestants.iter().map(ToString::to_string).collect();
        let subjects = self.field.subjects.len();
        let mut rows = Vec::new();
        for trial in &self.trials {
            let scale = trial.scale.map(|scale| format!(", {scale}")).unwrap_or_default();
            progress.begin(format!("{}: {}{scale}", self.name, trial.metrics[0].name));
            let results = alternate(trial, &contestants, rounds, |round| progress.round(round));
            for (index, metric) in trial.metrics.iter().enumerate() {
                let outcomes = results.iter().map(|result| outcome(result, index)).collect();
                rows.push(Row::new(metric.clone(), trial.scale, outcomes, &names, subjects));
            }
        }
        progress.clear();
        Table::new(&self.name, &self.title, names, subjects, rows)
    }
}

/// Each contestant's figures by round, or the error that put it out of the trial.
fn alternate(
    trial: &Trial,
    contestants: &[&Contestant],
    rounds: usize,
    mut on_round: impl FnMut(usize),
) -> Vec<Result<Vec<Vec<f64>>>> {
    let mut results: Vec<Result<Vec<_>>> = contestants.iter().map(|_| Ok(Vec::new())).collect();
    let mut order: Vec<_> = (0..contestants.len()).collect();
    for round in 0..rounds.min(trial.max_rounds) {
        on_round(round);
        for &index in &order {
            let Ok(turns) = &mut results[index] else { continue };
            match (trial.turn)(contestants[index]) {
                Ok(figures) => turns.push(figures),
                Err(error) => results[index] = Err(error),
            }
        }
        // Going first must favour nobody.
        order.reverse();
    }
    results
}

fn outcome(result: &Result<Vec<Vec<f64>>>, metric: usize) -> Outcome {
    match result {
        Ok(turns) => Outcome::measured(turns.iter().map(|figures| figures[metric]).collect()),
        Err(error) if error.is::<Missing>() => Outcome::Missing { reason: error.to_string() },
        Err(error) => Outcome::Failed { reason: format!("{error:#}") },
    }
}

/// Tells on standard error how far the run is: in place on a terminal, and else a line for each
/// trial once the run has proved long.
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
    fn turns_alternate_and_a_contestant_that_fails_is_out() {
        let turns = RefCell::new(String::new());
        let trial = Trial::new(None, [Metric::new("time", Unit::Microseconds)], |contestant| {
            turns.borrow_mut().push_str(&contestant.provider);
            match (contestant.provider.as_str(), turns.borrow().len()) {
                ("m", _) => bail!(Missing("absent".into())),
                ("f", 5..) => bail!("broken"),
                (_, turn) => Ok(vec![turn as f64]),
            }
        });
        let contestants = ["a", "m", "f", "b"].map(Contestant::new);
        let results = alternate(&trial, &contestants.each_ref(), 3, |_| {});

        assert_eq!(*turns.borrow(), "amfbbfaab");
        let expected = [
            Outcome::measured(vec![1., 7., 8.]),
            Outcome::Missing { reason: "absent".into() },
            Outcome::Failed { reason: "broken".into() },
            Outcome::measured(vec![4., 5., 9.]),
        ];
        assert_eq!(results.iter().map(|result| outcome(result, 0)).collect::<Vec<_>>(), expected);
    }
}
