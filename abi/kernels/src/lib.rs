//! aotload's CPU maths: matmuls, attention, convolution and elementwise functions.
//!
//! Operands are byte slices with a type and strides, so they may lie at any address. Every sum
//! is accumulated in `f32`, except those of `f64` and of integers. This crate is internal to aotload
//! and promises no stable interface.
//!
//! The interface is safe. Inside, `unsafe` has three uses: `simd` and the tiles have the
//! intrinsics, `matrix`, `batch` and `rows` split one output among threads, and inner loops check their
//! bounds once.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("aotload runs on x86-64 Linux only");

mod attention;
mod batch;
mod convolution;
mod double;
mod float;
mod int4;
pub mod math;
mod matmul;
mod matrix;
mod packed;
mod paged;
mod pool;
mod prepacked;
mod recurrent;
mod rows;
mod scratch;
mod simd;

pub use attention::{Attention, attention};
pub use batch::{Batch, BatchMut, Layout};
pub use convolution::{Axis, Convolution, Filter, convolution};
pub use double::{DoubleMatrix, double_matmul};
pub use float::Float;
pub use int4::{Int4Matmul, Int4Packing, int4_matmul};
pub use matmul::{Matmul, integer_matmul, matmul};
pub use packed::{Arrived, PackedMatrix, Packing, expert_linear, expert_linear_as_read, linear};
pub use paged::{PAGE_TOKENS, PagedAttention, PagedCache, paged_attention};
pub use pool::{Serial, ThreadPool};
pub use prepacked::{
    Activation, Combination, Element, Encoding, Finish, Prepacked, finish, prepacked_convolution,
};
pub use recurrent::{Scan, States, causal_convolution, scan};
pub use rows::{Heads, Rows};
pub use scratch::release_scratch;
pub use simd::Isa;

/// The instructions and threads that a kernel may use.
#[derive(Clone, Copy)]
pub struct Cpu<'a> {
    /// The instruction set.
    pub isa: Isa,
    /// The threads.
    pub pool: &'a dyn ThreadPool,
}

/// Why a kernel did not run.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The operands' sizes do not belong together.
    #[error("the shapes {0:?} do not fit together")]
    Shapes(Vec<[usize; 4]>),
    /// A layout reaches past its slice.
    #[error("a tensor's sizes and strides reach past its {bytes} bytes")]
    OutOfBounds {
        /// The layout.
        layout: Layout,
        /// The length of the slice.
        bytes: usize,
    },
    /// Two elements of an output may share an address.
    #[error("the elements of the output overlap: {0:?}")]
    OverlappingOutput(Layout),
    /// An index is not below its limit.
    #[error("{0} {1} is out of range: there are {2}")]
    Index(&'static str, usize, usize),
    /// `AOTLOAD_MAX_ISA` has this value.
    #[error("AOTLOAD_MAX_ISA is `{0}`, but it can only be avx2, avx512 or empty")]
    UnknownIsa(String),
    /// Working memory could not be allocated.
    #[error("out of memory for {0} bytes of working space")]
    OutOfMemory(usize),
}

impl Error {
    fn check_index(what: &'static str, index: usize, count: usize) -> Result<(), Self> {
        if index < count { Ok(()) } else { Err(Self::Index(what, index, count)) }
    }
}
