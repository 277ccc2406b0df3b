//! Our own GPU kernels. Their source and its PTX are in `kernels/`, which explains each argument.

#![expect(missing_docs, reason = "the kernels' source has the same names")]

pub mod attention;
pub mod convolution;
pub(crate) mod copy;
pub mod quantized;
pub mod recurrent;

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr;
use std::sync::PoisonError;

pub use crate::ptx::KernelFile;
use crate::{Error, Stream};

/// The types that the kernels compute with.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u64)]
pub enum Float {
    #[default]
    F32,
    F16,
    Bf16,
}

/// A kernel whose one argument is an `A`.
pub struct Kernel<A> {
    source: KernelFile,
    name: &'static CStr,
    /// Of a block.
    threads: u32,
    argument: PhantomData<A>,
}

impl<A> Kernel<A> {
    const fn new(source: KernelFile, name: &'static CStr, threads: u32) -> Self {
        Self { source, name, threads, argument: PhantomData }
    }

    /// The blocks that give each of `items` a thread.
    pub fn grid_for(&self, items: usize) -> [usize; 2] {
        [items.div_ceil(self.threads as usize), 1]
    }
}

impl Stream {
    /// Has the driver compile these kernels now, and not at their first launch.
    pub fn load_kernels(&self, source: KernelFile) -> Result<(), Error> {
        let _current = self.enter()?;
        let mut loaded = self.device.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.module(self.driver(), source).map(drop)
    }

    /// Queues a kernel, unless its grid is empty.
    ///
    /// # Safety
    /// All that the argument describes must lie in the device's memory, as the kernel's source asks.
    pub unsafe fn launch<A>(
        &self,
        kernel: &Kernel<A>,
        grid: [usize; 2],
        argument: &A,
    ) -> Result<(), Error> {
        let (Ok(x), Ok(y)) = (i32::try_from(grid[0]), u16::try_from(grid[1])) else {
            return Err(Error::Invalid("a tensor is too large for one launch of a kernel"));
        };
        if grid.contains(&0) {
            return Ok(());
        }
        let (_current, driver) = (self.enter()?, self.driver());
        let loaded = self.device.kernels.lock();
        let function = loaded.unwrap_or_else(PoisonError::into_inner).function(
            driver,
            kernel.source,
            kernel.name,
        )?;
        let (x, y, threads, stream) = (x.cast_unsigned(), y.into(), kernel.threads, self.handle());
        let mut arguments = [ptr::from_ref(argument).cast_mut().cast()];
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the argument has the kernel's type, and the caller vouches for what it describes.
        unsafe {
            driver.cuLaunchKernel(function, x, y, 1, threads, 1, 1, 0, stream, arguments, extra)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_declared<A>(kernel: Kernel<A>) {
        let (name, threads, size) = (kernel.name.to_str().unwrap(), kernel.threads, size_of::<A>());
        let entry = format!(".b8 {name}_param_0[{size}]\n)\n.maxntid {threads}, 1, 1\n");
        assert!(kernel.source.ptx().contains(&entry), "{entry}");
    }

    #[test]
    fn each_kernel_has_the_argument_and_the_block_that_it_is_launched_with() {
        assert_declared(attention::ATTENTION);
        assert_declared(attention::MERGE_SPLITS);
        assert_declared(attention::SOFTMAX);
        assert_declared(attention::WRITE_KV_CACHE);
        assert_declared(attention::GATHER_PAGES);
        assert_declared(convolution::GATHER_WINDOWS);
        assert_declared(convolution::DEPTHWISE);
        assert_declared(copy::COPY);
        assert_declared(quantized::MATVEC_OF_ONE);
        assert_declared(quantized::MATVEC_OF_MANY);
        assert_declared(quantized::UNPACK);
        assert_declared(recurrent::CAUSAL_CONVOLUTION);
        assert_declared(recurrent::SCAN);
    }
}
