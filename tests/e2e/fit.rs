//! `--vram` and `--ram`, and their sizes against llama.cpp's logs, which `fixtures/memory.txt` holds.
//!
//! To write that again, start llama.cpp b10572's `ggml-rpc-server`, which stands in for a GPU, and run
//!
//!     LLAMA_RPC=127.0.0.1:50052 LLAMA_CPP_BIN=DIR LLAMA_CPP_PYTHON=FILE cargo test --test e2e -- --ignored fit::regenerate

use lim_imatrix::gguf::Gguf;
use lim_imatrix::quant::GgmlType;
use lim_imatrix::recipe::{GPU, Host, Machine, Placement, RAM};
use lim_imatrix::stats::Report;

use crate::harness::{Folder, JOB, Run, check_each, native};
use crate::library;
use crate::llama_cpp::required_path;
use crate::support::released::stored;
use crate::support::tiny::{self, Reference, Tiny};

const MIB: f64 = (1 << 20) as f64;
/// llama.cpp logs hundredths of a MiB, so a state is measured for this many sequences.
const SEQUENCES: f64 = 64.0;

/// Every model that llama.cpp loads, and some again with a prediction layer that has its own tables.
fn cases() -> impl Iterator<Item = String> {
    const PREDICTING: &str = "cohere2moe deepseek2 deepseek32 deepseek4 glm-dsa \
                              glm4 glm4moe hy_v3 mimo2 qwen35 qwen35moe qwen3next step35";
    let predicting = PREDICTING.split(' ').map(|case| format!("{case}+nextn"));
    predicting.chain(tiny::with_stored_results().map(str::to_owned))
}

/// Gives `judge` a case's folder, and its placement with all experts in RAM.
fn with_placement<T>(case: &str, judge: impl FnOnce(&Folder, &Placement) -> T) -> T {
    let model = match case.strip_suffix("+nextn") {
        Some(case) => Tiny::new(case).predictions(1, true),
        None => Tiny::new(case),
    };
    let folder = Folder::with(&model.build());
    folder.job("-c 8 --chunks 1 -t 1 --no-ppl --report report.json");
    let report = Report::read(&folder.path("report.json")).unwrap();
    let mut caches = report.model.runtime.iter().flat_map(|shape| &shape.caches);
    let machine = Machine {
        vram: Some(1),
        ram: Some(1),
        context: Some(40_000),
        cache_type: match caches.all(|cache| cache.head_len % 32 == 0) {
            true => GgmlType::Q8_0,
            false => GgmlType::F16,
        },
    };
    let model = Gguf::open(&folder.path("model.gguf")).unwrap();
    let sizes = model
        .tensors()
        .iter()
        .map(|it| (&*it.name, it.data.bytes().len() as u64));
    judge(&folder, &Host::new(machine, &report).unwrap().place(sizes))
}

/// Adds up the MiB of the buffers of one kind on one device.
fn sum(log: &str, [device, kind]: [&str; 2]) -> f64 {
    let lines = log.lines().filter(|line| line.contains(device));
    let sizes = lines.filter_map(|line| line.split_once(&format!(" {kind} buffer size =")));
    let number = |(_, rest): (_, &str)| rest.split_whitespace().next()?.parse::<f64>().ok();
    sizes.map(|size| number(size).unwrap()).sum::<f64>() + 0.0
}

/// The library has no stand-in for a GPU, so it cannot tell where the weights go.
fn sizes_in_library(folder: &Folder, placement: &Placement) -> String {
    let command = placement.command("model.gguf");
    let value = |flag| {
        command
            .split(' ')
            .skip_while(|&word| word != flag)
            .nth(1)
            .unwrap()
    };
    let cache_type = GgmlType::from_name(value("-ctk")).unwrap().id();
    let [one, many] = [1.0, SEQUENCES].map(|sequences| {
        library::run(
            folder,
            &format!("memory model.gguf {} {cache_type} {sequences}", value("-c")),
        )
        .stderr
    });
    let state = sum(&many, ["CPU", "RS"]) + sum(&many, ["CPU", "state"]);
    format!("- - {:.2} {state:.2}", sum(&one, ["CPU", "KV"]))
}

#[test]
#[ignore = "writes a fixture, and needs LLAMA_CPP_BIN, LLAMA_RPC and LLAMA_CPP_PYTHON"]
fn regenerate() {
    let rpc = std::env::var("LLAMA_RPC").unwrap();
    let program = required_path("LLAMA_CPP_BIN").join("llama-completion");
    let mut lines =
        "case, and MiB of: weights on the GPU, in RAM, KV cache, 64 recurrent states\n".to_owned();
    for case in cases() {
        let sizes = with_placement(&case, |folder, placement| {
            if tiny::checked_by(Reference::Library).any(|new| new == case) {
                return sizes_in_library(folder, placement);
            }
            let command = placement
                .command("model.gguf")
                .replace(" --cache-ram 0", "");
            let (_, flags) = command.split_once(' ').unwrap();
            let log = |more: &str| {
                let args = format!(
                    "--rpc {rpc} {flags} {more} --no-mmap --fit off --no-warmup -no-cnv -v -n 0 -p a"
                );
                // With so many sequences some graphs fail, but only after all sizes are logged.
                let mut command = folder.program(&program, &args);
                let log = Run::of(&args, command.output().unwrap()).stderr;
                assert!(log.contains("graph_reserve"), "{case}: {log}");
                log
            };
            let (one, many) = (log(""), log(&format!("-np {SEQUENCES}")));
            let state = sum(&many, ["RPC", "RS"]) + sum(&many, ["RPC", "state"]);
            let [gpu, ram, cache] =
                [["RPC", "model"], ["CPU", "model"], ["RPC", "KV"]].map(|it| sum(&one, it));
            format!("{gpu:.2} {ram:.2} {cache:.2} {state:.2}")
        });
        lines += &format!("{case} {sizes}\n");
    }
    std::fs::write(
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/fixtures/memory.txt"),
        lines,
    )
    .unwrap();
}

#[test]
fn weights_cache_and_state_are_those_that_llama_cpp_logs() {
    check_each(cases(), |case| {
        let mut lines = include_str!("fixtures/memory.txt").lines();
        let logged = lines.find_map(|line| line.strip_prefix(&format!("{case} ")));
        let ours = with_placement(case, |_, placement| {
            let Placement {
                weights,
                cache,
                state,
                ..
            } = placement;
            [
                weights[GPU],
                weights[RAM],
                cache[GPU],
                state[GPU] * SEQUENCES as u64,
            ]
        });
        for (ours, theirs) in ours
            .into_iter()
            .zip(logged.expect("regenerate the fixture").split(' '))
            .filter(|&(_, theirs)| theirs != "-")
        {
            let (ours, theirs) = (ours as f64 / MIB, theirs.parse::<f64>().unwrap());
            assert!(
                (ours - theirs).abs() <= 0.02 * theirs + 0.005,
                "{ours} against {logged:?}"
            );
        }
    });
}

fn calibrated(case: &str) -> Folder {
    let folder = Folder::with(&Tiny::new(case).width(256).layers(3).build());
    folder.job("--sensitivity --probe-effort 0.01 --report report.json");
    folder
}

/// The changes of flags that a refusal names.
fn remedies(refusal: &Run) -> Vec<String> {
    refusal.failed(1, &["no file", "fits"]);
    let (_, list) = refusal.stderr.trim().split_once("would with ").unwrap();
    list.split(", or with ").map(str::to_owned).collect()
}

#[test]
fn each_remedy_that_a_refusal_names_is_enough_and_no_more() {
    let folder = calibrated("llama");
    let recipe = |flags: &str| folder.run(&format!("recipe report.json {flags}"));
    let found = remedies(&recipe("--vram 40MiB --context 65536"));
    let number = |flag: &str| -> u64 {
        let value = found
            .iter()
            .find_map(|remedy| remedy.strip_prefix(flag))
            .expect(flag);
        value.split("MiB").next().unwrap().parse().unwrap()
    };
    let (context, vram, ram) = (number("--context "), number("--vram "), number("--ram "));
    for (beyond, code) in [(0, 0), (1, 1)] {
        for flags in [
            format!("--vram 40MiB --context {}", context + beyond),
            format!("--vram {}MiB --context 65536", vram - beyond),
            format!("--ram {}MiB --context 65536", ram - beyond),
        ] {
            let run = recipe(&flags);
            assert_eq!(run.code, Some(code), "{run}");
        }
    }
}

#[test]
fn more_room_than_q8_0_takes_gives_q8_0() {
    let folder = calibrated("llama");
    for flags in ["--vram 12GiB", "--ram 64GiB", "--size 1TiB", "--bpw 20"] {
        let run = folder
            .run(&format!("recipe report.json {flags}"))
            .succeeded();
        assert!(
            run.stdout.lines().all(|rule| rule.ends_with("=q8_0")),
            "{run}"
        );
        run.says(&["note", "best of its types"]);
    }
    let flags = "--report report.json --size 1TiB --vram 12GiB --context 1000 -o out";
    let run = folder.run(&format!("quantize {JOB} {flags}")).succeeded();
    let command = &native(
        "llama-server -m out/model-12GiB-VRAM-Q8_0.gguf -ngl 999 -c 1024 -ctk f16 -ctv f16 -fa on -np 1\n",
    );
    assert!(run.stdout.contains(command), "{run}");
    let plan = folder
        .run(&format!("quantize {JOB} {flags} --dry-run"))
        .succeeded();
    assert!(plan.stdout.contains(command), "{plan}");
    assert!(folder.path("out/model-1TiB-Q8_0.gguf").exists());
}

#[test]
fn a_report_without_the_shapes_serves_a_size_and_says_what_to_run() {
    let folder = Folder::new("mixtral");
    for version in [1, 2, 3] {
        folder.write("report.json", stored(version, "report.json"));
        folder.run("recipe report.json --size Q4_K_M").succeeded();
        let run = folder.run("recipe report.json --vram 1GiB");
        match version {
            3 => run.succeeded().says(&["llama-server"]),
            _ => run.failed(1, &["earlier release", "--sensitivity --report"]),
        }
    }
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let folder = Folder::new("mixtral");
    folder.write("report.json", stored(3, "report.json"));
    let recipe = |flags: &str| folder.run(&format!("recipe report.json {flags}"));
    recipe("--vram 1GiB --cache-type q8_0").failed(1, &["multiple of 32"]);
    for (flags, cause) in [
        ("--vram 1GiB --cache-type q4_K", "q8_0"),
        ("--size Q4_K_M --context 512", "--vram"),
        ("--vram 1GiB --context 0", "--context"),
    ] {
        let run = recipe(flags);
        assert!(run.code == Some(2) && run.stderr.contains(cause), "{run}");
    }
}
