//! `refine` through the real binary, on tiny models in Q4_0.

mod copies;
mod files;
mod long_runs;
mod results;

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::GgmlType;

use crate::harness::{Folder, Run};
use crate::support::tiny::{self, Model};

/// The usual inputs.
const REFINE: &str = "refine -m model.gguf -f text.txt -c 64";

/// Holds the base, its `quant.gguf`, and a text of this many chunks.
fn folder_for(base: &Model, chunks: usize) -> Folder {
    let folder = Folder::with(base);
    folder.write("quant.gguf", base.quantized(GgmlType::Q4_0).bytes());
    folder.write("text.txt", few_letters(1, chunks));
    folder
}

fn few_letters(seed: u64, chunks: usize) -> String {
    tiny::text_of_few_letters(seed, chunks * 64 + 10)
}

/// Makes `out.gguf` from `quant.gguf`, which must succeed.
#[track_caller]
fn refine(folder: &Folder, flags: &str) -> Run {
    folder
        .run(&format!("{REFINE} quant.gguf -o out.gguf {flags}"))
        .succeeded()
}

/// Lists the tensors that differ. All else in the two files must be the same.
fn changed_tensors(folder: &Folder, [old, new]: [&str; 2]) -> Vec<String> {
    let [old, new] = [old, new].map(|name| Gguf::open(&folder.path(name)).unwrap());
    assert_eq!(old.file_bytes(), new.file_bytes());
    assert!(old.metadata.iter().eq(new.metadata.iter()));
    let mut changed = vec![];
    for (old, new) in old.tensors().iter().zip(new.tensors()) {
        assert_eq!(
            (&old.name, &old.shape, old.ty),
            (&new.name, &new.shape, new.ty)
        );
        if old.data.bytes() != new.data.bytes() {
            assert_eq!(old.ty, GgmlType::Q4_0);
            let scales =
                |bytes: &[u8]| Vec::from_iter(bytes.chunks(18).map(|block| [block[0], block[1]]));
            assert!(scales(old.data.bytes()) == scales(new.data.bytes()));
            changed.push(old.name.clone());
        }
    }
    changed
}

/// Gives the KL divergence of each of the `files`, on a text that `refine` has not seen.
fn divergences<const N: usize>(folder: &Folder, files: [&str; N]) -> [f64; N] {
    folder.write("other.txt", few_letters(2, 4));
    let table = folder
        .run(&format!(
            "evaluate -m model.gguf -f other.txt -c 64 {}",
            files.join(" ")
        ))
        .succeeded()
        .stdout;
    let rows: Vec<_> = table.lines().skip(2).collect();
    std::array::from_fn(|file| {
        rows[file]
            .split_whitespace()
            .nth(5)
            .unwrap()
            .parse()
            .unwrap()
    })
}
