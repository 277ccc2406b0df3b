//! Cuts a linear layer into tasks for the threads, and each task into tiles.

use std::ops::Range;

use super::activations::{Form, prepare};
use super::tile::{self, Ahead, Shape, Tile};
use super::{PANEL, PackedMatrix};
use crate::pool::{for_each, sized_for};
use crate::rows::SharedOutput;
use crate::scratch::Scratch;
use crate::{Cpu, Error, Isa, Rows};

/// Of one task, so that their inputs stay in the second-level cache.
const MOST_ROWS: usize = 144;
/// The weights that all of a task's rows use in turn stay in the first-level cache.
const CHUNK_BYTES: usize = 20 << 10;
/// A task's columns are a multiple of every tile's.
const LEAST_COLUMNS: usize = 64;

/// `output = input × matrixᵀ + bias`, row-major.
pub fn linear(
    cpu: Cpu,
    input: Rows,
    matrix: PackedMatrix,
    bias: Option<&[f32]>,
    output: &mut [f32],
) -> Result<(), Error> {
    let rows = Vec::from_iter(0..input.count);
    multiply(cpu, input, &[Product { matrix, rows: &rows }], bias, output)
}

/// The same, where row `r` uses the matrix `experts[chosen[r]]`. No other matrix is read.
pub fn expert_linear(
    cpu: Cpu,
    input: Rows,
    experts: &[PackedMatrix],
    chosen: &[usize],
    output: &mut [f32],
) -> Result<(), Error> {
    if chosen.len() != input.count {
        return Err(Error::Shapes(vec![[input.count, input.width, chosen.len(), 1]]));
    }
    chosen.iter().try_for_each(|&expert| Error::check_index("expert", expert, experts.len()))?;
    let mut rows = Vec::from_iter(0..input.count);
    rows.sort_by_key(|&row| chosen[row]);
    let by_expert = rows.chunk_by(|&a, &b| chosen[a] == chosen[b]);
    let products = by_expert.map(|rows| Product { matrix: experts[chosen[rows[0]]], rows });
    multiply(cpu, input, &Vec::from_iter(products), None, output)
}

/// A matrix, and the rows that use it. No row is in two products.
#[derive(Clone, Copy)]
struct Product<'a> {
    matrix: PackedMatrix<'a>,
    rows: &'a [usize],
}

fn multiply(
    cpu: Cpu,
    input: Rows,
    products: &[Product],
    bias: Option<&[f32]>,
    output: &mut [f32],
) -> Result<(), Error> {
    let Some(first) = products.first().filter(|_| input.count > 0) else { return Ok(()) };
    let PackedMatrix { packing, outputs, inputs, .. } = first.matrix;
    let is_alike =
        |it: PackedMatrix| (it.packing, it.outputs, it.inputs) == (packing, outputs, inputs);
    if input.width != inputs
        || Some(output.len()) != input.count.checked_mul(outputs)
        || bias.is_some_and(|bias| bias.len() != outputs)
        || !products.iter().all(|product| is_alike(product.matrix))
    {
        return Err(Error::Shapes(vec![[input.count, input.width, outputs, inputs]]));
    }
    let mut scratch = Scratch::default();
    let input = prepare(cpu, input, Form::of(packing, cpu.isa.has_vnni()), &mut scratch)?;
    let pool = sized_for(cpu.pool, output.len().saturating_mul(inputs));
    let output = SharedOutput::new(output);
    let tasks = products.iter().flat_map(|&Product { matrix, rows }| {
        let parts = rows.chunks(rows.len().div_ceil(rows.len().div_ceil(MOST_ROWS)));
        parts.flat_map(move |rows| {
            let threads = pool.threads().div_ceil(products.len());
            column_ranges(outputs, rows.len(), threads)
                .map(move |it| (Product { matrix, rows }, it))
        })
    });
    for_each(pool, tasks, |scratch: &mut Scratch, (product, columns)| {
        let shape = Shape::for_rows(cpu.isa, packing, product.rows.len());
        let sums =
            scratch.take(product.rows.len() * columns.len().next_multiple_of(shape.columns))?;
        sum(cpu.isa, input, product, (columns.clone(), shape), sums);
        for (at, &row) in product.rows.iter().enumerate() {
            let start = row * outputs + columns.start;
            // SAFETY: tasks differ in their rows or in their columns.
            let target = unsafe { output.part(start..start + columns.len()) };
            let strips = sums.chunks_exact(product.rows.len() * shape.columns);
            for (part, strip) in target.chunks_mut(shape.columns).zip(strips) {
                copy_short(&strip[at * shape.columns..][..part.len()], part);
            }
            if let Some(bias) = bias {
                target.iter_mut().zip(&bias[columns.clone()]).for_each(|(sum, bias)| *sum += bias);
            }
        }
        Ok(())
    })
}

/// Without a call of `memcpy` for whole panels.
#[inline(always)]
fn copy_short(source: &[f32], target: &mut [f32]) {
    let ((panels, rest), (targets, target_rest)) =
        (source.as_chunks::<PANEL>(), target.as_chunks_mut::<PANEL>());
    targets.iter_mut().zip(panels).for_each(|(to, from)| *to = std::hint::black_box(*from));
    if !rest.is_empty() {
        target_rest.copy_from_slice(rest);
    }
}

/// Long ranges first, which read memory in long runs, and short ones last, so that the threads
/// end together.
fn column_ranges(
    outputs: usize,
    rows: usize,
    threads: usize,
) -> impl Iterator<Item = Range<usize>> {
    let longest = ((16 << 10) / rows).max(LEAST_COLUMNS);
    let mut start = 0;
    std::iter::from_fn(move || {
        let share = ((outputs - start) / (threads + threads / 2)).clamp(1, longest);
        let range = start..outputs.min(start + share.next_multiple_of(LEAST_COLUMNS));
        start = range.end;
        Some(range).filter(|range| !range.is_empty())
    })
}

/// Fills `sums` with one strip of all rows after another, each as wide as a tile.
fn sum(
    isa: Isa,
    input: Rows,
    Product { matrix, rows }: Product,
    (columns, shape): (Range<usize>, Shape),
    sums: &mut [f32],
) {
    let mut inputs = [&[][..]; MOST_ROWS];
    inputs.iter_mut().zip(rows).for_each(|(slot, &row)| *slot = input.row(row));
    let tile_count = rows.len().div_ceil(shape.rows);
    let tile_rows = rows.len().div_ceil(tile_count);
    let (block, panels) = (matrix.packing.block_bytes(), shape.columns.div_ceil(PANEL));
    // A few rows stay cached whole, so the weights are read in their own order.
    let chunks =
        if tile_count <= 2 { 1 } else { (panels * matrix.panel_bytes()).div_ceil(CHUNK_BYTES) };
    let chunk_len = matrix.groups().div_ceil(chunks);
    let weights_at = |column: usize, group: usize| {
        matrix.bytes.as_ptr().wrapping_add(column / PANEL * matrix.panel_bytes() + group * block)
    };
    for first_group in (0..matrix.groups()).step_by(chunk_len) {
        let groups = first_group..matrix.groups().min(first_group + chunk_len);
        let strips = sums.chunks_exact_mut(rows.len() * shape.columns);
        for (column, strip) in columns.clone().step_by(shape.columns).zip(strips) {
            let next = column + shape.columns;
            let is_wrapping = next >= columns.end && groups.end < matrix.groups();
            let next = if is_wrapping {
                weights_at(columns.start, groups.end)
            } else {
                weights_at(next, groups.start)
            };
            let tiles = inputs[..rows.len()]
                .chunks(tile_rows)
                .zip(strip.chunks_mut(tile_rows * shape.columns));
            for (at, (rows, sums)) in tiles.enumerate() {
                // Each tile fetches its share of the next strip.
                let (tiles_per_panel, run) = match chunks {
                    1 => (tile_count, panels * block),
                    _ => ((tile_count / panels).max(1), block),
                };
                let bytes_per_group = run.div_ceil(tiles_per_panel);
                let offset = at / tiles_per_panel * matrix.panel_bytes()
                    + at % tiles_per_panel * bytes_per_group * groups.len();
                let ahead = Ahead { start: next.wrapping_add(offset), bytes_per_group };
                let columns = column..column + shape.columns;
                tile::multiply(
                    isa,
                    Tile { matrix, rows, columns, groups: groups.clone(), sums, ahead },
                );
            }
        }
    }
}
