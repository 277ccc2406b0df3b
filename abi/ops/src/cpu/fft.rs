//! Fourier transforms, computed in `f64`.

use std::cmp::Reverse;
use std::f64::consts::TAU;

use aotload_tensor::{DType, Dims, Error, Number, Tensor, strides_in_order};
use num_complex::Complex64;
use rustfft::{FftDirection, FftPlanner};

use super::{Context, Lines, mismatch};

#[derive(Clone, Copy)]
pub enum Transform {
    Complex {
        is_forward: bool,
    },
    /// One side leaves out the half of the last dimension that mirrors the other.
    Real {
        is_one_sided: bool,
    },
}

/// `normalization` is torch's: 0 for none, 1 for the root of the length, and 2 for the length.
pub fn fft(
    cx: Context,
    signal: &Tensor,
    dimensions: &[usize],
    normalization: i64,
    transform: Transform,
) -> Result<Tensor, Error> {
    let Some(&last) = dimensions.last() else { return signal.copy_dense(cx.account) };
    if dimensions.iter().any(|&at| at >= signal.sizes().len()) {
        return Err(mismatch(&[signal]));
    }
    let mut work =
        Tensor::zeros(DType::Complex128, signal.sizes(), cx.account)?.filled(signal.numbers()?)?;
    let direction = match transform {
        Transform::Complex { is_forward: false } => FftDirection::Inverse,
        _ => FftDirection::Forward,
    };
    let mut planner = FftPlanner::new();
    for &dimension in dimensions.iter().filter(|_| signal.numel() > 0) {
        let (lines, cells) = (Lines::of(&work, dimension as i64)?, work.elements_mut()?);
        let (plan, mut line) = (planner.plan_fft(lines.len, direction), Vec::new());
        let mut scratch = vec![Complex64::ZERO; plan.get_inplace_scratch_len()];
        let divisor = (lines.len as f64).powf(normalization as f64 / 2.0);
        for (sources, targets) in lines.each().zip(lines.each()) {
            line.clear();
            line.extend(sources.map(|at| cells.get(at).complex()));
            plan.process_with_scratch(&mut line, &mut scratch);
            targets
                .zip(&line)
                .for_each(|(at, value)| cells.set(at, Number::Complex(value / divisor)));
        }
    }
    if let Transform::Real { is_one_sided: true } = transform {
        work = work.narrow(last, 0, signal.sizes()[last] / 2 + 1)?;
    }
    let strides =
        strides_in_order(work.sizes(), order_of_result(signal, dimensions, transform).into_iter())?;
    Tensor::allocate(signal.dtype().complex(), work.sizes().into(), strides, cx.account)?
        .filled(work.numbers()?)
}

/// The real signal, `len` long in the last of the dimensions, that has this half of a spectrum.
pub fn inverse_to_real(
    cx: Context,
    spectrum: &Tensor,
    dimensions: &[usize],
    normalization: i64,
    len: usize,
) -> Result<Tensor, Error> {
    let (inverse, refusal) = (Transform::Complex { is_forward: false }, || mismatch(&[spectrum]));
    let (&last, others) = dimensions.split_last().ok_or_else(refusal)?;
    let half = if others.is_empty() {
        spectrum.clone()
    } else {
        fft(cx, spectrum, others, normalization, inverse)?
    };
    let mut sizes = Dims::from(half.sizes());
    *sizes.get_mut(last).filter(|it| **it > len / 2 && len > 0).ok_or_else(refusal)? = len;
    let strides = strides_in_order(&sizes, order_of_result(&half, &[last], inverse).into_iter())?;
    let mut signal = Tensor::allocate(half.dtype().real(), sizes, strides, cx.account)?;
    let (sources, targets) = (Lines::of(&half, last as i64)?, Lines::of(&signal, last as i64)?);
    let (from, to, plan) =
        (half.elements()?, signal.elements_mut()?, FftPlanner::new().plan_fft_inverse(len));
    let (mut line, mut scratch) =
        (Vec::new(), vec![Complex64::ZERO; plan.get_inplace_scratch_len()]);
    let divisor = (len as f64).powf(normalization as f64 / 2.0);
    for (sources, targets) in sources.each().zip(targets.each()) {
        line.clear();
        line.extend(sources.take(len / 2 + 1).map(|at| from.get(at).complex()));
        (line.len()..len).for_each(|at| line.push(line[len - at].conj()));
        plan.process_with_scratch(&mut line, &mut scratch);
        targets.zip(&line).for_each(|(at, value)| to.set(at, Number::Float(value.re / divisor)));
    }
    Ok(signal)
}

/// As with MKL: the other dimensions and then the transformed ones, each in the signal's order.
fn order_of_result(signal: &Tensor, dimensions: &[usize], transform: Transform) -> Dims {
    let mut order =
        Dims::from_iter((0..signal.sizes().len()).filter(|at| !dimensions.contains(at)));
    let others = order.len();
    order.extend_from_slice(dimensions);
    let movable = order.len() - usize::from(matches!(transform, Transform::Real { .. }));
    for part in [0..others, others..movable] {
        order[part].sort_by_key(|&at| Reverse(signal.strides()[at]));
    }
    order
}

/// The periodic one.
pub fn hann_window(cx: Context, dtype: DType, len: usize) -> Result<Tensor, Error> {
    let value =
        |at: usize| if len == 1 { 1.0 } else { 0.5 - 0.5 * (TAU * at as f64 / len as f64).cos() };
    Tensor::zeros(dtype, &[len], cx.account)?.filled((0..len).map(value).map(Number::Float))
}
