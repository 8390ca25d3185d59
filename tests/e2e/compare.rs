//! `compare`, on imatrices whose differences are known.

use lim_imatrix::imatrix::{Entry, Format, Imatrix};

use crate::harness::Folder;
use crate::support::entries::errors;
use crate::support::tiny::{self, IK_LAYOUT, PER_HEAD_LAYOUT, Tiny};

/// Each entry has a name without `blk.` and `.weight`, its sums and its counts.
fn write(folder: &Folder, file: &str, entries: &[(&str, &[f64], &[u64])]) {
    let mut imatrix = Imatrix {
        chunk_size: 1,
        ..Imatrix::default()
    };
    for &(name, sums, counts) in entries {
        let entry = Entry::new(sums.to_vec(), counts.to_vec());
        imatrix.entries.insert(format!("blk.{name}.weight"), entry);
    }
    imatrix.write(&folder.path(file), Format::Dat).unwrap();
}

/// Gives the lines with single spaces.
fn compare(folder: &Folder, files: &str) -> Vec<String> {
    let run = folder.run(&format!("compare {files}")).succeeded();
    let tidy = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    run.stdout.lines().map(tidy).collect()
}

#[test]
fn errors_cosines_lone_entries_and_experts_are_shown() {
    let folder = Folder::new("llama");
    let one: (&[f64], &[u64]) = (&[2.0], &[1]);
    write(
        &folder,
        "a.dat",
        &[
            ("0.attn_q", &[6.0, 8.0], &[2]),
            ("1.attn_q", &[5.0, 5.0], &[1]),
            ("0.ffn_up_exps", &[3.0, 6.0, 0.0, 0.0], &[3, 0]),
            ("0.ffn_gate", one.0, one.1),
            ("1.ffn_gate", one.0, one.1),
            ("10.ffn_gate", one.0, one.1),
            ("0.ffn_down", one.0, one.1),
        ],
    );
    write(
        &folder,
        "b.dat",
        &[
            ("0.attn_q", &[4.0, 3.0], &[1]),
            ("1.attn_q", &[50.0, 50.0], &[10]),
            ("0.ffn_up_exps", &[14.0, 28.0, 45.0, 45.0], &[7, 5]),
            ("0.attn_v", one.0, one.1),
            ("0.ffn_down", &[2.0, 2.0], &[1]),
        ],
    );
    let lines = compare(&folder, "a.dat b.dat");
    for expected in [
        "Only in A: 3 entries",
        "ffn_gate in layers 0-1, 10",
        "Only in B: 1 entries",
        "ffn_down in layers 0",
        // The means 3, 4 against 4, 3 have an error of 2/7 and a cosine of 24/25.
        "attn_q 2 1.43e-1 2.86e-1 0.980000 0.960000",
        // The second expert is left out, and the means of the first are half of B's.
        "5.00e-1 1.000000 blk.0.ffn_up_exps.weight",
        "A 2 1 3",
        "B 2 0 5",
    ] {
        assert!(
            lines.iter().any(|line| line == expected),
            "{expected} in {lines:#?}"
        );
    }
}

#[test]
fn files_of_either_format_and_any_layout_can_be_compared() {
    let folder = Folder::new(PER_HEAD_LAYOUT);
    folder.job("-o heads.gguf --precision f32");
    folder.write("ik.gguf", Tiny::new(IK_LAYOUT).build().bytes());
    folder.job("-m ik.gguf -o ik.dat --precision f32");
    folder.write("text.txt", tiny::text(2, 300));
    folder.job("-o other.dat");
    let worst_error = |files: &str| -> f64 {
        let lines = compare(&folder, files);
        assert!(
            !lines.iter().any(|line| line.starts_with("In other sizes")),
            "{lines:#?}"
        );
        let total = lines.iter().find(|line| line.starts_with("all ")).unwrap();
        total.split(' ').nth(3).unwrap().parse().unwrap()
    };
    assert!(worst_error("heads.gguf ik.dat") < 1e-5);
    let expected = errors(&folder.entries("other.dat"), &folder.entries("heads.gguf")).worst;
    assert!((worst_error("other.dat heads.gguf") / expected - 1.0).abs() < 5e-3);
    folder
        .run("compare model.gguf ik.dat")
        .failed(1, &["model.gguf", "without an importance matrix"]);
}
