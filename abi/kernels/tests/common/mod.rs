//! Random operands in awkward layouts, and a pool of plain threads.

use aotload_kernels::{Batch, BatchMut, Float, Layout, ThreadPool};
use rand::prelude::*;

pub const FLOATS: [Float; 3] = [Float::F32, Float::Bf16, Float::F16];

pub struct Threads(pub usize);

impl ThreadPool for Threads {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, worker: &(dyn Fn() + Sync)) {
        std::thread::scope(|scope| (0..self.0).for_each(|_| drop(scope.spawn(worker))));
    }
}

/// The bytes between elements. As any float they are NaN, so reading them shows.
const GAP: u8 = 0xff;

pub struct Operand {
    bytes: Vec<u8>,
    misalignment: usize,
    layout: Layout,
}

impl Operand {
    /// Floats in `-1..1` or any `I8`, with the dimensions in any order, gaps between them, and any address.
    pub fn random(rng: &mut StdRng, float: Float, shape: [usize; 4]) -> Self {
        let mut order = [3, 2, 1, 0];
        match rng.random_range(0..5) {
            0 | 1 => order.swap(0, 1),
            2 => order.shuffle(rng),
            _ => {}
        }
        let mut strides = [0; 4];
        let mut stride = if rng.random_ratio(1, 6) { 2 } else { 1 };
        for dimension in order {
            strides[dimension] = stride;
            stride = stride * shape[dimension] + rng.random_range(0..3);
        }
        let layout = Layout { float, shape, strides };
        let misalignment = rng.random_range(0..8);
        let bytes = vec![GAP; misalignment + layout.extent().unwrap()];
        let mut operand = Self { bytes, misalignment, layout };
        let most = if float == Float::I8 { 128.0 } else { 1.0 };
        indices(shape).for_each(|index| operand.set(index, rng.random_range(-most..most)));
        operand
    }

    fn offset(&self, index: [usize; 4]) -> usize {
        let Layout { float, shape, strides } = self.layout;
        let elements: usize = (0..4).map(|d| index[d] % shape[d] * strides[d]).sum();
        self.misalignment + elements * float.size()
    }

    /// Dimensions of size 1 broadcast.
    pub fn get(&self, index: [usize; 4]) -> f64 {
        self.layout.float.read(&self.bytes[self.offset(index)..]).into()
    }

    pub fn set(&mut self, index: [usize; 4], value: f32) {
        let offset = self.offset(index);
        self.layout.float.write(value, &mut self.bytes[offset..]);
    }

    pub fn input(&self) -> Batch<'_> {
        Batch::new(&self.bytes[self.misalignment..], self.layout).unwrap()
    }

    pub fn output(&mut self) -> BatchMut<'_> {
        BatchMut::new(&mut self.bytes[self.misalignment..], self.layout).unwrap()
    }

    /// Each element is `expected`, but for `slack` and one rounding, and the gaps are untouched.
    pub fn assert_holds(mut self, slack: f64, expected: impl Fn([usize; 4]) -> f64) {
        let rounding = match self.layout.float {
            Float::F32 => 2f64.powi(-24),
            Float::Bf16 => 2f64.powi(-8),
            Float::F16 => 2f64.powi(-11),
            Float::I8 => 0.0,
        };
        for index in indices(self.layout.shape) {
            let (found, expected) = (self.get(index), expected(index));
            let close = (found - expected).abs() <= slack + rounding * expected.abs();
            assert!(close, "{found} is not {expected} at {index:?} of {:?}", self.layout);
            let offset = self.offset(index);
            self.bytes[offset..][..self.layout.float.size()].fill(GAP);
        }
        assert!(self.bytes.iter().all(|&byte| byte == GAP), "wrote outside {:?}", self.layout);
    }
}

pub fn indices([a, b, c, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..a * b * c * d).map(move |i| [i / (b * c * d), i / (c * d) % b, i / d % c, i % d])
}

/// One test for each instruction set, calling `$check(isa)`.
#[macro_export]
macro_rules! on_each_isa {
    ($check:ident) => {
        mod $check {
            use aotload_kernels::Isa;

            #[test]
            fn portable() {
                super::$check(Isa::portable());
            }

            #[test]
            #[cfg_attr(not(host_has_avx2), ignore = "this CPU has no AVX2")]
            fn avx2() {
                super::$check(Isa::avx2().expect("a CPU with AVX2"));
            }

            #[test]
            #[cfg_attr(not(host_has_avx512), ignore = "this CPU has no AVX-512")]
            fn avx512() {
                super::$check(Isa::avx512().expect("a CPU with AVX-512"));
            }
        }
    };
}
