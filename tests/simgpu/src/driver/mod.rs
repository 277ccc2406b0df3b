//! The entry points of `libcuda.so.1` and the runtime. `Out` and `Option<&_>` are C pointers.

mod contexts;
mod copies;
mod graphs;
mod kernels;
mod memory;
mod runtime;
mod streams;
mod tensor_maps;

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

pub use contexts::CONTEXT_BYTES;

use crate::state::*;

/// Where a result goes.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) -> Outcome {
        self.0.ok_or(INVALID_VALUE)?.write(value);
        Ok(())
    }
}

/// Exports functions whose bodies go through one of the doors of `state`.
macro_rules! export {
    ($($(#[$doc:meta])* $name:ident($($arg:ident: $type:ty),* $(,)?) = $door:ident $body:expr;)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
            $door(stringify!($name), $body)
        }
    )*};
}
pub(crate) use export;

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Code, text: Out<*const c_char>) -> Code {
    let known: Option<&CStr> = Some(match code {
        0 => c"no error",
        INVALID_VALUE => c"invalid argument",
        OUT_OF_MEMORY => c"out of memory",
        NOT_INITIALIZED => c"initialization error",
        NO_DEVICE => c"no CUDA-capable device is detected",
        INVALID_DEVICE => c"invalid device ordinal",
        INVALID_IMAGE => c"device kernel image is invalid",
        INVALID_CONTEXT => c"invalid device context",
        NO_BINARY_FOR_GPU => c"no kernel image is available for execution on the device",
        JIT_COMPILER_NOT_FOUND => c"PTX JIT compiler library not found",
        ILLEGAL_STATE => c"the operation cannot be performed in the present state",
        CAPTURE_UNSUPPORTED..=CAPTURE_WRONG_THREAD => c"a rule of stream capture was broken",
        INVALID_HANDLE => c"invalid resource handle",
        NOT_FOUND => c"named symbol not found",
        NOT_READY => c"device not ready",
        ILLEGAL_ADDRESS => c"an illegal memory access was encountered",
        ASSERT => c"device-side assert triggered",
        ALREADY_REGISTERED => c"the memory range is already mapped",
        NOT_REGISTERED => c"the memory range is not registered",
        MISALIGNED_ADDRESS => c"misaligned address",
        LAUNCH_FAILED => c"unspecified launch failure",
        NOT_SUPPORTED => c"operation not supported",
        INJECTED => c"a failure that the simulator injected",
        _ => c"",
    })
    .filter(|text| !text.is_empty());
    let written = text.set(known.map_or(std::ptr::null(), CStr::as_ptr));
    written.and(known.ok_or(INVALID_VALUE)).err().unwrap_or(0)
}
