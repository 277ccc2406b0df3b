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

    /// The rows of the product of one matrix of each.
    #[allow(dead_code, reason = "only some test files multiply")]
    pub fn times(&self, right: &Self, [a, b]: [usize; 2]) -> Vec<Vec<f64>> {
        let ([.., m, k], [.., n]) = (self.layout.shape, right.layout.shape);
        let columns =
            Vec::from_iter((0..n).map(|j| Vec::from_iter((0..k).map(|p| right.get([a, b, p, j])))));
        let row = |i| {
            let row = Vec::from_iter((0..k).map(|p| self.get([a, b, i, p])));
            columns.iter().map(|column| row.iter().zip(column).map(|(x, y)| x * y).sum()).collect()
        };
        (0..m).map(row).collect()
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

/// One test for each instruction set, calling `$check(isa)`. With `dot_products`, also one for each
/// with the real instructions, and one with their models.
#[macro_export]
#[expect(clippy::crate_in_macro_def, reason = "each test file is a crate, with its own checks")]
macro_rules! on_each_isa {
    ($check:ident $(, $dot_products:ident)?) => {
        mod $check {
            use aotload_kernels::Isa;

            $crate::on_each_isa!(@tests |isa| super::$check(isa));
            $(mod $dot_products {
                use aotload_kernels::Isa;

                mod modelled {
                    use aotload_kernels::Isa;

                    $crate::on_each_isa!(@tests |isa| crate::$check(isa.with_modelled_dot_products()));
                }

                #[test]
                #[cfg_attr(not(host_has_avx_vnni), ignore = "this CPU has no AVX-VNNI")]
                fn avx2() {
                    crate::$check(Isa::avx2().expect("a CPU with AVX2").with_dot_products());
                }

                #[test]
                #[cfg_attr(not(host_has_avx512_vnni), ignore = "this CPU has no AVX-512 VNNI")]
                fn avx512() {
                    crate::$check(Isa::avx512().expect("a CPU with AVX-512").with_dot_products());
                }
            })?
        }
    };
    (@tests |$isa:ident| $check:expr) => {
        #[test]
        fn portable() {
            let $isa = Isa::portable();
            $check;
        }

        #[test]
        #[cfg_attr(not(host_has_avx2), ignore = "this CPU has no AVX2")]
        fn avx2() {
            let $isa = Isa::avx2().expect("a CPU with AVX2");
            $check;
        }

        #[test]
        #[cfg_attr(not(host_has_avx512), ignore = "this CPU has no AVX-512")]
        fn avx512() {
            let $isa = Isa::avx512().expect("a CPU with AVX-512");
            $check;
        }
    };
}
