//! What a run of `refine` is asked to do, and which tensors it can do it for.

use super::draft::Draft;
use super::split::ChunkSplit;
use crate::gguf::{Gguf, Tensor};
use crate::model::{Model, Site, Slot};
use crate::quant::Codebook;

/// A quantized file, and its output.
#[derive(Clone, Copy)]
pub struct Refinement<'a> {
    pub source: &'a Gguf,
    pub draft: &'a Draft,
}

pub struct RefineRequest<'a> {
    /// Its output matrix has a slot.
    pub base: &'a Model,
    pub files: Vec<Refinement<'a>>,
    pub split: &'a ChunkSplit,
    /// The work is divided for this many threads.
    pub threads: usize,
}

/// A tensor of one file whose codes can be chosen again.
#[derive(Clone, Copy)]
pub struct Refinable<'a> {
    /// This is a position among the files.
    pub file: usize,
    pub original: &'a Tensor,
    pub quantized: &'a Tensor,
    pub codebook: Codebook,
}

impl<'a> RefineRequest<'a> {
    /// Lists the tensors that multiply a slot's input, in all files.
    pub fn refinable(&self, slot: &Slot) -> Vec<Refinable<'a>> {
        let mut found = vec![];
        for (file, Refinement { source, .. }) in self.files.iter().enumerate() {
            for &index in &slot.tensors {
                let original = &self.base.gguf.tensors()[index];
                // A base that has no more bits would be a worse aim than the tensor itself.
                if let Some(quantized) = source.tensor(&original.name)
                    && quantized.data.bytes().len() < original.data.bytes().len()
                    && let Some(codebook) = Codebook::of(quantized.ty)
                {
                    found.push(Refinable {
                        file,
                        original,
                        quantized,
                        codebook,
                    });
                }
            }
        }
        found
    }

    /// Lists the slots that have anything to refine.
    pub fn slots(&self) -> impl Iterator<Item = &'a Slot> {
        self.base
            .slots
            .iter()
            .filter(|slot| !self.refinable(slot).is_empty())
    }

    pub fn refinable_in(&self, file: usize) -> impl Iterator<Item = Refinable<'a>> {
        let all = self.base.slots.iter().flat_map(|slot| self.refinable(slot));
        all.filter(move |tensor| tensor.file == file)
    }

    /// Says how many tokens the widest input would need, if the text has fewer.
    pub fn tokens_wanted(&self) -> Option<usize> {
        // With fewer rows for each column, most of the covariance is chance.
        const ROWS_PER_COLUMN: usize = 2;
        let key = format!("{}.expert_used_count", self.base.architecture);
        let used = self
            .base
            .gguf
            .metadata
            .usize(&key)
            .ok()
            .flatten()
            .unwrap_or(1)
            .max(1);
        let wanted_by = |slot: &Slot| match slot.site {
            // The other input of an expert borrows from its layer.
            Site::ExpertHidden => ROWS_PER_COLUMN * slot.width * slot.matrices / used,
            _ => ROWS_PER_COLUMN * slot.width,
        };
        let wanted = self.slots().map(wanted_by).max()?;
        (self.split.first_held_out_row < wanted).then_some(wanted)
    }
}
