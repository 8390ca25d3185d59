//! A text whose streams are larger than the memory limit.

use lim_imatrix::quant::GgmlType;

use crate::harness::{BINARY, Folder, JOB, Run};
use crate::support::tiny::{self, Tiny};
use crate::{peak_mib, smallest_limit_of};

const REFINE: &str = "refine quant.gguf";

fn folder_for(case: &str, layers: usize) -> Folder {
    let base = Tiny::new(case).width(256).layers(layers).build();
    let folder = Folder::with(&base);
    folder.write("quant.gguf", base.quantized(GgmlType::Q4_0).bytes());
    folder.write("text.txt", tiny::text_of_few_letters(1, 512 * 64 + 10));
    folder
}

/// Gives the command with the smallest limit that works, and that limit.
fn limited(folder: &Folder, command: &str) -> (String, usize) {
    let command = format!("{command} {JOB} -t 2 -o out.gguf");
    let limit = smallest_limit_of(folder, &command);
    let command = format!("{command} --memory-limit {limit}MiB");
    let plan = folder.run(&format!("{command} --dry-run")).succeeded();
    assert!(plan.stdout.contains("in temporary files"), "{plan}");
    (command, limit)
}

fn unlimited_output(folder: &Folder, command: &str) -> Vec<u8> {
    let run = folder
        .run(&format!("{command} {JOB} -o free.gguf"))
        .succeeded();
    assert!(!run.stderr.contains("temporary files"), "{run}");
    folder.read("free.gguf")
}

#[test]
fn quantize_stays_within_the_limit_and_gives_the_same_bytes() {
    let folder = folder_for("mixtral", 1);
    let quantize = "quantize --probe-effort 0.01 --size Q4_1";
    let (command, limit) = limited(&folder, quantize);
    let peak = peak_mib(&folder, &format!("{command} -q"));
    assert!(peak < limit, "{peak} MiB of {limit}");
    assert_eq!(
        folder.files(),
        ["model.gguf", "out.gguf", "quant.gguf", "text.txt"]
    );
    assert!(folder.read("out.gguf") == unlimited_output(&folder, quantize));
}

#[test]
fn refine_outlives_a_full_disk_and_stops() {
    let folder = folder_for("llama", 2);
    let (command, _) = limited(&folder, REFINE);
    // The draft fits in these 16,384 blocks, and a stream does not.
    let mut shell = folder.program("sh", "-c");
    shell.args([
        &format!("trap '' XFSZ; ulimit -f 16384; exec \"$0\" {command}"),
        BINARY,
    ]);
    let run = Run::of("with a limit on files", shell.output().unwrap());
    run.says(&["error: cannot write the streams into", "--resume"]);
    assert_eq!(run.code, Some(1));

    let (_, resumed) = crate::pipeline::run_with_stops(&folder, &command.replace("-t 2", ""));
    assert!(resumed >= 2 && folder.read("out.gguf") == unlimited_output(&folder, REFINE));
}
