//! The tables and the HTML page.

use lim_imatrix::report::*;
use lim_imatrix::stats::Report;

use crate::fixtures::*;

fn text<E: std::fmt::Debug>(
    write: fn(&Report, &mut dyn std::io::Write) -> Result<(), E>,
    report: &Report,
) -> String {
    let mut out = vec![];
    write(report, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn similarity_tables_have_ik_llama_cpps_format() {
    let mut report = Shape { layers: 2, ..TINY }.report();
    for (layer, cosine) in report.layers.iter_mut().zip([-0.68026, 0.02959981]) {
        let scores = &mut layer.similarity;
        (scores.layer.mean, scores.attention.mean, scores.ffn.mean) = (cosine, cosine, cosine);
    }
    let table = |part| {
        format!(
            "\n======================== sorted {part} importances\n  \
             0: Layer   1, <cos_sim> = 0.0295998\n  1: Layer   0, <cos_sim> = -0.68026\n"
        )
    };
    assert_eq!(
        text(write_similarity, &report),
        ["layer", "attention", "ffn"].map(table).concat()
    );
}

#[test]
fn lim_tables_are_normalised_and_mark_inputs_without_a_shared_basis() {
    let tables = text(write_lim_scores, &Shape { layers: 2, ..TINY }.report());
    let table = |kind| {
        tables
            .split("\n\n")
            .find(|table| table.contains(&format!("Tensor: {kind}\n")))
            .unwrap()
    };
    assert!(table("attn_q").contains(" 0.0000 ") && table("attn_q").contains(" 1.0000 "));
    assert!(
        table("ffn_down").contains("share no basis") && !table("attn_q").contains("share no basis")
    );
}

#[test]
fn the_page_has_a_cell_for_every_tensor_and_expert() {
    let mut report = Shape { experts: 4, ..TINY }.report();
    report
        .layers
        .iter_mut()
        .for_each(|layer| layer.expert_tokens.fill(9));
    report.layers[2].expert_tokens[3] = 0;
    let page = text(write_html, &report);
    assert_eq!(page.matches("<rect").count(), 7 + 3 * 10 + 3 * 4);
    assert!(page.contains("1 of 12 experts saw no token") && page.contains("Predicted divergence"));
    assert!(
        ["<script", "http:", "https:", "src=", "url("]
            .iter()
            .all(|outside| !page.contains(outside))
    );
}

#[test]
fn names_stay_text_on_the_page() {
    let markup = "<x y='\"'>&z;";
    let mut report = TINY.report();
    let model = &mut report.model;
    for text in [
        &mut model.name,
        &mut model.file,
        &mut model.architecture,
        &mut report.generator,
    ] {
        *text = markup.into();
    }
    report.calibration.texts = vec![markup.into()];
    report.tensors[0].name = format!("{markup}.weight");
    report.tensors[2].name = format!("blk.0.{markup}.weight");
    let page = text(write_html, &report);
    assert!(!page.contains("<x") && !page.contains("&z"));
    assert_eq!(page.matches("&lt;x y='&quot;'&gt;&amp;z;").count(), 9);
}

#[test]
fn control_characters_do_not_reach_the_page() {
    let mut report = TINY.report();
    report.model.name = "a\u{1b}[2J\n".into();
    let page = text(write_html, &report);
    assert!(page.contains("<h1>a\u{fffd}[2J\u{fffd}</h1>"));
    assert!(!page.contains('\u{1b}'));
}

#[test]
fn a_page_from_before_the_marker_is_known_by_its_title() {
    let page = tempfile::NamedTempFile::new().unwrap();
    let head = "<meta content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
                <title>Q&#38;A&#39;s: calibration report</title>\n<style>";
    std::fs::write(&page, head).unwrap();
    let mut model = TINY.report().model;
    assert!(!is_page_of(page.path(), &model));
    model.name = "Q&A's".into();
    assert!(is_page_of(page.path(), &model));
}

/// Leaves `target/tmp/24-layers.html` and `94-layers.html` to be looked at in a browser.
#[test]
fn pages_of_large_models_stay_small() {
    for shape in [DENSE, HUGE] {
        let page = text(write_html, &shape.report());
        assert!(page.len() < 4 << 20, "{} bytes", page.len());
        std::fs::write(
            format!(
                "{}/{}-layers.html",
                env!("CARGO_TARGET_TMPDIR"),
                shape.layers
            ),
            page,
        )
        .unwrap();
    }
}
