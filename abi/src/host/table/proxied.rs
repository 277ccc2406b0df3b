//! The operators that an artifact calls through its proxy executor. A line has torch's name for
//! one, its parameters, and after `=` the defaults of those that are not optional.

use std::iter;

use aotload_ops::cpu::copies::{self, MemoryFormat};
use aotload_ops::cpu::detection::{self, RoiAlign};
use aotload_ops::cpu::elementwise::{self, complex_tanh, unary};
use aotload_ops::cpu::linalg::{self, Job};
use aotload_ops::cpu::pooling::Pooling;
use aotload_ops::cpu::resize::Resize;
use aotload_ops::cpu::{Context, counting, fft, indexing, matmul, ordering};
use aotload_ops::views;
use aotload_tensor::{Dims, Number};
use num_complex::Complex64;

use crate::host::node_arguments::{Absent, Arguments, Real};
use crate::host::{profile, with_context, with_generator};
use crate::nodes::{Node, mismatch};
use crate::{DType, Error, Tensor, TensorError};

type Results = Result<Vec<Tensor>, Error>;

macro_rules! proxied {
    (with $cx:ident; $($($name:literal)|+ ($($arg:ident: $type:ty $(= $default:expr)?),*) => $body:expr;)*) => {
        /// `None` if no line takes these arguments. With no context, nothing runs.
        fn run(name: &str, mut given: Arguments, cx: Option<Context>) -> Option<Results> {
            match name {
                $($($name)|+ => {
                    $(let $arg: $type = given.take(stringify!($arg), None $(.or(Some($default)))?)?;)*
                    #[allow(unused_variables, reason = "a view needs no context")]
                    let work = |$cx: Context| -> Results { Ok($body?.into_results()) };
                    given.are_all_taken().then(|| cx.map_or(Ok(Vec::new()), work))
                })*
                _ => None,
            }
        }
    };
}

proxied! {
    with cx;
    "aten::_linalg_det"(a: &Tensor) => linalg::run(cx, Job::Determinant, a, None);
    "aten::_linalg_slogdet"(a: &Tensor) => linalg::run(cx, Job::SignAndLogarithm, a, None);
    "aten::linalg_lu_factor_ex"(a: &Tensor, _pivot: bool = true, check_errors: bool = false) =>
        checked(check_errors, "linalg.lu_factor", linalg::run(cx, Job::LuFactors, a, None));
    "aten::linalg_inv_ex"(a: &Tensor, check_errors: bool = false) =>
        checked(check_errors, "linalg.inv", linalg::run(cx, Job::Inverse, a, None));
    "aten::_linalg_solve_ex"(a: &Tensor, b: &Tensor, left: bool = true, check_errors: bool = false) =>
        checked(check_errors, "linalg.solve", linalg::run(cx, Job::Solve { is_left: left }, a, Some(b)));
    "aten::linalg_solve_triangular"(
        x: &Tensor, b: &Tensor, upper: bool, left: bool = true, unitriangular: bool = false
    ) => linalg::run(
        cx, Job::SolveTriangular { is_left: left, is_upper: upper, is_unit: unitriangular }, x, Some(b)
    );
    "aten::linalg_cholesky_ex"(x: &Tensor, upper: bool = false, check_errors: bool = false) =>
        checked(check_errors, "linalg.cholesky", linalg::run(cx, Job::Cholesky { is_upper: upper }, x, None));
    "aten::_linalg_eigh"(a: &Tensor, uplo: &str = "L", compute_v: bool = true) => {
        let is_upper = uplo.eq_ignore_ascii_case("U");
        linalg::run(cx, Job::Eigh { is_upper, has_vectors: compute_v }, a, None)
    };
    "aten::_linalg_svd"(
        a: &Tensor, full_matrices: bool = false, compute_uv: bool = true, _driver: Option<&str>
    ) => linalg::run(cx, Job::Svd { is_full: full_matrices, has_vectors: compute_uv }, a, None);
    "aten::linalg_qr"(a: &Tensor, mode: &str = "reduced") =>
        linalg::run(cx, Job::Qr { is_full: mode == "complete", has_q: mode != "r" }, a, None);
    "aten::_linalg_check_errors"(info: &Tensor, api_name: &str, _is_matrix: bool) =>
        linalg::check(info, api_name).map(|()| Vec::new());
    "aten::mm" | "aten::bmm"(x: &Tensor, mat2: &Tensor) => matmul::addmm(cx, [x, mat2], 1.0, None);

    "aten::_fft_c2r"(x: &Tensor, dim: Dims, normalization: i64, last_dim_size: usize) =>
        fft::inverse_to_real(cx, x, &dim, normalization, last_dim_size);
    "aten::_upsample_bilinear2d_aa"(
        x: &Tensor, output_size: Dims, align_corners: bool, scales_h: Option<f64>, scales_w: Option<f64>
    ) => Resize {
        is_cubic: false, sizes: &output_size, aligns_corners: align_corners, factors: [scales_h, scales_w]
    }.run(cx, x);
    "aten::_upsample_bicubic2d_aa"(
        x: &Tensor, output_size: Dims, align_corners: bool, scales_h: Option<f64>, scales_w: Option<f64>
    ) => Resize {
        is_cubic: true, sizes: &output_size, aligns_corners: align_corners, factors: [scales_h, scales_w]
    }.run(cx, x);
    "quantized::max_pool2d"(
        qx: &Tensor, kernel_size: Dims, stride: Dims, padding: Dims, dilation: Dims, ceil_mode: bool
    ) => Pooling { size: kernel_size, stride, padding, rounds_up: ceil_mode, counts_padding: false }
        .maximum_of_bytes(cx, qx, &dilation);
    "torchvision::nms"(dets: &Tensor, scores: &Tensor, iou_threshold: f64) =>
        detection::nms(cx, dets, scores, iou_threshold);
    "torchvision::roi_align"(
        input: &Tensor, rois: &Tensor, spatial_scale: f64, pooled_height: usize, pooled_width: usize,
        sampling_ratio: i64, aligned: bool
    ) => RoiAlign {
        scale: spatial_scale,
        sizes: [pooled_height, pooled_width],
        samples: sampling_ratio.try_into().ok().filter(|&it| it > 0),
        is_aligned: aligned,
    }.run(cx, input, rois);

    "aten::_unique2"(
        x: &Tensor, _sorted: bool = true, return_inverse: bool = false, return_counts: bool = false
    ) => counting::unique(cx, x, true, [return_inverse, return_counts]).map(Vec::from);
    "aten::unique_consecutive"(
        x: &Tensor, return_inverse: bool = false, return_counts: bool = false, _dim: Absent
    ) => counting::unique(cx, x, false, [return_inverse, return_counts]).map(Vec::from);
    "aten::bincount"(x: &Tensor, weights: Option<&Tensor>, minlength: usize = 0) =>
        counting::bincount(cx, x, weights, minlength);
    "aten::median.dim"(x: &Tensor, dim: i64, keepdim: bool = false) =>
        ordering::medians(cx, x, (dim, keepdim), false).map(Vec::from);
    "aten::nanmedian.dim"(x: &Tensor, dim: i64, keepdim: bool = false) =>
        ordering::medians(cx, x, (dim, keepdim), true).map(Vec::from);
    "aten::multinomial"(x: &Tensor, num_samples: usize, replacement: bool = false, _generator: Absent) =>
        with_generator(|random| random.multinomial(cx, x, num_samples, replacement));

    "aten::alias"(x: &Tensor) => Ok::<_, Error>(x.clone());
    "aten::unsqueeze"(x: &Tensor, dim: i64) => views::unsqueeze(x, dim);
    "aten::select.int"(x: &Tensor, dim: i64, index: i64) => views::select(x, dim, index);
    "aten::expand"(x: &Tensor, size: Vec<i64>, _implicit: bool = false) => views::expand(x, &size);
    "aten::diagonal"(x: &Tensor, offset: i64 = 0, dim1: i64 = 0, dim2: i64 = 1) =>
        views::diagonal(x, offset, [dim1, dim2]);
    "aten::full"(size: Dims, fill_value: Number, dtype: DType) => copies::full(cx, dtype, &size, fill_value);
    "aten::scalar_tensor"(s: Number, dtype: DType) => copies::full(cx, dtype, &[], s);
    "aten::clone"(x: &Tensor, memory_format: Option<MemoryFormat>) =>
        copies::converted(cx, x, x.dtype(), memory_format.unwrap_or(MemoryFormat::Preserve));
    "prims::convert_element_type"(a: &Tensor, dtype: DType) =>
        copies::converted(cx, a, dtype, MemoryFormat::Preserve);
    "aten::copy"(x: &Tensor, src: &Tensor) => copies::with_part(cx, x, src, |all| Ok(all.clone()));
    "aten::slice_scatter"(
        x: &Tensor, src: &Tensor, dim: i64 = 0, start: Option<i64>, end: Option<i64>, step: usize = 1
    ) => copies::with_part(cx, x, src, |all| views::slice(all, dim, [start, end], step));
    "aten::select_scatter"(x: &Tensor, src: &Tensor, dim: i64, index: i64) =>
        copies::with_part(cx, x, src, |all| views::select(all, dim, index));
    "aten::constant_pad_nd"(x: &Tensor, pad: Vec<i64>, value: Number = Number::Int(0)) =>
        copies::padded(cx, x, &pad, value);
    "aten::_unsafe_index.Tensor"(x: &Tensor, indices: Vec<Option<&Tensor>>) => indexing::index(cx, x, &indices);
    "aten::index_put_"(
        x: &Tensor, indices: Vec<Option<&Tensor>>, values: &Tensor, accumulate: bool = false
        // SAFETY: as for the operators that compute in place.
    ) => unsafe { indexing::index_put(cx, x, x, &indices, values, accumulate) }.map(|()| x.clone());
    "aten::_conj" | "aten::_conj_physical"(x: &Tensor) => copies::conjugate(cx, x);
    "prims::rev"(a: &Tensor, dims: Vec<i64>) => copies::flip(cx, a, &dims);

    "aten::complex"(real: &Tensor, imag: &Tensor) =>
        elementwise::map(cx, real.dtype().complex(), [real, imag], |[re, im]| {
            Number::Complex(Complex64::new(re.float(), im.float()))
        });
    "aten::neg"(x: &Tensor) => elementwise::negate(cx, x);
    "aten::exp"(x: &Tensor) => unary(cx, x, f64::exp, Complex64::exp);
    "aten::log"(x: &Tensor) => unary(cx, x, f64::ln, Complex64::ln);
    "aten::sqrt"(x: &Tensor) => unary(cx, x, f64::sqrt, Complex64::sqrt);
    "aten::reciprocal"(x: &Tensor) => unary(cx, x, f64::recip, Complex64::finv);
    "aten::sin"(x: &Tensor) => unary(cx, x, f64::sin, Complex64::sin);
    "aten::cos"(x: &Tensor) => unary(cx, x, f64::cos, Complex64::cos);
    "aten::sinh"(x: &Tensor) => unary(cx, x, f64::sinh, Complex64::sinh);
    "aten::cosh"(x: &Tensor) => unary(cx, x, f64::cosh, Complex64::cosh);
    "aten::tanh"(x: &Tensor) => unary(cx, x, f64::tanh, complex_tanh);
    "aten::sub.Tensor"(x: &Tensor, other: &Tensor, alpha: Real = Real(1.0)) =>
        elementwise::add(cx, x, other, -alpha.0);
    "aten::div.Tensor"(x: &Tensor, other: &Tensor) => elementwise::divide(cx, x, other);
    "aten::eq.Tensor"(x: &Tensor, other: &Tensor) => elementwise::compare(cx, x, other, true);
    "aten::ne.Tensor"(x: &Tensor, other: &Tensor) => elementwise::compare(cx, x, other, false);
    "aten::where.self"(condition: &Tensor, x: &Tensor, other: &Tensor) =>
        elementwise::choose(cx, condition, x, other);
    "aten::sum" | "aten::sum.dim_IntList"(
        x: &Tensor, dim: Option<Vec<i64>>, keepdim: bool = false, dtype: Option<DType>
    ) => elementwise::reduce(cx, x, (&dim.unwrap_or_default(), keepdim), dtype, sum);
    "aten::mean" | "aten::mean.dim"(
        x: &Tensor, dim: Option<Vec<i64>>, keepdim: bool = false, dtype: Option<DType>
    ) => elementwise::reduce(cx, x, (&dim.unwrap_or_default(), keepdim), dtype, |values, count| {
        sum(values, count).times(Number::Float(1.0 / count as f64))
    });
    "aten::prod" | "aten::prod.dim_int"(
        x: &Tensor, dim: Option<i64>, keepdim: bool = false, dtype: Option<DType>
    ) => elementwise::reduce(cx, x, (dim.as_slice(), keepdim), dtype, |values, _| {
        values.fold(Number::Int(1), Number::times)
    });
}

/// Whether a line takes the node's arguments, whatever the artifact will pass for them.
pub(crate) fn takes(node: &Node) -> bool {
    let stand_in = Tensor::none();
    let given = Arguments::of(node, &mut iter::repeat(0), &mut iter::repeat(&stand_in));
    given.is_some_and(|given| run(&node.target, given, None).is_some())
}

/// Its results, and how many of the tensors are left to take them.
pub(crate) fn call(
    node: &Node,
    ints: &[i64],
    tensors: &[&Tensor],
) -> Result<(Vec<Tensor>, usize), Error> {
    let (mut ints, mut tensors) = (ints.iter().copied(), tensors.iter().copied());
    let given = Arguments::of(node, &mut ints, &mut tensors)
        .filter(|_| ints.len() == 0)
        .ok_or_else(mismatch)?;
    let _span = profile::operator(&node.target, || given.shapes());
    let negative = || Error::Invalid(format!("{} was given a negative size", node.target));
    Ok((
        with_context(|cx| run(&node.target, given, Some(cx))).ok_or_else(negative)??,
        tensors.len(),
    ))
}

trait IntoResults {
    fn into_results(self) -> Vec<Tensor>;
}

impl IntoResults for Tensor {
    fn into_results(self) -> Vec<Tensor> {
        vec![self]
    }
}

impl IntoResults for Vec<Tensor> {
    fn into_results(self) -> Self {
        self
    }
}

/// The last result tells of errors.
fn checked(checks: bool, name: &str, results: Result<Vec<Tensor>, TensorError>) -> Results {
    let results = results?;
    results.last().filter(|_| checks).map_or(Ok(()), |info| linalg::check(info, name))?;
    Ok(results)
}

fn sum(values: &mut dyn Iterator<Item = Number>, _count: usize) -> Number {
    values.fold(Number::Int(0), Number::plus)
}
