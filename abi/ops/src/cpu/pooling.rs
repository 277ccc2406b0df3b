//! Averages over windows that are too large for Inductor to compile.

use std::ops::Range;

use aotload_tensor::{Dims, Error, Number, Tensor, offsets};

use super::{Context, looks_channels_last, mismatch, new_image};

/// The positions under one window along one dimension, and how many it counts as.
type Window = (Range<usize>, usize);

pub fn adaptive_average(cx: Context, image: &Tensor, sizes: &[usize]) -> Result<Tensor, Error> {
    average(cx, image, None, |axis, input| {
        let output = *sizes.get(axis)?;
        let window = |at: usize| at * input / output..((at + 1) * input).div_ceil(output);
        Some((0..output).map(|at| (window(at), window(at).len())).collect())
    })
}

/// Each list has a value for both dimensions, or one for each. No stride means the window's size.
pub struct Pooling {
    pub size: Dims,
    pub stride: Dims,
    pub padding: Dims,
    pub rounds_up: bool,
    pub counts_padding: bool,
    pub divisor: Option<i64>,
}

pub fn window_average(cx: Context, image: &Tensor, pooling: &Pooling) -> Result<Tensor, Error> {
    average(cx, image, pooling.divisor, |axis, input| {
        let value = |list: &Dims| list.get(axis).or(list.first()).copied();
        let (size, padding) = (value(&pooling.size)?, value(&pooling.padding)?);
        let stride = Some(value(&pooling.stride).unwrap_or(size)).filter(|&it| it > 0)?;
        let slack = if pooling.rounds_up { stride - 1 } else { 0 };
        let last = (input + 2 * padding + slack).checked_sub(size)?;
        let starts = (0..=last).step_by(stride).filter(|&start| start < input + padding);
        let window = |start: usize| {
            let end = (start + size).min(input + 2 * padding);
            let inside = start.saturating_sub(padding)..end.saturating_sub(padding).min(input);
            let count = if pooling.counts_padding { end - start } else { inside.len() };
            (inside, count)
        };
        Some(starts.map(window).collect())
    })
}

/// `windows` gets 0 for the rows or 1 for the columns, and how many of them there are.
fn average(
    cx: Context,
    image: &Tensor,
    divisor: Option<i64>,
    windows: impl Fn(usize, usize) -> Option<Vec<Window>>,
) -> Result<Tensor, Error> {
    let refusal = || mismatch(&[image]);
    let (&[ref planes @ .., height, width], &[ref steps @ .., row_step, col_step]) =
        (image.sizes(), image.strides())
    else {
        return Err(refusal());
    };
    let (rows, cols) = windows(0, height).zip(windows(1, width)).ok_or_else(refusal)?;
    let sizes = planes.iter().copied().chain([rows.len(), cols.len()]).collect();
    let is_channels_last = looks_channels_last(image.sizes(), image.strides());
    let (output, values) =
        (new_image(cx, image.dtype(), sizes, is_channels_last)?, image.elements()?);
    let mean = |plane: usize, (rows, high): &Window, (cols, wide): &Window| {
        let line = |row| cols.clone().map(move |col| plane + row * row_step + col * col_step);
        let sum: f64 = rows.clone().flat_map(line).map(|at| values.get(at).float()).sum();
        Number::Float(sum / divisor.map_or((high * wide) as f64, |it| it as f64))
    };
    let lines = offsets(planes, steps).flat_map(|plane| rows.iter().map(move |row| (plane, row)));
    output.filled(lines.flat_map(|(plane, row)| cols.iter().map(move |col| mean(plane, row, col))))
}
