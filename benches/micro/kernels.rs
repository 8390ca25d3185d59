//! The bare inner loop beside whole products, and the two mixers, all on one thread.
//!
//! Items are operations (two per multiply-add), so the rates can be compared.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;

use divan::Bencher;
use divan::counter::ItemsCount;
use lim_imatrix::kernels::*;

use crate::bare_loop;

static WORKSPACE: LazyLock<Workspace> = LazyLock::new(Workspace::default);
static NEVER: AtomicBool = AtomicBool::new(false);

fn noise(index: usize) -> f32 {
    (index as u32).wrapping_mul(0x9E37_79B9) as i32 as f32 / 2e9
}

fn random(rows: usize, columns: usize) -> Matrix {
    WORKSPACE.matrix_from_rows(rows, columns, |row, out| {
        out.iter_mut()
            .enumerate()
            .for_each(|(column, value)| *value = noise(row * columns + column));
    })
}

fn on_one_thread<T: Send>(
    bencher: Bencher,
    multiply_adds: usize,
    mut work: impl FnMut() -> T + Send,
) {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    bencher
        .counter(ItemsCount::new(2 * multiply_adds))
        .bench_local(|| pool.install(&mut work));
}

fn compute() -> Compute<'static> {
    Compute {
        kernel: Kernel::select(None).unwrap(),
        arithmetic: Arithmetic::I16,
        workspace: &WORKSPACE,
        stop: &NEVER,
    }
}

#[divan::bench(args = Arithmetic::ALL, sample_count = 20)]
fn bare_inner_loop(bencher: Bencher, arithmetic: Arithmetic) {
    let kernel = compute().kernel;
    on_one_thread(
        bencher,
        bare_loop::multiply_adds(kernel, arithmetic),
        bare_loop::prepare(kernel, arithmetic),
    );
}

struct Bf16Weights {
    values: Vec<u16>, // (rows, width)
    width: usize,
}

impl Weights for Bf16Weights {
    fn name(&self) -> &str {
        "weights"
    }

    fn decode(&self, row: usize, out: &mut [f32]) {
        for (out, &bits) in out.iter_mut().zip(&self.values[row * self.width..]) {
            *out = f32::from_bits(u32::from(bits) << 16);
        }
    }
}

/// The arguments are tokens, inputs and outputs. Decoding and packing the weights is included.
#[divan::bench(args = [(2048, 576, 1536), (2048, 2048, 2048), (2048, 2048, 8192), (2048, 8192, 2048), (256, 7168, 2048)], sample_count = 10)]
fn product(bencher: Bencher, (rows, width, columns): (usize, usize, usize)) {
    let values = (0..width * columns)
        .map(|index| (noise(index).to_bits() >> 16) as u16)
        .collect();
    let weights = Bf16Weights { values, width };
    let blocks: Vec<_> = (0..rows)
        .step_by(SQUARES_BLOCK)
        .map(|row| row..row + SQUARES_BLOCK)
        .collect();
    let compute = compute();
    let operand = Operand::new(compute, random(rows, width), &blocks, &|_, _| {}).unwrap();
    let routes: Vec<_> = (0..rows as u32)
        .map(|row| Route {
            input: row,
            output: row,
            weight: 1.0,
        })
        .collect();
    let parts = [Part {
        weights: Box::new(weights),
        up: None,
        routes: routes.into(),
        columns: 0..columns,
        is_exact: false,
    }];
    let product = Product {
        compute,
        operand: &operand,
        parts: &parts,
        finish: Finish::Store,
    };
    let mut result = WORKSPACE.matrix(rows, columns);
    on_one_thread(bencher, rows * width * columns, || {
        product.run(&mut result).unwrap()
    });
}

/// Every head has the same vectors, so that making them costs little.
struct SameHeads(Matrix);

impl HeadSource for SameHeads {
    fn query(&self, row: usize, _: usize, _: usize, out: &mut [f32]) {
        self.value(row, 0, out);
        math::scale(out, 0.1);
    }

    fn key(&self, row: usize, _: usize, _: usize, out: &mut [f32]) {
        self.value(row, 0, out);
    }

    fn value(&self, row: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.0.row(row)[..out.len()]);
    }
}

/// The arguments are tokens, KV heads for 16 heads, and the lengths of keys and values.
#[divan::bench(args = [(512, 16, 64, 64), (512, 4, 128, 128), (512, 1, 576, 512), (4096, 4, 128, 128)], sample_count = 10)]
fn attention(bencher: Bencher, (len, kv_heads, key_len, value_len): (usize, usize, usize, usize)) {
    let shape = AttentionShape {
        heads: 16,
        kv_heads,
        key_len,
        value_len,
        is_causal: true,
        window: None,
        score_cap: None,
        piece_len: None,
        slopes: None,
        sinks: None,
    };
    let heads = SameHeads(random(len, key_len));
    let compute = compute();
    let sequence = 0..len;
    on_one_thread(bencher, 16 * len * len / 2 * (key_len + value_len), || {
        shape.run(
            compute,
            std::slice::from_ref(&sequence),
            &heads,
            HeadLayout::SideBySide,
        )
    });
}

#[divan::bench(sample_count = 10)]
fn delta_rule(bencher: Bencher) {
    let compute = compute();
    let sequence = 0..512;
    let mut vectors = random(512, 3 * 128); // (tokens, query + key + value)
    vectors.update(sequence.clone(), |_, row| math::scale(row, 0.1));
    let step = |row, _| {
        let [query, key, value] = [0, 1, 2].map(|part| &vectors.row(row)[part * 128..][..128]);
        DeltaStep {
            query,
            key,
            value,
            decay: 0.9,
            beta: 0.5,
        }
    };
    let rule = DeltaRule {
        heads: 32,
        head_len: 128,
    };
    on_one_thread(bencher, 512 * 32 * 3 * 128 * 128, || {
        rule.run(compute, std::slice::from_ref(&sequence), step)
    });
}
