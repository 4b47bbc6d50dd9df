//! Order statistics, which a few disturbed runs do not move.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Summary {
    pub(crate) min: f64,
    pub(crate) lower_quartile: f64,
    pub(crate) median: f64,
    pub(crate) upper_quartile: f64,
    pub(crate) max: f64,
}

impl Summary {
    /// `None` if there are no samples.
    pub(crate) fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let quantile = |share: f64| {
            let rank = share * last as f64;
            let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        };
        let [min, lower_quartile, median, upper_quartile, max] =
            [0.0, 0.25, 0.5, 0.75, 1.0].map(quantile);
        Some(Self { min, lower_quartile, median, upper_quartile, max })
    }

    /// Divides round by round, so that a drift which both providers felt cancels out. A round
    /// with a divisor of zero is left out.
    pub(crate) fn of_ratios(samples: &[f64], divisors: &[f64]) -> Option<Self> {
        let ratios = samples.iter().zip(divisors).map(|(sample, divisor)| sample / divisor);
        Self::of(&ratios.filter(|ratio| ratio.is_finite()).collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn five(summary: Option<Summary>) -> Option<[f64; 5]> {
        summary.map(|s| [s.min, s.lower_quartile, s.median, s.upper_quartile, s.max])
    }

    #[test]
    fn an_outlier_moves_only_the_extreme() {
        assert_eq!(five(Summary::of(&[4., 1., 900., 3., 2.])), Some([1., 2., 3., 4., 900.]));
    }

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(five(Summary::of(&[4., 0., 12., 8.])), Some([0., 3., 6., 9., 12.]));
    }

    #[test]
    fn one_sample_is_its_own_summary_and_none_has_none() {
        assert_eq!(five(Summary::of(&[7.])), Some([7.; 5]));
        assert_eq!(Summary::of(&[]), None);
    }

    #[test]
    fn ratios_are_paired() {
        // The ratio of the medians would be 4.
        let ratios = Summary::of_ratios(&[1., 8., 8.], &[2., 16., 2.]);
        assert_eq!(ratios.map(|ratios| ratios.median), Some(0.5));
    }

    #[test]
    fn a_zero_divisor_gives_no_ratio() {
        assert_eq!(five(Summary::of_ratios(&[1., 6.], &[0., 2.])), Some([3.; 5]));
        assert_eq!(Summary::of_ratios(&[0.], &[0.]), None);
    }
}
