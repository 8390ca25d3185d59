//! What a user is told about recipes: their types, sizes and caveats, and the commands to run.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use super::format::{or_dash, table};
use super::json::read_bounded;
use crate::recipe::{GPU, Placement, RAM, Recipe, RecipeFile, cover_same_tensors, model_stem};
use crate::units::format_bytes;

/// The lines for stderr when a recipe's rules go to stdout.
pub fn recipe_notes(recipe: &Recipe) -> Vec<String> {
    let (bytes, bits) = (recipe.file_bytes, recipe.bits_per_weight);
    let mut lines: Vec<_> = type_table(recipe).lines().map(str::to_owned).collect();
    let size = format_bytes(bytes);
    lines.push(format!(
        "size: {size} (at most {bytes} bytes), {bits:.3} bits per weight"
    ));
    if let Some(experts) = recipe.expert_bytes() {
        let [experts, rest] = [experts, bytes - experts].map(format_bytes);
        lines.push(format!("routed experts: {experts}; the rest: {rest}"));
    }
    if let Some(divergence) = recipe.divergence {
        lines.push(format!("predicted KL divergence: {divergence:.5}"));
    }
    lines.extend(caveats(recipe));
    lines.push("With the rules saved as recipe.txt, run:".to_owned());
    let output = format!("{}-recipe.gguf", model_stem(&recipe.report.model.file));
    lines.push(recipe.command("recipe.txt", &output));
    lines.extend(
        recipe
            .placement
            .iter()
            .flat_map(|it| describe_placement(it, &output)),
    );
    lines
}

/// Gives a table of where the bytes go, and the command that runs `file` so.
pub fn describe_placement(placement: &Placement, file: &str) -> Vec<String> {
    let machine = placement.host.machine;
    let cache = format!(
        "KV cache, {} tokens in {}",
        placement.host.context(),
        machine.cache_type
    );
    let parts = [
        ("weights", placement.weights),
        (&cache, placement.cache),
        ("recurrent state", placement.state),
        ("compute buffers, estimated", placement.compute),
        ("margin", placement.margin),
        ("total", placement.total()),
        (
            "memory",
            [machine.vram, machine.ram].map(Option::unwrap_or_default),
        ),
    ];
    let rows = parts
        .into_iter()
        .filter(|(_, sides)| *sides != [0; 2])
        .map(|(name, sides)| {
            let cell = |side: usize| or_dash((sides[side] > 0).then(|| format_bytes(sides[side])));
            [name.into(), cell(GPU), cell(RAM)]
        });
    let table = table(["use", "GPU", "RAM"], &[0], rows);
    let mut lines = Vec::from_iter(table.lines().map(str::to_owned));
    lines.extend(["To serve it, run:".into(), placement.command(file)]);
    lines
}

/// What to say of a file that is smaller than was allowed, after its name.
pub fn describe_shortfall(recipe: &Recipe) -> Option<String> {
    let (bytes, limit) = (recipe.file_bytes, recipe.limit);
    if recipe.is_largest {
        return Some(
            "is smaller than asked, because every tensor has the best of its types already".into(),
        );
    }
    recipe.falls_short().then(|| {
        format!(
            "is {:.1}% smaller than asked, because these types allow no size nearer to {} that is any better",
            100.0 * (limit - bytes) as f64 / limit as f64,
            format_bytes(limit)
        )
    })
}

/// Gives the types by their share of the bytes, such as `61% q4_K, 39% q6_K`.
pub fn describe_types(recipe: &Recipe) -> String {
    let mut by_type = BTreeMap::<_, u64>::new();
    for choice in &recipe.choices {
        *by_type.entry(choice.ty).or_default() += choice.bytes;
    }
    let total: u64 = by_type.values().sum();
    let mut shares = Vec::from_iter(by_type);
    shares.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    let words = shares
        .iter()
        .map(|(ty, bytes)| format!("{:.0}% {ty}", 100.0 * *bytes as f64 / total as f64));
    Vec::from_iter(words).join(", ")
}

fn type_table(recipe: &Recipe) -> String {
    let mut by_type = BTreeMap::<_, Vec<_>>::new();
    for choice in &recipe.choices {
        by_type.entry(choice.ty.name()).or_default().push(choice);
    }
    let rows = by_type.into_iter().map(|(name, choices)| {
        let size = format_bytes(choices.iter().map(|choice| choice.bytes).sum());
        let remark = match choices.iter().any(|choice| choice.is_fallback) {
            true => "fallback: no allowed type suits these",
            false => "",
        };
        [name.into(), choices.len().to_string(), size, remark.into()]
    });
    table(["type", "tensors", "size", ""], &[0, 3], rows)
}

fn caveats(recipe: &Recipe) -> Vec<String> {
    let mut lines = vec![];
    if let Some(divergence) = recipe.notable_input_rounding() {
        lines.push(format!(
            "note: on a CPU, llama.cpp's rounding of the output matrix's input adds up to {divergence:.3} to this \
             model's divergence. The recipe counts half of that, and with --weights-only none. `evaluate` \
             measures it as part of the figure with 8-bit activations."
        ));
    }
    if let Some(warning) = recipe.report.incompleteness() {
        lines.push(format!("warning: {warning}"));
    }
    if let Some(words) = describe_shortfall(recipe) {
        let level = if recipe.is_largest { "note" } else { "warning" };
        lines.push(format!("{level}: the file {words}"));
    }
    if recipe.requantizes() {
        lines.push(
            "warning: the calibrated file is quantized, and is taken to be the original; if it is a Q8_0 copy, \
             use the original below"
                .to_owned(),
        );
    }
    lines
}

/// Prints the table of a ladder: recipes of several sizes for one model.
pub fn write_ladder(files: &[RecipeFile], out: &mut dyn Write) -> io::Result<()> {
    let headings = [
        "Bytes",
        "Size",
        "BPW",
        "Experts",
        "The rest",
        "Predicted KL",
        "Label",
        "Recipe",
    ];
    let rows = files.iter().map(|RecipeFile { recipe, path, .. }| {
        let experts = recipe.expert_bytes();
        [
            recipe.file_bytes.to_string(),
            format_bytes(recipe.file_bytes),
            format!("{:.3}", recipe.bits_per_weight),
            or_dash(experts.map(format_bytes)),
            format_bytes(recipe.file_bytes - experts.unwrap_or(0)),
            or_dash(recipe.divergence.map(|value| format!("{value:.5}"))),
            recipe.label().to_owned(),
            path.display().to_string(),
        ]
    });
    writeln!(out, "{}", table(headings, &[6, 7], rows))
}

/// The lines for stderr about a ladder: each caveat once, and then the commands.
pub fn ladder_notes(files: &[RecipeFile]) -> Vec<String> {
    let mut lines = vec![];
    for caveat in files.iter().flat_map(|file| caveats(&file.recipe)) {
        if !lines.contains(&caveat) {
            lines.push(caveat);
        }
    }
    lines.push("To quantize them, run:".to_owned());
    for file in files {
        let [rules, output] = [&file.path, &file.quantized].map(|path| path.to_string_lossy());
        lines.push(file.recipe.command(&rules, &output));
    }
    for RecipeFile {
        recipe, quantized, ..
    } in files
    {
        let output = quantized.to_string_lossy();
        lines.extend(
            recipe
                .placement
                .iter()
                .flat_map(|it| describe_placement(it, &output)),
        );
    }
    lines
}

/// Whether the file holds rules for the same tensors as `recipe`.
pub fn is_recipe_like(path: &Path, recipe: &Recipe) -> bool {
    let old = read_bounded(path).unwrap_or_default();
    cover_same_tensors(&String::from_utf8_lossy(&old), &recipe.rules())
}
