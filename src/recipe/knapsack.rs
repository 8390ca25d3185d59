//! The multiple-choice knapsack: one offer from each menu, at the least cost within a size.

use std::ops::RangeInclusive;

/// Cells of the dynamic programme's table, which bound its time and memory.
const TABLE_CELLS: usize = 1 << 21;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Offer {
    pub bytes: u64,
    pub cost: f64,
}

/// A menu holds 1 to 256 offers, with rising bytes and falling cost.
pub type Menu = Vec<Offer>;

impl Offer {
    fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            cost: self.cost + other.cost,
        }
    }

    /// Returns the cost saved per byte by taking `larger` instead.
    fn gain(self, larger: Self) -> f64 {
        (self.cost - larger.cost) / (larger.bytes - self.bytes) as f64
    }
}

/// Returns the totals from all-smallest to all-largest, always taking the upgrade that gains most
/// per byte. No selection lies below the line through them.
pub fn frontier(menus: &[Menu]) -> Vec<Offer> {
    let mut upgrades: Vec<[Offer; 2]> = vec![];
    for menu in menus {
        upgrades.extend(convex_hull(menu).array_windows::<2>());
    }
    let gain = |[from, to]: &[Offer; 2]| from.gain(*to);
    upgrades.sort_by(|a, b| gain(b).total_cmp(&gain(a)));
    // Summing from the largest end keeps small costs from being differences of large ones.
    let largest = menus.iter().filter_map(|menu| menu.last().copied());
    let mut total = largest.fold(Offer::default(), Offer::plus);
    let mut totals = vec![total];
    for [from, to] in upgrades.into_iter().rev() {
        total = Offer {
            bytes: total.bytes - (to.bytes - from.bytes),
            cost: total.cost + (from.cost - to.cost),
        };
        totals.push(total);
    }
    totals.reverse();
    totals
}

/// Leaves out each offer that gains less per byte than the step after it.
fn convex_hull(menu: &[Offer]) -> Vec<Offer> {
    let mut hull: Vec<Offer> = vec![];
    for &offer in menu {
        while let [.., before, last] = hull[..]
            && before.gain(last) < last.gain(offer)
        {
            hull.pop();
        }
        hull.push(offer);
    }
    hull
}

/// Returns what one more byte would save, once the frontier has reached `limit` bytes.
fn marginal_price(menus: &[Menu], limit: u64) -> f64 {
    for &[fitting, next] in frontier(menus).array_windows() {
        if next.bytes > limit {
            return fitting.gain(next);
        }
    }
    0.0
}

/// Returns an index into each menu, or `None` if even the smallest offers are too large. The total
/// never exceeds `window`, and falls below it only if the search finds nothing inside.
pub fn solve(menus: &[Menu], window: RangeInclusive<u64>) -> Option<Vec<usize>> {
    let smallest: u64 = menus.iter().map(|menu| menu[0].bytes).sum();
    let spare = window.end().checked_sub(smallest)?;
    let price = marginal_price(menus, *window.end());

    // Dynamic programming over bands of spare bytes. Each band keeps one selection with its exact
    // size, so nothing is lost to rounding: the one with the least `cost + price × bytes`.
    let most_bands = (TABLE_CELLS / menus.len().max(1)).clamp(64, 1 << 13) as u64;
    let shift = (spare / most_bands + 1).next_power_of_two().ilog2();
    let band = |bytes: u64| (bytes >> shift) as usize;
    let bands = band(spare) + 1;
    let charged = |total: Offer| total.cost + price * total.bytes as f64;

    let mut picks = vec![0u8; menus.len() * bands]; // [menu][band]
    let mut best = vec![None; bands]; // [band], over the menus so far
    best[0] = Some(Offer::default());
    for (menu, picks) in menus.iter().zip(picks.chunks_mut(bands)) {
        let mut next: Vec<Option<Offer>> = vec![None; bands];
        for &so_far in best.iter().flatten() {
            for (pick, offer) in menu.iter().enumerate() {
                let total = so_far.plus(Offer {
                    bytes: offer.bytes - menu[0].bytes,
                    cost: offer.cost,
                });
                if total.bytes > spare {
                    break;
                }
                let band = band(total.bytes);
                if next[band].is_none_or(|rival| charged(total) < charged(rival)) {
                    next[band] = Some(total);
                    picks[band] = pick as u8;
                }
            }
        }
        best = next;
    }

    let falls_short = |total: &Offer| smallest + total.bytes < *window.start();
    let order = |a: &Offer, b: &Offer| {
        let by_window = falls_short(a).cmp(&falls_short(b));
        by_window.then(a.cost.total_cmp(&b.cost))
    };
    let mut bytes = best.into_iter().flatten().min_by(order)?.bytes;
    // Walking back through the menus recovers the picks that led to the best total.
    let mut selection = vec![0; menus.len()];
    for (index, menu) in menus.iter().enumerate().rev() {
        selection[index] = picks[index * bands + band(bytes)].into();
        bytes -= menu[selection[index]].bytes - menu[0].bytes;
    }
    Some(selection)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn menus() -> impl Strategy<Value = Vec<Menu>> {
        let steps = prop::collection::vec((1..4_000_000u64, 0.1..0.9), 1..5);
        let menu = (0.001..10.0, steps).prop_map(|(cost, steps): (f64, Vec<(u64, f64)>)| {
            let mut offer = Offer { bytes: 0, cost };
            let step = |(bytes, factor): (u64, f64)| {
                offer = Offer {
                    bytes: offer.bytes + bytes,
                    cost: offer.cost * factor,
                };
                offer
            };
            steps.into_iter().map(step).collect()
        });
        prop::collection::vec(menu, 0..7)
    }

    fn every_total(menus: &[Menu]) -> Vec<Offer> {
        menus.iter().fold(vec![Offer::default()], |totals, menu| {
            totals
                .iter()
                .flat_map(|total| menu.iter().map(|&offer| total.plus(offer)))
                .collect()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn is_as_good_as_trying_everything(menus in menus(), limit in 0..40_000_000u64) {
            let fitting = every_total(&menus).into_iter().filter(|total| total.bytes <= limit);
            let least = fitting.map(|total| total.cost).reduce(f64::min);
            let found = solve(&menus, 0..=limit).map(|picks| {
                menus.iter().zip(picks).map(|(menu, pick)| menu[pick]).fold(Offer::default(), Offer::plus)
            });
            prop_assert_eq!(found.is_some(), least.is_some());
            if let (Some(found), Some(least)) = (found, least) {
                prop_assert!(found.bytes <= limit && found.cost <= least * 1.001, "{found:?}, {least}");
            }
        }

        #[test]
        fn nothing_beats_the_frontier(menus in menus()) {
            let totals = every_total(&menus);
            for point in frontier(&menus) {
                let fitting = totals.iter().filter(|total| total.bytes <= point.bytes);
                let least = fitting.map(|total| total.cost).fold(f64::INFINITY, f64::min);
                prop_assert!((point.cost - least).abs() < 1e-9);
            }
        }
    }

    #[test]
    fn the_window_comes_before_the_cost() {
        let menu = |bytes, saving: f64| {
            vec![
                Offer {
                    bytes: 0,
                    cost: saving,
                },
                Offer { bytes, cost: 0.0 },
            ]
        };
        let menus = [menu(60, 5.0), menu(100, 1.0)];
        assert_eq!(solve(&menus, 0..=100), Some(vec![1, 0]));
        assert_eq!(solve(&menus, 99..=100), Some(vec![0, 1]));
        assert_eq!(solve(&menus, 120..=121), Some(vec![1, 0]));
    }
}
