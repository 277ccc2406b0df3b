//! Comes between the artifact and libtorch where a kernel is about to get a tensor's address, and
//! where the artifact would miss a failure.

use std::sync::OnceLock;

use super::Libtorch;
use crate::backend::Handle;
use crate::host::{before_use, failure};
use crate::{Account, Error, Tensor};

type Reinterpret =
    unsafe extern "C" fn(Handle, i64, *const i64, *const i64, i64, *mut Handle) -> i32;

/// Enough words and floats for any scatter. The calling convention lets a callee take fewer.
type Scatter = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize, f64) -> i32;

/// Before torch 2.16, an artifact ignores their status.
const SCATTERS: [(&str, Scatter); 9] = [
    ("index_put_out", scatter::<0>),
    ("scatter_out", scatter::<1>),
    ("scatter_reduce_out", scatter::<2>),
    ("cpu_scatter_src_out", scatter::<3>),
    ("cpu_scatter_value_out", scatter::<4>),
    ("cpu_scatter_reduce_two_out", scatter::<5>),
    ("cuda_scatter_src_out", scatter::<6>),
    ("cuda_scatter_value_out", scatter::<7>),
    ("cuda_scatter_reduce_two_out", scatter::<8>),
];
static LIBTORCHS_SCATTERS: [OnceLock<Scatter>; 9] = [const { OnceLock::new() }; 9];

/// Our function in place of `libtorchs`, if `symbol` is one that we watch.
pub(super) fn find(symbol: &str, libtorchs: *const ()) -> Option<*const ()> {
    if let Some(at) =
        SCATTERS.iter().position(|it| symbol.strip_prefix("aoti_torch_") == Some(it.0))
    {
        // SAFETY: see `Scatter`.
        LIBTORCHS_SCATTERS[at]
            .get_or_init(|| unsafe { std::mem::transmute::<*const (), Scatter>(libtorchs) });
        return Some(SCATTERS[at].1 as *const ());
    }
    match symbol {
        "aoti_torch_get_data_ptr" => Some(get_data_ptr as *const ()),
        "aoti_torch__reinterpret_tensor" => Some(reinterpret as Reinterpret as *const ()),
        _ => None,
    }
}

unsafe extern "C" fn scatter<const AT: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
    value: f64,
) -> i32 {
    // SAFETY: the artifact's own call.
    let call = |it: &Scatter| unsafe { it(a, b, c, d, e, f, g, value) };
    failure::status(SCATTERS[AT].0, || {
        super::shim::check(LIBTORCHS_SCATTERS[AT].get().map_or(1, call), "scatter to those indices")
    })
}

unsafe extern "C" fn get_data_ptr(handle: Handle, out: *mut *mut u8) -> i32 {
    // SAFETY: the artifact's own call, with a live handle.
    unsafe { forward(handle, |shim| (shim.get_data_ptr)(handle, out)) }
}

unsafe extern "C" fn reinterpret(
    handle: Handle,
    rank: i64,
    sizes: *const i64,
    strides: *const i64,
    skip: i64,
    out: *mut Handle,
) -> i32 {
    // SAFETY: the artifact's own call, with a live handle.
    unsafe {
        forward(handle, |shim| (shim._reinterpret_tensor)(handle, rank, sizes, strides, skip, out))
    }
}

/// # Safety
/// The handle must be live.
unsafe fn forward(handle: Handle, call: impl FnOnce(&super::Shim) -> i32) -> i32 {
    // SAFETY: the caller's promise.
    match (unsafe { before_use(handle) }, super::SHIM.get()) {
        (0, Some(shim)) => call(shim),
        _ => 1,
    }
}

impl Libtorch {
    /// In a trial, moves a tensor that libtorch has allocated into fenced memory.
    ///
    /// # Safety
    /// The handle must be live.
    pub(super) unsafe fn fence(&self, handle: Handle, account: &Account) -> Result<(), Error> {
        let mut known = self.fenced.borrow_mut();
        let Some(known) = known.as_mut() else { return Ok(()) };
        // SAFETY: the caller's promise. The copy is kept until the trial's process ends.
        unsafe {
            let tensor = self.shim.borrow(handle, None)?;
            let holds_it = |it: &Tensor| {
                tensor.data().addr().wrapping_sub(it.data().addr()) < it.storage().size()
            };
            if tensor.numel() == 0 || known.iter().any(holds_it) {
                return Ok(());
            }
            let copy = tensor.copy_with_strides(account)?;
            let fenced = self.shim.view_of(&copy, None, None)?;
            known.push(copy);
            super::shim::check((self.shim.assign_tensors)(fenced, handle), "move a tensor")
        }
    }
}
