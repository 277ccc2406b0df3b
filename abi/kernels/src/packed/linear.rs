//! Cuts a linear layer into tasks for the threads, and each task into tiles.

use std::cmp::Reverse;
use std::ops::Range;

use super::activations::{Form, prepare};
use super::ahead::{Ahead, FLOATS_PER_FETCH};
use super::tile::{self, Shape, Strip};
use super::{GROUP, PANEL, PackedMatrix, unpack};
use crate::pool::{for_each, sized_for};
use crate::rows::SharedOutput;
use crate::scratch::Scratch;
use crate::simd::{CACHE_LINE, MAX_LANES, Support};
use crate::{Cpu, Error, Isa, Rows};

/// Of one task, so that their inputs stay in the second-level cache.
const MOST_ROWS: usize = 144;
/// Of one task, so that a thread that is held up delays little.
const TASK_BYTES: usize = 4 << 20;
const TASK_SUMS: usize = 48 << 10;
const LEAST_COLUMNS: usize = 2 * PANEL;

/// The weights that all of a task's rows use in turn. With AVX2 they stay in the first-level cache.
/// A tile of AVX-512 is so quick that storing its sums that often costs more than the second level.
fn chunk_bytes(isa: Isa) -> usize {
    if isa.lanes() == MAX_LANES { 160 << 10 } else { 20 << 10 }
}

/// `output = input × matrixᵀ + bias`, row-major.
pub fn linear(
    cpu: Cpu,
    input: Rows,
    matrix: PackedMatrix,
    bias: Option<&[f32]>,
    output: &mut [f32],
) -> Result<(), Error> {
    if input.count == 0 {
        return Ok(());
    }
    let (rows, mut scratch) = (Vec::from_iter(0..input.count), Scratch::default());
    let input = checked(cpu, input, matrix, (bias, output), &mut scratch)?;
    multiply(cpu, input, &[Matmul { matrix, rows: &rows }], bias, output)
}

/// The same, where row `r` uses the matrix `experts[chosen[r]]`. No other matrix is read.
pub fn expert_linear(
    cpu: Cpu,
    input: Rows,
    experts: &[PackedMatrix],
    chosen: &[usize],
    output: &mut [f32],
) -> Result<(), Error> {
    expert_linear_as_read(cpu, input, experts, chosen, output, |wanted, multiply| {
        multiply(&Vec::from_iter(wanted.iter().copied().enumerate()))
    })?
}

/// Some of the wanted bytes, each with its position among them.
pub type Arrived<'a> = [(usize, &'a [u8])];

/// The same for experts that come from storage. `read` is told the bytes of the chosen ones, and
/// passes on a copy of each, in any order and some at a time.
pub fn expert_linear_as_read<T>(
    cpu: Cpu,
    input: Rows,
    experts: &[PackedMatrix],
    chosen: &[usize],
    output: &mut [f32],
    read: impl FnOnce(&[&[u8]], &mut dyn FnMut(&Arrived) -> Result<(), Error>) -> T,
) -> Result<T, Error> {
    if chosen.len() != input.count {
        return Err(Error::Shapes(vec![[input.count, input.width, chosen.len(), 1]]));
    }
    chosen.iter().try_for_each(|&expert| Error::check_index("expert", expert, experts.len()))?;
    let Some(&PackedMatrix { packing, outputs, inputs, .. }) =
        chosen.first().map(|&it| &experts[it])
    else {
        return Ok(read(&[], &mut |_| Ok(())));
    };
    if experts.iter().any(|it| (it.packing, it.outputs, it.inputs) != (packing, outputs, inputs)) {
        return Err(Error::Shapes(vec![[input.count, input.width, outputs, inputs]]));
    }
    let (mut rows, mut scratch) = (Vec::from_iter(0..input.count), Scratch::default());
    let input = checked(cpu, input, experts[0], (None, output), &mut scratch)?;
    rows.sort_by_key(|&row| chosen[row]);
    let mut users = Vec::from_iter(rows.chunk_by(|&a, &b| chosen[a] == chosen[b]));
    let wanted = Vec::from_iter(users.iter().map(|rows| experts[chosen[rows[0]]].bytes));
    Ok(read(&wanted, &mut |arrived| {
        let mut products = Vec::with_capacity(arrived.len());
        for &(at, bytes) in arrived {
            let matrix = PackedMatrix::new(bytes, packing, [outputs, inputs])?;
            // Taking them keeps any row out of two products.
            let rows = users.get_mut(at).map(std::mem::take).filter(|rows| !rows.is_empty());
            products.extend(rows.map(|rows| Matmul { matrix, rows }));
        }
        // The largest start first, so that the threads end together.
        products.sort_by_key(|it| Reverse(it.rows.len()));
        multiply(cpu, input, &products, None, output)
    }))
}

/// A matrix, and the rows that use it. No row is in two products.
#[derive(Clone, Copy)]
struct Matmul<'a> {
    matrix: PackedMatrix<'a>,
    rows: &'a [usize],
}

/// The input in the form that matrices like this one take, if all shapes agree.
fn checked<'a>(
    cpu: Cpu,
    input: Rows<'a>,
    PackedMatrix { packing, outputs, inputs, .. }: PackedMatrix,
    (bias, output): (Option<&[f32]>, &[f32]),
    scratch: &'a mut Scratch,
) -> Result<Rows<'a>, Error> {
    if input.width != inputs
        || Some(output.len()) != input.count.checked_mul(outputs)
        || bias.is_some_and(|bias| bias.len() != outputs)
    {
        return Err(Error::Shapes(vec![[input.count, input.width, outputs, inputs]]));
    }
    prepare(cpu, input, Form::of(packing, packing.dot_product(cpu.isa) != Support::Absent), scratch)
}

/// `input` has been [`checked`] for these matrices.
fn multiply(
    cpu: Cpu,
    input: Rows,
    products: &[Matmul],
    bias: Option<&[f32]>,
    output: &mut [f32],
) -> Result<(), Error> {
    let Some(first) = products.first() else { return Ok(()) };
    let PackedMatrix { packing, outputs, inputs, .. } = first.matrix;
    let pool = sized_for(cpu.pool, output.len().saturating_mul(inputs));
    let output = SharedOutput::new(output);
    let tasks = products.iter().flat_map(|&Matmul { matrix, rows }| {
        let parts = rows.chunks(rows.len().div_ceil(rows.len().div_ceil(MOST_ROWS)));
        parts.flat_map(move |rows| {
            let threads = pool.threads().div_ceil(products.len());
            column_ranges(
                matrix,
                (rows.len(), Shape::for_rows(cpu.isa, packing, rows.len()).columns),
                threads,
            )
            .map(move |it| (Matmul { matrix, rows }, it))
        })
    });
    for_each(pool, tasks, |scratch, (product, columns)| {
        // SAFETY: tasks differ in their rows or in their columns.
        unsafe { sum(cpu.isa, input, product, columns.clone(), &output, scratch) }?;
        for (&row, bias) in product.rows.iter().zip(bias.iter().cycle()) {
            // SAFETY: as above.
            let sums =
                unsafe { output.part(row * outputs + columns.start..row * outputs + columns.end) };
            sums.iter_mut().zip(&bias[columns.clone()]).for_each(|(sum, bias)| *sum += bias);
        }
        Ok(())
    })
}

/// A few rows wait for memory, which is fastest in long runs. Many rows get short ranges last, so
/// that the threads end together.
fn column_ranges(
    matrix: PackedMatrix,
    (rows, tile_columns): (usize, usize),
    threads: usize,
) -> impl Iterator<Item = Range<usize>> {
    let (outputs, mut start) = (matrix.outputs, 0);
    let longest = (TASK_SUMS / rows).min(TASK_BYTES / matrix.panel_bytes() * PANEL);
    std::iter::from_fn(move || {
        let (share, unit) = match rows {
            ..=4 => (outputs.div_ceil(threads), PANEL),
            _ => ((outputs - start) / (threads + threads / 2), tile_columns),
        };
        let range = start
            ..outputs.min(start + share.min(longest).max(LEAST_COLUMNS).next_multiple_of(unit));
        start = range.end;
        Some(range).filter(|range| !range.is_empty())
    })
}

/// # Safety
/// No other thread may use these columns of the product's rows in `output`.
unsafe fn sum(
    isa: Isa,
    inputs: Rows,
    Matmul { matrix, rows }: Matmul,
    columns: Range<usize>,
    output: &SharedOutput,
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let shape = Shape::for_rows(isa, matrix.packing, rows.len()).within(columns.len());
    let (tiles, panels) = (rows.len().div_ceil(shape.rows), shape.columns / PANEL);
    if tiles == 1 && panels > 1 {
        // Each of a tile's panels goes on with its neighbour. The CPU foresees such long runs.
        let panel_step = columns.len().div_ceil(shape.columns);
        for start in (columns.start..).step_by(PANEL).take(panel_step) {
            let (columns, groups, ahead) =
                (start..columns.end, 0..matrix.groups(), &mut { Ahead::NOTHING });
            let strip = Strip {
                matrix,
                unpacked: None,
                shape,
                inputs,
                rows,
                columns,
                panel_step,
                groups,
                output,
                ahead,
            };
            // SAFETY: the caller's promise.
            unsafe { tile::multiply(isa, strip) };
        }
        return Ok(());
    }
    let (whole, rest) = rows.split_at(rows.len() / shape.rows * shape.rows);
    let (block, pitch) = (matrix.packing.block_bytes(), matrix.panel_bytes());
    let unpacked_block = unpack::block_bytes(isa, matrix.packing, tiles);
    let strip_bytes = panels * matrix.groups() * unpacked_block.unwrap_or(block);
    // A few rows stay cached whole, so the weights are read in their own order.
    let chunks = if tiles <= 2 { 1 } else { strip_bytes.div_ceil(chunk_bytes(isa)) };
    let chunk_len = matrix.groups().div_ceil(chunks);
    let fetches = tiles * if matrix.packing.is_quantized() { 1 } else { GROUP / FLOATS_PER_FETCH };
    let lines_per_fetch = (panels * block).div_ceil(fetches * CACHE_LINE);
    for first_group in (0..matrix.groups()).step_by(chunk_len) {
        let groups = first_group..matrix.groups().min(first_group + chunk_len);
        for first_column in columns.clone().step_by(shape.columns) {
            let (column, group) = match first_column + shape.columns {
                next if next >= columns.end && groups.end < matrix.groups() => {
                    (columns.start, groups.end)
                }
                next => (next, groups.start),
            };
            let next = matrix.bytes.as_ptr().wrapping_add(column / PANEL * pitch + group * block);
            let (run_bytes, runs) =
                if chunks == 1 { (panels * pitch, 0) } else { (chunk_len * block, panels - 1) };
            let mut ahead = Ahead {
                next,
                lines_per_fetch,
                end: next.wrapping_add(run_bytes),
                runs,
                pitch,
                run_bytes,
            };
            let own =
                first_column / PANEL..columns.end.min(first_column + shape.columns).div_ceil(PANEL);
            let unpacked = match unpacked_block {
                Some(bytes) => {
                    Some(unpack::unpack(isa, matrix, (own, groups.clone()), bytes, scratch)?)
                }
                None => None,
            };
            for rows in [whole, rest].into_iter().filter(|it| !it.is_empty()) {
                let (shape, groups) =
                    (Shape { rows: shape.rows.min(rows.len()), ..shape }, groups.clone());
                let columns = first_column..columns.end;
                let strip = Strip {
                    matrix,
                    unpacked,
                    shape,
                    inputs,
                    rows,
                    columns,
                    panel_step: 1,
                    groups,
                    output,
                    ahead: &mut ahead,
                };
                // SAFETY: the caller's promise.
                unsafe { tile::multiply(isa, strip) };
            }
        }
    }
    Ok(())
}
