//! Checks that the fuzzer's first inputs get all the way through their readers, and leaves them in
//! `target/tmp/corpus/READER` for it.

mod readers;

use std::fs;
use std::path::Path;

use lim_imatrix::gguf::header_len;
use readers::samples::{PROSE, jumble};
use readers::support::released::{VERSIONS, split_checkpoint, stored};
use readers::support::tiny::{self, Tiny};

fn model_header(case: &str) -> Vec<u8> {
    let model = Tiny::new(case).build();
    let tensors = model
        .tensors
        .iter()
        .map(|tensor| (tensor.name.as_str(), &tensor.shape[..]));
    model.bytes()[..header_len(&model.metadata, tensors)].to_vec()
}

fn checkpoint_content(name: &str) -> Vec<u8> {
    let bytes = stored(1, name);
    let (header, arrays) = split_checkpoint(&bytes);
    [header, b"\n", arrays].concat()
}

fn seeds(reader: &str) -> Vec<Vec<u8>> {
    let text = |choice: u8| {
        [
            format!("{PROSE}\n{}", jumble(choice.into(), 20)).as_bytes(),
            &[choice],
        ]
        .concat()
    };
    match reader {
        "model" => tiny::cases().map(model_header).collect(),
        "imatrix" => VERSIONS
            .iter()
            .flat_map(|&version| ["imatrix.dat", "imatrix.gguf"].map(|name| stored(version, name)))
            .collect(),
        "report" => VERSIONS
            .map(|version| stored(version, "report.json"))
            .into(),
        "checkpoint" => ["chunks.checkpoint", "probes.checkpoint"]
            .map(checkpoint_content)
            .into(),
        _ => (0..=255).step_by(7).map(text).collect(),
    }
}

#[test]
fn each_reader_takes_its_seeds_and_refuses_their_first_bytes() {
    for (name, read) in readers::ALL {
        let corpus = Path::new(env!("CARGO_TARGET_TMPDIR"))
            .join("corpus")
            .join(name);
        fs::create_dir_all(&corpus).unwrap();
        for (index, seed) in seeds(name).iter().enumerate() {
            read(seed).unwrap_or_else(|error| panic!("{name} {index}: {error:#}"));
            assert!(read(&seed[..3]).is_err(), "{name} {index}");
            fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
        }
    }
}
