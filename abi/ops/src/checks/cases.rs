//! Each case has the sizes that lead to each of an operator's kernels, on either device.

use aotload_kernels::{Int4Packing, Packing};
use aotload_tensor::{Account, DType, Error, Number, Tensor};

use crate::cuda::attention::{Entry, Options};
use crate::{Geometry, Paging, Slots, cpu, cuda};

type Results = Result<Vec<Tensor>, Error>;

#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cpu(cpu::Context<'a>),
    Gpu(cuda::Context<'a>),
}

/// A byte that looks random.
fn scrambled(number: usize) -> u8 {
    let mixed = (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8
}

impl Target<'_> {
    fn tensor(
        self,
        dtype: DType,
        sizes: &[usize],
        element: impl Fn(usize) -> f64,
    ) -> Result<Tensor, Error> {
        let numbers = (0..).map(|at| Number::Float(element(at)));
        let tensor = Tensor::zeros(dtype, sizes, Account::NONE)?.filled(numbers)?;
        match self {
            Self::Cpu(_) => Ok(tensor),
            Self::Gpu(cx) => tensor.to_device(&cx.gpu.pool, cx.account),
        }
    }

    /// No type rounds these values, and neither does the int8 of the CPU's quantized layers.
    pub(super) fn noise(self, dtype: DType, sizes: &[usize]) -> Result<Tensor, Error> {
        let start = sizes.iter().fold(0, |all, size| 977 * all + size);
        let level =
            |at| if at % 32 == 5 { 127 } else { scrambled(start + at).cast_signed().max(-127) };
        self.tensor(dtype, sizes, |at| f64::from(level(at)) / 128.0)
    }

    fn product(self, left: &Tensor, right: &Tensor) -> Result<Tensor, Error> {
        let output = self.noise(left.dtype(), &[left.sizes()[0], right.sizes()[1]])?;
        // SAFETY: the output is new.
        unsafe {
            match self {
                Self::Cpu(cx) => cpu::matmul::matmul(cx, &output, left, right, 1.0, None),
                Self::Gpu(cx) => cuda::matmul(cx, &output, [left, right], 1.0, None),
            }
        }?;
        Ok(output)
    }
}

pub fn matmuls(on: Target, dtype: DType) -> Results {
    let weights = on.noise(dtype, &[70, 96])?.permute([1, 0]);
    [1, 40].iter().map(|&rows| on.product(&on.noise(dtype, &[rows, 96])?, &weights)).collect()
}

pub fn copies(on: Target, dtype: DType) -> Results {
    let copy = |from| {
        let (source, target) = (on.noise(from, &[5, 9, 8])?, on.noise(dtype, &[9, 5, 16])?);
        // SAFETY: the target is new.
        unsafe {
            target.narrow(2, 0, 8)?.assign(&source.permute([1, 0, 2]), Account::NONE)?;
            target.narrow(2, 9, 3)?.fill(Number::Int(3), Account::NONE)?;
        }
        Ok(target)
    };
    [dtype, DType::F32, DType::F16].into_iter().map(copy).collect()
}

pub fn attention(on: Target, dtype: DType) -> Results {
    let attend = |[queries, keys, width]: [usize; 3]| {
        let (q, k) =
            (on.noise(dtype, &[1, 4, queries, width])?, on.noise(dtype, &[1, 2, keys, width])?);
        let v = on.noise(dtype, &[1, 2, keys + 1, width])?.narrow(2, 0, keys)?;
        let (is_causal, scale) = (queries > 1, Some(1.0));
        let options = Options { mask: None, dropout: 0.0, is_causal, scale };
        let [output, _] = match on {
            Target::Cpu(cx) => {
                cpu::attention::flash_attention(cx, [&q, &k, &v], None, 0.0, is_causal, scale)
            }
            Target::Gpu(cx) => cuda::attention::fused(cx, Entry::Cudnn, [&q, &k, &v], &options),
        }?;
        Ok(output)
    };
    [[1, 300, 64], [7, 7, 12], [90, 90, 16]].into_iter().map(attend).collect()
}

/// Two prompts, of which one is long, and then a token for each.
pub fn paged(on: Target, dtype: DType) -> Results {
    let cache = &on.noise(dtype, &[20, 16, 72])?;
    let page_table = &on.tensor(DType::I32, &[2, 10], |at| (7 * at % 20) as f64)?;
    let step = |ranges: [std::ops::Range<usize>; 2]| {
        let places =
            (0..).zip(ranges).flat_map(|(sequence, all)| all.map(move |it| [sequence, it]));
        let places = Vec::from_iter(places);
        let column = |of: usize| {
            on.tensor(DType::I32, &[places.len()], |at| {
                places.get(at).map_or(0, |it| it[of]) as f64
            })
        };
        let new = |heads, width| on.noise(DType::F32, &[places.len(), heads, width]);
        let (q, k, v) = (new(4, 16)?, new(2, 16)?, new(2, 8)?);
        let (sequences, positions) = (&column(0)?, &column(1)?);
        let (sinks, offset, scale, window, soft_cap) = (None, 8, 1.0, 0, 0.0);
        let paging = Paging {
            sinks,
            positions,
            sequences,
            page_table,
            cache,
            offset,
            scale,
            window,
            soft_cap,
        };
        // SAFETY: the cache is this function's own.
        unsafe {
            match on {
                Target::Cpu(cx) => cpu::decoder::attention(cx, [&q, &k, &v], &paging),
                Target::Gpu(cx) => cuda::decoder::attention(cx, [&q, &k, &v], &paging),
            }
        }
    };
    [[0..5, 0..140], [5..6, 140..141], [6..9, 141..142]].into_iter().map(step).collect()
}

/// Two sequences start, and then one goes on in its slot and the other in a new one.
pub fn recurrent(on: Target, _: DType) -> Results {
    let (state, mut results) = (&on.noise(DType::F32, &[3, 3000])?, Vec::new());
    let new = |sizes: &[usize]| on.noise(DType::F32, sizes);
    for pairs in [[-1, 2, -1, 0], [2, 2, 0, 1]] {
        let sequences = &on.tensor(DType::I32, &[5], |at| (at % 3 % 2) as f64)?;
        let slots = &on.tensor(DType::I32, &[2, 2], |at| pairs[at % 4].into())?;
        let at = |offset| Slots { sequences, slots, state, offset };
        let (x, taps) = (new(&[5, 40])?, new(&[4, 40])?);
        let (q, k) = (new(&[5, 1, 3])?, new(&[5, 1, 4])?.narrow(2, 0, 3)?);
        let (v, rates) = (new(&[5, 2, 70])?, new(&[5, 2, 1])?);
        // SAFETY: the state is this function's own.
        unsafe {
            results.push(match on {
                Target::Cpu(cx) => cpu::recurrent::causal_convolution(cx, [&x, &taps], &at(7)),
                Target::Gpu(cx) => cuda::recurrent::causal_convolution(cx, [&x, &taps], &at(7)),
            }?);
            for (offset, len, rates) in
                [(200, 1, Some(&rates)), (800, 3, Some(&rates)), (1400, 210, None)]
            {
                let operands = [&q, &k, &v, &new(&[5, 2, len])?];
                results.push(match on {
                    Target::Cpu(cx) => cpu::recurrent::scan(cx, operands, rates, &at(offset)),
                    Target::Gpu(cx) => cuda::recurrent::scan(cx, operands, rates, &at(offset)),
                }?);
            }
        }
    }
    Ok(results)
}

pub fn convolutions(on: Target, dtype: DType) -> Results {
    let convolve = |groups: usize| {
        let (image, weights) =
            (on.noise(dtype, &[2, 8, 9, 7])?, on.noise(dtype, &[16, 8 / groups, 3, 3])?);
        let [stride, padding, dilation, output_padding] = [2, 1, 1, 0].map(|it| [it][..].into());
        let geometry =
            Geometry { stride, padding, dilation, transposed: false, output_padding, groups };
        let bias = on.noise(dtype, &[16])?;
        match on {
            Target::Cpu(cx) => {
                cpu::convolution::convolution(cx, &image, &weights, Some(&bias), &geometry)
            }
            Target::Gpu(cx) => cuda::convolution(cx, &image, &weights, Some(&bias), &geometry),
        }
    };
    [1, 8].into_iter().map(convolve).collect()
}

/// For the kernel of one row, that of several, and unpacking.
const ROWS: [usize; 3] = [1, 19, 65];

/// Each device packs four bits in its own way, so here all the outputs of an input have one level.
/// Their scales differ.
pub fn torchs(on: Target, dtype: DType) -> Results {
    let (outputs, inputs, level) = (64, 128, |input| u32::from(scrambled(input) % 16));
    let bytes =
        on.tensor(DType::I8, &[outputs, inputs], |at| scrambled(at).cast_signed().into())?;
    let (row_scales, mut results) = (on.noise(dtype, &[outputs])?, Vec::new());
    for rows in ROWS {
        let (x, scale_sizes) = (on.noise(dtype, &[rows, inputs])?, [inputs / 32, outputs, 2]);
        results.extend(match on {
            Target::Cpu(cx) => {
                let pair = |at| f64::from(17 * level(at / 32 % inputs));
                let nibbles = on.tensor(DType::U8, &[outputs, inputs / 2], pair)?;
                let scales = on.noise(dtype, &scale_sizes)?;
                [
                    cpu::matmul::int8_matmul(cx, &x, &bytes, &row_scales)?,
                    cpu::matmul::int4_matmul(cx, &x, &nibbles, &scales, Int4Packing::Avx512)?,
                ]
            }
            Target::Gpu(cx) => {
                let word = |at: usize| {
                    let first = 32 * (at % 4) + 2 * (at / 4 % 4);
                    let order = [25, 17, 9, 1, 24, 16, 8, 0].iter();
                    order.fold(0, |bits, it| bits << 4 | level(first + it)).cast_signed().into()
                };
                let nibbles = on.tensor(DType::I32, &[outputs / 8, 1, 32, 4], word)?;
                let scales = on.noise(DType::Bf16, &scale_sizes)?;
                [
                    cuda::quantized::int8_matmul(cx, &x, &bytes, &row_scales)?,
                    cuda::quantized::int4_matmul(cx, &x, &nibbles, 32, &scales)?,
                ]
            }
        });
    }
    Ok(results)
}

pub fn panels(on: Target, dtype: DType) -> Results {
    let (shape @ [outputs, inputs], mut results) = ([30, 160], Vec::new());
    for block in Packing::QUANTIZED.map(Packing::block_bytes) {
        // The high byte of each scale keeps it between 1/4 and 1/2.
        let period = if block == Packing::Fp4.block_bytes() { block - 32 } else { block };
        let byte =
            |at| if at % block % period < 32 && at % 2 == 1 { 0x34 } else { scrambled(at) }.into();
        let experts = on.tensor(DType::U8, &[3, 2, inputs / 32, block], byte)?;
        let first = experts.select(0, 0)?;
        for rows in ROWS {
            let chosen = on.tensor(DType::I64, &[rows], |at| (scrambled(at) % 3).into())?;
            results.extend(match on {
                Target::Cpu(cx) => {
                    let x = on.noise(DType::F32, &[rows, inputs])?;
                    [
                        cpu::decoder::linear(cx, &x, &first, None, outputs)?,
                        cpu::decoder::expert_linear(cx, &x, &experts, &chosen, outputs, None)?,
                        cpu::decoder::embedding(cx, &first, &chosen, shape)?,
                    ]
                }
                Target::Gpu(cx) => {
                    let x = on.noise(dtype, &[rows, inputs])?;
                    [
                        cuda::decoder::linear(cx, &x, &first, None, outputs)?,
                        cuda::decoder::linear(cx, &x, &experts, Some(&chosen), outputs)?,
                        cuda::decoder::embedding(cx, &first, &chosen, shape)?,
                    ]
                }
            });
        }
    }
    Ok(results)
}
