//! The header's opaque types. Each object starts with a tag, since to Fortran, and to C after a
//! cast, all of them are the same pointer.

use std::ptr;

use crate::boundary;
use crate::error::{Error, Result};

/// What an opaque type holds.
pub trait Opaque {
    /// As the header has it.
    const NAME: &str;
    const TAG: [u8; 8];
}

#[repr(C)]
struct Object<T> {
    tag: [u8; 8],
    value: T,
}

/// `const aotload_x *`
#[repr(transparent)]
pub struct Ref<T>(*const Object<T>);

/// `aotload_x *`
#[repr(transparent)]
pub struct Mut<T>(*mut Object<T>);

impl<T: Opaque> Ref<T> {
    pub fn get(&self, name: &str) -> Result<&T> {
        // SAFETY: it is a live object of this type.
        checked(self.0, name).map(|()| unsafe { &(*self.0).value })
    }

    pub fn optional(&self, name: &str) -> Result<Option<&T>> {
        (!self.0.is_null()).then(|| self.get(name)).transpose()
    }
}

impl<T: Opaque> Mut<T> {
    pub const NULL: Self = Self(ptr::null_mut());

    /// For the caller to own.
    pub fn new(value: T) -> Self {
        Self(Box::into_raw(Box::new(Object { tag: T::TAG, value })))
    }

    pub fn get(&self, name: &str) -> Result<&T> {
        // SAFETY: it is a live object of this type.
        checked(self.0, name).map(|()| unsafe { &(*self.0).value })
    }

    /// # Safety
    /// The header must forbid other threads to use the object during this call.
    pub unsafe fn get_mut(&mut self, name: &str) -> Result<&mut T> {
        // SAFETY: it is a live object of this type, and the rest is our caller's promise.
        checked(self.0, name).map(|()| unsafe { &mut (*self.0).value })
    }

    /// Leaves NULL, and an object of another type, alone.
    pub fn free(self) {
        if checked(self.0, "").is_ok() {
            // SAFETY: `new` made it, and the caller gives it up.
            let _ = boundary::protected(|| drop(unsafe { Box::from_raw(self.0) }));
        }
    }
}

fn checked<T: Opaque>(object: *const Object<T>, name: &str) -> Result<()> {
    if object.is_null() {
        return Err(Error::null(name));
    }
    // SAFETY: the caller passes a live object of some type, and each starts with a tag.
    let tag = unsafe { object.cast::<[u8; 8]>().read() };
    if tag == T::TAG {
        Ok(())
    } else {
        Err(Error::argument(format!("{name} is not an {}", T::NAME)))
    }
}
