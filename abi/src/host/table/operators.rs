//! The host functions that compute on the CPU or allocate. A line gives the C entry point and
//! binds its name.

use aotload_ops::Paging;
use aotload_ops::cpu::convolution::convolution;
use aotload_ops::cpu::decoder;
use aotload_ops::cpu::embedding_bag::{self, Bags};
use aotload_ops::cpu::fft::{self, Transform};
use aotload_ops::cpu::linalg::{self, Job};
use aotload_ops::cpu::lstm::{Layer, lstm};
use aotload_ops::cpu::pooling::{Pooling, Windows};
use aotload_ops::cpu::random::Distribution::{
    self, Bernoulli, Exponential, Integers, Normal, Uniform,
};
use aotload_ops::cpu::{
    Context, attention, copies, distances, elementwise, indexing, matmul, ordering, recurrent,
    scans, scatter,
};
use aotload_tensor::DEVICE_CPU;
use aotload_tensor::Number::{self, Complex, Float, Int};
use num_complex::{Complex32, Complex64, c64};

use super::entries::{entry_body, operators};
use crate::host::arguments::{
    DimsPointer, List, NewTensor, OptionalTensor, Text, geometry, non_negative, set_all, slots_of,
};
use crate::host::streamed::{self, with_weight};
use crate::host::{noting_size, on_callers_thread, tensors, with_context, with_generator};
use crate::{DType, Error, Tensor, TensorError};

/// An optional one of torch's codes, such as a type's.
type Code<'a> = Option<&'a i32>;

operators! {
    computing with cx {
        aoti_torch_cpu_aotload_linear(
            input: &Tensor, weights: &Tensor, bias: OptionalTensor, outputs: i64, out: NewTensor
        ) = out.set(noting_size(streamed::linear(cx, input, weights, bias.copied().flatten(), non_negative(outputs)?)?));
        aoti_torch_cpu_aotload_expert_linear(
            input: &Tensor, weights: &Tensor, experts: &Tensor, outputs: i64, out: NewTensor
        ) = out.set(noting_size(streamed::expert_linear(cx, [input, weights, experts], non_negative(outputs)?)?));
        aoti_torch_cpu_aotload_embedding(
            weights: &Tensor, indices: &Tensor, count: i64, width: i64, out: NewTensor
        ) = out.set(noting_size(decoder::embedding(cx, weights, indices, [non_negative(count)?, non_negative(width)?])?));

        aoti_torch_cpu__weight_int8pack_mm(
            left: &Tensor, weights: &Tensor, scales: &Tensor, out: NewTensor
        ) = out.set(with_weight([weights], |[it]| matmul::int8_matmul(cx, left, it, scales))?);
        aoti_torch_cpu__weight_int4pack_mm_cpu_tensor(
            left: &Tensor, weights: &Tensor, _group_len: &Tensor, scales: &Tensor, out: NewTensor
        ) = {
            let packing = on_callers_thread("a matmul", |host| Ok(host.settings.int4_packing))?;
            out.set(with_weight([weights], |[it]| matmul::int4_matmul(cx, left, it, scales, packing))?)
        };
        aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu(
            q: &Tensor, k: &Tensor, v: &Tensor, dropout: f64, causal: i32, mask: OptionalTensor,
            scale: Option<&f64>, out: NewTensor, log_sums: NewTensor
        ) = set_all([out, log_sums], attention::flash_attention(
            cx, [q, k, v], mask.copied().flatten(), dropout, causal != 0, scale.copied()
        )?);

        aoti_torch_cpu_convolution(
            image: &Tensor, weights: &Tensor, bias: OptionalTensor,
            stride: DimsPointer [stride_len], stride_len: i64, padding: DimsPointer [padding_len], padding_len: i64,
            dilation: DimsPointer [dilation_len], dilation_len: i64, transposed: i32,
            output_padding: DimsPointer [output_padding_len], output_padding_len: i64, groups: i64, out: NewTensor
        ) = {
            let geometry = &geometry([stride, padding, dilation], (transposed, output_padding), groups)?;
            out.set(with_weight([weights], |[it]| convolution(cx, image, it, bias.copied().flatten(), geometry))?)
        };
        aoti_torch_cpu__adaptive_avg_pool2d | aoti_torch_cpu__adaptive_avg_pool3d(
            image: &Tensor, sizes: DimsPointer [len], len: i64, out: NewTensor
        ) = out.set(Windows::adaptive(image, &sizes)?.average(cx, None)?);
        aoti_torch_cpu_adaptive_max_pool2d | aoti_torch_cpu_adaptive_max_pool3d(
            image: &Tensor, sizes: DimsPointer [len], len: i64, values: NewTensor, indices: NewTensor
        ) = set_all([values, indices], Windows::adaptive(image, &sizes)?.maximum(cx)?);
        aoti_torch_cpu_avg_pool2d(
            image: &Tensor, size: DimsPointer [size_len], size_len: i64, stride: DimsPointer [stride_len], stride_len: i64,
            padding: DimsPointer [padding_len], padding_len: i64, rounds_up: i32, counts_padding: i32,
            divisor: Option<&i64>, out: NewTensor
        ) = {
            let pooling = Pooling { size, stride, padding, rounds_up: rounds_up != 0, counts_padding: counts_padding != 0 };
            out.set(pooling.windows(image, 2)?.average(cx, divisor.copied())?)
        };
        aoti_torch_cpu_avg_pool3d(
            image: &Tensor, size: DimsPointer [size_len], size_len: i64, stride: DimsPointer [stride_len], stride_len: i64,
            padding: DimsPointer [padding_len], padding_len: i64, rounds_up: i32, counts_padding: i32,
            divisor: Option<&i64>, out: NewTensor
        ) = {
            let pooling = Pooling { size, stride, padding, rounds_up: rounds_up != 0, counts_padding: counts_padding != 0 };
            out.set(pooling.windows(image, 3)?.average(cx, divisor.copied())?)
        };

        aoti_torch_cpu_cholesky_solve(right: &Tensor, factor: &Tensor, upper: i32, out: NewTensor) =
            out.set(linalg::run(cx, Job::CholeskySolve { is_upper: upper != 0 }, factor, Some(right))?.remove(0));
        aoti_torch_cpu_cholesky_inverse(factor: &Tensor, upper: i32, out: NewTensor) =
            out.set(linalg::run(cx, Job::CholeskyInverse { is_upper: upper != 0 }, factor, None)?.remove(0));
        aoti_torch_cpu_reshape(x: &Tensor, sizes: List<i64> [len], len: i64, out: NewTensor) =
            out.set(copies::reshape(cx, x, sizes)?);

        aoti_torch_cpu_cumsum(x: &Tensor, dimension: i64, dtype: Option<&i32>, out: NewTensor) =
            out.set(scans::scan(cx, x, dimension, optional_dtype(dtype)?, Number::plus)?);
        aoti_torch_cpu_cumprod(x: &Tensor, dimension: i64, dtype: Option<&i32>, out: NewTensor) =
            out.set(scans::scan(cx, x, dimension, optional_dtype(dtype)?, Number::times)?);
        aoti_torch_cpu_histc(x: &Tensor, bins: i64, low: f64, high: f64, out: NewTensor) =
            out.set(scans::histogram(cx, x, non_negative(bins)?, low, high)?);
        aoti_torch_cpu_topk(
            x: &Tensor, count: i64, dimension: i64, largest: i32, _sorted: i32,
            values: NewTensor, indices: NewTensor
        ) = set_all(
            [values, indices], ordering::top(cx, x, non_negative(count)?, dimension, largest != 0)?
        );
        aoti_torch_cpu_sort_stable(
            x: &Tensor, _stable: Option<&i32>, dimension: i64, descending: i32,
            values: NewTensor, indices: NewTensor
        ) = set_all([values, indices], ordering::sort(cx, x, dimension, descending != 0)?);
        aoti_torch_cpu_searchsorted_Tensor(
            sorted: &Tensor, x: &Tensor, int32: i32, right: i32, side: Option<&Text>,
            sorter: OptionalTensor, out: NewTensor
        ) = {
            let right = right != 0 || side.is_some_and(|side| side.as_c_str() == c"right");
            out.set(ordering::search(cx, sorted, x, int32 != 0, right, sorter.copied().flatten())?)
        };
        aoti_torch_cpu_bucketize_Tensor(
            x: &Tensor, sorted: &Tensor, int32: i32, right: i32, out: NewTensor
        ) = out.set(ordering::search(cx, sorted, x, int32 != 0, right != 0, None)?);

        aoti_torch_cpu_index_Tensor(
            x: &Tensor, indices: List<OptionalTensor> [len], len: i64, out: NewTensor
        ) = {
            let indices = Vec::from_iter(indices.iter().map(|it| it.copied().flatten()));
            out.set(indexing::index(cx, x, &indices)?)
        };
        aoti_torch_cpu_nonzero(x: &Tensor, out: NewTensor) = out.set(indexing::nonzero(cx, x)?);
        aoti_torch_cpu_masked_select(x: &Tensor, mask: &Tensor, out: NewTensor) =
            out.set(indexing::masked_select(cx, x, mask)?);
        aoti_torch_cpu_masked_scatter(x: &Tensor, mask: &Tensor, source: &Tensor, out: NewTensor) =
            out.set(indexing::masked_scatter(cx, x, mask, source)?);
        aoti_torch_cpu_repeat_interleave_Tensor(
            repeats: &Tensor, len: Option<&i64>, out: NewTensor
        ) = out.set(indexing::repeat_indices(cx, repeats, len)?);
        aoti_torch_cpu__embedding_bag(
            table: &Tensor, indices: &Tensor, starts: &Tensor, _scales_gradient: i32, mode: i64,
            _sparse: i32, factors: OptionalTensor, has_end: i32, padding: i64,
            out: NewTensor, bag_of: NewTensor, bag_sizes: NewTensor, largest: NewTensor
        ) = {
            let (factors, has_end) = (factors.copied().flatten(), has_end != 0);
            let bags = Bags { indices, starts, has_end, factors, padding, is_forward_only: false };
            set_all([out, bag_of, bag_sizes, largest], embedding_bag::reduce(cx, table, &bags, mode)?)
        };
        aoti_torch_cpu__embedding_bag_forward_only(
            table: &Tensor, indices: &Tensor, starts: &Tensor, _scales_gradient: i32, mode: i64,
            _sparse: i32, factors: OptionalTensor, has_end: i32, padding: i64,
            out: NewTensor, bag_of: NewTensor, bag_sizes: NewTensor, largest: NewTensor
        ) = {
            let (factors, has_end) = (factors.copied().flatten(), has_end != 0);
            let bags = Bags { indices, starts, has_end, factors, padding, is_forward_only: true };
            set_all([out, bag_of, bag_sizes, largest], embedding_bag::reduce(cx, table, &bags, mode)?)
        };

        aoti_torch_cpu_cat(parts: List<&Tensor> [len], len: i64, dimension: i64, out: NewTensor) =
            out.set(indexing::cat(cx, parts, dimension)?);
        aoti_torch_cpu_index_reduce(
            x: &Tensor, dimension: i64, index: &Tensor, source: &Tensor, how: Text, with_old: i32,
            out: NewTensor
        ) = out.set(scatter::index_reduce(
            cx, x, dimension, (index, source), &how.lossy(), with_old != 0
        )?);
        aoti_torch_cpu_sort(
            x: &Tensor, dimension: i64, descending: i32, values: NewTensor, indices: NewTensor
        ) = set_all([values, indices], ordering::sort(cx, x, dimension, descending != 0)?);
        aoti_torch_cpu_kthvalue(
            x: &Tensor, k: i64, dimension: i64, keep: i32, values: NewTensor, indices: NewTensor
        ) = set_all([values, indices], ordering::kth(cx, x, non_negative(k)?, dimension, keep != 0)?);
        aoti_torch_cpu_median(x: &Tensor, out: NewTensor) =
            out.set(ordering::median(cx, x, false)?);
        aoti_torch_cpu_nanmedian(x: &Tensor, out: NewTensor) =
            out.set(ordering::median(cx, x, true)?);
        aoti_torch_cpu_cummax(x: &Tensor, dimension: i64, values: NewTensor, indices: NewTensor) =
            set_all([values, indices], scans::running_extreme(cx, x, dimension, true)?);
        aoti_torch_cpu_cummin(x: &Tensor, dimension: i64, values: NewTensor, indices: NewTensor) =
            set_all([values, indices], scans::running_extreme(cx, x, dimension, false)?);
        aoti_torch_cpu_logcumsumexp(x: &Tensor, dimension: i64, out: NewTensor) =
            out.set(scans::scan(cx, x, dimension, None, scans::log_add_exp)?);
        aoti_torch_cpu__cdist_forward(
            x: &Tensor, y: &Tensor, p: f64, _mode: Option<&i64>, out: NewTensor
        ) = out.set(distances::cdist(cx, x, y, p)?);
        aoti_torch_cpu_addbmm(
            addend: &Tensor, left: &Tensor, right: &Tensor, beta: f64, alpha: f64, out: NewTensor
        ) = out.set(matmul::addbmm(cx, [left, right], alpha, (beta, addend))?);
        aoti_torch_cpu_mkldnn_rnn_layer(
            x: &Tensor, input_weights: &Tensor, hidden_weights: &Tensor, input_bias: &Tensor,
            hidden_bias: &Tensor, hidden: &Tensor, cell: &Tensor, reverse: i32,
            _batch_sizes: DimsPointer, batch_sizes_len: i64, mode: i64, _width: i64, _layers: i64,
            has_biases: i32, _bidirectional: i32, _batch_first: i32, _train: i32,
            out: NewTensor, last_hidden: NewTensor, last_cell: NewTensor, workspace: NewTensor
        ) = {
            const LSTM: i64 = 2;
            if mode != LSTM || batch_sizes_len != 0 {
                return Err(Error::Unsupported("a recurrent layer that is no plain LSTM".into()));
            }
            let layer = Layer {
                weights: [input_weights, hidden_weights],
                biases: (has_biases != 0).then_some([input_bias, hidden_bias]),
                is_reversed: reverse != 0,
            };
            set_all([out, last_hidden, last_cell], lstm(cx, x, &layer, [hidden, cell])?)?;
            workspace.set(Tensor::zeros(DType::U8, &[0], cx.account)?)
        };

        aoti_torch_cpu__fft_c2c(
            x: &Tensor, dimensions: DimsPointer [len], len: i64, norm: i64, forward: i32, out: NewTensor
        ) = out.set(fft::fft(
            cx, x, &dimensions, norm, Transform::Complex { is_forward: forward != 0 }
        )?);
        aoti_torch_cpu__fft_r2c(
            x: &Tensor, dimensions: DimsPointer [len], len: i64, norm: i64, one_side: i32, out: NewTensor
        ) = out.set(fft::fft(
            cx, x, &dimensions, norm, Transform::Real { is_one_sided: one_side != 0 }
        )?);
        aoti_torch_cpu_hann_window(
            len: i64, dtype: Code, _layout: Code, device: Code, _index: i32, _pin: Code, out: NewTensor
        ) = out.set(fft::hann_window(cx, new_type(dtype, DType::F32, device)?, non_negative(len)?)?);
        aoti_torch_cpu_abs(x: &Tensor, out: NewTensor) = out.set(elementwise::abs(cx, x)?);
        aoti_torch_cpu_angle(x: &Tensor, out: NewTensor) = out.set(elementwise::angle(cx, x)?);
        aoti_torch_cpu_polar(radius: &Tensor, angle: &Tensor, out: NewTensor) =
            out.set(elementwise::polar(cx, radius, angle)?);
        aoti_torch_cpu_add_Tensor(x: &Tensor, y: &Tensor, alpha: f64, out: NewTensor) =
            out.set(elementwise::add(cx, x, y, alpha)?);
        aoti_torch_cpu_mul_Tensor(x: &Tensor, y: &Tensor, out: NewTensor) =
            out.set(elementwise::multiply(cx, x, y)?);
        aoti_torch_cpu_pow_Tensor_Scalar(x: &Tensor, exponent: f64, out: NewTensor) =
            out.set(elementwise::power(cx, x, exponent)?);
        aoti_torch_cpu_add_Scalar(x: &Tensor, y: f64, alpha: f64, out: NewTensor) =
            out.set(elementwise::affine(cx, x, 1.0, alpha * y)?);
        aoti_torch_cpu_mul_Scalar(x: &Tensor, y: f64, out: NewTensor) =
            out.set(elementwise::affine(cx, x, y, -0.0)?);

        aoti_torch_cpu_rand(
            sizes: DimsPointer [len], len: i64, dtype: Code, _layout: Code, device: Code, _index: i32,
            _pin: Code, out: NewTensor
        ) = out.set(drawn(cx, new_type(dtype, DType::F32, device)?, &sizes, Uniform(0.0, 1.0))?);
        aoti_torch_cpu_randn(
            sizes: DimsPointer [len], len: i64, dtype: Code, _layout: Code, device: Code, _index: i32,
            _pin: Code, out: NewTensor
        ) = out.set(drawn(cx, new_type(dtype, DType::F32, device)?, &sizes, Normal(0.0, 1.0))?);
        aoti_torch_cpu_randint(
            high: i64, sizes: DimsPointer [len], len: i64, dtype: Code, _layout: Code, device: Code,
            _index: i32, _pin: Code, out: NewTensor
        ) = out.set(drawn(cx, new_type(dtype, DType::I64, device)?, &sizes, Integers(0, high))?);
        aoti_torch_cpu_randint_low(
            low: i64, high: i64, sizes: DimsPointer [len], len: i64, dtype: Code, _layout: Code,
            device: Code, _index: i32, _pin: Code, out: NewTensor
        ) = out.set(drawn(cx, new_type(dtype, DType::I64, device)?, &sizes, Integers(low, high))?);
        aoti_torch_cpu_randperm(
            len: i64, dtype: Code, _layout: Code, device: Code, _index: i32, _pin: Code, out: NewTensor
        ) = {
            let (dtype, len) = (new_type(dtype, DType::I64, device)?, non_negative(len)?);
            out.set(with_generator(|random| random.permutation(cx, dtype, len))?)
        };
        aoti_torch_cpu_uniform(x: &Tensor, low: f64, high: f64, _generator: *const (), out: NewTensor) =
            out.set(drawn_like(cx, x, Uniform(low, high))?);
        aoti_torch_cpu_normal_functional(
            x: &Tensor, mean: f64, deviation: f64, _generator: *const (), out: NewTensor
        ) = out.set(drawn_like(cx, x, Normal(mean, deviation))?);
        aoti_torch_cpu_exponential(x: &Tensor, rate: f64, _generator: *const (), out: NewTensor) =
            out.set(drawn_like(cx, x, Exponential(rate))?);

        aoti_torch_empty_strided(
            rank: i64, sizes: DimsPointer [rank], strides: DimsPointer [rank], dtype: i32, device: i32,
            _index: i32, out: NewTensor
        ) = tensors::empty_strided(cx.account, sizes, strides, dtype, device, out);
        aoti_torch_scalar_to_tensor_bool(x: bool, out: NewTensor) =
            scalar(cx, DType::Bool, Int(x.into()), out);
        aoti_torch_scalar_to_tensor_int8(x: i8, out: NewTensor) =
            scalar(cx, DType::I8, Int(x.into()), out);
        aoti_torch_scalar_to_tensor_int16(x: i16, out: NewTensor) =
            scalar(cx, DType::I16, Int(x.into()), out);
        aoti_torch_scalar_to_tensor_int32(x: i32, out: NewTensor) =
            scalar(cx, DType::I32, Int(x.into()), out);
        aoti_torch_scalar_to_tensor_int64(x: i64, out: NewTensor) =
            scalar(cx, DType::I64, Int(x), out);
        aoti_torch_scalar_to_tensor_uint8(x: u8, out: NewTensor) =
            scalar(cx, DType::U8, Int(x.into()), out);
        aoti_torch_scalar_to_tensor_uint16(x: u16, out: NewTensor) =
            scalar(cx, DType::U16, Int(x.into()), out);
        aoti_torch_scalar_to_tensor_uint32(x: u32, out: NewTensor) =
            scalar(cx, DType::U32, Int(x.into()), out);
        aoti_torch_scalar_to_tensor_uint64(x: u64, out: NewTensor) =
            scalar(cx, DType::U64, Int(x.cast_signed()), out);
        aoti_torch_scalar_to_tensor_float32(x: f32, out: NewTensor) =
            scalar(cx, DType::F32, Float(x.into()), out);
        aoti_torch_scalar_to_tensor_float64(x: f64, out: NewTensor) =
            scalar(cx, DType::F64, Float(x), out);
        aoti_torch_scalar_to_tensor_complex64(x: Complex32, out: NewTensor) =
            scalar(cx, DType::Complex64, Complex(c64(x.re, x.im)), out);
        aoti_torch_scalar_to_tensor_complex128(x: Complex64, out: NewTensor) =
            scalar(cx, DType::Complex128, Complex(x), out);
        aoti_torch_clone(tensor: &Tensor, out: NewTensor) = out.set(tensor.copy_dense(cx.account)?);
        aoti_torch_clone_preserve_strides(tensor: &Tensor, out: NewTensor) =
            out.set(tensor.copy_with_strides(cx.account)?);
    }

    computing in place {
        aoti_torch_cpu_aotload_attention(
            q: &Tensor, k: &Tensor, v: &Tensor, sinks: OptionalTensor, positions: &Tensor,
            sequences: &Tensor, page_table: &Tensor, cache: &Tensor, offset: i64, scale: f64,
            window: i64, soft_cap: f64, out: NewTensor
        ) = out.set(decoder::attention(cx, [q, k, v], &Paging {
            sinks: sinks.copied().flatten(),
            positions,
            sequences,
            page_table,
            cache,
            offset: non_negative(offset)?,
            scale,
            window: non_negative(window)?,
            soft_cap,
        })?);

        aoti_torch_cpu_aotload_causal_convolution(
            x: &Tensor, weights: &Tensor, sequences: &Tensor, slots: &Tensor, state: &Tensor,
            offset: i64, out: NewTensor
        ) = out.set(recurrent::causal_convolution(cx, [x, weights], &slots_of([sequences, slots, state], offset)?)?);
        aoti_torch_cpu_aotload_scan(
            q: &Tensor, k: &Tensor, v: &Tensor, decays: &Tensor, rates: OptionalTensor,
            sequences: &Tensor, slots: &Tensor, state: &Tensor, offset: i64, out: NewTensor
        ) = out.set(recurrent::scan(
            cx, [q, k, v, decays], rates.copied().flatten(), &slots_of([sequences, slots, state], offset)?
        )?);

        aoti_torch_cpu_mm_out(out: &Tensor, left: &Tensor, right: &Tensor) =
            with_weight([left, right], |[left, right]| matmul::matmul(cx, out, left, right, 1.0, None));
        aoti_torch_cpu_bmm_out(out: &Tensor, left: &Tensor, right: &Tensor) =
            with_weight([left, right], |[left, right]| matmul::matmul(cx, out, left, right, 1.0, None));
        aoti_torch_cpu__int_mm_out(out: &Tensor, left: &Tensor, right: &Tensor) =
            with_weight([left, right], |[left, right]| matmul::integer_matmul(cx, out, left, right));
        aoti_torch_cpu_addmm_out | aoti_torch_cpu_baddbmm_out(
            out: &Tensor, addend: &Tensor, left: &Tensor, right: &Tensor, beta: f64, alpha: f64
        ) = with_weight([left, right], |[left, right]| {
            matmul::matmul(cx, out, left, right, alpha, Some((beta, addend)))
        });
        aoti_torch_index_put_out(
            out: &Tensor, x: &Tensor, indices: List<Option<&Tensor>> [len.into()], len: u32, values: &Tensor,
            accumulate: bool
        ) = indexing::index_put(cx, out, x, indices, values, accumulate);
        aoti_torch_cpu_scatter_reduce_two_out(
            out: &Tensor, x: &Tensor, dimension: i64, index: &Tensor, source: &Tensor, how: Text,
            with_old: i32
        ) = scatter::scatter_reduce(
            cx, out, x, dimension, (index, source), &how.lossy(), with_old != 0
        );
        aoti_torch_cpu_randint_low_out(out: &Tensor, low: i64, high: i64) =
            out.copy_from(&drawn_like(cx, out, Integers(low, high))?, cx.account);
        aoti_torch_cpu_bernoulli__float(out: &Tensor, p: f64) =
            out.copy_from(&drawn_like(cx, out, Bernoulli(p))?, cx.account);
        aoti_torch_cpu_bernoulli__Tensor(out: &Tensor, p: &Tensor) = {
            let ones = with_generator(|random| random.bernoulli(cx, out.dtype(), &p.expand(out.sizes())?))?;
            out.copy_from(&ones, cx.account)
        };
        aoti_torch_cpu_scatter_src_out | aoti_torch_scatter_out(
            out: &Tensor, x: &Tensor, dimension: i64, index: &Tensor, source: &Tensor
        ) = scatter::scatter_reduce(cx, out, x, dimension, (index, source), "replace", true);
        aoti_torch_cpu_fill__Scalar | aoti_torch_cuda_fill__Scalar(out: &Tensor, value: f64) =
            out.fill(Float(value), cx.account);
        aoti_torch_zero_(out: &Tensor) = out.fill(Int(0), cx.account);
        aoti_torch_copy_(target: &Tensor, source: &Tensor) = target.assign(source, cx.account);
    }
}

fn optional_dtype(code: Code) -> Result<Option<DType>, TensorError> {
    code.copied().map(DType::from_code).transpose()
}

/// For an operator that makes a tensor out of nothing.
fn new_type(dtype: Code, usual: DType, device: Code) -> Result<DType, Error> {
    match device {
        None | Some(&DEVICE_CPU) => Ok(optional_dtype(dtype)?.unwrap_or(usual)),
        Some(_) => Err(Error::Unsupported("a CPU operator's result on another device".into())),
    }
}

fn scalar(cx: Context, dtype: DType, value: Number, out: NewTensor) -> Result<(), Error> {
    out.set(Tensor::zeros(dtype, &[], cx.account)?.filled([value])?)
}

fn drawn(
    cx: Context,
    dtype: DType,
    sizes: &[usize],
    distribution: Distribution,
) -> Result<Tensor, Error> {
    with_generator(|random| random.fill(Tensor::zeros(dtype, sizes, cx.account)?, distribution))
}

fn drawn_like(cx: Context, like: &Tensor, distribution: Distribution) -> Result<Tensor, Error> {
    let empty =
        Tensor::allocate(like.dtype(), like.sizes().into(), like.dense_strides()?, cx.account)?;
    with_generator(|random| random.fill(empty, distribution))
}
