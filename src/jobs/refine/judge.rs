//! The last check of `refine`, in which whole files are compared with the base, and the publishing of what it keeps.

use anyhow::{Result, ensure};

use super::request::{RefineRequest, Refinement};
use super::state::{Kept, Outcomes, Verdict};
use crate::engine::{Driver, Memory, Monitor, Needs, Plan};
use crate::gguf::Gguf;
use crate::imatrix::model_fingerprint;
use crate::jobs::evaluate::{EvaluationJob, EvaluationRequest, EvaluationState, ModelRun};
use crate::kernels::Compute;
use crate::model::{Halt, Model};
use crate::stats::RunResult;

pub struct Judge<'a> {
    pub request: &'a RefineRequest<'a>,
    pub plan: &'a Plan,
    pub compute: Compute<'a>,
}

/// A file's figures, or where it gave NaN.
type FileFigures = Result<RunResult, Halt>;

/// Why a file has no verdict.
pub enum NoVerdict {
    /// The quantized file itself gives NaN or infinity.
    BadFile(Halt),
    Halted(Halt),
}

impl Judge<'_> {
    /// The needs are planned before the rounding, so that a lack of memory cannot end the run after it.
    pub fn needs(request: &RefineRequest, memory: Memory) -> Needs {
        let sources = request.files.iter().map(|file| file.model);
        let largest = sources.max_by_key(|source| source.gguf.file_bytes());
        let source = largest.unwrap_or(request.base);
        let split = request.split;
        let longer = std::cmp::max_by_key(&split.check, &split.tuning, |chunks| tokens(chunks));
        let runs = runs(request.base, [source, source], request.follows);
        let mut needs = evaluation(&runs, longer).needs();
        // The two further models that are bound take no more than those that are there.
        needs.fixed_bytes += memory.resident;
        needs
    }

    /// Counts the tokens through a model that one file's verdict takes.
    pub fn work(&self, file: usize) -> f64 {
        let split = self.request.split;
        let choosing = self
            .tied_embedding(file)
            .map_or(0, |_| tokens(&split.tuning));
        // The base runs once, and each of two files once or twice.
        let checks = if self.request.follows { 5 } else { 3 };
        (3 * choosing + checks * tokens(&split.check)) as f64
    }

    pub fn run(&self, file: usize, monitor: &dyn Monitor) -> Result<Verdict, NoVerdict> {
        let RefineRequest {
            base, files, split, ..
        } = self.request;
        let Refinement {
            model: source,
            draft,
            ..
        } = files[file];
        let failed = |error| NoVerdict::Halted(Halt::failed(error));
        base.gguf.release();
        files.iter().for_each(|file| file.source().release());
        let bind_draft = |old_tensor: Option<&str>| {
            let mut gguf = Gguf::open(&draft.paths[0])?;
            if let Some(name) = old_tensor {
                gguf.take_tensor_from(&source.gguf, name);
            }
            self.request.overrides.bind_like(base, gguf)
        };

        let mut refined = bind_draft(None).map_err(failed)?;
        let mut kept = Kept::All;
        // This choice is made on the tuning chunks, so that the check's have chosen nothing.
        if let Some(name) = self.tied_embedding(file) {
            let other = bind_draft(Some(name)).map_err(failed)?;
            let (_, results) = self.figures([&refined, &other], false, &split.tuning, monitor)?;
            let [with_new, with_old] = &results[0];
            if or_infinite(with_old) < or_infinite(with_new) {
                refined = other;
                kept = Kept::AllButEmbedding;
            }
        }

        // Moved weights can rely on a balance that llama.cpp's rounding of the activations upsets, so they run both ways.
        let (of_base, results) = self.figures(
            [source, &refined],
            self.request.follows,
            &split.check,
            monitor,
        )?;
        if !results
            .iter()
            .all(|[old, new]| or_infinite(new) < or_infinite(old))
        {
            kept = Kept::Nothing;
        }
        let mut of_source = vec![];
        let mut of_output = vec![];
        for [old, new] in results {
            let old = old.map_err(NoVerdict::BadFile)?;
            of_source.push(old.figures);
            of_output.push(new.ok().filter(|_| kept != Kept::Nothing).unwrap_or(old));
        }
        let output = if kept == Kept::Nothing {
            source
        } else {
            &refined
        };
        Ok(Verdict {
            before: of_source[0].kl_divergence.mean,
            after: of_output[0].figures.kl_divergence.mean,
            figures: of_output
                .get(1)
                .map(|rounded| [of_base, of_output[0].clone(), rounded.clone()]),
            kept,
            fingerprint: model_fingerprint(&output.gguf).map_err(failed)?,
        })
    }

    /// Names a tied embedding that has new codes. It was rounded for the logits alone, but its rows are also
    /// looked up.
    fn tied_embedding(&self, file: usize) -> Option<&str> {
        let base = self.request.base;
        let name = &*base.head.weight.name;
        let mut refined = self.request.refinable_in(file);
        (base.has_tied_embedding() && refined.any(|tensor| tensor.quantized.name == name))
            .then_some(name)
    }

    /// Gives the base's figures, and then those of both files for each way in which they run.
    fn figures(
        &self,
        files: [&Model; 2],
        also_rounds_inputs: bool,
        chunks: &[Vec<u32>],
        monitor: &dyn Monitor,
    ) -> Result<(RunResult, Vec<[FileFigures; 2]>), NoVerdict> {
        let base = self.request.base;
        let runs = runs(base, files, also_rounds_inputs);
        let request = evaluation(&runs, chunks);
        let mut state = EvaluationState::new(&request);
        let mut job = EvaluationJob::new(request, self.plan, &mut state, monitor);
        self.plan.limit_pages(&[base, files[0], files[1]]);
        let mut driver = Driver {
            plan: self.plan,
            compute: self.compute,
            monitor,
            checkpoints: None,
        };
        driver.run(&mut job, &mut None).map_err(NoVerdict::Halted)?;
        let figures = |index: usize| match &state.results[index] {
            Ok(result) => Ok(Ok(result.result())),
            Err(halt @ Halt::NotFinite { .. }) => Ok(Err(halt.clone())),
            Err(halt) => Err(NoVerdict::Halted(halt.clone())),
        };
        let of_base = figures(0)?.map_err(NoVerdict::Halted)?;
        let pairs = (1..runs.len())
            .step_by(2)
            .map(|run| Ok([figures(run)?, figures(run + 1)?]));
        Ok((of_base, pairs.collect::<Result<_, _>>()?))
    }
}

fn runs<'a>(base: &'a Model, files: [&'a Model; 2], also_rounds_inputs: bool) -> Vec<ModelRun<'a>> {
    let mut runs = vec![ModelRun::weights_only(base)];
    runs.extend(files.map(ModelRun::weights_only));
    if also_rounds_inputs {
        runs.extend(files.map(|model| ModelRun {
            model,
            rounds_inputs: true,
        }));
    }
    runs
}

fn or_infinite(figures: &FileFigures) -> f64 {
    figures
        .as_ref()
        .map_or(f64::INFINITY, |result| result.figures.kl_divergence.mean)
}

fn evaluation<'a>(runs: &'a [ModelRun], chunks: &'a [Vec<u32>]) -> EvaluationRequest<'a> {
    EvaluationRequest {
        runs,
        chunks,
        positions: None,
        chunks_before: 0,
        skips_bad_chunks: false,
    }
}

fn tokens(chunks: &[Vec<u32>]) -> usize {
    chunks.iter().map(Vec::len).sum()
}

/// Puts back the old codes wherever the verdict does not keep the new ones, and gives the draft its final name.
/// After a failure or a kill it can be repeated.
pub fn publish(
    request: &RefineRequest,
    file: &Refinement,
    outcomes: &Outcomes,
    verdict: &Verdict,
) -> Result<()> {
    let Refinement { draft, .. } = file;
    let source = file.source();
    // Once a shard has been moved, all old codes are back.
    if draft.is_copy_of(source) {
        for tensor in source.tensors() {
            let is_kept = match verdict.kept {
                Kept::All => true,
                Kept::AllButEmbedding => tensor.name != *request.base.head.weight.name,
                Kept::Nothing => !outcomes.contains_key(&tensor.name),
            };
            if !is_kept {
                draft.restore(source, tensor)?;
            }
        }
        draft.sync()?;
    }
    draft.publish()?;
    let output = &draft.outputs[0];
    let mut published = Gguf::open(output)?;
    request.overrides.apply(&mut published);
    ensure!(
        model_fingerprint(&published)? == verdict.fingerprint,
        "{} is not the file that was judged, because its draft has been removed or changed; without --resume the run starts again",
        output.display()
    );
    Ok(())
}
