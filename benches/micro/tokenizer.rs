//! Tokenizer start-up and throughput. Equal rates at both lengths mean linear time.

#[allow(dead_code)]
#[path = "../../tests/tokenizer/samples.rs"]
mod samples;
#[allow(dead_code)]
#[path = "../../tests/tokenizer/vocabularies.rs"]
mod vocabularies;

use divan::Bencher;
use divan::counter::BytesCount;
use lim_imatrix::gguf::{Gguf, Metadata};

use vocabularies::load;

const KINDS: [&str; 5] = ["gpt-2", "deepseek-v3", "gpt-4o", "spm", "gemma4"];
const LENGTHS: [usize; 2] = [1 << 18, 1 << 21];

/// The small test vocabularies, or the one in the GGUF file that `LIM_BENCH_VOCAB` names.
fn kinds() -> Vec<String> {
    std::env::var("LIM_BENCH_VOCAB")
        .map_or_else(|_| KINDS.map(String::from).into(), |path| vec![path])
}

fn vocabulary(kind: &str) -> Metadata {
    match kind {
        "spm" => vocabularies::spm(),
        "gemma4" => vocabularies::gemma4(),
        _ if KINDS.contains(&kind) => vocabularies::bpe(kind),
        path => {
            Gguf::open(path.as_ref())
                .expect("LIM_BENCH_VOCAB names a GGUF file")
                .metadata
        }
    }
}

fn encode(bencher: Bencher, kind: &str, unit: &str, len: usize) {
    let (tokenizer, text) = (load(&vocabulary(kind)), unit.repeat(len / unit.len()));
    bencher
        .counter(BytesCount::of_str(&text))
        .bench(|| tokenizer.encode(text.as_bytes(), true));
}

#[divan::bench(args = kinds(), sample_count = 10)]
fn start_up(bencher: Bencher, kind: &str) {
    let metadata = vocabulary(kind);
    bencher.bench(|| load(&metadata));
}

#[divan::bench(args = kinds(), consts = LENGTHS, sample_count = 3)]
fn prose<const LEN: usize>(bencher: Bencher, kind: &str) {
    encode(bencher, kind, samples::PROSE, LEN);
}

#[divan::bench(args = kinds(), consts = LENGTHS, sample_count = 3)]
fn one_letter<const LEN: usize>(bencher: Bencher, kind: &str) {
    encode(bencher, kind, "a", LEN);
}

#[divan::bench(args = kinds(), consts = LENGTHS, sample_count = 3)]
fn spaces<const LEN: usize>(bencher: Bencher, kind: &str) {
    encode(bencher, kind, " ", LEN);
}
