//! NaN, failing disks and rival runs.

use crate::folder_with;
use crate::harness::{BINARY, Folder, JOB, Run, check_each};
use crate::support::tiny::{self, Tiny};

#[test]
fn a_bad_activation_names_its_tensor_and_chunk_and_keeps_the_chunks_before() {
    check_each(
        [(f32::NAN, ""), (f32::INFINITY, "--output-frequency 2"), (1e30, "--precision f32")],
        |&(bad, flags)| {
            let mut model = Tiny::new("mixtral").build();
            model.edit("token_embd.weight", |table| table[(3 + usize::from(b'~')) * 64 + 5] = bad);
            let folder = Folder::with(&model);
            folder.write("text.txt", [tiny::text(1, 3 * 64 + 20), "~".into(), tiny::text(2, 200)].concat());
            let run = folder.run(&format!("{JOB} {flags}"));
            assert_eq!(run.code, Some(1), "{run}");
            run.says(&["error: NaN", "input of blk.0.attn_q.weight", "chunk 4", "3 good chunks"]);
            folder.job(&format!("{flags} --chunks 3 -o good.dat"));
            assert!(folder.read("imatrix.dat") == folder.read("good.dat"));
        },
    );
}

#[test]
fn a_bad_weight_is_named_and_the_old_output_stays() {
    check_each(
        ["blk.1.attn_v.weight", "blk.0.ffn_up_exps.weight", "blk.1.ffn_gate_inp.weight", "output.weight"],
        |name| {
            let mut model = Tiny::new("mixtral").build();
            model.edit(name, |weights| weights[70] = f32::NAN);
            let folder = Folder::with(&model);
            folder.write("imatrix.dat", "hours of work");
            folder
                .run(&format!("{JOB} -q"))
                .failed(1, &[&format!("weights of {name}"), "chunk 1", "nothing is written"]);
            assert_eq!(folder.read("imatrix.dat"), b"hours of work");
        },
    );
}

#[test]
fn a_failed_periodic_save_is_a_warning() {
    let folder = Folder::new("llama");
    std::fs::create_dir(folder.path("imatrix.dat.at_2")).unwrap();
    folder.job("--save-frequency 1").says(&["warning", "at_2", "goes on"]);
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
    shell.args([&format!("trap '' XFSZ; ulimit -f 2; exec \"$0\" {JOB} --output-frequency 1"), BINARY]);
    let run = Run::of("with a limit on files", shell.output().unwrap());
    assert!(run.code == Some(1) && run.stdout.contains("Final estimate"), "{run}");
    run.says(&["error: cannot write imatrix.dat"]);
    assert_eq!(folder.read("imatrix.dat"), b"hours of work");
    assert_eq!(folder.files(), ["imatrix.dat", "model.gguf", "text.txt"]);
}

#[test]
fn two_runs_on_one_output_leave_the_whole_file_of_one() {
    let folder = &folder_with(Tiny::new("llama"), 30);
    let jobs = ["--chunks 29", "--chunk 1"];
    let expected = jobs.map(|flags| {
        folder.job(flags);
        folder.read("imatrix.dat")
    });
    std::thread::scope(|scope| {
        for flags in jobs {
            scope.spawn(move || folder.job(&format!("{flags} --output-frequency 1 --checkpoint-interval 0")));
        }
    });
    assert!(expected.contains(&folder.read("imatrix.dat")));
    assert_eq!(folder.files(), ["imatrix.dat", "model.gguf", "text.txt"]);
}

#[test]
fn an_output_may_not_replace_an_input() {
    let folder = Folder::new("llama");
    let clashes = [
        ("-o ./model.gguf", "the model"),
        ("--report text.txt", "the text"),
        ("--html imatrix.dat", "another output"),
    ];
    check_each(clashes, |(flags, role)| folder.refuses(&format!("{JOB} {flags}"), &[role]));
}
