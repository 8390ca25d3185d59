//! Calibrating in 8 bits: when it is chosen, how near it comes, and that nothing else changes its bytes.

use lim_imatrix::kernels::Kernel;
use lim_imatrix::quant::GgmlType;

use crate::bad_chunks::{spoilt, text_of};
use crate::harness::{Folder, JOB, check_each};
use crate::support::entries;
use crate::support::tiny::{self, Tiny};

fn folder_in(ty: GgmlType, model: Tiny, chunks: usize) -> Folder {
    let folder = Folder::with(&model.build().quantized(ty));
    folder.write("text.txt", tiny::text(1, chunks * 64 + 10));
    folder
}

fn planned_precision(folder: &Folder, command: &str) -> String {
    let plan = folder
        .run(&format!("{command} --dry-run"))
        .succeeded()
        .stdout;
    let (_, rest) = plan.split_once("precision: ").unwrap();
    rest.lines().next().unwrap().to_owned()
}

#[test]
fn auto_takes_8_bits_only_to_calibrate_coarse_weights_on_a_kernel_that_gains() {
    let folder = folder_in(GgmlType::Q8_0, Tiny::new("llama"), 4);
    for kernel in Kernel::available() {
        let gains = ["avx512-vnni", "avx-vnni", "i8mm", "dotprod"].contains(&kernel.name());
        let found = planned_precision(&folder, &format!("{JOB} --kernel {}", kernel.name()));
        assert_eq!(found, if gains { "i8" } else { "i16" });
    }
    for flags in ["", "--precision i8"] {
        let evaluate = format!("evaluate {JOB} model.gguf {flags}");
        assert_eq!(planned_precision(&folder, &evaluate), "i16");
    }
    assert_eq!(planned_precision(&Folder::new("llama"), JOB), "i16");
}

#[test]
fn every_architecture_stays_near_its_result_in_16_bits() {
    check_each(tiny::cases(), |case| {
        let folder = Folder::new(case);
        let [coarse, fine] =
            ["i8", "i16"].map(|it| folder.imatrix(&format!("{JOB} --precision {it}")));
        let errors = entries::errors(&coarse, &fine);
        assert!(errors.worst > 1e-4 && errors.median < 0.05, "{errors:?}");
    });
}

#[test]
fn threads_waves_and_shards_change_nothing() {
    check_each(["mixtral", "deepseek2", "qwen35moe"], |case| {
        let folder = folder_in(GgmlType::Q8_0, Tiny::new(case), 6);
        let job = format!("{JOB} --precision i8");
        let whole = folder.imatrix(&format!("{job} -t 1"));
        assert!(folder.imatrix(&format!("{job} -t 3 --output-frequency 2")) == whole);
        for shard in [1, 2] {
            folder
                .run(&format!("{job} --shard {shard}/2 -o {shard}.gguf"))
                .succeeded();
        }
        let merged = folder.imatrix("--in-file 1.gguf,2.gguf");
        assert!(entries::errors(&merged, &whole).worst < 1e-6);
    });
}

#[test]
fn a_bad_first_chunk_gives_the_result_of_the_text_without_it() {
    let folder = Folder::with(&spoilt(Tiny::new("mixtral"), f32::NAN));
    let job = format!("{JOB} --precision i8");
    folder.write("text.txt", text_of(3..=8, &[]));
    let good = folder.imatrix(&job);
    folder.write("text.txt", text_of(1..=8, &[1, 2]));
    let skipping = format!("{job} --skip-bad-chunks");
    assert_eq!(
        entries::errors(&folder.imatrix(&skipping), &good).worst,
        0.0
    );
    for shard in [1, 2] {
        folder
            .run(&format!("{skipping} --shard {shard}/2 -o {shard}.gguf"))
            .succeeded();
    }
    assert!(entries::errors(&folder.imatrix("--in-file 1.gguf,2.gguf"), &good).worst < 1e-6);
}

#[test]
fn only_a_run_that_does_not_begin_with_the_sample_reads_the_model_for_it() {
    let folder = folder_in(GgmlType::Q8_0, Tiny::new("llama"), 4);
    let has_own_pass = |flags: &str| {
        let run = folder.job(&format!("--precision i8 {flags}"));
        run.stderr.contains("balancing:")
    };
    assert!(!has_own_pass("") && !has_own_pass("--shard 1/2") && has_own_pass("--shard 2/2"));
    folder.write(
        "text.txt",
        format!("short@{}", tiny::text(1, 200).replace('@', " ")),
    );
    assert!(has_own_pass("--separator @"));
}

#[test]
fn probes_keep_16_bits() {
    let folder = folder_in(GgmlType::Q8_0, Tiny::new("llama"), 4);
    let [coarse, fine] = ["i8", "i16"].map(|precision| {
        folder.job(&format!(
            "--precision {precision} --sensitivity --report report.json"
        ));
        crate::report(&folder, "report.json").probes
    });
    assert!(!fine.is_empty() && coarse == fine);
}

#[test]
fn a_checkpoint_resumes_in_the_precision_that_it_began_with() {
    check_each(["i8", "i16"], |precision| {
        let folder = folder_in(GgmlType::Q8_0, Tiny::new("mixtral").layers(6), 100);
        folder.job(&format!("--precision {precision} -o unbroken.dat"));
        let flags = format!("--precision {precision} --checkpoint-interval 0");
        let has_checkpoint = || folder.path(crate::stops::CHECKPOINT).exists();
        let stopped =
            crate::stops::run_until(&folder, &flags, "TERM", Default::default(), has_checkpoint);
        assert_eq!(stopped.code, crate::stops::TERMINATED, "{stopped}");
        let on_a_plain_cpu = format!("{JOB} --resume --kernel portable");
        assert_eq!(planned_precision(&folder, &on_a_plain_cpu), *precision);
        folder.job("--resume").says(&["resuming"]);
        assert!(folder.read("imatrix.dat") == folder.read("unbroken.dat"));
    });
}
