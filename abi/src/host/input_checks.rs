//! Steers an artifact's own checks of its inputs, on any backend.
//!
//! A run first checks each input's sizes against bounds, which rule out 0 and 1 even where they
//! work. Later it asserts how sizes and strides relate, except for an empty tensor. One switch turns
//! on both. So we show the first check other sizes, and the assert a tensor that is not empty.

use std::cell::{Cell, RefCell};

use aotload_tensor::Dims;

use super::with_current;
use crate::backend::{Get, Handle};

#[derive(Default)]
pub(crate) struct InputChecks {
    /// The backend's own functions.
    get_sizes: Cell<Option<Get<*const usize>>>,
    get_numel: Cell<Option<Get<usize>>>,
    inputs: RefCell<Vec<Watched>>,
    last_read: Cell<Option<usize>>,
}

struct Watched {
    handle: Handle,
    /// What the bounds are checked against, if not the true sizes.
    within_bounds: Option<Dims>,
    is_checked: bool,
    hides_emptiness: bool,
}

impl InputChecks {
    /// Our function in place of the backend's `function`, if `symbol` is one that we steer.
    pub(super) fn wrap(&self, symbol: &str, function: *const ()) -> *const () {
        // SAFETY: these are the types of those symbols in torch's `shim.h`.
        unsafe {
            match symbol {
                "aoti_torch_get_sizes" => {
                    self.get_sizes.set(Some(std::mem::transmute::<*const (), Get<_>>(function)));
                    get_sizes as *const ()
                }
                "aoti_torch_get_numel" => {
                    self.get_numel.set(Some(std::mem::transmute::<*const (), Get<_>>(function)));
                    get_numel as *const ()
                }
                _ => function,
            }
        }
    }

    /// For each input of the next run: its handle, any sizes to show, and whether it is empty.
    pub(crate) fn watch(&self, inputs: impl Iterator<Item = (Handle, Option<Dims>, bool)>) {
        let mut watched = self.inputs.borrow_mut();
        watched.clear();
        watched.extend(inputs.map(|(handle, within_bounds, hides_emptiness)| Watched {
            handle,
            within_bounds,
            is_checked: false,
            hides_emptiness,
        }));
        self.last_read.set(None);
    }

    /// The position of the input whose sizes were read last, which a failed assert is about.
    pub(crate) fn last_read(&self) -> Option<usize> {
        self.last_read.get()
    }
}

unsafe extern "C" fn get_sizes(handle: Handle, sizes: *mut *const usize) -> i32 {
    let answer = |checks: &InputChecks| {
        let mut inputs = checks.inputs.borrow_mut();
        if let Some((position, input)) =
            inputs.iter_mut().enumerate().find(|it| it.1.handle == handle)
        {
            checks.last_read.set(Some(position));
            let is_first = !std::mem::replace(&mut input.is_checked, true);
            if let Some(shown) = input.within_bounds.as_ref().filter(|_| is_first) {
                // SAFETY: the artifact passes a place for the result. The sizes stay until the next run.
                unsafe { sizes.write(shown.as_ptr()) };
                return Some(0);
            }
        }
        // SAFETY: the artifact's own call.
        Some(unsafe { checks.get_sizes.get()?(handle, sizes) })
    };
    with_current(|host| answer(&host.input_checks)).flatten().unwrap_or(1)
}

unsafe extern "C" fn get_numel(handle: Handle, count: *mut usize) -> i32 {
    let answer = |checks: &InputChecks| {
        let mut inputs = checks.inputs.borrow_mut();
        if let Some(input) = inputs.iter_mut().find(|it| it.handle == handle && it.hides_emptiness)
        {
            input.hides_emptiness = false;
            // SAFETY: the artifact passes a place for the result.
            unsafe { count.write(1) };
            return Some(0);
        }
        // SAFETY: the artifact's own call.
        Some(unsafe { checks.get_numel.get()?(handle, count) })
    };
    with_current(|host| answer(&host.input_checks)).flatten().unwrap_or(1)
}
