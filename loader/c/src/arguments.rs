//! The pointers that C passes. Only a caller makes them, under the promises that the header asks
//! for, so their methods check what can be checked and are then safe.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{ptr, slice};

use crate::error::{Error, Result};

/// `const char *`
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// For the caller to read. It is never read here.
    pub fn of(text: &CStr) -> Self {
        Self(text.as_ptr())
    }

    /// The same for a string that ends with a NUL, and may have others.
    pub fn of_terminated(text: &str) -> Self {
        debug_assert!(text.ends_with('\0'));
        Self(text.as_ptr().cast())
    }

    pub fn bytes(&self, name: &str) -> Result<&[u8]> {
        if self.0.is_null() {
            return Err(Error::null(name));
        }
        // SAFETY: the caller passes a C string that lasts for the call.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn utf8(&self, name: &str) -> Result<&str> {
        str::from_utf8(self.bytes(name)?).map_err(|error| {
            Error::argument(format!("{name} is not UTF-8 at byte {}", error.valid_up_to()))
        })
    }

    pub fn path(&self, name: &str) -> Result<&Path> {
        Ok(OsStr::from_bytes(self.bytes(name)?).as_ref())
    }
}

/// `const T *`, with its length in another argument.
#[repr(transparent)]
pub struct List<T>(*const T);

impl<T> List<T> {
    /// For the caller to read.
    pub fn of(items: &[T]) -> Self {
        Self(if items.is_empty() { ptr::null() } else { items.as_ptr() })
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// # Safety
    /// `len` must be the count that the caller passed with it.
    pub unsafe fn with_len(self, len: usize) -> Array<T> {
        Array(self.0, len)
    }
}

/// A [`List`] with its length.
pub struct Array<T>(*const T, usize);

impl<T> Array<T> {
    pub fn len(&self) -> usize {
        self.1
    }

    /// `most` is far more than anyone needs, and catches a count that was negative or never set.
    pub fn read(&self, name: &str, most: usize) -> Result<&[T]> {
        let len = self.1;
        if len > most {
            Err(Error::argument(format!("{name} can have at most {most} entries, not {len}")))
        } else if len == 0 {
            Ok(&[])
        } else if self.0.is_null() {
            Err(Error::null(name))
        } else {
            // SAFETY: the caller passes so many items, which last for the call.
            Ok(unsafe { slice::from_raw_parts(self.0, len) })
        }
    }
}

/// A limit for lists of names, paths and messages.
pub const MOST_ITEMS: usize = 1 << 20;

/// `T *`, through which a result goes to the caller. It may point to uninitialized memory.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Does nothing if the caller has not asked for this result.
    pub fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller passes room for a value.
            unsafe { self.0.write(value) }
        }
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn require(&self, name: &str) -> Result<()> {
        if self.0.is_null() { Err(Error::null(name)) } else { Ok(()) }
    }

    /// # Safety
    /// The caller must have passed an array with more than `index` places.
    pub unsafe fn at(&self, index: usize) -> Self {
        // SAFETY: our caller's promise.
        Self(unsafe { self.0.add(index) })
    }
}

/// `what` is such as "inputs".
pub fn item<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    let len = items.len();
    let beyond = || Error::argument(format!("index {index} is out of range for {len} {what}"));
    items.get(index).ok_or_else(beyond)
}

/// Sizes or strides as C gets them. One with no upper bound is `INT64_MAX`.
pub fn signed(values: impl IntoIterator<Item = usize>) -> Vec<i64> {
    values.into_iter().map(|value| value.try_into().unwrap_or(i64::MAX)).collect()
}
