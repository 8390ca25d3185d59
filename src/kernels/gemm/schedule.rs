//! Divides a product into tasks, and proves that they write to different places.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use super::operand::{Operand, suits_strassen};
use super::panel::PANEL_COLUMNS;
use super::part::{Finish, Part, Route};
use crate::kernels::parallel;
use crate::kernels::shared::ascending;
use crate::kernels::tile::kernel::Kernel;

/// Fewer rows do not repay Strassen's sums of the weights.
const STRASSEN_ROWS: usize = 512;
/// Fewer columns do not repay Strassen's sums of the rows.
const STRASSEN_COLUMNS: usize = 512;

/// A part with its routes divided by arithmetic.
pub struct ScheduledPart<'a> {
    pub part: &'a Part<'a>,
    /// This is the only reading of `RowSource::rows`. The proof that writes are disjoint must not
    /// trust a safe trait to give the same answer twice.
    columns: usize,
    pub rounded_routes: Vec<Route>,
    pub exact_routes: Vec<Route>,
    /// The routes write these rows of the result.
    outputs: Vec<Range<usize>>,
}

/// One block of columns of a run of parts, which one thread packs in turn.
pub struct PanelTask {
    pub parts: Range<usize>,
    pub columns: Range<usize>,
}

pub struct ProductSchedule<'a> {
    pub parts: Vec<ScheduledPart<'a>>,
    /// These runs of parts take Strassen's scheme. The parts of a run have the same routes, and so
    /// share the sums of their rows.
    pub strassen_groups: Vec<Range<usize>>,
    pub tasks: Vec<PanelTask>,
}

impl<'a> ProductSchedule<'a> {
    /// Panics if two routes could write one value of the result at the same time.
    pub fn new(kernel: Kernel, operand: &Operand, parts: &'a [Part<'a>], finish: Finish) -> Self {
        let parts = parallel::map(parts, |part| ScheduledPart::new(operand, part));
        assert_disjoint(&parts, finish);
        Self {
            strassen_groups: strassen_groups(kernel, operand, &parts),
            tasks: tasks(&parts, finish),
            parts,
        }
    }

    /// The index of the Strassen group that a part belongs to, if any.
    pub fn strassen_group_of(&self, part: usize) -> Option<usize> {
        self.strassen_groups
            .iter()
            .position(|group| group.contains(&part))
    }
}

impl<'a> ScheduledPart<'a> {
    fn new(operand: &Operand, part: &'a Part<'a>) -> Self {
        let is_rounded = |route: &Route| !part.exact && operand.is_rounded(route.input as usize);
        let (rounded_routes, exact_routes) = part.routes.iter().copied().partition(is_rounded);
        let runs = part
            .routes
            .chunk_by(|a, b| a.output.checked_add(1) == Some(b.output));
        let outputs = runs.map(|run| run[0].output as usize..run[0].output as usize + run.len());
        Self {
            part,
            columns: part.factor.weights.rows(),
            rounded_routes,
            exact_routes,
            outputs: sorted_and_disjoint(outputs.collect()),
        }
    }
}

fn sorted_and_disjoint(mut outputs: Vec<Range<usize>>) -> Vec<Range<usize>> {
    outputs.sort_unstable_by_key(|rows| rows.start);
    assert!(ascending(&outputs), "two routes have the same output");
    outputs
}

/// Checks what makes the parallel writes safe: values written at the same time are all different.
fn assert_disjoint(parts: &[ScheduledPart], finish: Finish) {
    let mut outputs_by_columns = BTreeMap::<_, Vec<_>>::new();
    for scheduled in parts {
        let start = scheduled.part.column;
        let end = start.checked_add(scheduled.columns);
        let columns = (start, end.expect("a part ends inside the result"));
        let outputs = outputs_by_columns.entry(columns).or_default();
        // Parts that add up run in turn, so they may share rows.
        if finish != Finish::Add {
            outputs.extend_from_slice(&scheduled.outputs);
        }
    }
    let mut ranges = vec![];
    for ((start, end), outputs) in outputs_by_columns {
        sorted_and_disjoint(outputs);
        ranges.push(start..end);
    }
    assert!(ascending(&ranges), "the columns of two parts overlap");
    assert!(
        finish != Finish::Add || ranges.len() <= 1,
        "parts that add up must have the same columns"
    );
}

fn strassen_groups(
    kernel: Kernel,
    operand: &Operand,
    parts: &[ScheduledPart],
) -> Vec<Range<usize>> {
    if !kernel.gains_from_strassen() || !suits_strassen(operand.width()) {
        return vec![];
    }
    let mut groups = vec![];
    let mut unclaimed_rows = operand.reserved_rows();
    let mut first = 0;
    for run in parts.chunk_by(|a, b| a.part.routes == b.part.routes && a.part.exact == b.part.exact)
    {
        let rows = run[0].part.routes.len();
        let columns: usize = run
            .iter()
            .map(|each| each.columns * each.part.factor_count())
            .sum();
        let pays = rows >= STRASSEN_ROWS && columns >= STRASSEN_COLUMNS;
        if pays && rows <= unclaimed_rows && !run[0].part.exact {
            groups.push(first..first + run.len());
            unclaimed_rows -= rows;
        }
        first += run.len();
    }
    groups
}

/// Parts that add up share their tasks, which fixes the order of the additions.
fn tasks(parts: &[ScheduledPart], finish: Finish) -> Vec<PanelTask> {
    let run_len = if finish == Finish::Add {
        parts.len().max(1)
    } else {
        1
    };
    let mut tasks = vec![];
    for (first, scheduled) in parts.iter().enumerate().step_by(run_len) {
        let step = PANEL_COLUMNS / scheduled.part.factor_count();
        for start in (0..scheduled.columns).step_by(step) {
            tasks.push(PanelTask {
                parts: first..first + run_len,
                columns: start..scheduled.columns.min(start + step),
            });
        }
    }
    // With the longest tasks first, the threads end at nearly the same time.
    tasks.sort_by_key(|task| Reverse(parts[task.parts.start].part.routes.len()));
    tasks
}
