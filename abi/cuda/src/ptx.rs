//! The PTX of our own kernels, and what a device has compiled of it.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{CUfunction, CUmodule};

use crate::{Driver, Error};

/// A file of kernels, which the driver compiles for the card when it is first needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each is named after its file")]
pub enum KernelFile {
    Attention,
    Convolution,
    Copy,
    Quantized,
    Recurrent,
}

impl KernelFile {
    /// It ends in a NUL.
    pub fn ptx(self) -> &'static str {
        match self {
            Self::Attention => concat!(include_str!("../kernels/attention.ptx"), "\0"),
            Self::Convolution => concat!(include_str!("../kernels/convolution.ptx"), "\0"),
            Self::Copy => concat!(include_str!("../kernels/copy.ptx"), "\0"),
            Self::Quantized => concat!(include_str!("../kernels/quantized.ptx"), "\0"),
            Self::Recurrent => concat!(include_str!("../kernels/recurrent.ptx"), "\0"),
        }
    }
}

/// The kernels that one device has loaded, for all its models.
#[derive(Default)]
pub(crate) struct CompiledKernels {
    modules: HashMap<KernelFile, CUmodule>,
    functions: HashMap<&'static CStr, CUfunction>,
}

impl CompiledKernels {
    /// The context must be current.
    pub(crate) fn module(
        &mut self,
        driver: &Driver,
        source: KernelFile,
    ) -> Result<CUmodule, Error> {
        if let Some(&module) = self.modules.get(&source) {
            return Ok(module);
        }
        let mut module = ptr::null_mut();
        // SAFETY: the image is whole.
        unsafe { driver.cuModuleLoadData(&mut module, source.ptx().as_ptr().cast()) }?;
        Ok(*self.modules.entry(source).or_insert(module))
    }

    /// The context must be current.
    pub(crate) fn function(
        &mut self,
        driver: &Driver,
        source: KernelFile,
        name: &'static CStr,
    ) -> Result<CUfunction, Error> {
        if let Some(&function) = self.functions.get(name) {
            return Ok(function);
        }
        let (module, mut function) = (self.module(driver, source)?, ptr::null_mut());
        // SAFETY: the module is ours.
        unsafe { driver.cuModuleGetFunction(&mut function, module, name.as_ptr()) }?;
        Ok(*self.functions.entry(name).or_insert(function))
    }

    pub(crate) fn modules(kernels: &mut Mutex<Self>) -> Vec<CUmodule> {
        kernels
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .modules
            .values()
            .copied()
            .collect()
    }
}
