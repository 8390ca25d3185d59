//! Every type, on random blocks. Other tests hold the decoders, which judge here, to llama.cpp's.

use std::sync::atomic::AtomicBool;
use std::sync::{LazyLock, Mutex};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::*;
use crate::kernels::{Arithmetic, Compute, Kernel, Triangle, Workspace, math};
use crate::quant::{Codebook, GRID_RUN, GgmlType, Levels, MINUS, PointGrid, SCALE_GROUP};

const WIDTH: usize = 256;
/// The second panel is not full.
const ROWS: usize = 70;

struct RandomMatrix {
    codebook: Codebook,
    base: Vec<Vec<f32>>,
    stored: Vec<Vec<u8>>,
    written: Mutex<Vec<Vec<u8>>>,
}

fn compute() -> Compute<'static> {
    static WORKSPACE: LazyLock<Workspace> = LazyLock::new(Workspace::default);
    static NEVER: AtomicBool = AtomicBool::new(false);
    Compute {
        kernel: Kernel::available()[0],
        arithmetic: Arithmetic::I16,
        workspace: &WORKSPACE,
        stop: &NEVER,
    }
}

fn bits(seed: usize, index: usize) -> u64 {
    xxh3_64_with_seed(&index.to_le_bytes(), seed as u64)
}

fn noise(seed: usize, index: usize) -> f32 {
    (bits(seed, index) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

fn refinable_types() -> Vec<GgmlType> {
    let types: Vec<_> = Codebook::types().collect();
    assert_eq!(types.len(), 16);
    types
}

fn decoded(codebook: Codebook, bytes: &[u8], len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len];
    codebook.decode(bytes, &mut values);
    values
}

impl RandomMatrix {
    /// The base's weights lie around those that are stored, `spread` times their own size apart.
    fn new(ty: GgmlType, spread: f32) -> Self {
        let codebook = Codebook::of(ty).unwrap();
        let all_blocks = (0..)
            .map(|seed| Vec::from_iter((0..ty.block_bytes()).map(|index| bits(seed, index) as u8)));
        let mut blocks = all_blocks.filter(|block| {
            let values = decoded(codebook, block, ty.block_len());
            let mean = math::sum(&values) / values.len() as f32;
            let size = (math::sum_of_squares(&values) / values.len() as f32).sqrt();
            (0.5..2.0).contains(&size) && mean.abs() < 0.8 * size
        });
        let stored: Vec<Vec<u8>> = (0..ROWS)
            .map(|_| {
                blocks
                    .by_ref()
                    .take(WIDTH / ty.block_len())
                    .flatten()
                    .collect()
            })
            .collect();
        let mut base: Vec<_> = stored
            .iter()
            .map(|row| decoded(codebook, row, WIDTH))
            .collect();
        for (index, value) in base.iter_mut().flatten().enumerate() {
            *value *= 1.0 + spread * noise(1, index);
        }
        Self {
            codebook,
            base,
            written: Mutex::new(vec![vec![]; ROWS]),
            stored,
        }
    }

    fn refine(&self, inputs: &InputStatistics) -> Outcome {
        self.refine_with(compute(), inputs)
    }

    fn refine_with(&self, compute: Compute, inputs: &InputStatistics) -> Outcome {
        let has_misses = inputs.held_out.columns() > WIDTH;
        let task = MatrixTask {
            matrix: self,
            dampings: if has_misses {
                &DAMPINGS[2..]
            } else {
                &DAMPINGS
            },
            rescales: has_misses,
        };
        refine_matrices(compute, inputs, &[task])[0].1
    }

    fn written(&self) -> Vec<Vec<u8>> {
        self.written.lock().unwrap().clone()
    }

    /// Gives Σ (input · error)² for these rows of bytes.
    fn energy(&self, rows: &[Vec<u8>], inputs: &InputStatistics) -> f64 {
        let mut total = 0.0;
        for (row, base) in rows.iter().zip(&self.base) {
            let mut errors = decoded(self.codebook, row, WIDTH);
            math::add_scaled(&mut errors, base, -1.0);
            for input in 0..inputs.held_out.rows() {
                total += f64::from(math::dot(&errors, inputs.held_out.row(input))).powi(2);
            }
        }
        total
    }
}

impl QuantizedMatrix for RandomMatrix {
    fn codebook(&self) -> Codebook {
        self.codebook
    }

    fn rows(&self) -> usize {
        ROWS
    }

    fn read_base(&self, row: usize, values: &mut [f32]) {
        values.copy_from_slice(&self.base[row]);
    }

    fn read_stored(&self, row: usize) -> Vec<u8> {
        self.stored[row].clone()
    }

    fn write(&self, first_row: usize, bytes: &[u8]) {
        for (row, bytes) in (first_row..).zip(bytes.chunks(self.stored[0].len())) {
            self.written.lock().unwrap()[row] = bytes.to_vec();
        }
    }
}

/// Most of each input lies in eight directions, which `seed` chooses.
fn correlated(seed: usize) -> impl Fn(usize, &mut [f32]) + Sync {
    move |row, out| {
        for (column, value) in out.iter_mut().enumerate() {
            let shared = (0..8)
                .map(|direction| noise(100 + direction, row) * noise(seed + direction, column));
            *value = shared.sum::<f32>() + 0.2 * noise(2, row * WIDTH + column);
        }
    }
}

fn statistics(fitted_seed: usize, held_out_seed: usize) -> InputStatistics {
    statistics_with(compute(), fitted_seed, held_out_seed)
}

fn statistics_with(compute: Compute, fitted_seed: usize, held_out_seed: usize) -> InputStatistics {
    let mut hessian = HessianSum::new(compute.workspace, WIDTH, 0);
    hessian.add(compute, 700, &correlated(fitted_seed));
    let mut held_out = HeldOutSet::new(compute.workspace, WIDTH, 100, 100);
    held_out.add(100, &|row, out| correlated(held_out_seed)(700 + row, out));
    InputStatistics::new(compute, hessian, held_out)
}

/// With these inputs no column can make up for another, and all errors count the same.
fn independent_inputs() -> InputStatistics {
    let workspace = compute().workspace;
    let unit = |place: usize, row: &mut [f32]| {
        row.fill(0.0);
        row[place] = 1.0;
    };
    InputStatistics {
        hessian: Triangle::from_rows(workspace, WIDTH, |_, row| unit(0, row)),
        rows: WIDTH,
        held_out: workspace.matrix_from_rows(WIDTH, WIDTH, unit),
    }
}

/// Tries every point with every pattern of signs that the grid allows.
fn least_error_on_grid(grid: PointGrid, step: f32, run: &[f32]) -> f32 {
    // The least error so far with an even number of negative values, and with an odd one.
    let mut least = [0.0, f32::INFINITY];
    for values in run.chunks(grid.point_len) {
        let mut next = [f32::INFINITY; 2];
        for point in grid.coordinates.chunks(grid.point_len) {
            let mut with_point = least;
            for (value, &coordinate) in values.iter().zip(point) {
                let [plus, minus] =
                    [step, -step].map(|step| (value - step * f32::from(coordinate)).powi(2));
                let [even, odd] = with_point;
                with_point = [
                    (even + plus).min(odd + minus),
                    (odd + plus).min(even + minus),
                ];
            }
            next = [next[0].min(with_point[0]), next[1].min(with_point[1])];
        }
        least = next;
    }
    if grid.has_even_signs {
        least[0]
    } else {
        least[0].min(least[1])
    }
}

fn least_error(matrix: &RandomMatrix, row: usize) -> f32 {
    let Codebook { levels, .. } = matrix.codebook;
    let base = &matrix.base[row];
    let mut bytes = matrix.stored[row].clone();
    let top = match levels {
        Levels::Even { top } => top,
        Levels::Uneven(_) => 15,
        Levels::Grid(grid) => {
            let scales = matrix.codebook.scales(&bytes, WIDTH);
            let runs = base.chunks(GRID_RUN).enumerate();
            return runs
                .map(|(index, run)| {
                    least_error_on_grid(grid, scales[index * GRID_RUN / SCALE_GROUP].step, run)
                })
                .sum();
        }
    };
    let mut least = [f32::INFINITY; WIDTH];
    for code in 0..=top {
        matrix.codebook.encode(&[code; WIDTH], &mut bytes);
        for ((least, value), base) in least
            .iter_mut()
            .zip(decoded(matrix.codebook, &bytes, WIDTH))
            .zip(base)
        {
            *least = least.min((value - base).powi(2));
        }
    }
    math::sum(&least)
}

#[test]
fn written_codes_decode_to_their_levels_on_the_old_scales() {
    for ty in refinable_types() {
        let RandomMatrix {
            codebook, stored, ..
        } = RandomMatrix::new(ty, 0.0);
        let code_and_level = |column: usize| match codebook.levels {
            Levels::Even { top } => {
                let code = bits(3, column) as u16 & top;
                (code, f32::from(code))
            }
            Levels::Uneven(levels) => (
                bits(3, column) as u16 % 16,
                levels[bits(3, column) as usize % 16],
            ),
            Levels::Grid(PointGrid {
                coordinates,
                point_len,
                ..
            }) => {
                let point = bits(3, column / point_len) as usize % (coordinates.len() / point_len);
                let level = f32::from(coordinates[point * point_len + column % point_len]);
                // Signs come in pairs, so their number is even.
                let is_negative = noise(4, column / GRID_RUN * 4 + column % 4) < 0.0;
                if is_negative {
                    (point as u16 | MINUS, -level)
                } else {
                    (point as u16, level)
                }
            }
        };
        let (codes, levels): (Vec<_>, Vec<_>) = (0..WIDTH).map(code_and_level).unzip();
        for mut row in stored {
            let scales = codebook.scales(&row, WIDTH);
            codebook.encode(&codes, &mut row);
            for (column, value) in decoded(codebook, &row, WIDTH).into_iter().enumerate() {
                let scale = scales[column / SCALE_GROUP];
                assert!(
                    (value - scale.origin - scale.step * levels[column]).abs() < 1e-5,
                    "{ty}, column {column}"
                );
            }
        }
    }
}

#[test]
fn without_correlation_the_nearest_codes_are_chosen() {
    for ty in refinable_types() {
        let matrix = RandomMatrix::new(ty, 1.5);
        assert_eq!(
            matrix.refine(&independent_inputs()).refined_rows,
            ROWS,
            "{ty}"
        );
        for row in [0, 17, ROWS - 1] {
            let mut errors = decoded(matrix.codebook, &matrix.written()[row], WIDTH);
            math::add_scaled(&mut errors, &matrix.base[row], -1.0);
            let ratio = math::sum_of_squares(&errors) / least_error(&matrix, row);
            assert!((ratio - 1.0).abs() < 1e-4, "{ty}, row {row}: {ratio}");
        }
    }
}

#[test]
fn feedback_halves_the_error_of_the_nearest_codes_and_the_outcome_is_true() {
    let inputs = statistics(10, 10);
    for ty in refinable_types() {
        let mut matrix = RandomMatrix::new(ty, 0.4);
        matrix.refine(&independent_inputs());
        matrix.stored = matrix.written();
        let outcome = matrix.refine(&inputs);
        let [before, after] =
            [&matrix.stored, &matrix.written()].map(|rows| matrix.energy(rows, &inputs));
        assert!(after < 0.5 * before, "{ty}: {after} of {before}");
        let zeros = vec![vec![0; matrix.stored[0].len()]; ROWS];
        for (said, found) in [
            (outcome.before, before),
            (outcome.after, after),
            (outcome.signal, matrix.energy(&zeros, &inputs)),
        ] {
            assert!((said / found - 1.0).abs() < 1e-3, "{ty}: {outcome:?}");
        }
    }
}

#[test]
fn in_f32_no_step_of_refining_multiplies_integers() {
    let compute = Compute {
        kernel: compute().kernel.floats_only(),
        arithmetic: Arithmetic::F32,
        ..compute()
    };
    let inputs = statistics_with(compute, 10, 10);
    for ty in [GgmlType::Q4_K, GgmlType::IQ3_S] {
        let outcome = RandomMatrix::new(ty, 0.4).refine_with(compute, &inputs);
        assert_eq!(outcome.refined_rows, ROWS, "{ty}");
    }
}

#[test]
fn a_hessian_stays_within_its_bytes_in_every_arithmetic() {
    for arithmetic in Arithmetic::ALL {
        let workspace = &Workspace::default();
        let compute = Compute {
            arithmetic,
            workspace,
            ..compute()
        };
        HessianSum::new(workspace, WIDTH, 0).add(compute, 700, &correlated(10));
        assert!(workspace.high_water_mark() <= HessianSum::bytes(WIDTH));
    }
}

#[test]
fn rows_keep_their_codes_if_the_held_out_inputs_are_of_another_kind() {
    let mut matrix = RandomMatrix::new(GgmlType::Q4_K, 0.4);
    matrix.refine(&statistics(10, 10));
    matrix.stored = matrix.written();
    let outcome = matrix.refine(&statistics(50, 10));
    assert_eq!((outcome.refined_rows, outcome.after), (0, outcome.before));
    assert!(matrix.written() == matrix.stored);
}

#[test]
fn inputs_that_are_all_zero_change_nothing() {
    let matrix = RandomMatrix::new(GgmlType::IQ3_S, 0.4);
    let mut inputs = independent_inputs();
    inputs.hessian.update(|_, row| row.fill(0.0));
    assert_eq!(matrix.refine(&inputs).refined_rows, 0);
    assert!(matrix.written() == matrix.stored);
}

#[test]
fn batches_change_neither_the_hessian_nor_the_held_out_sample() {
    let in_batches_of = |len: usize| {
        let mut hessian = HessianSum::new(compute().workspace, WIDTH, 0);
        let mut held_out = HeldOutSet::new(compute().workspace, WIDTH, 600, 100);
        for first in (0..600).step_by(len) {
            let write_row = |row: usize, out: &mut [f32]| correlated(10)(first + row, out);
            hessian.add(compute(), len, &write_row);
            held_out.add(len, &write_row);
        }
        let InputStatistics {
            hessian, held_out, ..
        } = InputStatistics::new(compute(), hessian, held_out);
        let mut values: Vec<f32> = (0..WIDTH)
            .flat_map(|row| hessian.row(row).to_vec())
            .collect();
        values.extend((0..100).flat_map(|row| held_out.row(row)));
        values
    };
    assert!(in_batches_of(600) == in_batches_of(5) && in_batches_of(600) == in_batches_of(200));
}

#[test]
fn a_prior_counts_as_so_many_rows_whatever_its_own_size() {
    let mut inputs = independent_inputs();
    let prior = Triangle::from_rows(compute().workspace, WIDTH, |_, row| row.fill(1000.0));
    inputs.blend(&prior, WIDTH / 4);
    assert_eq!(inputs.hessian.row(5)[..2], [1.25, 0.25]);
}

/// Close to normal, as trained weights are.
fn bell(row: usize, values: &mut [f32]) {
    for (column, value) in values.iter_mut().enumerate() {
        *value = (0..8)
            .map(|part| noise(10 + part, row * WIDTH + column))
            .sum::<f32>()
            * 0.01;
    }
}

/// Quantizes a panel of rows, and gives their values and the error that was reported.
fn plainly(ty: GgmlType, importance: &[f32], read: &dyn Fn(usize, &mut [f32])) -> (Vec<f32>, f64) {
    let codebook = Codebook::of(ty).unwrap();
    let (bytes, error) = quantize_plainly(compute().workspace, codebook, importance, 50, read);
    (decoded(codebook, &bytes, 50 * WIDTH), error)
}

fn writable_types() -> Vec<GgmlType> {
    [refinable_types(), vec![GgmlType::Q8_0]].concat()
}

#[test]
fn plain_rounding_decodes_to_the_error_that_it_reports_and_that_its_bits_allow() {
    let mut weights = vec![0.0; 50 * WIDTH];
    weights
        .chunks_mut(WIDTH)
        .enumerate()
        .for_each(|(row, values)| bell(row, values));
    for ty in writable_types() {
        let (mut errors, reported) = plainly(ty, &[1.0; WIDTH], &bell);
        math::add_scaled(&mut errors, &weights, -1.0);
        let error = math::sum_of_squares(&errors);
        assert!((reported / f64::from(error) - 1.0).abs() < 1e-3, "{ty}");
        // Shannon's bound for a normal variable is 4^-bits. Scales take up to a bit, which quadruples that.
        let bound = 0.25_f32.powf(8.0 * ty.block_bytes() as f32 / ty.block_len() as f32);
        let excess = error / math::sum_of_squares(&weights) / bound;
        assert!((1.0..6.0).contains(&excess), "{ty}: {excess}");
    }
}

#[test]
fn plain_rounding_spares_important_columns() {
    let importance: Vec<_> = (0..WIDTH)
        .map(|column| if column % 32 == 3 { 1e3 } else { 1.0 })
        .collect();
    for ty in writable_types() {
        let [even, weighted] = [&[1.0; WIDTH][..], &importance].map(|it| plainly(ty, it, &bell).1);
        assert!(weighted < 0.5 * even, "{ty}: {weighted} against {even}");
    }
}

#[test]
fn plain_rounding_keeps_zeros_and_stays_finite() {
    for ty in writable_types() {
        let (zeros, _) = plainly(ty, &[0.0; WIDTH], &|_, values| values.fill(0.0));
        assert!(zeros.iter().all(|&value| value == 0.0), "{ty}");
        for size in [1e-30, -0.5, 0.5, 1e9] {
            let (values, _) = plainly(ty, &[1.0; WIDTH], &|_, values| values.fill(size));
            assert!(values.iter().all(|value| value.is_finite()), "{ty}");
            // A grid has few points whose coordinates are all equal, and the trials do not aim at them.
            if size.abs() == 0.5 && Codebook::of(ty).unwrap().run_len() == 1 {
                assert!((values[7] / size - 1.0).abs() < 0.01, "{ty}: {}", values[7]);
            }
        }
    }
}

/// Gives the weights after following misses that are `miss` of each input, less those before.
fn moves_for(miss: impl Fn(usize, &[f32], usize) -> f32 + Sync) -> Vec<Vec<f32>> {
    let write_row = |row: usize, out: &mut [f32]| {
        let (input, misses) = out.split_at_mut(WIDTH);
        bell(row, input);
        (0..)
            .zip(misses)
            .for_each(|(output, value)| *value = miss(row, input, output));
    };
    let mut hessian = HessianSum::new(compute().workspace, WIDTH, ROWS);
    hessian.add(compute(), 3000, &write_row);
    let mut held_out = HeldOutSet::new(compute().workspace, WIDTH + ROWS, 300, 300);
    held_out.add(300, &|row, out| write_row(3000 + row, out));
    let matrix = RandomMatrix::new(GgmlType::Q8_0, 0.0);
    matrix.refine(&InputStatistics::new(compute(), hessian, held_out));
    let moves = matrix
        .written()
        .into_iter()
        .zip(&matrix.base)
        .map(|(bytes, base)| {
            let mut moves = decoded(matrix.codebook, &bytes, WIDTH);
            math::add_scaled(&mut moves, base, -1.0);
            moves
        });
    moves.collect()
}

#[test]
fn weights_follow_misses_that_their_inputs_explain_and_no_others() {
    for (output, moves) in moves_for(|_, input, output| input[3 * output])
        .iter()
        .enumerate()
    {
        // The damping holds back a part.
        let own = moves[3 * output];
        assert!(
            (0.5..1.0).contains(&own) && math::sum_of_squares(moves) < 1.2 * own * own,
            "{own}"
        );
    }
    let by_chance = moves_for(|row, _, output| 0.03 * noise(7, row * ROWS + output));
    assert!(
        by_chance
            .iter()
            .all(|moves| math::sum_of_squares(moves) < 0.01)
    );
}
