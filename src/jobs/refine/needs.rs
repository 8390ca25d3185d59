//! The memory of refining, and the sizes that bound it.

use super::request::RefineRequest;
use crate::engine::Needs;
use crate::model::{Site, Slot};
use crate::rounding::{HeldOutSet, HessianSum, RowPanel, refining_bytes};

/// The most bytes for matrices that are refined side by side, unless one alone needs more.
const SIDE_BY_SIDE_BYTES: usize = 512 << 20;
/// The fewest threads that one matrix keeps busy.
const THREADS_PER_MATRIX: usize = 4;

/// The most rows in one matrix's held-out set. One expert or head of many matters less.
pub fn held_out_rows(slot: &Slot) -> usize {
    if slot.matrices == 1 { 1024 } else { 256 }
}

impl RefineRequest<'_> {
    pub fn needs(&self) -> Needs {
        let base = self.base;
        let mut needs = Needs::of_model(base, self.split.sequences.rows());
        // A layer is rounded once, with the inputs of all tokens.
        needs.least_rows = needs.rows;
        needs.least_wave = "all chunks at once";
        needs.remedy = "fewer --chunks need less";
        needs.model_bytes += self
            .files
            .iter()
            .map(|file| file.source().file_bytes() as usize)
            .sum::<usize>();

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
            gathering[slot.stage] += open_matrices * gathering_bytes(slot);
            refining[slot.stage] =
                refining[slot.stage].max(at_once * refining_bytes(slot.width, held_out_rows(slot)));
            thread_bytes = thread_bytes
                .max(RowPanel::bytes(slot.width) + HessianSum::scratch_bytes(slot.width));
        }
        let by_stage = gathering.iter().zip(&refining).map(|(a, b)| a + b);
        needs.fixed_workspace_bytes = by_stage.max().unwrap_or(0);
        // Every thread may have a panel, so those count as scratch memory and not as workers' buffers.
        needs.footprint.per_thread.scratch += thread_bytes;
        needs
    }

    /// How many experts or heads are refined side by side.
    pub(super) fn matrices_at_once(&self, slot: &Slot) -> usize {
        let each = gathering_bytes(slot) + refining_bytes(slot.width, held_out_rows(slot));
        let useful = self.threads.div_ceil(THREADS_PER_MATRIX).max(2);
        (SIDE_BY_SIDE_BYTES / each)
            .min(useful)
            .clamp(1, slot.matrices)
    }
}

fn gathering_bytes(slot: &Slot) -> usize {
    HessianSum::bytes(slot.width) + HeldOutSet::bytes(slot.width, held_out_rows(slot))
}
