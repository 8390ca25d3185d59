//! What indexers and recurrent mixers refuse or warn of.

use crate::harness::{Folder, JOB, assert_differs, assert_same, check_each};
use crate::support::tiny::Tiny;

#[test]
fn an_indexer_that_need_not_run_changes_nothing() {
    let folder = Folder::new("glm-dsa");
    let keeping = |keys: usize| {
        folder.imatrix(&format!(
            "{JOB} -okv glm-dsa.attention.indexer.top_k=int:{keys}"
        ))
    };
    assert_same(&keeping(64), &keeping(2048));
    assert_differs(&keeping(30), &keeping(2048));
}

#[test]
fn without_a_key_a_long_context_says_which_layers_run_their_indexer() {
    let mut model = Tiny::new("glm-dsa").layers(7).build();
    model.metadata.remove("glm-dsa.attention.indexer.types");
    let folder = Folder::with(&model);
    let layers_with_entries = |flags: &str| {
        let entries = folder.imatrix(&format!("{JOB} --chunks 1 {flags}"));
        let has_entry =
            |layer: &usize| entries.contains_key(&format!("blk.{layer}.indexer.attn_k.weight"));
        (0..7).filter(has_entry).collect::<Vec<_>>()
    };
    assert_eq!(layers_with_entries(""), [0, 1, 2, 3, 4, 5, 6]);
    let long_context = "-okv glm-dsa.context_length=int:1048576";
    assert_eq!(layers_with_entries(long_context), [0, 1, 2, 6]);
    folder
        .job(&format!("--chunks 1 {long_context}"))
        .says(&["no entry", "reuse the indexer"]);
}

#[test]
fn keys_that_a_recurrent_mixer_cannot_follow_are_refused() {
    let refusals = [
        ("falcon-h1", "ssm.time_step_rank=int:5", "5 equal heads"),
        ("falcon-h1", "ssm.group_count=int:4", "4 equal groups"),
        ("lfm2", "attention.causal=bool:false", "see later tokens"),
        ("bailingmoe3", "kda.safe_gate=bool:false", "kda.safe_gate"),
        ("bailingmoe3", "kda.gate_lower_bound=float:1", "negative"),
    ];
    check_each(refusals, |&(case, key, cause)| {
        Folder::new(case).refuses(&format!("{JOB} -okv {case}.{key}"), &[cause]);
    });
}
