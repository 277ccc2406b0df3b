//! The GPU operators on the simulator, which executes our kernels' PTX, against f64.

mod attention;
mod checks;
mod convolution;
mod copies;
mod graphs;
mod matmul;
mod paged;
mod planted_bugs;
mod quantized;
mod traffic;

use aotload_cuda::Gpu;
use aotload_ops::cuda::Context;
use aotload_tensor::{Account, DType, Dims, Number, Tensor, extent, row_major};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use simgpu::harness::{inside, report};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];
const SANITIZED: &str = "--sanitize address";

fn open_gpu() -> Gpu {
    Gpu::open_with_cublas(1, &[]).unwrap()
}

fn on_gpu(options: &str, body: impl FnOnce(&Gpu)) {
    inside(options, || {
        body(&open_gpu());
        report().assert_clean();
    });
}

/// Calls `check` for each seed.
fn with_seeds(gpu: &Gpu, seeds: u64, check: fn(&mut Maker)) {
    for seed in 0..seeds {
        eprintln!("seed {seed}");
        check(&mut Maker {
            cx: Context::new(gpu, Account::NONE),
            rng: SmallRng::seed_from_u64(seed),
        });
    }
}

/// Makes random tensors.
struct Maker<'a> {
    cx: Context<'a>,
    rng: SmallRng,
}

/// A tensor on the GPU, with its values in row-major order.
struct Known {
    tensor: Tensor,
    values: Vec<f64>,
}

impl Known {
    fn at<const RANK: usize>(&self, index: [usize; RANK]) -> f64 {
        self.values
            [index.iter().zip(self.tensor.sizes()).fold(0, |flat, (at, len)| flat * len + at)]
    }
}

impl Maker<'_> {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.rng).unwrap()
    }

    fn up_to(&mut self, most: usize) -> usize {
        self.rng.random_range(1..=most)
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.random_ratio(1, count)
    }

    /// Row-major, or with the dimensions in any order and with gaps, but mostly with dense lines.
    fn strides(&mut self, sizes: &[usize]) -> Dims {
        let (mut order, mut strides) = (Vec::from_iter(0..sizes.len()), Dims::from(sizes));
        let shuffled = sizes.len().saturating_sub(self.one_of(&[0, 1, 1, 1, 9, 9]));
        order[..shuffled].shuffle(&mut self.rng);
        let mut stride = 1;
        for &at in order.iter().rev() {
            strides[at] = stride;
            stride = stride * sizes[at].max(1) + self.one_of(&[0, 0, 0, 0, 0, 0, 8, 3]);
        }
        strides
    }

    /// Its last element is the last of its allocation, and its gaps are NaN.
    fn laid_out(
        &mut self,
        dtype: DType,
        sizes: &[usize],
        strides: Dims,
        mut value: impl FnMut(&mut SmallRng) -> f64,
    ) -> Known {
        let skip = self.one_of(&[0, 0, 0, 0, 0, 16, 1]);
        let len = skip + extent(dtype, sizes, &strides, 0).unwrap() / dtype.size();
        let whole = Tensor::from_bytes(dtype, &[len], &vec![0xff; len * dtype.size()]).unwrap();
        let view = |whole: &Tensor| {
            whole.reinterpret(sizes.into(), strides.clone(), skip as isize).unwrap()
        };
        let numbers = std::iter::repeat_with(|| Number::Float(value(&mut self.rng)));
        let dense = Tensor::zeros(dtype, sizes, Account::NONE).unwrap().filled(numbers).unwrap();
        // SAFETY: nothing else has the tensor.
        unsafe { view(&whole).copy_from(&dense, Account::NONE) }.unwrap();
        Known { tensor: view(&self.upload(&whole)), values: values(&view(&whole)) }
    }

    fn random(&mut self, dtype: DType, sizes: &[usize]) -> Known {
        let strides = self.strides(sizes);
        self.laid_out(dtype, sizes, strides, |rng| rng.random_range(-1.0..1.0))
    }

    /// Row-major.
    fn of_integers(
        &self,
        dtype: DType,
        sizes: &[usize],
        integers: impl IntoIterator<Item = usize>,
    ) -> Tensor {
        let numbers = integers.into_iter().map(|it| Number::Int(it as i64));
        self.upload(&Tensor::zeros(dtype, sizes, Account::NONE).unwrap().filled(numbers).unwrap())
    }

    fn upload(&self, tensor: &Tensor) -> Tensor {
        tensor.to_device(&self.cx.gpu.pool, Account::NONE).unwrap()
    }
}

fn gemms() -> u64 {
    let report = report();
    report.count("cublasGemmEx") + report.count("cublasGemmStridedBatchedEx")
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.on_host(Account::NONE).unwrap().numbers().unwrap().map(Number::float).collect()
}

/// Every index of the shape, in row-major order.
fn indices<const RANK: usize>(sizes: [usize; RANK]) -> impl Iterator<Item = [usize; RANK]> {
    let strides = row_major(&sizes).unwrap();
    (0..sizes.iter().product())
        .map(move |flat: usize| std::array::from_fn(|at| flat / strides[at] % sizes[at]))
}

/// Within a few roundings of the largest value, in the narrowest type that has taken part.
#[track_caller]
fn assert_close(found: &Tensor, expected: &[f64], narrowest: DType) {
    let share = match narrowest {
        DType::Bf16 => 1e-2,
        DType::F16 => 1.5e-3,
        DType::F32 => 1e-5,
        _ => 1e-14,
    };
    let most = share
        * expected.iter().filter(|it| it.is_finite()).fold(0.5, |most, it| it.abs().max(most));
    let (sizes, found) = (found.sizes(), values(found));
    assert_eq!(found.len(), expected.len());
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let is_close = found == expected || (found - expected).abs() <= most;
        assert!(is_close, "wrong result: {found} for {expected}, at {at} of {narrowest} {sizes:?}");
    }
}
