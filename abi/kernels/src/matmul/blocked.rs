//! Matmuls with many rows.
//!
//! One operand is packed into panels, a block at a time, which stays in the second-level cache.
//! The other one passes by it a few lines at a time, in place if its type allows. Weights can be
//! either, and no packed copy of them is kept.

use std::mem;
use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::operand::shifted;
use super::{
    Ahead, Block, Epilogue, GRAIN, Kernel, Operand, PACK_SPACE, Panels, Rows, Space, Start, Word,
    epilogue,
};
use crate::matrix::{Matrix, MatrixMut, blocks};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, dispatch};
use crate::{Cpu, Error, pool};

/// For each lane, the words of a packed block. CPUs with wider vectors have larger caches.
const BLOCK_WORDS: usize = 6 << 10;
/// Up to this many columns are one block, so that the rows pass by only once.
const NARROW: usize = 256;
const MOST_COLS: usize = 8 * GRAIN;
/// The most words that threads pack together and share.
const MOST_SHARED_WORDS: usize = 2 << 20;
/// The most sums that a task keeps from one block of the depth to the next.
const MOST_KEPT_SUMS: usize = 96 << 10;
/// The rows that are finished at once, if the output has them as columns.
const TRANSPOSED_ROWS: usize = 2 * GRAIN;

/// A matmul whose operands have their roles.
pub(crate) struct Blocked<'a> {
    pub kernel: Kernel,
    pub rows: &'a dyn Rows,
    pub columns: &'a dyn Panels,
    /// The length of each sum.
    pub depth: usize,
    pub epilogue: Epilogue<'a>,
    /// Whether `rows` are the columns of the output, and `columns` its rows.
    pub is_transposed: bool,
}

/// Gives the operands the roles that cost less.
pub(crate) fn multiply(
    cpu: Cpu,
    word: Word,
    ([left, right], depth): ([&dyn Operand; 2], usize),
    epilogue: Epilogue,
    output: MatrixMut,
) -> Result<(), Error> {
    /// In multiply-adds, like the operands' costs: for each result, and for each weight that
    /// packing has to wait for. Tiles prefetch their rows.
    const TRANSPOSING: f32 = 20.0;
    const WAITING: usize = 16;
    let grid = output.grid();
    if !grid.has_dense_rows() && grid.transposed().has_dense_rows() {
        return multiply(
            cpu,
            word,
            ([right, left], depth),
            epilogue.transposed(),
            output.transposed(),
        );
    }
    let kernel = Kernel { isa: cpu.isa, word };
    let cost = |[rows, cols]: [usize; 2], converting: usize, packing: usize| {
        let tiles = rows.next_multiple_of(4) as f32 * cols.next_multiple_of(cpu.isa.lanes()) as f32;
        tiles + (rows * converting) as f32 * cols.div_ceil(NARROW) as f32 + (cols * packing) as f32
    };
    let ([m, n], [on_left, on_right]) =
        ([grid.rows, grid.cols], [left, right].map(|it| it.costs(word)));
    let direct = cost([m, n], on_left[0], on_right[1] + WAITING);
    let turned =
        cost([n, m], on_right[0], on_left[1]) + TRANSPOSING * (m * n) as f32 / depth as f32;
    let is_transposed = turned < direct;
    let (rows, columns) = if is_transposed { (right, left) } else { (left, right) };
    Blocked { kernel, rows, columns, depth, epilogue, is_transposed }.run(cpu, output)
}

/// The part of the output that one thread computes at a time.
struct Task<'a> {
    rows: Range<usize>,
    cols: Range<usize>,
    output: MatrixMut<'a>,
    /// The panels of these columns over the whole depth, unless the task has to pack them.
    packed: Option<&'a [f32]>,
}

impl Blocked<'_> {
    pub fn run(&self, cpu: Cpu, output: MatrixMut) -> Result<(), Error> {
        let output = if self.is_transposed { output.transposed() } else { output };
        let (threads, cols, lanes) = (cpu.pool.threads(), output.grid().cols, cpu.isa.lanes());
        let (words, padded) = (self.kernel.word.count(self.depth), cols.next_multiple_of(lanes));
        // An `f64` is two columns, and narrower blocks would read the rows twice as often.
        let narrowest = if self.kernel.word == Word::F64 { 4 * GRAIN } else { 2 * GRAIN };
        let fitting =
            (BLOCK_WORDS * lanes / words.max(1) / GRAIN * GRAIN).clamp(narrowest, MOST_COLS);
        let width = match cols {
            ..=NARROW => padded.max(1),
            _ => cols.div_ceil(cols.div_ceil(fitting)).next_multiple_of(GRAIN),
        };
        let depth_blocks = words.div_ceil(BLOCK_WORDS * lanes / width).max(1);
        let depth_len = self.depth.div_ceil(depth_blocks).max(1).next_multiple_of(64);
        let most_rows = if depth_len < self.depth { MOST_KEPT_SUMS / width } else { 1 << 20 };
        let most_rows = most_rows.next_multiple_of(GRAIN);
        let work = |scratch: &mut Scratch, task| self.compute(task, depth_len, scratch);

        let has_enough_columns = threads == 1 || cols > NARROW * threads;
        if has_enough_columns || padded.saturating_mul(words) > MOST_SHARED_WORDS {
            let least = if has_enough_columns && threads > 1 { GRAIN } else { width };
            let tasks = output.col_tasks(threads, least, width).flat_map(|(cols, output)| {
                let parts = output.row_blocks(most_rows);
                parts.map(move |(rows, output)| Task {
                    rows,
                    cols: cols.clone(),
                    output,
                    packed: None,
                })
            });
            return pool::for_each(cpu.pool, tasks, work);
        }
        let mut scratch = Scratch::default();
        let packed = scratch.take(padded * words)?;
        self.pack_together(cpu, blocks(cols, width), packed)?;
        let (packed, least) = (&*packed, if self.is_transposed { GRAIN } else { GRAIN / 2 });
        let tasks = output.col_blocks(width).flat_map(|(cols, output)| {
            let packed = Some(&packed[cols.start * words..]);
            let parts = output.row_tasks(threads, least, most_rows);
            parts.map(move |(rows, output)| Task { rows, cols: cols.clone(), output, packed })
        });
        pool::for_each(cpu.pool, tasks, work)
    }

    fn pack_together(
        &self,
        cpu: Cpu,
        col_blocks: impl Iterator<Item = Range<usize>> + Send,
        mut packed: &mut [f32],
    ) -> Result<(), Error> {
        const DEPTH_AT_ONCE: usize = 256;
        let panels = col_blocks.flat_map(|cols| {
            self.kernel.panels(cols.len()).map(move |panel| (lines_of(&panel, &cols), panel.len()))
        });
        let parts = panels.flat_map(|(lines, width)| {
            blocks(self.depth, DEPTH_AT_ONCE)
                .map(move |depth| (Block { lines: lines.clone(), depth }, width))
        });
        let tasks = parts.map(|(block, width)| {
            let len = width * self.kernel.word.count(block.depth.len());
            let part;
            (part, packed) = mem::take(&mut packed).split_at_mut(len);
            (block, part)
        });
        pool::for_each(cpu.pool, tasks, |scratch: &mut Scratch, (block, part)| {
            self.pack(block, scratch.take(PACK_SPACE)?, part);
            Ok(())
        })
    }

    fn pack(&self, block: Block, space: &mut [f32], panel: &mut [f32]) {
        self.columns.pack(self.kernel, block, space, panel);
        if self.kernel.word == Word::I8Quad {
            cast_slice_mut::<_, u32>(panel).iter_mut().for_each(|word| *word ^= 0x8080_8080);
        }
    }

    fn compute(&self, task: Task, depth_len: usize, scratch: &mut Scratch) -> Result<(), Error> {
        let Task { rows, cols, mut output, packed: shared } = task;
        let (kernel @ Kernel { isa, word }, height) = (self.kernel, self.kernel.height());
        let pitch = cols.len().next_multiple_of(isa.lanes());
        // Where it can be, the sums are formed in the output, with no epilogue.
        let can_be_direct = !self.is_transposed && pitch == cols.len() && word != Word::I8Quad;
        let direct = self
            .epilogue
            .block(rows.clone(), cols.clone())
            .as_start(output.grid())
            .filter(|_| can_be_direct);
        let group_len = if self.is_transposed { TRANSPOSED_ROWS } else { height };
        let keeps_sums = depth_len < self.depth && direct.is_none();
        let kept_rows = if keeps_sums { rows.len().next_multiple_of(group_len) } else { group_len };
        let row_pitch = word.count(depth_len) + MAX_LANES;
        let [space, sums, own] = scratch.take_parts([
            PACK_SPACE.max(height * row_pitch).max(Epilogue::space(MOST_COLS)),
            kept_rows * pitch,
            if shared.is_some() { 0 } else { pitch * word.count(depth_len) },
        ])?;
        for depth in blocks(self.depth.max(1), depth_len).map(|it| it.start..it.end.min(self.depth))
        {
            let (is_last, steps) = (depth.end == self.depth, word.count(depth.len()));
            let (packed, panel_steps, first_step) = match shared {
                Some(shared) => (shared, word.count(self.depth), word.count(depth.start)),
                None => {
                    for panel in kernel.panels(cols.len()) {
                        let block = Block { lines: lines_of(&panel, &cols), depth: depth.clone() };
                        self.pack(block, space, &mut own[panel.start * steps..panel.end * steps]);
                    }
                    (&*own, steps, 0)
                }
            };
            for group in blocks(rows.len(), group_len) {
                let sums = &mut sums[if keeps_sums { group.start * pitch } else { 0 }..];
                let results = output.rows(group.clone());
                let mut results = if self.is_transposed { results.transposed() } else { results };
                let mut ahead = [Ahead::NONE; 2];
                if is_last || direct.is_some() {
                    ahead[1] = Ahead::of(results.address(), results.grid());
                }
                for tile in blocks(group.len(), height) {
                    let lines = shifted(&tile, rows.start + group.start);
                    ahead[0] = self.rows.ahead(if lines.end < rows.end || is_last {
                        Block { lines: lines.end..lines.end + height, depth: depth.clone() }
                    } else {
                        let depth = depth.end..self.depth.min(depth.end + depth_len);
                        Block { lines: rows.start..rows.start + height, depth }
                    });
                    let block = Block { lines, depth: depth.clone() };
                    let words =
                        self.rows.words(kernel, block, Space { words: space, pitch: row_pitch });
                    let sums = &mut sums[tile.start * pitch..];
                    let mut target = match direct {
                        Some(_) => results.rows(tile.clone()),
                        None => MatrixMut::pitched(sums, [tile.len(), pitch], pitch),
                    };
                    for panel in kernel.panels(cols.len()) {
                        let start = match direct {
                            _ if depth.start > 0 => Start::Continue,
                            Some(Some(addend)) => {
                                Start::From(addend.rows(group.clone()).cols(panel.clone()))
                            }
                            _ => Start::Zero,
                        };
                        let packed =
                            &packed[panel.start * panel_steps + first_step * panel.len()..];
                        kernel.multiply(words, packed, start, target.cols(panel), &mut ahead);
                    }
                    if word == Word::I8Quad {
                        take_back_offset(isa, words, sums, pitch);
                    }
                }
                let group = shifted(&group, rows.start);
                if is_last && self.is_transposed {
                    let terms = self.epilogue.block(cols.clone(), group);
                    epilogue::write_transposed(isa, &terms, (sums, pitch), space, results);
                } else if is_last && direct.is_none() {
                    let terms = self.epilogue.block(group, cols.clone());
                    epilogue::write(isa, &terms, (sums, pitch), space, results);
                }
            }
        }
        Ok(())
    }
}

/// The operand's lines in a panel of the block `cols`.
fn lines_of(panel: &Range<usize>, cols: &Range<usize>) -> Range<usize> {
    cols.start + panel.start..cols.end.min(cols.start + panel.end)
}

dispatch! {
    /// Corrects the sums for the 128 that was added to each byte of the panels.
    fn take_back_offset<S>(_simd, words: Matrix, sums: &mut [f32], pitch: usize) {
        for (row, sums) in sums.chunks_exact_mut(pitch).take(words.grid.rows).enumerate() {
            let total: i32 = words.dense_row(row).iter().map(|it| i32::from(it.cast_signed())).sum();
            for sum in cast_slice_mut::<_, i32>(sums) {
                *sum = sum.wrapping_sub(total.wrapping_mul(128));
            }
        }
    }
}
