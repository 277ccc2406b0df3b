//! The host functions that compute on a GPU. A line gives the C entry point and binds its name.

use aotload_cuda::kernels::KernelFile;
use aotload_ops::Paging;
use aotload_ops::cuda::attention::{self, Entry, Options};
use aotload_ops::cuda::{Context, convolution, decoder, matmul, quantized, recurrent};

use super::entries::entry_body;
use crate::host::arguments::{
    DimsPointer, NewTensor, OptionalTensor, Out, geometry, non_negative, set_all, slots_of,
};
use crate::host::offloaded::{experts_on_gpu, on_gpu};
use crate::host::{on_callers_thread, with_gpu};
use crate::{DType, Error, Tensor, TensorError};

macro_rules! cuda_operators {
    ($(
        with $kernels:expr; {
            $($name:ident $(| $alias:ident)* ($($arg:ident: $type:ty $([$len:expr])?),*) = $body:expr;)*
        }
    )*) => {
        pub(super) fn find(symbol: &str) -> Option<*const ()> {
            Some(match symbol {
                $($(stringify!($name) $(| stringify!($alias))* => {
                    unsafe extern "C" fn entry($($arg: $type),*) -> i32 {
                        entry_body!($name($($arg $([$len])?),*) $body)
                    }
                    entry as *const ()
                })*)*
                _ => return None,
            })
        }

        /// `None` if `symbol` is not one of these operators, and otherwise the kernels that it needs.
        pub(crate) fn kernels_of(symbol: &str) -> Option<Option<KernelFile>> {
            match symbol {
                $($(stringify!($name) $(| stringify!($alias))* => Some($kernels),)*)*
                _ => None,
            }
        }
    };
}

// Sizes, strides and counts are `int64_t` in C. Where an operator writes to an argument, the
// artifact waits for us, and all of the model's work is on its stream.
cuda_operators! {
    with None; {
        aoti_torch_cuda_mm_out | aoti_torch_cuda_bmm_out(out: &Tensor, left: &Tensor, right: &Tensor) =
            // SAFETY: see above.
            queue(|cx| unsafe { matmul(cx, out, [&on_gpu(cx, left)?, &on_gpu(cx, right)?], 1.0, None) });
        aoti_torch_cuda_addmm_out | aoti_torch_cuda_baddbmm_out(
            out: &Tensor, addend: &Tensor, left: &Tensor, right: &Tensor, beta: f64, alpha: f64
        ) =
            // SAFETY: see above.
            queue(|cx| unsafe {
                matmul(cx, out, [&on_gpu(cx, left)?, &on_gpu(cx, right)?], alpha, Some((beta, addend)))
            });
    }

    with Some(KernelFile::Attention); {
        aoti_torch_cuda__scaled_dot_product_cudnn_attention(
            q: &Tensor, k: &Tensor, v: &Tensor, mask: OptionalTensor, _wants_log_sums: i32,
            dropout: f64, causal: i32, _wants_debug_mask: i32, scale: Option<&f64>,
            out: NewTensor, log_sums: NewTensor, query_starts: NewTensor, key_starts: NewTensor,
            queries: Out<usize>, keys: Out<usize>, seed: NewTensor, offset: NewTensor, debug_mask: NewTensor
        ) = {
            attend(Entry::Cudnn, [q, k, v], &options(mask, dropout, causal, scale), [out, log_sums])?;
            set_lengths([(queries, q), (keys, k)])?;
            set_unused([query_starts, key_starts, seed, offset, debug_mask])
        };
        aoti_torch_cuda__scaled_dot_product_flash_attention(
            q: &Tensor, k: &Tensor, v: &Tensor, dropout: f64, causal: i32, _wants_debug_mask: i32,
            scale: Option<&f64>, out: NewTensor, log_sums: NewTensor, query_starts: NewTensor,
            key_starts: NewTensor, queries: Out<usize>, keys: Out<usize>, seed: NewTensor,
            offset: NewTensor, debug_mask: NewTensor
        ) = {
            attend(Entry::Flash, [q, k, v], &options(None, dropout, causal, scale), [out, log_sums])?;
            set_lengths([(queries, q), (keys, k)])?;
            set_unused([query_starts, key_starts, seed, offset, debug_mask])
        };
        aoti_torch_cuda__scaled_dot_product_efficient_attention(
            q: &Tensor, k: &Tensor, v: &Tensor, mask: OptionalTensor, wants_log_sums: i32,
            dropout: f64, causal: i32, scale: Option<&f64>, out: NewTensor, log_sums: NewTensor,
            seed: NewTensor, offset: NewTensor
        ) = {
            let entry = Entry::Efficient { wants_log_sums: wants_log_sums != 0 };
            attend(entry, [q, k, v], &options(mask, dropout, causal, scale), [out, log_sums])?;
            set_unused([seed, offset])
        };
        aoti_torch_cuda_aotload_attention(
            q: &Tensor, k: &Tensor, v: &Tensor, sinks: OptionalTensor, positions: &Tensor,
            sequences: &Tensor, page_table: &Tensor, cache: &Tensor, offset: i64, scale: f64,
            window: i64, soft_cap: f64, out: NewTensor
        ) = {
            let (sinks, offset, window) = (sinks.copied().flatten(), non_negative(offset)?, non_negative(window)?);
            let paging = Paging { sinks, positions, sequences, page_table, cache, offset, scale, window, soft_cap };
            // SAFETY: see above.
            out.set(queue(|cx| unsafe { decoder::attention(cx, [q, k, v], &paging) })?)
        };
    }

    with Some(KernelFile::Quantized); {
        aoti_torch_cuda__weight_int8pack_mm(x: &Tensor, weights: &Tensor, scales: &Tensor, out: NewTensor) =
            out.set(queue(|cx| quantized::int8_matmul(cx, x, &on_gpu(cx, weights)?, scales))?);
        aoti_torch_cuda__weight_int4pack_mm(
            x: &Tensor, weights: &Tensor, group_len: usize, scales: &Tensor, out: NewTensor
        ) = out.set(queue(|cx| quantized::int4_matmul(cx, x, &on_gpu(cx, weights)?, group_len, scales))?);
        aoti_torch_cuda_aotload_linear(
            x: &Tensor, weights: &Tensor, bias: OptionalTensor, outputs: usize, out: NewTensor
        ) = match bias.copied().flatten() {
            None => out.set(queue(|cx| decoder::linear(cx, x, &on_gpu(cx, weights)?, None, outputs))?),
            Some(_) => Err(Error::Invalid("on a GPU, a package adds its biases itself".into())),
        };
        aoti_torch_cuda_aotload_expert_linear(
            x: &Tensor, weights: &Tensor, experts: &Tensor, outputs: usize, out: NewTensor
        ) = out.set(queue(|cx| {
            decoder::linear(cx, x, &experts_on_gpu(cx, weights, experts)?, Some(experts), outputs)
        })?);
        aoti_torch_cuda_aotload_embedding(
            weights: &Tensor, indices: &Tensor, count: usize, width: usize, out: NewTensor
        ) = out.set(queue(|cx| decoder::embedding(cx, weights, indices, [count, width]))?);
    }

    with Some(KernelFile::Recurrent); {
        aoti_torch_cuda_aotload_causal_convolution(
            x: &Tensor, weights: &Tensor, sequences: &Tensor, slots: &Tensor, state: &Tensor,
            offset: i64, out: NewTensor
        ) = {
            let slots = &slots_of([sequences, slots, state], offset)?;
            // SAFETY: see above.
            out.set(queue(|cx| unsafe { recurrent::causal_convolution(cx, [x, weights], slots) })?)
        };
        aoti_torch_cuda_aotload_scan(
            q: &Tensor, k: &Tensor, v: &Tensor, decays: &Tensor, rates: OptionalTensor,
            sequences: &Tensor, slots: &Tensor, state: &Tensor, offset: i64, out: NewTensor
        ) = {
            let (rates, slots) = (rates.copied().flatten(), &slots_of([sequences, slots, state], offset)?);
            // SAFETY: see above.
            out.set(queue(|cx| unsafe { recurrent::scan(cx, [q, k, v, decays], rates, slots) })?)
        };
    }

    with Some(KernelFile::Convolution); {
        aoti_torch_cuda_convolution(
            image: &Tensor, weights: &Tensor, bias: OptionalTensor,
            stride: DimsPointer [stride_len], stride_len: i64, padding: DimsPointer [padding_len], padding_len: i64,
            dilation: DimsPointer [dilation_len], dilation_len: i64, transposed: i32,
            output_padding: DimsPointer [output_padding_len], output_padding_len: i64, groups: i64, out: NewTensor
        ) = {
            let geometry = geometry([stride, padding, dilation], (transposed, output_padding), groups)?;
            out.set(queue(|cx| convolution(cx, image, &on_gpu(cx, weights)?, bias.copied().flatten(), &geometry))?)
        };
    }
}

/// The driver and cuBLAS load a kernel at its first use, which takes memory that the pool may be
/// keeping idle.
fn queue<T>(operator: impl Fn(Context) -> Result<T, TensorError>) -> Result<T, Error> {
    let is_shortage = |error: &TensorError| matches!(error, TensorError::OutOfMemory(_));
    on_callers_thread("a GPU operator", |host| {
        with_gpu(|gpu| {
            Ok(gpu.pool.making_room(|| operator(Context::new(gpu, &host.account)), is_shortage)?)
        })
    })
}

fn options<'a>(
    mask: OptionalTensor<'a>,
    dropout: f64,
    causal: i32,
    scale: Option<&f64>,
) -> Options<'a> {
    Options {
        mask: mask.copied().flatten(),
        dropout,
        is_causal: causal != 0,
        scale: scale.copied(),
    }
}

fn attend(
    entry: Entry,
    [q, k, v]: [&Tensor; 3],
    options: &Options,
    results: [NewTensor; 2],
) -> Result<(), Error> {
    let fused = |cx: Context| {
        attention::fused(cx, entry, [&on_gpu(cx, q)?, &on_gpu(cx, k)?, &on_gpu(cx, v)?], options)
    };
    set_all(results, queue(fused)?)
}

fn set_lengths(lengths: [(Out<usize>, &Tensor); 2]) -> Result<(), Error> {
    lengths.into_iter().try_for_each(|(result, tensor)| result.set(tensor.sizes()[2]))
}

/// For results that only a backward pass would read.
fn set_unused<const N: usize>(results: [NewTensor; N]) -> Result<(), Error> {
    let empty = queue(|cx| cx.allocate(DType::I64, &[0]))?;
    results.into_iter().try_for_each(|result| result.set(empty.clone()))
}
