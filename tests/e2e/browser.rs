//! The pages and the plot in Chromium, on a phone's width and a desktop's.

use std::io::Write;

use lim_imatrix::quant::GgmlType;

use crate::harness::{Folder, JOB};
use crate::llama_cpp::required_path;
use crate::support::tiny::Tiny;

/// Gives each frame's faults, as lines of text.
fn faults(folder: &Folder, frames: &[(&str, u32)]) -> Vec<String> {
    let mut host = vec![];
    for (name, width) in frames {
        let page = String::from_utf8(folder.read(name)).unwrap();
        let page = page.replace('&', "&amp;").replace('"', "&quot;");
        let frame =
            format!(r#"name="{name} at {width}" width="{width}" height="9000" srcdoc="{page}""#);
        writeln!(host, "<iframe {frame}></iframe>").unwrap();
    }
    writeln!(
        host,
        "<meta charset=utf-8><script>{}</script>",
        include_str!("browser.js")
    )
    .unwrap();
    folder.write("host.html", [b"\xEF\xBB\xBF", &host[..]].concat());

    let mut flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update \
                     --disable-sync --user-data-dir=profile --dump-dom host.html"
        .to_owned();
    if rustix::process::geteuid().is_root() {
        flags += " --no-sandbox";
    }
    let output = folder
        .program(required_path("CHROMIUM"), &flags)
        .output()
        .unwrap();
    let dom = String::from_utf8_lossy(&output.stdout);
    let (_, found) = dom.rsplit_once("<output>").expect("the script has run");
    let (found, _) = found.split_once("</output>").unwrap();
    found.lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs CHROMIUM"]
fn nothing_overflows_or_overlaps_in_chromium() {
    let model = Tiny::new("qwen3next").layers(40).build();
    let folder = Folder::with(&model);
    folder.job("--chunks 2 -c 16 --sensitivity --probe-effort 0.01 --html report.html");

    // Files of equal size and nearly equal divergence, with long names.
    let mut files = [String::new(), String::new()];
    for (ty, label) in [(GgmlType::Q8_0, "Q8_0"), (GgmlType::F16, "F16")] {
        for (index, maker) in ["refined", "recipe", "somebody-elses-dynamic-mix", "stock"]
            .iter()
            .enumerate()
        {
            let name = format!("A-Model-With-A-Long-Name-30B-A3B-Instruct-{maker}-{label}.gguf");
            let mut copy = Tiny::new("qwen3next").layers(40).build();
            copy.edit("output.weight", |weights| weights[index] = 0.0);
            folder.write(&name, copy.quantized(ty).bytes());
            files[index / 2] += &format!(" {name}");
        }
    }
    let [ours, theirs] = files;
    let flags = "--chunks 2 -c 16 --weights-only --html card.html --svg card.svg";
    folder
        .run(&format!("evaluate {JOB} {flags} {ours} --against {theirs}"))
        .succeeded();
    let card = String::from_utf8(folder.read("card.html")).unwrap();
    assert_eq!(card.matches(r#"<text class="label"#).count(), 8);

    // The check itself must find a page that is too wide, and labels on top of each other.
    let spoilt = card.replace(
        "</style>",
        "h1 { width: 500px } text { font-size: 40px }</style>",
    );
    folder.write("spoilt.html", spoilt);
    let pages = ["report.html", "card.html"].map(|page| [(page, 390), (page, 1280)]);
    let frames = [
        pages.as_flattened(),
        &[("card.svg", 1280), ("spoilt.html", 390)],
    ]
    .concat();
    let (spoilt, real): (Vec<_>, Vec<_>) = faults(&folder, &frames)
        .into_iter()
        .partition(|it| it.starts_with("spoilt"));
    assert!(real.is_empty(), "{real:#?}");
    for fault in ["scrolls sideways", "overlaps", "is cut off"] {
        assert!(spoilt.iter().any(|line| line.contains(fault)), "{fault}");
    }
}
