//! What a run of `refine` is asked to do, and which tensors it can do it for.

use super::draft::Draft;
use super::split::ChunkSplit;
use crate::gguf::{Gguf, Tensor};
use crate::jobs::copies::Overrides;
use crate::jobs::copies::origin::{check_made_from, names_its_base};
use crate::jobs::copies::pairs::TensorPair;
use crate::model::{Layer, Model, Site, Slot, Writer};
use crate::quant::Codebook;

/// A quantized file, and its output.
#[derive(Clone, Copy)]
pub struct Refinement<'a> {
    pub model: &'a Model,
    pub pairs: &'a [TensorPair],
    pub draft: &'a Draft,
}

impl<'a> Refinement<'a> {
    pub fn source(&self) -> &'a Gguf {
        &self.model.gguf
    }

    /// Whether the file under the output's name was made from the base too, and has the source's types.
    pub fn has_earlier_result(&self, base: &Gguf) -> bool {
        let Ok(old) = Gguf::open(&self.draft.outputs[0]) else {
            return false;
        };
        if names_its_base(self.source(), base) && names_its_base(&old, base) {
            return true;
        }
        let [ours, theirs] = [self.source(), &old].map(|gguf| {
            let tensors = gguf.tensors().iter();
            tensors.map(|tensor| (&tensor.name, &tensor.shape, tensor.ty))
        });
        ours.eq(theirs)
            && old.paths().count() == self.draft.outputs.len()
            && check_made_from(base, &old, self.pairs).is_ok()
    }
}

pub struct RefineRequest<'a> {
    /// The base, bound with a slot for its output matrix.
    pub base: &'a Model,
    pub overrides: &'a Overrides,
    pub files: Vec<Refinement<'a>>,
    pub split: &'a ChunkSplit,
    /// The threads that the work is divided for.
    pub threads: usize,
    /// Whether the files are those of `quantize`, whose writers follow the base's stream.
    pub follows: bool,
}

/// A tensor of one file whose codes can be chosen again.
#[derive(Clone, Copy)]
pub struct Refinable<'a> {
    /// A position among the files.
    pub file: usize,
    pub pair: &'a TensorPair,
    pub quantized: &'a Tensor,
    pub codebook: Codebook,
}

impl<'a> RefineRequest<'a> {
    /// Lists the tensors that multiply a slot's input, in all files.
    pub fn refinable(&self, slot: &Slot) -> Vec<Refinable<'a>> {
        let codebook_of = if self.follows {
            Codebook::of
        } else {
            Codebook::for_refining
        };
        let mut found = vec![];
        for (file, refinement) in self.files.iter().enumerate() {
            for pair in refinement.pairs {
                if !pair.originals().all(|index| slot.tensors.contains(&index)) {
                    continue;
                }
                let quantized = &refinement.source().tensors()[pair.quantized];
                if self.has_more_bits(pair, quantized)
                    && let Some(codebook) = codebook_of(quantized.ty)
                {
                    found.push(Refinable {
                        file,
                        pair,
                        quantized,
                        codebook,
                    });
                }
            }
        }
        found
    }

    /// A base that has no more bits would be a worse aim than the tensor itself.
    pub fn has_more_bits(&self, pair: &TensorPair, quantized: &Tensor) -> bool {
        let row_bytes = |tensor: &Tensor| tensor.ty.row_bytes(tensor.shape[0]);
        let originals = self.base.gguf.tensors();
        pair.originals()
            .all(|index| row_bytes(&originals[index]) > row_bytes(quantized))
    }

    /// Lists the slots that have anything to refine, or all while there is no file yet.
    pub fn slots(&self) -> impl Iterator<Item = &'a Slot> {
        self.base
            .slots
            .iter()
            .filter(|slot| self.files.is_empty() || !self.refinable(slot).is_empty())
    }

    /// Whether each file has a stream of its own, which is of use only to writers.
    pub fn has_followers(&self) -> bool {
        self.writers().next().is_some()
    }

    /// Lists the matrices that make up for earlier errors.
    pub fn writers(&self) -> impl Iterator<Item = Writer<'a>> {
        let layers = self.base.layers.iter().filter(|_| self.follows);
        layers.flat_map(Layer::writers)
    }

    pub fn refinable_in(&self, file: usize) -> impl Iterator<Item = Refinable<'a>> {
        let all = self.base.slots.iter().flat_map(|slot| self.refinable(slot));
        all.filter(move |tensor| tensor.file == file)
    }

    /// Says how many tokens the widest input would need, if the text has fewer.
    pub fn tokens_wanted(&self) -> Option<usize> {
        // With fewer rows for each column, most of the covariance is chance.
        const ROWS_PER_COLUMN: usize = 2;
        let used = self.base.experts_per_token().max(1);
        let wanted_by = |slot: &Slot| match slot.site {
            // The other input of an expert borrows from its layer.
            Site::ExpertHidden => ROWS_PER_COLUMN * slot.width * slot.matrices / used,
            _ => ROWS_PER_COLUMN * slot.width,
        };
        let wanted = self.slots().map(wanted_by).max()?;
        (self.split.first_held_out_row < wanted).then_some(wanted)
    }
}
