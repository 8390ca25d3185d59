//! What llama.cpp and ik_llama.cpp accept beyond what clap knows. Parsing, help and suggestions all
//! read it.

use clap::Arg;

/// Flags that are treated alike. Spaces separate flags, and `|` the spellings of one.
pub struct FlagGroup {
    pub flags: &'static str,
    pub meaning: Meaning,
}

#[derive(Clone, Copy)]
pub enum Meaning {
    /// Further spellings of our own flags. The one that clap knows comes last.
    Spelling,
    /// Flags that are accepted and have no effect.
    Ignored(Topic, ValueCount),
    /// Flags that are an error, with the reason.
    Refused(&'static str),
}

/// The heading under which `--help` lists a flag that has no effect.
#[derive(Clone, Copy, PartialEq)]
pub enum Topic {
    Placement,
    Batching,
    Fusion,
    Sampling,
    Logging,
    OtherTools,
}

/// How many values follow a flag.
#[derive(Clone, Copy)]
pub enum ValueCount {
    Zero,
    One,
    /// The flag takes one of [`SWITCH_WORDS`] in some peers and versions, and nothing in others.
    Switch,
}

pub const SWITCH_WORDS: &[&str] = &[
    "on", "off", "auto", "1", "0", "-1", "true", "false", "enabled", "disabled",
];

/// The flag that means `--dry-run` in ik_llama.cpp, and with a value `--docker-repo` in llama.cpp.
pub const DRY_RUN_OR_DOCKER: &str = "-dr";

/// The variables of llama.cpp that stand for a flag that we act on or refuse.
pub const VARIABLES: &[(&str, &str)] = &[
    ("LLAMA_ARG_MODEL", "--model"),
    ("LLAMA_ARG_HF_REPO", "--hf-repo"),
    ("LLAMA_ARG_HF_FILE", "--hf-file"),
    ("LLAMA_ARG_MODEL_URL", "--model-url"),
    ("LLAMA_ARG_DOCKER_REPO", "--docker-repo"),
    ("LLAMA_OFFLINE", "--offline"),
    ("LLAMA_ARG_OFFLINE", "--offline"),
    ("LLAMA_ARG_SPEC_DRAFT_MODEL", "--model-draft"),
    ("LLAMA_ARG_SHARD", "--ple"),
    ("LLAMA_ARG_CTX_SIZE", "--ctx-size"),
    ("LLAMA_ARG_THREADS", "--threads"),
    ("LLAMA_ARG_ROPE_SCALING_TYPE", "--rope-scaling"),
    ("LLAMA_ARG_ROPE_SCALE", "--rope-scale"),
    ("LLAMA_ARG_ROPE_FREQ_BASE", "--rope-freq-base"),
    ("LLAMA_ARG_ROPE_FREQ_SCALE", "--rope-freq-scale"),
    ("LLAMA_ARG_YARN_ORIG_CTX", "--yarn-orig-ctx"),
    ("LLAMA_ARG_YARN_EXT_FACTOR", "--yarn-ext-factor"),
    ("LLAMA_ARG_YARN_ATTN_FACTOR", "--yarn-attn-factor"),
    ("LLAMA_ARG_YARN_BETA_SLOW", "--yarn-beta-slow"),
    ("LLAMA_ARG_YARN_BETA_FAST", "--yarn-beta-fast"),
];

const fn ignored(topic: Topic, values: ValueCount, flags: &'static str) -> FlagGroup {
    FlagGroup {
        flags,
        meaning: Meaning::Ignored(topic, values),
    }
}

const fn refused(flags: &'static str, reason: &'static str) -> FlagGroup {
    FlagGroup {
        flags,
        meaning: Meaning::Refused(reason),
    }
}

pub const GROUPS: &[FlagGroup] = &[
    FlagGroup {
        flags: "-bf|--binary-file -hf|-hfr|--hf-repo -hff|--hf-file -okv|--override-kv -tb|--threads-batch \
                -ofreq|--output-frequency -lsim|--layer-similarity -dr|--dry-run --usage|--help \
                --mtp|--nextn -md|--spec-draft-model|--model-draft",
        meaning: Meaning::Spelling,
    },
    ignored(
        Topic::Placement,
        ValueCount::One,
        "-ngl|--gpu-layers|--n-gpu-layers -ot|--override-tensor -ts|--tensor-split -sm|--split-mode \
         -mg|--main-gpu -dev|--device -ncmoe|--n-cpu-moe --numa --rpc -fitt|--fit-target -fitc|--fit-ctx \
         --fit-margin -gfm|--gpu-fit-margin --max-gpu -op|--offload-policy -cuda|--cuda-params \
         -mea|--max-extra-alloc -wgt|--worst-graph-tokens -grt|--graph-reduce-type \
         --prefetch-experts-threads -C|--cpu-mask -Cr|--cpu-range --cpu-strict --prio --poll \
         -Cb|--cpu-mask-batch -Crb|--cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch \
         -lm|--load-mode -lzm|--lazy-mode -ncffn|--n-cpu-ffn --moe-cache-mib --moe-cache-cpu-share",
    ),
    ignored(
        Topic::Placement,
        ValueCount::Zero,
        "-cmoe|--cpu-moe --mlock --mmap --no-mmap -dio|--direct-io -ndio|--no-direct-io --no-host \
         -kvo|--kv-offload -nkvo|--no-kv-offload --op-offload --no-op-offload --repack -nr|--no-repack \
         -rtr|--run-time-repack -thp|--transparent-huge-pages --defer-experts --prefetch-experts \
         -no-ooae|--no-offload-only-active-experts -smgs|--split-mode-graph-scheduling \
         -sas|--scheduler-async -smf16|--split-mode-f16 -smf32|--split-mode-f32 --no-mmproj",
    ),
    ignored(Topic::Placement, ValueCount::Switch, "-fit|--fit"),
    ignored(
        Topic::Batching,
        ValueCount::One,
        "-b|--batch-size -ub|--ubatch-size -np|--parallel -amb|--attention-max-batch --keep \
         -dt|--defrag-thold -ctk|--cache-type-k -ctv|--cache-type-v -ictk|--indexer-cache-type-k \
         -ctk-first|--cache-type-k-first -ctk-last|--cache-type-k-last -ctv-first|--cache-type-v-first \
         -ctv-last|--cache-type-v-last -ctkd|--spec-draft-type-k|--cache-type-k-draft \
         -ctvd|--spec-draft-type-v|--cache-type-v-draft",
    ),
    ignored(
        Topic::Batching,
        ValueCount::Zero,
        "--no-context-shift --swa-full --swa-compress -cb|--cont-batching -nocb|--no-cont-batching \
         -khad|--k-cache-hadamard -vhad|--v-cache-hadamard --warmup --no-warmup -wb|--warmup-batch",
    ),
    ignored(Topic::Batching, ValueCount::Switch, "--context-shift"),
    ignored(Topic::Fusion, ValueCount::Switch, "-fa|--flash-attn"),
    ignored(
        Topic::Fusion,
        ValueCount::One,
        "-mla|--mla-use -fdn|--fused-delta-net -gap|--graph-attn-precision",
    ),
    ignored(
        Topic::Fusion,
        ValueCount::Zero,
        "-no-fa|--no-flash-attn -fmoe|--fused-moe -no-fmoe|--no-fused-moe -no-fug|--no-fused-up-gate \
         -no-mmad|--no-fused-mul-multiadd -mqkv|--merge-qkv -muge|--merge-up-gate-experts \
         -gr|--graph-reuse -no-gr|--no-graph-reuse -rcache|--rope-cache -fidx|--fused-indexer-topk",
    ),
    ignored(
        Topic::Sampling,
        ValueCount::One,
        "-s|--seed -n|--predict|--n-predict --temp|--temperature --samplers --sampler-seq|--sampling-seq \
         --top-k --top-p --min-p --tfs --top-nsigma|--top-n-sigma --xtc-probability --xtc-threshold \
         --typical|--typical-p --repeat-last-n --repeat-penalty --presence-penalty --frequency-penalty \
         --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker \
         --adaptive-target --adaptive-decay --dynatemp-range --dynatemp-exp --mirostat --mirostat-lr \
         --mirostat-ent -l|--logit-bias --grammar --grammar-file -j|--json-schema -jf|--json-schema-file",
    ),
    ignored(
        Topic::Sampling,
        ValueCount::Zero,
        "--ignore-eos --penalize-nl -bs|--backend-sampling",
    ),
    ignored(
        Topic::Logging,
        ValueCount::One,
        "-lv|--verbosity|--log-verbosity --log-file --log-format",
    ),
    ignored(
        Topic::Logging,
        ValueCount::Switch,
        "--log-colors -co|--color",
    ),
    ignored(
        Topic::Logging,
        ValueCount::Zero,
        "-v|--verbose|--log-verbose --verbose-prompt --log-enable --log-prefix --no-log-prefix \
         --log-timestamps --no-log-timestamps --perf --no-perf --check-tensors -vq|--validate-quants \
         --log-jsonl --no-log-jsonl --log-new --log-append --minilog -dkvc|--dump-kv-cache",
    ),
    // ik_llama.cpp has one parser for all its tools. The output tensor is found here without its name.
    ignored(
        Topic::OtherTools,
        ValueCount::One,
        "--output-tensor-name -tm|--threads-mtmd -td|--threads-draft -tbd|--threads-batch-draft -cd|--ctx-size-draft \
         -ngld|--gpu-layers-draft|--n-gpu-layers-draft -devd|--device-draft -ps|--p-split \
         -ns|--sequences -nrep|--n-repetitions --prompt-cache --cfg-negative-prompt \
         --cfg-negative-prompt-file --cfg-scale -r|--reverse-prompt --in-prefix --in-suffix \
         --banned-string-file --banned-n --allowlist-unicode-rule --allowlist-pieces --allowlist-keyword \
         --allowlist-keyword-delay --expiring-logit-bias-file -ld|--logdir -ptc|--print-token-count \
         -lcs|--lookup-cache-static -lcd|--lookup-cache-dynamic --mtmd-kq-type --image-min-tokens \
         --image-max-tokens --embd-normalize --embd-output-format --embd-separator --ppl-stride \
         --ppl-output-type --hellaswag-tasks --winogrande-tasks --multiple-choice-tasks --host --port --path \
         --webui --api-key --api-key-file --ssl-key-file --ssl-cert-file -to|--timeout --threads-http \
         -spf|--system-prompt-file --slot-save-path -sps|--slot-prompt-similarity --sql-save-file \
         --sqlite-zstd-ext-file -rea|--reasoning --reasoning-tokens --reasoning-budget --reasoning-format \
         --reasoning-budget-message -ctx-ckpt|--ctx-checkpoints -ctx-ckpt-i|--ctx-checkpoints-interval \
         -ctx-ckpt-t|--ctx-checkpoints-tolerance -ctx-ckpt-e|--ctx-checkpoints-eviction -cram|--cache-ram \
         -crs|--cache-ram-similarity -cram-n-min|--cache-ram-n-min -npp -ntg -npl --context-file --junk \
         --pos --positive-file --negative-file --pca-batch --pca-iter --method \
         --spec-ckpt-mode|--recurrent-ckpt-mode -a|--alias --draft|--draft-max|--draft-n \
         --draft-min|--draft-n-min --draft-p-min --spec-ngram-min-hits --spec-ngram-size-m --spec-ngram-size-n \
         --spec-stage --suffix-corpus --suffix-max-depth --suffix-pattern-len",
    ),
    ignored(
        Topic::OtherTools,
        ValueCount::Zero,
        "--prompt-cache-all --prompt-cache-ro --adaptive-updt-w-cur --spec-autotune --no-mmproj-offload \
         -no-mtp|--no-multi-token-prediction \
         -i|--interactive -if|--interactive-first -cnv|--conversation -mli|--multiline-input --simple-io \
         -sp|--special --no-display-prompt --infill --spm-infill --in-prefix-bos --perplexity|--all-logits \
         --hellaswag --winogrande --multiple-choice --send-done --webui-mcp-proxy|--ui-mcp-proxy --no-slots \
         --metrics --jinja --peg --skip-chat-parsing --no-prefill-assistant -ptcall|--parallel-tool-calls -pps",
    ),
    refused(
        "--lora --lora-scaled --lora-init-without-apply",
        "an adapter changes the activations; merge it into the model first with llama-export-lora",
    ),
    refused(
        "--control-vector --control-vector-scaled --control-vector-layer-range",
        "a control vector changes the activations, and none is applied here",
    ),
    refused(
        "-ser|--smart-expert-reduction",
        "it changes the routing; for fewer experts use --override-kv ARCH.expert_used_count=int:N",
    ),
    refused(
        "-ger|--grouped-expert-routing",
        "it changes the routing; expert groups are used when the model's metadata has them",
    ),
    refused(
        "-gan|--grp-attn-n -gaw|--grp-attn-w --attention --pooling --embedding|--embeddings \
         -dsa|--dsa -dsatk|--dsa-top-k",
        "it changes the model's attention or output, which always follow its metadata here",
    ),
    refused(
        "-mtp|--multi-token-prediction --output-draft|--draft-output|--draft-output-file --spec-type --spec-replace -draft|--draft-params \
         -mtprot|--mtp-requantize-output-tensor",
        "nothing is drafted here; --nextn gives prediction layers their entries, in the one output",
    ),
    refused(
        "-mu|--model-url --docker-repo",
        "download the file and name it with -m, or use -hf",
    ),
    refused(
        "-hfv|-hfrv|--hf-repo-v -hffv|--hf-file-v --mmproj --mmproj-url --image|--audio",
        "only text models are run",
    ),
    refused(
        "--chat-template --chat-template-kwargs",
        "--dataset uses the model's template or --chat-template-file, with each record's chat_template_kwargs",
    ),
    refused(
        "--chunk-size --chunk-separator",
        "chunks are set with -c, --split-on and --separator",
    ),
    refused(
        "--kl-divergence --save-all-logits|--kl-divergence-base",
        "use `lim-imatrix evaluate`",
    ),
    refused(
        "-hft|--hf-token",
        "set HF_TOKEN instead, which keeps the token out of the process list",
    ),
    refused("--completion-bash", "use `lim-imatrix completions bash`"),
    refused(
        "--list-devices",
        "only the CPU is used, and --version names its kernel",
    ),
    refused(
        "-cl|--cache-list",
        "use `hf cache ls`, or llama.cpp's own --cache-list",
    ),
    refused("--license", "the license is MIT, in the file LICENSE"),
];

/// Yields every flag in the table, as its spellings and its meaning.
pub fn flags() -> impl Iterator<Item = (&'static str, Meaning)> {
    GROUPS.iter().flat_map(|group| {
        group
            .flags
            .split_whitespace()
            .map(|flag| (flag, group.meaning))
    })
}

pub fn find(name: &str) -> Option<(&'static str, Meaning)> {
    flags().find(|(spellings, _)| spellings.split('|').any(|spelling| spelling == name))
}

/// Names a flag's single-dash spellings in its help, since clap cannot hold them as aliases.
pub fn add_spellings_to_help(flag: Arg) -> Arg {
    let found = flag.get_long().and_then(|long| find(&format!("--{long}")));
    let Some((spellings, Meaning::Spelling)) = found else {
        return flag;
    };
    let Some(help) = flag.get_help() else {
        return flag;
    };
    let others = spellings
        .rsplit_once('|')
        .map_or(spellings, |(others, _)| others);
    let help = format!("{help} [also: {}]", others.replace('|', ", "));
    flag.help(help)
}

/// Returns the end of `--help`: the flags that have no effect, those that are refused, and the
/// variables.
pub fn long_help() -> String {
    let list = |wanted: &dyn Fn(Meaning) -> bool| {
        let chosen = flags().filter(|&(_, meaning)| wanted(meaning));
        chosen
            .map(|(spellings, _)| spellings.replace('|', "/"))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let mut help = "Flags of llama-imatrix that are accepted and have no effect:\n\n".to_owned();
    for (topic, title) in [
        (Topic::Placement, "Placement"),
        (Topic::Batching, "Batching and the cache"),
        (Topic::Fusion, "Fusion"),
        (Topic::Sampling, "Sampling"),
        (Topic::Logging, "Logging and checks"),
        (Topic::OtherTools, "Others of ik_llama.cpp"),
    ] {
        let flags = list(&|meaning| matches!(meaning, Meaning::Ignored(its, _) if its == topic));
        help += &format!("{title}: {flags}\n\n");
    }
    let refused = list(&|meaning| matches!(meaning, Meaning::Refused(_)));
    let variables = VARIABLES
        .iter()
        .map(|&(variable, _)| variable)
        .collect::<Vec<_>>()
        .join(", ");
    help + &format!(
        "Flags of llama-imatrix that are refused: {refused}\n\n\
         Variables that stand for a flag, as in llama.cpp: {variables}"
    )
}
