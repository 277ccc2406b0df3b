//! Operators on a GPU. Each only queues its work, and can be repeated after running out of memory.

pub mod attention;
mod attention_kernel;
mod attention_tiles;
mod convolution;
pub mod decoder;
mod matmul;
mod paged_attention;
pub mod quantized;
pub mod recurrent;

use aotload_cuda::Gpu;
use aotload_cuda::kernels::{Float, Kernel};
use aotload_tensor::{Account, DType, Error, Tensor, row_major};
pub use convolution::convolution;
pub use matmul::matmul;

use crate::shapes;

/// What an operator may use.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub gpu: &'a Gpu,
    /// For its results and its temporary tensors.
    pub account: &'a Account,
    /// The most that it unpacks or gathers for one call of cuBLAS.
    pub tile_bytes: usize,
}

impl<'a> Context<'a> {
    pub fn new(gpu: &'a Gpu, account: &'a Account) -> Self {
        // Half of the least that a load reserves for working memory.
        Self { gpu, account, tile_bytes: 32 << 20 }
    }

    /// Row-major. Its elements are whatever was there.
    pub fn allocate(self, dtype: DType, sizes: &[usize]) -> Result<Tensor, Error> {
        self.allocate_strided(dtype, sizes, &row_major(sizes)?)
    }

    fn allocate_strided(
        self,
        dtype: DType,
        sizes: &[usize],
        strides: &[usize],
    ) -> Result<Tensor, Error> {
        Tensor::allocate_in(Some(&self.gpu.pool), dtype, sizes.into(), strides.into(), self.account)
    }

    fn reshape(self, tensor: &Tensor, sizes: &[usize]) -> Result<Tensor, Error> {
        shapes::reshape(tensor, sizes, self.account)
    }

    /// Row-major, if it has this type and shape.
    fn dense(self, tensor: &Tensor, dtype: DType, sizes: &[usize]) -> Result<Tensor, Error> {
        let (own, own_sizes) = (tensor.dtype(), tensor.sizes());
        if (own, own_sizes) != (dtype, sizes) {
            return Err(Error::Invalid(format!("{own} {own_sizes:?} is not {dtype} {sizes:?}")));
        }
        self.reshape(tensor, sizes)
    }

    /// # Safety
    /// The argument must describe live tensors, as the kernel's source asks.
    unsafe fn launch<A>(
        self,
        kernel: &Kernel<A>,
        grid: [usize; 2],
        argument: &A,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise. A block that is freed later is reused only later in the stream.
        Ok(unsafe { self.gpu.stream().launch(kernel, grid, argument) }?)
    }
}

fn float_of(tensor: &Tensor) -> Result<Float, Error> {
    let dtype = tensor.dtype();
    dtype.gpu_float().ok_or_else(|| Error::Unsupported(format!("this operator on {dtype} tensors")))
}

/// Null if there is no tensor.
fn address_of(tensor: Option<&Tensor>) -> Result<u64, Error> {
    tensor.map_or(Ok(0), Tensor::device_address)
}

/// Whether each line along its last dimension is dense, and is read eight elements at a time.
fn has_aligned_lines(tensor: &Tensor) -> bool {
    let mut dimensions = tensor.sizes().iter().zip(tensor.strides()).rev();
    dimensions.next().is_some_and(|(&width, &step)| width.is_multiple_of(8) && step == 1)
        && dimensions.all(|(&size, &step)| size == 1 || step.is_multiple_of(8))
        && tensor.is_aligned()
}
