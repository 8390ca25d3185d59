//! The last check of `refine`: whole files are compared with the base, on the held-out chunks.

use anyhow::Result;

use super::setup::RefineSetup;
use crate::cli::console::{self, Console};
use crate::cli::inputs;
use crate::cli::progress::{Progress, Unit};
use crate::engine::{Driver, Memory, Needs, Plan};
use crate::gguf::Gguf;
use crate::jobs::{Contestant, EvaluationJob, RefineRequest, Refinement};
use crate::kernels::Compute;
use crate::model::{Halt, Model};
use crate::report::{Kept, Verdict};
use crate::stats::Evaluation;

/// A tied embedding is put back in pieces of this size.
const PIECE_BYTES: usize = 4 << 20;

pub struct Judge<'a> {
    pub setup: &'a RefineSetup<'a>,
    pub request: &'a RefineRequest<'a>,
    pub plan: &'a Plan,
    pub compute: Compute<'a>,
    pub console: Console,
}

impl Judge<'_> {
    /// These are known before the long work, so that a lack of memory cannot end the run after it.
    pub fn needs(setup: &RefineSetup, memory: Memory) -> Needs {
        let largest = setup
            .sources
            .iter()
            .max_by_key(|source| source.gguf.file_bytes());
        let source = largest.expect("there is a quantized file");
        let models = [&setup.base, source, source, source].map(Contestant::weights_only);
        let mut needs = EvaluationJob::needs(&models, setup.split.held_out_rows());
        // The two further models that are bound take no more than those that are there.
        needs.fixed_bytes += memory.resident;
        needs
    }

    pub fn run(&self, file: usize) -> Result<Verdict, Halt> {
        let base = &self.setup.base;
        let source = &self.setup.sources[file];
        self.setup.release_models();
        let drafts = self.bind_drafts(file, source).map_err(Halt::failed)?;
        let models: Vec<&Model> = [base, source].into_iter().chain(&drafts).collect();
        let work = self.request.split.held_out_rows() * models.len();
        let progress = Progress::new(self.console, "judging", Unit::Tokens, 0.0, work as f64);
        let contestants: Vec<_> = models
            .iter()
            .copied()
            .map(Contestant::weights_only)
            .collect();
        let mut job = EvaluationJob::new(&contestants, &self.request.split.held_out, self.plan);
        let mut driver = Driver {
            plan: self.plan,
            compute: Compute {
                workspace: &self.plan.enforce(models.iter().copied()),
                ..self.compute
            },
            monitor: &progress,
            checkpoints: None,
        };
        driver.run(&mut job, &mut None)?;
        progress.finish();

        let divergence = |result: &Evaluation| result.figures().kl_divergence.mean;
        let before = divergence(&job.results[1]);
        let mut verdict = Verdict {
            before,
            after: before,
            kept: Kept::Nothing,
        };
        for (result, kept) in job.results[2..]
            .iter()
            .zip([Kept::All, Kept::AllButEmbedding])
        {
            let after = divergence(result);
            if after < verdict.after {
                verdict = Verdict {
                    before,
                    after,
                    kept,
                };
            }
        }
        Ok(verdict)
    }

    /// Binds the draft. A tied embedding was rounded for the logits alone, and its rows are also looked up. So
    /// the draft is then bound a second time, with the old embedding.
    fn bind_drafts(&self, file: usize, source: &Model) -> Result<Vec<Model>> {
        let base = self.request.base;
        let path = &self.request.files[file].draft.paths[0];
        let mut drafts = vec![inputs::bind_like(base, Gguf::open(path)?, path)?];
        let name = &*base.head.weight.name;
        let is_refined = self
            .request
            .refinable_in(file)
            .any(|tensor| tensor.original.name == name);
        if base.has_tied_embedding() && is_refined {
            let mut gguf = Gguf::open(path)?;
            gguf.take_tensor_from(&source.gguf, name);
            drafts.push(inputs::bind_like(base, gguf, path)?);
        }
        Ok(drafts)
    }
}

/// Puts back the old codes wherever the verdict does not keep the new ones.
pub fn carry_out(verdict: &Verdict, base: &Model, file: &Refinement) -> Result<()> {
    let Refinement { source, draft } = file;
    match verdict.kept {
        Kept::All => Ok(()),
        Kept::AllButEmbedding => {
            let embedding = source
                .tensor(&base.head.weight.name)
                .expect("it has all of the base's tensors");
            for (index, piece) in embedding.data.bytes().chunks(PIECE_BYTES).enumerate() {
                draft.write(source, embedding, index * PIECE_BYTES, piece)?;
                source.release();
            }
            Ok(source.check_unchanged()?)
        }
        Kept::Nothing => {
            console::warn(&format!(
                "new codes did not bring {} nearer to the base, so its output is a plain copy",
                source.path().display()
            ));
            draft.copy_from(source)
        }
    }
}
