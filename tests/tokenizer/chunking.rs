//! How the ids are cut into chunks.

use lim_imatrix::text::{ChunkOptions, Marker, Text, TextSource, chunks};

use crate::samples::{PROSE, jumble};
use crate::text::files;
use crate::vocabularies::{BOS, bpe, bpe_with, byte_id, gemma4, load, spm};

const FOUR: ChunkOptions = ChunkOptions {
    chunk_size: 4,
    skip: 0,
    limit: None,
    parse_special: false,
    split_on: None,
    memory: usize::MAX,
};
const WITH_BOS: &str = "llama-bpe";
const NO_BOS: &str = "gpt-2";

fn split_on(separator: &str) -> ChunkOptions {
    ChunkOptions {
        split_on: Some(Marker::Kept(separator.to_owned())),
        ..FOUR
    }
}

/// With a token for each byte: the chunks (`^` is BOS, `?` another special token) and warnings, or the error.
fn cut(pre: &str, text: &str, options: ChunkOptions) -> String {
    let text = Text::load(&[TextSource::Prompt(text.to_owned())], false).unwrap();
    let show = |&id: &u32| match id.checked_sub(byte_id(0)) {
        Some(byte) => char::from(byte as u8),
        None if id == BOS => '^',
        None => '?',
    };
    match chunks(&load(&bpe_with(pre, &[], &[])), &text, &options) {
        Ok(result) => {
            let shown = result
                .chunks
                .iter()
                .map(|chunk| chunk.iter().map(show).collect());
            shown
                .chain(result.warnings)
                .collect::<Vec<String>>()
                .join("|")
        }
        Err(error) => format!("error: {error:#}"),
    }
}

#[test]
fn bos_overwrites_the_first_token_and_the_tail_is_dropped() {
    assert_eq!(cut(NO_BOS, "abcdefghijklm", FOUR), "abcd|efgh|ijkl");
    assert_eq!(cut(WITH_BOS, "abcdefghijklm", FOUR), "^abc|^efg|^ijk");
}

#[test]
fn chunks_are_skipped_and_then_limited() {
    let options = |limit| ChunkOptions {
        skip: 1,
        limit: Some(limit),
        ..FOUR
    };
    assert_eq!(cut(NO_BOS, "abcdefghijklm", options(1)), "efgh");
    assert_eq!(
        cut(NO_BOS, "abcdefghijklm", options(usize::MAX)),
        format!(
            "efgh|ijkl|--chunks asks for {} chunks, but the text gives only 2",
            usize::MAX
        )
    );
}

#[test]
fn too_little_text_and_impossible_options_are_errors() {
    for (text, options, cause) in [
        (
            "abcdef",
            ChunkOptions {
                limit: Some(1),
                ..FOUR
            },
            "has 7 tokens, but 8 are needed",
        ),
        (
            "abcdefghijk",
            ChunkOptions { skip: 1, ..FOUR },
            "has 12 tokens, but 13 are needed",
        ),
        (
            "abc",
            ChunkOptions {
                skip: usize::MAX,
                chunk_size: usize::MAX,
                ..FOUR
            },
            "has 4 tokens",
        ),
        (
            "abc",
            ChunkOptions {
                chunk_size: 0,
                ..FOUR
            },
            "at least 1",
        ),
        (
            "abc",
            ChunkOptions {
                limit: Some(0),
                ..FOUR
            },
            "at least 1",
        ),
        (
            "abc",
            ChunkOptions {
                chunk_size: 1,
                ..split_on("#")
            },
            "at least 2",
        ),
        ("abc", split_on(""), "not empty"),
        ("# #\n", split_on("#"), "has 0 tokens"),
        (
            "a#b",
            ChunkOptions {
                skip: 2,
                ..split_on("#")
            },
            "gives 2 chunks",
        ),
    ] {
        let result = cut(WITH_BOS, text, options);
        assert!(
            result.starts_with("error") && result.contains(cause),
            "{result}"
        );
    }
}

#[test]
fn each_document_starts_a_chunk_and_loses_no_token() {
    assert_eq!(cut(NO_BOS, "a#bcdef##g", split_on("#")), "a|#bcd|ef|#g");
    assert_eq!(
        cut(WITH_BOS, "a#bcdef##g", split_on("#")),
        "^a|^#bc|^def|^#g"
    );
    assert_eq!(cut(NO_BOS, "a\n\nb\n\n\n\nc", split_on("\n\n")), "a|b|c");
    assert_eq!(
        cut(
            WITH_BOS,
            "<s>a<s>b",
            ChunkOptions {
                parse_special: true,
                ..split_on("<s>")
            }
        ),
        "^a|^b"
    );
}

#[test]
fn a_separator_that_cannot_work_as_meant_gets_a_warning() {
    assert!(
        cut(NO_BOS, "a\nb", split_on(r"\n"))
            .contains("does not occur in the text that is used; escapes")
    );
    assert!(cut(NO_BOS, "a<s>b", split_on("<s>")).contains("plain text without --parse-special"));
}

#[test]
fn a_limit_gives_the_first_chunks_of_the_whole_text() {
    // Long runs make few tokens, so the first guess of how much to read falls short.
    let first = format!("{}{}", " ".repeat(9000), jumble(3, 3000));
    let (_folder, text) = files(&[first.as_bytes(), PROSE.repeat(30).as_bytes()], false);
    let text = text.unwrap();
    for tokenizer in [bpe("deepseek-v3"), spm(), gemma4()].iter().map(load) {
        for split_on in [None, Some("<|im_start|>"), Some("\n\n")] {
            let split_on = split_on.map(|marker| Marker::Kept(marker.into()));
            let options = ChunkOptions {
                chunk_size: 64,
                parse_special: true,
                split_on,
                ..FOUR
            };
            let all = chunks(&tokenizer, &text, &options).unwrap().chunks;
            for limit in [1, 13, 30, 70, all.len() - 2] {
                let options = ChunkOptions {
                    skip: 2,
                    limit: Some(limit),
                    ..options.clone()
                };
                assert!(
                    chunks(&tokenizer, &text, &options).unwrap().chunks == all[2..2 + limit],
                    "{options:?}"
                );
            }
        }
    }
}

#[test]
fn a_limit_leaves_the_rest_of_a_long_file_unread() {
    let flawed_at_the_end = [PROSE.repeat(4000).as_bytes(), b"\xFF."].concat();
    let (_folder, text) = files(&[&flawed_at_the_end], false);
    let (text, tokenizer) = (text.unwrap(), load(&bpe_with(NO_BOS, &[], &[])));
    let warnings = |limit| {
        chunks(
            &tokenizer,
            &text,
            &ChunkOptions {
                chunk_size: 512,
                limit,
                ..FOUR
            },
        )
        .unwrap()
        .warnings
        .len()
    };
    assert_eq!(
        (text.warnings.len(), warnings(Some(8)), warnings(None)),
        (0, 0, 1)
    );
}

#[test]
fn a_text_is_cut_only_if_its_copies_its_ids_and_its_longest_piece_fit_in_memory() {
    let words = "abc def\n".repeat(2000);
    let one_piece = "a".repeat(words.len());
    for options in [FOUR, split_on("\n")] {
        let fits = |text: &str, memory: usize, limit: Option<usize>| {
            let options = ChunkOptions {
                memory,
                limit,
                ..options.clone()
            };
            !cut(NO_BOS, text, options).contains("too long to tokenize")
        };
        assert!(fits(&words, 30 * words.len(), None));
        assert!(!fits(&words, 8 * words.len(), None));
        assert!(!fits(&words, 2 * words.len(), None));
        assert!(fits(&words, 4 * words.len(), Some(8)));
        assert!(!fits(&one_piece, 30 * words.len(), None));
    }
}
