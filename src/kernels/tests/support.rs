//! Inputs and shortcuts that the tests share.

use std::env::consts::ARCH;
use std::io::Write;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;

use crate::kernels::tile::plain::{OTHER_SHAPES, TWINS};
use crate::kernels::*;

/// Shared by the tests, so that their buffers start with each other's stale values.
pub static WORKSPACE: LazyLock<Workspace> = LazyLock::new(Workspace::default);
static NEVER: AtomicBool = AtomicBool::new(false);

pub fn compute(kernel: Kernel) -> Compute<'static> {
    Compute {
        kernel,
        arithmetic: Arithmetic::I16,
        workspace: &WORKSPACE,
        stop: &NEVER,
    }
}

pub fn fastest() -> Kernel {
    Kernel::available()[0]
}

pub fn fastest_with_strassen() -> Kernel {
    let mut available = Kernel::available().into_iter();
    available
        .find(|kernel| kernel.gains_from_strassen())
        .unwrap()
}

/// Repeatable values between -1 and 1.
pub fn noise(seed: usize, index: usize) -> f32 {
    let bits = xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed as u64);
    (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
}

pub fn matrix(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f32 + Sync) -> Matrix {
    WORKSPACE.matrix_from_rows(rows, columns, |row, out| {
        out.iter_mut()
            .enumerate()
            .for_each(|(column, out)| *out = value(row, column));
    })
}

pub fn random(seed: usize, rows: usize, columns: usize) -> Matrix {
    matrix(rows, columns, |row, column| {
        noise(seed, row * columns + column)
    })
}

pub fn exact_dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    let available = Kernel::available();
    let names: &[&str] = if ARCH == "x86_64" {
        &["avx512-vnni", "avx512", "avx-vnni", "avx2"]
    } else {
        &["i8mm", "dotprod", "neon"]
    };
    for &name in names {
        if available.iter().all(|kernel| kernel.name() != name) {
            // The harness would capture `eprintln!`, and `.ci/run` collects these lines.
            let notice = format!("\nSKIPPED kernel {name} on {ARCH}: this CPU cannot run it\n");
            std::io::stderr().write_all(notice.as_bytes()).unwrap();
        }
    }
    // An emulator has time only for the kernels that need it.
    let chosen: Vec<_> = match std::env::var("LIM_TEST_KERNELS") {
        Ok(list) => list
            .split(',')
            .map(|name| Kernel::named(Some(name)).unwrap())
            .collect(),
        Err(_) => available
            .into_iter()
            .chain(TWINS)
            .chain(OTHER_SHAPES)
            .collect(),
    };
    chosen.into_iter()
}

impl Weights for &Matrix {
    fn name(&self) -> &str {
        "weights"
    }

    fn decode(&self, row: usize, out: &mut [f32]) {
        out.copy_from_slice(self.row(row));
    }
}

/// Tells apart what `==` would not, such as the two zeros.
pub fn assert_same_bits(a: &Matrix, b: &Matrix, case: &str) {
    assert_eq!((a.rows(), a.columns()), (b.rows(), b.columns()));
    for row in 0..a.rows() {
        let a: &[u32] = bytemuck::cast_slice(a.row(row));
        let b: &[u32] = bytemuck::cast_slice(b.row(row));
        assert!(a == b, "{case}, row {row}");
    }
}

pub fn blocks(rows: usize, block_len: usize) -> Vec<Range<usize>> {
    (0..rows)
        .step_by(block_len)
        .map(|row| row..rows.min(row + block_len))
        .collect()
}

pub fn operand(values: Matrix, arithmetic: Arithmetic) -> Result<Operand, usize> {
    let blocks = blocks(values.rows(), SQUARES_BLOCK);
    Operand::new(
        Compute {
            arithmetic,
            ..compute(fastest())
        },
        values,
        &blocks,
        &|_, _| {},
    )
}

/// Sends `inputs` to the first rows of the result, with a weight of a half.
pub fn routes(inputs: Range<usize>) -> Vec<Route> {
    inputs
        .zip(0..)
        .map(|(input, output)| Route {
            input: input as u32,
            output,
            weight: 0.5,
        })
        .collect()
}

pub fn part<'a>(weights: &'a Matrix, routes: &'a [Route]) -> Part<'a> {
    Part {
        weights: Box::new(weights),
        up: None,
        routes: routes.into(),
        columns: 0..weights.rows(),
        is_exact: false,
    }
}

/// Multiplies all rows into a result that starts as ones.
pub fn multiply(
    kernel: Kernel,
    operand: &Operand,
    weights: (&Matrix, Option<&Matrix>),
    finish: Finish,
) -> Result<Matrix, ProductError> {
    multiply_and_tell(compute(kernel), operand, weights, finish).map(|(result, _)| result)
}

/// Also tells whether the product took Strassen's scheme.
pub fn multiply_and_tell(
    compute: Compute,
    operand: &Operand,
    (weights, up): (&Matrix, Option<&Matrix>),
    finish: Finish,
) -> Result<(Matrix, bool), ProductError> {
    let rows = operand.values().rows();
    let routes = routes(0..rows);
    let parts = [Part {
        up: up.map(|up| Box::new(up) as _),
        ..part(weights, &routes)
    }];
    let mut result = matrix(rows, weights.rows(), |_, _| 1.0);
    let product = Product {
        compute,
        operand,
        parts: &parts,
        finish,
    };
    product.run(&mut result)?;
    let took_strassen = !product.strassen_groups().is_empty();
    Ok((result, took_strassen))
}

pub fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .unwrap()
        .install(work)
}

pub struct RandomHeads;

impl RandomHeads {
    pub fn vector(kind: usize, row: usize, head: usize, len: usize) -> Vec<f32> {
        (0..len)
            .map(|index| noise(kind + 3 * head, row * len + index))
            .collect()
    }
}

impl HeadSource for RandomHeads {
    fn query(&self, row: usize, _: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(&Self::vector(0, row, head, out.len()));
    }

    fn key(&self, row: usize, _: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(&Self::vector(1, row, head, out.len()));
    }

    fn value(&self, row: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(&Self::vector(2, row, head, out.len()));
    }
}

pub fn causal_attention(key_len: usize, value_len: usize) -> AttentionShape<'static> {
    AttentionShape {
        heads: 4,
        kv_heads: 2,
        key_len,
        value_len,
        is_causal: true,
        window: None,
        score_cap: None,
        piece_len: None,
        slopes: None,
        sinks: None,
    }
}
