//! The layers of a frozen export, in floats or in int8, with what Inductor has fused into them.

use std::borrow::Cow;

use aotload_kernels::{
    self as kernels, Activation, Combination, Element, Encoding, Finish, Float, Isa, Prepacked,
};
use aotload_tensor::{Blocking, DType, Dims, Error, Storage, Tensor, row_major};

use super::convolution::convolution;
use super::decoder::elements;
use super::{Context, float_of, kernel_error, matmul, mismatch, reshape};
use crate::convolution::{Geometry, Shape};
use crate::shapes::image_strides;
use crate::work;

/// A level stands for `(level - zero) * scale`.
#[derive(Clone, Copy)]
pub struct Levels {
    pub scale: f64,
    pub zero: i64,
}

/// What follows the sums.
#[derive(Clone, Copy)]
pub struct Fusion<'a> {
    pub bias: Option<&'a Tensor>,
    /// For int8: the input's levels, and the weights' scales.
    pub quantized: Option<(Levels, &'a Tensor)>,
    pub other: Option<Other<'a>>,
    pub activation: Activation,
    /// By default, the type is the input's.
    pub output: (Option<DType>, Levels),
}

#[derive(Clone, Copy)]
pub struct Other<'a> {
    pub tensor: &'a Tensor,
    pub how: Combination,
    pub levels: Levels,
    /// Whether it takes the result.
    pub is_output: bool,
}

impl Levels {
    pub const PLAIN: Self = Self { scale: 1.0, zero: 0 };

    fn encoding(self, dtype: DType) -> Result<Encoding, Error> {
        let element = match (dtype, float_of(dtype)) {
            (DType::U8, _) => Element::U8,
            (DType::I8, _) => Element::Signed(Float::I8),
            (_, Some(float)) => Element::Signed(float),
            _ => return Err(Error::Unsupported(format!("a frozen layer in {dtype}"))),
        };
        Ok(Encoding { element, scale: self.scale as f32, zero: self.zero as f32 })
    }
}

impl<'a> Fusion<'a> {
    /// With an activation by torch's name for it.
    pub fn new(
        bias: Option<&'a Tensor>,
        name: &str,
        scalars: &[f64],
        algorithm: &str,
    ) -> Result<Self, Error> {
        let activation = match (name, scalars) {
            ("" | "none", _) => Activation::Identity,
            ("relu", _) => Activation::Clamp(0.0, f32::INFINITY),
            ("hardtanh", &[least, most]) => Activation::Clamp(least as f32, most as f32),
            ("leaky_relu", &[slope]) => Activation::LeakyRelu(slope as f32),
            ("sigmoid", _) => Activation::Sigmoid,
            ("swish", _) => Activation::Swish,
            ("tanh", _) => Activation::Tanh,
            ("hardsigmoid", _) => Activation::HardSigmoid,
            ("hardswish", _) => Activation::HardSwish,
            ("gelu", _) if algorithm == "tanh" => Activation::GeluByTanh,
            ("gelu", _) => Activation::Gelu,
            _ => {
                return Err(Error::Unsupported(format!("the fused activation {name} {scalars:?}")));
            }
        };
        Ok(Self { bias, quantized: None, other: None, activation, output: (None, Levels::PLAIN) })
    }

    /// With a second operand. torch's `sum` adds in place.
    pub fn with(self, name: &str, tensor: &'a Tensor) -> Result<Self, Error> {
        let how = match name {
            "add" | "sum" => Combination::Add,
            "sub" => Combination::Subtract,
            "mul" => Combination::Multiply,
            "div" => Combination::Divide,
            _ => return Err(Error::Unsupported(format!("the fused operator {name}"))),
        };
        Ok(Self {
            other: Some(Other { tensor, how, levels: Levels::PLAIN, is_output: name == "sum" }),
            ..self
        })
    }

    pub fn with_others_levels(self, scale: f64, zero: i64) -> Self {
        Self { other: self.other.map(|it| Other { levels: Levels { scale, zero }, ..it }), ..self }
    }

    /// Makes a tensor with these sizes and dense strides, and has `kernel` finish sums into it.
    ///
    /// # Safety
    /// No other thread may use a second operand that takes the result.
    unsafe fn result(
        &self,
        cx: Context,
        input: &Tensor,
        (sizes, strides): (&[usize], &[usize]),
        kernel: impl FnOnce(Finish, &mut [u8]) -> Result<(), Error>,
    ) -> Result<Tensor, Error> {
        let other = self.other.map(|it| {
            Ok::<_, Error>((it, it.tensor.expand(sizes)?.with_strides(strides, cx.account)?))
        });
        let other = other.transpose()?;
        let (dtype, levels) = (self.output.0.unwrap_or(input.dtype()), self.output.1);
        let (output, other) = match &other {
            Some((it, dense)) if it.is_output && !dense.overlaps(input)? => {
                (dense.clone(), Some((it, None)))
            }
            _ => {
                let dtype =
                    other.as_ref().filter(|it| it.0.is_output).map_or(dtype, |it| it.1.dtype());
                let output =
                    Tensor::allocate_in(None, dtype, sizes.into(), strides.into(), cx.account)?;
                (
                    output,
                    other
                        .as_ref()
                        .map(|(it, dense)| dense.bytes().map(|bytes| (it, Some(bytes))))
                        .transpose()?,
                )
            }
        };
        let other = other.map(|(it, bytes)| {
            it.levels.encoding(it.tensor.dtype()).map(|encoding| (it.how, encoding, bytes))
        });
        let (other, activation, encoding) =
            (other.transpose()?, self.activation, levels.encoding(output.dtype())?);
        if output.numel() > 0 {
            let finish =
                Finish { offsets: &[], scales: &[], bias: &[], other, activation, encoding };
            // SAFETY: the output is new, or the caller vouches for it and it lies apart from the input.
            kernel(finish, unsafe { output.bytes_in_place() }?)?;
        }
        match self.other.filter(|it| it.is_output) {
            Some(it) => {
                // SAFETY: the caller's promise.
                unsafe { it.tensor.copy_from(&output, cx.account) }.map(|()| it.tensor.clone())
            }
            None => Ok(output),
        }
    }

    /// For dense `sums` in floats, which have their bias.
    ///
    /// # Safety
    /// As above.
    unsafe fn applied_to(&self, cx: Context, sums: Tensor, cols: usize) -> Result<Tensor, Error> {
        if self.other.is_none() && self.activation == Activation::Identity {
            return Ok(sums);
        }
        let source = (sums.bytes()?, Levels::PLAIN.encoding(sums.dtype())?.element);
        // SAFETY: the caller's promise.
        unsafe {
            self.result(cx, &sums, (sums.sizes(), sums.strides()), |finish, output| {
                cx.run(|cpu| kernels::finish(cpu, source, cols, finish, output))
            })
        }
    }
}

/// The weights are `[outputs, inputs]`, or in int8 the other way round.
///
/// # Safety
/// No other thread may use a second operand that takes the result.
pub unsafe fn linear(
    cx: Context,
    input: &Tensor,
    weights: &Tensor,
    fusion: Fusion,
) -> Result<Tensor, Error> {
    let (&[ref batch @ .., width], &[first, second]) = (input.sizes(), weights.sizes()) else {
        return Err(mismatch(&[input, weights]));
    };
    let is_turned = fusion.quantized.is_some();
    let [made, seen] = if is_turned { [second, first] } else { [first, second] };
    if seen != width {
        return Err(mismatch(&[input, weights]));
    }
    let rows = reshape(cx, input, &[batch.iter().product(), width])?;
    let sizes = Dims::from_iter(batch.iter().copied().chain([made]));
    let strided = match weights.storage().as_packed() {
        Some((Blocking { strides: Some(strides), .. }, bytes)) if !is_turned => {
            // SAFETY: the view is only read, and ends before the weights do.
            let storage = unsafe { Storage::borrow(None, bytes.as_ptr().cast_mut(), bytes.len()) };
            Tensor::over(storage, weights.dtype(), weights.sizes().into(), strides.clone(), 0)
        }
        None if !is_turned => weights.clone(),
        _ => {
            let layer = Layer::of(weights, is_turned)?;
            let geometry = Geometry::pointwise();
            let image = rows.reinterpret(
                [rows.sizes()[0], seen, 1, 1].into(),
                [seen, 1, seen, seen].into(),
                0,
            )?;
            // SAFETY: the caller's promise.
            return unsafe { layer.run(cx, &image, &geometry, Some(&sizes), fusion) };
        }
    };
    let sums =
        matmul::addmm(cx, [&rows, &strided.permute([1, 0])], 1.0, fusion.bias.map(|it| (1.0, it)))?;
    // SAFETY: the caller's promise.
    unsafe { fusion.applied_to(cx, reshape(cx, &sums, &sizes)?, made) }
}

/// # Safety
/// As for [`linear`].
pub unsafe fn convolve(
    cx: Context,
    image: &Tensor,
    weights: &Tensor,
    geometry: &Geometry,
    fusion: Fusion,
) -> Result<Tensor, Error> {
    // An export with dynamic sizes leaves its floats as they are.
    if weights.storage().as_packed().is_none() && fusion.quantized.is_none() {
        let sums = convolution(cx, image, weights, fusion.bias, geometry)?;
        let cols = sums.sizes()[1];
        // SAFETY: the caller's promise.
        return unsafe { fusion.applied_to(cx, sums, cols) };
    }
    // SAFETY: the caller's promise.
    unsafe { Layer::of(weights, false)?.run(cx, image, geometry, None, fusion) }
}

/// Packed weights.
struct Layer<'a> {
    blocking: &'a Blocking,
    bytes: &'a [u8],
    dtype: DType,
    /// The offsets of the groups, and within a group of the outputs and of the channels.
    offsets: [&'a [usize]; 3],
    taps: Vec<usize>,
    /// The taps along each axis. A linear layer has two axes of one.
    window: Dims,
}

impl<'a> Layer<'a> {
    fn of(weights: &'a Tensor, is_turned: bool) -> Result<Self, Error> {
        let plain = || Error::Unsupported("an int8 layer whose weights are not packed".into());
        let (blocking, bytes) = weights.storage().as_packed().ok_or_else(plain)?;
        let (offsets, axes) = match &blocking.offsets[..] {
            [groups, made, seen, axes @ ..] if axes.len() + 2 == weights.sizes().len() => {
                ([&groups[..], made, seen], axes)
            }
            [seen, made] if is_turned => ([&[0][..], made, seen], &[][..]),
            [made, seen, axes @ ..] => ([&[0][..], made, seen], axes),
            _ => return Err(mismatch(&[weights])),
        };
        let window =
            if axes.is_empty() { [1, 1][..].into() } else { axes.iter().map(Vec::len).collect() };
        let taps = axes.iter().fold(vec![0], |outer, axis| Vec::from_iter(sums(&outer, axis)));
        Ok(Self { blocking, bytes, dtype: weights.dtype(), offsets, taps, window })
    }

    /// In torch's order of dimensions, which for a transposed convolution has the channels first.
    fn sizes(&self, transposed: bool) -> Dims {
        let [groups, made, seen] = self.offsets.map(<[usize]>::len);
        let first = if transposed { [groups * seen, made] } else { [groups * made, seen] };
        first.into_iter().chain(self.window.iter().copied()).collect()
    }

    /// A copy in f32, for the layouts that the kernel does not read.
    fn unpacked(&self, cx: Context, float: Float, transposed: bool) -> Result<Tensor, Error> {
        let [groups, made, seen] = self.offsets;
        let [outer, inner] = if transposed { [seen, made] } else { [made, seen] };
        let filter = Vec::from_iter(sums(inner, &self.taps));
        let filters = Vec::from_iter(sums(groups, outer));
        let values = sums(&filters, &filter).map(|at| float.read(&self.bytes[at * float.size()..]));
        let mut copy = Tensor::zeros(DType::F32, &self.sizes(transposed), cx.account)?;
        copy.bytes_mut()?
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(values)
            .for_each(|(to, it)| *to = it.to_le_bytes());
        Ok(copy)
    }

    fn totals(&self) -> &[i32] {
        self.blocking.totals.get_or_init(|| {
            let [groups, made, seen] = self.offsets;
            let filter = Vec::from_iter(sums(seen, &self.taps));
            let total = |first: usize| {
                filter.iter().map(|at| i32::from(self.bytes[first + at].cast_signed())).sum()
            };
            sums(groups, made).map(total).collect()
        })
    }

    /// The result has its channels innermost. A linear layer's has `row_major_sizes`.
    ///
    /// # Safety
    /// As for [`linear`].
    unsafe fn run(
        &self,
        cx: Context,
        image: &Tensor,
        geometry: &Geometry,
        row_major_sizes: Option<&[usize]>,
        fusion: Fusion,
    ) -> Result<Tensor, Error> {
        let Shape { axes, sizes, seen, made } =
            geometry.shape(image, &self.sizes(geometry.transposed), fusion.bias)?;
        let (Element::Signed(float), true) = (
            Levels::PLAIN.encoding(self.dtype)?.element,
            (self.dtype == DType::I8) == fusion.quantized.is_some(),
        ) else {
            return Err(Error::Unsupported(format!(
                "this frozen layer with {} weights",
                self.dtype
            )));
        };
        let (cols, element) = (sizes[1], Levels::PLAIN.encoding(image.dtype())?.element);
        let image = image.with_strides(&image_strides(image.sizes(), true)?, cx.account)?;
        let strides = row_major_sizes.map_or_else(|| image_strides(&sizes, true), row_major)?;
        let layout = (row_major_sizes.unwrap_or(&sizes), &strides[..]);
        let bias = fusion
            .bias
            .map(|it| elements::<f32>(cx, it, DType::F32))
            .transpose()?
            .unwrap_or_default();
        let (mut scales, mut zero) = (Cow::default(), 0);
        if let Some((levels, own)) = fusion.quantized {
            scales = elements::<f32>(cx, own, DType::F32)?;
            scales = scales.iter().cycle().take(cols).map(|it| it * levels.scale as f32).collect();
            zero = levels.zero;
        }
        let [groups, outputs, channels] = self.offsets;
        let weights =
            Prepacked { bytes: self.bytes, float, groups, outputs, channels, taps: &self.taps };
        let isa = cx.isa.map_or_else(Isa::best, Ok).map_err(kernel_error)?;
        let padding = u8::try_from(zero + if image.dtype() == DType::I8 { 128 } else { 0 });
        let (scales, bias) = (&scales[..], &bias[..]);
        let kernel = |finish: Finish, output: &mut [u8]| {
            let finish = Finish { scales, bias, ..finish };
            if let (Ok(padding), true) = (padding, made * seen > 1 && weights.is_readable(isa)) {
                work::note(
                    sizes.iter().product::<usize>() * seen * self.taps.len(),
                    self.bytes.len(),
                );
                let offsets = match (float, padding) {
                    (Float::I8, 0) => vec![0; cols],
                    (Float::I8, _) => self
                        .totals()
                        .iter()
                        .map(|it| it.wrapping_mul(-i32::from(padding)))
                        .collect(),
                    _ => Vec::new(),
                };
                let (input, finish) =
                    ((image.bytes()?, element, padding), Finish { offsets: &offsets, ..finish });
                let geometry = (axes, geometry.transposed);
                return cx.run(|cpu| {
                    kernels::prepacked_convolution(cpu, input, weights, geometry, finish, output)
                });
            }
            let sums = convolution(
                cx,
                &centred(cx, &image, zero)?,
                &self.unpacked(cx, float, geometry.transposed)?,
                None,
                geometry,
            )?;
            let sums = sums.with_strides(&image_strides(&sizes, true)?, cx.account)?;
            let source = (sums.bytes()?, Element::Signed(Float::F32));
            cx.run(|cpu| kernels::finish(cpu, source, cols, finish, output))
        };
        // SAFETY: the caller's promise.
        unsafe { fusion.result(cx, &image, layout, kernel) }
    }
}

/// Of each of `outer` with each of `inner`.
fn sums<'a>(outer: &'a [usize], inner: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
    outer.iter().flat_map(move |first| inner.iter().map(move |it| first + it))
}

/// A dense image less `zero`, in f32.
fn centred(cx: Context, image: &Tensor, zero: i64) -> Result<Tensor, Error> {
    if image.dtype() == DType::F32 {
        return Ok(image.clone());
    }
    let mut wide = Tensor::allocate_in(
        None,
        DType::F32,
        image.sizes().into(),
        image.strides().into(),
        cx.account,
    )?;
    let element = Levels::PLAIN.encoding(image.dtype())?.element;
    let (cols, bias) = (image.sizes()[1], vec![-zero as f32; image.sizes()[1]]);
    let finish = Finish {
        offsets: &[],
        scales: &[],
        bias: &bias,
        other: None,
        activation: Activation::Identity,
        encoding: Encoding::plain(Element::Signed(Float::F32)),
    };
    let (source, target) = ((image.bytes()?, element), wide.bytes_mut()?);
    cx.run(|cpu| kernels::finish(cpu, source, cols, finish, target)).map(|()| wide)
}
