//! NaN, failing disks and rival runs.

use lim_imatrix::gguf::Value;

use crate::folder_with;
use crate::harness::{BINARY, Folder, JOB, Run, check_each};
use crate::support::random::Random;
use crate::support::tiny::{self, Tiny};

#[test]
fn a_bad_weight_is_named_and_the_old_output_stays() {
    check_each(
        [
            "blk.1.attn_v.weight",
            "blk.0.ffn_up_exps.weight",
            "blk.1.ffn_gate_inp.weight",
            "output.weight",
        ],
        |name| {
            let mut model = Tiny::new("mixtral").build();
            model.edit(name, |weights| weights[70] = f32::NAN);
            let folder = Folder::with(&model);
            folder.write("imatrix.dat", "hours of work");
            folder
                .run(&format!("{JOB} -q --force --skip-bad-chunks"))
                .failed(
                    1,
                    &[
                        &format!("weights of {name}"),
                        "chunk 1",
                        "nothing is written",
                    ],
                );
            assert_eq!(folder.read("imatrix.dat"), b"hours of work");
        },
    );
}

#[test]
fn a_failed_periodic_save_is_a_warning() {
    let folder = Folder::new("llama");
    std::fs::create_dir(folder.path("imatrix.dat.at_2")).unwrap();
    folder
        .job("--save-frequency 1")
        .says(&["warning", "at_2", "goes on"]);
    for chunks in [1, 3, 4] {
        folder.job(&format!("--chunks {chunks} -o part.dat"));
        assert!(folder.read(&format!("imatrix.dat.at_{chunks}")) == folder.read("part.dat"));
    }
}

#[cfg(unix)]
#[test]
fn a_disk_that_fills_leaves_the_old_output() {
    let folder = Folder::new("llama");
    folder.write("imatrix.dat", "hours of work");
    let mut shell = folder.program("sh", "-c");
    shell.args([
        &format!("trap '' XFSZ; ulimit -f 2; exec \"$0\" {JOB} --force --output-frequency 1"),
        BINARY,
    ]);
    let run = Run::of("with a limit on files", shell.output().unwrap());
    assert!(
        run.code == Some(1) && run.stdout.contains("Final estimate"),
        "{run}"
    );
    run.says(&["error: cannot write imatrix.dat"]);
    assert_eq!(folder.read("imatrix.dat"), b"hours of work");
    assert_eq!(folder.files(), ["imatrix.dat", "model.gguf", "text.txt"]);
}

#[cfg(unix)]
#[test]
fn a_second_run_on_any_output_of_the_first_is_refused() {
    use crate::stops::{finish, send, start};
    let folder = folder_with(Tiny::new("llama").layers(6), 100);
    folder.job("--chunks 1 -o part.dat --report part.json");
    let args = format!("{JOB} --report report.json --html page.html --output-frequency 1");
    let mut first = start(&folder, &args, || folder.path("imatrix.dat").exists());
    send("STOP", &mut first);
    let rivals = [
        format!("{JOB} --force"),
        format!("{JOB} -o other.dat --report report.json"),
        "--in-file imatrix.dat --in-file part.dat".into(),
        "merge-reports part.json -o report.json".into(),
        format!("evaluate {JOB} model.gguf --html page.html"),
    ];
    let rivals = rivals.map(|args| folder.run(&args));
    let plan = folder.run(&format!("{args} --dry-run"));
    send("CONT", &mut first);
    finish(first).succeeded();
    plan.succeeded();
    for rival in rivals {
        rival.failed(1, &["another run"]);
    }
    assert!(!folder.files().iter().any(|name| name.starts_with('.')));
}

#[test]
fn no_key_or_shape_causes_a_panic() {
    const SIZES: [u32; 10] = [0, 1, 2, 3, 7, 16, 32, 64, 1 << 20, u32::MAX];
    const NUMBERS: [f32; 6] = [0.0, 1.0, -1.0, 1e-38, 3e38, f32::NAN];
    check_each(tiny::cases(), |case| {
        let (good, mut random) = (Tiny::new(case).build(), Random::new(1, case));
        let keys: Vec<_> = good
            .metadata
            .iter()
            .filter(|(key, _)| !key.starts_with("tokenizer."))
            .collect();
        let folder = Folder::with(&good);
        for _ in 0..crate::fuzz_rounds(8) {
            let (mut model, (key, value)) = (good.clone(), keys[random.below(keys.len())]);
            let tensor = random.below(model.tensors.len());
            match (random.below(8), value) {
                (0, _) => drop(model.metadata.remove(key)),
                (1, _) => drop(model.tensors.remove(tensor)),
                (2, _) => model.tensors[tensor].shape.reverse(),
                (_, Value::F32(_)) => drop(
                    model
                        .metadata
                        .set(key, NUMBERS[random.below(NUMBERS.len())]),
                ),
                _ => drop(model.metadata.set(key, SIZES[random.below(SIZES.len())])),
            }
            folder.write("model.gguf", model.bytes());
            let run = folder.run(&format!(
                "{JOB} -c 16 --chunks 1 -t 1 --sensitivity --report report.json --force"
            ));
            assert!(
                matches!(run.code, Some(0 | 1)),
                "{key} as {:?}, or tensor {tensor}: {run}",
                model.metadata.get(key)
            );
        }
    });
}
