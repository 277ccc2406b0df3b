//! Types for the C arguments of host functions, so that their bodies can be safe code.
//!
//! Only the artifact makes values of these types, and it is trusted to keep to torch's `shim.h`.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice;

use aotload_ops::{Geometry, Slots};
use aotload_tensor::Dims;

use super::on_callers_thread;
use crate::backend::{Handle, Opaque};
use crate::{Error, Tensor};

/// Where a result goes. Null means that the caller does not want it.
#[repr(transparent)]
pub(super) struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub(super) fn set(self, value: T) -> Result<(), Error> {
        if let Some(slot) = self.0 {
            slot.write(value);
        }
        Ok(())
    }
}

/// A new handle, which the artifact then owns.
#[repr(transparent)]
pub(super) struct NewTensor<'a>(Out<'a, Handle>);

impl NewTensor<'_> {
    pub(super) fn set(self, tensor: Tensor) -> Result<(), Error> {
        self.set_with_layout(tensor, None)
    }

    pub(super) fn set_with_layout(
        self,
        tensor: Tensor,
        opaque: Option<Opaque>,
    ) -> Result<(), Error> {
        if self.0.0.is_none() {
            return Ok(());
        }
        self.0.set(on_callers_thread("making a tensor", |host| {
            if host.gpu().is_some() && !tensor.is_on_gpu() {
                aotload_cuda::note_host_work("it computes on the CPU too")?;
            }
            host.backend().give(tensor, opaque, host.gpu())
        })?)
    }
}

pub(super) fn set_all<const N: usize>(
    results: [NewTensor; N],
    tensors: [Tensor; N],
) -> Result<(), Error> {
    results.into_iter().zip(tensors).try_for_each(|(result, tensor)| result.set(tensor))
}

/// A tensor that may be absent, passed as a pointer to its handle.
pub(super) type OptionalTensor<'a> = Option<&'a Option<&'a Tensor>>;

/// An array whose length is another argument.
#[repr(transparent)]
pub(crate) struct List<'a, T>(*const T, PhantomData<&'a T>);

impl<'a, T> List<'a, T> {
    /// # Safety
    /// `len` must be the one that the artifact passed with it.
    pub(super) unsafe fn read(self, len: i64) -> Result<&'a [T], Error> {
        Ok(match non_negative(len)? {
            0 => &[],
            // SAFETY: the caller's promise.
            len => unsafe { slice::from_raw_parts(self.0, len) },
        })
    }
}

/// An `int64_t` for each dimension.
#[repr(transparent)]
pub(super) struct DimsPointer<'a>(List<'a, i64>);

impl DimsPointer<'_> {
    /// # Safety
    /// As for [`List::read`].
    pub(super) unsafe fn read(self, rank: i64) -> Result<Dims, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.0.read(rank) }?.iter().map(|&value| non_negative(value)).collect()
    }
}

/// Of a convolution.
pub(super) fn geometry(
    [stride, padding, dilation]: [Dims; 3],
    (transposed, output_padding): (i32, Dims),
    groups: i64,
) -> Result<Geometry, Error> {
    let (transposed, groups) = (transposed != 0, non_negative(groups)?);
    Ok(Geometry { stride, padding, dilation, transposed, output_padding, groups })
}

/// Of a layer with a state.
pub(super) fn slots_of(
    [sequences, slots, state]: [&Tensor; 3],
    offset: i64,
) -> Result<Slots<'_>, Error> {
    Ok(Slots { sequences, slots, state, offset: non_negative(offset)? })
}

pub(super) fn non_negative(value: i64) -> Result<usize, Error> {
    value.try_into().map_err(|_| Error::Invalid(format!("a size, stride or offset is {value}")))
}

/// A C string, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    pub(super) fn as_c_str(self) -> &'a CStr {
        // SAFETY: the artifact passes a string that ends in a NUL and outlives the call.
        if self.0.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0) } }
    }

    pub(super) fn lossy(self) -> Cow<'a, str> {
        self.as_c_str().to_string_lossy()
    }
}
