//! Divides a product into tasks, and checks that they write to different places.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use super::panel::PANEL_COLUMNS;
use super::{Finish, Operand, Part, Product, Route};
use crate::kernels::parallel;
use crate::kernels::shared::ascending;

pub struct Schedule {
    pub routes: Vec<Routes>, // (parts)
    pub tasks: Vec<Task>,
}

/// The routes of one part.
pub struct Routes {
    /// Those in the operand's arithmetic.
    pub ordinary: Vec<Route>,
    /// Those in `f32`, because their row has outliers or the part is exact.
    pub exact: Vec<Route>,
    /// The rows of the result that they write.
    outputs: Vec<Range<usize>>,
}

/// The same weight rows of some parts, which one worker packs in turn.
pub struct Task {
    pub parts: Range<usize>,
    pub weight_rows: Range<usize>,
}

impl Schedule {
    /// Panics if two routes could write one value of the result at the same time.
    pub fn new(product: &Product) -> Self {
        let routes = parallel::map(product.parts, |part| Routes::of(part, product.operand));
        assert_disjoint(product, &routes);
        Self {
            routes,
            tasks: tasks(product.parts, product.finish),
        }
    }
}

impl Routes {
    fn of(part: &Part, operand: &Operand) -> Self {
        let is_exact = |route: &Route| part.is_exact || operand.has_outliers(route.input as usize);
        let (exact, ordinary) = part.routes.iter().copied().partition(is_exact);
        let factors = |route: &Route| operand.factors(route.input as usize);
        assert!(
            part.routes
                .first()
                .zip(part.routes.last())
                .is_none_or(|(a, b)| std::ptr::eq(factors(a), factors(b))),
            "the rows of a part have different balances"
        );
        let runs = part
            .routes
            .chunk_by(|a, b| a.output.checked_add(1) == Some(b.output));
        let outputs = runs.map(|run| run[0].output as usize..run[0].output as usize + run.len());
        Self {
            ordinary,
            exact,
            outputs: sorted_and_disjoint(outputs.collect()),
        }
    }
}

fn sorted_and_disjoint(mut outputs: Vec<Range<usize>>) -> Vec<Range<usize>> {
    outputs.sort_unstable_by_key(|rows| rows.start);
    assert!(ascending(&outputs), "two routes have the same output");
    outputs
}

/// The safety of the parallel writes rests on this check.
fn assert_disjoint(product: &Product, routes: &[Routes]) {
    let mut outputs_by_columns = BTreeMap::<_, Vec<_>>::new();
    for (Part { columns, .. }, routes) in product.parts.iter().zip(routes) {
        let outputs = outputs_by_columns.entry((columns.start, columns.end));
        let outputs = outputs.or_default();
        // Parts that add up run in turn, so they may share rows.
        if product.finish != Finish::Add {
            outputs.extend_from_slice(&routes.outputs);
        }
    }
    let mut ranges = vec![];
    for ((start, end), outputs) in outputs_by_columns {
        sorted_and_disjoint(outputs);
        ranges.push(start..end);
    }
    assert!(ascending(&ranges), "the columns of two parts overlap");
    assert!(
        product.finish != Finish::Add || ranges.len() <= 1,
        "parts that add up must have the same columns"
    );
}

fn tasks(parts: &[Part], finish: Finish) -> Vec<Task> {
    // Parts that add up share their tasks, which fixes the order of the additions.
    let parts_per_task = match finish {
        Finish::Add => parts.len().max(1),
        _ => 1,
    };
    let mut tasks = vec![];
    for (first, part) in parts.iter().enumerate().step_by(parts_per_task) {
        let (rows, panel_rows) = (part.columns.len(), PANEL_COLUMNS / part.matrices().len());
        tasks.extend((0..rows).step_by(panel_rows).map(|start| Task {
            parts: first..first + parts_per_task,
            weight_rows: start..rows.min(start + panel_rows),
        }));
    }
    // With the longest tasks first, the threads end at nearly the same time.
    tasks.sort_by_key(|task| Reverse(parts[task.parts.start].routes.len()));
    tasks
}
