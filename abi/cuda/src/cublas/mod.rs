//! A cuBLAS handle, and its one call that we need.

mod api;
mod find;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use api::{Api, Handle, Status};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType};
use cudarc::driver::sys::{CUdeviceptr, CUstream};
pub(crate) use find::library;

use crate::{Block, Driver, Error, MemoryPool, Stream, is_capturing};

/// The type of a matrix.
#[derive(Clone, Copy, PartialEq)]
#[expect(missing_docs)]
pub enum Precision {
    F32,
    Bf16,
    F16,
    F64,
}

/// A batch of column-major matrices. Distances are in elements.
#[expect(missing_docs)]
pub struct Matrix {
    pub address: CUdeviceptr,
    pub leading: c_int,
    pub transpose: bool,
    pub batch_stride: usize,
}

/// `sum = alpha * first × second + beta * sum`, `count` times. `first` is m × k and `second` is
/// k × n, after any transposing.
#[expect(missing_docs)]
pub struct Gemm {
    pub precision: Precision,
    /// The same, or `F32` for operands of 16 bits.
    pub sum_precision: Precision,
    pub count: c_int,
    pub m: c_int,
    pub n: c_int,
    pub k: c_int,
    pub alpha: f64,
    pub beta: f64,
    pub first: Matrix,
    pub second: Matrix,
    pub sum: Matrix,
}

/// A handle that queues its work on one stream.
pub(crate) struct Cublas {
    api: Api,
    handle: Handle,
    stream: Arc<Stream>,
    /// Where it queues now, unless the next call must set that and its workspace anew.
    bound_to: Cell<Option<CUstream>>,
    /// The address and the length of the latest capture's workspace.
    workspace: Cell<(usize, usize)>,
}

impl Cublas {
    pub(crate) fn start(stream: Arc<Stream>, api: Api) -> Result<Self, Error> {
        let (mut handle, owner) = (ptr::null_mut(), Arc::clone(&stream));
        let _current = stream.enter()?;
        // SAFETY: the context is current, and the handle keeps it alive.
        check_allocating(&api, stream.driver(), "cublasCreate", unsafe {
            (api.create)(&mut handle)
        })?;
        let (bound_to, workspace) = Default::default();
        let cublas = Self { api, handle, stream: owner, bound_to, workspace };
        cublas.bind().map(|()| cublas)
    }

    /// The size that NVIDIA recommends.
    pub(crate) fn workspace_len(&self) -> usize {
        if self.stream.device.facts.architecture >= 90 { 32 << 20 } else { 4 << 20 }
    }

    /// Left to itself, cuBLAS would put an allocation of its own in each graph.
    pub(crate) fn workspace_for_capture(&self, pool: &Arc<MemoryPool>) -> Result<Block, Error> {
        let len = self.workspace_len();
        let block = pool.allocate(len)?;
        self.workspace.set((block.start().addr(), len));
        self.bound_to.set(None);
        Ok(block)
    }

    /// Points the handle at where this thread's work goes. The context must be current.
    fn bind(&self) -> Result<(), Error> {
        let (Self { api, handle, .. }, stream) = (self, self.stream.handle());
        if self.bound_to.take() != Some(stream) {
            // SAFETY: both belong to the current context. This also restores cuBLAS's own workspace.
            api.check("cublasSetStream", unsafe { (api.set_stream)(*handle, stream.cast()) })?;
            if is_capturing() {
                let (start, len) = self.workspace.get();
                let start = ptr::without_provenance_mut(start);
                // SAFETY: each launch of the graph claims that block.
                let status = unsafe { (api.set_workspace)(*handle, start, len) };
                api.check("cublasSetWorkspace", status)?;
            }
        }
        self.bound_to.set(Some(stream));
        Ok(())
    }

    pub(crate) fn version(&self) -> String {
        let [major, minor, _] = self.api.version;
        format!("{major}.{minor}")
    }

    /// The math mode is cuBLAS's default, which is also torch's. So `f32` inputs are not rounded
    /// to TF32, and a `bf16` or `f16` product that is split may add its parts in that narrow type.
    ///
    /// # Safety
    /// As for [`Gpu::gemm`](crate::Gpu::gemm), and the context must be current.
    pub(crate) unsafe fn gemm(&self, gemm: &Gemm) -> Result<(), Error> {
        self.bind()?;
        let [kind, sum_kind] = [gemm.precision, gemm.sum_precision].map(|it| match it {
            Precision::F32 => cudaDataType::CUDA_R_32F,
            Precision::Bf16 => cudaDataType::CUDA_R_16BF,
            Precision::F16 => cudaDataType::CUDA_R_16F,
            Precision::F64 => cudaDataType::CUDA_R_64F,
        });
        let doubles = [gemm.alpha, gemm.beta];
        let singles = doubles.map(|factor| factor as f32);
        let (compute, [alpha, beta]): (_, [*const c_void; 2]) = if gemm.precision == Precision::F64
        {
            (cublasComputeType_t::CUBLAS_COMPUTE_64F, doubles.each_ref().map(untyped))
        } else {
            (cublasComputeType_t::CUBLAS_COMPUTE_32F, singles.each_ref().map(untyped))
        };
        let matrices = [&gemm.first, &gemm.second, &gemm.sum];
        let [a, b, c] = matrices.map(|matrix| ptr::without_provenance_mut(matrix.address as usize));
        let [stride_a, stride_b, stride_c] = matrices.map(|matrix| matrix.batch_stride as i64);
        let [op_a, op_b, _] = matrices.map(|matrix| match matrix.transpose {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        });
        let [lda, ldb, ldc] = matrices.map(|matrix| matrix.leading);
        let &Gemm { count, m, n, k, .. } = gemm;
        let (handle, algorithm) = (self.handle, cublasGemmAlgo_t::CUBLAS_GEMM_DFALT);
        // SAFETY: the caller vouches for the matrices, and the factors are read during the call.
        let status = unsafe {
            if count == 1 {
                (self.api.gemm)(
                    handle, op_a, op_b, m, n, k, alpha, a, kind, lda, b, kind, ldb, beta, c,
                    sum_kind, ldc, compute, algorithm,
                )
            } else {
                (self.api.batched_gemm)(
                    handle, op_a, op_b, m, n, k, alpha, a, kind, lda, stride_a, b, kind, ldb,
                    stride_b, beta, c, sum_kind, ldc, stride_c, count, compute, algorithm,
                )
            }
        };
        check_allocating(&self.api, self.stream.driver(), "cublasGemmEx", status)
    }
}

/// For a call that may load kernels. If they do not fit, cuBLAS often says only that it failed, so
/// such a status on a full device is taken for a shortage too.
fn check_allocating(
    api: &Api,
    driver: &Driver,
    call: &'static str,
    status: Status,
) -> Result<(), Error> {
    const NOT_INITIALIZED: Status = 1;
    const ALLOC_FAILED: Status = 3;
    const EXECUTION_FAILED: Status = 13;
    const INTERNAL_ERROR: Status = 14;
    const NEARLY_FULL: usize = 64 << 20;
    let free = match status {
        ALLOC_FAILED => Some(driver.free_bytes().unwrap_or(0)),
        NOT_INITIALIZED | EXECUTION_FAILED | INTERNAL_ERROR => {
            driver.free_bytes().filter(|&free| free < NEARLY_FULL)
        }
        _ => None,
    };
    free.map_or_else(|| api.check(call, status), |free| Err(Error::out_of_device_memory(0, free)))
}

fn untyped<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        let destroy = || unsafe { (self.api.destroy)(self.handle) };
        // That call waits for the whole device.
        let _no_capture = self.stream.device.exclude_captures();
        self.stream.release(|_| self.api.check("cublasDestroy", destroy()));
    }
}
