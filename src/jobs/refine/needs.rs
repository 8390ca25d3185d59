//! The memory of refining, and the sizes that bound it.

use super::request::RefineRequest;
use crate::engine::Needs;
use crate::kernels::Matrix;
use crate::model::{Site, Slot};
use crate::rounding::{HeldOutSet, HessianSum, RowPanel, refining_bytes};

/// The most bytes for matrices that are refined side by side, unless one alone needs more.
const SIDE_BY_SIDE_BYTES: usize = 512 << 20;
/// The fewest threads that one matrix keeps busy.
const THREADS_PER_MATRIX: usize = 4;

impl RefineRequest<'_> {
    /// The needs for so many `files`, which need not exist yet.
    pub fn needs(&self, files: usize) -> Needs {
        let base = self.base;
        let mut needs = Needs::of_model(base, self.split.sequences.rows());
        // A layer is rounded once, with the inputs of all tokens.
        needs.least_rows = needs.rows;
        needs.may_spill = true;
        let file_bytes: u64 = self
            .files
            .iter()
            .map(|file| file.source().file_bytes())
            .sum();
        needs.model_bytes += file_bytes as usize;

        let kept_inputs = self
            .writers()
            .map(|writer| writer.uses * Matrix::<f32>::row_bytes(writer.weight.width));
        if let Some(kept_inputs) = kept_inputs.max() {
            // A stream keeps only its latest sublayer's residual, which leaves room for the misses.
            needs.footprint.per_wave_row = (1 + files) * needs.footprint.per_wave_row + kept_inputs;
            // A writer's products, before they are added.
            needs.footprint.per_batch_row += Matrix::<f32>::row_bytes(base.head.weight.width);
            // The drafts are read too.
            needs.model_bytes += file_bytes as usize;
            needs.work *= (1 + files) as f64;
        }

        let mut gathering = vec![0; base.stage_count()];
        let mut refining = vec![0; base.stage_count()];
        let mut thread_bytes = 0;
        for slot in self.slots() {
            let at_once = self.matrices_at_once(slot);
            let open_matrices = match slot.site {
                // The layer's own Hessian is there too.
                Site::Experts => at_once + 1,
                Site::ExpertHidden => at_once,
                _ => slot.matrices,
            };
            gathering[slot.stage] += open_matrices * self.gathering_bytes(slot);
            refining[slot.stage] = refining[slot.stage]
                .max(at_once * refining_bytes(self.columns(slot), self.held_out_rows(slot)));
            thread_bytes = thread_bytes
                .max(RowPanel::bytes(slot.width) + HessianSum::scratch_bytes(self.columns(slot)));
        }
        let by_stage = gathering.iter().zip(&refining).map(|(a, b)| a + b);
        needs.fixed_workspace_bytes = by_stage.max().unwrap_or(0);
        // Every thread may have a panel, so those count as scratch memory and not as workers' buffers.
        needs.footprint.per_thread.scratch += thread_bytes;
        needs
    }

    /// The most rows in one matrix's held-out set. One expert or head of many matters less, and following has no
    /// dampings to tell apart.
    pub(super) fn held_out_rows(&self, slot: &Slot) -> usize {
        if slot.matrices == 1 && !self.follows {
            1024
        } else {
            256
        }
    }

    /// How many experts or heads are refined side by side.
    pub(super) fn matrices_at_once(&self, slot: &Slot) -> usize {
        let each = self.gathering_bytes(slot)
            + refining_bytes(self.columns(slot), self.held_out_rows(slot));
        let useful = self.threads.div_ceil(THREADS_PER_MATRIX).max(2);
        (SIDE_BY_SIDE_BYTES / each)
            .min(useful)
            .clamp(1, slot.matrices)
    }

    fn gathering_bytes(&self, slot: &Slot) -> usize {
        HessianSum::bytes(self.columns(slot))
            + HeldOutSet::bytes(self.columns(slot), self.held_out_rows(slot))
    }

    /// The columns of an input, and of its misses if it has any.
    fn columns(&self, slot: &Slot) -> usize {
        let own = self
            .writers()
            .find(|writer| slot.tensors == [writer.weight.tensor]);
        slot.width + own.map_or(0, |writer| writer.weight.rows)
    }
}
