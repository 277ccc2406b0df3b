//! The entry points of cuBLAS: column-major, and queued on the handle's stream.

use std::ffi::c_char;
use std::ops::Range;

use crate::driver::{Out, export};
use crate::matrix::{Kind, Matrix, multiply};
use crate::memory::overlap;
use crate::settings::{Bus, Settings};
use crate::state::{self, *};

/// What a handle takes for its workspace, as on Hopper.
const HANDLE_BYTES: usize = 32 << 20;

const COMPUTE_16F: u32 = 64;
const COMPUTE_32F: u32 = 68;
const COMPUTE_64F: u32 = 70;

/// The `cublasStatus_t` for a driver's code.
fn status(code: Code) -> u32 {
    match code {
        0 => 0,
        INVALID_CONTEXT | INVALID_HANDLE => 1,
        OUT_OF_MEMORY => 3,
        INVALID_VALUE => 7,
        NOT_SUPPORTED => 15,
        _ => 13,
    }
}

fn call(name: &str, body: impl FnOnce(&mut State) -> Outcome) -> u32 {
    status(state::call(name, body))
}

fn completing_call(name: &str, body: impl FnOnce(&mut State) -> Outcome) -> u32 {
    status(state::completing_call(name, body))
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusString(status: u32) -> *const c_char {
    let text = match status {
        0 => c"success",
        1 => c"the library was not initialized",
        3 => c"the resource allocation failed",
        7 => c"an unsupported value or parameter was passed to the function",
        13 => c"the function failed to launch on the GPU",
        15 => c"the requested functionality is not supported",
        _ => c"<unknown>",
    };
    text.as_ptr()
}

export! {
    cublasGetProperty(which: u32, value: Out<i32>) = call |state| {
        let (major, minor) = state.settings.cublas;
        value.set(*[major, minor, 0].get(which as usize).ok_or(INVALID_VALUE)?)
    };

    /// A new handle uses the default stream.
    cublasCreate_v2(result: Out<Handle>) = call |state| {
        let (device, handle) = (state.current()?, state.new_handle());
        let Settings { cublas, driver, architecture, .. } = &state.settings;
        let suits = cublas.0 <= driver.0
            && (cublas.0 < 13 || *architecture >= 75)
            && (*cublas >= (12, 8) || *architecture < 100);
        state.require(suits, INVALID_CONTEXT, "this cuBLAS does not suit the driver or the GPU")?;
        state.charge(device, HANDLE_BYTES)?;
        state.blas_handles.insert(handle, Owned { device, value: BlasHandle::default() });
        result.set(handle)
    };

    /// cuBLAS's manual says that it waits for the device.
    cublasDestroy_v2(handle: Handle) = completing_call |state| {
        state.forbid_in_any_capture()?;
        let loaded = state.own(|state| &mut state.blas_handles, handle)?.has_kernel;
        let (device, kernels) = (state.current()?, loaded.iter().filter(|&&it| it).count());
        state.devices[device].used_bytes -= HANDLE_BYTES + kernels * state.settings.lazy_bytes;
        state.blas_handles.remove(&handle);
        Ok(())
    };

    cublasSetStream_v2(handle: Handle, stream: Handle) = call |state| {
        state.stream(stream)?;
        let handle = state.own(|state| &mut state.blas_handles, handle)?;
        (handle.stream, handle.workspace) = (stream, None);
        Ok(())
    };

    cublasSetWorkspace_v2(handle: Handle, start: usize, len: usize) = call |state| {
        state.require(start.is_multiple_of(256), INVALID_VALUE, "the workspace is misaligned")?;
        let workspace = state.device_range(start, len)?;
        state.own(|state| &mut state.blas_handles, handle)?.workspace = Some(workspace);
        Ok(())
    };

    cublasGemmEx(
        handle: Handle, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: *const u8,
        a: usize, a_type: u32, lda: i32, b: usize, b_type: u32, ldb: i32, beta: *const u8,
        c: usize, c_type: u32, ldc: i32, compute: u32, _algorithm: i32,
    ) = call |state| {
        let given = [(a, a_type, op_a, lda, 0), (b, b_type, op_b, ldb, 0), (c, c_type, 0, ldc, 0)];
        // SAFETY: the caller passes factors of the compute type.
        unsafe { state.gemm(handle, [m, n, k, 1], given, compute, [alpha, beta]) }
    };

    cublasGemmStridedBatchedEx(
        handle: Handle, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: *const u8,
        a: usize, a_type: u32, lda: i32, a_step: usize, b: usize, b_type: u32, ldb: i32,
        b_step: usize, beta: *const u8, c: usize, c_type: u32, ldc: i32, c_step: usize,
        count: i32, compute: u32, _algorithm: i32,
    ) = call |state| {
        let given =
            [(a, a_type, op_a, lda, a_step), (b, b_type, op_b, ldb, b_step), (c, c_type, 0, ldc, c_step)];
        // SAFETY: the caller passes factors of the compute type.
        unsafe { state.gemm(handle, [m, n, k, count], given, compute, [alpha, beta]) }
    };
}

/// An address, a `cudaDataType`, a `cublasOperation_t`, a leading dimension and a batch stride.
type Given = (usize, u32, u32, i32, usize);

impl State {
    /// # Safety
    /// The factors must point to values of the compute type.
    unsafe fn gemm(
        &mut self,
        handle: Handle,
        sizes: [i32; 4],
        [a, b, c]: [Given; 3],
        compute: u32,
        factors: [*const u8; 2],
    ) -> Outcome {
        let BlasHandle { stream, workspace, .. } =
            self.own(|state| &mut state.blas_handles, handle)?;
        let (stream, workspace) = (*stream, workspace.clone());
        if workspace.is_none() {
            self.forbid_in_capture(stream, NOT_SUPPORTED, "cuBLAS would allocate in the graph")?;
        }
        self.require(sizes.iter().all(|&size| size >= 0), INVALID_VALUE, "a size is negative")?;
        let [m, n, k, count] = sizes.map(|size| size as usize);
        let [a, b, c] = [self.matrix(a, m, k)?, self.matrix(b, k, n)?, self.matrix(c, m, n)?];
        let is_listed = a.kind == b.kind
            && matches!(
                (compute, a.kind, c.kind),
                (COMPUTE_16F, Kind::F16, Kind::F16)
                    | (COMPUTE_32F, Kind::F16, Kind::F16)
                    | (COMPUTE_32F, Kind::Bf16, Kind::Bf16)
                    | (COMPUTE_32F, Kind::F16 | Kind::Bf16 | Kind::F32, Kind::F32)
                    | (COMPUTE_64F, Kind::F64, Kind::F64)
            );
        self.require(is_listed, NOT_SUPPORTED, "the types do not go together")?;
        let on_host = |factor: &*const u8| {
            !factor.is_null() && !self.memory.addresses.contains(&factor.addr())
        };
        self.require(factors.iter().all(on_host), INVALID_VALUE, "a factor is not on the host")?;
        let kind = if compute == COMPUTE_32F { Kind::F32 } else { c.kind };
        // SAFETY: the caller's promise.
        let [alpha, beta] =
            factors.map(|it| kind.read(unsafe { std::slice::from_raw_parts(it, kind.size()) }));
        if m * n * count == 0 {
            return Ok(());
        }
        let uses = [&c, &a, &b].map(|matrix| matrix.span(count));
        let is_apart = !overlap(&uses[0], &uses[1]) && !overlap(&uses[0], &uses[2]);
        let is_apart = is_apart && (count == 1 || c.batch_stride >= c.rows);
        self.require(is_apart, INVALID_VALUE, "the output overlaps an input or itself")?;
        self.load_blas_kernel(handle, usize::from(n == 1))?;
        let uses =
            uses.into_iter().chain(workspace.clone()).filter(|span| !span.is_empty()).collect();
        let multiply = move |state: &mut Self| {
            // Whatever else is kept in the workspace is lost.
            for Range { start, end } in workspace.iter() {
                state.memory.write(*start, &vec![0xff; (end - start).min(64 << 10)]);
            }
            let bytes = |it: Matrix| (count * it.rows * it.cols * it.kind.size()) as u64;
            state.report.read_bytes += bytes(a) + bytes(b) + u64::from(beta != 0.0) * bytes(c);
            state.report.written_bytes += bytes(c);
            let on_host = [a, b].into_iter().filter(|it| state.memory.is_on_host(it.start));
            state.report.multiplied_on_host_bytes += on_host.map(bytes).sum::<u64>();
            // With no copies there is nothing to multiply, and a large model would take hours.
            for index in (0..count).filter(|_| !matches!(state.settings.bus, Bus::Free)) {
                multiply(&state.memory, [a, b, c].map(|it| it.of_batch(index)), k, alpha, beta);
            }
            Ok(())
        };
        self.enqueue(stream, uses, multiply).map(drop)
    }

    /// If it does not fit, the status says only that the launch failed.
    fn load_blas_kernel(&mut self, handle: Handle, kernel: usize) -> Outcome {
        if !self.blas_handles[&handle].value.has_kernel[kernel] {
            let device = self.current()?;
            self.charge(device, self.settings.lazy_bytes).map_err(|_| LAUNCH_FAILED)?;
            self.own(|state| &mut state.blas_handles, handle)?.has_kernel[kernel] = true;
        }
        Ok(())
    }

    /// `rows` and `cols` are those after the operation.
    fn matrix(&mut self, given: Given, rows: usize, cols: usize) -> Outcome<Matrix> {
        let (start, kind, operation, leading, batch_stride) = given;
        self.require(operation <= 2, INVALID_VALUE, "unknown operation")?;
        let is_transposed = operation != 0;
        let (rows, cols) = if is_transposed { (cols, rows) } else { (rows, cols) };
        let is_long_enough = i64::from(leading) >= rows.max(1) as i64;
        self.require(is_long_enough, INVALID_VALUE, "a leading dimension is less than the rows")?;
        let kind = match kind {
            0 => Kind::F32,
            1 => Kind::F64,
            2 => Kind::F16,
            14 => Kind::Bf16,
            _ => return self.violation(NOT_SUPPORTED, "that type is not simulated"),
        };
        self.require(start % kind.size() == 0, INVALID_VALUE, "a matrix is misaligned")?;
        Ok(Matrix {
            start,
            kind,
            is_transposed,
            rows,
            cols,
            leading: leading as usize,
            batch_stride,
        })
    }
}
