//! The workspace's count, and the bounds that memory plans are built from.

use super::support::{
    RandomHeads, blocks, causal_attention, compute, fastest, fastest_with_strassen, matrix,
    multiply_and_tell, noise, on_threads, random,
};
use crate::kernels::tile::plain::OTHER_SHAPES;
use crate::kernels::workspace::Buffer;
use crate::kernels::*;

const SLACK: usize = Workspace::MATRIX_SLACK_BYTES;

fn counted(kernel: Kernel, workspace: &Workspace) -> Compute<'_> {
    Compute {
        workspace,
        ..compute(kernel)
    }
}

#[test]
fn the_mark_counts_what_was_in_use_at_once() {
    let workspace = Workspace::default();
    assert_eq!(workspace.high_water_mark(), 0);
    let first = workspace.matrix::<f32>(64, 16);
    let second = workspace.matrix_with_capacity::<i16>(1, 32, 128);
    assert_eq!(workspace.high_water_mark(), 3 * 4096);
    drop((first, second));

    // Both buffers are idle now, and neither has the size of the next.
    let third = workspace.matrix::<u8>(256, 64);
    assert_eq!(workspace.high_water_mark(), 4 * 4096);
    drop(workspace);
    assert_eq!(third.row(255).len(), 64);
}

#[test]
fn a_matrix_stays_within_its_row_bytes() {
    for rows in [0, 1, 33, 1000, 4097] {
        for columns in [0, 1, 127, 128, 576, 4096] {
            let workspace = Workspace::default();
            workspace.matrix::<i16>(rows, columns);
            let bound = rows * Matrix::<i16>::row_bytes(columns);
            let slack = if bound < 68 << 10 { SLACK } else { 0 };
            assert!(
                workspace.high_water_mark() <= bound + slack,
                "{rows} x {columns}"
            );
        }
    }
}

/// Row 1 has an outlier, so that a product needs a panel in each arithmetic.
fn spiked_operand(compute: Compute, rows: usize, width: usize) -> Operand {
    let values = compute.workspace.matrix_from_rows(rows, width, |row, out| {
        for (column, out) in out.iter_mut().enumerate() {
            *out = if (row, column) == (1, 0) {
                1e6
            } else {
                noise(row, column)
            };
        }
    });
    Operand::new(compute, values, &blocks(rows, 16), &|_, _| {}).unwrap()
}

#[test]
fn an_operand_stays_within_its_row_bytes() {
    for arithmetic in Arithmetic::ALL {
        for (rows, width) in [(16, 1), (48, 37), (512, 255), (1040, 576), (272, 2048)] {
            let workspace = Workspace::default();
            spiked_operand(
                Compute {
                    arithmetic,
                    ..counted(fastest(), &workspace)
                },
                rows,
                width,
            );
            // Its values, words, steps and squares are a matrix each.
            let bound = rows * Operand::row_bytes(width) + 4 * SLACK;
            assert!(workspace.high_water_mark() <= bound, "{rows} x {width}");
        }
    }
}

#[test]
fn a_plain_product_stays_within_its_thread_bytes() {
    for kernel in [fastest()].into_iter().chain(OTHER_SHAPES) {
        for (threads, width) in [(1, 1), (3, 577), (1, 5001), (2, 2048)] {
            let operand = spiked_operand(compute(kernel), 4, width);
            let weights = random(1, 300, width);
            let workspace = Workspace::default();
            let compute = counted(kernel, &workspace);
            let product = || multiply_and_tell(compute, &operand, (&weights, None), Finish::Store);
            on_threads(threads, product).unwrap();
            let used = workspace.high_water_mark();
            assert!(
                used > 0 && used <= Product::thread_bytes(width).in_workspace(threads),
                "{width}"
            );
        }
    }
}

#[test]
fn strassen_stays_within_the_bounds_and_needs_most_of_them() {
    for (rows, width) in [(528, 1024), (512, 4100)] {
        let weights = matrix(512, width, |row, column| noise(row + 600, column));
        let workspace = Workspace::default();
        let compute = counted(fastest_with_strassen(), &workspace);
        let operand = spiked_operand(compute, rows, width);
        let product = || multiply_and_tell(compute, &operand, (&weights, None), Finish::Store);
        let (_, took_strassen) = on_threads(1, product).unwrap();
        assert!(took_strassen);
        let bound = rows * Operand::row_bytes(width) + Product::thread_bytes(width).buffer;
        let used = workspace.high_water_mark();
        assert!((bound * 4 / 5..=bound).contains(&used), "{used} of {bound}");
    }
}

#[test]
fn attention_stays_within_its_thread_bytes() {
    for kernel in [fastest()].into_iter().chain(OTHER_SHAPES) {
        for (threads, len, head_len) in [(1, 1, 1), (3, 33, 17), (1, 200, 128)] {
            let shape = causal_attention(head_len, head_len);
            let sequences = [0..len, len..len + 1];
            let workspace = Workspace::default();
            let compute = counted(kernel, &workspace);
            on_threads(threads, || {
                shape.run(compute, &sequences, &RandomHeads, HeadLayout::SideBySide)
            });
            let result = (len + 1) * Matrix::<f32>::row_bytes(shape.heads * head_len) + SLACK;
            let bound = result + shape.thread_bytes(len).in_workspace(threads);
            assert!(workspace.high_water_mark() <= bound, "{len} x {head_len}");
        }
    }
}

#[test]
fn only_some_of_many_threads_get_large_buffers() {
    for (threads, mib, expected) in [(192, 8, 192), (192, 20, 81), (64, 40, 32), (16, 40, 16)] {
        let words = (mib << 20) / size_of::<u32>();
        let workspace = Workspace::default();
        let take = || workspace.worker_buffers(words, 1000).len();
        assert_eq!(parallel::trace(threads, Box::new(drop), take), expected);
        let bytes = ThreadBytes {
            buffer: Buffer::<u32>::bytes(words),
            scratch: 0,
        };
        assert!(workspace.high_water_mark() <= bytes.in_workspace(threads));
    }
}
