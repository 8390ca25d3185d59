//! The memory of refining, and the sizes that bound it.

use super::request::RefineRequest;
use crate::engine::Needs;
use crate::model::{Site, Slot};
use crate::rounding::{Covariance, HeldOut, RowPanel, refining_bytes};

/// Matrices that are refined side by side take no more than this together, unless one alone does.
const SIDE_BY_SIDE_BYTES: usize = 512 << 20;
/// One matrix keeps at least this many threads busy.
const THREADS_PER_MATRIX: usize = 4;

/// Gives how many held-out rows judge one matrix. A stack has many matrices, each of which matters less.
pub fn judging_rows(slot: &Slot) -> usize {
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
                // The layer's own covariance is there too.
                Site::Experts => at_once + 1,
                Site::ExpertHidden => at_once,
                _ => slot.matrices,
            };
            gathering[slot.stage] += open_matrices * gathering_bytes(slot);
            refining[slot.stage] =
                refining[slot.stage].max(at_once * refining_bytes(slot.width, judging_rows(slot)));
            thread_bytes = thread_bytes
                .max(RowPanel::bytes(slot.width) + Covariance::scratch_bytes(slot.width));
        }
        let by_stage = gathering.iter().zip(&refining).map(|(a, b)| a + b);
        needs.fixed_workspace_bytes = by_stage.max().unwrap_or(0);
        // Every thread may have a panel, so those count as scratch memory and not as workers' buffers.
        needs.footprint.per_thread.scratch += thread_bytes;
        needs
    }

    /// Says how many experts or heads are refined side by side.
    pub(super) fn matrices_at_once(&self, slot: &Slot) -> usize {
        let each = gathering_bytes(slot) + refining_bytes(slot.width, judging_rows(slot));
        let useful = self.threads.div_ceil(THREADS_PER_MATRIX).max(2);
        (SIDE_BY_SIDE_BYTES / each)
            .min(useful)
            .clamp(1, slot.matrices)
    }
}

fn gathering_bytes(slot: &Slot) -> usize {
    Covariance::bytes(slot.width) + HeldOut::bytes(slot.width, judging_rows(slot))
}
