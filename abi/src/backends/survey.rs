//! The backend of a survey, on which an artifact can describe itself and compute nothing.

use std::cell::Cell;

use super::Native;
use crate::backend::{Backend, Handle, Opaque};
use crate::host::table;
use crate::{Error, Gpu, Tensor};

/// The CUDA calls that mean something with no driver.
const SURVEYED_CUDA: [&str; 5] =
    ["cudaMalloc", "cudaMemcpy", "cudaFree", "cudaGetDevice", "cudaGetErrorString"];

/// It binds every import, whatever the artifact needs to compute.
#[derive(Default)]
pub struct Survey {
    tensors: Native,
    /// How many more tensors' addresses the artifact may take.
    addresses_left: Cell<usize>,
}

impl Backend for Survey {
    fn bind(&self, symbol: &str, is_torchs: bool) -> Option<*const ()> {
        // Some imports give a type's code, so the status of a failure must not be one.
        let (succeeds, fails) = (table::code::<0> as *const (), table::code::<9999> as *const ());
        match is_cuda(symbol) && !SURVEYED_CUDA.contains(&symbol) {
            true => Some(succeeds),
            false => Native::find(symbol).or(is_torchs.then_some(fails)),
        }
    }

    fn give(&self, tensor: Tensor, _: Option<Opaque>, _: Option<&Gpu>) -> Result<Handle, Error> {
        self.tensors.give(tensor, None, None)
    }

    unsafe fn take(&self, handle: Handle, _: Option<&Gpu>) -> Result<Option<Tensor>, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.tensors.take(handle, None) }
    }

    unsafe fn discard(&self, handle: Handle) {
        // SAFETY: the caller's promise.
        unsafe { self.tensors.discard(handle) }
    }

    /// The input checks take the address of each input once.
    fn expect_inputs(&self, count: usize) {
        self.addresses_left.set(count);
    }

    /// Only what the input checks call, so the artifact cannot get as far as a kernel.
    fn allows(&self, function: &str) -> bool {
        match function.trim_start_matches("aoti_torch_get_") {
            "data_ptr" => {
                self.addresses_left.replace(self.addresses_left.get().saturating_sub(1)) > 0
            }
            name => matches!(name, "dtype" | "sizes" | "strides" | "device_type"),
        }
    }
}

fn is_cuda(symbol: &str) -> bool {
    let rest = symbol.strip_prefix("cuda").or(symbol.strip_prefix("cu"));
    rest.is_some_and(|rest| rest.starts_with(char::is_uppercase))
}
