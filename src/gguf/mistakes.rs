//! Advice for paths that people give in place of a GGUF model.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use regex::Regex;

use super::{MAGIC, Mapping, Metadata, Tensor, header_len};

/// Suffixes of a file's pieces: `.gguf.part1of2`, `.gguf-split-a`, `.gguf.aa` or `.gguf.001`.
const BYTE_PART: &str = r"(?i)\.gguf([._-]?(part|split)[-_.]?\w+|\.(a[a-z]|\d+))$";
/// `OWNER/NAME` with an optional `:QUANT`, or the address of such a repository.
const REPOSITORY: &str = r"^(?:https?://(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*(?::\w+)?)/?$";

/// Gives advice for a path that could not be read as a model, if it is one of the usual mistakes.
pub(super) fn about(path: &Path) -> Option<String> {
    let name = path.to_string_lossy();
    let find = |pattern| Regex::new(pattern).expect("it is valid").captures(&name);
    if path.is_dir() {
        about_folder(path)
    } else if find(BYTE_PART).is_some() {
        Some("it seems to be a piece of a file that was cut by bytes: join all pieces in order with cat".into())
    } else if !path.exists() && !name.ends_with(".gguf") {
        let repo = &find(REPOSITORY)?[1];
        Some(format!(
            "for a GGUF repository on Hugging Face, give -hf {repo}"
        ))
    } else {
        None
    }
}

fn about_folder(folder: &Path) -> Option<String> {
    let entries = fs::read_dir(folder).ok()?.flatten();
    let mut files: Vec<_> = entries.map(|it| it.path().display().to_string()).collect();
    files.sort();
    let first = |end: &str| files.iter().find(|path| path.ends_with(end));
    if let Some(model) = first(".gguf") {
        return Some(format!("name a GGUF file in it, such as {model}"));
    }
    first(".safetensors").or(first(".bin")).map(|_| {
        "it holds safetensors or PyTorch weights, from which llama.cpp's convert_hf_to_gguf.py makes a GGUF file".into()
    })
}

/// Whether the header of another GGUF file comes after this one's last tensor and its padding.
pub(super) fn is_followed_by_another(
    mapping: &Arc<Mapping>,
    metadata: &Metadata,
    tensors: &[Tensor],
) -> bool {
    let end_of =
        |tensor: &Tensor| Some(tensor.data.offset_in(mapping)? + tensor.data.bytes().len());
    let end = tensors.iter().filter_map(end_of).max();
    let end = end.unwrap_or_else(|| header_len(metadata, std::iter::empty()));
    let rest = mapping.bytes().get(end..).unwrap_or_default().iter();
    rest.skip_while(|&&byte| byte == 0)
        .take(MAGIC.len())
        .eq(MAGIC)
}
