//! Arithmetic that Inductor leaves to us, which is mostly that on complex numbers.

use aotload_tensor::{DType, Dims, Error, Number, Tensor, row_major, strides_in_order, wrap};
use num_complex::Complex64;

use super::{Context, broadcast};

/// Applies `function` to the operands' elements, broadcast against each other.
pub fn map<const N: usize>(
    cx: Context,
    dtype: DType,
    operands: [&Tensor; N],
    function: impl Fn([Number; N]) -> Number,
) -> Result<Tensor, Error> {
    let sizes = broadcast(operands.map(Tensor::sizes));
    let expanded: Vec<Tensor> =
        operands.iter().map(|it| it.expand(&sizes)).collect::<Result<_, _>>()?;
    let output =
        Tensor::allocate(dtype, sizes.clone(), strides_like(&sizes, &expanded)?, cx.account)?;
    let mut values: Vec<_> = expanded.iter().map(Tensor::numbers).collect::<Result<_, _>>()?;
    let next = || function(std::array::from_fn(|at| values[at].next().unwrap_or(Number::Int(0))));
    output.filled(std::iter::repeat_with(next))
}

/// torch orders two dimensions as the first operand does in which both move.
fn strides_like(sizes: &[usize], operands: &[Tensor]) -> Result<Dims, Error> {
    let plain = row_major(sizes)?;
    if operands.iter().all(|it| it.has_strides(&plain)) {
        return Ok(plain);
    }
    let lies_outside = |one: usize, other: usize| {
        let moving = operands
            .iter()
            .map(|it| (it.strides()[one], it.strides()[other]))
            .filter(|it| it.0 != 0 && it.1 != 0);
        moving.filter(|it| it.0 != it.1 || sizes[one] > sizes[other]).map(|it| it.0 >= it.1).next()
    };
    let mut inner_first = Dims::from_iter((0..sizes.len()).rev());
    for mut moving in 1..sizes.len() {
        for before in (0..moving).rev() {
            match lies_outside(inner_first[before], inner_first[moving]) {
                Some(true) => inner_first.swap(before, std::mem::replace(&mut moving, before)),
                Some(false) => break,
                None => {}
            }
        }
    }
    strides_in_order(sizes, inner_first.into_iter().rev())
}

/// Booleans, integers, floats and then complex numbers.
fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_inexact()) + u8::from(dtype.is_complex())
}

/// `torch.promote_types`
pub fn promoted(one: DType, other: DType) -> DType {
    let (low, high) = if (category(one), one.size()) <= (category(other), other.size()) {
        (one, other)
    } else {
        (other, one)
    };
    match (low, high) {
        (DType::F64, DType::Complex64) => DType::Complex128,
        (DType::F16, DType::Bf16) | (DType::Bf16, DType::F16) => DType::F32,
        (DType::U8, DType::I8) | (DType::I8, DType::U8) => DType::I16,
        _ => high,
    }
}

/// `torch.result_type`, in which a tensor with no dimensions counts only for its category.
fn result_type(one: &Tensor, other: &Tensor) -> DType {
    let (full, bare) = match (one.sizes().is_empty(), other.sizes().is_empty()) {
        (false, true) => (one.dtype(), other.dtype()),
        (true, false) => (other.dtype(), one.dtype()),
        _ => return promoted(one.dtype(), other.dtype()),
    };
    match category(bare) > category(full) {
        true if bare.is_complex() && full.is_inexact() => full.complex(),
        true => bare,
        false => full,
    }
}

/// The C interface makes every scalar a double, so torch gives a float even for integers.
fn with_scalar(tensor: &Tensor) -> DType {
    if tensor.dtype().is_inexact() { tensor.dtype() } else { DType::F32 }
}

pub fn add(cx: Context, one: &Tensor, other: &Tensor, alpha: f64) -> Result<Tensor, Error> {
    map(cx, result_type(one, other), [one, other], |[one, other]| {
        one.plus(other.times(Number::of_scalar(alpha)))
    })
}

pub fn multiply(cx: Context, one: &Tensor, other: &Tensor) -> Result<Tensor, Error> {
    map(cx, result_type(one, other), [one, other], |[one, other]| one.times(other))
}

/// A function of real numbers, with its counterpart for complex ones.
pub fn unary(
    cx: Context,
    tensor: &Tensor,
    real: fn(f64) -> f64,
    complex: fn(Complex64) -> Complex64,
) -> Result<Tensor, Error> {
    map(cx, with_scalar(tensor), [tensor], |[it]| match it {
        Number::Complex(value) => Number::Complex(complex(value)),
        other => Number::Float(real(other.float())),
    })
}

/// The usual formula overflows where the result is ±1.
pub fn complex_tanh(value: Complex64) -> Complex64 {
    if value.re.abs() > 20.0 { value.re.signum().into() } else { value.tanh() }
}

pub fn negate(cx: Context, tensor: &Tensor) -> Result<Tensor, Error> {
    map(cx, tensor.dtype(), [tensor], |[it]| it.times(Number::Int(-1)))
}

pub fn divide(cx: Context, one: &Tensor, other: &Tensor) -> Result<Tensor, Error> {
    let dtype = Some(result_type(one, other)).filter(|it| it.is_inexact()).unwrap_or(DType::F32);
    map(cx, dtype, [one, other], |[one, other]| match (one, other.complex()) {
        (_, divisor) if divisor.im != 0.0 => Number::Complex(one.complex().fdiv(divisor)),
        (_, divisor) => Number::Complex(one.complex() / divisor.re),
    })
}

pub fn compare(
    cx: Context,
    one: &Tensor,
    other: &Tensor,
    wants_equal: bool,
) -> Result<Tensor, Error> {
    let common = |it: &Tensor| it.to_dtype(result_type(one, other), cx.account);
    let found = map(cx, DType::Bool, [&common(one)?, &common(other)?], |pair| {
        let is_equal = match pair {
            [Number::Int(one), Number::Int(other)] => one == other,
            [one, other] => one.complex() == other.complex(),
        };
        Number::Int((is_equal == wants_equal).into())
    })?;
    let operands = [one.expand(found.sizes())?, other.expand(found.sizes())?];
    found.with_strides(&strides_like(found.sizes(), &operands)?, cx.account)
}

/// `torch.where`
pub fn choose(
    cx: Context,
    condition: &Tensor,
    one: &Tensor,
    other: &Tensor,
) -> Result<Tensor, Error> {
    map(cx, result_type(one, other), [condition, one, other], |[condition, one, other]| {
        if condition.is_true() { one } else { other }
    })
}

/// Over these dimensions, or with none over all. `reduce` gets the values of one result.
pub fn reduce(
    cx: Context,
    tensor: &Tensor,
    (dimensions, keeps_them): (&[i64], bool),
    dtype: Option<DType>,
    reduce: fn(&mut dyn Iterator<Item = Number>, usize) -> Number,
) -> Result<Tensor, Error> {
    let dtype =
        dtype.unwrap_or(if tensor.dtype().is_inexact() { tensor.dtype() } else { DType::I64 });
    let (tensor, rank) = (tensor.to_dtype(dtype, cx.account)?, tensor.sizes().len());
    let given: Dims = dimensions
        .iter()
        .map(|&it| wrap(it, rank.max(1), "dimension"))
        .collect::<Result<_, _>>()?;
    let (reduced, kept): (Dims, Dims) =
        (0..rank).partition(|it| given.is_empty() || given.contains(it));
    let size =
        |at| if kept.contains(&at) { Some(tensor.sizes()[at]) } else { keeps_them.then_some(1) };
    let output = Tensor::zeros(dtype, &Dims::from_iter((0..rank).filter_map(size)), cx.account)?;
    let count = reduced.iter().map(|&at| tensor.sizes()[at]).product();
    let ordered = tensor.permute(kept.iter().chain(&reduced).copied());
    let mut values = ordered.numbers()?;
    output.filled(std::iter::repeat_with(|| reduce(&mut values.by_ref().take(count), count)))
}

/// `tensor * factor + term`
pub fn affine(cx: Context, tensor: &Tensor, factor: f64, term: f64) -> Result<Tensor, Error> {
    map(cx, with_scalar(tensor), [tensor], |[it]| {
        it.times(Number::Float(factor)).plus(Number::Float(term))
    })
}

pub fn power(cx: Context, tensor: &Tensor, exponent: f64) -> Result<Tensor, Error> {
    map(cx, with_scalar(tensor), [tensor], |[it]| match (it, exponent as i32) {
        (Number::Complex(it), whole) if f64::from(whole) == exponent => {
            Number::Complex(it.powi(whole))
        }
        (Number::Complex(it), _) => Number::Complex(it.powf(exponent)),
        (real, _) => Number::Float(real.float().powf(exponent)),
    })
}

pub fn abs(cx: Context, tensor: &Tensor) -> Result<Tensor, Error> {
    map(cx, tensor.dtype().real(), [tensor], |[it]| match it {
        Number::Int(value) => Number::Int(value.wrapping_abs()),
        _ => Number::Float(it.complex().norm()),
    })
}

pub fn angle(cx: Context, tensor: &Tensor) -> Result<Tensor, Error> {
    map(cx, with_scalar(tensor).real(), [tensor], |[it]| match it {
        Number::Complex(value) => Number::Float(value.arg()),
        // Adding zero drops the sign of a zero, which torch ignores in a real number.
        real => Number::Float(0f64.atan2(real.float() + 0.0)),
    })
}

pub fn polar(cx: Context, radius: &Tensor, angle: &Tensor) -> Result<Tensor, Error> {
    map(cx, radius.dtype().complex(), [radius, angle], |[radius, angle]| {
        Number::Complex(Complex64::from_polar(radius.float(), angle.float()))
    })
}
