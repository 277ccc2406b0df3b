//! What `flex_attention` calls of ATen's C++ interface, and the marks of a profiled export.

use std::ffi::c_void;
use std::ptr;

use aotload_ops::cpu::matmul::add_block;
use aotload_team as team;
use aotload_tensor::{Storage, extent};

use super::arguments::Out;
use super::{failure, table, with_current};
use crate::{DType, Tensor, TensorError};

pub(crate) fn find(symbol: &str) -> Option<*const ()> {
    let brgemm_of = symbol.strip_prefix("_ZN2at6native7cpublas6brgemmEllllllbPK");
    Some(match brgemm_of.unwrap_or(symbol) {
        "fS3_Pfb" => brgemm::<{ DType::F32.code() }> as *const (),
        "N3c108BFloat16ES5_Pfb" => brgemm::<{ DType::Bf16.code() }> as *const (),
        "N3c104HalfES5_Pfb" => brgemm::<{ DType::F16.code() }> as *const (),
        "_ZN2at14get_thread_numEv" => team::member_number as *const (),
        "_ZN2at15get_num_threadsEv" => thread_count as *const (),
        "_ZN2at18in_parallel_regionEv" => is_in_region as *const (),
        "_ZN2at15getCPUAllocatorEv" => allocator as *const (),
        "aoti_record_function_start" => start_record as *const (),
        "aoti_torch_tensor_to_ivalue"
        | "aoti_torch_int64_to_ivalue"
        | "aoti_torch_str_to_ivalue" => boxed as *const (),
        // `could_pack` is false, and the others have nothing to do.
        "_ZN2at6native7cpublas10could_packEN3c1010ScalarTypeE"
        | "_ZN2at6native7cpublas14brgemm_releaseEb"
        | "_ZN2at16init_num_threadsEv"
        | "_ZN2at8internal14set_thread_numEi"
        | "_ZN3c1013ParallelGuardC1Eb"
        | "_ZN3c1013ParallelGuardD1Ev"
        | "aoti_record_function_end"
        | "aoti_torch_delete_c10_value_object" => table::code::<0> as *const (),
        _ => return None,
    })
}

extern "C" fn thread_count() -> i32 {
    with_current(|host| host.settings.kernel_threads as i32).unwrap_or(1)
}

extern "C" fn is_in_region() -> bool {
    team::is_in_region()
}

extern "C" fn start_record(
    _name: usize,
    _keywords: usize,
    _inputs: usize,
    _count: u64,
    guard: Out<*mut c_void>,
) -> i32 {
    boxed(0, guard)
}

/// Nothing reads these handles.
extern "C" fn boxed(_value: usize, handle: Out<*mut c_void>) -> i32 {
    handle.set(ptr::dangling_mut()).is_err().into()
}

/// `c10::DataPtr`, with the `std::unique_ptr` that frees it.
#[repr(C)]
struct DataPointer {
    data: *mut c_void,
    free: unsafe extern "C" fn(*mut c_void),
    owned: *mut c_void,
    device: [i8; 2],
}

/// The start of a `c10::Allocator`'s table of virtual functions.
#[repr(C)]
struct AllocatorTable {
    _destructors: [usize; 2],
    allocate: extern "C-unwind" fn(usize, usize) -> DataPointer,
}

extern "C" fn allocator() -> &'static &'static AllocatorTable {
    extern "C-unwind" fn allocate(_allocator: usize, len: usize) -> DataPointer {
        // SAFETY: any size may be asked for.
        let data = unsafe { libc::memalign(64, len.max(1)) };
        if data.is_null() {
            failure::throw(c"there is no memory for a kernel's working space");
        }
        DataPointer { data, free: libc::free, owned: data, device: [0, -1] }
    }
    &&AllocatorTable { _destructors: [0; 2], allocate }
}

/// `sums (+)= left × right`, each with rows a pitch apart. `is_paired` interleaves two rows of `right`.
unsafe extern "C-unwind" fn brgemm<const TYPE: i32>(
    rows: usize,
    cols: usize,
    depth: usize,
    left_pitch: usize,
    right_pitch: usize,
    pitch: usize,
    keeps_sums: bool,
    left: *mut u8,
    right: *mut u8,
    sums: *mut u8,
    is_paired: bool,
) {
    let multiply = || -> Result<(), TensorError> {
        let matrix =
            |dtype: DType, start: *mut u8, skip: usize, sizes: [usize; 2], strides: [usize; 2]| {
                // SAFETY: the artifact's own call, whose matrices have these sizes until it returns.
                let storage =
                    unsafe { Storage::borrow(None, start, extent(dtype, &sizes, &strides, skip)?) };
                Ok::<_, TensorError>(Tensor::over(
                    storage,
                    dtype,
                    sizes[..].into(),
                    strides[..].into(),
                    skip,
                ))
            };
        let (dtype, sums) =
            (DType::from_code(TYPE)?, matrix(DType::F32, sums, 0, [rows, cols], [pitch, 1])?);
        let step = if is_paired && dtype.size() == 2 { 2 } else { 1 };
        (0..step).try_for_each(|first| {
            let depth = depth.saturating_sub(first).div_ceil(step);
            let left = matrix(dtype, left, first, [rows, depth], [left_pitch, step])?;
            let right = matrix(dtype, right, first, [depth, cols], [step * right_pitch, step])?;
            // SAFETY: as above, and the sums are this thread's.
            unsafe { add_block(&sums, [&left, &right], keeps_sums || first > 0) }
        })
    };
    if failure::status("brgemm", || Ok(multiply()?)) != 0 {
        failure::throw(c"a matmul in a kernel failed");
    }
}
