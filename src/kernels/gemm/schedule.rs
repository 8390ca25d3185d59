//! Divides a product into tasks, and proves that they write to different places.

use std::collections::BTreeMap;
use std::ops::Range;

use super::operand::{Operand, suits_strassen};
use super::panel::{PLAIN_COLUMNS, WIDE_COLUMNS};
use super::part::{Finish, Part, Route};
use super::strassen::PAIR_BLOCK;
use crate::kernels::parallel;
use crate::kernels::shared::ascending;

/// Fewer rows do not repay Strassen's sums of the weights.
const STRASSEN_ROWS: usize = 512;
/// Fewer columns do not repay Strassen's sums of the rows.
const STRASSEN_COLUMNS: usize = 512;
/// Strassen's blocks are larger, and each thread needs this many for all to stay busy.
const STRASSEN_BLOCKS_PER_THREAD: usize = 4;

/// A part with its routes divided by arithmetic.
pub struct ScheduledPart<'a> {
    pub part: &'a Part<'a>,
    /// This is the only reading of `RowSource::rows`. The proof that writes are disjoint must not
    /// trust a safe trait to give the same answer twice.
    columns: usize,
    pub rounded_routes: Vec<Route>,
    pub exact_routes: Vec<Route>,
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
    pub panel_columns: usize,
    pub tasks: Vec<PanelTask>,
}

impl<'a> ProductSchedule<'a> {
    /// Panics if two routes could write one value of the result at the same time.
    pub fn new(
        operand: &Operand,
        parts: &'a [Part<'a>],
        finish: Finish,
        result_rows: usize,
    ) -> Self {
        let parts = parallel::map(parts, |part| ScheduledPart::new(operand, part));
        assert_disjoint(&parts, finish, result_rows);
        let strassen_groups = strassen_groups(operand, &parts, finish);
        let panel_columns = if strassen_groups.is_empty() {
            PLAIN_COLUMNS
        } else {
            WIDE_COLUMNS
        };
        let tasks = tasks(&parts, finish, panel_columns);
        Self {
            parts,
            strassen_groups,
            panel_columns,
            tasks,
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
        Self {
            part,
            columns: part.factor.weights.rows(),
            rounded_routes,
            exact_routes,
        }
    }
}

/// Checks what makes the parallel writes safe: values written at the same time are all different.
fn assert_disjoint(parts: &[ScheduledPart], finish: Finish, result_rows: usize) {
    // For each range of the result's columns, this holds who last wrote each row, or 0 for nobody.
    let mut writers_by_columns = BTreeMap::new();
    for (index, &ScheduledPart { part, columns, .. }) in parts.iter().enumerate() {
        let end = part
            .column
            .checked_add(columns)
            .expect("a part ends inside the result");
        let writers = writers_by_columns
            .entry((part.column, end))
            .or_insert_with(|| vec![0_u32; result_rows]);
        // Parts that add up run in turn, so they may share rows. Other parts count as one writer.
        let writer = if finish == Finish::Add {
            index as u32 + 1
        } else {
            1
        };
        for route in part.routes {
            let previous = std::mem::replace(&mut writers[route.output as usize], writer);
            assert_ne!(previous, writer, "two routes have the same output");
        }
    }
    let ranges: Vec<_> = writers_by_columns
        .into_keys()
        .map(|(start, end)| start..end)
        .collect();
    assert!(ascending(&ranges), "the columns of two parts overlap");
    assert!(
        finish != Finish::Add || ranges.len() <= 1,
        "parts that add up must have the same columns"
    );
}

fn strassen_groups(
    operand: &Operand,
    parts: &[ScheduledPart],
    finish: Finish,
) -> Vec<Range<usize>> {
    if !suits_strassen(operand.width()) {
        return vec![];
    }
    let mut groups = vec![];
    let mut unclaimed_rows = operand.reserved_rows();
    let mut parallel_blocks = 0;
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
            let blocks = columns / WIDE_COLUMNS * rows.div_ceil(2 * PAIR_BLOCK);
            if finish == Finish::Add {
                // Parts that add up run in turn, so their blocks are never available together.
                parallel_blocks = blocks.max(parallel_blocks);
            } else {
                parallel_blocks += blocks;
            }
        }
        first += run.len();
    }
    if parallel_blocks < STRASSEN_BLOCKS_PER_THREAD * parallel::threads() {
        return vec![];
    }
    groups
}

/// Parts that add up share their tasks, which fixes the order of the additions.
fn tasks(parts: &[ScheduledPart], finish: Finish, panel_columns: usize) -> Vec<PanelTask> {
    let run_len = if finish == Finish::Add {
        parts.len().max(1)
    } else {
        1
    };
    let mut tasks = vec![];
    for (first, scheduled) in parts.iter().enumerate().step_by(run_len) {
        let step = panel_columns / scheduled.part.factor_count();
        for start in (0..scheduled.columns).step_by(step) {
            tasks.push(PanelTask {
                parts: first..first + run_len,
                columns: start..scheduled.columns.min(start + step),
            });
        }
    }
    tasks
}
