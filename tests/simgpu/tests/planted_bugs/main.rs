//! Each test plants a bug that a GPU might let through, and shows that the simulator does not.
//! The calls go through cudarc, whose signatures are generated from NVIDIA's headers.

#![expect(clippy::undocumented_unsafe_blocks, reason = "misusing the driver is the point")]

mod capture;

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::ptr::{self, null_mut};
use std::{fs, thread};

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N as N, CUBLAS_OP_T as T};
use cudarc::cublas::sys::{self as blas, cublasStatus_t as Status, cudaDataType};
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::*;
use simgpu::harness::{fail_call, inside, report};

const MIB: usize = 1 << 20;

/// The result of a call that must succeed and that writes one value.
fn made<V>(call: impl FnOnce(*mut V) -> CUresult) -> V {
    let mut value = std::mem::MaybeUninit::uninit();
    assert_eq!(call(value.as_mut_ptr()), CUDA_SUCCESS);
    unsafe { value.assume_init() }
}

fn enter(device: i32) {
    unsafe {
        cuInit(0).result().unwrap();
        cuCtxPushCurrent_v2(made(|it| cuDevicePrimaryCtxRetain(it, device))).result().unwrap();
    }
}

fn on_gpu(options: &str, body: impl FnOnce(CUstream)) {
    inside(&format!("--cublas 12.8 {options}"), || {
        enter(0);
        body(new_stream());
    });
}

fn new_stream() -> CUstream {
    made(|it| unsafe { cuStreamCreate(it, CUstream_flags::CU_STREAM_NON_BLOCKING as _) })
}

fn allocate(len: usize) -> CUdeviceptr {
    made(|it| unsafe { cuMemAlloc_v2(it, len) })
}

fn send(to: CUdeviceptr, values: &[f32], stream: CUstream) -> CUresult {
    unsafe { cuMemcpyHtoDAsync_v2(to, values.as_ptr().cast(), size_of_val(values), stream) }
}

fn upload(values: &[f32], stream: CUstream) -> CUdeviceptr {
    let start = allocate(size_of_val(values));
    send(start, values, stream).result().unwrap();
    start
}

fn download<const LEN: usize>(from: CUdeviceptr, stream: CUstream) -> [f32; LEN] {
    made(|it: *mut [f32; LEN]| unsafe { cuMemcpyDtoHAsync_v2(it.cast(), from, 4 * LEN, stream) })
}

fn pinned(value: f32) -> &'static mut [f32] {
    let memory = vec![value].leak();
    unsafe { cuMemHostRegister_v2(memory.as_mut_ptr().cast(), 4, 0) }.result().unwrap();
    memory
}

fn free_bytes() -> usize {
    made(|it| unsafe { cuMemGetInfo_v2(it, &mut 0) })
}

fn blas_handle(stream: CUstream) -> blas::cublasHandle_t {
    let mut handle = null_mut();
    unsafe {
        blas::cublasCreate_v2(&mut handle).result().unwrap();
        blas::cublasSetStream_v2(handle, stream.cast()).result().unwrap();
    }
    handle
}

/// `c = op(a) × b`, where op(a) is 2 × 3 and b is 3 × 1.
fn multiply(
    handle: blas::cublasHandle_t,
    (operation, leading): (blas::cublasOperation_t, i32),
    [a, b, c]: [CUdeviceptr; 3],
    b_type: cudaDataType,
) -> Status {
    let (single, compute) =
        (cudaDataType::CUDA_R_32F, blas::cublasComputeType_t::CUBLAS_COMPUTE_32F);
    let [one, zero] = [&1f32, &0f32].map(|factor| ptr::from_ref(factor).cast());
    let algorithm = blas::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT;
    unsafe {
        blas::cublasGemmEx(
            handle, operation, N, 2, 1, 3, one, a as _, single, leading, b as _, b_type, 3, zero,
            c as _, single, 2, compute, algorithm,
        )
    }
}

fn operands(stream: CUstream) -> [CUdeviceptr; 3] {
    [upload(&[1., 2., 3., 4., 5., 6.], stream), upload(&[1., 10., 100.], stream), allocate(8)]
}

fn load_cubin() -> (CUresult, CUmodule) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/cuda");
    let mut paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let cubin = fs::read(paths.find(|path| path.extension().unwrap() == "cubin").unwrap()).unwrap();
    let mut module = null_mut();
    (unsafe { cuModuleLoadData(&mut module, cubin.as_ptr().cast()) }, module)
}

/// Queues one of a fixture's kernels, with `pointer` for each argument.
fn launch(mut pointer: CUdeviceptr, stream: CUstream) {
    let (module, mut function) = (load_cubin().1, null_mut());
    let kernels = include_str!("../../../../fixtures/cuda/2.6-f32-static.kernels.json");
    let kernels: serde_json::Map<_, _> = serde_json::from_str(kernels).unwrap();
    let mut names = kernels.keys().map(|name| CString::new(name.as_str()).unwrap());
    let mut arguments = [(&raw mut pointer).cast::<c_void>(); 32];
    unsafe {
        assert!(
            names.any(|it| cuModuleGetFunction(&mut function, module, it.as_ptr()) == CUDA_SUCCESS)
        );
        let arguments = arguments.as_mut_ptr();
        cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, arguments, null_mut())
            .result()
            .unwrap();
    }
}

fn synchronize(stream: CUstream) -> CUresult {
    unsafe { cuStreamSynchronize(stream) }
}

#[test]
fn it_names_itself_as_simulated() {
    on_gpu("", |_| {
        let name: [u8; 64] = made(|it: *mut [u8; 64]| unsafe {
            it.write([0; 64]);
            cuDeviceGetName(it.cast(), 64, 0)
        });
        assert_eq!(CStr::from_bytes_until_nul(&name), Ok(c"Simulated GPU 0 (no real hardware)"));
    });
}

#[test]
fn forgetting_that_the_context_and_cublas_take_memory() {
    on_gpu("--memory 1GiB", |stream| {
        assert_eq!(free_bytes(), 624 * MIB);
        blas_handle(stream);
        assert_eq!(unsafe { cuMemAlloc_v2(&mut 0, 624 * MIB) }, CUDA_ERROR_OUT_OF_MEMORY);
        allocate(free_bytes());
        assert_eq!(
            unsafe { blas::cublasCreate_v2(&mut null_mut()) },
            Status::CUBLAS_STATUS_ALLOC_FAILED
        );
    });
}

#[test]
fn dereferencing_a_device_pointer() {
    on_gpu("", |stream| unsafe {
        let (start, mut status) = (upload(&[1.0], stream), 0);
        let child = libc::fork();
        if child == 0 {
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::_exit((start as *const i32).read_volatile());
        }
        libc::waitpid(child, &mut status, 0);
        assert_eq!(libc::WTERMSIG(status), libc::SIGSEGV);
    });
}

#[test]
fn counting_device_memory_as_the_hosts() {
    on_gpu("", |stream| {
        let (start, values) = (allocate(256 * MIB), vec![7.0; MIB / 4]);
        for offset in (0..256 * MIB as u64).step_by(MIB) {
            send(start + offset, &values, stream).result().unwrap();
            assert_eq!(download(start + offset, stream), [7.0]);
        }
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
        assert!(peak.parse::<usize>().unwrap() < 64 * 1024, "{peak} KiB");
    });
}

#[test]
fn reusing_a_staging_chunk_too_early() {
    on_gpu("", |stream| unsafe {
        let (chunk, target) = (pinned(1.0), allocate(12));
        let event = made(|it| cuEventCreate(it, 0));
        send(target, chunk, stream).result().unwrap();
        cuEventRecord(event, stream).result().unwrap();
        cuEventSynchronize(event).result().unwrap();
        chunk[0] = 2.0;
        send(target + 4, chunk, stream).result().unwrap();
        chunk[0] = 3.0; // the bug: no wait
        send(target + 8, chunk, stream).result().unwrap();
        assert_eq!(download(target, stream), [1.0, 3.0, 3.0]);
    });
}

#[test]
fn reading_on_the_wrong_stream() {
    on_gpu("", |stream| unsafe {
        let (start, other) = (upload(&[1.0], stream), new_stream());
        assert!([other, null_mut()].iter().all(|&wrong| download::<1>(start, wrong)[0].is_nan()));
        let event = made(|it| cuEventCreate(it, 0));
        cuEventRecord(event, stream).result().unwrap();
        cuStreamWaitEvent(other, event, 0).result().unwrap();
        assert_eq!(download(start, other), [1.0]);
        // The default stream does wait for a blocking one.
        let blocking = made(|it| cuStreamCreate(it, 0));
        assert_eq!(download(upload(&[2.0], blocking), null_mut()), [2.0]);
    });
}

#[test]
fn multiplying_on_the_wrong_stream() {
    on_gpu("", |stream| {
        let (handle, matrices) = (blas_handle(null_mut()), operands(stream));
        multiply(handle, (N, 2), matrices, cudaDataType::CUDA_R_32F).result().unwrap();
        assert!(download::<2>(matrices[2], null_mut())[0].is_nan());
    });
}

#[test]
fn waiting_on_the_wrong_stream_for_a_kernel() {
    on_gpu("--kernels skip", |stream| {
        launch(allocate(16), stream);
        assert_eq!((synchronize(null_mut()), report().kernels), (CUDA_SUCCESS, 0));
        assert_eq!((synchronize(stream), report().kernels), (CUDA_SUCCESS, 1));
    });
}

#[test]
fn freeing_memory_that_queued_work_uses() {
    on_gpu("", |stream| {
        unsafe { cuMemFree_v2(upload(&[1.0], stream)) }.result().unwrap();
        assert_eq!(synchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn unpinning_a_chunk_that_is_in_flight() {
    on_gpu("", |stream| {
        let chunk = pinned(1.0);
        upload(chunk, stream);
        unsafe { cuMemHostUnregister(chunk.as_mut_ptr().cast()) }.result().unwrap();
        assert_eq!(synchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn copying_past_an_allocation() {
    on_gpu("", |stream| assert_eq!(send(allocate(7), &[1.0; 2], stream), CUDA_ERROR_INVALID_VALUE));
}

#[test]
fn a_misaligned_kernel_argument() {
    on_gpu("--kernels skip", |stream| {
        launch(allocate(64) + 16, stream);
        assert_eq!(synchronize(stream), CUDA_SUCCESS);
        launch(allocate(64) + 8, stream);
        assert_eq!(synchronize(stream), CUDA_ERROR_MISALIGNED_ADDRESS);
    });
}

#[test]
fn a_host_pointer_as_a_kernel_argument() {
    on_gpu("--kernels skip", |stream| {
        launch(Box::into_raw(Box::new(0u128)) as _, stream);
        assert_eq!(synchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn going_on_after_a_device_assert() {
    on_gpu("--kernels skip --assert-at 1", |stream| {
        let start = allocate(16);
        launch(start, stream);
        let later = unsafe { [synchronize(stream), cuMemAlloc_v2(&mut 0, 1), cuMemFree_v2(start)] };
        assert_eq!(later, [CUDA_ERROR_ASSERT; 3]);
        enter(1);
        allocate(1);
    });
}

#[test]
fn a_thread_with_no_context() {
    on_gpu("", |_| {
        let elsewhere = thread::spawn(|| unsafe { cuMemAlloc_v2(&mut 0, 1) }).join().unwrap();
        assert_eq!(elsewhere, CUDA_ERROR_INVALID_CONTEXT);
        assert_eq!(report().violations, ["cuMemAlloc_v2: no context is current on this thread"]);
    });
}

#[test]
fn taking_cublas_for_row_major() {
    on_gpu("", |stream| {
        let (handle, matrices) = (blas_handle(stream), operands(stream));
        let product = |layout| {
            multiply(handle, layout, matrices, cudaDataType::CUDA_R_32F).result().unwrap();
            download(matrices[2], stream)
        };
        assert_eq!(product((N, 2)), [531.0, 642.0]);
        assert_eq!(product((T, 3)), [321.0, 654.0]);
    });
}

#[test]
fn wrong_cublas_arguments() {
    on_gpu("", |stream| {
        let (handle, [a, b, c]) = (blas_handle(stream), operands(stream));
        let (single, half) = (cudaDataType::CUDA_R_32F, cudaDataType::CUDA_R_16F);
        let invalid = Status::CUBLAS_STATUS_INVALID_VALUE;
        assert_eq!(multiply(handle, (T, 2), [a, b, c], single), invalid);
        assert_eq!(multiply(handle, (N, 2), [a, b, b], single), invalid);
        assert_eq!(multiply(handle, (N, 2), [a + 2, b, c], single), invalid);
        assert_eq!(multiply(handle, (N, 2), [a, b, c], half), Status::CUBLAS_STATUS_NOT_SUPPORTED);
        multiply(handle, (N, 3), [a, b, c], single).result().unwrap();
        assert_eq!(synchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn mixing_up_two_devices() {
    on_gpu("", |stream| {
        let (free, start) = (free_bytes(), allocate(64 * MIB));
        enter(1);
        assert_eq!(free_bytes(), free);
        assert_eq!(synchronize(stream), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(send(start, &[1.0], new_stream()), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(unsafe { cuDeviceGet(&mut 0, 2) }, CUDA_ERROR_INVALID_DEVICE);
    });
}

#[test]
fn code_for_another_architecture() {
    on_gpu("--architecture 89", |_| assert_eq!(load_cubin().0, CUDA_ERROR_NO_BINARY_FOR_GPU));
}

#[test]
fn assuming_that_a_call_succeeds() {
    on_gpu("--fail cuMemAlloc_v2:2", |_| {
        let outcomes = || [(); 3].map(|()| unsafe { cuMemAlloc_v2(&mut 0, 1) } == CUDA_SUCCESS);
        assert_eq!(outcomes(), [true, false, true]);
        fail_call(3);
        assert_eq!(outcomes(), [true, true, false]);
    });
}

#[test]
fn leaking_anything() {
    on_gpu("", |stream| {
        let _ = (allocate(1), pinned(0.0), blas_handle(stream), load_cubin());
        made(|it| unsafe { cuEventCreate(it, 0) });
        let kinds =
            "allocations, contexts, cuBLAS handles, events, modules, pinned ranges, streams";
        assert_eq!(report().live, kinds.split(", ").map(|kind| (kind.into(), 1)).collect());
        // Ending the context does not hide them.
        assert_eq!(unsafe { cuDevicePrimaryCtxRelease_v2(0) }, CUDA_ERROR_INVALID_CONTEXT);
        assert_eq!(report().live.len(), 6);
    });
}
