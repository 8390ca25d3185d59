//! One matrix of a weight as the kernels read it, exactly or coarsely.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::coarse::{Damage, SUPER_BLOCK, coarsen};
use super::weight::Weight;
use crate::gguf::Pager;
use crate::kernels::{Factor, RowSource, Scratch};

pub struct Source<'a> {
    pub weight: &'a Weight,
    pub matrix: usize,
    pager: &'a Pager,
    coarsening: Option<Coarsening>,
}

struct Coarsening {
    importance: Vec<f32>,
    /// Each row's error and energy as two `f32`, kept apart so that their sum does not depend on threads.
    damage: Vec<AtomicU64>,
}

impl<'a> Source<'a> {
    pub fn new(weight: &'a Weight, matrix: usize, pager: &'a Pager) -> Self {
        Self {
            weight,
            matrix,
            pager,
            coarsening: None,
        }
    }

    /// `importance` has one value per column, or none.
    pub fn coarse(self, importance: Vec<f32>) -> Self {
        let damage = (0..self.weight.rows).map(|_| AtomicU64::new(0)).collect();
        Self {
            coarsening: Some(Coarsening { importance, damage }),
            ..self
        }
    }

    pub fn factor(&self) -> Factor<'_> {
        Factor {
            weights: self,
            scale: self.weight.scale_of(self.matrix),
            bias: self.weight.bias_of(self.matrix),
        }
    }

    /// What coarsening did to the rows that were read.
    pub fn damage(&self) -> Option<Damage> {
        let mut total = Damage::default();
        for row in &self.coarsening.as_ref()?.damage {
            let [error, energy] =
                bytemuck::cast::<_, [f32; 2]>(row.load(Ordering::Relaxed)).map(f64::from);
            total += Damage { error, energy };
        }
        Some(total)
    }

    /// Reads part of one row of a table, from column `start` on.
    pub fn look_up(&self, row: usize, start: usize, out: &mut [f32]) {
        // Every type's block divides a super-block.
        let first = start - start % SUPER_BLOCK;
        let end = (start + out.len())
            .next_multiple_of(SUPER_BLOCK)
            .min(self.weight.width);
        let mut blocks = Scratch::new(end - first);
        self.read(row, first, &mut blocks);
        out.copy_from_slice(&blocks[start - first..][..out.len()]);
        self.finished(row..row + 1);
    }

    fn read(&self, row: usize, start: usize, out: &mut [f32]) {
        self.weight.decode(self.matrix, row, start, out);
        if let Some(Coarsening { importance, damage }) = &self.coarsening {
            let Damage { error, energy } =
                coarsen(out, importance.get(start..).unwrap_or_default());
            damage[row].store(
                bytemuck::cast([error as f32, energy as f32]),
                Ordering::Relaxed,
            );
        }
    }
}

impl RowSource for Source<'_> {
    fn rows(&self) -> usize {
        self.weight.rows
    }

    fn decode(&self, rows: Range<usize>, out: &mut [f32], stride: usize) {
        for (index, row) in rows.enumerate() {
            self.read(row, 0, &mut out[index * stride..][..self.weight.width]);
        }
    }

    fn finished(&self, rows: Range<usize>) {
        self.pager
            .touched(&self.weight.data, self.weight.byte_range(self.matrix, rows));
    }
}
