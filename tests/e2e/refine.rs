//! `refine` on the files of llama.cpp's quantizer, judged by llama.cpp.

use std::fs;

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::Codebook;

use crate::harness::{Folder, check_each};
use crate::llama_cpp;
use crate::support::tiny::{self, Tiny};

const TEXT: &str = "-f text.txt -c 64";
const JUDGED: &str = "-f other.txt -c 64 -b 64 -t 1";

#[test]
#[ignore = "needs LLAMA_CPP_BIN"]
fn llama_cpp_finds_less_divergence_in_every_type() {
    let folder = Folder::with(&Tiny::new("llama").width(256).layers(1).build());
    folder.write("text.txt", tiny::text_of_few_letters(1, 16 * 64 + 10));
    folder.write("other.txt", tiny::text_of_few_letters(2, 4 * 64 + 10));
    folder.job("-o imatrix.gguf");
    llama_cpp::save_logits(&folder, JUDGED);

    let types: Vec<_> = Codebook::types().collect();
    fs::create_dir(folder.path("stock")).unwrap();
    let mut files = String::new();
    for ty in &types {
        // Only these tensors have rows of 256 values, which every type fits.
        let rules = format!(
            "--tensor-type attn_={ty} --tensor-type ffn_gate={ty} --tensor-type ffn_up={ty}"
        );
        llama_cpp::run(
            &folder,
            "llama-quantize",
            &format!(
                "--imatrix imatrix.gguf {rules} --leave-output-tensor --token-embedding-type f16 --tensor-type ffn_down=f16 model.gguf stock/{ty}.gguf q8_0 1"
            ),
        );
        files += &format!(" stock/{ty}.gguf");
    }
    folder
        .run(&format!("refine -m model.gguf {TEXT} {files} -o refined"))
        .succeeded();
    // Error feedback must not make a file look like another model's.
    let refined = files.replace("stock/", "refined/");
    let run = folder.run(&format!(
        "evaluate -m model.gguf {TEXT} --chunks 1 --weights-only {refined}"
    ));
    assert!(!run.succeeded().stderr.contains("not made from"));
    check_each(types, |ty| {
        let names = ["stock", "refined"].map(|kind| format!("{kind}/{ty}.gguf"));
        assert_eq!(
            Gguf::open(&folder.path(&names[1]))
                .unwrap()
                .tensor("blk.0.ffn_up.weight")
                .unwrap()
                .ty,
            *ty
        );
        let [before, after] = names.map(|name| llama_cpp::divergence(&folder, &name, JUDGED));
        assert!(after < 0.8 * before, "{after} of {before}");
    });
}
