//! The plan of `refine` in words.

use crate::cli::{inputs, overview};
use crate::engine::Plan;
use crate::jobs::RefineRequest;
use crate::kernels::Kernel;
use crate::text::Corpus;
use crate::units::format_bytes;

/// The `plans` are those of the rounding and of the last check.
pub fn describe(
    request: &RefineRequest,
    corpus: &Corpus,
    plans: [&Plan; 2],
    kernel: Kernel,
) -> Vec<String> {
    let RefineRequest { base, split, .. } = request;
    let tokens = split.sequences.rows();
    let mut lines = vec![
        overview::describe_model(base, &inputs::file_name(base.gguf.path())),
        format!(
            "tokens: {}",
            corpus.chunks.iter().map(Vec::len).sum::<usize>()
        ),
        format!(
            "chunks: {} of up to {} tokens, of which {} are held out for tuning and {} for the last check",
            corpus.chunks.len(),
            base.context,
            split.tuning.len(),
            split.check.len()
        ),
    ];
    lines.extend(overview::describe_datasets(corpus));
    let mut output_bytes = 0;
    for (index, file) in request.files.iter().enumerate() {
        let tensors: Vec<_> = request.refinable_in(index).collect();
        let bytes: usize = tensors
            .iter()
            .map(|tensor| tensor.quantized.data.bytes().len())
            .sum();
        lines.push(format!(
            "to refine: {} tensors of {}, {} of its {}",
            tensors.len(),
            inputs::file_name(file.source().path()).escape_debug(),
            format_bytes(bytes as u64),
            format_bytes(file.source().file_bytes())
        ));
        output_bytes += file.source().file_bytes();
    }
    // The old checkpoint stays until the new one is whole.
    let checkpoint_bytes = 2 * tokens * base.stream_widths().sum::<usize>() * size_of::<f32>();
    let [rounding, judging] = plans;
    let larger = if judging.peak_bytes > rounding.peak_bytes {
        judging
    } else {
        rounding
    };
    lines.extend([
        overview::describe_memory(larger),
        overview::describe_threads(rounding, kernel),
        format!(
            "disk: {} for the output, and up to {} for checkpoints",
            format_bytes(output_bytes),
            format_bytes(checkpoint_bytes as u64)
        ),
    ]);
    lines
}

pub fn warning_about_text(request: &RefineRequest) -> Option<String> {
    let wanted = request.tokens_wanted()?;
    Some(format!(
        "the text is short for this model's widths: {} tokens are left after holding some out, and the widest \
         input needs {wanted}; the gain will be small",
        request.split.first_held_out_row
    ))
}
