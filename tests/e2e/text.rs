//! Calibration text as people have it.

use crate::harness::{Folder, JOB, Run, assert_differs, check_each};
use crate::support::entries::{self, Dat, Entries};
use crate::support::tiny;

fn imatrix_of(folder: &Folder, flags: &str, text: impl AsRef<[u8]>) -> Entries {
    folder.write("text.txt", text);
    folder.imatrix(&format!("{JOB} {flags}"))
}

fn tokens_counted(folder: &Folder) -> f64 {
    entries::counts(&folder.path("scratch.gguf"))["blk.0.ffn_up.weight"][0]
}

#[test]
fn how_a_file_was_saved_makes_no_difference() {
    let (folder, clean) = (Folder::new("llama"), format!("é😀\n{}\n", Folder::text()));
    let expected = imatrix_of(&folder, "", &clean);
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let variants = [
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('\n', "\r\n").into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    check_each(0..variants.len(), |&index| {
        assert!(imatrix_of(&folder, "", &variants[index]) == expected);
        assert_differs(
            &folder.imatrix("-m model.gguf -bf text.txt -c 64"),
            &expected,
        );
    });
}

#[test]
fn utf16_without_a_mark_is_refused_before_any_work() {
    let folder = Folder::new("llama");
    let unmarked: Vec<u8> = Folder::text()
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    folder.write("text.txt", unmarked);
    folder.refuses(JOB, &["text.txt", "full of NUL bytes", "iconv"]);
}

#[test]
fn broken_utf8_works_with_a_warning() {
    let (folder, text) = (Folder::new("llama"), Folder::text());
    folder.write("text.txt", [b"caf\xe9 ", text.as_bytes()].concat());
    folder
        .job("")
        .says(&["warning", "text.txt", "invalid UTF-8"]);
    folder.write(
        "text.txt",
        [text.as_bytes(), &"😀".as_bytes()[..2]].concat(),
    );
    folder
        .job("")
        .says(&["warning", "text.txt", "middle of a character"]);
}

#[test]
fn several_files_stdin_and_a_prompt_are_the_same_text() {
    let (folder, first, second) = (Folder::new("llama"), tiny::text(2, 100), tiny::text(3, 170));
    let joined = format!("{first}\n{second}");
    let expected = imatrix_of(&folder, "", &joined);
    folder.write("first.txt", format!("{first}\n"));
    folder.write("second.txt", &second);
    assert!(folder.imatrix("-m model.gguf -f first.txt -f second.txt -c 64") == expected);

    let args = "-m model.gguf -c 64 -o piped.gguf -f first.txt -f -";
    Run::of(
        args,
        folder.command(args).write_stdin(second).output().unwrap(),
    )
    .succeeded();
    assert!(folder.entries("piped.gguf") == expected);

    let args = "-m model.gguf -c 64 -o prompt.gguf -p";
    Run::of(args, folder.command(args).arg(joined).output().unwrap()).succeeded();
    assert!(folder.entries("prompt.gguf") == expected);
}

#[test]
fn escapes_are_read_only_with_the_flag() {
    let folder = Folder::new("llama");
    let (plain, escaped) = (
        format!("a\tb{}", Folder::text()),
        format!(r"a\t\x62{}", Folder::text()),
    );
    let expected = imatrix_of(&folder, "", plain);
    assert!(imatrix_of(&folder, "-e", &escaped) == expected);
    assert_differs(&imatrix_of(&folder, "", &escaped), &expected);
}

#[test]
fn control_tokens_are_text_unless_asked_for() {
    let folder = Folder::new("llama");
    let text = "<|im_start|>ab".repeat(64);
    imatrix_of(&folder, "", &text);
    assert_eq!(tokens_counted(&folder), 14.0 * 64.0);
    imatrix_of(&folder, "--parse-special", &text);
    assert_eq!(tokens_counted(&folder), 3.0 * 64.0);
}

#[test]
fn chunk_and_chunks_choose_a_part_of_the_text() {
    let (folder, text) = (Folder::new("qwen3"), Folder::text());
    let middle = imatrix_of(&folder, "--chunk 1 --chunks 2", &text);
    assert!(middle == imatrix_of(&folder, "", &text[64..192]));
}

#[test]
fn documents_start_chunks_and_short_ones_count_by_their_tokens() {
    // Without BOS, and with a separator that begins each document, each character is one token.
    let folder = Folder::new("qwen35");
    let documents =
        [(2, 9), (3, 99), (4, 1), (5, 39)].map(|(seed, len)| format!("#{}", tiny::text(seed, len)));
    let flags = "--split-on # -okv tokenizer.ggml.add_bos_token=bool:false";
    let forwards = imatrix_of(&folder, flags, documents.concat());
    assert_eq!(tokens_counted(&folder), 10.0 + 100.0 + 2.0 + 40.0);
    // No state passes from one document to the next, so their order does not matter.
    let backwards = imatrix_of(
        &folder,
        flags,
        documents.into_iter().rev().collect::<String>(),
    );
    assert!(entries::errors(&backwards, &forwards).worst < 1e-6);
}

#[test]
fn only_the_start_of_a_huge_text_is_read() {
    let folder = Folder::new("llama");
    let expected = imatrix_of(&folder, "--chunks 2", tiny::text(1, 2 << 20));
    // A sparse tail of NUL bytes, which would draw a warning if it were read.
    let file = std::fs::File::options()
        .write(true)
        .open(folder.path("text.txt"))
        .unwrap();
    file.set_len(100 << 20).unwrap();
    let run = folder.job("--chunks 2 -o out.gguf");
    assert!(
        !run.stderr.contains("NUL") && folder.entries("out.gguf") == expected,
        "{run}"
    );
}

#[test]
fn high_perplexity_is_only_a_warning() {
    let run = Folder::new("llama-tied").job("");
    assert!(run.perplexity() > 1000.0);
    run.says(&["warning", "perplexity"]);
}

#[test]
fn the_texts_folder_is_not_stored() {
    let folder = Folder::new("llama");
    std::fs::create_dir(folder.path("private")).unwrap();
    folder.write("private/notes.txt", Folder::text());
    folder
        .run("-m model.gguf -f private/notes.txt -c 64 --report out.json --html out.html")
        .succeeded();
    folder
        .run("-m model.gguf -f private/notes.txt -c 64 -o out.gguf")
        .succeeded();
    assert_eq!(Dat::parse(&folder.read("imatrix.dat")).dataset, "notes.txt");
    for output in ["imatrix.dat", "out.gguf", "out.json", "out.html"] {
        let content = String::from_utf8_lossy(&folder.read(output)).into_owned();
        assert!(
            content.contains("notes.txt") && !content.contains("private"),
            "{output}"
        );
    }
}
