//! Divides attention into tasks, packs their keys and values, and takes the queries through them.

use std::ops::Range;

use super::block::{BlockRows, PackedHead, PackedStrips, QUERY_BLOCK, QueryBlock};
use super::{AttentionShape, HeadLayout, HeadSource, PooledKeys};
use crate::kernels::matrix::stride_for;
use crate::kernels::shared::{SharedRows, ascending};
use crate::kernels::tile::{MAX_STRIP_WIDTH, strip_lines};
use crate::kernels::workspace::Buffer;
use crate::kernels::{Arithmetic, Compute, Matrix, Scratch, ThreadBytes, math, parallel};

/// Tokens whose values one task packs.
const TASK_VALUES: usize = 128;

impl AttentionShape<'_> {
    /// The most memory that a thread takes for sequences of `len` tokens, in any kernel.
    pub fn thread_bytes(&self, len: usize) -> ThreadBytes {
        let keys = self.packed_keys_len(len, MAX_STRIP_WIDTH);
        let values = self.packed_values_len(len, MAX_STRIP_WIDTH);
        let query_stride = stride_for::<f32>(self.key_len);
        let staged_keys = MAX_STRIP_WIDTH * query_stride;
        let queries = QUERY_BLOCK * query_stride;
        let scores = QUERY_BLOCK * sums_stride(len, MAX_STRIP_WIDTH);
        let mixed = QUERY_BLOCK * sums_stride(self.value_len, MAX_STRIP_WIDTH);
        ThreadBytes {
            buffer: Buffer::<u32>::bytes(keys + values),
            scratch: (staged_keys + queries + scores + mixed) * size_of::<f32>(),
        }
    }

    /// The same bound for [`Self::run_with_pools`].
    pub fn thread_bytes_with_pools(&self, len: usize, pool_len: usize) -> ThreadBytes {
        let tokens = self.thread_bytes(len);
        let pools = self.thread_bytes(len / pool_len);
        ThreadBytes {
            buffer: tokens.buffer + pools.buffer,
            scratch: tokens.scratch + pools.scratch,
        }
    }

    /// `sequences` are consecutive ranges of rows from 0. The result is `None` after a stop.
    pub fn run(
        &self,
        compute: Compute,
        sequences: &[Range<usize>],
        source: &impl HeadSource,
        layout: HeadLayout,
    ) -> Option<Matrix> {
        self.run_with_pools(compute, sequences, source, None, layout)
    }

    /// [`Self::run`] with one softmax over the tokens and the pools that a query sees.
    pub fn run_with_pools(
        &self,
        compute: Compute,
        sequences: &[Range<usize>],
        source: &impl HeadSource,
        pools: Option<PooledKeys>,
        layout: HeadLayout,
    ) -> Option<Matrix> {
        assert!(ascending(sequences) && self.heads.is_multiple_of(self.kv_heads));
        let rows = sequences.last().map_or(0, |last| last.end);
        let mut result = match layout {
            HeadLayout::SideBySide => compute.workspace.matrix(rows, self.heads * self.value_len),
            HeadLayout::Stacked => compute.workspace.matrix(self.heads * rows, self.value_len),
        };
        let run = AttentionRun {
            shape: self,
            compute,
            sequences,
            source,
            pools,
            layout,
            rows,
            result: SharedRows::new(&mut result),
        };
        run.run_tasks();
        (!compute.is_stopped()).then_some(result)
    }

    fn packed_keys_len(&self, len: usize, strip_width: usize) -> usize {
        len.next_multiple_of(strip_width) * strip_lines(self.key_len)
    }

    fn packed_values_len(&self, len: usize, strip_width: usize) -> usize {
        self.value_len.next_multiple_of(strip_width) * strip_lines(len)
    }
}

/// The distance between rows of `columns` sums, with room for the whole strips that a tile writes.
fn sums_stride(columns: usize, strip_width: usize) -> usize {
    stride_for::<f32>(columns.next_multiple_of(strip_width))
}

/// What the workers of one call share.
struct AttentionRun<'a, S> {
    shape: &'a AttentionShape<'a>,
    compute: Compute<'a>,
    sequences: &'a [Range<usize>],
    source: &'a S,
    pools: Option<PooledKeys<'a>>,
    layout: HeadLayout,
    rows: usize,
    result: SharedRows<'a>,
}

/// One KV head of one sequence.
struct HeadTask<'a> {
    sequence: Range<usize>,
    kv_head: usize,
    tokens: PackedHead<'a>,
    pools: Option<PackedHead<'a>>,
}

/// Writes the key or the value with this index.
type WriteVector<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

impl<S: HeadSource> AttentionRun<'_, S> {
    fn run_tasks(&self) {
        let longest = self.sequences.iter().map(Range::len).max().unwrap_or(0);
        let tokens_len = self.packed_len(longest);
        let pools_len = self
            .pools
            .map_or(0, |pools| self.packed_len(longest / pools.pool_len));
        let tasks = self.sequences.len() * self.shape.kv_heads;
        let buffers = self
            .compute
            .workspace
            .worker_buffers(tokens_len + pools_len, tasks);
        parallel::for_each_with(buffers, tasks, |buffer, task| {
            let (for_tokens, for_pools) = buffer.split_at_mut(tokens_len);
            if self.compute.is_stopped() {
                return;
            }
            let index = task / self.shape.kv_heads;
            let sequence = &self.sequences[index];
            let kv_head = task % self.shape.kv_heads;
            let first = sequence.start;
            self.attend_all(&HeadTask {
                sequence: sequence.clone(),
                kv_head,
                tokens: self.pack(
                    sequence.len(),
                    &|position, out| self.source.key(first + position, position, kv_head, out),
                    &|position, out| self.source.value(first + position, kv_head, out),
                    for_tokens,
                ),
                pools: self.pack_pools(index, for_pools),
            });
        });
    }

    /// The words for `len` keys and their values.
    fn packed_len(&self, len: usize) -> usize {
        let strip_width = self.compute.kernel.strip_width();
        self.shape.packed_keys_len(len, strip_width)
            + self.shape.packed_values_len(len, strip_width)
    }

    fn pack<'b>(
        &self,
        len: usize,
        key: WriteVector,
        value: WriteVector,
        words: &'b mut [u32],
    ) -> PackedHead<'b> {
        let strip_width = self.compute.kernel.strip_width();
        let (keys, values) = words.split_at_mut(self.shape.packed_keys_len(len, strip_width));
        PackedHead {
            keys: self.pack_keys(len, key, keys),
            values: self.pack_values(len, value, values),
            len,
            pool_len: None,
        }
    }

    /// Packs the pools of the sequence with this index.
    fn pack_pools<'b>(&self, sequence: usize, words: &'b mut [u32]) -> Option<PackedHead<'b>> {
        let PooledKeys { pool_len, vectors } = self.pools?;
        let count = |rows: &Range<usize>| rows.len() / pool_len;
        let first: usize = self.sequences[..sequence].iter().map(count).sum();
        let write = |pool: usize, out: &mut [f32]| out.copy_from_slice(vectors.row(first + pool));
        Some(PackedHead {
            pool_len: Some(pool_len),
            ..self.pack(count(&self.sequences[sequence]), &write, &write, words)
        })
    }

    fn pack_keys<'b>(
        &self,
        len: usize,
        write: WriteVector,
        words: &'b mut [u32],
    ) -> PackedStrips<'b> {
        let kernel = self.compute.kernel;
        let strip_width = kernel.strip_width();
        let key_len = self.shape.key_len;
        let stride = stride_for::<f32>(key_len);
        let arithmetic = self.compute.arithmetic.for_scores();
        let depth = arithmetic.words(key_len);
        let strip_len = kernel.strip_len(depth);
        let mut steps = vec![0.0; len];
        let strips = words
            .chunks_exact_mut(strip_len)
            .zip(steps.chunks_mut(strip_width));
        parallel::for_each(strips.enumerate(), |(number, (strip, steps))| {
            let mut keys = Scratch::new(strip_width * stride); // (strip_width, key_len)
            keys[steps.len() * stride..].fill(0.0);
            let rows = keys.chunks_exact_mut(stride).zip(steps);
            for (index, (key, step)) in (number * strip_width..).zip(rows) {
                write(index, &mut key[..key_len]);
                *step = arithmetic.round_in_place(&mut key[..key_len]);
            }
            kernel.pack(bytemuck::cast_slice(&keys), stride, depth, strip);
        });
        PackedStrips {
            words,
            strip_len,
            arithmetic,
            steps,
        }
    }

    /// The sum runs over the keys here, so a value is already one line of each strip.
    fn pack_values<'b>(
        &self,
        len: usize,
        write: WriteVector,
        words: &'b mut [u32],
    ) -> PackedStrips<'b> {
        let strip_width = self.compute.kernel.strip_width();
        let strip_len = self.compute.kernel.strip_len(len);
        let value_len = self.shape.value_len;
        // A task writes the same lines of every strip.
        let mut by_task: Vec<Vec<&mut [u32]>> = vec![];
        by_task.resize_with(len.div_ceil(TASK_VALUES), Vec::new);
        for strip in words.chunks_exact_mut(strip_len) {
            let runs = strip[..len * strip_width].chunks_mut(TASK_VALUES * strip_width);
            for (task, lines) in by_task.iter_mut().zip(runs) {
                task.push(lines);
            }
        }
        parallel::for_each(by_task.into_iter().enumerate(), |(task, mut strips)| {
            let mut value = Scratch::new(value_len.next_multiple_of(strip_width));
            value.fill(0.0);
            for (line, index) in (task * TASK_VALUES..len).take(TASK_VALUES).enumerate() {
                write(index, &mut value[..value_len]);
                for (strip, part) in strips.iter_mut().zip(value.chunks_exact(strip_width)) {
                    strip[line * strip_width..][..strip_width]
                        .copy_from_slice(bytemuck::cast_slice(part));
                }
            }
        });
        PackedStrips {
            words,
            strip_len,
            arithmetic: Arithmetic::F32,
            steps: vec![],
        }
    }

    /// Runs the queries of all heads that share the task's keys, in blocks that idle threads can take.
    fn attend_all(&self, task: &HeadTask) {
        let len = task.sequence.len();
        let block_len = self.compute.kernel.rows_in_whole_tiles(QUERY_BLOCK);
        let sharing_heads = self.shape.heads / self.shape.kv_heads;
        let blocks = len.div_ceil(block_len) * sharing_heads;
        parallel::for_each_index(blocks, |index| {
            if self.compute.is_stopped() {
                return;
            }
            // Later queries see more keys, and the longest blocks should start first.
            let start = (blocks - 1 - index) / sharing_heads * block_len;
            let head = task.kv_head * sharing_heads + index % sharing_heads;
            self.attend(task, head, start..len.min(start + block_len));
        });
    }

    fn attend(&self, task: &HeadTask, head: usize, positions: Range<usize>) {
        let (key_len, value_len) = (self.shape.key_len, self.shape.value_len);
        let kernel = self.compute.kernel;
        let block_with = |packed, query_steps| QueryBlock {
            shape: self.shape,
            kernel,
            packed,
            head,
            positions: positions.clone(),
            query_steps,
        };
        let stride_of = |columns: usize| sums_stride(columns, kernel.strip_width());
        let query_stride = stride_for::<f32>(key_len);
        // Sized for the last block, so that the scratch memory grows only once.
        let widest_scores = stride_of(task.tokens.len)
            + task.pools.as_ref().map_or(0, |pools| stride_of(pools.len));
        let mut scratch =
            Scratch::new(QUERY_BLOCK * (query_stride + stride_of(value_len) + widest_scores));
        let mut rest = &mut scratch[..];
        let mut queries = BlockRows::split_off(&mut rest, query_stride); // (queries, key_len)
        let mut mixed = BlockRows::split_off(&mut rest, stride_of(value_len)); // (queries, value_len)

        let mut query_steps = [0.0; QUERY_BLOCK];
        for (index, position) in positions.clone().enumerate() {
            let query = &mut queries.row_mut(index)[..key_len];
            self.source
                .query(task.sequence.start + position, position, head, query);
            query_steps[index] = task.tokens.keys.arithmetic.round_in_place(query);
        }
        let block = block_with(&task.tokens, &query_steps);
        let pool_block = task
            .pools
            .as_ref()
            .map(|pools| block_with(pools, &query_steps));
        let mut scores = BlockRows::split_off(&mut rest, stride_of(block.keys_end())); // (queries, keys)
        block.score(&queries, &mut scores);
        let mut pooled = None;
        if let Some(block) = pool_block.filter(|block| block.keys_end() > 0) {
            let mut scores = BlockRows::split_off(&mut rest, stride_of(block.keys_end())); // (queries, pools)
            block.score(&queries, &mut scores);
            pooled = Some((block, scores));
        }
        let totals = block.weigh(
            &mut scores,
            pooled.as_mut(),
            |position, of_tokens, of_pools| {
                let row = task.sequence.start + position;
                let (result_row, columns) = self.place(row, head);
                self.result.prefetch(result_row, columns);
                self.source.hide(row, task.kv_head, of_tokens, of_pools)
            },
        );
        block.mix(&scores, &mut mixed);
        if let Some((block, weights)) = &pooled {
            block.mix(weights, &mut mixed);
        }
        for (index, position) in positions.clone().enumerate() {
            let mixed = &mut mixed.row_mut(index)[..value_len];
            math::scale(mixed, 1.0 / totals[index]);
            let (row, columns) = self.place(task.sequence.start + position, head);
            // SAFETY: each row and head has its own place, and belongs to one block of queries.
            unsafe { self.result.part(row, columns) }.copy_from_slice(mixed);
        }
    }

    /// Finds the row and the columns of the result for one head of one token.
    fn place(&self, row: usize, head: usize) -> (usize, Range<usize>) {
        let len = self.shape.value_len;
        match self.layout {
            HeadLayout::SideBySide => (row, head * len..(head + 1) * len),
            HeadLayout::Stacked => (head * self.rows + row, 0..len),
        }
    }
}
